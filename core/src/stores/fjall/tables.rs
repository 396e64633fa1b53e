//! The steps of adding a table that read or write the database.

use fjall::Slice;

use super::batch::Batch;
use super::collections::last_collection;
use super::error::{FileError, TableError};
use super::files::{open_keyspace, unfed_rows};
use super::layout::{Kind, STEP_ROWS};
use super::rows::Rows;
use super::store::{FjallStore, FjallWriter};
use super::transaction::WriteTransaction;
use crate::change::{Edit, partition_of};
use crate::partition::Durability;
use crate::stores::adapter::roster::Roster;
use crate::stores::adapter::tables::Adapter;
use crate::sync::Arc;

impl Adapter for FjallStore {
    type Error = TableError;
    type Writer<'a> = FjallWriter<'a>;

    fn roster(&self) -> &Roster {
        &self.files.roster
    }

    fn lock_for_host(&self) -> FjallWriter<'_> {
        self.lock_in_line()
    }

    fn enter(&self, name: &str) -> Result<(), TableError> {
        self.lock().write(|_, catalog| {
            let rows = unfed_rows(&self.files.db, name)?.map(|keyspace| self.files.rows(keyspace));
            (self.roster()).enter(catalog, name, |visit| {
                rows.map_or(Ok(()), |rows| rows.for_each(visit))
            })
        })
    }

    fn last_collection(&self) -> Result<Option<u32>, TableError> {
        let _writer = self.lock();
        Ok(last_collection(&self.files)?)
    }

    /// Other writers get a turn after each step.
    fn adopt(&self, name: &str, collection: u32) -> Result<(), TableError> {
        let keyspace = open_keyspace(&self.files.db, name).map_err(FileError::from)?;
        let rows = self.files.rows(keyspace);
        let mut last = self.adopt_some(&rows, collection, None)?;
        while last.is_some() {
            last = self.adopt_some(&rows, collection, last)?;
        }
        self.lock().write(|_, catalog| {
            Arc::make_mut(catalog).mark_adopted(name);
            Ok(())
        })
    }
}

impl FjallStore {
    /// Commits some of the rows after the key `last` as changes, and returns the last of their
    /// keys.
    fn adopt_some(
        &self,
        rows: &Rows,
        collection: u32,
        last: Option<Slice>,
    ) -> Result<Option<Slice>, TableError> {
        let mut txn = WriteTransaction::begin(self.lock())?;
        txn.set_durability(Durability::Buffered);
        let (count, mut reached) = (self.roster().partitions().len() as u16, None);
        for row in rows.after(last).take(STEP_ROWS) {
            let (key, value) = row.map_err(FileError::from)?;
            let mut edit = Edit::put(&key, &value);
            edit.metadata.collection = collection;
            TableError::check_row(rows.name(), edit)?;
            // An adoption that was cut short has recorded some rows already.
            let index_key = Kind::Index
                .within(partition_of(&key, count), collection)
                .and(&key);
            if !(self.files.records.contains_key(index_key)).map_err(FileError::from)? {
                let recorded = txn.record(edit, Batch::record);
                recorded.map_err(|error| TableError::adopting(rows.name(), error))?;
            }
            reached = Some(key);
        }
        txn.commit()?;
        Ok(reached)
    }
}
