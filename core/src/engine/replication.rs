//! The methods of [`Engine`] for roles, topologies, synchronous writes and collections. The host
//! calls them, or whatever coordinates its failovers. All but `on_discard` call the store. Under
//! `cluster::coordinator`, changes of role and topology are refused.

use super::Engine;
use crate::change::{CollectionChange, Edit, PartitionId};
#[cfg(feature = "internals")]
use crate::cluster::{Report, commands::RoleSteps};
use crate::cluster::{Role, RoleError, RoleStep};
use crate::durability::{Requirement, SyncWrite, Topology};
use crate::partition::{
    AdminError, CollectionError, ConsumerAction, Discarded, PrepareError, Prepares, StateChange,
    collections, resolve, roles,
};
use crate::store_api::{BoxError, StoreError};
use crate::sync::Arc;

impl Engine {
    /// Gives a partition a role. Blocks for a transaction under way, and until the role is durable.
    ///
    /// Making it active starts a branch. For a replica that is a promotion, which also starts a
    /// term and leaves no topology. The engine checks only this copy's own state: the caller must have shut
    /// out the old active copy, and should choose the replica with the highest
    /// [prepared seqno](crate::PartitionInfo::high_prepared_on). `net::Node` does both. Any change
    /// of role ends the partition's DCP streams.
    ///
    /// # Errors
    ///
    /// If the partition is absent or fenced, or the store fails or has no
    /// [`writer`](crate::Store::writer). It does not become active if it is
    /// [not whole](AdminError::WouldLose), or has [granted a later term](RoleError::Superseded).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[cfg(feature = "memory")] {
    /// use seqfeed::stores::memory::MemoryStore;
    /// use seqfeed::{Config, Engine, Role, Unavailable};
    ///
    /// let engine = Engine::open(MemoryStore::new(), Config::new().role(Role::Replica))?;
    /// let partition = engine.partition(0)?;
    /// assert!(matches!(partition.begin(), Err(Unavailable::NotActive { .. })));
    ///
    /// engine.set_role(0, Role::Active)?;
    /// assert!(partition.begin().is_ok());
    /// # }
    /// # Ok::<(), seqfeed::BoxError>(())
    /// ```
    pub fn set_role(&self, id: PartitionId, role: Role) -> Result<(), AdminError> {
        let accepts_loss = false;
        self.take_step(id, RoleStep::SetRole { role, accepts_loss })
    }

    /// Makes a partition active even if it is not whole, or has granted a later term. Any part of a
    /// snapshot stays, and the branch starts at the last consistent seqno before it. Blocks on the
    /// store.
    ///
    /// # Errors
    ///
    /// If the partition is absent or fenced, or the store fails or has no
    /// [`writer`](crate::Store::writer).
    pub fn promote_accepting_loss(&self, id: PartitionId) -> Result<(), AdminError> {
        let (role, accepts_loss) = (Role::Active, true);
        self.take_step(id, RoleStep::SetRole { role, accepts_loss })
    }

    /// Sets which nodes count for the synchronous writes of an active partition, including the open ones.
    /// Blocks for a transaction under way, and until the topology is durable. The partition's replicas store
    /// it too.
    ///
    /// A partition with replicas in its topology reopens
    /// [unconfirmed](crate::Unavailable::Unconfirmed).
    ///
    /// # Errors
    ///
    /// If the partition is not active, or the store fails or has no
    /// [`writer`](crate::Store::writer).
    pub fn set_topology(
        &self,
        id: PartitionId,
        topology: impl Into<Option<Topology>>,
    ) -> Result<(), AdminError> {
        match self.take_step(id, RoleStep::SetTopology(topology.into())) {
            Err(AdminError::Refused {
                cause: RoleError::Changed,
                ..
            }) => Err(self.table().epoch(id).not_active(id).into()),
            outcome => outcome,
        }
    }

    /// Sets a `handler` to be called with the changes that a rollback is about to discard, so that
    /// the host can save them. It replaces any earlier one. Takes a lock that is only held briefly.
    ///
    /// These are plain writes that the new source never got, and synchronous writes that were never
    /// acknowledged or whose loss was accepted. The handler runs on the thread `seqfeed-write`,
    /// under the host's write lock, and may block. If it fails, nothing is discarded and the stream
    /// fails. After a crash it may be given the same changes again.
    pub fn on_discard(
        &self,
        handler: impl Fn(Discarded<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) {
        self.table().discard_handler.set(Arc::new(handler));
    }

    /// Like the `cluster` module, this is not in the API. The partition must be in range.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn report(&self, id: PartitionId) -> Report {
        Report::read(self.table(), id)
    }

    /// Like the `cluster` module, this is not in the API.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn take_steps(&self, steps: RoleSteps) -> Vec<Result<(), RoleError>> {
        let outcomes = roles::take_steps(self.table(), &*self.store, steps);
        self.internals.backfills.sweep();
        outcomes
    }

    /// Like the `cluster` module, this is not in the API.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn set_coordinated(&self) {
        self.table().set_coordinated();
    }

    /// Like the `cluster` module, this is not in the API. The partition must be in range.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn permit_takeover(&self, id: PartitionId, term: u64, node: &str) {
        self.table().replication(id).permit_takeover(term, node);
    }

    fn take_step(&self, id: PartitionId, step: RoleStep) -> Result<(), AdminError> {
        self.change_state(id, step.into_change(None), ConsumerAction::DismissIfChanged)
    }

    pub(crate) fn change_state(
        &self,
        id: PartitionId,
        change: StateChange,
        consumer: ConsumerAction,
    ) -> Result<(), AdminError> {
        self.table().check(id)?;
        if self.table().is_coordinated() {
            return Err(AdminError::refused(id, RoleError::Coordinated));
        }
        let changes = vec![(id, change)];
        let mut outcomes = roles::change_states(self.table(), &*self.store, changes, consumer);
        // WAKE: scans of the old epoch hold views that nobody will read.
        // Models: `role_change_vs_backfill`.
        self.internals.backfills.sweep();
        outcomes.swap_remove(0)
    }

    /// Commits the open prepares of an active partition that has no topology, as after promoting
    /// the last copy. Unlike a topology of one node, this lets no new write count as having a
    /// majority. Does nothing if there is a topology. Blocks until the commits are durable.
    ///
    /// # Errors
    ///
    /// If the partition is not active, or the store fails or has no
    /// [`writer`](crate::Store::writer).
    pub fn commit_inherited(&self, id: PartitionId) -> Result<(), AdminError> {
        resolve::commit_inherited(self.table(), &*self.store, &[id])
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
    /// If the store fails or has no [`writer`](crate::Store::writer).
    pub fn begin_prepares(&self) -> Result<Prepares<'_>, StoreError> {
        Prepares::begin(self.table(), &*self.store)
    }

    /// Announces a collection in each active partition that does not have it yet. Blocks on the
    /// store.
    ///
    /// # Errors
    ///
    /// If the id is below 8 or has been used, the name is empty or too long, a partition has had
    /// 4,096 collections, or the store fails or has no [`writer`](crate::Store::writer).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[cfg(feature = "memory")] {
    /// # use seqfeed::{Config, Engine};
    /// use seqfeed::{Durability, Edit, Metadata, Request};
    ///
    /// # let store = seqfeed::stores::memory::MemoryStore::new();
    /// # let engine = Engine::open(store.clone(), Config::new())?;
    /// # let partition = engine.partition(0)?;
    /// engine.create_collection(8, "orders")?;
    /// let mut metadata = Metadata::default();
    /// metadata.collection = 8;
    /// let order = Edit::put(b"order:1", b"tea").with_metadata(metadata);
    /// store.write(&partition, [Edit::put(b"tea", b"2"), order], Durability::Synced)?;
    ///
    /// let mut keys = Vec::new();
    /// let orders = Request::from_start().collections([8]).until_now();
    /// for batch in engine.subscribe(orders)?.batches() {
    ///     keys.extend(batch?.changes().map(|change| change.key().to_vec()));
    /// }
    /// assert_eq!(keys, [b"order:1"]);
    /// # }
    /// # Ok::<(), seqfeed::BoxError>(())
    /// ```
    pub fn create_collection(&self, id: u32, name: &str) -> Result<(), CollectionError> {
        let change = CollectionChange::Created { id, name };
        collections::apply(self.table(), &*self.store, change)
    }

    /// Writes to each active partition the events that it lacks for the store's
    /// [collections](crate::Store::collections), with one commit or none. Blocks on the store.
    pub(crate) fn announce_collections(&self) -> Result<(), CollectionError> {
        let announced = collections::announce_all(self.table(), &*self.store);
        // A failure has started new epochs, and the old ones' scans hold views that nobody will read.
        announced.inspect_err(|_| self.internals.backfills.sweep())
    }

    /// Removes a collection and all its keys from each active partition. Blocks on the store.
    /// Later edits in it are refused.
    ///
    /// # Errors
    ///
    /// If the id is below 8, one of its keys has a synchronous write open, a partition has had
    /// 4,096 collections, or the store fails or has no [`writer`](crate::Store::writer).
    pub fn drop_collection(&self, id: u32) -> Result<(), CollectionError> {
        collections::apply(self.table(), &*self.store, CollectionChange::Dropped { id })
    }
}
