//! The node's HTTP server, for `/metrics` and `/health`. Any other path gets 404, which is all that
//! Couchbase's clients need of it.
//!
//! It runs before the node has started, and has no login, so it never shows a key or a value.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use seqfeed::net::{Node, Severity};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::host::Host;
use super::metrics::Metrics;
use super::rollback::RollbackFolder;
use crate::output::json_line;

const NOT_RUNNING: &str = "the node is waiting for its source, starting or stopping";
pub const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// A connection has one request, and this long for all of it.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The parts of a started node that the two routes report on.
pub struct RunningNode {
    pub node: Node,
    pub host: Host,
    pub metrics: Metrics,
    pub rollbacks: RollbackFolder,
}

pub async fn serve(listener: TcpListener, running: watch::Receiver<Option<RunningNode>>) {
    let mut tasks = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The process has no file descriptor to spare, for now.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        tasks.retain(|task| !task.is_finished());
        // A request takes a moment, so the oldest connection is the likeliest to be a silent one.
        if tasks.len() >= MAX_CONNECTIONS
            && let Some(oldest) = tasks.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        let running = running.clone();
        let service = service_fn(move |request| {
            let response = respond(&request, running.borrow().as_ref());
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tasks.push_back(tokio::spawn(tokio::time::timeout(TIMEOUT, connection)));
    }
}

fn respond(request: &Request<Incoming>, running: Option<&RunningNode>) -> Response<Full<Bytes>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let (status, content_type, body) = match request.uri().path() {
        "/metrics" | "/health" if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "Use GET.\n".into())
        }
        "/metrics" => match running.map(|running| {
            running
                .metrics
                .encode(running.node.server(), running.host.syncs())
        }) {
            None => (StatusCode::SERVICE_UNAVAILABLE, TEXT, NOT_RUNNING.into()),
            Some(Ok(text)) => (StatusCode::OK, prometheus::TEXT_FORMAT, text.into()),
            Some(Err(cause)) => (
                StatusCode::INTERNAL_SERVER_ERROR,
                TEXT,
                cause.to_string().into(),
            ),
        },
        "/health" => {
            let (status, body) = health(running);
            (status, "application/json", body)
        }
        _ => (
            StatusCode::NOT_FOUND,
            TEXT,
            "There are /metrics and /health.\n".into(),
        ),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn health(running: Option<&RunningNode>) -> (StatusCode, Vec<u8>) {
    let (mut severity, mut problems) = (Some(Severity::Incomplete), vec![NOT_RUNNING.to_owned()]);
    if let Some(RunningNode { node, host, .. }) = running {
        let health = node.health();
        (severity, problems) = (health.severity, health.problems);
        if let Some(failure) = host.failure() {
            severity = Some(Severity::Failing);
            problems.insert(0, failure.to_owned());
        }
    }
    let (status, word) = match severity {
        None => (StatusCode::OK, "ok"),
        Some(Severity::Degraded) => (StatusCode::OK, "degraded"),
        Some(Severity::Incomplete) => (StatusCode::SERVICE_UNAVAILABLE, "not_ready"),
        Some(_) => (StatusCode::SERVICE_UNAVAILABLE, "failing"),
    };
    let mut json = json!({"status": word, "problems": problems});
    if let Some(count @ 1..) = running.map(|running| running.rollbacks.count()) {
        json["rollback_files"] = count.into();
    }
    let mut body = Vec::new();
    let _ = json_line(&json, &mut body);
    (status, body)
}
