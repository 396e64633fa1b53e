//! A map in memory. Like the tiny store, it orders nothing that the feed should order itself.

use std::sync::{Arc, Mutex};

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use seqfeed_loom::BoxError;
use seqfeed_loom::stores::map::{
    ApplyError, HISTORY_TABLE, Map, MapSnapshot, MemoryTables, WriteBatch,
};

#[derive(Clone, Default)]
pub struct TinyMap(Arc<SharedMap>);

#[derive(Default)]
struct SharedMap {
    tables: Mutex<MemoryTables>,
    /// This atomic makes loom try commits and snapshots in either order.
    accesses: AtomicUsize,
    has_deleted_journal: loom::sync::Mutex<bool>,
    journal_deleted: loom::sync::Condvar,
}

impl TinyMap {
    /// Whether a flush has switched the manifest, which it does along with a partition's summary.
    pub fn has_switched(&self) -> bool {
        let tables = self.0.tables.lock().unwrap();
        tables.rows(HISTORY_TABLE).keys().any(|key| key[0] == b'h')
    }

    /// Blocks until a flush has got as far as deleting journal rows.
    pub fn wait_for_a_flush(&self) {
        let mut has_deleted = self.0.has_deleted_journal.lock().unwrap();
        while !*has_deleted {
            has_deleted = self.0.journal_deleted.wait(has_deleted).unwrap();
        }
    }
}

impl Map for TinyMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        self.0.accesses.fetch_add(1, Relaxed);
        Ok(Box::new(self.0.tables.lock().unwrap().clone()))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        self.0.accesses.fetch_add(1, Relaxed);
        let mut tables = self.0.tables.lock().unwrap();
        let last_key = tables.rows(HISTORY_TABLE).keys().last();
        batch.check_owner(last_key.map(Vec::as_slice)).unwrap();
        tables.apply(batch);
        let deletes_journal = batch.tables().any(|(table, mut writes)| {
            table == HISTORY_TABLE && writes.any(|(key, value)| key[0] == b'z' && value.is_none())
        });
        drop(tables);
        if deletes_journal {
            *self.0.has_deleted_journal.lock().unwrap() = true;
            self.0.journal_deleted.notify_all();
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }
}
