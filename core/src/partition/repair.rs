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

/// Removes the rows of stale keys from a partition that has just been emptied. A rewind may leave
/// those that the store's history never had.
pub(super) fn remove_rows(
    write: &mut EngineWrite<'_>,
    partition: PartitionId,
    keys: &RepairKeys,
) -> Result<(), StoreError> {
    let keys = Vec::from_iter(keys.iter().cloned());
    call_host(|| {
        for keys in keys.chunks(MAX_REPAIRED_KEYS) {
            if write.writer.can_repair() {
                write.writer.repair(keys, &Update::new(partition, &[]))?;
            }
        }
        Ok(())
    })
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
        let (source, limits) = (reply.progress, write.table.limits);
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
        let mut reader = RecordReader(&reply.records);
        for entry in &mut reader {
            let (seqno, collection, key) = (entry.seqno(), entry.collection(), entry.key());
            let is_expected = match entry.kind {
                EntryKind::Plain => {
                    keys.contains(&(collection, key.into())) && !seen.contains(collection, key)
                }
                EntryKind::Prepare(_) => has_room_for(&new, &entry),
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
            false => PartitionProgress {
                partial: Some((Seqno::ZERO, UNKNOWN_END)),
                purged,
                ..PartitionProgress::default()
            },
        };
        let deltas = new.take_deltas();
        let update = Update {
            partition,
            changes,
            collection_changes: Vec::new(),
            records: new.records(&deltas, old.progress),
            high_seqno: bound,
            consistent,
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
    pub(super) fn has_left(&self, high: Seqno, consistent_high: Seqno) -> bool {
        high == self.update.high_seqno && self.update.consistent == (high == consistent_high)
    }
}

fn has_room_for(records: &EngineRecords, prepare: &Entry<'_>) -> bool {
    let (key, value) = (prepare.key(), prepare.change.value());
    !records.prepared_keys().contains(prepare.collection(), key)
        && records.has_room_for_prepares(1, key.len() + value.len(), 2)
}
