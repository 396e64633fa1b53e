//! A server's figures.

use super::Shared;
use crate::change::{PartitionId, Seqno};
use crate::engine::Stats;
use crate::net::follower::SourceStats;
use crate::partition::PartitionInfo;
use crate::sync::Counter;

#[derive(Default)]
pub(super) struct Counters {
    pub(super) connections: Counter,
    /// Also the source of their numbers.
    pub(super) accepted_connections: Counter,
    pub(super) refused_connections: Counter,
    pub(super) failed_logins: Counter,
    pub(super) reads: Counter,
    pub(super) writes: Counter,
    pub(super) refusals: Counter,
    pub(super) received_bytes: Counter,
    pub(super) sent_bytes: Counter,
}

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
    /// Connections that were closed for being over the limit.
    pub refused_connections: u64,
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

/// One partition's stream to one peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamStats {
    /// The number of its connection.
    pub connection: u64,
    /// The name that the peer gave. A follower gives its node's.
    pub name: String,
    /// The partition.
    pub partition: PartitionId,
    /// How far it has been sent.
    pub sent_seqno: Seqno,
    /// How many seqnos the partition has above that.
    pub lag: u64,
}

impl ServerStats {
    pub(super) fn read(shared: &Shared) -> Self {
        let (table, counters) = (shared.table(), &shared.counters);
        Self {
            engine: Stats::read(&shared.sources),
            partitions: (0..table.count()).map(|id| table.info(id)).collect(),
            streams: streams(shared),
            sources: shared.followed(),
            connections: counters.connections.get(),
            refused_connections: counters.refused_connections.get(),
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
                lag: shared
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
