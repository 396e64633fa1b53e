//! Calls etcd's JSON gateway over HTTP, on whichever endpoint answers.
//!
//! The gateway sends bytes as base64 and 64-bit integers as strings, and leaves out any field that
//! is zero, false or empty. A call that streams sends lines, each with a `result` or an `error`.

use std::io;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::net::connection::host_and_port;
use crate::net::login::Credentials;
use crate::net::socket::Io;
use crate::net::tcp;
use crate::net::tls::ClientTls;
use crate::store_api::{BoxError, with_causes};
use crate::sync::Arc;

/// This is many times a cluster's map and the registrations of all its nodes.
const MAX_REPLY_BYTES: usize = 4 << 20;
/// The gRPC statuses of a wrong login, and of a key that the user may not touch.
const REFUSALS: [u64; 2] = [3, 7];
const NO_LOGINS: &str = "etcdserver: authentication is not enabled";

/// A call to etcd has failed. One that changes a key may have done so all the same.
#[derive(Clone, Debug, thiserror::Error)]
#[error("etcd at {address}: {cause}")]
pub(in crate::net) struct EtcdError {
    address: String,
    cause: String,
    /// Whether a setting is wrong, so that waiting will not help.
    pub(in crate::net) is_refusal: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

/// The members of an etcd cluster, and how to reach them.
#[derive(Debug)]
pub(super) struct Endpoints {
    pub(super) addresses: Vec<String>,
    pub(super) tls: Option<ClientTls>,
    pub(super) credentials: Option<Credentials>,
    pub(super) timeout: Duration,
    /// How often an endpoint has failed, which selects the one that every connection uses next.
    pub(super) failures: watch::Sender<usize>,
}

/// One connection to etcd, which is made when it is needed.
#[derive(Debug)]
pub(super) struct Gateway {
    endpoints: Arc<Endpoints>,
    /// A call takes this out, so that one which is dropped half way leaves no connection behind.
    connection: Option<HttpConnection>,
}

#[derive(Debug)]
struct HttpConnection {
    address: String,
    sender: SendRequest<Full<Bytes>>,
    token: Option<String>,
    driver: JoinSet<hyper::Result<()>>,
}

/// The lines of a call that streams.
pub(super) struct ReplyStream {
    body: Incoming,
    unread: Vec<u8>,
    _connection: HttpConnection,
}

pub(super) fn encode(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub(super) fn bytes_in(field: &Value) -> Vec<u8> {
    (STANDARD.decode(field.as_str().unwrap_or_default())).unwrap_or_default()
}

pub(super) fn number_in(field: &Value) -> u64 {
    (field.as_str().and_then(|text| text.parse().ok())).unwrap_or(0)
}

/// Returns the message in a reply or in one line of a stream, or the error that it holds.
fn parse(bytes: &[u8]) -> Result<Value, BoxError> {
    let mut reply: Value = serde_json::from_slice(bytes).unwrap_or_default();
    if let Some(result) = reply.get_mut("result") {
        reply = result.take();
    }
    if reply["header"].is_object() {
        return Ok(reply);
    }
    let error = Some(&reply["error"]).filter(|it| it.is_object());
    let error = error.unwrap_or(&reply);
    let brief = |text: &str| String::from_iter(text.trim().chars().take(300));
    let Some(message) = error["message"].as_str().map(brief) else {
        let text = brief(&String::from_utf8_lossy(bytes));
        return Err(Refusal(format!(
            "its answer is not that of etcd's JSON gateway: {text:?}"
        ))
        .into());
    };
    let code = error["code"].as_u64().or(error["grpc_code"].as_u64());
    match code.is_some_and(|code| REFUSALS.contains(&code)) {
        true => Err(Refusal(message).into()),
        false => Err(message.into()),
    }
}

fn is_refusal(cause: &BoxError) -> bool {
    let first: &dyn std::error::Error = &**cause;
    let mut causes = std::iter::successors(Some(first), |cause| cause.source());
    // This is how TLS reports a certificate that either end refuses.
    let is_of_tls = |cause: &io::Error| cause.kind() == io::ErrorKind::InvalidData;
    cause.is::<Refusal>() || causes.any(|cause| cause.downcast_ref().is_some_and(is_of_tls))
}

async fn connect(host: &str, port: u16, tls: Option<&ClientTls>) -> io::Result<Box<dyn Io>> {
    let stream = TcpStream::connect((host, port)).await?;
    tcp::tune(&stream)?;
    match tls {
        Some(tls) => Ok(Box::new(tls.connect(host, stream).await?)),
        None => Ok(Box::new(stream)),
    }
}

impl HttpConnection {
    async fn open(endpoints: &Endpoints, address: &str) -> Result<Self, BoxError> {
        let (host, port) = host_and_port(address)?;
        let stream = connect(host, port, endpoints.tls.as_ref()).await?;
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
        let mut connection = Self {
            address: address.to_owned(),
            sender,
            token: None,
            driver: JoinSet::from_iter([driver]),
        };
        if let Some(Credentials { user, password }) = &endpoints.credentials {
            let login = json!({"name": user, "password": password});
            connection.token = match connection.call("auth/authenticate", &login).await {
                // A cluster can then keep running while etcd's logins are turned on or off.
                Err(cause) if cause.to_string() == NO_LOGINS => None,
                reply => reply?["token"].as_str().map(String::from),
            };
        }
        Ok(connection)
    }

    async fn send(&mut self, method: &str, request: &Value) -> Result<Incoming, BoxError> {
        let mut head = hyper::Request::post(format!("/v3/{method}"))
            .header(HOST, &self.address)
            // A member that is cut off from its leader then fails, and does not merely go quiet.
            .header("grpc-metadata-hasleader", "true");
        if let Some(token) = &self.token {
            head = head.header(AUTHORIZATION, token);
        }
        let request = head.body(Full::from(request.to_string()))?;
        let sending = async {
            self.sender.ready().await?;
            self.sender.send_request(request).await
        };
        let response = match sending.await {
            // If the connection ended before it took the request, only its driver knows why.
            Err(cause) if cause.is_closed() || cause.is_canceled() => {
                let ended = self.driver.join_next().await.and_then(|it| it.ok()?.err());
                return Err(ended.unwrap_or(cause).into());
            }
            response => response?,
        };
        // A proxy in front of an etcd that is down says so in a format of its own.
        let (status, kind) = (response.status(), response.headers().get(CONTENT_TYPE));
        match status.is_server_error() && kind.is_none_or(|kind| kind != "application/json") {
            true => Err(format!("it answered {status}").into()),
            false => Ok(response.into_body()),
        }
    }

    async fn call(&mut self, method: &str, request: &Value) -> Result<Value, BoxError> {
        let body = Limited::new(self.send(method, request).await?, MAX_REPLY_BYTES);
        let bytes = body.collect().await?.to_bytes();
        parse(
            bytes
                .split(|&byte| byte == b'\n')
                .next()
                .unwrap_or_default(),
        )
    }
}

impl Gateway {
    pub(super) fn new(endpoints: &Arc<Endpoints>) -> Self {
        Self {
            endpoints: Arc::clone(endpoints),
            connection: None,
        }
    }

    /// Runs `attempt` on the current endpoint. If that fails, the next one becomes current. An old
    /// connection that fails at once shows nothing: it may be closed, or its token may have expired.
    async fn on_endpoint<T, F: Future<Output = Result<T, BoxError>>>(
        &mut self,
        attempt: impl FnOnce(HttpConnection) -> F,
    ) -> Result<T, EtcdError> {
        let endpoints = &*self.endpoints;
        let failures = *endpoints.failures.borrow();
        let address = &endpoints.addresses[failures % endpoints.addresses.len()];
        let kept = self.connection.take().filter(|it| it.address == *address);
        let is_old = kept.is_some();
        let outcome = tokio::time::timeout(endpoints.timeout, async {
            attempt(match kept {
                Some(connection) => connection,
                None => HttpConnection::open(endpoints, address).await?,
            })
            .await
        });
        let outcome = outcome.await;
        let is_to_blame = outcome.is_err() || !is_old;
        let outcome = outcome.unwrap_or_else(|_| Err("it did not answer in time".into()));
        outcome.map_err(|cause| {
            if is_to_blame {
                (endpoints.failures).send_modify(|count| *count = (*count).max(failures + 1));
            }
            EtcdError {
                address: address.clone(),
                is_refusal: is_refusal(&cause),
                cause: with_causes(&*cause),
            }
        })
    }

    /// Makes a call that is safe to repeat. It tries each endpoint before it fails, and then
    /// returns the last refusal if there was one.
    pub(super) async fn call(&mut self, method: &str, request: Value) -> Result<Value, EtcdError> {
        let mut tries = self.endpoints.addresses.len() + usize::from(self.connection.is_some());
        let mut refusal = None;
        loop {
            tries -= 1;
            let request = &request;
            let attempt = self.on_endpoint(|mut connection| async move {
                Ok((connection.call(method, request).await?, connection))
            });
            match attempt.await {
                Ok((reply, connection)) => {
                    self.connection = Some(connection);
                    return Ok(reply);
                }
                Err(cause) if tries == 0 => {
                    return Err(refusal.filter(|_| !cause.is_refusal).unwrap_or(cause));
                }
                Err(cause) if cause.is_refusal => refusal = Some(cause),
                Err(_) => {}
            }
        }
    }

    /// Starts a call that streams, and waits for its first message.
    pub(super) async fn stream(
        &mut self,
        method: &str,
        request: Value,
    ) -> Result<ReplyStream, EtcdError> {
        let attempt = self.on_endpoint(|mut connection| async move {
            let mut stream = ReplyStream {
                body: connection.send(method, &request).await?,
                unread: Vec::new(),
                _connection: connection,
            };
            stream.next().await.map(|_| stream)
        });
        attempt.await
    }
}

impl ReplyStream {
    /// Fails once the stream has ended, or etcd has cancelled it.
    pub(super) async fn next(&mut self) -> Result<Value, BoxError> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let message = parse(self.unread.drain(..=end).as_slice())?;
                return match message["canceled"] == true {
                    true => Err(format!("it was cancelled: {}", message["cancel_reason"]).into()),
                    false => Ok(message),
                };
            }
            match self.body.frame().await {
                _ if self.unread.len() > MAX_REPLY_BYTES => {
                    return Err("a message is too long".into());
                }
                Some(frame) => self.unread.extend(frame?.into_data().unwrap_or_default()),
                None if self.unread.is_empty() => return Err("the stream has ended".into()),
                // etcd 3.4 ends its last line, which has an error, with no newline.
                None => self.unread.push(b'\n'),
            }
        }
    }
}
