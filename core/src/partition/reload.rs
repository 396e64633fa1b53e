//! The steps that replace a partition's state in memory with what the store holds.
//!
//! `lifecycle`, `roles` and `replica` call them under the engine's write lock: [`suspend`] takes
//! the partition's lease and keeps the host and the streams out, [`load`] reads the store, and
//! [`finish`] installs the result, or leaves the partition fenced if the store has failed.

use super::engine_write::WriteState;
use super::epoch::{Epoch, EpochStatus};
use super::error::Unavailable;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::codec::SavedState;
use crate::cluster::{Membership, PartitionState, Role};
use crate::durability::Quorum;
use crate::engine_records::EngineRecords;
use crate::log::{ExclusiveLease, LeaseRefused};
use crate::store_api::{Store, StoreError, call_host};
use crate::sync::Arc;

/// A partition as the store has it.
pub(super) struct StoredPartition {
    state: PartitionState,
    membership: Membership,
    pub(super) engine_records: EngineRecords,
    /// The store's high seqno. On a replica it may be inside a snapshot.
    pub(super) high: Seqno,
    purged: Seqno,
}

impl StoredPartition {
    pub(super) fn consistent_high(&self) -> Seqno {
        let partial = self.engine_records.progress.partial;
        partial.map_or(self.high, |(start, _)| start)
    }

    pub(super) fn is_active(&self) -> bool {
        self.state.acting_role() == Role::Active
    }

    pub(super) fn saved(&self) -> SavedState {
        SavedState::Present(self.state.clone(), self.membership.clone())
    }
}

/// Whether the store can have lost anything since this process last wrote to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Continuity {
    Unbroken,
    Unknown,
}

pub(super) fn save(
    store: &dyn Store,
    id: PartitionId,
    state: &SavedState,
) -> Result<(), StoreError> {
    call_host(|| store.save_state(&[(id, state.to_bytes())]))
}

pub(super) fn finish_deleting(store: &dyn Store, partition: PartitionId) -> Result<(), StoreError> {
    call_host(|| store.clear(partition))?;
    save(store, partition, &SavedState::Absent)
}

/// Takes the partition's lease exclusively, whether or not it is fenced.
pub(super) fn take_lease(
    table: &PartitionTable,
    partition: PartitionId,
) -> Result<ExclusiveLease<'_>, Unavailable> {
    let mut lease = table.log.lease_exclusively(partition);
    if lease.is_err() && matches!(table.epoch(partition).status, EpochStatus::Fenced(_)) {
        // A transaction that was under way at the failure may have been dropped since.
        lease = table.log.take_abandoned_lease(partition);
    }
    lease.map_err(|refused| match refused {
        LeaseRefused::Closed => Unavailable::Closed,
        LeaseRefused::Busy | LeaseRefused::Fenced => Unavailable::Busy { partition },
    })
}

/// Takes a partition out of service, so that no stream mistakes what the store holds next for more
/// of the same history. [`finish`] must follow.
pub(super) fn suspend(
    table: &PartitionTable,
    partition: PartitionId,
) -> Result<ExclusiveLease<'_>, Unavailable> {
    let mut lease = take_lease(table, partition)?;
    suspend_leased(table, &mut lease);
    Ok(lease)
}

/// As [`suspend`], for a caller that has the lease.
pub(super) fn suspend_leased(table: &PartitionTable, lease: &mut ExclusiveLease<'_>) {
    let partition = lease.partition();
    let recovering = table.epoch(partition).with_status(EpochStatus::Recovering);
    table.set_epoch(partition, recovering);
    lease.fence();
}

/// Syncs the store, reads the partition and saves its state. So a new branch is saved after the
/// data below it is durable, and before any write on it.
pub(super) fn load(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    saved: SavedState,
    continuity: Continuity,
) -> Result<Option<StoredPartition>, StoreError> {
    call_host(|| store.sync())?;
    let stored = read(table, store, partition, saved, continuity)?;
    if let Some(stored) = &stored {
        save(store, partition, &stored.saved())?;
    }
    Ok(stored)
}

/// Reads a partition, or returns `None` if it is absent. The caller must save the new state.
pub(super) fn read(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    saved: SavedState,
    continuity: Continuity,
) -> Result<Option<StoredPartition>, StoreError> {
    let (state, membership) = match saved {
        SavedState::Absent => return Ok(None),
        SavedState::Deleting => return finish_deleting(store, partition).map(|()| None),
        SavedState::Present(state, membership) => (state, membership),
    };
    let mut stored = call_host(|| {
        let mut view = store.view(partition)?;
        let engine_records = EngineRecords::read(&mut *view)?;
        Ok(StoredPartition {
            high: view.high_seqno(),
            purged: view.purge_seqno().max(engine_records.progress.purged),
            state,
            membership,
            engine_records,
        })
    })?;
    if let high @ Seqno::MAX = stored.high {
        let fault = format!("partition {partition} has the reserved high seqno {high}");
        return Err(StoreError::BrokeContract(fault));
    }
    let (high, state) = (stored.consistent_high(), &mut stored.state);
    let is_active = state.role == Role::Active;
    // Another copy may have been promoted, or hold changes that this one has lost.
    state.unconfirmed =
        is_active && stored.membership.has_other_copies() && continuity == Continuity::Unknown;
    // The files may have been restored from a backup, so an active partition always starts a
    // branch.
    if (is_active && !state.unconfirmed) || state.failover.branches().is_empty() {
        state.failover = state.failover.branch(high, || table.random());
    }
    Ok(Some(stored))
}

/// Ends the lease, and leaves the partition open (`Some`), absent (`None`) or fenced (`Err`).
pub(super) fn finish(
    table: &PartitionTable,
    write_states: &mut [WriteState],
    mut lease: ExclusiveLease<'_>,
    stored: Result<Option<StoredPartition>, StoreError>,
) -> Result<(), StoreError> {
    let partition = lease.partition();
    let failed_sync = table.replication(partition).lock().failed_sync.take();
    let mut result = Ok(());
    match (stored, failed_sync) {
        (Ok(Some(stored)), None) => install(table, write_states, lease, stored),
        (Ok(None), _) => {
            lease.reset_log(Seqno::ZERO);
            lease.free_segments();
            install_unavailable(table, write_states, lease, Epoch::absent());
            table.replication(partition).lock().stale_keys.clear();
        }
        (Err(cause), _) | (_, Some(cause)) => {
            tracing::error!(partition, ?cause, "the partition stays fenced");
            result = Err(cause.clone());
            let fenced = (table.epoch(partition)).with_status(EpochStatus::Fenced(cause));
            install_unavailable(table, write_states, lease, fenced);
        }
    }
    // WAKE: streams and `wait_for_recovery` must see the new epoch.
    // Models: `dropped_transaction_recovers`, `recovery_vs_reader`.
    table.listeners.wake_all(partition);
    result
}

pub(super) fn install(
    table: &PartitionTable,
    write_states: &mut [WriteState],
    mut lease: ExclusiveLease<'_>,
    stored: StoredPartition,
) {
    let partition = lease.partition();
    lease.reset_log(stored.consistent_high());
    let has_prepares = stored.engine_records.prepares().len() > 0;
    let contents = (stored.engine_records, stored.membership, stored.high);
    reset_state(table, write_states, &mut lease, contents);
    table.head(partition).set_durable_limit(Seqno::MAX);
    let epoch = Epoch::new(EpochStatus::Open, stored.state, stored.purged);
    install_epoch(table, lease, epoch);
    if has_prepares {
        // WAKE: the writer thread must commit the prepares. Models: `recovery_commits_prepare`.
        table.writer_queue.notify(partition);
    }
}

fn install_unavailable(
    table: &PartitionTable,
    write_states: &mut [WriteState],
    mut lease: ExclusiveLease<'_>,
    epoch: Epoch,
) {
    reset_state(table, write_states, &mut lease, Default::default());
    install_epoch(table, lease, epoch);
}

/// Ends the lease of a fenced partition, and lets the host write again if `epoch` is active.
pub(super) fn install_epoch(table: &PartitionTable, lease: ExclusiveLease<'_>, epoch: Epoch) {
    let is_active = epoch.role() == Some(Role::Active);
    table.set_epoch(lease.partition(), epoch);
    if is_active {
        lease.unfence();
    }
}

/// Replaces the write state and the quorum. That interrupts the waiters of open prepares.
fn reset_state(
    table: &PartitionTable,
    write_states: &mut [WriteState],
    lease: &mut ExclusiveLease<'_>,
    (engine_records, membership, stored_high): (EngineRecords, Membership, Seqno),
) {
    let partition = lease.partition();
    let mut quorum = Quorum::default();
    quorum.set_progress(engine_records.progress);
    for prepare in engine_records.prepares() {
        quorum.open(Arc::clone(prepare), None);
    }
    let write_state = &mut write_states[usize::from(partition)];
    let mut replication = table.replication(partition).lock();
    let old_quorum = std::mem::replace(&mut replication.quorum, quorum);
    replication.set_membership(membership);
    replication.opened_at = stored_high;
    replication.witness_at.take_if(|_| !write_state.rewinding);
    drop((replication, old_quorum));
    lease.set_locked_keys(engine_records.prepared_keys().clone());
    table.set_manifest(partition, engine_records.manifest());
    (write_state.engine_records, write_state.stored_high) = (engine_records, stored_high);
    if !std::mem::take(&mut write_state.rewinding) {
        // WAKE: the replica has changed under its consumer. Models: `delete_vs_consumer`.
        table.replication(partition).dismiss_consumer(write_state);
    }
}
