//! Turns the body of a create, a fork or an update, in Temps' spelling or Vercel's, into a spec. Where both are given,
//! Temps' wins.

use std::time::Duration;

use serde_json::{Value, json};
use wakegate_lifecycle::{Class, Env, Limits, Port, Record, Sandbox, Spec, Update};

use super::values::{COMMAND, is_line};
use super::{Field, Fields, Kind, optional, rules, source};
use crate::error::{Answer, ApiError, Code};

const MAX_PORTS: usize = Sandbox::MAX_PORTS;
const RESOURCES: &[Field] =
    &[optional("vcpus", Kind::Number, "As cpu_limit"), optional("memory", Kind::Whole, "As memory_limit_mb")];

/// What an update can change.
pub(crate) const CHANGEABLE: &[Field] = &[
    optional("image", Kind::Text, "A Docker image"),
    optional("command", COMMAND, "Supervised, and started at every boot. A string is run by sh -c"),
    optional("setup", COMMAND, "Runs once, after the source is in place and before the command"),
    optional("source", Kind::Object(source::FIELDS), "What seeds the work directory"),
    optional("env", Kind::TextMap, "Stored encrypted, and never returned"),
    optional("ports", Kind::List(&Kind::Whole), "Only these get links"),
    optional("preview_password", Kind::Text, "8 to 256 characters"),
    optional("timeout_secs", Kind::Whole, "The idle timeout, clamped to 60..86400"),
    optional("timeout", Kind::Whole, "The same in milliseconds"),
    optional("cpu_limit", Kind::Number, "0.01 to 16"),
    optional("memory_limit_mb", Kind::Whole, "6 to 32768"),
    optional("pids_limit", Kind::Whole, "1 to 4096"),
    optional("resources", Kind::Object(RESOURCES), "Vercel's spelling of the limits"),
    optional("lifecycle", Kind::Word(&["ephemeral", "workspace"]), "Fixed at creation"),
    optional("persistent", Kind::Flag, "true means workspace"),
];

/// What only a create or a fork takes.
pub(crate) const FIXED: &[Field] = &[
    optional("name", Kind::Text, "Default: the id"),
    optional("unique_name", Kind::Flag, "409 if another sandbox of the project has asked for this name"),
    optional("backend", Kind::Text, "docker or process"),
    optional("project_id", Kind::Whole, "The project that it is in, whose repository is the default source"),
    optional("projectId", Kind::Text, "Vercel's project: a name is unique within it"),
    optional("from_snapshot", Kind::Text, "A snapshot to start from, instead of an image"),
    optional("initial_checkpoint", Kind::Flag, "Snapshots a workspace before its command first starts"),
    optional("initialCheckpoint", Kind::Flag, "The same"),
    optional("verify", Kind::Flag, "Fails unless a port accepts, as an update would"),
    optional("wait", Kind::Flag, "false answers at once, with 202"),
    optional("preview_access", rules::ACCESS, "Who gets in"),
    optional("preview_allowed_cidrs", super::TEXTS, "Addresses or networks. Empty allows all"),
];

/// The clients send these. Each passes only with a value that asks for nothing that this server does not do.
pub(crate) const TOLERATED: &[Field] = &[
    optional("runtime", Kind::Text, "Only a Node one, which the default image stands for"),
    optional("architecture", Kind::Text, "Only the host's"),
    optional("networkPolicy", Kind::Any, "Only allow-all"),
    optional("allow_docker", Kind::Flag, "Only false"),
    optional("node", Kind::Any, "Only control-plane or 0"),
    optional("region", Kind::Text, "Only local"),
    optional("failoverRegions", super::TEXTS, "Only none"),
    optional("mounts", Kind::Any, "Only none"),
    optional("snapshotExpiration", Kind::Whole, "Only 0"),
    optional("disk_size_mb", Kind::Whole, "For microVMs. Other backends ignore it, as in Temps"),
    optional("egress_policy", Kind::Any, "Refused"),
    optional("networkId", Kind::Any, "Refused"),
    optional("keepLastSnapshots", Kind::Any, "Refused"),
    optional("expiryNotificationLeadTime", Kind::Any, "Refused"),
    optional("credentials", Kind::Any, "Refused"),
];

/// Sets what the body gives, apart from the source, the snapshot and the project, which must be looked up.
pub(crate) fn fill(spec: &mut Spec, fields: &mut Fields, original: Option<&Record>) -> Answer<()> {
    spec.class = class(fields)?.unwrap_or(spec.class);
    let given = changes(fields)?;
    let inherited_timeout = original.map(|record| record.idle_timeout);
    spec.idle_timeout = given.idle_timeout.or(inherited_timeout).unwrap_or(spec.class.default_idle_timeout());
    spec.ports = given.ports.or_else(|| Some(original?.ports.clone()));
    spec.labels = given.labels.or_else(|| Some(original?.labels.clone())).unwrap_or_default();
    spec.blueprint.limits = given.limits.or(original.map(|record| record.limits).unwrap_or_default());
    spec.rules = original.map(|record| (*record.rules).clone()).unwrap_or_default();
    (spec.blueprint.image, spec.blueprint.command) = (given.image, given.command);
    (spec.env, spec.password, spec.setup) = (given.env, given.password, given.setup);

    rules::take_changes(fields, "preview_allowed_cidrs")?(&mut spec.rules);
    spec.access = rules::take_access(fields, "preview_access")?;
    spec.name = fields.take_line("name")?;
    spec.has_unique_name |= fields.take_flag("unique_name")?.unwrap_or(false);
    spec.backend = fields.take_word("backend", "a string", |name| Some(name.to_owned()))?;
    spec.namespace = fields.take_line("projectId")?.or(spec.namespace.take());
    spec.verifies = fields.take_flag("verify")?.unwrap_or(false);
    spec.waits = fields.take_flag("wait")?.unwrap_or(spec.waits);
    spec.checkpoint =
        fields.take_flag("initial_checkpoint")?.or(fields.take_flag("initialCheckpoint")?).unwrap_or(false);
    if spec.checkpoint && spec.class != Class::Workspace {
        return Err(ApiError::field("initial_checkpoint", "only a workspace takes one"));
    }
    Ok(())
}

/// All but the source.
pub(crate) fn changes(fields: &mut Fields) -> Answer<Update> {
    refuse_unsupported(fields)?;
    let is_image = |name: &str| {
        is_line(name) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte))
    };
    Ok(Update {
        image: fields.take_if("image", "the name of an image, such as node:26", |name: String| {
            is_image(name.trim()).then(|| name.trim().to_owned())
        })?,
        is_operators: false,
        source: None,
        env: fields.take_env()?.map(Env::new),
        command: fields.take_command("command")?,
        setup: fields.take_command("setup")?,
        limits: limits(fields)?,
        ports: fields.take_if(
            "ports",
            format_args!("a list of up to {MAX_PORTS} ports from 1 to 65535"),
            distinct_ports,
        )?,
        idle_timeout: idle_timeout(fields)?,
        labels: fields.take_labels()?,
        password: fields.take_password("preview_password")?,
    })
}

fn refuse_unsupported(fields: &mut Fields) -> Answer<()> {
    let architecture = std::env::consts::ARCH;
    let docker_name = if architecture == "x86_64" { "amd64" } else { "arm64" };
    let rules: [(&str, &[Value], &str); 12] = [
        ("allow_docker", &[json!(false)], "no backend of this server can run Docker inside a sandbox"),
        ("networkPolicy", &[json!("allow-all"), json!({ "mode": "allow-all" })], "this server can give only allow-all"),
        ("architecture", &[json!(architecture), json!(docker_name)], "this server has only its host's"),
        ("region", &[json!("local")], "this server has one region, local"),
        ("failoverRegions", &[json!([])], "this server has one region, local"),
        ("mounts", &[json!({})], "this server has no drives"),
        ("snapshotExpiration", &[json!(0)], "a stop takes no snapshot here; give each snapshot its own expiration"),
        ("keepLastSnapshots", &[], "a stop takes no snapshot here, and keeps the files without one"),
        ("egress_policy", &[], "this server does not filter what sandboxes send"),
        ("networkId", &[], "this server has no private networks"),
        ("expiryNotificationLeadTime", &[], "this server sends no notices; follow /v1/events"),
        ("credentials", &[], "this server does not broker credentials"),
    ];
    let mut take = |name| fields.take::<Value>(name, "JSON");
    for (name, harmless, reason) in rules {
        if take(name)?.is_some_and(|value| !harmless.contains(&value)) {
            return Err(ApiError::field(name, reason));
        }
    }
    if take("runtime")?.is_some_and(|value| !value.as_str().is_some_and(|name| name.starts_with("node"))) {
        return Err(ApiError::field("runtime", "the default image has Node; name an `image` for anything else"));
    }
    if take("node")?.is_some_and(|value| value != "control-plane" && value != "0" && value != 0) {
        return Err(ApiError::new(Code::UnusableNode, "node: the only node is control-plane"));
    }
    fields.take_in("disk_size_mb", 1..=65_536_u32).map(drop)
}

pub(crate) fn class(fields: &mut Fields) -> Answer<Option<Class>> {
    let named = fields.take_word("lifecycle", "ephemeral or workspace", Class::parse)?;
    let implied = fields.take_flag("persistent")?.map(|yes| if yes { Class::Workspace } else { Class::Ephemeral });
    if named.zip(implied).is_some_and(|(named, implied)| named != implied) {
        return Err(ApiError::field("persistent", "contradicts lifecycle"));
    }
    Ok(named.or(implied))
}

fn idle_timeout(fields: &mut Fields) -> Answer<Option<Duration>> {
    let seconds: Option<u64> = fields.take("timeout_secs", "a whole number of seconds")?;
    let millis: Option<u64> = fields.take("timeout", "a whole number of milliseconds")?;
    Ok(seconds.or(millis.map(|millis| millis / 1000)).map(|seconds| Duration::from_secs(seconds.clamp(60, 86_400))))
}

fn distinct_ports(sent: Vec<Port>) -> Option<Vec<Port>> {
    let first_of_each = sent.iter().enumerate().filter(|(index, port)| !sent[..*index].contains(port));
    (sent.len() <= MAX_PORTS).then(|| first_of_each.map(|(_, port)| *port).collect())
}

fn limits(fields: &mut Fields) -> Answer<Limits> {
    let (cpus, megabytes) = (0.01..=16.0, 6..=32_768);
    let mut resources = fields.take_object("resources", RESOURCES)?;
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

    fn parse(body: &str) -> Answer<Spec> {
        let mut fields = Fields::parse(body.as_bytes())?;
        fields.allow_only("", &[CHANGEABLE, FIXED, TOLERATED].concat())?;
        let mut spec = Spec::new(wakegate_lifecycle::Owner::admin(), Class::Ephemeral);
        fill(&mut spec, &mut fields, None).map(|()| spec)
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
            (r#"{"credentials": {"password": "s3cret"}}"#, "credentials: "),
            (r#""s3cret""#, "the body must be a JSON object"),
        ] {
            let message = parse(body).err().unwrap().message;
            assert!(message.starts_with(start) && !message.contains("s3cret"), "{body} gave {message}");
        }
    }
}
