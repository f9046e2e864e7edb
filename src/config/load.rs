//! Reads the file and the variables. Every error names the key, and the line or variable that it came from.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use toml::de::DeTable;

use super::{BackendName, Config};

/// The settings, and where each came from.
pub(crate) struct Loaded {
    pub(crate) config: Config,
    file: String,
    text: String,
    variable_of_key: HashMap<String, String>,
}

pub(crate) fn load(path: Option<&Path>) -> Result<Loaded> {
    let read = |path: &Path| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let text = path.map(read).transpose()?.unwrap_or_default();
    Loaded::parse(path.unwrap_or(Path::new("")), text, |name| std::env::var(name).ok())
}

impl Loaded {
    fn parse(path: &Path, text: String, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut loaded =
            Self { config: Config::default(), file: path.display().to_string(), text, variable_of_key: HashMap::new() };
        loaded.config = loaded.read_file()?;
        let Config { data_dir, tls, .. } = &mut loaded.config;
        for relative in [Some(data_dir), tls.cert.as_mut(), tls.key.as_mut()].into_iter().flatten() {
            *relative = path.with_file_name("").join(&*relative);
        }
        loaded.apply_variables(variable)?;
        loaded.check()?;
        Ok(loaded)
    }

    /// An error about a key, such as `tls.cert`, that says where the key was set.
    pub(crate) fn blame(&self, key: &str, reason: impl std::fmt::Display) -> anyhow::Error {
        match (self.variable_of_key.get(key), self.offset_of(key)) {
            (Some(variable), _) => anyhow!("{variable}: {key}: {reason}"),
            (None, Some(offset)) => anyhow!("{}: {key}: {reason}", self.place(offset)),
            (None, None) => anyhow!("{key}: {reason}"),
        }
    }

    fn read_file(&self) -> Result<Config> {
        let offset = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
        let table = toml::Deserializer::parse(&self.text).map_err(|error| {
            let line = self.text.lines().nth(self.line_index(offset(&error))).unwrap_or_default();
            anyhow!(
                "{}: {}: {}",
                self.place(offset(&error)),
                line.split('=').next().unwrap_or_default().trim(),
                error.message()
            )
        })?;
        serde_path_to_error::deserialize(table).map_err(|error| {
            anyhow!("{}: {}: {}", self.place(offset(error.inner())), error.path(), error.inner().message())
        })
    }

    /// Looks up the variable of each key. Other `WAKEGATE_` variables, such as a sandbox's own, are none of its business.
    fn apply_variables(&mut self, variable: impl Fn(&str) -> Option<String>) -> Result<()> {
        for key in keys(&serde_json::to_value(&self.config)?) {
            let name = format!("WAKEGATE_{}", key.replace('.', "_").to_uppercase());
            let Some(text) = variable(&name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()) else {
                continue;
            };
            let with = |value: Value| {
                let mut all = serde_json::to_value(&self.config)?;
                *key.split('.').fold(&mut all, |table, part| &mut table[part]) = value;
                serde_json::from_value(all)
            };
            // A variable has no type, so `4` is a number where the key takes one, `a,b` a list likewise, and else text.
            let changed = match serde_json::from_str(&text) {
                Ok(typed @ (Value::Number(_) | Value::Bool(_))) => with(text.into()).or_else(|_| with(typed)),
                _ => {
                    let list = text.split(',').map(str::trim).collect();
                    with(text.as_str().into()).or_else(|error| with(list).map_err(|_| error))
                }
            };
            self.variable_of_key.insert(key.clone(), name);
            self.config = changed.map_err(|error| self.blame(&key, error))?;
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let Config { tls, backends, .. } = &self.config;
        let is_remote = |host: &String| !host.starts_with("unix://");
        for (key, is_wrong, reason) in [
            ("tls.cert", tls.cert.is_some() && tls.key.is_none(), "needs tls.key as well"),
            ("tls.key", tls.key.is_some() && tls.cert.is_none(), "needs tls.cert as well"),
            (
                "backends.default",
                backends.default == BackendName::Process && !backends.process.enabled,
                "add a [backends.process] section to allow commands on the host",
            ),
            (
                "backends.docker.host",
                backends.docker.host.as_ref().is_some_and(is_remote),
                "must be a unix:// socket, because the agent is mounted from this host",
            ),
        ] {
            if is_wrong {
                return Err(self.blame(key, reason));
            }
        }
        Ok(())
    }

    fn offset_of(&self, key: &str) -> Option<usize> {
        let root = DeTable::parse(&self.text).ok()?;
        let (mut table, mut offset) = (Some(root.get_ref()), None);
        for part in key.split('.') {
            let (name, value) = table?.iter().find(|(name, _)| name.get_ref() == part)?;
            (table, offset) = (value.get_ref().as_table(), Some(name.span().start));
        }
        offset
    }

    fn line_index(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }

    fn place(&self, offset: usize) -> String {
        format!("{}, line {}", self.file, self.line_index(offset) + 1)
    }
}

/// The dotted names of all leaves.
fn keys(settings: &Value) -> Vec<String> {
    let below = |(name, value): (&String, &Value)| match value {
        Value::Object(_) => keys(value).into_iter().map(|key| format!("{name}.{key}")).collect(),
        _ => vec![name.clone()],
    };
    settings.as_object().into_iter().flatten().flat_map(below).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXAMPLE: &str = include_str!("../../config.example.toml");

    fn parse(text: &str, variables: &[(&str, &str)]) -> Result<Config> {
        let variable =
            |wanted: &str| variables.iter().find(|(name, _)| *name == wanted).map(|(_, value)| (*value).to_owned());
        Loaded::parse(Path::new("wg.toml"), text.to_owned(), variable).map(|loaded| loaded.config)
    }

    #[test]
    fn the_example_shows_the_defaults_however_it_was_saved() {
        for text in [EXAMPLE.to_owned(), format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"))] {
            assert_eq!(parse(&text, &[]).unwrap(), Config::default());
        }
    }

    #[test]
    fn the_example_has_every_key() {
        let is_setting = |line: &&str| line.starts_with('[') || line.split(' ').nth(1) == Some("=");
        let all: Vec<&str> = EXAMPLE.lines().map(|line| line.trim_start_matches("# ")).filter(is_setting).collect();
        let text = all.join("\n");
        let shown: Value = toml::from_str(&text).unwrap();
        assert_eq!(keys(&shown), keys(&serde_json::to_value(Config::default()).unwrap()));
        assert!(parse(&text, &[]).unwrap().backends.process.enabled);
    }

    #[test]
    fn a_wrong_setting_names_its_key_and_line() {
        for (text, start) in [
            ("\n[gateway]\nworkerz = 1", "wg.toml, line 3: gateway.workerz: unknown field"),
            ("[gateway]\nworkers = 0", "wg.toml, line 2: gateway.workers: must be from 1 to 1024"),
            (
                "[gateway]\n\nhttps = \"8443\"",
                "wg.toml, line 3: gateway.https: \"8443\" is not an IP address and a port",
            ),
            ("\ndomain = preview.test", "wg.toml, line 2: domain: "),
            ("[backends]\ndefault = \"vm\"", "wg.toml, line 2: backends.default: unknown variant"),
            ("[backends]\n\ndefault = \"process\"", "wg.toml, line 3: backends.default: add a [backends.process]"),
            ("\ntls.key = \"k\"", "wg.toml, line 2: tls.key: needs tls.cert"),
        ] {
            let error = parse(text, &[]).unwrap_err().to_string();
            assert!(error.starts_with(start), "{error}");
        }
    }

    #[test]
    fn variables_win_over_the_file() {
        let variables = [
            ("WAKEGATE_GATEWAY_WORKERS", " 3 "),
            ("WAKEGATE_BACKENDS_DOCKER_IMAGE", "24"),
            ("WAKEGATE_BACKENDS_PROCESS_ENABLED", "true"),
            ("WAKEGATE_SANDBOX_ID", "not a setting"),
        ];
        let config = parse("gateway.workers = 1", &variables).unwrap();
        assert_eq!((config.gateway.workers.unwrap().0, &*config.backends.docker.image), (3, "24"));
        assert!(config.backends.process.enabled);
        let error = parse("", &[("WAKEGATE_GATEWAY_WORKERS", "0")]).unwrap_err();
        assert_eq!(error.to_string(), "WAKEGATE_GATEWAY_WORKERS: gateway.workers: must be from 1 to 1024");
    }

    #[test]
    fn words_are_read_in_any_letter_case() {
        let config = parse("backends = { default = 'Process ', process = {} }", &[("WAKEGATE_LOG_LEVEL", "DEBUG")]);
        let Config { backends, log_level, .. } = config.unwrap();
        assert_eq!((backends.default, log_level), (BackendName::Process, super::super::LogLevel::Debug));
    }

    #[test]
    fn paths_start_from_the_files_folder() {
        let loaded =
            Loaded::parse(Path::new("/etc/wakegate/wg.toml"), "data_dir = \"data\"".to_owned(), |_| None).unwrap();
        assert_eq!(loaded.config.data_dir, Path::new("/etc/wakegate/data"));
    }
}
