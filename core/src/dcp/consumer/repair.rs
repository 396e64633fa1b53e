//! The consumer's part in a rollback: it asks the source for the keys that the writer thread has
//! listed, and passes the reply back. `stream` starts each rollback, and `commands` brings the list.
//!
//! A stream has at most one request under way, and asks for its changes only after the reply.

use super::Consumer;
use super::commands::Completion;
use super::entries::check_value;
use super::stream::ConsumerPhase;
use crate::change::{PartitionId, Seqno};
use crate::dcp::error::Disconnect;
use crate::dcp::features::Features;
use crate::dcp::wire::{Body, Datatype, DcpResponse, ResponseBody};
use crate::log::record::RecordReader;
use crate::partition::repair::{RepairKeys, RepairReply, RepairRequest, RepairStep};
use crate::partition::replica::{ReplicaAction, RollbackCause};

/// The most that a connection holds of keys and replies, which flow control does not count.
const MAX_HELD_BYTES: usize = 32 << 20;

/// A stream's rollback, from the source's answer to the next stream request.
#[derive(Debug)]
pub(super) struct PendingRollback {
    bound: Seqno,
    cause: RollbackCause,
    /// The keys that the source has been asked for.
    keys: RepairKeys,
    held_bytes: usize,
}

/// Whether a stream would accept each value of the reply.
fn has_valid_values(reply: &RepairReply, features: Features) -> bool {
    let mut inflated = Vec::new();
    RecordReader(&reply.records).all(|entry| {
        let (datatype, value) = (entry.change.metadata().datatype, entry.change.value());
        Datatype::from_bits(datatype)
            .is_some_and(|datatype| check_value(datatype, value, features, &mut inflated).is_ok())
    })
}

impl Consumer {
    pub(super) fn roll_back(&mut self, partition: PartitionId, bound: Seqno, cause: RollbackCause) {
        if let Some(stream) = self.stream(partition) {
            stream.rollback = Some(PendingRollback {
                bound,
                cause,
                keys: RepairKeys::new(),
                held_bytes: 0,
            });
        }
        // With fewer features, the replica holds less than the reply would describe.
        let step = match self.config.features == Features::default() {
            true => RepairStep::Plan,
            false => RepairStep::Skip,
        };
        self.queue_rollback(partition, step);
    }

    /// Gives up a stream that the source has just accepted, to roll back first.
    pub(super) fn close_and_roll_back(
        &mut self,
        partition: PartitionId,
        bound: Seqno,
        cause: RollbackCause,
    ) {
        let (closing, next) = (self.fresh_opaque(), self.fresh_opaque());
        self.connection
            .request(partition, closing, Body::CloseStream);
        if let Some(stream) = self.stream(partition) {
            stream.opaque = next;
        }
        self.roll_back(partition, bound, cause);
    }

    fn queue_rollback(&mut self, partition: PartitionId, repair: RepairStep) {
        if let Some(stream) = self.stream(partition)
            && let Some(PendingRollback { bound, cause, .. }) = stream.rollback
        {
            stream.phase = ConsumerPhase::FindingPosition;
            let action = ReplicaAction::RollBack {
                bound,
                cause,
                source: stream.reports.source.clone(),
                repair,
            };
            self.queue_command(partition, action, 0, Completion::RolledBack(bound));
        }
    }

    /// Counts `bytes` against the connection's limit until the rollback is over, if they fit.
    fn hold(&mut self, partition: PartitionId, bytes: usize) -> Option<&mut PendingRollback> {
        let rollbacks = self.streams.iter().flatten().flat_map(|s| &s.rollback);
        let held: usize = rollbacks.map(|rollback| rollback.held_bytes).sum();
        let rollback = self.stream(partition)?.rollback.as_mut();
        let rollback = rollback.filter(|_| held + bytes <= MAX_HELD_BYTES)?;
        rollback.held_bytes += bytes;
        Some(rollback)
    }

    pub(super) fn request_repair(&mut self, partition: PartitionId, request: RepairRequest) {
        let bytes = request.to_bytes();
        let Some(rollback) = self.hold(partition, request.held_bytes()) else {
            return self.queue_rollback(partition, RepairStep::Skip);
        };
        rollback.keys = request.keys;
        if let Some(stream) = self.stream(partition) {
            stream.phase = ConsumerPhase::Repairing;
            let opaque = stream.opaque;
            self.connection
                .request(partition, opaque, Body::Repair(&bytes));
        }
    }

    pub(super) fn on_repair_reply(&mut self, reply: &DcpResponse<'_>) -> Result<(), Disconnect> {
        let found = self.stream_with_opaque(reply.opaque);
        // The stream may have been closed since it asked.
        let Some((partition, _)) = found.filter(|(_, s)| s.phase == ConsumerPhase::Repairing)
        else {
            return Ok(());
        };
        let (mut step, features) = (RepairStep::Skip, self.config.features);
        if let ResponseBody::Repair(bytes) = reply.body
            && let Some(rollback) = self.hold(partition, bytes.len())
        {
            let fetched = RepairReply::from_bytes(bytes)
                .map_err(|_| Disconnect::Protocol("its reply to a repair request is malformed"))?;
            if has_valid_values(&fetched, features) {
                step = RepairStep::Write(Box::new(fetched), std::mem::take(&mut rollback.keys));
            }
        } else {
            let status = reply.status;
            tracing::info!(partition, ?status, "a replica cannot fetch its keys again");
        }
        self.queue_rollback(partition, step);
        Ok(())
    }
}
