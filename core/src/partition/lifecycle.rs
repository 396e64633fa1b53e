//! Opening, recovering, creating, deleting, fencing and purging partitions, for `Engine` and the
//! writer thread. Every function here blocks on the store, and `reload` has the steps they share.
//!
//! A partition that the store has failed is *fenced*: it takes no writes and serves no streams
//! until the host reopens it.

use super::collections;
use super::engine_write::{EngineWrite, WriteState};
use super::epoch::EpochStatus;
use super::error::{AdminError, Unavailable};
use super::reload::{self, Continuity, StoredPartition};
use super::subscribers;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::cluster::codec::SavedState;
use crate::encoding::DecodeError;
use crate::log::ExclusiveLease;
use crate::store_api::{HostBox, Store, StoreError, Writer, call_host};
use crate::sync::MutexGuard;

pub(crate) enum LoadError {
    Store(StoreError),
    State(PartitionId, DecodeError),
    Subscribers(DecodeError),
    /// The store has this many partitions, which the configured count does not allow.
    Count(u32),
}

impl LoadError {
    /// The engine records are decoded inside a call to the store, but it is not the store's fault
    /// if they are damaged or from a newer release.
    fn reading(partition: PartitionId, error: StoreError) -> Self {
        if let StoreError::Failed(cause) = &error
            && let Some(cause) = cause.downcast_ref::<DecodeError>()
        {
            return Self::State(partition, cause.clone());
        }
        Self::Store(error)
    }
}

impl From<StoreError> for LoadError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

/// Opens the store's partitions in a new table. A partition with no saved state is created in the
/// role `create_as`, if there is one. Nothing is written until every state has been decoded.
pub(crate) fn open_all(
    table: &PartitionTable,
    store: &dyn Store,
    create_as: Option<Role>,
    may_add: bool,
) -> Result<(), LoadError> {
    let mut states =
        vec![create_as.map_or(SavedState::Absent, SavedState::new); table.count().into()];
    let stored = call_host(|| store.load_state())?;
    let stored_count = stored.iter().map(|&(id, _)| u32::from(id) + 1).max();
    if let Some(count) = stored_count.filter(|&count| count > table.count().into()) {
        return Err(LoadError::Count(count));
    }
    for (id, bytes) in stored {
        let state = SavedState::from_bytes(&bytes).map_err(|cause| LoadError::State(id, cause))?;
        states[usize::from(id)] = state;
    }
    let records = call_host(|| store.load_subscribers())?;
    subscribers::load(table, records).map_err(LoadError::Subscribers)?;

    call_host(|| store.sync())?;
    let (mut opened, mut deleting) = (Vec::new(), Vec::new());
    for (id, state) in (0..).zip(states) {
        if state == SavedState::Deleting {
            deleting.push(id);
            continue;
        }
        let read = reload::read(table, store, id, state, Continuity::Unknown);
        if let Some(stored) = read.map_err(|error| LoadError::reading(id, error))? {
            opened.push((id, stored));
        }
    }
    // A store with no data may have too few partitions because its first open was interrupted.
    let has_data = opened.iter().any(|(_, stored)| stored.high > Seqno::ZERO);
    let must_match = has_data && create_as.is_some() && !may_add;
    if let Some(count) = stored_count.filter(|&count| must_match && count < table.count().into()) {
        return Err(LoadError::Count(count));
    }
    let encode = |(id, stored): &(_, StoredPartition)| (*id, stored.saved().to_bytes());
    call_host(|| store.save_state(&Vec::from_iter(opened.iter().map(encode))))?;
    let mut write_states = table.write_lock.lock();
    let lease = |id| (table.log.lease_exclusively(id)).expect("nobody else has the table yet");
    for (id, stored) in opened {
        reload::install(table, &mut write_states, lease(id), stored);
    }
    for id in deleting {
        // A partition that cannot be cleared stays fenced, and the others still open.
        if let Err(cause) = reload::finish_deleting(store, id) {
            let _ = reload::finish(table, &mut write_states, lease(id), Err(cause));
        }
    }
    drop(write_states);
    collections::announce_all(table, store).unwrap_or_else(collections::log_failure);
    Ok(())
}

type HeldWriter<'a> = Result<HostBox<dyn Writer + 'a>, StoreError>;

/// Takes the host's write lock before `saved` is loaded, if the store lists its collections. Such a
/// store may act on the saved state as soon as it has that lock, so the partition must be open by then.
fn lock_before_loading<'a>(
    table: &PartitionTable,
    store: &'a dyn Store,
    saved: &SavedState,
) -> Option<HeldWriter<'a>> {
    // To finish a deletion, the store takes the lock itself.
    let is_needed = table.listed_collections.is_some() && matches!(saved, SavedState::Present(..));
    is_needed.then(|| call_host(|| store.writer()).map(HostBox::new))
}

/// As [`reload::finish`], and an active partition announces the collections that it lacks.
fn finish_and_announce<'a>(
    table: &'a PartitionTable,
    store: &'a dyn Store,
    mut write_states: MutexGuard<'a, Vec<WriteState>>,
    lease: ExclusiveLease<'_>,
    stored: Result<Option<StoredPartition>, StoreError>,
    mut held: Option<HeldWriter<'a>>,
) -> Result<(), StoreError> {
    let partition = lease.partition();
    let must_announce = table.listed_collections.is_some()
        && matches!(&stored, Ok(Some(stored))
            if stored.is_active() && collections::lacks_any(store, &stored.engine_records));
    // The host's lock is taken before the partition opens, so that no write comes first.
    let writer = must_announce.then(|| {
        held.take()
            .unwrap_or_else(|| call_host(|| store.writer()).map(HostBox::new))
    });
    reload::finish(table, &mut write_states, lease, stored)?;
    match writer {
        None => {}
        Some(Err(cause)) => collections::log_failure(cause.into()),
        Some(Ok(writer)) => {
            let mut write = EngineWrite {
                writer,
                write_states,
                table,
                store,
            };
            collections::announce_or_log(&mut write, &[partition]);
            table.check_not_fenced(partition)?;
        }
    }
    Ok(())
}

/// Reads the partition again, to learn what became of a transaction that was dropped unresolved.
pub(super) fn recover(table: &PartitionTable, store: &dyn Store, partition: PartitionId) {
    let write_states = table.write_lock.lock();
    if let Ok(lease) = table.log.take_abandoned_lease(partition) {
        let stored = load_abandoned(table, store, partition);
        let _ = finish_and_announce(table, store, write_states, lease, stored, None);
    }
}

/// As [`recover`], after a failed announcement.
pub(super) fn recover_without_announcing(write: &mut EngineWrite<'_>, partition: PartitionId) {
    let table = write.table;
    if let Ok(lease) = table.log.take_abandoned_lease(partition) {
        let stored = load_abandoned(table, write.store, partition);
        let _ = reload::finish(table, &mut write.write_states, lease, stored);
    }
}

fn load_abandoned(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
) -> Result<Option<StoredPartition>, StoreError> {
    tracing::warn!(
        partition,
        "recovering from a transaction that was dropped unresolved"
    );
    let membership = table.replication(partition).lock().membership.clone();
    let saved = SavedState::Present(table.epoch(partition).state.clone(), membership);
    reload::load(table, store, partition, saved, Continuity::Unbroken)
}

pub(crate) fn create(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    role: Role,
) -> Result<(), AdminError> {
    table.check(partition)?;
    let write_states = table.write_lock.lock();
    if !matches!(table.epoch(partition).status, EpochStatus::Absent) {
        return Err(AdminError::Exists(partition));
    }
    let (lease, saved) = (reload::take_lease(table, partition)?, SavedState::new(role));
    let held = lock_before_loading(table, store, &saved);
    let stored = reload::load(table, store, partition, saved, Continuity::Unbroken);
    Ok(finish_and_announce(
        table,
        store,
        write_states,
        lease,
        stored,
        held,
    )?)
}

pub(crate) fn delete(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
) -> Result<(), AdminError> {
    table.check(partition)?;
    subscribers::note_deletion(table, partition);
    // A store that keeps no names must still delete. The save logs a failure.
    let _ = subscribers::save(table, store);
    let mut write_states = table.write_lock.lock();
    if matches!(table.epoch(partition).status, EpochStatus::Absent) {
        return Err(Unavailable::Absent { partition }.into());
    }
    // The role may have changed before the lock was taken.
    subscribers::note_deletion(table, partition);
    let lease = reload::suspend(table, partition)?;
    // The intent is saved first, so that the next open finishes a deletion that a crash interrupts.
    let stored = reload::save(store, partition, &SavedState::Deleting)
        .and_then(|()| reload::finish_deleting(store, partition))
        .map(|()| None);
    Ok(reload::finish(table, &mut write_states, lease, stored)?)
}

/// Takes a partition out of service, because the store has failed with `cause`.
pub(crate) fn fence(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    cause: &StoreError,
) {
    let mut write_states = table.write_lock.lock();
    let _host_write_lock = call_host(|| store.writer()).map(HostBox::new);
    // A failed commit has abandoned its lease. Recovery would only lead to the same commit again.
    let mut lease = table.log.take_abandoned_lease(partition).ok();
    if lease.is_none() && table.open_epoch(partition).is_ok() {
        lease = reload::suspend(table, partition).ok();
    }
    if let Some(lease) = lease {
        let _ = reload::finish(table, &mut write_states, lease, Err(cause.clone()));
    } else if let Ok(epoch) = table.open_epoch(partition) {
        // A host's transaction has the lease, and the store gave no write lock to wait on. The
        // transaction runs to its end, but no stream sees it.
        tracing::error!(partition, ?cause, "the partition is fenced");
        let fenced = epoch.with_status(EpochStatus::Fenced(cause.clone()));
        table.set_epoch(partition, fenced);
        table.head(partition).fence();
        // WAKE: the partition's streams must end. Models: `failure_vs_transaction`.
        table.listeners.wake_all(partition);
        table.replication(partition).close();
    }
}

/// Does for one fenced partition what [`open_all`] does for all.
pub(crate) fn reopen(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
) -> Result<(), AdminError> {
    table.check(partition)?;
    let write_states = table.write_lock.lock();
    if !matches!(table.epoch(partition).status, EpochStatus::Fenced(_)) {
        return Ok(table.open_epoch(partition).map(drop)?);
    }
    let lease = reload::take_lease(table, partition)?;
    table.replication(partition).lock().failed_sync = None;
    let saved = call_host(|| {
        let mut states = store.load_state()?.into_iter();
        let bytes = states.find_map(|(id, bytes)| (id == partition).then_some(bytes));
        Ok(bytes.map_or(Ok(SavedState::Absent), |bytes| {
            SavedState::from_bytes(&bytes)
        })?)
    });
    let held = (saved.as_ref().ok()).and_then(|saved| lock_before_loading(table, store, saved));
    let stored =
        saved.and_then(|saved| reload::load(table, store, partition, saved, Continuity::Unknown));
    Ok(finish_and_announce(
        table,
        store,
        write_states,
        lease,
        stored,
        held,
    )?)
}

pub(crate) fn purge(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    through: Seqno,
) -> Result<Seqno, AdminError> {
    table.check(partition)?;
    let (epoch, durable) = table.watermark(partition);
    table.open_epoch(partition)?;
    let through = subscribers::purge_limit(table, store, partition, through.min(durable))?;
    epoch.note_purge(call_host(|| store.purge(partition, through))?);
    Ok(epoch.purged())
}
