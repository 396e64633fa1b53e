//! Opening, recovering, creating, deleting and purging partitions. All of these call the store.

use super::epoch::{Epoch, Status};
use super::error::{AdminError, Unavailable};
use super::saved::Saved;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::history::{DecodeError, FailoverLog};
use crate::log::{LeaseRefused, Seized};
use crate::store::{Store, StoreError, guard};

pub(crate) enum LoadError {
    Store(StoreError),
    State(PartitionId, DecodeError),
    TooFewPartitions { stored: u32 },
}

impl From<StoreError> for LoadError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

/// A new branch, at the high seqno that the store has.
struct Fresh {
    failover: FailoverLog,
    high: Seqno,
    purged: Seqno,
}

impl Fresh {
    fn saved(&self) -> Saved {
        Saved::Active(self.failover.clone())
    }
}

fn save(store: &dyn Store, partition: PartitionId, state: &Saved) -> Result<(), StoreError> {
    guard(|| store.save_state(&[(partition, state.to_bytes())]))
}

fn finish_deleting(store: &dyn Store, partition: PartitionId) -> Result<(), StoreError> {
    guard(|| store.clear(partition))?;
    save(store, partition, &Saved::Absent)
}

impl PartitionTable {
    /// Brings up what the store has. A partition that it has never heard of is created if
    /// `create_new` is set. Nothing is written until every state has been understood.
    pub(crate) fn load(&self, store: &dyn Store, create_new: bool) -> Result<(), LoadError> {
        let new = match create_new {
            true => Saved::Active(FailoverLog::default()),
            false => Saved::Absent,
        };
        let mut states = vec![new; self.count().into()];
        let stored = guard(|| store.load_state())?;
        if let Some(last) = stored
            .iter()
            .map(|&(id, _)| id)
            .max()
            .filter(|&id| id >= self.count())
        {
            let stored = u32::from(last) + 1;
            return Err(LoadError::TooFewPartitions { stored });
        }
        for (id, bytes) in stored {
            let state = Saved::from_bytes(&bytes).map_err(|cause| LoadError::State(id, cause))?;
            states[usize::from(id)] = state;
        }

        // The files may be a restored copy, so every open starts a branch.
        guard(|| store.sync())?;
        let mut opened = Vec::new();
        for (id, state) in (0..).zip(&states) {
            match state {
                Saved::Absent => {}
                Saved::Deleting => finish_deleting(store, id)?,
                Saved::Active(failover) => opened.push((id, self.branch(store, id, failover)?)),
            }
        }
        let encode = |(id, fresh): &(_, Fresh)| (*id, fresh.saved().to_bytes());
        guard(|| store.save_state(&opened.iter().map(encode).collect::<Vec<_>>()))?;
        for (id, fresh) in opened {
            let lease = self.log.seize(id).expect("nobody else has the table yet");
            self.activate(lease, fresh);
        }
        Ok(())
    }

    /// Finds out what became of a transaction that was dropped unresolved.
    pub(crate) fn recover(&self, store: &dyn Store, partition: PartitionId) {
        let Ok(lease) = self.log.inherit(partition) else {
            return;
        };
        tracing::warn!(
            partition,
            "recovering from a transaction that was dropped unresolved"
        );
        let fresh = self.start_branch(store, partition, &self.epoch(partition).failover);
        let _ = self.settle(lease, fresh.map(Some));
    }

    pub(crate) fn create(
        &self,
        store: &dyn Store,
        partition: PartitionId,
    ) -> Result<(), AdminError> {
        let lease = self.seize(partition, |status| match status {
            Status::Absent => Ok(()),
            _ => Err(AdminError::Exists(partition)),
        })?;
        let fresh = self.start_branch(store, partition, &FailoverLog::default());
        Ok(self.settle(lease, fresh.map(Some))?)
    }

    pub(crate) fn delete(
        &self,
        store: &dyn Store,
        partition: PartitionId,
    ) -> Result<(), AdminError> {
        let mut lease = self.seize(partition, |status| match status {
            Status::Absent => Err(Unavailable::Absent { partition }.into()),
            _ => Ok(()),
        })?;
        // No stream may take a half-cleared view for the partition's state.
        self.set_epoch(
            partition,
            self.epoch(partition).suspended(Status::Recovering),
        );
        lease.fence();
        let deleted = save(store, partition, &Saved::Deleting)
            .and_then(|()| finish_deleting(store, partition));
        Ok(self.settle(lease, deleted.map(|()| None))?)
    }

    /// Does for one fenced partition what [`Self::load`] does for all.
    pub(crate) fn reopen(
        &self,
        store: &dyn Store,
        partition: PartitionId,
    ) -> Result<(), AdminError> {
        self.check(partition)?;
        if matches!(self.epoch(partition).status, Status::Active) {
            return Ok(self.check_active(partition)?);
        }
        let lease = self.seize(partition, |status| match status {
            Status::Fenced(_) => Ok(()),
            Status::Absent => Err(Unavailable::Absent { partition }.into()),
            _ => Err(Unavailable::Recovering { partition }.into()),
        })?;
        let saved = guard(|| {
            let mut states = store.load_state()?.into_iter();
            let bytes = states.find_map(|(id, bytes)| (id == partition).then_some(bytes));
            Ok(bytes.map_or(Ok(Saved::Absent), |bytes| Saved::from_bytes(&bytes))?)
        });
        let fresh = saved.and_then(|saved| match saved {
            Saved::Absent => Ok(None),
            Saved::Deleting => finish_deleting(store, partition).map(|()| None),
            Saved::Active(failover) => self.start_branch(store, partition, &failover).map(Some),
        });
        Ok(self.settle(lease, fresh)?)
    }

    pub(crate) fn purge(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        through: Seqno,
    ) -> Result<Seqno, AdminError> {
        self.check(partition)?;
        let (epoch, durable) = self.watermark(partition);
        self.check_active(partition)?;
        epoch.note_purge(guard(|| store.purge(partition, through.min(durable)))?);
        Ok(epoch.purged())
    }

    /// Takes the lease if `allow` accepts the status. It is asked beforehand as well, so that a
    /// call that is bound to fail does not turn a writer away.
    fn seize(
        &self,
        partition: PartitionId,
        allow: impl Fn(&Status) -> Result<(), AdminError>,
    ) -> Result<Seized<'_>, AdminError> {
        self.check(partition)?;
        allow(&self.epoch(partition).status)?;
        let lease = self.log.seize(partition).map_err(|refused| match refused {
            LeaseRefused::Closed => Unavailable::Closed,
            LeaseRefused::Busy | LeaseRefused::Fenced => Unavailable::Busy { partition },
        })?;
        allow(&self.epoch(partition).status)?;
        Ok(lease)
    }

    /// The branch is saved after the data below it is durable, and before any write on it.
    fn start_branch(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        failover: &FailoverLog,
    ) -> Result<Fresh, StoreError> {
        guard(|| store.sync())?;
        let fresh = self.branch(store, partition, failover)?;
        save(store, partition, &fresh.saved())?;
        Ok(fresh)
    }

    fn branch(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        failover: &FailoverLog,
    ) -> Result<Fresh, StoreError> {
        let (high, purged) = guard(|| {
            let view = store.view(partition)?;
            Ok((view.high_seqno(), view.purge_seqno()))
        })?;
        if high == Seqno::MAX {
            let fault = format!("partition {partition} has the reserved high seqno {high}");
            return Err(StoreError::BrokeContract(fault));
        }
        Ok(Fresh {
            failover: failover.branch(high, || self.random()),
            high,
            purged,
        })
    }

    /// Leaves a fenced partition active, absent (`None`) or still fenced, and tells its streams.
    fn settle(
        &self,
        mut lease: Seized<'_>,
        outcome: Result<Option<Fresh>, StoreError>,
    ) -> Result<(), StoreError> {
        let partition = lease.partition();
        let result = outcome.as_ref().map(|_| ()).map_err(StoreError::clone);
        match outcome {
            Ok(Some(fresh)) => self.activate(lease, fresh),
            Ok(None) => {
                lease.cut(Seqno::ZERO);
                lease.free_segments();
                self.set_epoch(partition, Epoch::absent());
                drop(lease);
            }
            Err(cause) => {
                tracing::error!(partition, ?cause, "the partition stays fenced");
                self.set_epoch(
                    partition,
                    self.epoch(partition).suspended(Status::Fenced(cause)),
                );
                drop(lease);
            }
        }
        // WAKE: streams and `wait_for_recovery`.
        // Models: `dropped_transaction_recovers`, `recovery_vs_reader`.
        self.wake_all(partition);
        result
    }

    fn activate(&self, mut lease: Seized<'_>, fresh: Fresh) {
        lease.cut(fresh.high);
        let epoch = Epoch::new(Status::Active, fresh.failover, fresh.purged);
        self.set_epoch(lease.partition(), epoch);
        lease.unfence();
    }
}
