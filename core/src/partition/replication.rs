//! What connections and the engine tell each other through a partition's board.

use super::epoch::{Epoch, EpochStatus};
use super::replication_state::WriteState;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::{Membership, ReplicaStream, Role};
use crate::durability::Quorum;
use crate::engine_records::EngineRecords;
use crate::log::ExclusiveLease;
use crate::ready::ReadySet;
use crate::sync::Arc;

/// Why a consumer cannot have a stream.
pub(crate) enum ConsumerRefused {
    NotAReplica,
    Taken,
}

impl PartitionTable {
    /// Starts the book and the board afresh. Waiting writers and the consumer hear of it.
    pub(super) fn reset_write_state(
        &self,
        write_states: &mut [WriteState],
        lease: &mut ExclusiveLease<'_>,
        engine_records: EngineRecords,
        membership: Membership,
        stored_high: Seqno,
    ) {
        let partition = lease.partition();
        let mut quorum = Quorum::default();
        quorum.set_topology(membership.topology.clone());
        quorum.set_progress(engine_records.progress);
        engine_records
            .prepares()
            .for_each(|prepare| quorum.open(Arc::clone(prepare), None));
        let write_state = &mut write_states[usize::from(partition)];
        let mut replication = self.replication(partition);
        let old = std::mem::replace(&mut replication.quorum, quorum);
        (replication.membership, replication.opened_at) = (membership, stored_high);
        replication.witness_at.take_if(|_| !write_state.rewinding);
        drop((replication, old));
        lease.set_locked_keys(engine_records.prepared_keys().clone());
        self.set_manifest(partition, engine_records.manifest());
        (write_state.engine_records, write_state.stored_high) = (engine_records, stored_high);
        if !std::mem::take(&mut write_state.rewinding) {
            // WAKE: the consumer, whose replica has changed under it. Models: `delete_vs_consumer`.
            self.dismiss_consumer(write_state, partition);
        }
    }

    pub(crate) fn is_consistent(&self, partition: PartitionId) -> bool {
        self.replication(partition)
            .quorum
            .progress()
            .partial
            .is_none()
    }

    /// Runs `change` on the quorum, if the partition is still active on the history of `epoch`.
    pub(crate) fn with_quorum(
        &self,
        partition: PartitionId,
        epoch: &Epoch,
        change: impl FnOnce(&mut Quorum),
    ) {
        let mut replication = self.replication(partition);
        // Under the lock: a change of role replaces the epoch before it clears the acks.
        let current = self.epoch(partition);
        if current.role() != Some(Role::Active) || !current.has_the_history_of(epoch) {
            return;
        }
        change(&mut replication.quorum);
        let may_resolve = replication.quorum.open_prepares() > 0;
        drop(replication);
        if may_resolve {
            // WAKE: the engine's thread, to commit. Models: `ack_vs_idle_thread`.
            self.due_partitions.notify(partition);
        }
    }

    pub(crate) fn attach_consumer(
        &self,
        partition: PartitionId,
        consumer: &Arc<ReadySet>,
    ) -> Result<(), ConsumerRefused> {
        self.check(partition)
            .map_err(|_| ConsumerRefused::NotAReplica)?;
        let mut replication = self.replication(partition);
        // One that is going back will be a replica again by the time that the stream begins.
        let epoch = self.epoch(partition);
        if !epoch.state.role.follows() || matches!(epoch.status, EpochStatus::Fenced(_)) {
            return Err(ConsumerRefused::NotAReplica);
        }
        if replication.consumer.is_some() {
            return Err(ConsumerRefused::Taken);
        }
        replication.consumer = Some(Arc::clone(consumer));
        Ok(())
    }

    pub(crate) fn detach_consumer(&self, partition: PartitionId, consumer: &Arc<ReadySet>) {
        let mut replication = self.replication(partition);
        if (replication
            .consumer
            .take_if(|holder| Arc::ptr_eq(holder, consumer)))
        .is_some()
        {
            replication.source = None;
        }
    }

    /// Notes that the replica `name` has a stream. [`Self::replica_left`] must follow.
    pub(crate) fn replica_joined(&self, partition: PartitionId, name: &str) {
        let replicas = &mut self.replication(partition).replicas;
        match replicas.iter_mut().find(|replica| replica.name == name) {
            Some(replica) => replica.streams += 1,
            None => replicas.push(ReplicaStream {
                name: name.to_owned(),
                streams: 1,
                sent: Seqno::ZERO,
            }),
        }
    }

    /// Only a member of the chain is remembered, for its lag.
    pub(crate) fn replica_left(&self, partition: PartitionId, name: &str, sent: Seqno) {
        let replication = &mut *self.replication(partition);
        replication.replicas.retain_mut(|replica| {
            if replica.name == name {
                (replica.streams, replica.sent) = (replica.streams.saturating_sub(1), sent);
            }
            replica.streams > 0 || replication.membership.is_in_chain(&replica.name)
        });
    }

    /// The seqno for a consumer to acknowledge. `None` if it has been dismissed.
    pub(crate) fn ack_for(
        &self,
        partition: PartitionId,
        consumer: &Arc<ReadySet>,
    ) -> Option<Seqno> {
        let (_, durable) = self.watermark(partition);
        let replication = self.replication(partition);
        let is_attached = replication
            .consumer
            .as_ref()
            .is_some_and(|holder| Arc::ptr_eq(holder, consumer));
        is_attached.then(|| replication.quorum.high_prepared(durable, false))
    }

    /// Has the consumer look at what it can acknowledge.
    pub(super) fn notify_consumer(&self, partition: PartitionId) {
        let consumer = self.replication(partition).consumer.clone();
        // WAKE: the consumer may be asleep. Models: `seqno_ack_vs_sync`.
        consumer.inspect(|consumer| consumer.notify(partition));
    }

    /// Nothing more that the consumer has sent, or will send, is applied.
    pub(super) fn dismiss_consumer(&self, write_state: &mut WriteState, partition: PartitionId) {
        write_state.generation += 1;
        let mut replication = self.replication(partition);
        let consumer = replication.consumer.take();
        replication.source = None;
        drop(replication);
        // WAKE: the consumer, to end its stream. Models: `promotion_vs_consumer`.
        consumer.inspect(|consumer| consumer.notify(partition));
    }

    /// Tells waiting writers and the consumer that the engine has closed.
    pub(super) fn close_replication(&self, partition: PartitionId) {
        let waiters = self.replication(partition).quorum.disown();
        drop(waiters);
        // WAKE: the consumer, to disconnect. Models: `close_vs_consumer`.
        self.notify_consumer(partition);
    }
}
