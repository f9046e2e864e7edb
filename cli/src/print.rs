//! Answers as tables, or as the JSON that they came as. Results go to standard output, and all else to standard error.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use tabwriter::TabWriter;

use crate::client::{Client, items};

/// A heading, and the JSON pointer of what stands under it.
pub(crate) type Column = (&'static str, &'static str);

impl Client {
    pub(crate) fn table(&self, answer: &Value, key: &str, columns: &[Column]) -> Result<()> {
        let headings = Vec::from_iter(columns.iter().map(|(heading, _)| heading.to_uppercase()));
        let row = |item| Vec::from_iter(columns.iter().map(|(_, pointer)| cell(item, pointer)));
        self.print(answer, [headings].into_iter().chain(items(answer, key).iter().map(row)))
    }

    /// One thing, a field to a line. Empty fields are left out.
    pub(crate) fn fields(&self, answer: &Value, columns: &[Column]) -> Result<()> {
        let rows = columns.iter().map(|(heading, pointer)| vec![(*heading).to_owned(), cell(answer, pointer)]);
        self.print(answer, rows.filter(|row| !row[1].is_empty()))
    }

    pub(crate) fn print(&self, answer: &Value, rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
        let mut out = TabWriter::new(io::stdout().lock());
        if self.prints_json {
            writeln!(out, "{:#}", answer)?;
        } else {
            rows.into_iter().try_for_each(|row| writeln!(out, "{}", row.join("\t")))?;
        }
        Ok(out.flush()?)
    }

    pub(crate) fn say(&self, answer: &Value, line: impl Into<String>) -> Result<()> {
        self.print(answer, [vec![line.into()]])
    }
}

pub(crate) fn cell(item: &Value, pointer: &str) -> String {
    let value = item.pointer(pointer).unwrap_or_default();
    let time = value.as_i64().and_then(|millis| jiff::Timestamp::from_millisecond(millis).ok());
    let is_time = pointer.ends_with("At") || pointer.ends_with("_at") || pointer.ends_with("/at");
    match (time.or_else(|| value.as_str()?.parse().ok()).filter(|_| is_time), value.as_u64()) {
        (Some(time), _) => format!("{time:.0}"),
        (_, Some(bytes)) if pointer.ends_with("_bytes") => HumanBytes(bytes).to_string(),
        // A sandbox chooses some of this text, and must not steer the terminal with it.
        _ => text(value).replace(char::is_control, " "),
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(all) => Vec::from_iter(all.iter().map(text)).join(","),
        Value::Object(all) => Vec::from_iter(all.iter().map(|(key, value)| format!("{key}={}", text(value)))).join(","),
        other => other.to_string(),
    }
}

/// Shown only on a terminal, until it is dropped.
pub(crate) fn spinner(message: &'static str) -> ProgressBar {
    let spinner = styled("{spinner} {msg} ({elapsed})", ProgressBar::new_spinner().with_message(message));
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

pub(crate) fn byte_bar(total: u64) -> ProgressBar {
    styled("{bar:40} {bytes} of {total_bytes}", ProgressBar::new(total))
}

fn styled(template: &str, bar: ProgressBar) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
