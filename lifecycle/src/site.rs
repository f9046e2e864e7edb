//! The names of previews: `ws-<id>-<port>.<domain>`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Port, SandboxId};

/// What DNS's 253 bytes leave after the longest preview label and its dot.
const MAX_DOMAIN_BYTES: usize = 253 - "ws--65535.".len() - 32;

/// The lower-case domain that previews sit one label under.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PreviewHost {
    pub sandbox: SandboxId,
    pub port: Port,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
}

/// Where visitors reach one listener.
#[derive(Clone, Debug)]
pub struct Site {
    pub scheme: Scheme,
    pub domain: Domain,
    pub port: u16,
}

impl Site {
    /// The preview's origin, with no final slash.
    pub fn url(&self, host: PreviewHost) -> String {
        self.url_of_label(&host.to_string())
    }

    /// The sandbox's URL with `{port}` where a port goes.
    pub fn url_template(&self, sandbox: SandboxId) -> String {
        self.url_of_label(&format!("ws-{}-{{port}}", sandbox.hex()))
    }

    fn url_of_label(&self, label: &str) -> String {
        match (self.scheme, self.port) {
            (Scheme::Http, 80) | (Scheme::Https, 443) => format!("{}://{label}.{}", self.scheme.as_str(), self.domain),
            (scheme, port) => format!("{}://{label}.{}:{port}", scheme.as_str(), self.domain),
        }
    }
}

impl Scheme {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }
}

impl Domain {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The preview that an authority (`host` or `host:port`) names. Letter case and a final dot don't matter.
    pub fn preview(&self, authority: &[u8]) -> Option<PreviewHost> {
        let (prefix, rest) = authority.split_first_chunk::<3>()?;
        let (id, rest) = rest.split_first_chunk::<32>()?;
        let rest = rest.strip_prefix(b"-")?;
        let (port, rest) = rest.split_at(rest.iter().position(|byte| !byte.is_ascii_digit())?);
        let (domain, rest) = rest.strip_prefix(b".")?.split_at_checked(self.0.len())?;
        let ends_well = match rest.strip_prefix(b".").unwrap_or(rest) {
            [] => true,
            [b':', digits @ ..] => digits.len() <= 5 && digits.iter().all(u8::is_ascii_digit),
            _ => false,
        };
        let named = prefix.eq_ignore_ascii_case(b"ws-") && domain.eq_ignore_ascii_case(self.0.as_bytes());
        // A port has one spelling, so that it is one origin.
        if !ends_well || !named || port.starts_with(b"0") {
            return None;
        }
        Some(PreviewHost { sandbox: SandboxId::from_hex(id)?, port: str::from_utf8(port).ok()?.parse().ok()? })
    }
}

impl FromStr for Domain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        let name = name.strip_prefix("*.").unwrap_or(&name).trim_end_matches('.');
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.trim_matches('-') == label
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let is_address = name.parse::<std::net::IpAddr>().is_ok();
        // No client accepts a wildcard certificate directly under a single label.
        if is_address || name.len() > MAX_DOMAIN_BYTES || !name.contains('.') || !name.split('.').all(is_label) {
            return Err(format!(
                "{text:?} is not a domain of two or more labels and at most {MAX_DOMAIN_BYTES} bytes, such as \
                 \"preview.example.com\""
            ));
        }
        Ok(Self(name.to_owned()))
    }
}

impl TryFrom<String> for Domain {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Default for Domain {
    /// Browsers and curl resolve every name under `.localhost` to this machine.
    fn default() -> Self {
        Self("preview.localhost".to_owned())
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The host's own label.
impl fmt::Display for PreviewHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ws-{}-{}", self.sandbox.hex(), self.port)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HEX: &str = "0123456789abcdef0123456789abcdef";

    fn preview(authority: &str) -> Option<PreviewHost> {
        "preview.test".parse::<Domain>().unwrap().preview(authority.replace("ID", HEX).as_bytes())
    }

    #[test]
    fn only_one_label_under_the_domain_names_a_preview() {
        for good in ["ws-ID-80.preview.test", "WS-ID-80.Preview.TEST:8443", "ws-ID-80.preview.test.:1"] {
            assert_eq!(preview(good).unwrap().to_string(), format!("ws-{HEX}-80"));
        }
        for bad in [
            "preview.test",
            "ws-ID-80.preview.test.evil.test",
            "ws-ID-80.preview.tests",
            "ws-ID-80.x.preview.test",
            "ws-ID-80.preview.test:1@evil.test",
            "ws-ID-0.preview.test",
            "ws-ID-080.preview.test",
            "ws-ID-65536.preview.test",
            "ws-ID-.preview.test",
        ] {
            assert_eq!(preview(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_domain_is_taken_as_people_type_it() {
        assert_eq!(" *.Preview.Example.com. ".parse::<Domain>().unwrap().as_str(), "preview.example.com");
        for bad in ["", "localhost", "https://a.test", "a.test:443", "a..test", "-a.test", "127.0.0.1"] {
            assert!(bad.parse::<Domain>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_url_names_its_preview_and_an_edit_never_names_the_same(
            id: [u8; 16], port in 1..=u16::MAX, index: prop::sample::Index, byte: u8,
        ) {
            let sandbox = SandboxId::from_hex(hex::encode(id).as_bytes()).unwrap();
            let host = PreviewHost { sandbox, port: Port::new(port).unwrap() };
            let site = Site { scheme: Scheme::Https, domain: Domain::default(), port: 443 };
            let name = site.url(host).strip_prefix("https://").unwrap().as_bytes().to_vec();
            prop_assert_eq!(site.domain.preview(&name), Some(host));

            let mut edited = name.clone();
            *index.get_mut(&mut edited) = byte;
            prop_assert_eq!(site.domain.preview(&edited) == Some(host), edited.eq_ignore_ascii_case(&name));
        }
    }
}
