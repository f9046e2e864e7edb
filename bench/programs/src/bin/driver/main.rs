//! The loads that h2load cannot make. It prints one line of JSON, and fails if any response is wrong.

mod client;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use futures_util::future::try_join_all;
use futures_util::{SinkExt, StreamExt};
use http_body_util::BodyExt;
use hyper::header::{HeaderMap, HeaderName};
use hyper::{Method, StatusCode};
use rustls::HandshakeKind;
use rustls::client::Resumption;
use tokio::io::AsyncReadExt;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use crate::client::Client;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ANY: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
const HTTP1: &str = "http/1.1";

#[derive(Parser)]
struct Options {
    load: Load,
    #[arg(long)]
    port: u16,
    #[arg(long)]
    path: String,
    /// The certificate to trust
    #[arg(long)]
    authority: PathBuf,
    /// How many visitors work at once
    #[arg(long)]
    clients: u32,
    /// How many times each does its work
    #[arg(long)]
    each: usize,
    /// The pause before each request or guess
    #[arg(long, default_value_t = 0)]
    pause_ms: u64,
    #[arg(long)]
    header: Vec<String>,
    /// HOST=COOKIES. The visitors are spread over them
    #[arg(long, required = true)]
    target: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Load {
    /// Requests over one HTTP/1.1 connection
    Requests,
    /// Messages of 128 bytes over one WebSocket
    Echo,
    /// New connections with one request each
    Full,
    Resumed,
    /// The same, but they stay open until standard input ends
    IdleH1,
    IdleH2,
    /// Wrong passwords, each visitor from an address of its own
    Guesses,
}

/// What one visitor did.
#[derive(Default)]
struct Tally {
    times: Vec<Duration>,
    resumed: usize,
    /// Whether each connection that is being held has been closed.
    held: Vec<Box<dyn Fn() -> bool + Send>>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options: &Options = Box::leak(Box::new(Options::parse()));
    let mut headers = HeaderMap::new();
    for header in &options.header {
        let (name, value) = header.split_once(": ").context("a header is NAME: VALUE")?;
        headers.insert(name.parse::<HeaderName>()?, value.parse()?);
    }
    let (shared, began) = (client::tls_config(&options.authority)?, Instant::now());
    let mut visitors = Vec::new();
    for (number, target) in (0..options.clients).zip(options.target.iter().cycle()) {
        let mut tls = shared.clone();
        tls.resumption = if options.load == Load::Resumed { Resumption::default() } else { Resumption::disabled() };
        let task = tokio::spawn(visit(options, Client::new(tls, options.port, target, headers.clone())?, number));
        visitors.push(async { task.await? });
    }
    let tallies = try_join_all(visitors).await?;

    let mut times: Vec<Duration> = tallies.iter().flat_map(|tally| tally.times.clone()).collect();
    times.sort();
    let report = serde_json::json!({
        "per_second": times.len() as f64 / began.elapsed().as_secs_f64(),
        "p99_millis": times[times.len() * 99 / 100].as_secs_f64() * 1000.0,
        "resumed": tallies.iter().map(|tally| tally.resumed).sum::<usize>(),
    });
    println!("{report}");
    if matches!(options.load, Load::IdleH1 | Load::IdleH2) {
        tokio::io::stdin().read_to_end(&mut Vec::new()).await?;
        let closed = tallies.iter().flat_map(|tally| &tally.held).filter(|is_closed| is_closed()).count();
        ensure!(closed == 0, "the proxy closed {closed} idle connections");
    }
    Ok(())
}

async fn visit(options: &Options, client: Client, number: u32) -> Result<Tally> {
    let (mut tally, path) = (Tally::default(), &options.path);
    let mut times = Vec::with_capacity(options.each);
    macro_rules! repeat {
        ($work:block) => {
            for _ in 0..options.each {
                if options.pause_ms > 0 {
                    tokio::time::sleep(Duration::from_millis(options.pause_ms)).await;
                }
                let began = Instant::now();
                $work
                times.push(began.elapsed());
            }
        };
    }
    match options.load {
        Load::Requests => {
            let mut sender = Client::http1(client.connect(ANY, HTTP1).await?).await?;
            repeat!({ client.get(&mut sender, path).await? });
        }
        Load::Echo => {
            let mut request = format!("wss://{}:{}{path}", client.host, client.port).into_client_request()?;
            request.headers_mut().extend(client.headers.clone());
            let config = Some(WebSocketConfig::default().read_buffer_size(4096));
            let stream = client.connect(ANY, HTTP1).await?;
            let (mut socket, _) = tokio_tungstenite::client_async_with_config(request, stream, config).await?;
            let message = Message::binary(vec![7; 128]);
            repeat!({
                socket.send(message.clone()).await?;
                ensure!(socket.next().await.transpose()?.as_ref() == Some(&message), "the echo differs");
            });
        }
        Load::Full | Load::Resumed | Load::IdleH1 => repeat!({
            let stream = client.connect(ANY, HTTP1).await?;
            tally.resumed += usize::from(stream.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed));
            let mut sender = Client::http1(stream).await?;
            client.get(&mut sender, path).await?;
            if options.load == Load::IdleH1 {
                tally.held.push(Box::new(move || sender.is_closed()));
            }
        }),
        Load::IdleH2 => repeat!({
            let sender = client.get_over_http2(path).await?;
            tally.held.push(Box::new(move || sender.is_closed()));
        }),
        Load::Guesses => {
            let address = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 1).to_bits() + number);
            let mut sender = Client::http1(client.connect(address, HTTP1).await?).await?;
            repeat!({
                let mut request = client.request(path)?.map(|_| "password=a+wrong+guess".into());
                *request.method_mut() = Method::POST;
                sender.ready().await?;
                let response = sender.send_request(request).await?;
                let refusals = [StatusCode::UNAUTHORIZED, StatusCode::TOO_MANY_REQUESTS];
                ensure!(refusals.contains(&response.status()), "a guess got {}", response.status());
                response.collect().await?;
            });
        }
    }
    Ok(Tally { times, ..tally })
}
