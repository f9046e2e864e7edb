//! `shell`: this terminal, joined to one in the sandbox.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use futures_util::{SinkExt, StreamExt};
use reqwest::Method;
use rustix::stdio::stdout;
use rustix::termios::{Termios, tcgetwinsize};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::exec::{Destination, standard_input};
use crate::client::Client;
use crate::print::cell;
use crate::terminal::Terminal;

/// Ctrl-D, which ends the input of a terminal.
const END_OF_INPUT: &[u8] = &[4];
/// A shell drops one that comes before it has set its terminal up.
const REPEAT_END_EVERY: Duration = Duration::from_millis(200);
/// Ctrl-], as in telnet.
const LEAVE: &[u8] = &[0x1d];

#[derive(Args)]
pub struct Shell {
    sandbox: String,
    /// A name under which the terminal lives on, and can be joined again. Ctrl-] leaves it
    #[arg(long)]
    tab: Option<String>,
    /// A shell line to run instead of a shell
    #[arg(short, long, value_name = "LINE")]
    command: Option<String>,
}

impl Shell {
    /// Returns the shell's exit code.
    pub(super) async fn run(self, client: &Client) -> Result<i64> {
        let (key, (cols, rows)) = (generate_key(), window_size());
        let request = client
            .request(Method::GET, &format!("{}/terminal", client.sandbox(&self.sandbox).await?))
            .query(&[("tab", Some(self.tab.as_ref().unwrap_or(&key))), ("cmd", self.command.as_ref())])
            .query(&[("keep", self.tab.is_some())])
            .query(&[("cols", cols), ("rows", rows)])
            .header("connection", "upgrade")
            .header("upgrade", "websocket")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", &key);
        let upgraded = client.send(request).await?.upgrade().await?;
        let (mut to_server, mut from_server) =
            WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await.split();

        let (mut resizes, mut terminate) = (signal(SignalKind::window_change())?, signal(SignalKind::terminate())?);
        let raw = Terminal::change(Termios::make_raw);
        let send = async {
            let mut keys = standard_input();
            loop {
                tokio::select! {
                    typed = keys.recv() => match typed {
                        Some(bytes) if bytes == LEAVE && raw.is_some() => return anyhow::Ok(()),
                        Some(bytes) => to_server.send(Message::binary(bytes)).await?,
                        None => {
                            to_server.send(Message::binary(END_OF_INPUT)).await?;
                            tokio::time::sleep(REPEAT_END_EVERY).await;
                        }
                    },
                    _ = resizes.recv() => {
                        let (cols, rows) = window_size();
                        to_server.send(Message::text(json!({ "type": "resize", "cols": cols, "rows": rows }).to_string())).await?;
                    }
                }
            }
        };
        let receive = async {
            while let Some(message) = from_server.next().await {
                match message? {
                    Message::Binary(bytes) => Destination::OwnStreams.write(false, &bytes)?,
                    Message::Text(json) => match serde_json::from_str::<Value>(&json)? {
                        news if news["type"] == "exit" => return Ok(news["code"].as_i64().unwrap_or(0)),
                        news if news["type"] == "error" => bail!("{}", cell(&news, "/message")),
                        _ => {}
                    },
                    _ => {}
                }
            }
            bail!("the connection broke")
        };
        tokio::select! {
            code = receive => code,
            // If sending fails, receiving says why.
            Ok(()) = send => Ok(0),
            _ = terminate.recv() => bail!("terminated"),
        }
    }
}

fn window_size() -> (u16, u16) {
    tcgetwinsize(stdout()).ok().filter(|size| size.ws_col > 0).map_or((80, 24), |size| (size.ws_col, size.ws_row))
}
