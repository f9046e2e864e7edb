//! The app that the end-to-end tests put behind the gateway. Usage: `test-app ADDRESS [LISTEN_QUEUE]`.
//!
//! With an address in RELAY_TO it only passes bytes on, so that a test can play the app itself.

use std::collections::HashMap;
use std::io::Write;
use std::net::ToSocketAddrs;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::body::{Body, Bytes};
use axum::extract::ws::WebSocketUpgrade;
use axum::extract::{DefaultBodyLimit, Path, Query, Request};
use axum::http::{HeaderMap, Method, Uri};
use axum::response::Response;
use axum::routing::{any, get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

static COUNT: AtomicU64 = AtomicU64::new(0);
/// Requests that wait on this go on at `POST /release`.
static RELEASED: Semaphore = Semaphore::const_new(0);

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let address = arguments[1].to_socket_addrs().unwrap().next().unwrap();
    let socket = wakegate_agent::socket_for(address).unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    let listener = socket.listen(arguments.get(2).map_or(1024, |queue| queue.parse().unwrap())).unwrap();
    println!("test app is listening");
    if let Ok(target) = std::env::var("RELAY_TO") {
        loop {
            tokio::spawn(relay(listener.accept().await.unwrap().0, target.clone()));
        }
    }

    let routes = Router::new()
        .route("/hello", get("hello"))
        .route("/count", get(async || (COUNT.fetch_add(1, Ordering::Relaxed) + 1).to_string()))
        .route("/peek", get(async || COUNT.load(Ordering::Relaxed).to_string()))
        .route("/env/{name}", get(async |Path(name): Path<String>| std::env::var(name).unwrap_or_default()))
        .route("/file", get(async |query: Params| std::fs::read(&query["path"]).unwrap_or_default()))
        .route("/record/{line}", any(record))
        .route("/respond", get(respond))
        .route("/bytes/{length}", get(async |Path(length): Path<usize>| Vec::from_iter((0..=250).cycle().take(length))))
        .route("/hold/{mebibytes}", get(hold))
        .route("/endless", get(endless))
        .route("/duplex", post(async |request: Request| request.into_body()))
        .route("/slow", get(slow))
        .route("/stream", get(two_parts))
        .route("/release", post(async || RELEASED.add_permits(1)))
        .route("/crash", post(async || -> () { std::process::exit(1) }))
        .route("/ws", any(websocket))
        .fallback(echo)
        .layer(DefaultBodyLimit::disable());
    axum::serve(listener.tap_io(|stream| stream.set_nodelay(true).unwrap()), routes).await.unwrap();
}

async fn relay(mut gateway: TcpStream, target: String) -> std::io::Result<(u64, u64)> {
    let mut test = TcpStream::connect(target).await?;
    gateway.set_nodelay(true).and_then(|()| test.set_nodelay(true))?;
    tokio::io::copy_bidirectional(&mut gateway, &mut test).await
}

type Params = Query<HashMap<String, String>>;

async fn echo(method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Json<Value> {
    let lines =
        |name| Vec::from_iter(headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())));
    let headers: HashMap<_, _> = headers.keys().map(|name| (name.as_str(), lines(name).join("\n"))).collect();
    let sum: u64 = body.iter().map(|byte| u64::from(*byte)).sum();
    Json(
        json!({ "method": method.as_str(), "uri": uri.to_string(), "headers": headers, "length": body.len(), "sum": sum }),
    )
}

/// Appends to `record.log` in the work directory, and echoes the body.
async fn record(Path(line): Path<String>, body: Bytes) -> Bytes {
    let mut log = std::fs::OpenOptions::new().create(true).append(true).open("record.log").unwrap();
    log.write_all(format!("{line}\n").as_bytes()).unwrap();
    body
}

/// Every parameter but `status` becomes a header.
async fn respond(Query(parameters): Query<Vec<(String, String)>>) -> Response {
    let add = |response: axum::http::response::Builder, (name, value): (String, String)| match name.as_str() {
        "status" => response.status(value.as_str()),
        _ => response.header(name, value),
    };
    parameters.into_iter().fold(Response::builder(), add).body(Body::empty()).unwrap()
}

async fn slow() -> &'static str {
    COUNT.fetch_add(1, Ordering::Relaxed);
    RELEASED.acquire().await.unwrap().forget();
    "released"
}

/// Grows what the app holds in memory to this size, and answers with a checksum of it.
async fn hold(Path(mebibytes): Path<usize>) -> String {
    static HELD: Mutex<Vec<[u64; 512]>> = Mutex::new(Vec::new());
    let mut pages = HELD.lock().unwrap();
    pages.resize_with(mebibytes << 8, || {
        let mut page = [fastrand::u64(..); 512];
        // The kernel does not write out a page of one repeated word.
        page[1] = 1;
        page
    });
    pages.iter().fold(0, |sum, page| sum ^ page[0]).to_string()
}

/// Counts its pieces.
async fn endless() -> Body {
    Body::from_stream(stream::repeat_with(|| {
        COUNT.fetch_add(1, Ordering::Relaxed);
        Ok::<_, std::io::Error>(&[0; 1 << 16][..])
    }))
}

async fn two_parts() -> Body {
    Body::from_stream(stream::iter(["first"]).chain(stream::once(slow())).map(Ok::<_, std::io::Error>))
}

async fn websocket(upgrade: WebSocketUpgrade) -> Response {
    upgrade.protocols(["chat", "vite-hmr", "vite-ping"]).on_upgrade(async |socket| {
        let (sender, receiver) = socket.split();
        let _ = receiver.forward(sender).await;
    })
}
