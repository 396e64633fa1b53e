//! A [`Map`] in memory, which panics on calls that a real database would panic on, and when there
//! are so many that the feed must be in an endless loop.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::{Arc, Mutex, MutexGuard};

use seqfeed::BoxError;
use seqfeed::stores::map::{ApplyError, Map, MapSnapshot, RowVisitor, WriteBatch};

use crate::damage::Rows;

/// A whole run on a sound history takes a few thousand.
const MAX_CALLS: usize = 100_000;

#[derive(Clone, Debug, Default)]
pub struct Tables(BTreeMap<String, Arc<Rows>>);

impl Tables {
    pub fn rows(&self, table: &str) -> &Rows {
        static NO_ROWS: Rows = Rows::new();
        assert!(!table.is_empty(), "redb has no table without a name");
        self.0.get(table).map_or(&NO_ROWS, |rows| rows)
    }

    pub fn rows_mut(&mut self, table: &str) -> &mut Rows {
        assert!(!table.is_empty(), "redb has no table without a name");
        Arc::make_mut(self.0.entry(table.to_owned()).or_default())
    }
}

/// Clones share their tables.
#[derive(Clone, Debug)]
pub struct MemoryMap(Arc<Mutex<MapState>>);

#[derive(Debug)]
struct MapState {
    tables: Tables,
    calls: usize,
    /// The tables after each batch, if they are being recorded.
    versions: Option<Vec<Tables>>,
}

impl MemoryMap {
    pub fn new(tables: Tables) -> Self {
        Self(Arc::new(Mutex::new(MapState {
            tables,
            calls: 0,
            versions: None,
        })))
    }

    pub fn tables(&self) -> Tables {
        self.0.lock().unwrap().tables.clone()
    }

    /// Runs `work`, and returns the tables after each of its batches.
    pub(super) fn record(&self, work: impl FnOnce()) -> Vec<Tables> {
        self.0.lock().unwrap().versions = Some(Vec::new());
        work();
        self.0.lock().unwrap().versions.take().unwrap()
    }

    fn call(&self) -> MutexGuard<'_, MapState> {
        let mut state = self.0.lock().unwrap();
        state.calls += 1;
        assert!(state.calls < MAX_CALLS, "the feed's work never ends");
        state
    }
}

impl Map for MemoryMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        Ok(Box::new(self.call().tables.clone()))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let state = &mut *self.call();
        for (table, writes) in batch.tables() {
            let rows = state.tables.rows_mut(table);
            for (key, value) in writes {
                match value {
                    Some(value) => rows.insert(key.to_vec(), value.to_vec()),
                    None => rows.remove(key),
                };
            }
        }
        if let Some(versions) = &mut state.versions {
            versions.push(state.tables.clone());
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl MapSnapshot for Tables {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        self.rows(table).get(key).inspect(|value| visit(value));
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
        let mut rows = self.rows(table).range::<[u8], _>(range);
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
        let last = self.rows(table).range::<[u8], _>(range).next_back();
        last.inspect(|(key, value)| visit(key, value));
        Ok(())
    }
}
