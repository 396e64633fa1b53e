//! A [`Map`] in memory, which panics on calls that a real database would panic on, and when there
//! are so many that the feed must be in an endless loop.

use std::sync::{Arc, Mutex, MutexGuard};

use seqfeed::BoxError;
use seqfeed::stores::map::{ApplyError, Map, MapSnapshot, MemoryTables, WriteBatch};

/// A whole run on a sound history takes a few thousand.
const MAX_CALLS: usize = 100_000;

/// Clones share their tables.
#[derive(Clone, Debug)]
pub struct MemoryMap(Arc<Mutex<MapState>>);

#[derive(Debug)]
struct MapState {
    tables: MemoryTables,
    calls: usize,
    /// The tables after each batch, if they are being recorded.
    versions: Option<Vec<MemoryTables>>,
}

impl MemoryMap {
    pub fn new(tables: MemoryTables) -> Self {
        Self(Arc::new(Mutex::new(MapState {
            tables,
            calls: 0,
            versions: None,
        })))
    }

    pub fn tables(&self) -> MemoryTables {
        self.0.lock().unwrap().tables.clone()
    }

    /// Runs `work`, and returns the tables after each of its batches.
    pub(super) fn record(&self, work: impl FnOnce()) -> Vec<MemoryTables> {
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
        state.tables.apply(batch);
        if let Some(versions) = &mut state.versions {
            versions.push(state.tables.clone());
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }
}
