/// Whether a redirect to `next` keeps a browser on its host, and on the app's part of it.
///
/// Browsers read a backslash as a slash and skip tabs and line ends, so each of those could hide a `//host`.
pub fn is_local_path(next: &str) -> bool {
    let path = next.split('?').next().unwrap_or_default();
    path.starts_with('/')
        && !path.starts_with("//")
        && !path.starts_with("/__wakegate/")
        && !path.contains('\\')
        && !next.contains(|c: char| c.is_control() || c.is_whitespace())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn next_never_leaves_the_host() {
        for local in ["/", "/a/%2F/b?x=//y&z=a\\b#top", "/é"] {
            assert!(is_local_path(local), "{local}");
        }
        for hostile in [
            "",
            "evil.test",
            "https://evil.test",
            "//evil.test",
            "/\\evil.test",
            "/\t/evil.test",
            " //evil.test",
            "/\n/e",
            "/__wakegate/logout",
        ] {
            assert!(!is_local_path(hostile), "{hostile:?}");
        }
    }
}
