//! Creating and dropping a collection for `Engine`, in all active partitions with one commit,
//! and *announcing* those that a store [lists](Store::collections): writing the events that a partition
//! lacks.
//!
//! An active partition is brought up to the list before the host's write lock is released: by
//! `lifecycle` when it is read from the store, by `roles` when it becomes active, and by
//! `engine_write` when a commit may have changed the list. A failed announcement is not tried again
//! until one of those happens, and the partition goes on with the collections that it has.

use foldhash::HashSet;

use super::engine_write::{EngineWrite, PendingUpdate};
use super::error::CollectionError;
use super::lifecycle;
use super::table::PartitionTable;
use crate::change::{CollectionChange, Entry, EntryKind, FIRST_COLLECTION, PartitionId};
use crate::engine_records::{EngineRecords, MAX_COLLECTION_NAME_BYTES};
use crate::store_api::{Store, StoreCollection, StoreError, call_host};

/// Writes `change` to each active partition that does not have it yet.
pub(crate) fn apply(
    table: &PartitionTable,
    store: &dyn Store,
    change: CollectionChange<'_>,
) -> Result<(), CollectionError> {
    check(change)?;
    let mut write = EngineWrite::begin(table, store)?;
    let mut updates = Vec::new();
    for partition in 0..table.count() {
        let engine_records = &write.write_state(partition).engine_records;
        if table.active_epoch(partition).is_err() || !is_needed(engine_records, change)? {
            continue;
        }
        updates.extend(update_with(&mut write, partition, &[change])?);
    }
    Ok(write.commit(updates).map(drop)?)
}

fn check(change: CollectionChange<'_>) -> Result<(), CollectionError> {
    let (CollectionChange::Created { id, .. } | CollectionChange::Dropped { id }) = change;
    match change {
        _ if id < FIRST_COLLECTION => Err(CollectionError::Reserved(id)),
        CollectionChange::Created { name, .. }
            if !(1..=MAX_COLLECTION_NAME_BYTES).contains(&name.len()) =>
        {
            Err(CollectionError::Name)
        }
        _ => Ok(()),
    }
}

/// Returns an update with an event for each change, or `None` if the partition has no seqno left.
fn update_with<'a>(
    write: &mut EngineWrite<'a>,
    partition: PartitionId,
    changes: &[CollectionChange<'_>],
) -> Result<Option<PendingUpdate<'a>>, CollectionError> {
    let mut uid = write.write_state(partition).engine_records.manifest().uid();
    let mut update = write.update(partition)?;
    for &change in changes {
        uid = uid.saturating_add(1);
        let (kind, id, key) = match change {
            CollectionChange::Created { id, name } => (EntryKind::Created(uid), id, name),
            CollectionChange::Dropped { id } => (EntryKind::Dropped(uid), id, ""),
        };
        update.add(|seqno| Entry::without_value(kind, seqno, id, key.as_bytes()));
    }
    Ok((!update.records.is_empty()).then_some(update))
}

/// Returns false if the partition has `change` already, and fails if it cannot take it.
fn is_needed(records: &EngineRecords, change: CollectionChange) -> Result<bool, CollectionError> {
    let (CollectionChange::Created { id, .. } | CollectionChange::Dropped { id }) = change;
    let has_prepare = || (records.prepares()).any(|prepare| prepare.entry().collection() == id);
    match (change, records.manifest().last_change(id)) {
        (_, last) if last == Some(change) => Ok(false),
        _ if !records.manifest().has_room_for(id) => Err(CollectionError::TooMany),
        (CollectionChange::Created { .. }, Some(_)) => Err(CollectionError::Used(id)),
        (CollectionChange::Dropped { .. }, _) if has_prepare() => {
            Err(CollectionError::SyncWriteInProgress(id))
        }
        _ => Ok(true),
    }
}

/// Announces in every active partition what it lacks of the store's list.
pub(crate) fn announce_all(
    table: &PartitionTable,
    store: &dyn Store,
) -> Result<(), CollectionError> {
    if table.listed_collections.is_none() {
        return Ok(());
    }
    let partitions = Vec::from_iter(0..table.count());
    announce(&mut EngineWrite::begin(table, store)?, &partitions)
}

/// As [`announce`], but only logs a failure, because the caller's own work has already succeeded.
pub(super) fn announce_or_log(write: &mut EngineWrite<'_>, partitions: &[PartitionId]) {
    announce(write, partitions).unwrap_or_else(log_failure);
}

pub(super) fn log_failure(cause: CollectionError) {
    tracing::error!(
        ?cause,
        "collections could not be announced, and take no writes where they are missing"
    );
}

/// Announces with one commit what the active ones of `partitions` lack. If the list has changed
/// since the last call, that is done for every active partition. The caller must hold no lease.
fn announce(
    write: &mut EngineWrite<'_>,
    partitions: &[PartitionId],
) -> Result<(), CollectionError> {
    let (table, store) = (write.table, write.store);
    let Some(last_list) = &table.listed_collections else {
        return Ok(());
    };
    let list = read_list(store)?;
    let mut partitions = match std::mem::replace(&mut *last_list.lock(), list.clone()) == list {
        true => partitions.to_vec(),
        false => Vec::from_iter(0..table.count()),
    };
    partitions.retain(|&partition| table.active_epoch(partition).is_ok());
    let (mut updates, mut result) = (Vec::new(), Ok(()));
    for &partition in &partitions {
        let write_state = write.write_state(partition);
        let missing = MissingEvents::find(&write_state.engine_records, &list);
        write_state.awaits_drop = missing.awaits_drop;
        if !missing.changes.is_empty() {
            match update_with(write, partition, &missing.changes) {
                Ok(update) => updates.extend(update),
                Err(cause) => result = Err(cause),
            }
        }
    }
    if let Err(cause) = write.commit_without_announcing(updates) {
        // The writer thread's recovery would announce again, and so fail for ever.
        for partition in partitions {
            lifecycle::recover_without_announcing(write, partition);
        }
        return Err(cause.into());
    }
    result
}

/// Whether an active partition with these records would have anything to announce.
pub(super) fn lacks_any(store: &dyn Store, records: &EngineRecords) -> bool {
    // An unreadable list counts as true, so that `announce` runs and reports the error.
    read_list(store).map_or(true, |list| {
        let missing = MissingEvents::find(records, &list);
        missing.awaits_drop || !missing.changes.is_empty()
    })
}

/// Returns the store's valid collections, each once, with the dropped ones first.
fn read_list(store: &dyn Store) -> Result<Vec<StoreCollection>, StoreError> {
    let mut list = call_host(|| Ok(store.collections()))?.unwrap_or_default();
    list.sort_by_key(|collection| !collection.is_dropped);
    let mut ids = HashSet::default();
    list.retain(|collection| check(change_of(collection)).is_ok() && ids.insert(collection.id));
    Ok(list)
}

fn change_of(collection: &StoreCollection) -> CollectionChange<'_> {
    let (id, name) = (collection.id, &*collection.name);
    match collection.is_dropped {
        true => CollectionChange::Dropped { id },
        false => CollectionChange::Created { id, name },
    }
}

/// What a partition lacks of the store's list.
#[derive(Default)]
struct MissingEvents<'a> {
    /// Those that it can take now, in order.
    changes: Vec<CollectionChange<'a>>,
    /// Whether a drop must wait until a prepare in its collection has been resolved.
    awaits_drop: bool,
}

impl<'a> MissingEvents<'a> {
    fn find(records: &EngineRecords, list: &'a [StoreCollection]) -> Self {
        let (manifest, mut missing) = (records.manifest(), Self::default());
        let prepared = HashSet::from_iter(records.prepares().map(|open| open.entry().collection()));
        let mut live_names = HashSet::from_iter(manifest.live().map(|(_, name)| name));
        let mut room = manifest.room();
        for collection in list {
            let is_due = match (collection.is_dropped, manifest.last_change(collection.id)) {
                (_, Some(CollectionChange::Dropped { .. })) | (false, Some(_)) => false,
                (true, _) if prepared.contains(&collection.id) => {
                    missing.awaits_drop = true;
                    false
                }
                (true, Some(CollectionChange::Created { name, .. })) => {
                    live_names.remove(name);
                    true
                }
                (is_dropped, None) => {
                    let fits = room > 0 && (is_dropped || live_names.insert(&collection.name));
                    room -= usize::from(fits);
                    fits
                }
            };
            missing
                .changes
                .extend(is_due.then(|| change_of(collection)));
        }
        missing
    }
}
