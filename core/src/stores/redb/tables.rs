//! The steps of adding a table that read or write the file.

use super::error::TableError;
use super::records::Members;
use super::rows;
use super::store::{RedbStore, RedbWriter};
use super::transaction::WriteTransaction;
use crate::stores::adapter::roster::Roster;
use crate::stores::adapter::tables::Adapter;

impl Adapter for RedbStore {
    type Error = TableError;
    type Writer<'a> = RedbWriter<'a>;

    fn roster(&self) -> &Roster {
        &self.roster
    }

    fn lock_for_host(&self) -> RedbWriter<'_> {
        self.lock()
    }

    fn enter(&self, name: &str) -> Result<(), TableError> {
        self.lock().write(|txn, catalog| {
            (self.roster).enter(catalog, name, |visit| rows::for_each(txn, name, visit))
        })
    }

    fn last_collection(&self) -> Result<Option<u32>, TableError> {
        let mut writer = self.lock();
        Ok(writer.write(|txn, _| Members::open(txn)?.last_collection())?)
    }

    fn adopt(&self, name: &str, collection: u32) -> Result<(), TableError> {
        WriteTransaction::begin(self.lock())?.adopt(name, collection)
    }
}
