//! One fjall batch, and the engine's transactions that share its fate.

use std::cell::{Cell, RefCell};
use std::fmt;

use fjall::Slice;

use super::batch::Batch;
use super::error::{FileError, WriteError};
use super::layout::is_keyspace_name;
use super::rows::Rows;
use super::store::FjallWriter;
use super::table::{Stager, Table, UnfedTable};
use crate::change::{Change, Edit, PartitionId, Seqno};
use crate::partition::Durability;
use crate::stores::adapter::leases::Leases;
use crate::sync::Arc;

/// Writes that commit as one fjall batch, and whose changes to fed tables then reach subscribers.
/// They are held in memory until then.
///
/// Dropping it aborts it. Until then other writers wait, and so do the engine's methods that write
/// to the store. Calling one of those from the thread that holds the transaction deadlocks.
#[must_use = "a transaction that is dropped is aborted"]
pub struct WriteTransaction<'a> {
    batch: RefCell<Batch<'a>>,
    leases: RefCell<Leases<'a>>,
    poisoned: Cell<bool>,
    durability: Durability,
    /// Last, so that the next writer finds the leases free.
    writer: FjallWriter<'a>,
}

impl<'a> WriteTransaction<'a> {
    pub(super) fn begin(writer: FjallWriter<'a>) -> Result<Self, FileError> {
        Ok(Self {
            batch: RefCell::new(writer.batch()?),
            leases: RefCell::new(Leases::new(writer.store.files.roster.partitions())),
            poisoned: Cell::new(false),
            durability: Durability::Synced,
            writer,
        })
    }

    /// Opens a fed table. Several may be open at once. Never blocks.
    ///
    /// # Errors
    ///
    /// If the table is not fed or has no collection yet, or the transaction is poisoned.
    pub fn open_table(&self, name: &str) -> Result<Table<'_>, WriteError> {
        self.check_not_poisoned()?;
        Ok(Table {
            collection: WriteError::check_fed(&self.batch.borrow().listed.catalog, name)?,
            name: name.to_owned(),
            transaction: self,
        })
    }

    /// Opens a plain keyspace, whose changes commit with the rest but reach no subscriber. If there
    /// is none, it blocks to create one, which stays even if the transaction aborts.
    ///
    /// # Errors
    ///
    /// If the table is fed or is the feed's own, no keyspace can have its name, or fjall fails.
    pub fn open_unfed_table(&self, name: &str) -> Result<UnfedTable<'_>, WriteError> {
        self.check_not_poisoned()?;
        WriteError::check_unfed(&self.batch.borrow().listed.catalog, name)?;
        if !is_keyspace_name(name) {
            return Err(WriteError::NameLength(name.len()));
        }
        self.rows(name)?;
        Ok(UnfedTable {
            name: name.to_owned(),
            transaction: self,
        })
    }

    /// Whether the commit waits for the disk, as it does by default. Never blocks.
    ///
    /// A buffered commit becomes durable with the next synced one, or at
    /// [`sync`](super::FjallFeed::sync). Until then, only subscribers that
    /// [ask for it](crate::Request::include_buffered) see it.
    pub fn set_durability(&mut self, durability: Durability) {
        self.durability = durability;
    }

    /// Commits, and publishes the changes. Blocks on fjall, and never on a subscriber.
    ///
    /// A synced commit lets the next writer in before it waits for the disk, and shares one sync
    /// with the others that wait. On return the durable watermarks have reached it.
    ///
    /// # Errors
    ///
    /// After [`WriteError::CommitInDoubt`], the partitions that it wrote to are fenced. After any
    /// other error, the transaction has been aborted.
    pub fn commit(mut self) -> Result<(), WriteError> {
        self.check_not_poisoned()?;
        self.batch.get_mut().purge_excess()?;
        let (store, batch) = (self.writer.store, self.batch.into_inner());
        let catalog = Arc::clone(&batch.listed.catalog);
        let batch = batch.prepare(catalog).map_err(FileError::from)?;

        // From here an error or a panic drops the leases unresolved, which starts their recovery.
        let leases = self.leases.get_mut().put_in_doubt();
        batch.commit().map_err(WriteError::CommitInDoubt)?;
        let written = Vec::from_iter(leases.partitions());
        leases.publish(Durability::Buffered);
        let round = store.files.group.next_round(written);
        drop(self.writer);

        if self.durability == Durability::Synced
            && let Err(error) = store.files.wait_for(round, store.group_window)
        {
            return Err(WriteError::CommitInDoubt(error));
        }
        Ok(())
    }

    /// Discards every change, in every partition, as a drop does. Never blocks.
    pub fn abort(self) {}

    /// Gives `edit` to the engine, which may refuse it, and only then to `write`.
    pub(super) fn record(
        &self,
        edit: Edit<'_>,
        write: impl FnOnce(&mut Batch<'a>, PartitionId, &Change<'_>) -> Result<(), FileError>,
    ) -> Result<Seqno, WriteError> {
        let (partition, seqno) = self.leases.borrow_mut().stage::<WriteError>(edit)?;
        // Any way out before the end, a panic included, may leave the two in disagreement.
        self.poisoned.set(true);
        write(&mut self.batch.borrow_mut(), partition, &edit.at(seqno))?;
        self.poisoned.set(false);
        Ok(seqno)
    }

    fn rows(&self, table: &str) -> Result<Rows, WriteError> {
        let rows = self.batch.borrow().rows(table);
        rows.map_err(|error| self.poison(error))
    }

    fn poison(&self, error: fjall::Error) -> WriteError {
        self.poisoned.set(true);
        FileError::from(error).into()
    }

    fn check_edit(&self, edit: Edit<'_>) -> Result<(), WriteError> {
        self.check_not_poisoned()?;
        Ok(edit.check_size()?)
    }

    fn check_not_poisoned(&self) -> Result<(), WriteError> {
        match self.poisoned.get() {
            true => Err(WriteError::Poisoned),
            false => Ok(()),
        }
    }
}

impl Stager for WriteTransaction<'_> {
    fn stage(&self, table: &str, edit: Edit<'_>) -> Result<Seqno, WriteError> {
        self.check_edit(edit)?;
        let rows = self.rows(table)?;
        self.record(edit, |batch, id, change| batch.write(&rows, id, change))
    }

    fn has_row(&self, table: &str, edit: Edit<'_>) -> Result<bool, WriteError> {
        self.check_edit(edit)?;
        match self.get(table, edit.key)? {
            Some(_) => Ok(true),
            None => (self.leases.borrow_mut().check_writable(edit)).map(|()| false),
        }
    }

    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Slice>, WriteError> {
        let value = self.batch.borrow().draft.row(&self.rows(table)?, key);
        value.map_err(|error| self.poison(error))
    }

    fn set_unfed(&self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<(), WriteError> {
        let rows = self.rows(table)?;
        self.batch.borrow_mut().draft.set_row(&rows, key, value);
        Ok(())
    }
}

impl fmt::Debug for WriteTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteTransaction")
            .field("durability", &self.durability)
            .field("poisoned", &self.poisoned.get())
            .finish_non_exhaustive()
    }
}
