//! Encodes the server's statistics in Prometheus's text format, for `/metrics`.
//!
//! No counter falls while the node runs, and the page stays under 1 MB.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use prometheus::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result, TextEncoder,
};
use seqfeed::net::{Server, ServerStats};
use seqfeed::{PartitionInfo, Role};

use crate::output::printable;

/// These keep the page under 1 MB, however many streams, sources and subscribers there are.
const STREAMS_BYTES: usize = 256 << 10;
const SOURCES_BYTES: usize = 128 << 10;
const SUBSCRIBERS_BYTES: usize = 128 << 10;
/// The most that a line takes besides the text in its labels.
const LINE_BYTES: usize = 128;
/// Past this, the counts of the sources that are no longer followed are forgotten.
const MAX_REMEMBERED_SOURCES: usize = 4096;

/// The sum of the increases of a value that can also fall.
#[derive(Clone, Default)]
struct MonotonicCounter {
    last: u64,
    total: u64,
}

impl MonotonicCounter {
    fn observe(&mut self, now: u64) {
        self.total = self.total.saturating_add(now.saturating_sub(self.last));
        self.last = now;
    }
}

/// The counters whose inputs can fall: a high seqno at a rollback, and a source's count of
/// connections when it is followed anew.
#[derive(Default)]
struct Counters {
    changes: Vec<MonotonicCounter>,
    connections: HashMap<String, MonotonicCounter>,
}

impl Counters {
    fn observe(&mut self, stats: &ServerStats) {
        (self.changes).resize(stats.partitions.len(), MonotonicCounter::default());
        for (changes, info) in self.changes.iter_mut().zip(&stats.partitions) {
            changes.observe(info.high_seqno.0);
        }
        if self.connections.len() > MAX_REMEMBERED_SOURCES {
            let is_followed = |old: &str| stats.sources.iter().any(|new| new.address == old);
            self.connections.retain(|address, _| is_followed(address));
        }
        for source in &stats.sources {
            let connections = self.connections.entry(source.address.clone());
            connections.or_default().observe(source.connections_made);
        }
    }
}

#[derive(Default)]
pub struct Metrics(Mutex<Counters>);

impl Metrics {
    pub fn encode(&self, server: &Server, syncs: u64) -> Result<String> {
        // The statistics are read under the lock, so that the totals see them in order.
        let mut counters = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut stats = server.stats();
        counters.observe(&stats);
        (stats.streams).sort_by_key(|stream| Reverse(stream.lag_seqnos));
        (stats.sources)
            .sort_by_key(|source| Reverse(source.replicas.len() - source.streaming.len()));
        encode(&stats, &counters, syncs)
    }
}

/// Subtracts a line's size from `left_bytes`, and returns whether it fits. Escapes can double a
/// label.
fn fits(left_bytes: &mut usize, label: &str) -> bool {
    let left = left_bytes.checked_sub(LINE_BYTES + 2 * label.len());
    *left_bytes = left.unwrap_or(0);
    left.is_some()
}

fn gauge(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

/// `stats` must list the worst streams and sources first, since the rest may be left out.
fn encode(stats: &ServerStats, counters: &Counters, syncs: u64) -> Result<String> {
    let registry = Registry::new_custom(Some("seqfeed".to_owned()), None)?;
    let open_prepares = stats
        .partitions
        .iter()
        .map(|info| info.open_prepares as u64);
    let engine = &stats.engine;
    for (name, help, value) in [
        (
            "changes_total",
            "How far the partitions' high seqnos have risen.",
            (counters.changes.iter().map(|changes| changes.total)).fold(0, u64::saturating_add),
        ),
        ("reads_total", "Documents read.", stats.reads),
        ("writes_total", "Writes acknowledged.", stats.writes),
        ("syncs_total", "Syncs of the store.", syncs),
        (
            "refusals_total",
            "Reads and writes refused, those of a missing key included.",
            stats.refusals,
        ),
        (
            "received_bytes_total",
            "Bytes received from clients.",
            stats.received_bytes,
        ),
        (
            "sent_bytes_total",
            "Bytes sent to clients, subscribers and replicas.",
            stats.sent_bytes,
        ),
        (
            "refused_connections_total",
            "Connections closed for being over the limit.",
            stats.refused_connections,
        ),
        (
            "failed_logins_total",
            "Logins that failed.",
            stats.failed_logins,
        ),
        (
            "backfills_total",
            "Reads from the disk, for streams that were not in memory.",
            engine.backfills,
        ),
        (
            "rollbacks_total",
            "Rollbacks given to readers.",
            engine.rollbacks,
        ),
        (
            "holes_total",
            "Transactions that did not fit in memory.",
            engine.holes,
        ),
    ] {
        let counter = IntCounter::new(name, help)?;
        counter.inc_by(value);
        registry.register(Box::new(counter))?;
    }
    for (name, help, value) in [
        (
            "connections",
            "Connections that are open.",
            stats.connections,
        ),
        (
            "subscriptions",
            "Subscribers and DCP producers.",
            engine.subscriptions,
        ),
        (
            "streams",
            "Streams that are being sent, one for each reader and partition.",
            stats.streams.len() as u64,
        ),
        (
            "memory_bytes",
            "Memory allocated for recent changes.",
            engine.log_bytes,
        ),
        (
            "pinned_memory_bytes",
            "The part of that which readers hold.",
            engine.pinned_bytes,
        ),
        (
            "open_prepares",
            "Durable writes that are neither committed nor aborted.",
            open_prepares.fold(0, u64::saturating_add),
        ),
    ] {
        let metric = IntGauge::new(name, help)?;
        metric.set(gauge(value));
        registry.register(Box::new(metric))?;
    }

    let family = |name: &str, help: &str, labels: &[&str]| {
        let family = IntGaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(family.clone())).map(|()| family)
    };
    let roles = family("partitions", "Partitions in each role.", &["role"])?;
    for role in [Role::Active, Role::Replica, Role::Pending, Role::Dead] {
        let has_role = |info: &&PartitionInfo| info.role == Some(role);
        let count = gauge(stats.partitions.iter().filter(has_role).count());
        roles.with_label_values(&[role.to_string()]).set(count);
    }
    let lags = family(
        "stream_lag_seqnos",
        "Seqnos that a stream has yet to be sent. Only the worst streams are listed.",
        &["connection", "name", "partition"],
    )?;
    let mut left_bytes = STREAMS_BYTES;
    for stream in &stats.streams {
        let name = printable(&stream.name);
        if !fits(&mut left_bytes, &name) {
            break;
        }
        let labels = [
            stream.connection.to_string(),
            name,
            stream.partition.to_string(),
        ];
        lags.with_label_values(&labels)
            .set(gauge(stream.lag_seqnos));
    }
    let subscriber_lags = family(
        "subscriber_lag_seqnos",
        "Seqnos that a named subscriber has yet to acknowledge.",
        &["name"],
    )?;
    let lost = family(
        "subscriber_lost_partitions",
        "Partitions in which a named subscriber has lost its place.",
        &["name"],
    )?;
    let mut left_bytes = SUBSCRIBERS_BYTES;
    for named in (stats.subscribers.iter()).take_while(|named| fits(&mut left_bytes, &named.name)) {
        let labels = [&named.name];
        (subscriber_lags.with_label_values(&labels)).set(gauge(named.lag_seqnos));
        (lost.with_label_values(&labels)).set(gauge(named.lost_partitions.len()));
    }
    let waiting = family(
        "source_waiting_partitions",
        "Replicas that have no stream from their source.",
        &["source"],
    )?;
    let dialled = IntCounterVec::new(
        Opts::new("source_connections_total", "Connections made to a source."),
        &["source"],
    )?;
    registry.register(Box::new(dialled.clone()))?;
    let mut left_bytes = SOURCES_BYTES;
    for source in (stats.sources.iter()).take_while(|source| fits(&mut left_bytes, &source.address))
    {
        waiting
            .with_label_values(&[&source.address])
            .set(gauge(source.replicas.len() - source.streaming.len()));
        dialled
            .with_label_values(&[&source.address])
            .inc_by(counters.connections[&source.address].total);
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
