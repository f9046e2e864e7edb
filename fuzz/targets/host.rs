//! An authority names a preview only if it is that preview's one spelling, give or take case, a final dot and a port.
#![no_main]

use wakegate_lifecycle::Domain;

libfuzzer_sys::fuzz_target!(|authority: &[u8]| {
    let domain = Domain::default();
    if let Some(host) = domain.preview(authority) {
        let text = str::from_utf8(authority).expect("it is ASCII").to_ascii_lowercase();
        let (name, port) = text.split_once(':').unwrap_or((&text, ""));
        assert_eq!(name.strip_suffix('.').unwrap_or(name), format!("{host}.{}", domain.as_str()));
        assert!(port.bytes().all(|byte| byte.is_ascii_digit()));
    }
});
