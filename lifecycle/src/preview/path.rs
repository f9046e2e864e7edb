//! Matches a request's path against an owner's list.
//!
//! The app gets the path as it was sent, and apps disagree on what `/hooks/..;/admin` or `/hooks/%2e%2e/admin` means.
//! So a path that any of them could read as another matches nothing.

use serde::{Deserialize, Serialize};

/// An exact path, or with a final `/*`, everything under one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathPattern(String);

impl PathPattern {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let fixed = text.strip_suffix('*').filter(|prefix| prefix.ends_with('/')).unwrap_or(text);
        (is_plain(fixed) && !fixed.contains(['*', '?', '#'])).then(|| Self(text.to_owned()))
    }

    pub fn matches(&self, path: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == path, |prefix| path.starts_with(prefix)) && is_plain(path)
    }
}

fn is_plain(path: &str) -> bool {
    let is_harmless_escape = |rest: &str| {
        let mut byte = [0];
        let decoded = rest.get(..2).is_some_and(|digits| hex::decode_to_slice(digits, &mut byte).is_ok());
        // Bytes past ASCII are out too: some servers fold overlong or full-width forms into dots and slashes.
        decoded && (b' '..=b'~').contains(&byte[0]) && !b"./\\%;?#".contains(&byte[0])
    };
    let is_dots =
        |segment: &str| segment.starts_with('.') && segment.replace("%20", "").bytes().all(|byte| byte == b'.');
    path.starts_with('/')
        && path.bytes().all(|byte| byte.is_ascii_graphic() && !b"\\;".contains(&byte))
        && !path.contains("//")
        && !path.split('/').any(is_dots)
        && path.split('%').skip(1).all(is_harmless_escape)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_could_mean_another_matches_nothing() {
        let hooks = PathPattern::parse("/hooks/*").unwrap();
        for path in ["/hooks/", "/hooks/a/b.json", "/hooks/.well-known", "/hooks/a%20b"] {
            assert!(hooks.matches(path), "{path}");
        }
        for rest in [
            "",
            "x",
            "/../a",
            "/./a",
            "/..",
            "/%2e%2E/a",
            "/..%2fa",
            "/..;/a",
            "/..\\a",
            "//a",
            "/%252e",
            "/%c0%ae",
            "/%00",
            "/%",
            "/%+1",
            "/..%20/a",
        ] {
            assert!(!hooks.matches(&format!("/hooks{rest}")), "{rest}");
        }
        let exact = PathPattern::parse(" /manifest.json ").unwrap();
        assert!(
            exact.matches("/manifest.json") && !exact.matches("/manifest.json/x") && !exact.matches("/MANIFEST.json")
        );
        for bad in ["", "hooks", "/a*", "/*/b", "/a?b", "/a/../b", "*"] {
            assert_eq!(PathPattern::parse(bad), None, "{bad}");
        }
    }
}
