//! The statistics that `Server::stats` returns. A status request uses the same list of streams.

use super::state::ServerState;
use crate::engine::Stats;
use crate::net::follower::SourceStats;
use crate::net::status::StreamStats;
use crate::partition::{PartitionInfo, SubscriberInfo, subscribers};

/// The statistics of a server and its engine. Each is read on its own, so they need not agree to
/// the instant. Totals count from the server's start: the rise of one between two readings is a
/// rate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStats {
    /// Memory, backfills and rollbacks.
    pub engine: Stats,
    /// Each partition's role, seqnos and open prepares, in order.
    pub partitions: Vec<PartitionInfo>,
    /// Each stream that is being sent, to a DCP peer or a subscriber.
    pub streams: Vec<StreamStats>,
    /// The engine's named subscribers.
    pub subscribers: Vec<SubscriberInfo>,
    /// Each source of its [follower](super::ServerConfig::follower).
    pub sources: Vec<SourceStats>,
    /// Connections that are open now.
    pub connections: u64,
    /// Connections that were refused or evicted at the limit.
    pub refused_connections: u64,
    /// What connections hold of the [limit](super::ServerConfig::max_buffered_bytes) that they share.
    pub buffered_bytes: u64,
    /// Logins that failed.
    pub failed_logins: u64,
    /// Documents read.
    pub reads: u64,
    /// Writes acknowledged.
    pub writes: u64,
    /// Reads and writes that the host refused.
    pub refusals: u64,
    /// Bytes of frames received.
    pub received_bytes: u64,
    /// Bytes of frames sent.
    pub sent_bytes: u64,
}

impl ServerStats {
    pub(super) fn read(server: &ServerState) -> Self {
        let (table, counters) = (server.table(), &server.counters);
        Self {
            engine: Stats::read(&server.internals),
            partitions: (0..table.count())
                .map(|id| PartitionInfo::read(table, id))
                .collect(),
            streams: streams(server),
            subscribers: subscribers::list(table),
            sources: server.config.followed(),
            connections: server.slots.lock().taken() as u64,
            refused_connections: counters.refused_connections.get(),
            buffered_bytes: server.budget.used_bytes(),
            failed_logins: counters.failed_logins.get(),
            reads: counters.reads.get(),
            writes: counters.writes.get(),
            refusals: counters.refusals.get(),
            received_bytes: counters.received_bytes.get(),
            sent_bytes: counters.sent_bytes.get(),
        }
    }
}

pub(super) fn streams(server: &ServerState) -> Vec<StreamStats> {
    let feeds = server.feeds.lock().clone();
    let mut streams = Vec::new();
    for (connection, feed) in feeds {
        let progress = feed.state.lock().progress();
        for (partition, sent_seqno) in progress {
            let high_seqno = server.table().head(partition).high();
            streams.push(StreamStats {
                connection,
                name: feed.name.clone(),
                partition,
                sent_seqno,
                lag_seqnos: high_seqno.0.saturating_sub(sent_seqno.0),
            });
        }
    }
    streams
}
