//! A map in memory. Like the tiny store, it orders nothing that the feed should order itself.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::{Arc, Mutex};

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use seqfeed_loom::BoxError;
use seqfeed_loom::stores::map::{
    ApplyError, HISTORY_TABLE, Map, MapSnapshot, RowVisitor, WriteBatch,
};

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Clone, Default)]
pub struct TinyMap(Arc<SharedMap>);

#[derive(Default)]
struct SharedMap {
    tables: Mutex<TinySnapshot>,
    /// This atomic makes loom try commits and snapshots in either order.
    accesses: AtomicUsize,
    has_deleted_journal: loom::sync::Mutex<bool>,
    journal_deleted: loom::sync::Condvar,
}

#[derive(Clone, Default)]
struct TinySnapshot(BTreeMap<String, Rows>);

impl TinyMap {
    /// Whether a flush has switched the manifest, which it does along with a partition's summary.
    pub fn has_switched(&self) -> bool {
        let tables = self.0.tables.lock().unwrap();
        tables.0[HISTORY_TABLE].keys().any(|key| key[0] == b'h')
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
        let (mut tables, mut deletes_journal) = (self.0.tables.lock().unwrap(), false);
        for (table, writes) in batch.tables() {
            let rows = tables.0.entry(table.to_owned()).or_default();
            if table == HISTORY_TABLE {
                batch
                    .check_owner(rows.keys().last().map(Vec::as_slice))
                    .unwrap();
            }
            for (key, value) in writes {
                deletes_journal |= table == HISTORY_TABLE && key[0] == b'z' && value.is_none();
                match value {
                    Some(value) => rows.insert(key.to_vec(), value.to_vec()),
                    None => rows.remove(key),
                };
            }
        }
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

impl MapSnapshot for TinySnapshot {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        (self.0.get(table).and_then(|rows| rows.get(key))).inspect(|value| visit(value));
        Ok(())
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let range = (Included(start), end.map_or(Unbounded, Excluded));
        let mut rows =
            (self.0.get(table).into_iter()).flat_map(|rows| rows.range::<[u8], _>(range));
        let _ = rows.try_for_each(|(key, value)| visit(key, value));
        Ok(())
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        let range = (Included(start), Excluded(end));
        let last = self
            .0
            .get(table)
            .and_then(|rows| rows.range::<[u8], _>(range).next_back());
        last.inspect(|(key, value)| visit(key, value));
        Ok(())
    }
}
