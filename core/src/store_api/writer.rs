//! The trait through which the engine writes to the store itself: for replicas, synchronous writes
//! and collections. The host's transactions do not go through it.

use std::fmt;

use super::BoxError;
use crate::change::{Change, CollectionChange, Edit, PartitionId, Seqno};

/// The host's write lock, held by the engine. See [`Store::writer`](super::Store::writer).
///
/// Any method may block, and a panic counts as an error.
pub trait Writer {
    /// Applies each update atomically. An update need not be durable until the next
    /// [`sync`](super::Store::sync), but a crash may lose only a partition's latest commits.
    ///
    /// # Errors
    ///
    /// After an error, the engine asks the store what it holds.
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError>;

    /// Restores `partition` to the end of some transaction or [consistent](Update::consistent)
    /// update at or below `bound`: its keys, its tombstones, its records, and its high and purge
    /// seqnos. The rewind must be atomic. Emptying the partition is always correct.
    ///
    /// # Errors
    ///
    /// An error fences the partition.
    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError>;

    /// Checks the edits of one synchronous write before they are prepared. Refuse here whatever
    /// [`commit`](Self::commit) would, since an error there fails all that is committed with it.
    ///
    /// # Errors
    ///
    /// An error refuses only this write, as [`PrepareError::Refused`](crate::PrepareError::Refused).
    fn check_prepare(
        &mut self,
        _partition: PartitionId,
        _edits: &[Edit<'_>],
    ) -> Result<(), BoxError> {
        Ok(())
    }

    /// Whether the store has a [`repair`](Self::repair). If not, the engine fetches nothing for one.
    fn can_repair(&self) -> bool {
        false
    }

    /// Undoes a small divergence, in place of a [`rewind`](Self::rewind). In one atomic write:
    ///
    /// 1. Forget each of `keys`, in its collection: its row, and its change or tombstone. There are at
    ///    most 4,096, and they include every key that has changed above `update.high_seqno`.
    /// 2. Store `update.changes`, each at its seqno. They are what the source has for some of those
    ///    keys, at or below `update.high_seqno`, in order.
    /// 3. Set the records and the high seqno, which may fall. The purge seqno stays as it is.
    ///
    /// `update` changes no collection. Return false, with nothing changed, to have the engine
    /// rewind instead. It calls this only if the store [can repair](Self::can_repair).
    ///
    /// # Errors
    ///
    /// An error fences the partition.
    fn repair(&mut self, _keys: &[(u32, Vec<u8>)], _update: &Update<'_>) -> Result<bool, BoxError> {
        Ok(false)
    }
}

/// The most keys that [`Writer::repair`] is given.
pub(crate) const MAX_REPAIRED_KEYS: usize = 4096;

/// What the engine writes to one partition: a replica's batch, a step of a synchronous write, or a
/// change of collections.
#[derive(Clone)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The partition.
    pub partition: PartitionId,
    /// The changes to store, in this order. Their seqnos rise from above the high seqno.
    pub changes: Vec<Change<'a>>,
    /// Create collections before the changes. After them, remove every key of a dropped one from
    /// this partition, tombstones and all.
    pub collection_changes: Vec<CollectionChange<'a>>,
    /// The engine's own records for [`View::records`](super::View::records), in order: set each
    /// to the bytes given, or remove it. They are opaque, and up to 21 MiB long.
    pub records: Vec<(u64, Option<Vec<u8>>)>,
    /// The new high seqno, which may be above the last change's.
    pub high_seqno: Seqno,
    /// False while a replica has only part of a snapshot. Its keys are then not a state that the
    /// partition ever had, which the host's own readers may want to know.
    pub consistent: bool,
    /// Whether a replica's source may have left out versions that later ones replaced, in this
    /// update or in an earlier part of its snapshot.
    pub is_compacted: bool,
}

impl<'a> Update<'a> {
    /// Makes a consistent update that has only `changes`, and ends at the last of them, or at zero.
    ///
    /// This is for a store's own tests, and for a host that commits through its [`Writer`].
    pub fn new(partition: PartitionId, changes: &[Change<'a>]) -> Self {
        Self {
            partition,
            changes: changes.to_vec(),
            collection_changes: Vec::new(),
            records: Vec::new(),
            high_seqno: changes.last().map_or(Seqno::ZERO, Change::seqno),
            consistent: true,
            is_compacted: false,
        }
    }
}

/// Records hold the values of prepares, so they are only counted.
impl fmt::Debug for Update<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Update")
            .field("partition", &self.partition)
            .field("changes", &self.changes)
            .field("collection_changes", &self.collection_changes)
            .field("records", &self.records.len())
            .field("high_seqno", &self.high_seqno)
            .field("consistent", &self.consistent)
            .field("is_compacted", &self.is_compacted)
            .finish()
    }
}
