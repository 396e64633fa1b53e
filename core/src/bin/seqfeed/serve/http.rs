//! The node's HTTP server, for `/metrics` and `/health`. The routes for Couchbase's clients need a
//! login, so the library serves those, on the node's own port.
//!
//! It runs before the node has started, and has no login, so it never shows a key or a value.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use seqfeed::net::{Node, Server, Severity};
use seqfeed::stores::sqlite::SqliteFeed;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::host::Host;
use super::metrics::Metrics;
use super::rollback::RollbackFolder;
use crate::output::json_line;

const NOT_RUNNING: &str = "the node is waiting for its source, starting or stopping";
/// The cause may quote a key.
const FEED_STOPPED: &str = "the feed has stopped, and must be restarted: its log says why";
pub const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// A connection has one request, and this long for all of it.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The parts of a started node that the two routes report on.
pub struct RunningNode {
    pub served: Served,
    pub metrics: Metrics,
}

pub enum Served {
    Documents {
        node: Box<Node>,
        host: Host,
        rollbacks: RollbackFolder,
    },
    Sqlite {
        server: Server,
        feed: Arc<SqliteFeed>,
    },
}

impl RunningNode {
    fn metrics(&self) -> prometheus::Result<String> {
        match &self.served {
            Served::Documents { node, host, .. } => {
                self.metrics.encode(node.server(), host.syncs())
            }
            Served::Sqlite { server, feed } => self.metrics.encode(server, feed.sync_stats().syncs),
        }
    }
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
        "/metrics" => match running.map(RunningNode::metrics) {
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
    let (mut failure, mut rollback_files) = (None, 0);
    match running.map(|running| &running.served) {
        Some(Served::Documents {
            node,
            host,
            rollbacks,
        }) => {
            let health = node.health();
            (severity, problems) = (health.severity, health.problems);
            (failure, rollback_files) = (host.failure(), rollbacks.count());
        }
        Some(Served::Sqlite { server, .. }) => {
            (severity, problems) = (None, Vec::new());
            let is_fenced = (server.stats().partitions.iter()).any(|info| info.role.is_none());
            failure = is_fenced.then_some(FEED_STOPPED);
        }
        None => {}
    }
    if let Some(failure) = failure {
        severity = Some(Severity::Failing);
        problems.insert(0, failure.to_owned());
    }
    let (status, word) = match severity {
        None => (StatusCode::OK, "ok"),
        Some(Severity::Degraded) => (StatusCode::OK, "degraded"),
        Some(Severity::Incomplete) => (StatusCode::SERVICE_UNAVAILABLE, "not_ready"),
        Some(_) => (StatusCode::SERVICE_UNAVAILABLE, "failing"),
    };
    let mut json = json!({"status": word, "problems": problems});
    if rollback_files > 0 {
        json["rollback_files"] = rollback_files.into();
    }
    let mut body = Vec::new();
    let _ = json_line(&json, &mut body);
    (status, body)
}
