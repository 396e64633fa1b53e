//! The engine's side of a host's transaction over many partitions.

use std::collections::hash_map::Entry;
use std::fmt::Display;

use foldhash::{HashMap, HashSet};

use crate::change::{Edit, PartitionId, Seqno, partition_of};
use crate::partition::{Durability, Partition, StageError, SyncPoint, Transaction, Unavailable};

/// The engine's transaction on each partition written to. A drop aborts them.
pub(crate) struct Leases<'a> {
    partitions: &'a [Partition],
    held: HashMap<PartitionId, Transaction<'a>>,
}

impl<'a> Leases<'a> {
    /// The caller must hold the writers' lock until the leases are resolved.
    pub(crate) fn new(partitions: &'a [Partition]) -> Self {
        let held = HashMap::default();
        Self { partitions, held }
    }

    /// Gives `edit` its partition and its seqno, or leaves all as it was.
    #[inline]
    pub(crate) fn stage<E>(&mut self, edit: Edit<'_>) -> Result<(PartitionId, Seqno), E>
    where
        E: From<Unavailable> + From<StageError>,
    {
        let (partition, lease) = self.lease_for(edit.key)?;
        Ok((partition, lease.stage(edit)?))
    }

    /// Refuses an edit that changes nothing, if the engine would have refused a change. The key
    /// may be absent only because its synchronous write has not committed yet.
    pub(crate) fn check_writable<E>(&mut self, edit: Edit<'_>) -> Result<(), E>
    where
        E: From<Unavailable> + From<StageError>,
    {
        let (_, lease) = self.lease_for(edit.key)?;
        match lease.is_locked(edit.metadata.collection, edit.key) {
            true => Err(StageError::SyncWriteInProgress.into()),
            false => Ok(()),
        }
    }

    /// Call just before the commit.
    pub(crate) fn put_in_doubt(&mut self) -> InDoubt<'a> {
        InDoubt(std::mem::take(&mut self.held))
    }

    #[inline]
    fn lease_for(
        &mut self,
        key: &[u8],
    ) -> Result<(PartitionId, &mut Transaction<'a>), Unavailable> {
        let partition = partition_of(key, self.partitions.len() as u16);
        let lease = match self.held.entry(partition) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(new) => new.insert(self.partitions[usize::from(partition)].begin()?),
        };
        Ok((partition, lease))
    }
}

impl Drop for Leases<'_> {
    fn drop(&mut self) {
        self.put_in_doubt().abort();
    }
}

/// The leases of a commit that is under way. A drop starts the recovery of their partitions.
pub(crate) struct InDoubt<'a>(HashMap<PartitionId, Transaction<'a>>);

impl InDoubt<'_> {
    pub(crate) fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.0.keys().copied()
    }

    pub(crate) fn publish(self, durability: Durability) {
        (self.0.into_values()).for_each(|lease| lease.publish(durability));
    }

    pub(crate) fn abort(self) {
        self.0.into_values().for_each(Transaction::abort);
    }
}

/// Reports the outcome of the sync that `points` were taken for, and returns it.
pub(crate) fn report<E: Display>(
    points: impl IntoIterator<Item = SyncPoint>,
    synced: Result<(), E>,
) -> Result<(), E> {
    points.into_iter().for_each(|point| match &synced {
        Ok(()) => point.mark_durable(),
        Err(cause) => point.mark_failed(cause.to_string()),
    });
    synced
}

/// The partitions with buffered commits.
#[derive(Default)]
pub(crate) struct Unsynced(HashSet<PartitionId>);

impl Unsynced {
    pub(crate) fn extend(&mut self, written: impl IntoIterator<Item = PartitionId>) {
        self.0.extend(written);
    }

    /// How far each has been published. The caller marks the points once a sync has covered that.
    pub(crate) fn take(&mut self, partitions: &[Partition]) -> impl Iterator<Item = SyncPoint> {
        let handle = |id| partitions.get(usize::from(id));
        (self.0.drain().filter_map(handle)).map(Partition::sync_point)
    }
}
