//! Starting synchronous writes on an active partition, for the host. Each is stored as a prepare,
//! which locks its key until `resolve` commits or aborts it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::fmt;

use super::engine_write::{EngineWrite, PendingUpdate};
use super::error::{PrepareError, StageError};
use super::table::PartitionTable;
use crate::change::{Edit, Entry, EntryKind, KeySet, Op, PartitionId, Seqno};
use crate::durability::{PrepareWaiter, Requirement, SyncWrite};
use crate::ready::oneshot;
use crate::store_api::{Store, StoreError};

/// Synchronous writes that start with one commit of the store.
///
/// This holds the host's write lock, so nothing else writes meanwhile: a key that the host reads
/// from its store now, to check a condition, is unchanged when [`add`](Self::add) accepts it.
/// Dropping it starts none of the writes.
///
/// Until it is committed or dropped, its thread must not begin a transaction, wait for a
/// [`SyncWrite`], or call a method of the engine that blocks on the store: that deadlocks.
#[must_use = "the writes start at `commit`"]
pub struct Prepares<'a> {
    /// Declared first, so that the leases are dropped before the write locks.
    staged: BTreeMap<PartitionId, StagedPrepares<'a>>,
    write: EngineWrite<'a>,
}

struct StagedPrepares<'a> {
    update: PendingUpdate<'a>,
    keys: KeySet,
    bytes: usize,
}

impl<'a> Prepares<'a> {
    pub(crate) fn begin(
        table: &'a PartitionTable,
        store: &'a dyn Store,
    ) -> Result<Self, StoreError> {
        let (staged, write) = (BTreeMap::new(), EngineWrite::begin(table, store)?);
        Ok(Self { staged, write })
    }

    /// Stages a write. Takes a lock that is only ever held briefly. The write makes progress only
    /// after the commit.
    ///
    /// An edit with no CAS gets the prepare's seqno as one, and an expiry becomes a deletion.
    ///
    /// # Errors
    ///
    /// If the partition is not active, its topology allows no majority, it has too many writes
    /// open, or the edit is refused. The other writes are not affected.
    pub fn add(
        &mut self,
        partition: PartitionId,
        mut edit: Edit<'_>,
        requirement: impl Into<Requirement>,
    ) -> Result<SyncWrite, PrepareError> {
        let Requirement { level, timeout } = requirement.into();
        let table = self.write.table;
        table.check(partition)?;
        table.active_epoch(partition)?;
        table.check_edit(partition, &edit)?;
        let replication = table.replication(partition);
        if !replication.lock().quorum.allows_a_majority() {
            return Err(PrepareError::Impossible);
        }
        let staged = match self.staged.entry(partition) {
            Occupied(staged) => staged.into_mut(),
            Vacant(slot) => slot.insert(StagedPrepares {
                update: self.write.update(partition)?,
                keys: KeySet::default(),
                bytes: 0,
            }),
        };
        let engine_records = &self.write.write_state(partition).engine_records;
        let collection = edit.metadata.collection;
        let has_key = |keys: &KeySet| keys.contains(collection, edit.key);
        if has_key(engine_records.prepared_keys()) || has_key(&staged.keys) {
            return Err(StageError::SyncWriteInProgress.into());
        }
        let bytes = staged.bytes + edit.key.len() + edit.value.len();
        if !engine_records.has_room_for_prepares(staged.update.waiters.len() + 1, bytes, 1) {
            return Err(PrepareError::TooMany);
        }

        let last = staged.update.high;
        let prepared = staged.update.add(|seqno| {
            // DCP has no prepare without a CAS, and none that expires a key.
            if edit.metadata.cas == 0 {
                edit.metadata.cas = seqno.0;
            }
            if edit.op == Op::Expire {
                edit.op = Op::Delete;
            }
            Entry::new(edit.at(seqno), EntryKind::Prepare(level))
        });
        let prepared = prepared.ok_or(StageError::SeqnoOutOfOrder {
            seqno: Seqno::MAX,
            last,
        })?;
        let (sender, receiver) = oneshot();
        staged
            .update
            .waiters
            .push_back(PrepareWaiter { sender, timeout });
        staged.keys.insert(collection, edit.key);
        staged.bytes = bytes;
        Ok(SyncWrite::new(prepared, receiver))
    }

    /// Starts the writes. Blocks while the store commits their prepares, but not for any replica.
    ///
    /// # Errors
    ///
    /// If the store fails. The writes may still take effect.
    pub fn commit(mut self) -> Result<(), StoreError> {
        let updates = self.staged.into_values().map(|staged| staged.update);
        let updates = updates
            .filter(|update| !update.records.is_empty())
            .collect();
        self.write.commit(updates).map(drop)
    }
}

impl fmt::Debug for Prepares<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepares")
            .field("partitions", &self.staged.len())
            .finish_non_exhaustive()
    }
}
