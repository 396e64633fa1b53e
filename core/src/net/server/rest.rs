//! The few routes of Couchbase's REST API that its DCP clients start from. All are read-only, and
//! show only the cluster config.
//!
//! They are served on the server's own port, so they have its TLS, its user and its limit on
//! connections, and no node needs to learn a second port of another. A connection has one request,
//! and so one try at the password. Until it streams configs, a newer connection can evict it.

use std::io;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::cluster::{Audience, ClusterConfig};
use super::config::ListenerInfo;
use super::slots::ConnectionSlot;
use super::state::ServerState;
use crate::net::connection::host_and_port;
use crate::net::error::Error;
use crate::net::hello::{BUCKET, VERSION};
use crate::net::protocol::to_json;
use crate::net::socket::Io;

const MAX_HEAD_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// How much is read and dropped after a request's head, such as the body of a `POST`.
const MAX_IGNORED_BYTES: u64 = 64 << 10;
/// How long a client has to read a response. A stream of configs also ends then, and clients ask again.
const RESPONSE_TIME: Duration = Duration::from_secs(60);
/// How long a client has to close its end after a response.
const CLOSE_TIME: Duration = Duration::from_secs(2);
/// How often a stream looks for a new config. Nothing announces every change that a config shows,
/// such as a replica's disconnection. Clients of the binary request ask less often.
const STREAM_INTERVAL: Duration = Duration::from_millis(500);
const CONFIG_SEPARATOR: &[u8] = b"\n\n\n\n";

/// A refused request: its status line, any header that belongs to that, and the reason.
#[derive(Clone, Copy)]
struct HttpError(&'static str, &'static str);

const MALFORMED: HttpError = HttpError("400 Bad Request", "this is neither HTTP nor a frame");
const NOT_LOGGED_IN: HttpError = HttpError(
    "401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"seqfeed\"",
    "give the node's user and password",
);
const NEEDS_TLS: HttpError = HttpError(
    "403 Forbidden",
    "HTTP sends the password as it is, so beyond loopback it needs TLS, or --allow-plain-without-tls",
);
const NO_ROUTE: HttpError = HttpError(
    "404 Not Found",
    "seqfeed has only the routes that DCP clients need here; /health and /metrics are at --http",
);
const NO_BUCKET: HttpError = HttpError("404 Not Found", "the only bucket is \"default\"");
const READ_ONLY: HttpError = HttpError(
    "405 Method Not Allowed\r\nAllow: GET",
    "seqfeed cannot be managed over HTTP; use the seqfeed command",
);
const TOO_LONG: HttpError = HttpError(
    "431 Request Header Fields Too Large",
    "the request is too long",
);
const NOT_READY: HttpError = HttpError(
    "503 Service Unavailable",
    "the node is starting, or its cluster has yet to form",
);
const BUSY: HttpError = HttpError(
    "503 Service Unavailable",
    "the node has reached its limit on connections",
);

/// Whether a connection that starts with this byte speaks HTTP. No frame starts with a letter.
pub(super) fn is_http(first_byte: u8) -> bool {
    first_byte.is_ascii_uppercase()
}

struct Request {
    is_get: bool,
    path: String,
    /// The host that the client has connected to.
    host: Option<String>,
    /// The decoded `USER:PASSWORD`. It is empty if the header is of any other kind.
    login: Option<Vec<u8>>,
}

impl Request {
    /// Returns `None` if the head has yet to arrive whole.
    fn parse(bytes: &[u8]) -> Result<Option<Self>, HttpError> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        match head.parse(bytes) {
            Ok(httparse::Status::Complete(_)) => {}
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
            Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(TOO_LONG),
            Err(_) => return Err(MALFORMED),
        }
        let header = |name: &str| {
            let found = (head.headers.iter()).find(|header| header.name.eq_ignore_ascii_case(name));
            found.map(|header| str::from_utf8(header.value).unwrap_or_default())
        };
        let host = header("host").and_then(|host| {
            let with_port = format!("{host}:80");
            let address = host_and_port(host).or_else(|_| host_and_port(&with_port));
            Some(address.ok()?.0.to_owned())
        });
        let login = header("authorization").map(|value| match value.split_once(' ') {
            Some((scheme, text)) if scheme.eq_ignore_ascii_case("basic") => {
                STANDARD.decode(text.trim()).unwrap_or_default()
            }
            _ => Vec::new(),
        });
        let path = head.path.and_then(|target| target.split('?').next());
        Ok(Some(Self {
            is_get: head.method == Some("GET"),
            path: path.unwrap_or_default().to_owned(),
            host,
            login,
        }))
    }

    async fn read(io: &mut impl Io) -> Result<Result<Self, HttpError>, Error> {
        let mut bytes = Vec::with_capacity(MAX_HEAD_BYTES);
        loop {
            let room = (MAX_HEAD_BYTES - bytes.len()) as u64;
            if io.take(room).read_buf(&mut bytes).await? == 0 {
                return Err(Error::Closed);
            }
            if let Some(parsed) = Self::parse(&bytes).transpose() {
                return Ok(parsed);
            }
        }
    }

    fn check_login(&self, server: &ServerState, via: ListenerInfo) -> Result<(), HttpError> {
        let Some(account) = &server.account else {
            return Ok(());
        };
        let refusal = match &self.login {
            // The password is not checked, so the response reveals nothing about it. The status is
            // not 401, which would prompt a client to send one.
            _ if !via.allows_plain => NEEDS_TLS,
            Some(login) if account.accepts_basic(login) => return Ok(()),
            _ => NOT_LOGGED_IN,
        };
        if self.login.is_some() {
            server.count_failed_login();
        }
        Err(refusal)
    }
}

enum Response {
    Json(serde_json::Value),
    ConfigStream,
}

/// Answers one request, whose head must arrive within `login_time`.
pub(super) async fn serve(
    server: &ServerState,
    mut slot: ConnectionSlot,
    mut io: impl Io,
    via: ListenerInfo,
    login_time: Duration,
) -> Result<(), Error> {
    let request = tokio::select! {
        request = timeout(login_time, Request::read(&mut io)) => request,
        () = slot.evicted() => return Err(server.count_rejection()),
    };
    let request = request.map_err(|_| Error::Timeout(server.config.login_timeout))??;
    let audience = Audience {
        server: &server.config,
        via,
        host: request.as_ref().ok().and_then(|it| it.host.as_deref()),
    };
    let response = match &request {
        Ok(request) => route(server, request, audience),
        Err(error) => Err(*error),
    };
    // A client redials at once when its stream ends. If streams could be evicted, then at the limit
    // they would evict each other without end, and with them every connection that is logging in.
    if matches!(response, Ok(Response::ConfigStream)) && !slot.establish() {
        return Err(server.count_rejection());
    }
    tokio::select! {
        sent = respond(server, io, response, audience) => Ok(sent?),
        () = slot.evicted() => Err(server.count_rejection()),
    }
}

async fn respond(
    server: &ServerState,
    mut io: impl Io,
    response: Result<Response, HttpError>,
    audience: Audience<'_>,
) -> io::Result<()> {
    let sending = async {
        match response {
            Ok(Response::Json(json)) => send(&mut io, "200 OK", &json).await,
            Ok(Response::ConfigStream) => stream_configs(server, &mut io, audience).await,
            Err(error) => send_error(&mut io, error).await,
        }
    };
    timeout(RESPONSE_TIME, sending).await.unwrap_or(Ok(()))?;
    close(io).await;
    Ok(())
}

/// Answers a connection that is past the limit on connections.
pub(super) async fn refuse(mut io: impl Io) -> Result<(), Error> {
    send_error(&mut io, BUSY).await?;
    close(io).await;
    Ok(())
}

fn route(
    server: &ServerState,
    request: &Request,
    audience: Audience<'_>,
) -> Result<Response, HttpError> {
    request.check_login(server, audience.via)?;
    if !request.is_get {
        return Err(READ_ONLY);
    }
    let of_bucket = || with_config(server, |config| config.of_bucket(audience));
    let path = Vec::from_iter(request.path.split('/').filter(|part| !part.is_empty()));
    Ok(Response::Json(match path[..] {
        // The SDKs' ping asks for the first of these, and gocbcore's for the second.
        [] | ["whoami"] => json!({"id": server.account.as_ref().map_or("", |it| it.user())}),
        ["pools"] => json!({"implementationVersion": VERSION}),
        ["pools", "default", "nodeServices"] => {
            with_config(server, |config| config.of_nodes(audience))?
        }
        ["pools", "default", "buckets"] => json!([of_bucket()?]),
        ["pools", "default", "b" | "buckets", BUCKET] => of_bucket()?,
        ["pools", "default", "bs" | "bucketsStreaming", BUCKET] => {
            return with_config(server, |_| Response::ConfigStream);
        }
        [
            "pools",
            "default",
            "b" | "buckets" | "bs" | "bucketsStreaming",
            _,
        ] => return Err(NO_BUCKET),
        _ => return Err(NO_ROUTE),
    }))
}

fn with_config<T>(
    server: &ServerState,
    read: impl FnOnce(&ClusterConfig) -> T,
) -> Result<T, HttpError> {
    if *server.is_starting.borrow() {
        return Err(NOT_READY);
    }
    let mut config = server.cluster_config.lock();
    let config = config.refresh(server.table(), &server.config);
    config.map(|config| read(config)).map_err(|_| NOT_READY)
}

/// Sends the config, and then each new one, until the client closes or the server stops.
async fn stream_configs(
    server: &ServerState,
    io: &mut impl Io,
    audience: Audience<'_>,
) -> io::Result<()> {
    let (mut bytes, mut sent) = (head("200 OK", None), None);
    while let Ok(new) = with_config(server, |config| {
        let is_new = sent.replace(config.version()) != Some(config.version());
        is_new.then(|| config.of_bucket(audience))
    }) {
        if let Some(config) = new {
            bytes.extend(to_json(&config).iter().chain(CONFIG_SEPARATOR));
            io.write_all(&std::mem::take(&mut bytes)).await?;
            io.flush().await?;
        }
        // The client has nothing more to say, so a read returns only as it leaves.
        if timeout(STREAM_INTERVAL, io.read_u8()).await.is_ok() || *server.is_stopping.borrow() {
            break;
        }
    }
    Ok(())
}

/// With no length, the body ends with the connection.
fn head(status: &str, body_bytes: Option<usize>) -> Vec<u8> {
    let length = body_bytes.map_or(String::new(), |bytes| {
        format!("Content-Length: {bytes}\r\n")
    });
    let headers = "Content-Type: application/json\r\nConnection: close";
    format!("HTTP/1.1 {status}\r\n{headers}\r\n{length}\r\n").into_bytes()
}

async fn send(io: &mut impl Io, status: &str, json: &serde_json::Value) -> io::Result<()> {
    let body = to_json(json);
    io.write_all(&[head(status, Some(body.len())), body].concat())
        .await
}

async fn send_error(io: &mut impl Io, HttpError(status, reason): HttpError) -> io::Result<()> {
    send(io, status, &json!({"errors": {"_": reason}})).await
}

/// Waits for the client to close, since a socket that closes with unread bytes may lose its response.
async fn close(mut io: impl Io) {
    let closing = async {
        io.shutdown().await?;
        tokio::io::copy(&mut io.take(MAX_IGNORED_BYTES), &mut tokio::io::sink()).await
    };
    let _ = timeout(CLOSE_TIME, closing).await;
}
