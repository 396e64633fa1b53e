//! Rolling a replica back by replacing only the keys that differ from its source's.
//!
//! `replica` calls [`plan`] to list those keys, the consumer fetches their entries from the source,
//! and [`CheckedRepair`] writes them. If any step declines, the replica is rewound instead.
//!
//! If the source's view ended at the bound, the result is exactly the source's state. Otherwise the
//! source may have overwritten some of the keys, so the replica becomes a first copy that has reached
//! the bound, and its stream finishes that snapshot. Only the source's history can finish it, and the
//! store cannot take that history in the same write. So the snapshot's stored end is [`UNKNOWN_END`]
//! until the stream stores its first part, and any later stream that finds it so starts from nothing.
//! The replica keeps its rows until a source that it may follow has accepted that stream.

use std::collections::BTreeSet;

use super::engine_write::EngineWrite;
use crate::change::{Entry, EntryKind, KeySet, PartitionId, Seqno};
use crate::cluster::Report;
use crate::cluster::compare::held_through;
use crate::engine_records::{EngineRecords, PartitionProgress};
use crate::log::record::RecordReader;
use crate::store_api::{
    BoxError, Chunk, HostBox, MAX_REPAIRED_KEYS, Store, StoreError, Update, call_host,
};

/// The most bytes of keys that one repair fetches.
pub(crate) const MAX_REPAIRED_KEY_BYTES: usize = 1 << 20;
/// The end of a snapshot that a repair has begun. No real snapshot ends there.
pub(super) const UNKNOWN_END: Seqno = Seqno::MAX;
const CHUNK_BYTES: usize = 256 << 10;
/// Each key may make the store rewrite a part of its history, and it declines too large a write.
const REMOVED_KEYS_PER_WRITE: usize = 512;

/// Keys, each with its collection.
pub(crate) type RepairKeys = BTreeSet<(u32, Vec<u8>)>;

/// What a replica asks of its source: the entries that `keys` have at or below `bound`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct RepairRequest {
    /// The newest branch in the source's report.
    pub(crate) branch: u64,
    pub(crate) bound: Seqno,
    pub(crate) keys: RepairKeys,
}

/// What the source found in a view that ended at `high`.
#[derive(Debug, Default)]
pub(crate) struct RepairReply {
    pub(crate) high: Seqno,
    pub(crate) progress: PartitionProgress,
    /// The keys' entries and the open prepares, at or below the bound, as log records.
    pub(crate) records: Vec<u8>,
}

/// How far a rollback has got with its repair.
#[derive(Debug)]
pub(crate) enum RepairStep {
    Plan,
    Write(Box<RepairReply>, RepairKeys),
    /// The repair is not possible, so the replica is rewound.
    Skip,
}

/// Returns what `copy` must fetch to go back to `bound`, or `None` if it cannot be repaired.
pub(super) fn plan(
    write: &mut EngineWrite<'_>,
    partition: PartitionId,
    (copy, source): (&Report, &Report),
    bound: Seqno,
) -> Option<RepairRequest> {
    let is_shared = Seqno::ZERO < bound && bound <= held_through(source, copy).min(copy.high);
    if !is_shared || !call_host(|| Ok(write.writer.can_repair())).ok()? {
        return None;
    }
    let (store, stale) = (write.store, write.table.replication(partition).stale_keys());
    let records = &write.write_state(partition).engine_records;
    let mut events = records.manifest().events();
    if records.progress.purged > bound || events.any(|event| event.seqno() > bound) {
        return None;
    }
    // If the store has failed for good, the rewind reports that.
    let keys = call_host(|| add_changed_keys(store, partition, bound, stale)).ok()??;
    Some(RepairRequest {
        branch: source.state.failover.newest_uuid(),
        bound,
        keys,
    })
}

/// Adds the keys that have changed above `after`. Returns `None` if they are too many, or unknown.
fn add_changed_keys(
    store: &dyn Store,
    partition: PartitionId,
    mut after: Seqno,
    mut keys: RepairKeys,
) -> Result<Option<RepairKeys>, BoxError> {
    let mut view = HostBox::new(store.view(partition)?);
    if view.purge_seqno() > after {
        return Ok(None);
    }
    while keys.len() <= MAX_REPAIRED_KEYS && key_bytes(&keys) <= MAX_REPAIRED_KEY_BYTES {
        if after >= view.high_seqno() {
            return Ok(Some(keys));
        }
        let mut chunk = Chunk::new(after, view.high_seqno(), CHUNK_BYTES, &[]);
        let scanned = view.scan(after, &mut chunk)?;
        let records;
        (records, after) = chunk.finish(scanned)?;
        keys.extend(RecordReader(&records).map(|entry| (entry.collection(), entry.key().into())));
    }
    Ok(None)
}

pub(crate) fn key_bytes(keys: &RepairKeys) -> usize {
    keys.iter().map(|(_, key)| key.len()).sum()
}

/// Removes the rows of stale keys from a partition that is about to be emptied. The rewind may leave
/// those that the store's history never had, and may forget which tables the collections are in.
///
/// What remains is stored as an interrupted repair, so that after a crash no stream resumes from
/// it.
pub(super) fn remove_rows(
    write: &mut EngineWrite<'_>,
    partition: PartitionId,
    keys: &RepairKeys,
) -> Result<(), StoreError> {
    if keys.is_empty() || !call_host(|| Ok(write.writer.can_repair()))? {
        return Ok(());
    }
    let mut update = Update::new(partition, &[]);
    update.high_seqno = call_host(|| Ok(write.store.view(partition)?.high_seqno()))?;
    if update.high_seqno > Seqno::ZERO {
        let old = &write.write_state(partition).engine_records;
        let mut new = old.without_prepares();
        new.progress = unfinished(old.progress.purged);
        let deltas = new.take_deltas();
        (update.records, update.consistent) = (new.records(&deltas, old.progress), false);
    }
    // A store declines all the keys of a call if the collection of one has been dropped.
    let keys = Vec::from_iter(keys.iter().cloned());
    let collections = keys.chunk_by(|a, b| a.0 == b.0);
    for keys in collections.flat_map(|keys| keys.chunks(REMOVED_KEYS_PER_WRITE)) {
        if !call_host(|| write.writer.repair(keys, &update))? {
            let (collection, keys) = (keys[0].0, keys.len());
            tracing::warn!(partition, collection, keys, "stale rows may remain");
        }
    }
    Ok(())
}

/// The progress of a replica that lacks some keys until a stream has finished its repair.
fn unfinished(purged: Seqno) -> PartitionProgress {
    PartitionProgress {
        partial: Some((Seqno::ZERO, UNKNOWN_END)),
        purged,
        ..PartitionProgress::default()
    }
}

/// Whether the store has a change at `seqno` whose key is not among `keys`.
fn has_other_change_at(
    store: &dyn Store,
    partition: PartitionId,
    seqno: Seqno,
    keys: &RepairKeys,
) -> Result<bool, BoxError> {
    let (mut view, after) = (HostBox::new(store.view(partition)?), Seqno(seqno.0 - 1));
    let mut chunk = Chunk::new(after, view.high_seqno(), 1, &[]);
    let scanned = view.scan(after, &mut chunk)?;
    Ok(RecordReader(&chunk.finish(scanned)?.0).any(|entry| {
        entry.seqno() == seqno && !keys.contains(&(entry.collection(), entry.key().into()))
    }))
}

/// A source's reply that fits the request and the replica, as an update to the store.
pub(super) struct CheckedRepair<'a> {
    keys: Vec<(u32, Vec<u8>)>,
    update: Update<'a>,
}

impl<'a> CheckedRepair<'a> {
    /// Returns `None` if the source has purged above the bound, or its reply is impossible.
    pub(super) fn new(
        write: &mut EngineWrite<'_>,
        partition: PartitionId,
        RepairRequest { bound, keys, .. }: RepairRequest,
        reply: &'a RepairReply,
    ) -> Option<Self> {
        let (source, limits, store) = (reply.progress, write.table.limits, write.store);
        let marks = [
            source.high_prepared,
            source.high_completed,
            source.high_committed,
        ];
        let is_possible = (bound..UNKNOWN_END).contains(&reply.high)
            && marks.iter().all(|&seqno| seqno <= reply.high);
        if !is_possible || source.purged > bound {
            return None;
        }
        let old = &write.write_state(partition).engine_records;
        let mut new = old.without_prepares();
        let (mut changes, mut seen, mut last) = (Vec::new(), KeySet::default(), Seqno::ZERO);
        let events = BTreeSet::from_iter(old.manifest().events().map(|event| event.seqno()));
        let open = BTreeSet::from_iter(old.prepares().map(|prepare| prepare.entry().seqno()));
        let mut reader = RecordReader(&reply.records);
        for entry in &mut reader {
            let (seqno, collection, key) = (entry.seqno(), entry.collection(), entry.key());
            let is_expected = match entry.kind {
                EntryKind::Plain => {
                    keys.contains(&(collection, key.into())) && !seen.contains(collection, key)
                }
                EntryKind::Prepare(..) => has_room_for(&new, &entry),
                _ => false,
            };
            let is_in_place = last < seqno && seqno <= bound && !events.contains(&seqno);
            if !is_expected || !is_in_place || limits.check(&entry.change.edit).is_err() {
                return None;
            }
            last = seqno;
            if entry.kind == EntryKind::Plain {
                seen.insert(collection, key);
                changes.push(entry.change);
            } else {
                // The store checks the seqnos of changes, but to it a prepare is an opaque record.
                let is_taken = || has_other_change_at(store, partition, seqno, &keys);
                if !open.contains(&seqno) && call_host(is_taken).ok()? {
                    return None;
                }
                new.apply(&entry);
            }
        }
        if !reader.0.is_empty() {
            return None;
        }
        // A key that the source did not send may have had a tombstone that it has purged.
        let purged = source.purged.max(old.progress.purged);
        let consistent = reply.high == bound;
        new.progress = match consistent {
            true => PartitionProgress {
                partial: None,
                purged,
                ..source
            },
            false => unfinished(purged),
        };
        let deltas = new.take_deltas();
        let update = Update {
            partition,
            changes,
            collection_changes: Vec::new(),
            records: new.records(&deltas, old.progress),
            high_seqno: bound,
            consistent,
            is_compacted: true,
        };
        let keys = Vec::from_iter(keys);
        Some(Self { keys, update })
    }

    pub(super) fn has_key(&self, key: &(u32, Vec<u8>)) -> bool {
        self.keys.binary_search(key).is_ok()
    }

    /// Returns false if the store has declined, and changed nothing.
    pub(super) fn write(&self, write: &mut EngineWrite<'_>) -> Result<bool, StoreError> {
        call_host(|| write.writer.repair(&self.keys, &self.update))
    }

    /// Whether the store's high seqno and last consistent seqno are what the repair has set.
    pub(super) fn matches_stored(&self, high: Seqno, consistent_high: Seqno) -> bool {
        high == self.update.high_seqno && self.update.consistent == (high == consistent_high)
    }
}

fn has_room_for(records: &EngineRecords, prepare: &Entry<'_>) -> bool {
    let (key, value) = (prepare.key(), prepare.change.value());
    !records.prepared_keys().contains(prepare.collection(), key)
        && records.has_room_for_prepares(1, key.len() + value.len(), 2)
}
