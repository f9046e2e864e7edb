//! A terminal over a WebSocket. Binary frames are its bytes, and text frames are JSON with a `type`.
//!
//! A quiet terminal holds no lease. It stays open through a freeze, and the next key wakes the sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use nix::sys::signal::Signal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;
use wakegate_agent::protocol::{Input, JobId, JobSpec, MAX_INPUT_BYTES, WindowSize};
use wakegate_agent::{AgentError, Heard, JobOutput};
use wakegate_lifecycle::{Error, Sandbox};

use super::{SANDBOX, SESSION};
use crate::Api;
use crate::caller::{Caller, Inside};
use crate::error::{Answer, ApiError, Code};
use crate::expiring::Expiring;
use crate::input::{Field, Fields, Kind, Query, optional, required, values};
use crate::route::{EXEC, Needs, Route, get, post};

const PING_EVERY: Duration = Duration::from_secs(30);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(5);
const TICKET_PATH: &str = "/v2/terminal";

/// Each opens one terminal, for a client that cannot send a header.
pub(crate) type Tickets = Expiring<(Caller, Arc<Sandbox>), 60, 256>;

const OPTIONS: &[Field] = &[
    optional("tab", Kind::Text, "Its name. Coming back to a tab replays its last output. Default: main"),
    optional("cmd", Kind::Text, "A line for sh -c. Default: a shell"),
    optional("cols", Kind::Whole, "Default: 80"),
    optional("rows", Kind::Whole, "Default: 24"),
    optional("keep", Kind::Flag, "false hangs it up when the socket closes"),
];

pub(super) fn routes() -> Vec<Route> {
    let ticket = [required("token", Kind::Text, "From /interactive")];
    vec![
        get(format!("{SANDBOX}/terminal"), EXEC, open_tab, "Open a terminal, as a WebSocket")
            .query(OPTIONS)
            .gives_nothing(101),
        post(format!("{SESSION}/interactive"), EXEC, issue_ticket, "Get a ticket for one terminal")
            .gives::<Ticket>(200),
        get(TICKET_PATH, Needs::Nothing, redeem_ticket, "Open a terminal with a ticket")
            .query(&ticket)
            .gives_nothing(101),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Ticket {
    url: String,
    /// Good once, for a minute.
    token: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Control {
    Resize(WindowSize),
    Start {
        command: String,
        #[serde(default)]
        args: Vec<String>,
        /// Each is `NAME=value`.
        #[serde(default)]
        env: Vec<String>,
        cwd: Option<String>,
        cols: u16,
        rows: u16,
    },
}

struct Terminal {
    sandbox: Arc<Sandbox>,
    job: JobId,
    outlives_socket: bool,
}

type Upgrade = Result<WebSocketUpgrade, WebSocketUpgradeRejection>;

fn accept(upgrade: Upgrade) -> Answer<WebSocketUpgrade> {
    let upgrade = upgrade.map_err(|_| ApiError::new(Code::Invalid, "this call takes a WebSocket handshake"))?;
    Ok(upgrade.max_message_size(MAX_INPUT_BYTES).max_frame_size(MAX_INPUT_BYTES))
}

async fn open_tab(
    Inside(sandbox): Inside,
    State(api): State<Api>,
    caller: Caller,
    query: Query,
    upgrade: Upgrade,
) -> Answer<Response> {
    let tab = Some(query.get("tab").unwrap_or("main").to_owned()).filter(|tab| values::is_line(tab) && tab.len() <= 64);
    let tab = tab.ok_or_else(|| ApiError::field("tab", "must be one line of 1 to 64 bytes"))?;
    let size = |name, default| Ok::<_, ApiError>(query.parse(name, "a number up to 65535")?.unwrap_or(default));
    let input = Input::Terminal(WindowSize { cols: size("cols", 80)?, rows: size("rows", 24)? });
    let argv = query.get("cmd").map(|line| ["sh", "-c", line].map(str::to_owned).into()).unwrap_or_default();
    let terminal = Terminal { sandbox, job: JobId::of_tab(&tab), outlives_socket: query.flag("keep")? != Some(false) };
    let upgrade = accept(upgrade)?;
    let (output, existed) = terminal.start(JobSpec { argv, input, ..JobSpec::default() }).await?;
    Ok(upgrade.on_upgrade(async move |mut socket| {
        let _ = socket.send(text(&json!({ "type": "ready", "tab_id": tab, "existed": existed }))).await;
        terminal.relay(socket, Ok(output), caller.dismissed(api)).await;
    }))
}

async fn issue_ticket(
    Inside(sandbox): Inside,
    State(api): State<Api>,
    caller: Caller,
    headers: HeaderMap,
    _: Fields,
) -> Answer<Json<Ticket>> {
    sandbox.visit().await?;
    // They only shape the answer to whoever sent them.
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let scheme = if header("x-forwarded-proto") == "https" { "wss" } else { "ws" };
    let token = api.tickets.add("wgk", &caller.owner.account, (caller.clone(), sandbox));
    Ok(Json(Ticket { url: format!("{scheme}://{}{TICKET_PATH}", header("host")), token }))
}

async fn redeem_ticket(State(api): State<Api>, query: Query, upgrade: Upgrade) -> Answer<Response> {
    let ticket = query.get("token").and_then(|token| api.tickets.take(token));
    let (caller, sandbox) =
        ticket.ok_or_else(|| ApiError::new(Code::Unauthorized, "token: it is unknown, used or too old"))?;
    let job = JobId::of_tab(&format!("{:x}", u128::from_be_bytes(wakegate_auth::random_bytes())));
    let terminal = Terminal { sandbox, job, outlives_socket: false };
    Ok(accept(upgrade)?.on_upgrade(async move |mut socket| {
        let started = async {
            let first = timeout(PING_EVERY, socket.recv()).await.ok().flatten().and_then(Result::ok);
            let spec = first.and_then(|first| start_spec(serde_json::from_str(first.to_text().ok()?).ok()?));
            let spec = spec.ok_or_else(|| ApiError::new(Code::Invalid, "the first message must be a start"))?;
            if let Some(token) = &caller.token
                && !api.sandboxes.accounts().is_valid(token).await
            {
                return Err(void());
            }
            Ok(terminal.start(spec).await?.0)
        };
        let started = started.await;
        terminal.relay(socket, started, caller.dismissed(api)).await;
    }))
}

fn start_spec(control: Control) -> Option<JobSpec> {
    let Control::Start { command, args, env, cwd, cols, rows } = control else { return None };
    let mut argv = [vec![command], args].concat();
    // The SDK asks for root by putting this in front, and few images have the program.
    let privileged = argv.len() > 1 && argv[0] == "sudo";
    argv.drain(..usize::from(privileged));
    let env = BTreeMap::from_iter(
        env.iter().filter_map(|pair| pair.split_once('=')).map(|(name, value)| (name.into(), value.into())),
    );
    Some(JobSpec {
        argv,
        directory: cwd,
        env,
        privileged,
        timeout: None,
        input: Input::Terminal(WindowSize { cols, rows }),
    })
}

fn void() -> ApiError {
    ApiError::new(Code::Unauthorized, "the token no longer counts")
}

fn text(json: &Value) -> Message {
    Message::text(json.to_string())
}

impl Terminal {
    async fn start(&self, spec: JobSpec) -> Answer<(JobOutput, bool)> {
        let (visit, input) = (self.sandbox.visit().await?, spec.input);
        let (output, existed) = visit.during(visit.agent().run(self.job.clone(), spec)).await?;
        if let (true, Input::Terminal(size)) = (existed, input) {
            visit.during(visit.agent().resize(self.job.clone(), size)).await?;
        }
        Ok((output, existed))
    }

    async fn relay(self, socket: WebSocket, output: Answer<JobOutput>, dismissed: impl Future<Output = ()>) {
        let (mut to_client, from_client) = socket.split();
        let relay = async {
            let output = output?;
            tokio::select! {
                biased;
                () = dismissed => Err(void()),
                typed = self.type_in(from_client) => typed.map(|()| None),
                code = self.show(output, &mut to_client) => code,
            }
        };
        let last = match relay.await {
            Ok(code) => code.map(|code| json!({ "type": "exit", "code": code })),
            Err(error) => Some(json!({ "type": "error", "message": error.message })),
        };
        let goodbye = async {
            if let Some(last) = last {
                to_client.send(text(&last)).await?;
            }
            to_client.close().await
        };
        let _ = timeout(GOODBYE_TIMEOUT, goodbye).await;
        if !self.outlives_socket
            && self.sandbox.is_awake()
            && let Ok(visit) = self.sandbox.visit().await
        {
            let _ = visit.agent().signal(self.job, Signal::SIGHUP as i32).await;
        }
    }

    /// Returns the exit code, or None if the client has gone.
    async fn show(&self, mut output: JobOutput, client: &mut SplitSink<WebSocket, Message>) -> Answer<Option<i32>> {
        loop {
            let mut next = std::pin::pin!(output.next());
            let heard = loop {
                match timeout(PING_EVERY, &mut next).await {
                    Ok(heard) => break heard.map_err(Error::from)?,
                    Err(_) if client.send(Message::Ping(Default::default())).await.is_err() => return Ok(None),
                    Err(_) => {}
                }
            };
            match heard {
                Heard::Output(chunk) => {
                    self.sandbox.touch();
                    if client.send(Message::binary(chunk.bytes)).await.is_err() {
                        return Ok(None);
                    }
                }
                Heard::End(exit) => return Ok(exit.map(|exit| exit.code)),
            }
        }
    }

    async fn type_in(&self, mut client: SplitStream<WebSocket>) -> Answer<()> {
        while let Some(Ok(message)) = client.next().await {
            let job = self.job.clone();
            let outcome = match message {
                Message::Binary(keys) => {
                    let visit = self.sandbox.visit().await?;
                    visit.during(visit.agent().feed(job, None, &keys, false)).await.map(drop)
                }
                Message::Text(json) => {
                    let Ok(Control::Resize(size)) = serde_json::from_str(&json) else {
                        return Err(ApiError::new(
                            Code::Invalid,
                            "a text frame must be a resize; keys go in binary frames",
                        ));
                    };
                    let visit = self.sandbox.visit().await?;
                    visit.during(visit.agent().resize(job, size)).await
                }
                _ => Ok(()),
            };
            // The other direction tells of a terminal that has ended.
            if !matches!(outcome, Err(Error::Agent(AgentError::InputClosed))) {
                outcome?;
            }
        }
        Ok(())
    }
}
