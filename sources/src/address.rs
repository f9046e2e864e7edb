//! Which addresses a source may be fetched from.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use url::{Host, Url};

use crate::SourceError;

/// Besides the usual private ranges: carrier NAT, cloud metadata services, and IPv6 that wraps an IPv4 address.
const NOT_PUBLIC: [&str; 16] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
    "::/3",
    "2001::/32",
    "2002::/16",
    "4000::/2",
    "8000::/1",
];

/// An `http` or `https` URL without credentials. It is shown without its query, which may be a signature.
#[derive(Clone, PartialEq, Eq)]
pub struct SourceUrl(pub(crate) Url);

impl SourceUrl {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match Url::parse(text.trim()) {
            Ok(url) if !url.username().is_empty() || url.password().is_some() => {
                Err("must not hold credentials; give username and password")
            }
            Ok(url) if matches!(url.scheme(), "http" | "https") && text.len() <= 8192 => Ok(Self(url)),
            _ => Err("must be an http or https URL"),
        }
    }

    /// Whether both name one repository, with or without `.git`.
    pub fn is_same_repository(&self, other: &Self) -> bool {
        let bare = |url: &Self| url.to_string().trim_end_matches('/').trim_end_matches(".git").to_owned();
        bare(self) == bare(other)
    }

    /// Where to connect. Using these, and not the name again, keeps a second answer of the DNS from leading elsewhere.
    pub(crate) async fn addresses(&self, allowed: &[IpNet]) -> Result<Vec<SocketAddr>, SourceError> {
        let port = self.0.port_or_known_default().unwrap_or_default();
        let mut found = match self.0.host() {
            Some(Host::Ipv4(address)) => vec![(address, port).into()],
            Some(Host::Ipv6(address)) => vec![(address, port).into()],
            _ => {
                let found = tokio::net::lookup_host((self.host(), port)).await;
                found.map_err(|_| SourceError::Refused(format!("cannot find the host {}", self.host())))?.collect()
            }
        };
        found.retain(|address: &SocketAddr| is_allowed(address.ip(), allowed));
        if found.is_empty() {
            return Err(SourceError::Refused(format!(
                "{} is a private, loopback or metadata address. The operator can allow it in sources.allowed_networks",
                self.host()
            )));
        }
        Ok(found)
    }

    pub(crate) fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }
}

fn is_allowed(address: IpAddr, allowed: &[IpNet]) -> bool {
    let address = address.to_canonical();
    allowed.iter().any(|network| network.contains(&address))
        || NOT_PUBLIC.iter().all(|network| network.parse::<IpNet>().is_ok_and(|network| !network.contains(&address)))
}

impl fmt::Display for SourceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0[..url::Position::AfterPath])
    }
}

impl fmt::Debug for SourceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These are numbers, so nothing is looked up or connected to.
    #[tokio::test]
    async fn only_public_and_listed_addresses_pass_in_any_spelling() {
        let passes = async |host| {
            let url = SourceUrl::parse(&format!("http://{host}/a")).unwrap();
            url.addresses(&["10.1.0.0/16".parse().unwrap()]).await.is_ok()
        };
        for host in ["203.0.113.7", "[2001:db8::1]", "10.1.2.3", "[::ffff:10.1.2.3]"] {
            assert!(passes(host).await, "{host}");
        }
        #[rustfmt::skip]
        let refused = [
            "127.0.0.1", "2130706433", "0x7f.1", "0", "10.2.0.1", "169.254.169.254", "100.100.100.200", "[::1]", "[::]",
            "[::ffff:127.0.0.1]", "[fd00:ec2::254]", "[fe80::1]", "[64:ff9b::7f00:1]", "[2002:7f00:1::]",
        ];
        for host in refused {
            assert!(!passes(host).await, "{host}");
        }
    }

    #[test]
    fn a_url_shows_no_secret() {
        assert_eq!(SourceUrl::parse(" https://a.test/b?sig=1#c ").unwrap().to_string(), "https://a.test/b");
        for bad in ["https://token@a.test/", "file:///etc", "ext::sh", "git@a.test:b", "--upload-pack=x"] {
            assert!(SourceUrl::parse(bad).is_err(), "{bad}");
        }
    }
}
