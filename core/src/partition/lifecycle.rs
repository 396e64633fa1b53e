//! Opening, recovering, creating, deleting and purging partitions. All of these call the store.

use super::epoch::{Epoch, EpochStatus};
use super::error::{AdminError, Unavailable};
use super::replication_state::WriteState;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::codec::Saved;
use crate::cluster::{Membership, PartitionState, Role};
use crate::encoding::DecodeError;
use crate::engine_records::EngineRecords;
use crate::log::{ExclusiveLease, LeaseRefused};
use crate::store_api::{Store, StoreError, guard};

pub(crate) enum LoadError {
    Store(StoreError),
    State(PartitionId, DecodeError),
    /// The store has another number of partitions than the engine may open it with.
    Count {
        stored: u32,
    },
}

impl LoadError {
    /// The ledger is read inside a call to the store, but it is no fault of the store's if that is
    /// damaged or newer.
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

/// A partition as the store has it.
pub(super) struct Loaded {
    state: PartitionState,
    membership: Membership,
    pub(super) engine_records: EngineRecords,
    pub(super) stored_high: Seqno,
    purged: Seqno,
}

impl Loaded {
    /// The last consistent seqno.
    pub(super) fn high(&self) -> Seqno {
        self.engine_records
            .progress
            .partial
            .map_or(self.stored_high, |(start, _)| start)
    }

    fn saved(&self) -> Saved {
        Saved::Present(self.state.clone(), self.membership.clone())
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
    partition: PartitionId,
    state: &Saved,
) -> Result<(), StoreError> {
    guard(|| store.save_state(&[(partition, state.to_bytes())]))
}

fn finish_deleting(store: &dyn Store, partition: PartitionId) -> Result<(), StoreError> {
    guard(|| store.clear(partition))?;
    save(store, partition, &Saved::Absent)
}

impl PartitionTable {
    /// Brings up what the store has. A partition that it has never heard of is created in the role
    /// `new`, if there is one. Nothing is written until every state has been understood.
    pub(crate) fn load(
        &self,
        store: &dyn Store,
        new: Option<Role>,
        may_add: bool,
    ) -> Result<(), LoadError> {
        let mut states = vec![new.map_or(Saved::Absent, Saved::new); self.count().into()];
        let stored = guard(|| store.load_state())?;
        let count = stored.iter().map(|&(id, _)| u32::from(id) + 1).max();
        if let Some(stored) = count.filter(|&count| count > self.count().into()) {
            return Err(LoadError::Count { stored });
        }
        for (id, bytes) in stored {
            let state = Saved::from_bytes(&bytes).map_err(|cause| LoadError::State(id, cause))?;
            states[usize::from(id)] = state;
        }

        guard(|| store.sync())?;
        let (mut opened, mut deleting) = (Vec::new(), Vec::new());
        for (id, state) in (0..).zip(states) {
            if state == Saved::Deleting {
                deleting.push(id);
                continue;
            }
            let loaded = self.read(store, id, state, Continuity::Unknown);
            opened.extend(
                loaded
                    .map_err(|error| LoadError::reading(id, error))?
                    .map(|loaded| (id, loaded)),
            );
        }
        // A store with no data may be one whose first open was cut.
        let has_data = opened.iter().any(|(_, it)| it.stored_high > Seqno::ZERO);
        let must_match = has_data && new.is_some() && !may_add;
        if let Some(stored) = count.filter(|&count| must_match && count < self.count().into()) {
            return Err(LoadError::Count { stored });
        }
        let encode = |(id, loaded): &(_, Loaded)| (*id, loaded.saved().to_bytes());
        guard(|| store.save_state(&opened.iter().map(encode).collect::<Vec<_>>()))?;
        let mut write_states = self.write_lock.lock();
        let lease_exclusively = |id| {
            self.log
                .lease_exclusively(id)
                .expect("nobody else has the table yet")
        };
        for (id, loaded) in opened {
            self.install(&mut write_states, lease_exclusively(id), loaded);
        }
        for id in deleting {
            // One that cannot be cleared stays fenced, and keeps none of the others from opening.
            if let Err(cause) = finish_deleting(store, id) {
                let _ = self.finish_reload(&mut write_states, lease_exclusively(id), Err(cause));
            }
        }
        Ok(())
    }

    /// Finds out what became of a transaction that was dropped unresolved.
    pub(super) fn recover(&self, store: &dyn Store, partition: PartitionId) {
        let mut write_states = self.write_lock.lock();
        let Ok(lease) = self.log.take_abandoned_lease(partition) else {
            return;
        };
        tracing::warn!(
            partition,
            "recovering from a transaction that was dropped unresolved"
        );
        let loaded = self.reload(
            store,
            partition,
            self.saved(partition),
            Continuity::Unbroken,
        );
        let _ = self.finish_reload(&mut write_states, lease, loaded);
    }

    pub(crate) fn create(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        role: Role,
    ) -> Result<(), AdminError> {
        self.check(partition)?;
        let mut write_states = self.write_lock.lock();
        if !matches!(self.epoch(partition).status, EpochStatus::Absent) {
            return Err(AdminError::Exists(partition));
        }
        let lease = self.lease_exclusively(partition)?;
        let loaded = self.reload(store, partition, Saved::new(role), Continuity::Unbroken);
        Ok(self.finish_reload(&mut write_states, lease, loaded)?)
    }

    pub(crate) fn delete(
        &self,
        store: &dyn Store,
        partition: PartitionId,
    ) -> Result<(), AdminError> {
        self.check(partition)?;
        let mut write_states = self.write_lock.lock();
        if matches!(self.epoch(partition).status, EpochStatus::Absent) {
            return Err(Unavailable::Absent { partition }.into());
        }
        let lease = self.suspend(partition)?;
        let deleted = save(store, partition, &Saved::Deleting)
            .and_then(|()| finish_deleting(store, partition));
        Ok(self.finish_reload(&mut write_states, lease, deleted.map(|()| None))?)
    }

    /// Does for one fenced partition what [`Self::load`] does for all.
    pub(crate) fn reopen(
        &self,
        store: &dyn Store,
        partition: PartitionId,
    ) -> Result<(), AdminError> {
        self.check(partition)?;
        let mut write_states = self.write_lock.lock();
        if !matches!(self.epoch(partition).status, EpochStatus::Fenced(_)) {
            return Ok(self.open_epoch(partition).map(drop)?);
        }
        let lease = self.lease_exclusively(partition)?;
        self.replication(partition).failed_sync = None;
        let saved = guard(|| {
            let mut states = store.load_state()?.into_iter();
            let bytes = states.find_map(|(id, bytes)| (id == partition).then_some(bytes));
            Ok(bytes.map_or(Ok(Saved::Absent), |bytes| Saved::from_bytes(&bytes))?)
        });
        let loaded =
            saved.and_then(|saved| self.reload(store, partition, saved, Continuity::Unknown));
        Ok(self.finish_reload(&mut write_states, lease, loaded)?)
    }

    pub(crate) fn purge(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        through: Seqno,
    ) -> Result<Seqno, AdminError> {
        self.check(partition)?;
        let (epoch, durable) = self.watermark(partition);
        self.open_epoch(partition)?;
        epoch.note_purge(guard(|| store.purge(partition, through.min(durable)))?);
        Ok(epoch.purged())
    }

    /// The caller must hold the books.
    pub(super) fn lease_exclusively(
        &self,
        partition: PartitionId,
    ) -> Result<ExclusiveLease<'_>, Unavailable> {
        let lease = self.log.lease_exclusively(partition).or_else(|refused| {
            match self.epoch(partition).status {
                // A transaction that was under way at the failure may have been dropped since.
                EpochStatus::Fenced(_) => self.log.take_abandoned_lease(partition),
                _ => Err(refused),
            }
        });
        lease.map_err(|refused| match refused {
            LeaseRefused::Closed => Unavailable::Closed,
            LeaseRefused::Busy | LeaseRefused::Fenced => Unavailable::Busy { partition },
        })
    }

    /// Takes a partition out of service, so that no stream takes what the store holds next for
    /// more of the same history. [`Self::finish_reload`] must follow.
    pub(super) fn suspend(
        &self,
        partition: PartitionId,
    ) -> Result<ExclusiveLease<'_>, Unavailable> {
        let mut lease = self.lease_exclusively(partition)?;
        self.set_epoch(
            partition,
            self.epoch(partition).with_status(EpochStatus::Recovering),
        );
        lease.fence();
        Ok(lease)
    }

    /// What the store was last given.
    pub(super) fn saved(&self, partition: PartitionId) -> Saved {
        let membership = self.replication(partition).membership.clone();
        Saved::Present(self.epoch(partition).state.clone(), membership)
    }

    /// A branch is saved after the data below it is durable, and before any write on it.
    pub(super) fn reload(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        saved: Saved,
        continuity: Continuity,
    ) -> Result<Option<Loaded>, StoreError> {
        guard(|| store.sync())?;
        let loaded = self.read(store, partition, saved, continuity)?;
        if let Some(loaded) = &loaded {
            save(store, partition, &loaded.saved())?;
        }
        Ok(loaded)
    }

    fn read(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        saved: Saved,
        continuity: Continuity,
    ) -> Result<Option<Loaded>, StoreError> {
        let (state, membership) = match saved {
            Saved::Absent => return Ok(None),
            Saved::Deleting => return finish_deleting(store, partition).map(|()| None),
            Saved::Present(state, membership) => (state, membership),
        };
        let mut loaded = guard(|| {
            let mut view = store.view(partition)?;
            let engine_records = EngineRecords::read(&mut *view)?;
            Ok(Loaded {
                stored_high: view.high_seqno(),
                purged: view.purge_seqno().max(engine_records.progress.purged),
                state,
                membership,
                engine_records,
            })
        })?;
        if loaded.stored_high == Seqno::MAX {
            let fault = format!(
                "partition {partition} has the reserved high seqno {}",
                Seqno::MAX
            );
            return Err(StoreError::BrokeContract(fault));
        }
        let (high, state) = (loaded.high(), &mut loaded.state);
        let is_active = state.role == Role::Active;
        // Another copy may have been promoted, or hold a tail that this one has lost.
        state.unconfirmed =
            is_active && loaded.membership.has_other_copies() && continuity == Continuity::Unknown;
        // The files may be a restored copy, so an active partition always starts a branch.
        if (is_active && !state.unconfirmed) || state.failover.branches().is_empty() {
            state.failover = state.failover.branch(high, || self.random());
        }
        Ok(Some(loaded))
    }

    /// Leaves a fenced partition open, absent (`None`) or out of service, and tells its streams.
    pub(super) fn finish_reload(
        &self,
        write_states: &mut [WriteState],
        mut lease: ExclusiveLease<'_>,
        outcome: Result<Option<Loaded>, StoreError>,
    ) -> Result<(), StoreError> {
        let partition = lease.partition();
        let failed_sync = self.replication(partition).failed_sync.take();
        let outcome = match (outcome, failed_sync) {
            (Ok(Some(_)), Some(cause)) => Err(cause),
            (outcome, _) => outcome,
        };
        let result = outcome.as_ref().map(|_| ()).map_err(StoreError::clone);
        if let Ok(Some(loaded)) = outcome {
            self.install(write_states, lease, loaded);
        } else {
            let epoch = match outcome {
                Err(cause) => {
                    tracing::error!(partition, ?cause, "the partition stays fenced");
                    self.epoch(partition)
                        .with_status(EpochStatus::Fenced(cause))
                }
                Ok(_) => {
                    lease.cut(Seqno::ZERO);
                    lease.free_segments();
                    Epoch::absent()
                }
            };
            let (engine_records, membership) = (EngineRecords::default(), Membership::default());
            self.reset_write_state(
                write_states,
                &mut lease,
                engine_records,
                membership,
                Seqno::ZERO,
            );
            self.set_epoch(partition, epoch);
            drop(lease);
        }
        // WAKE: streams and `wait_for_recovery`.
        // Models: `dropped_transaction_recovers`, `recovery_vs_reader`.
        self.wake_all(partition);
        result
    }

    fn install(
        &self,
        write_states: &mut [WriteState],
        mut lease: ExclusiveLease<'_>,
        loaded: Loaded,
    ) {
        lease.cut(loaded.high());
        let has_prepares = loaded.engine_records.prepares().len() > 0;
        self.reset_write_state(
            write_states,
            &mut lease,
            loaded.engine_records,
            loaded.membership,
            loaded.stored_high,
        );
        let partition = lease.partition();
        self.head(partition).set_durable_limit(Seqno::MAX);
        self.open(
            lease,
            Epoch::new(EpochStatus::Open, loaded.state, loaded.purged),
        );
        if has_prepares {
            // WAKE: the engine's thread, to commit them. Models: `recovery_commits_prepare`.
            self.due_partitions.notify(partition);
        }
    }

    /// Ends the lease of a fenced partition, and lets the host in if `epoch` says so.
    pub(super) fn open(&self, lease: ExclusiveLease<'_>, epoch: Epoch) {
        let is_active = epoch.role() == Some(Role::Active);
        self.set_epoch(lease.partition(), epoch);
        if is_active {
            lease.unfence();
        }
    }
}
