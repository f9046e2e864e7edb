//! Values that several calls take.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;
use wakegate_auth::Login;
use wakegate_lifecycle::Labels;

use super::{Field, Fields, Kind, TEXTS, optional};
use crate::error::{Answer, ApiError};

/// Linux refuses a longer argument or variable (MAX_ARG_STRLEN).
const MAX_STRING_BYTES: usize = (128 << 10) - 1;
const MAX_PATH_BYTES: usize = 4095;
const MAX_LINE_CHARS: usize = 255;
const MAX_LABELS: usize = 64;

pub(crate) const COMMAND: Kind = Kind::Either(&Kind::Text, &TEXTS);

pub(crate) const LABELS: &[Field] = &[
    optional("labels", Kind::TextMap, "Up to 64. They replace the old ones as a whole"),
    optional("metadata", Kind::TextMap, "Another name for labels"),
    optional("tags", Kind::TextMap, "Another name for labels"),
];

#[derive(Deserialize)]
#[serde(untagged)]
enum Command {
    Shell(String),
    Arguments(Vec<String>),
}

pub(crate) fn is_line(text: &str) -> bool {
    !text.trim().is_empty() && text.chars().count() <= MAX_LINE_CHARS && !text.contains(char::is_control)
}

pub(crate) fn is_runnable(argv: &[String]) -> bool {
    argv.first().is_some_and(|program| !program.is_empty()) && !argv.iter().any(|argument| argument.contains('\0'))
}

/// A path inside a sandbox.
pub(crate) fn path(name: &str, text: Option<&str>) -> Answer<String> {
    match text.ok_or_else(|| ApiError::required(name))? {
        text if text.split('/').any(|part| part == "..") => Err(ApiError::field(name, "must not hold ..")),
        text if text.is_empty() || text.len() > MAX_PATH_BYTES || text.contains('\0') => {
            Err(ApiError::field(name, format_args!("must be a path of 1 to {MAX_PATH_BYTES} bytes, without NUL")))
        }
        text => Ok(text.to_owned()),
    }
}

impl Fields {
    pub(crate) fn take_line(&mut self, name: &str) -> Answer<Option<String>> {
        self.take_if(name, "one line of 1 to 255 characters", |text: String| is_line(&text).then_some(text))
    }

    pub(crate) fn take_flag(&mut self, name: &str) -> Answer<Option<bool>> {
        self.take(name, "true or false")
    }

    pub(crate) fn take_path(&mut self, name: &str) -> Answer<Option<String>> {
        self.take::<String>(name, "a string")?.map(|text| path(name, Some(&text))).transpose()
    }

    /// Line breaks are allowed, since `base64` puts them in.
    pub(crate) fn take_base64(&mut self, name: &str) -> Answer<Option<Vec<u8>>> {
        self.take_if(name, "base64", |mut text: String| {
            text.retain(|c| !c.is_ascii_whitespace());
            BASE64_STANDARD.decode(text).ok()
        })
    }

    pub(crate) fn take_command(&mut self, name: &str) -> Answer<Option<Vec<String>>> {
        self.take_if(name, "a shell line or a list of arguments, not empty and without NUL", |command| {
            let argv = match command {
                Command::Shell(line) if line.trim().is_empty() => return None,
                Command::Shell(line) => vec!["sh".to_owned(), "-c".to_owned(), line],
                Command::Arguments(argv) => argv,
            };
            is_runnable(&argv).then_some(argv)
        })
    }

    pub(crate) fn take_env(&mut self) -> Answer<Option<BTreeMap<String, String>>> {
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
        let sent: Option<BTreeMap<String, Value>> = self.take("env", "an object of strings")?;
        sent.map(|sent| sent.into_iter().map(check).collect()).transpose()
    }

    pub(crate) fn take_labels(&mut self) -> Answer<Option<Labels>> {
        let fits = |(key, value): (&String, &String)| {
            is_line(key) && !key.contains('=') && (value.is_empty() || is_line(value))
        };
        let expected = format!(
            "an object of up to {MAX_LABELS} strings, with keys and values of one short line and no = in a key"
        );
        let mut taken = None;
        for Field { name, .. } in LABELS {
            let check = |labels: Labels| (labels.len() <= MAX_LABELS && labels.iter().all(fits)).then_some(labels);
            match self.take_if(name, &expected, check)? {
                Some(labels) if taken.as_ref().is_some_and(|taken| *taken != labels) => {
                    return Err(ApiError::field(name, "is another name for labels; give only one of them"));
                }
                labels => taken = labels.or(taken),
            }
        }
        Ok(taken)
    }

    /// From the fields `username` and `password`, each after `prefix`.
    pub(crate) fn take_login(&mut self, prefix: &str) -> Answer<Option<Login>> {
        let (user_field, password_field) = (format!("{prefix}username"), format!("{prefix}password"));
        let username = self.take_line(&user_field)?;
        // A token that is read from a file brings its line end along.
        let trimmed = |text: String| Some(text.trim_end_matches(['\r', '\n']).to_owned());
        let password = self.take_if(&password_field, "a string that is not empty", |text| {
            trimmed(text).filter(|text| !text.is_empty())
        })?;
        match (username, password) {
            (Some(username), Some(password)) => {
                Ok(Some(Login { username: username.into(), password: password.into() }))
            }
            (None, None) => Ok(None),
            _ => Err(ApiError::field(&user_field, format_args!("goes together with {password_field}"))),
        }
    }
}
