//! Turns the body of a create, in Temps' spelling or Vercel's, into a spec. Where both are given, Temps' wins.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use wakegate_lifecycle::{Blueprint, Class, Env, Limits, Port, PreviewRules, Sandbox, Spec};

use crate::error::{ApiError, Code};
use crate::fields::Fields;
use crate::rules;

const MAX_PORTS: usize = Sandbox::MAX_PORTS;
const MAX_NAME_CHARS: usize = 255;
/// Linux refuses a longer argument or variable (MAX_ARG_STRLEN).
const MAX_STRING_BYTES: usize = (128 << 10) - 1;

#[rustfmt::skip]
const KNOWN: &[&str] = &[
    "name", "backend", "image", "command", "ports", "env", "preview_password", "lifecycle", "persistent",
    "timeout_secs", "timeout", "cpu_limit", "memory_limit_mb", "pids_limit", "resources", "disk_size_mb", "node",
    "projectId", "runtime", "networkPolicy", "egress_policy", "allow_docker", "source", "from_snapshot", "project_id",
    "preview_access", "preview_allowed_cidrs",
];

#[derive(Deserialize)]
#[serde(untagged)]
enum Command {
    Shell(String),
    Arguments(Vec<String>),
}

pub(crate) fn spec(mut fields: Fields) -> Result<Spec, ApiError> {
    fields.allow_only(&[KNOWN, &rules::SHARED_FIELDS].concat())?;
    refuse_unsupported(&mut fields)?;
    let class = class(&mut fields)?;
    let is_name = |name: &str| (1..=MAX_NAME_CHARS).contains(&name.chars().count()) && !name.contains(char::is_control);
    let is_image = |name: &str| {
        is_name(name) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte))
    };
    let mut rules = PreviewRules::default();
    rules::take_changes(&mut fields, "preview_allowed_cidrs")?(&mut rules);
    Ok(Spec {
        name: fields
            .take_if("name", "one line of 1 to 255 characters", |name: String| is_name(&name).then_some(name))?,
        backend: fields.take_word("backend", "a string", |name| Some(name.to_owned()))?,
        class,
        idle_timeout: idle_timeout(&mut fields)?.unwrap_or(class.default_idle_timeout()),
        ports: fields.take_if(
            "ports",
            format_args!("a list of up to {MAX_PORTS} ports from 1 to 65535"),
            distinct_ports,
        )?,
        env: env(&mut fields)?,
        password: fields.take_password("preview_password")?,
        access: rules::take_access(&mut fields, "preview_access")?,
        rules,
        blueprint: Blueprint {
            image: fields.take_if("image", "the name of an image, such as node:26", |name: String| {
                is_image(name.trim()).then(|| name.trim().to_owned())
            })?,
            command: fields.take_if(
                "command",
                "a shell line or a list of arguments, not empty and without NUL",
                argv,
            )?,
            limits: limits(&mut fields)?,
        },
    })
}

/// The clients send these. Each passes only with a value that asks for nothing that this server does not do.
fn refuse_unsupported(fields: &mut Fields) -> Result<(), ApiError> {
    let mut take = |name| fields.take::<Value>(name, "JSON");
    for name in ["source", "from_snapshot", "project_id", "egress_policy"] {
        if take(name)?.is_some() {
            return Err(ApiError::field(name, "this server does not support it"));
        }
    }
    if take("allow_docker")?.is_some_and(|value| value != false) {
        return Err(ApiError::field("allow_docker", "no backend of this server can run Docker inside a sandbox"));
    }
    if take("networkPolicy")?.is_some_and(|value| value != "allow-all" && value != json!({ "mode": "allow-all" })) {
        return Err(ApiError::field("networkPolicy", "this server can give only allow-all"));
    }
    if take("runtime")?.is_some_and(|value| !value.as_str().is_some_and(|name| name.starts_with("node"))) {
        return Err(ApiError::field("runtime", "the default image has Node; name an `image` for anything else"));
    }
    if take("node")?.is_some_and(|value| value != "control-plane" && value != "0" && value != 0) {
        return Err(ApiError::new(Code::UnusableNode, "node: the only node is control-plane"));
    }
    // It sizes a microVM's disk, and Temps documents that other backends ignore it.
    fields.take_in("disk_size_mb", 1..=65_536_u32).map(drop)
}

fn class(fields: &mut Fields) -> Result<Class, ApiError> {
    let named = fields.take_word("lifecycle", "ephemeral or workspace", Class::parse)?;
    let implied =
        fields.take("persistent", "true or false")?.map(|yes| if yes { Class::Workspace } else { Class::Ephemeral });
    if named.zip(implied).is_some_and(|(named, implied)| named != implied) {
        return Err(ApiError::field("persistent", "contradicts lifecycle"));
    }
    Ok(named.or(implied).unwrap_or(Class::Ephemeral))
}

fn idle_timeout(fields: &mut Fields) -> Result<Option<Duration>, ApiError> {
    let seconds: Option<u64> = fields.take("timeout_secs", "a whole number of seconds")?;
    let millis: Option<u64> = fields.take("timeout", "a whole number of milliseconds")?;
    Ok(seconds.or(millis.map(|millis| millis / 1000)).map(|seconds| Duration::from_secs(seconds.clamp(60, 86_400))))
}

fn distinct_ports(sent: Vec<Port>) -> Option<Vec<Port>> {
    let first_of_each = sent.iter().enumerate().filter(|(index, port)| !sent[..*index].contains(port));
    (sent.len() <= MAX_PORTS).then(|| first_of_each.map(|(_, port)| *port).collect())
}

fn argv(command: Command) -> Option<Vec<String>> {
    let argv = match command {
        Command::Shell(line) if line.trim().is_empty() => return None,
        Command::Shell(line) => vec!["sh".to_owned(), "-c".to_owned(), line],
        Command::Arguments(argv) => argv,
    };
    (argv.first().is_some_and(|program| !program.is_empty()) && !argv.concat().contains('\0')).then_some(argv)
}

fn env(fields: &mut Fields) -> Result<Env, ApiError> {
    let sent: BTreeMap<String, Value> = fields.take("env", "an object of strings")?.unwrap_or_default();
    let check = |(name, value): (String, Value)| match value {
        // Such a name may be a whole `NAME=secret`, so it is not repeated.
        _ if name.is_empty() || name.contains(['=', '\0']) => {
            Err(ApiError::field("env", "a name must not be empty, or hold = or NUL"))
        }
        Value::String(value) if !value.contains('\0') && name.len() + value.len() < MAX_STRING_BYTES => {
            Ok((name, value))
        }
        _ => Err(ApiError::field(&format!("env.{name}"), "must be a string of less than 128 KiB, without NUL")),
    };
    sent.into_iter().map(check).collect::<Result<_, _>>().map(Env::new)
}

fn limits(fields: &mut Fields) -> Result<Limits, ApiError> {
    let (cpus, megabytes) = (0.01..=16.0, 6..=32_768);
    let mut resources = fields.take_object("resources")?;
    resources.allow_only(&["resources.vcpus", "resources.memory"])?;
    Ok(Limits {
        cpus: fields.take_in("cpu_limit", cpus.clone())?.or(resources.take_in("resources.vcpus", cpus)?),
        memory_mb: fields
            .take_in("memory_limit_mb", megabytes.clone())?
            .or(resources.take_in("resources.memory", megabytes)?),
        pids: fields.take_in("pids_limit", 1..=4096)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(body: &str) -> Result<Spec, ApiError> {
        spec(Fields::parse(body.as_bytes())?)
    }

    #[test]
    fn the_idle_timeout_prefers_seconds_and_is_clamped() {
        for (body, seconds) in [
            ("", 3600),
            (r#"{"persistent": true}"#, 300),
            (r#"{"timeout": 90500}"#, 90),
            (r#"{"timeout": 90000, "timeout_secs": 120}"#, 120),
            (r#"{"timeout_secs": 0}"#, 60),
            (r#"{"timeout_secs": 18446744073709551615}"#, 86_400),
        ] {
            assert_eq!(parse(body).unwrap().idle_timeout.as_secs(), seconds, "{body}");
        }
    }

    #[test]
    fn what_the_vercel_sdk_sends_is_understood() {
        let spec = parse(
            r#"{"projectId": "p", "ports": [3000, 80, 3000], "runtime": "node24", "networkPolicy": {"mode": "allow-all"},
                "resources": {"vcpus": 2}, "image": null, "preview_password": null, "__preview_password": "from the sdk",
                "__command": "npm start"}"#,
        )
        .unwrap();
        assert_eq!(Vec::from_iter(spec.ports.unwrap().into_iter().map(Port::get)), [3000, 80]);
        assert_eq!(spec.blueprint.command.unwrap(), ["sh", "-c", "npm start"]);
        assert_eq!(spec.blueprint.limits.cpus, Some(2.0));
        assert!(spec.password.is_some());
    }

    #[test]
    fn an_error_names_the_field_and_never_a_secret() {
        for (body, start) in [
            (
                r#"{"preview_pasword": "s3cret-s3cret"}"#,
                "preview_pasword: unknown field; the nearest is preview_password",
            ),
            (r#"{"password": "s3cret-s3cret"}"#, "password: unknown field; the nearest is preview_password"),
            (r#"{"previewPassword": null}"#, "previewPassword: unknown field; the nearest is preview_password"),
            (r#"{"port": 1}"#, "port: unknown field; the nearest is ports"),
            (r#"{"preview_password": "s3cret"}"#, "preview_password: must have 8 to 256"),
            (r#"{"preview_password": ""}"#, "preview_password: must have 8 to 256"),
            (r#"{"env": "KEY=s3cret"}"#, "env: must be"),
            (r#"{"env": {"KEY=s3cret": ""}}"#, "env: a name"),
            (r#"{"env": {"KEY": ["s3cret"]}}"#, "env.KEY: must be"),
            (r#"{"ports": [0]}"#, "ports: must be"),
            (r#"{"command": []}"#, "command: must be"),
            (r#"{"image": "a b"}"#, "image: must be"),
            (r#"{"timeout": -1}"#, "timeout: must be"),
            (r#"{"resources": {"vcpus": 17}}"#, "resources.vcpus: must be a number from 0.01 to 16"),
            (r#"{"lifecycle": "workspace", "persistent": false}"#, "persistent: contradicts"),
            (r#"{"networkPolicy": {"mode": "deny-all"}}"#, "networkPolicy: "),
            (r#"{"source": {"password": "s3cret"}}"#, "source: "),
            (r#""s3cret""#, "the body must be a JSON object"),
        ] {
            let message = parse(body).unwrap_err().message;
            assert!(message.starts_with(start) && !message.contains("s3cret"), "{body} gave {message}");
        }
    }
}
