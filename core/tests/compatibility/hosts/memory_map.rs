//! A host's own `Map`, whose rows can be saved as text.

use std::sync::{Arc, Mutex};

use seqfeed::BoxError;
use seqfeed::stores::map::{ApplyError, HISTORY_TABLE, Map, MapSnapshot, MemoryTables, WriteBatch};

use super::host::{ORDERS, USERS};
use crate::files::{NamedBytes, from_hex, to_hex};

#[derive(Clone, Default)]
pub struct MemoryMap(Arc<Mutex<MemoryTables>>);

impl MemoryMap {
    /// Returns every row. Its name is its table, a space, and its key in hex.
    pub fn rows(&self) -> NamedBytes {
        let (tables, mut rows) = (self.0.lock().unwrap(), NamedBytes::new());
        for table in [HISTORY_TABLE, ORDERS.0, USERS.0] {
            for (key, value) in tables.rows(table) {
                rows.insert(format!("{table} {}", to_hex(key)), value.clone());
            }
        }
        rows
    }

    pub fn with_rows(rows: &NamedBytes) -> Self {
        let mut tables = MemoryTables::default();
        for (name, value) in rows {
            let (table, key) = name.split_once(' ').unwrap();
            tables.rows_mut(table).insert(from_hex(key), value.clone());
        }
        Self(Arc::new(Mutex::new(tables)))
    }

    /// Returns the letter that gives the kind of a row, if the row is one of the history's.
    pub fn kind_of(name: &str) -> Option<char> {
        let (table, key) = name.split_once(' ')?;
        (table == HISTORY_TABLE).then(|| char::from(from_hex(key)[0]))
    }
}

impl Map for MemoryMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        Ok(Box::new(self.0.lock().unwrap().clone()))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        self.0.lock().unwrap().apply(batch);
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }
}
