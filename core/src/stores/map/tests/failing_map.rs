//! A map in memory that can fail any call, and in a crash lose any batches since its last sync.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use crate::store_api::BoxError;
use crate::stores::map::{ApplyError, HISTORY_TABLE, Map, MapSnapshot, RowVisitor, WriteBatch};
use crate::sync::{Arc, Mutex};

pub(super) type TableRows = BTreeMap<Vec<u8>, Arc<[u8]>>;
type AllTables = BTreeMap<String, TableRows>;

type RowWrite = (String, Vec<u8>, Option<Arc<[u8]>>);

#[derive(Clone)]
pub(super) struct FailingMap(Arc<Mutex<FailingState>>);

struct FailingState {
    tables: Arc<AllTables>,
    /// For each batch since the last sync, the writes that undo it.
    undo: Vec<Vec<RowWrite>>,
    synced_batches: usize,
    random: fastrand::Rng,
    /// One call in this many fails. Zero means none.
    fails_one_in: u32,
    scanned_bytes: usize,
}

impl FailingState {
    /// Returns the write that undoes this one.
    fn write(&mut self, (table, key, value): RowWrite) -> RowWrite {
        let rows = Arc::make_mut(&mut self.tables)
            .entry(table.clone())
            .or_default();
        let old = match value {
            Some(value) => rows.insert(key.clone(), value),
            None => rows.remove(&key),
        };
        (table, key, old)
    }
}

impl FailingMap {
    pub(super) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(FailingState {
            tables: Arc::default(),
            undo: Vec::new(),
            synced_batches: 0,
            random: fastrand::Rng::with_seed(seed),
            fails_one_in: 0,
            scanned_bytes: 0,
        })))
    }

    /// Runs `work` while one call in `one_in` fails.
    pub(super) fn failing<T>(&self, one_in: u32, work: impl FnOnce() -> T) -> T {
        self.0.lock().fails_one_in = one_in;
        let result = work();
        self.0.lock().fails_one_in = 0;
        result
    }

    /// How many batches the map has.
    pub(super) fn version(&self) -> usize {
        let state = self.0.lock();
        state.synced_batches + state.undo.len()
    }

    /// The keys that have been written to `table` since the last sync, in the order of the writes.
    pub(super) fn unsynced_keys(&self, table: &str) -> Vec<Vec<u8>> {
        let state = self.0.lock();
        let writes = state.undo.iter().flatten().filter(|write| write.0 == table);
        writes.map(|write| write.1.clone()).collect()
    }

    /// Loses any number of the batches since the last sync.
    pub(super) fn crash(&self) {
        let state = &mut *self.0.lock();
        let lost = state
            .undo
            .split_off(state.random.usize(..=state.undo.len()));
        for undo in lost.into_iter().rev().flatten() {
            state.write(undo);
        }
    }

    pub(super) fn tables(&self) -> Arc<AllTables> {
        Arc::clone(&self.0.lock().tables)
    }

    pub(super) fn history_bytes(&self) -> usize {
        let tables = self.tables();
        tables[HISTORY_TABLE].values().map(|row| row.len()).sum()
    }

    /// The bytes of all the values that scans have visited.
    pub(super) fn scanned_bytes(&self) -> usize {
        self.0.lock().scanned_bytes
    }

    fn roll(&self) -> Result<(), BoxError> {
        let state = &mut *self.0.lock();
        match state.fails_one_in != 0 && state.random.u32(..state.fails_one_in) == 0 {
            true => Err("a planted failure".into()),
            false => Ok(()),
        }
    }
}

impl Map for FailingMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        self.roll()?;
        Ok(Box::new(FailingSnapshot(self, self.tables())))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        self.roll().map_err(ApplyError::NotCommitted)?;
        self.roll()?;
        let (mut state, mut undo) = (self.0.lock(), Vec::new());
        let last = state
            .tables
            .get(HISTORY_TABLE)
            .and_then(TableRows::last_key_value);
        batch
            .check_owner(last.map(|(key, _)| key.as_slice()))
            .unwrap();
        for (table, writes) in batch.tables() {
            undo.extend(writes.map(|(key, value)| {
                state.write((table.to_owned(), key.to_vec(), value.map(Arc::from)))
            }));
        }
        state.undo.push(undo);
        drop(state);
        Ok(self.roll()?)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.roll()?;
        let state = &mut *self.0.lock();
        state.synced_batches += state.undo.drain(..).count();
        Ok(())
    }
}

struct FailingSnapshot<'a>(&'a FailingMap, Arc<AllTables>);

impl FailingSnapshot<'_> {
    fn rows(&self, table: &str) -> Result<&TableRows, BoxError> {
        static NO_ROWS: TableRows = TableRows::new();
        self.0.roll()?;
        Ok(self.1.get(table).unwrap_or(&NO_ROWS))
    }
}

impl MapSnapshot for FailingSnapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        self.rows(table)?.get(key).inspect(|value| visit(value));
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
        let mut rows = self.rows(table)?.range::<[u8], _>(range);
        let _ = rows.try_for_each(|(key, value)| {
            self.0.0.lock().scanned_bytes += value.len();
            visit(key, value)
        });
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
        let last = self.rows(table)?.range::<[u8], _>(range).next_back();
        last.inspect(|(key, value)| visit(key, value));
        Ok(())
    }
}
