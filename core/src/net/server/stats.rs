//! A server's figures.

use super::shared::Shared;
use crate::engine::Stats;
use crate::net::follower::SourceStats;
use crate::net::status::StreamStats;
use crate::partition::PartitionInfo;

/// The figures of a server and its engine. Each is read on its own, so they need not agree to the
/// instant. Totals count from the server's start: the rise of one between two readings is a rate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStats {
    /// Memory, backfills and rollbacks.
    pub engine: Stats,
    /// Each partition's role, seqnos and open prepares, in order.
    pub partitions: Vec<PartitionInfo>,
    /// Each stream that is being sent, to a DCP peer or a subscriber.
    pub streams: Vec<StreamStats>,
    /// Each source of its [follower](super::ServerConfig::follower).
    pub sources: Vec<SourceStats>,
    /// Connections that are open now.
    pub connections: u64,
    /// Connections that were closed for being over the limit, or lost their place to another.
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
    pub(super) fn read(shared: &Shared) -> Self {
        let (table, counters) = (shared.table(), &shared.counters);
        Self {
            engine: Stats::read(&shared.internals),
            partitions: (0..table.count())
                .map(|id| PartitionInfo::read(table, id))
                .collect(),
            streams: streams(shared),
            sources: shared.config.followed(),
            connections: shared.places.lock().taken() as u64,
            refused_connections: counters.refused_connections.get(),
            buffered_bytes: shared.budget.used_bytes(),
            failed_logins: counters.failed_logins.get(),
            reads: counters.reads.get(),
            writes: counters.writes.get(),
            refusals: counters.refusals.get(),
            received_bytes: counters.received_bytes.get(),
            sent_bytes: counters.sent_bytes.get(),
        }
    }
}

pub(super) fn streams(shared: &Shared) -> Vec<StreamStats> {
    let readers = shared.readers.lock().clone();
    let mut streams = Vec::new();
    for (connection, reader) in readers {
        let progress = reader.feed.lock().progress();
        streams.extend(progress.into_iter().map(|(partition, sent_seqno)| {
            StreamStats {
                connection,
                name: reader.name.clone(),
                partition,
                sent_seqno,
                lag_seqnos: shared
                    .table()
                    .head(partition)
                    .high()
                    .0
                    .saturating_sub(sent_seqno.0),
            }
        }));
    }
    streams
}
