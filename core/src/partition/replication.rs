//! The state that a partition shares with its DCP connections: its consumer, its replicas, and the
//! quorum of its synchronous writes.
//!
//! Connections reach it only through [`ReplicationHandle`], whose methods hold the mutex for a
//! moment, and wake another thread only after they have released it.

use super::engine_write::WriteState;
use super::epoch::{Epoch, EpochStatus};
use super::repair::RepairKeys;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::{Membership, ReplicaStream, Role, SourceStream};
use crate::durability::{PrepareKinds, Quorum};
use crate::ready::ReadySet;
use crate::store_api::{MAX_REPAIRED_KEYS, StoreError};
use crate::sync::{Arc, Mutex, MutexGuard};

#[derive(Debug, Default)]
pub(super) struct ReplicationState {
    pub(super) quorum: Quorum,
    /// The ready queue of the consumer that has a stream for this replica.
    pub(super) consumer: Option<Arc<ReadySet>>,
    /// The source of that stream, once the replica has adopted its history.
    pub(super) source: Option<SourceStream>,
    /// The membership as it was last saved. The quorum has a copy of its topology.
    pub(super) membership: Membership,
    pub(super) replicas: Vec<ReplicaStream>,
    /// The high seqno when the partition was last read from the store.
    pub(super) opened_at: Seqno,
    /// From this seqno on, a replica is a witness: it holds all that it has ever acknowledged.
    pub(super) witness_at: Option<Seqno>,
    /// The writer thread must sync the store for this partition.
    pub(super) unsynced: bool,
    /// The host has reported that a sync failed, so the partition must end up fenced.
    pub(super) failed_sync: Option<StoreError>,
    /// The keys whose rows the store has found to differ from what the source sent. One more than a
    /// repair can take stands for any greater number.
    pub(super) stale_keys: RepairKeys,
    /// The term in which a coordinator lets one node take this copy over, and that node.
    permitted_takeover: Option<(u64, String)>,
}

impl ReplicationState {
    pub(super) fn set_membership(&mut self, membership: Membership) {
        self.quorum.set_topology(membership.topology.clone());
        self.membership = membership;
    }

    fn is_attached(&self, consumer: &Arc<ReadySet>) -> bool {
        (self.consumer.as_ref()).is_some_and(|attached| Arc::ptr_eq(attached, consumer))
    }
}

/// Why a consumer cannot have a stream.
pub(crate) enum ConsumerRefused {
    NotAReplica,
    Taken,
}

/// Access to one partition's [`ReplicationState`]. The handle itself holds no lock.
#[derive(Clone, Copy)]
pub(crate) struct ReplicationHandle<'a> {
    table: &'a PartitionTable,
    partition: PartitionId,
    state: &'a Mutex<ReplicationState>,
}

impl<'a> ReplicationHandle<'a> {
    pub(super) fn new(
        table: &'a PartitionTable,
        partition: PartitionId,
        state: &'a Mutex<ReplicationState>,
    ) -> Self {
        Self {
            table,
            partition,
            state,
        }
    }

    pub(super) fn lock(self) -> MutexGuard<'a, ReplicationState> {
        self.state.lock()
    }

    /// Returns false while a replica's store holds part of a snapshot.
    pub(crate) fn is_consistent(self) -> bool {
        self.lock().quorum.progress().partial.is_none()
    }

    pub(crate) fn has_source(self) -> bool {
        self.lock().membership.source.is_some()
    }

    /// Shows `read` the membership, the stream from the source and the replicas, without copying them.
    #[cfg(feature = "net")]
    pub(crate) fn with_copies<T>(
        self,
        read: impl FnOnce(&Membership, Option<SourceStream>, &[ReplicaStream]) -> T,
    ) -> T {
        let state = self.lock();
        read(&state.membership, state.source, &state.replicas)
    }

    pub(crate) fn has_topology(self) -> bool {
        self.lock().quorum.topology().is_some()
    }

    /// Lets `node` take the copy over, for as long as the copy is active in `term`.
    #[cfg(any(feature = "internals", feature = "etcd"))]
    pub(crate) fn permit_takeover(self, term: u64, node: &str) {
        self.lock().permitted_takeover = Some((term, node.to_owned()));
    }

    /// A takeover starts a term. Under a coordinator, that must be a term which it has reserved.
    pub(crate) fn permits_takeover(self, epoch: &Epoch, node: &str) -> bool {
        let is_permitted = |(term, to): &(u64, String)| *term == epoch.state.term && to == node;
        !self.table.is_coordinated()
            || (epoch.role() == Some(Role::Active)
                && (self.lock().permitted_takeover.as_ref()).is_some_and(is_permitted))
    }

    /// Whether a synchronous transaction of several keys is open.
    pub(crate) fn has_open_transaction(self) -> bool {
        self.lock().quorum.has_open_transaction()
    }

    /// Whether a stream that starts after `start` may leave `node` without an open prepare.
    pub(crate) fn may_lack_prepares(self, node: &str, start: Seqno, kinds: PrepareKinds) -> bool {
        self.lock().quorum.may_lack_prepares(node, start, kinds)
    }

    /// Has the replica fetch `keys` again before its next stream, and ends the one that it has.
    pub(crate) fn add_stale_keys(self, keys: Vec<(u32, Vec<u8>)>) {
        let mut state = self.lock();
        // The report may have crossed with a promotion or a deletion, which clears the keys.
        let epoch = self.table.epoch(self.partition);
        if epoch.state.role == Role::Active || matches!(epoch.status, EpochStatus::Absent) {
            return;
        }
        for key in keys {
            if state.stale_keys.len() <= MAX_REPAIRED_KEYS {
                state.stale_keys.insert(key);
            }
        }
        drop(state);
        self.notify_consumer();
    }

    pub(crate) fn has_stale_keys(self) -> bool {
        !self.lock().stale_keys.is_empty()
    }

    pub(super) fn stale_keys(self) -> RepairKeys {
        self.lock().stale_keys.clone()
    }

    /// Asks the writer thread to sync the store, and to raise the partition's durable watermark.
    pub(crate) fn request_sync(self) {
        self.lock().unsynced = true;
        // WAKE: the writer thread may be idle. Models: `until_now_vs_idle_thread`.
        self.table.writer_queue.notify(self.partition);
    }

    /// Runs `change` on the quorum, if the partition is still active on the history of `epoch`.
    pub(crate) fn with_quorum(self, epoch: &Epoch, change: impl FnOnce(&mut Quorum)) {
        let mut state = self.lock();
        // Read under the lock, since a change of role replaces the epoch before it clears the acks.
        let current = self.table.epoch(self.partition);
        if current.role() != Some(Role::Active) || !current.has_the_history_of(epoch) {
            return;
        }
        change(&mut state.quorum);
        let may_resolve = state.quorum.open_prepares() > 0;
        drop(state);
        if may_resolve {
            // WAKE: the writer thread may now have a prepare to commit.
            // Models: `ack_vs_idle_thread`.
            self.table.writer_queue.notify(self.partition);
        }
    }

    /// Records that the replica `name` has a stream. [`Self::replica_left`] must follow.
    pub(crate) fn replica_joined(self, name: &str) {
        let replicas = &mut self.lock().replicas;
        match replicas.iter_mut().find(|replica| replica.name == name) {
            Some(replica) => replica.streams += 1,
            None => replicas.push(ReplicaStream {
                name: name.to_owned(),
                streams: 1,
                sent: Seqno::ZERO,
            }),
        }
    }

    /// A replica with no stream left is remembered only if it is in the chain, to report its lag.
    pub(crate) fn replica_left(self, name: &str, sent: Seqno) {
        let state = &mut *self.lock();
        state.replicas.retain_mut(|replica| {
            if replica.name == name {
                (replica.streams, replica.sent) = (replica.streams.saturating_sub(1), sent);
            }
            replica.streams > 0 || state.membership.is_in_chain(&replica.name)
        });
    }

    pub(crate) fn attach_consumer(self, consumer: &Arc<ReadySet>) -> Result<(), ConsumerRefused> {
        let mut state = self.lock();
        // A replica that is rewinding is accepted: it will be open again before the stream begins.
        let epoch = self.table.epoch(self.partition);
        if !epoch.state.role.follows() || matches!(epoch.status, EpochStatus::Fenced(_)) {
            return Err(ConsumerRefused::NotAReplica);
        }
        if state.consumer.is_some() {
            return Err(ConsumerRefused::Taken);
        }
        state.consumer = Some(Arc::clone(consumer));
        Ok(())
    }

    pub(crate) fn detach_consumer(self, consumer: &Arc<ReadySet>) {
        let mut state = self.lock();
        if state.is_attached(consumer) {
            (state.consumer, state.source) = (None, None);
        }
    }

    /// Returns the seqno for `consumer` to acknowledge, or `None` if it has been dismissed.
    pub(crate) fn seqno_to_ack(self, consumer: &Arc<ReadySet>) -> Option<Seqno> {
        let (_, durable) = self.table.watermark(self.partition);
        let state = self.lock();
        let is_attached = state.is_attached(consumer);
        is_attached.then(|| state.quorum.high_prepared(durable, false))
    }

    /// Makes the consumer check what it can acknowledge.
    pub(super) fn notify_consumer(self) {
        let consumer = self.lock().consumer.clone();
        // WAKE: the consumer may be asleep. Models: `seqno_ack_vs_sync`.
        consumer.inspect(|consumer| consumer.notify(self.partition));
    }

    /// Detaches the consumer. No further command of its is applied, even one already queued.
    pub(super) fn dismiss_consumer(self, write_state: &mut WriteState) {
        write_state.generation += 1;
        let mut state = self.lock();
        let consumer = state.consumer.take();
        state.source = None;
        drop(state);
        // WAKE: the consumer must end its stream. Models: `promotion_vs_consumer`.
        consumer.inspect(|consumer| consumer.notify(self.partition));
    }

    /// Interrupts the waiters of open prepares and wakes the consumer, at a close or a failure.
    pub(super) fn close(self) {
        let waiters = self.lock().quorum.step_down();
        drop(waiters);
        // WAKE: the consumer must disconnect. Models: `close_vs_consumer`.
        self.notify_consumer();
    }
}
