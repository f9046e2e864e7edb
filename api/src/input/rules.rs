//! The preview rules on the wire. A create and `/preview-access` take the same fields.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Serialize;
use wakegate_lifecycle::{Access, HostHeader, PathPattern, PreviewRules, Record};

use super::{Field, Fields, Kind, TEXTS, optional};
use crate::error::ApiError;

pub(crate) const ACCESS: Kind = Kind::Word(&["public", "password", "links"]);

/// The fields that are spelled alike in both calls.
pub(crate) const SHARED_FIELDS: &[Field] = &[
    optional("public_paths", TEXTS, "Paths that need no credentials: /hook, or /hooks/*"),
    optional("embed_origins", TEXTS, "Origins that may frame the previews"),
    optional("no_wake_paths", TEXTS, "Paths that wake nothing"),
    optional("no_wake_agents", TEXTS, "Parts of a user agent that wake nothing"),
    optional("host_header", Kind::Word(&["auto", "public", "localhost"]), "The name that the app sees"),
];

/// Every request is checked against these lists.
const MAX_ITEMS: usize = 50;
const MAX_ITEM_BYTES: usize = 255;

#[derive(Serialize, JsonSchema)]
pub(crate) struct RulesView {
    preview_access: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    preview_password_hint: Option<String>,
    #[schemars(with = "Vec<String>")]
    preview_allowed_cidrs: Vec<IpNet>,
    #[schemars(with = "Vec<String>")]
    public_paths: Vec<PathPattern>,
    embed_origins: Vec<String>,
    #[schemars(with = "Vec<String>")]
    no_wake_paths: Vec<PathPattern>,
    no_wake_agents: Vec<String>,
    #[schemars(with = "String")]
    host_header: HostHeader,
}

impl RulesView {
    pub(crate) fn new(record: &Record) -> Self {
        let PreviewRules { allowed_networks, public_paths, embed_origins, no_wake_paths, no_wake_agents, host_header } =
            PreviewRules::clone(&record.rules);
        Self {
            preview_access: record.gate.access().as_str(),
            preview_password_hint: record.gate.password_hint().map(str::to_owned),
            preview_allowed_cidrs: allowed_networks,
            public_paths,
            embed_origins,
            no_wake_paths,
            no_wake_agents,
            host_header,
        }
    }
}

/// Temps' console sign-in has no counterpart here, and `links` is the nearest that is no weaker.
pub(crate) fn take_access(fields: &mut Fields, name: &str) -> Result<Option<Access>, ApiError> {
    fields.take_word(name, "public, password or links", |word| {
        if word == "temps_login" { Some(Access::Links) } else { Access::parse(word) }
    })
}

/// Returns what applies the given fields. A field that is absent leaves its rule as it is.
pub(crate) fn take_changes(
    fields: &mut Fields,
    networks_field: &str,
) -> Result<impl FnOnce(&mut PreviewRules) + use<>, ApiError> {
    const PATH: &str = "a path such as /hook, or /hooks/* for all under it";
    let networks = list(fields, networks_field, "an address or a network such as 192.0.2.0/24", network)?;
    let public_paths = list(fields, "public_paths", PATH, PathPattern::parse)?;
    let embed_origins = list(fields, "embed_origins", "an origin such as https://ide.example.com", origin)?;
    let no_wake_paths = list(fields, "no_wake_paths", PATH, PathPattern::parse)?;
    let agent = |text: &str| (!text.is_empty() && text.is_ascii()).then(|| text.to_ascii_lowercase());
    let no_wake_agents = list(fields, "no_wake_agents", "a part of a user agent", agent)?;
    let host_header = fields
        .take_word("host_header", "auto, public or localhost", |word| serde_json::from_value(word.into()).ok())?;
    Ok(move |rules: &mut PreviewRules| {
        set(&mut rules.allowed_networks, networks);
        set(&mut rules.public_paths, public_paths);
        set(&mut rules.embed_origins, embed_origins);
        set(&mut rules.no_wake_paths, no_wake_paths);
        set(&mut rules.no_wake_agents, no_wake_agents);
        set(&mut rules.host_header, host_header);
    })
}

fn set<T>(rule: &mut T, given: Option<T>) {
    if let Some(given) = given {
        *rule = given;
    }
}

fn list<T>(
    fields: &mut Fields,
    name: &str,
    item: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<Vec<T>>, ApiError> {
    let is_short = |items: Vec<String>| (items.len() <= MAX_ITEMS).then_some(items);
    let Some(items) = fields.take_if(name, format_args!("a list of up to {MAX_ITEMS} strings"), is_short)? else {
        return Ok(None);
    };
    let check = |(index, text): (usize, &String)| {
        let parsed = parse(text.trim()).filter(|_| text.len() <= MAX_ITEM_BYTES);
        parsed.ok_or_else(|| ApiError::field(&format!("{name}[{index}]"), format_args!("must be {item}")))
    };
    items.iter().enumerate().map(check).collect::<Result<_, _>>().map(Some)
}

/// Visitors' addresses are compared as IPv4 where they can be, so an IPv4-mapped network is too.
fn network(text: &str) -> Option<IpNet> {
    let typed = text.parse::<IpNet>().ok().or_else(|| Some(text.parse::<IpAddr>().ok()?.into()))?.trunc();
    let address = typed.addr().to_canonical();
    IpNet::new(address, typed.prefix_len().checked_sub(if address == typed.addr() { 0 } else { 96 })?).ok()
}

/// As a browser spells it. It goes into a Content-Security-Policy, so it may hold nothing that means more there.
fn origin(text: &str) -> Option<String> {
    let text = text.trim_end_matches('/').to_ascii_lowercase();
    let (scheme, authority) = text.split_once("://")?;
    let default_port = match scheme {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    let (host, port): (_, u16) = authority
        .split_once(':')
        .map_or(Some((authority, default_port)), |(host, port)| Some((host, port.parse().ok()?)))?;
    let is_host = !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
    is_host
        .then(|| if port == default_port { format!("{scheme}://{host}") } else { format!("{scheme}://{host}:{port}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origins_and_networks_are_taken_as_people_type_them() {
        assert_eq!(origin("HTTPS://IDE.example.com:443/").as_deref(), Some("https://ide.example.com"));
        assert_eq!(origin("http://localhost:3000").as_deref(), Some("http://localhost:3000"));
        for bad in [
            "*",
            "ide.example.com",
            "https://*.example.com",
            "https://a.test/path",
            "https://a.test; script-src *",
            "ftp://a",
        ] {
            assert_eq!(origin(bad), None, "{bad}");
        }
        for (typed, meant) in [
            ("192.0.2.7", "192.0.2.7/32"),
            ("::ffff:192.0.2.0/120", "192.0.2.0/24"),
            ("192.0.2.7/24", "192.0.2.0/24"),
            ("2001:DB8::/32", "2001:db8::/32"),
        ] {
            assert_eq!(network(typed).unwrap().to_string(), meant);
        }
    }
}
