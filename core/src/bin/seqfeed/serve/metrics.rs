//! The server's figures, in Prometheus's text format.

use prometheus::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result, TextEncoder,
};
use seqfeed::net::ServerStats;
use seqfeed::{PartitionInfo, Role};

use crate::output::printable;

fn gauge(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub fn encode(stats: &ServerStats) -> Result<String> {
    let registry = Registry::new_custom(Some("seqfeed".to_owned()), None)?;
    let sum = |figure: fn(&PartitionInfo) -> u64| {
        stats
            .partitions
            .iter()
            .map(figure)
            .fold(0, u64::saturating_add)
    };
    let engine = &stats.engine;
    for (name, help, value) in [
        (
            "changes_total",
            "The sum of the partitions' high seqnos. It falls at a rollback.",
            sum(|info| info.high_seqno.0),
        ),
        ("reads_total", "Documents read.", stats.reads),
        ("writes_total", "Writes acknowledged.", stats.writes),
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
            sum(|info| info.open_prepares as u64),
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
        let count = stats
            .partitions
            .iter()
            .filter(|info| info.role == Some(role))
            .count();
        roles
            .with_label_values(&[role.to_string()])
            .set(gauge(count));
    }
    let lags = family(
        "stream_lag_seqnos",
        "Seqnos that a stream has yet to be sent.",
        &["connection", "name", "partition"],
    )?;
    for stream in &stats.streams {
        let labels = [
            stream.connection.to_string(),
            printable(&stream.name),
            stream.partition.to_string(),
        ];
        lags.with_label_values(&labels)
            .set(gauge(stream.lag_seqnos));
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
    for source in &stats.sources {
        waiting
            .with_label_values(&[&source.address])
            .set(gauge(source.replicas.len() - source.streaming.len()));
        dialled
            .with_label_values(&[&source.address])
            .inc_by(source.connections_made);
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
