//! `next` and public paths, held against the URL parser that browsers specify.
#![no_main]

use url::Url;
use wakegate_lifecycle::PathPattern;

libfuzzer_sys::fuzz_target!(|path: &str| {
    let here = Url::parse("https://preview.test/page").expect("a URL");
    if wakegate_auth::is_local_path(path) {
        assert_eq!(here.join(path).expect("a browser can follow it").origin(), here.origin());
    }
    let requested = format!("/hooks/{}", path.split(['?', '#']).next().unwrap_or_default());
    if PathPattern::parse("/hooks/*").expect("a pattern").matches(&requested) {
        let resolved = here.join(&requested).expect("a path");
        assert_eq!(resolved.path().split('/').count(), requested.split('/').count());
        assert!(resolved.path().starts_with("/hooks/"));
    }
});
