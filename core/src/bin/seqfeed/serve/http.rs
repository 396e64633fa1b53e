//! `/metrics` and `/health`. All else is 404, which is all that Couchbase's clients need of it.

use std::convert::Infallible;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use seqfeed::net::{Server, ServerStats};
use seqfeed::{PartitionInfo, Role};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::host::Host;
use super::metrics;
use crate::output::{counted, json_line};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// A connection has one request, and this long for all of it.
const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, server: Server, host: Host) {
    let mut tasks = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while tasks.try_join_next().is_some() {}
        let stream = match accepted {
            Ok((stream, _)) if tasks.len() < MAX_CONNECTIONS => stream,
            Ok(_) => continue,
            // The process has no file descriptor to spare, for now.
            Err(_) => {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (server, host) = (server.clone(), host.clone());
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(&request, &server, &host)))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tasks.spawn(tokio::time::timeout(TIMEOUT, connection));
    }
}

fn answer(request: &Request<Incoming>, server: &Server, host: &Host) -> Response<Full<Bytes>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let (status, content_type, body) = match request.uri().path() {
        "/metrics" | "/health" if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "Use GET.\n".into())
        }
        "/metrics" => match metrics::encode(&server.stats()) {
            Ok(text) => (StatusCode::OK, prometheus::TEXT_FORMAT, text.into()),
            Err(cause) => (
                StatusCode::INTERNAL_SERVER_ERROR,
                TEXT,
                cause.to_string().into(),
            ),
        },
        "/health" => {
            let (status, body) = health(&server.stats(), host);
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

/// A node fails if it needs its operator. It is only degraded by what another node may put right.
fn health(stats: &ServerStats, host: &Host) -> (StatusCode, Vec<u8>) {
    let count = |what: &str, is_so: fn(&PartitionInfo) -> bool| {
        let count = stats.partitions.iter().filter(|info| is_so(info)).count();
        (count > 0).then(|| format!("{}: {what}", counted(count, "partition")))
    };
    let failures = [
        host.failure().map(String::from),
        count("out of service", |info| info.role.is_none()),
        count("waiting for `seqfeed confirm`", |info| info.unconfirmed),
    ];
    let mut problems = Vec::from_iter(failures.into_iter().flatten());
    let has_failed = !problems.is_empty();
    problems.extend(count("dead", |info| {
        info.role == Some(Role::Dead) && !info.unconfirmed
    }));
    for source in stats
        .sources
        .iter()
        .filter(|source| source.streaming.len() < source.replicas.len())
    {
        problems.push(format!(
            "following {}: {}",
            source.address,
            source.problem.as_deref().unwrap_or("starting")
        ));
    }
    let (status, word) = match (has_failed, problems.is_empty()) {
        (true, _) => (StatusCode::SERVICE_UNAVAILABLE, "failing"),
        (false, false) => (StatusCode::OK, "degraded"),
        (false, true) => (StatusCode::OK, "ok"),
    };
    let mut body = Vec::new();
    let _ = json_line(&json!({"status": word, "problems": problems}), &mut body);
    (status, body)
}
