//! What every host's transaction has, whichever map it writes to: the write lock, the engine's
//! transaction on each partition, and the journal rows. The adapter writes the tables' rows itself.

use std::cell::{Cell, RefCell};

use super::batch::WriteBatch;
use super::catalog::Catalog;
use super::commit::{PendingRows, WriteLock};
use super::error::{FileError, WriteError};
use super::interface::ApplyError;
use super::proposal::{Proposal, SyncCommitError};
use crate::change::{Edit, OldValue, PartitionId, Seqno};
use crate::durability::{Requirement, SyncWrite};
use crate::partition::{Durability, EngineLock, Partition, StageError, Transaction, Unavailable};
use crate::store_api::{BoxError, with_causes};
use crate::sync::Arc;

/// The engine's transaction on each partition that has been written to. A drop aborts them.
struct Leases<'a> {
    partitions: &'a [Partition],
    held: Vec<(PartitionId, Transaction<'a>)>,
    /// For each partition, one more than its index in `held`. Empty until a second is written to.
    places: Vec<u16>,
}

impl<'a> Leases<'a> {
    #[inline]
    fn get(&mut self, partition: PartitionId) -> Result<&mut Transaction<'a>, Unavailable> {
        let place = match self.held.first() {
            Some((first, _)) if *first == partition => 1,
            _ => self
                .places
                .get(usize::from(partition))
                .copied()
                .unwrap_or(0),
        };
        if place != 0 {
            return Ok(&mut self.held[usize::from(place) - 1].1);
        }
        let lease = self.partitions[usize::from(partition)].begin()?;
        if !self.held.is_empty() {
            self.places.resize(self.partitions.len(), 0);
            self.places[usize::from(partition)] = self.held.len() as u16 + 1;
        }
        self.held.push((partition, lease));
        Ok(&mut self.held.last_mut().expect("it was pushed above").1)
    }
}

impl Drop for Leases<'_> {
    fn drop(&mut self) {
        self.held.drain(..).for_each(|(_, lease)| lease.abort());
    }
}

pub(crate) struct Recorder<'a> {
    leases: RefCell<Leases<'a>>,
    rows: RefCell<PendingRows<'a>>,
    is_poisoned: Cell<bool>,
    pub(crate) durability: Durability,
    catalog: Arc<Catalog>,
    /// The locks are dropped last, so that the next writer finds the leases free.
    lock: WriteLock<'a>,
    /// The feed's own transactions have none.
    proposal: Option<RefCell<Proposal<'a>>>,
}

impl<'a> Recorder<'a> {
    /// `lock` must be [ready](WriteLock::ensure_ready).
    pub(super) fn new(lock: WriteLock<'a>) -> Self {
        let (history, held, places) = (lock.history(), Vec::new(), Vec::new());
        Self {
            leases: RefCell::new(Leases {
                partitions: history.handles(),
                held,
                places,
            }),
            rows: RefCell::new(lock.begin_rows()),
            is_poisoned: Cell::new(false),
            durability: Durability::Synced,
            catalog: history.catalog.load_full(),
            lock,
            proposal: None,
        }
    }

    /// As [`new`](Self::new), for a transaction that may end in [`commit_with`](Self::commit_with).
    pub(super) fn for_host(engine_lock: EngineLock<'a>, lock: WriteLock<'a>) -> Self {
        Self {
            proposal: Some(RefCell::new(Proposal::new(engine_lock))),
            ..Self::new(lock)
        }
    }

    /// Rules out a synchronous commit, because the transaction may write to a table that is not fed.
    pub(crate) fn note_unfed(&self, table: &str) {
        if let Some(proposal) = &self.proposal {
            proposal.borrow_mut().note_unfed(table);
        }
    }

    /// The keys of a collection that have a synchronous write open. The transaction must be a host's.
    #[cfg(feature = "redb")]
    pub(crate) fn locked_keys(
        &self,
        collection: u32,
        order: crate::partition::KeyOrder,
    ) -> crate::partition::OrderedKeys {
        let proposal = self
            .proposal
            .as_ref()
            .expect("a host's transaction has one");
        proposal.borrow().engine_lock.locked_keys(collection, order)
    }

    /// The collection of a table that the transaction may write to.
    pub(crate) fn check_fed(&self, table: &str) -> Result<u32, WriteError> {
        self.check_not_poisoned()?;
        self.catalog.check_fed(table)
    }

    pub(crate) fn check_unfed(&self, table: &str) -> Result<(), WriteError> {
        self.check_not_poisoned()?;
        self.catalog.check_unfed(table)
    }

    #[inline]
    pub(crate) fn check_not_poisoned(&self) -> Result<(), WriteError> {
        if self.is_poisoned.get() {
            Err(WriteError::Poisoned)
        } else {
            Ok(())
        }
    }

    /// Rules out a commit, because the map has failed with `cause`.
    pub(crate) fn poison(&self, cause: impl Into<BoxError>) -> WriteError {
        self.is_poisoned.set(true);
        FileError::database(cause).into()
    }

    /// Makes `edit`, or leaves all as it was. Deleting a key for which `has_row` is false is no change.
    ///
    /// `write_row` writes the table's row. If it is given true, it returns the value that it replaced.
    /// `write_batch` writes, in the same transaction, a journal row that has become full.
    #[inline]
    pub(crate) fn apply(
        &self,
        edit: Edit<'_>,
        has_row: bool,
        write_row: impl FnOnce(bool) -> Result<Option<Vec<u8>>, BoxError>,
        write_batch: impl FnOnce(WriteBatch) -> Result<(), BoxError>,
    ) -> Result<Option<Seqno>, WriteError> {
        self.check_not_poisoned()?;
        edit.check_size()?;
        let partition = self.lock.history().partitioner().of(edit.key);
        if has_row || !edit.op.is_tombstone() {
            return self
                .record(partition, edit, OldValue::Absent, write_row, write_batch)
                .map(Some);
        }
        // The key may be absent only because its synchronous write has not committed yet.
        match self
            .leases
            .borrow_mut()
            .get(partition)?
            .is_locked(edit.metadata.collection, edit.key)
        {
            true => Err(StageError::SyncWriteInProgress.into()),
            false => Ok(None),
        }
    }

    /// Gives `edit` to the engine, which may refuse it, and only then writes its row and records it.
    /// `if_no_row` is its old value if `write_row` returns none.
    #[inline]
    pub(super) fn record(
        &self,
        partition: PartitionId,
        edit: Edit<'_>,
        if_no_row: OldValue<'_>,
        write_row: impl FnOnce(bool) -> Result<Option<Vec<u8>>, BoxError>,
        write_batch: impl FnOnce(WriteBatch) -> Result<(), BoxError>,
    ) -> Result<Seqno, WriteError> {
        let seqno = self.leases.borrow_mut().get(partition)?.stage(edit)?;
        // Any way out before the end, a panic included, may leave the engine, the table and the
        // journal in disagreement.
        self.is_poisoned.set(true);
        let mut rows = self.rows.borrow_mut();
        let old_value = write_row(rows.keeps_old_values()).map_err(FileError::database)?;
        let old_value = old_value.as_deref().map_or(if_no_row, OldValue::Value);
        rows.push(partition, &edit.at(seqno), old_value);
        if rows.is_row_full() {
            let mut batch = WriteBatch::default();
            rows.cut_if_full(&mut batch);
            write_batch(batch).map_err(FileError::database)?;
        }
        if let Some(proposal) = &self.proposal {
            proposal.borrow_mut().add(partition, edit.at(seqno));
        }
        self.is_poisoned.set(false);
        Ok(seqno)
    }

    /// Starts the edits as a synchronous transaction. The adapter must have discarded its rows.
    pub(crate) fn commit_with(
        self,
        requirement: Requirement,
    ) -> Result<SyncWrite, SyncCommitError> {
        drop(self.leases);
        let proposal = self.proposal.filter(|_| !self.is_poisoned.get());
        let proposal = proposal.ok_or(SyncCommitError::Poisoned)?;
        proposal.into_inner().prepare(self.lock, requirement)
    }

    /// Has `apply` commit `batch` with the last journal row, and publishes the changes.
    ///
    /// If `applies_durably`, `apply` makes a synced commit durable itself. Otherwise such a commit
    /// lets the next writer in, and then shares a sync with the others that wait.
    pub(crate) fn commit(
        mut self,
        batch: WriteBatch,
        applies_durably: bool,
        apply: impl FnOnce(&WriteBatch) -> Result<(), ApplyError>,
    ) -> Result<(), WriteError> {
        self.check_not_poisoned()?;
        let (committer, history, rows) = (
            self.lock.committer,
            self.lock.history(),
            self.rows.into_inner(),
        );
        let published = if applies_durably {
            self.durability
        } else {
            Durability::Buffered
        };
        // From here an error or a panic drops the leases unresolved, which starts their recovery.
        let leases = std::mem::take(&mut self.leases.get_mut().held);
        let commit = || self.lock.commit_using(batch, rows, apply);
        let committed = match published {
            Durability::Buffered => commit(),
            Durability::Synced => {
                committer
                    .syncs
                    .sync_and_report(history.handles(), commit, |error| match error {
                        ApplyError::InDoubt(cause) => Some(with_causes(&**cause)),
                        ApplyError::NotCommitted(_) => None,
                    })
            }
        };
        match committed {
            Ok(()) => {}
            Err(ApplyError::InDoubt(cause)) => return Err(WriteError::CommitInDoubt(cause)),
            Err(ApplyError::NotCommitted(cause)) => {
                leases.into_iter().for_each(|(_, lease)| lease.abort());
                return Err(FileError::database(cause).into());
            }
        }
        let written = leases.into_iter().map(|(partition, lease)| {
            lease.publish(published);
            partition
        });
        // The list is made first, so that no subscriber's waker runs under the lock of the syncs.
        let written = Vec::from_iter(written.filter(|_| published == Durability::Buffered));
        let round = committer.syncs.next_round(written);
        self.lock.help_compactor();
        drop((self.lock, self.proposal));
        if self.durability != published {
            let synced = committer
                .syncs
                .wait_for(history, round, history.options.group_window);
            synced.map_err(WriteError::CommitInDoubt)?;
        }
        Ok(())
    }
}
