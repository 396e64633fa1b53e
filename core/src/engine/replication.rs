//! What a host, or its coordinator, asks of the engine for replication.

use super::Engine;
use crate::change::{CollectionChange, Edit, PartitionId};
use crate::durability::{Requirement, SyncWrite, Topology};
use crate::partition::{AdminError, Appointment, CollectionError, PrepareError, Prepares, Role};
use crate::store::StoreError;

impl Engine {
    /// Gives a partition a role. Blocks for a transaction under way, and until the role is durable.
    ///
    /// Making it active is a promotion, and starts a branch. The engine holds no election: the
    /// caller must have shut out the old active copy, and should choose the replica with the
    /// highest [prepared seqno](crate::PartitionInfo::high_prepared_on). Any change of role ends
    /// the partition's DCP streams, and a replica or pending one forgets its topology.
    ///
    /// # Errors
    ///
    /// If the partition is absent or fenced, a promotion [would lose](AdminError::WouldLose)
    /// changes, or the store fails or has no [`writer`](crate::Store::writer).
    pub fn set_role(&self, id: PartitionId, role: Role) -> Result<(), AdminError> {
        self.appoint(id, Appointment::To(role))
    }

    /// Makes a partition active even if it was emptied, or has only part of a snapshot. That part
    /// stays, and the branch starts at the last consistent seqno before it. Blocks on the store.
    ///
    /// # Errors
    ///
    /// If the partition is absent or fenced, or
    /// the store fails or has no [`writer`](crate::Store::writer).
    pub fn promote_accepting_loss(&self, id: PartitionId) -> Result<(), AdminError> {
        self.appoint(id, Appointment::ActiveAcceptingLoss)
    }

    pub(crate) fn appoint(&self, id: PartitionId, to: Appointment<'_>) -> Result<(), AdminError> {
        let appointed = self.sources.table.appoint(&*self.store, id, to);
        // WAKE: scans of the old epoch hold views that nobody will read.
        // Models: `role_change_vs_backfill`.
        self.sources.backfills.sweep();
        appointed
    }

    /// Says which nodes count for the synchronous writes of an active partition, those that are
    /// open included. Blocks until that is durable.
    ///
    /// A partition with replicas in its topology reopens
    /// [unconfirmed](crate::Unavailable::Unconfirmed).
    ///
    /// # Errors
    ///
    /// If the partition is not active, or the store fails.
    pub fn set_topology(
        &self,
        id: PartitionId,
        topology: impl Into<Option<Topology>>,
    ) -> Result<(), AdminError> {
        self.sources
            .table
            .set_topology(&*self.store, id, topology.into())
    }

    /// Commits the open prepares of an active partition that has no topology, as after promoting
    /// the last copy. Unlike a topology of one node, it lets no new write pass for having a
    /// majority. Does nothing to one that has a topology. Blocks until the commits are durable.
    ///
    /// # Errors
    ///
    /// If the partition is not active, or
    /// the store fails or has no [`writer`](crate::Store::writer).
    pub fn commit_inherited(&self, id: PartitionId) -> Result<(), AdminError> {
        self.sources.table.commit_inherited(&*self.store, id)
    }

    /// Starts a synchronous write. Blocks while the store commits its prepare, but not for any
    /// replica. The engine writes the change to the store once enough copies have the prepare.
    /// Until then readers see the key's old value, and writes to it are refused.
    ///
    /// An edit with no CAS gets the prepare's seqno as one, and an expiry becomes a deletion.
    ///
    /// # Errors
    ///
    /// If the partition is not active, its topology allows no majority, it has too many writes
    /// open, the edit is refused, or the store fails or has no [`writer`](crate::Store::writer).
    pub fn prepare(
        &self,
        id: PartitionId,
        edit: Edit<'_>,
        requirement: impl Into<Requirement>,
    ) -> Result<SyncWrite, PrepareError> {
        let mut prepares = self.begin_prepares()?;
        let write = prepares.add(id, edit, requirement)?;
        prepares.commit()?;
        Ok(write)
    }

    /// As [`prepare`](Self::prepare), for many writes in one commit, or one that has a condition.
    /// Blocks for a transaction under way.
    ///
    /// # Errors
    ///
    /// If the store gives no writer.
    pub fn begin_prepares(&self) -> Result<Prepares<'_>, StoreError> {
        self.sources.table.begin_prepares(&*self.store)
    }

    /// Announces a collection in each active partition that does not have it yet. Blocks on the store.
    ///
    /// # Errors
    ///
    /// If the id is below 8 or has been used, the name is empty or too long, a partition has had
    /// 4,096 collections, or the store fails or has no [`writer`](crate::Store::writer).
    pub fn create_collection(&self, id: u32, name: &str) -> Result<(), CollectionError> {
        self.sources
            .table
            .change_collection(&*self.store, CollectionChange::Created { id, name })
    }

    /// Removes a collection and all its keys from each active partition. Blocks on the store.
    /// Later edits in it are refused.
    ///
    /// # Errors
    ///
    /// If the id is below 8, one of its keys has a synchronous write open, a partition has had
    /// 4,096 collections, or the store fails or has no [`writer`](crate::Store::writer).
    pub fn drop_collection(&self, id: u32) -> Result<(), CollectionError> {
        self.sources
            .table
            .change_collection(&*self.store, CollectionChange::Dropped { id })
    }
}
