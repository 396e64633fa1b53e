//! Snapshots for a storage engine that has none. A host wraps its map in [`WithSnapshots`].
//!
//! Before a batch is applied, each open snapshot saves the rows that the batch will replace. A read
//! looks at the map first and at the saved rows second. So if it has seen any part of a later batch, it
//! also finds the row that was there before.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::{ControlFlow, RangeBounds};
// To loom, a call to a map is one step, so these locks are not the facade's.
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

use super::batch::WriteBatch;
use super::interface::{ApplyError, Map, MapSnapshot, RowVisitor};
use crate::store_api::{BoxError, Limits};
use crate::sync::Arc;

const MAX_SAVED_BYTES: usize = 256 << 20;
/// What a saved row costs besides its key and its value.
const ROW_OVERHEAD_BYTES: usize = 96;

/// Gives fixed snapshots to a map whose own [`snapshot`](Map::snapshot) reads the rows as they are at
/// each call. Such a read may see part of a batch. A scan must still go in key order, and show each
/// row that no batch touches meanwhile.
///
/// While a snapshot is open, each write first reads the row that it replaces, which the snapshot
/// keeps in memory. Once a snapshot has kept 256 MiB, the next batch ends it, and its reads fail.
/// Opening a snapshot waits for a batch that is being applied. Reading one does not.
#[derive(Debug)]
pub struct WithSnapshots<M> {
    map: M,
    /// This lock is held across each batch, so that no snapshot opens in the middle of one.
    open: Mutex<Vec<Weak<Mutex<SavedRows>>>>,
}

/// A key's value when the snapshot was opened, if it had one.
type SavedValue = Option<Arc<[u8]>>;
type SavedRow = (Arc<[u8]>, SavedValue);

#[derive(Default)]
struct SavedRows {
    tables: BTreeMap<String, BTreeMap<Arc<[u8]>, SavedValue>>,
    bytes: usize,
    has_ended: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<M: Map> WithSnapshots<M> {
    /// Wraps `map`, which from now on must be written to only through the wrapper.
    pub fn new(map: M) -> Self {
        let open = Mutex::default();
        Self { map, open }
    }

    fn save_rows(
        &self,
        batch: &WriteBatch,
        mut snapshots: Vec<Arc<Mutex<SavedRows>>>,
    ) -> Result<(), BoxError> {
        snapshots.retain(|saved| {
            let mut saved = lock(saved);
            if saved.bytes > MAX_SAVED_BYTES {
                (saved.tables, saved.has_ended) = (BTreeMap::new(), true);
            }
            !saved.has_ended
        });
        if snapshots.is_empty() {
            return Ok(());
        }
        let live = self.map.snapshot()?;
        for (table, writes) in batch.tables() {
            let mut rows: Vec<SavedRow> = Vec::new();
            for (key, _) in writes {
                let mut old = None;
                live.get(table, key, &mut |value| old = Some(value.into()))?;
                rows.push((key.into(), old));
            }
            for saved in &snapshots {
                let SavedRows { tables, bytes, .. } = &mut *lock(saved);
                let table = tables.entry(table.to_owned()).or_default();
                for (key, old) in &rows {
                    table.entry(Arc::clone(key)).or_insert_with(|| {
                        *bytes += ROW_OVERHEAD_BYTES + key.len();
                        old.clone().inspect(|old| *bytes += old.len())
                    });
                }
            }
        }
        Ok(())
    }
}

impl<M: Map> Map for WithSnapshots<M> {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        let (mut open, saved) = (lock(&self.open), Arc::default());
        open.retain(|other| other.strong_count() > 0);
        open.push(Arc::downgrade(&saved));
        let live = self.map.snapshot()?;
        Ok(Box::new(UndoSnapshot { live, saved }))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let open = lock(&self.open);
        self.save_rows(batch, open.iter().filter_map(Weak::upgrade).collect())
            .map_err(ApplyError::NotCommitted)?;
        self.map.apply(batch)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.map.sync()
    }

    fn check_table(&self, table: &str) -> Result<(), BoxError> {
        self.map.check_table(table)
    }

    fn check_unfed_write(&self, table: &str, key: &[u8], value: &[u8]) -> Result<(), BoxError> {
        self.map.check_unfed_write(table, key, value)
    }

    fn is_free(&self, table: &str) -> Result<bool, BoxError> {
        self.map.is_free(table)
    }

    fn delete_table(&self, table: &str) -> Result<(), BoxError> {
        self.map.delete_table(table)
    }

    fn check_integrity(&self) -> Result<bool, BoxError> {
        self.map.check_integrity()
    }

    fn limits(&self) -> Limits {
        self.map.limits()
    }
}

struct UndoSnapshot<'a> {
    live: Box<dyn MapSnapshot + 'a>,
    saved: Arc<Mutex<SavedRows>>,
}

impl UndoSnapshot<'_> {
    /// The first saved row from `start` on and within `end`, or else the last one.
    fn saved_row(
        &self,
        table: &str,
        (start, end): (&[u8], Bound<&[u8]>),
        wants_last: bool,
    ) -> Result<Option<SavedRow>, BoxError> {
        let saved = lock(&self.saved);
        if saved.has_ended {
            return Err("over 256 MiB of rows were replaced while a snapshot was open".into());
        }
        // A range that ends before it starts would make `range` panic.
        let has_keys = RangeBounds::<[u8]>::contains(&(Unbounded, end), start);
        let Some(rows) = saved.tables.get(table).filter(|_| has_keys) else {
            return Ok(None);
        };
        let mut rows = rows.range::<[u8], _>((Included(start), end));
        let row = match wants_last {
            true => rows.next_back(),
            false => rows.next(),
        };
        Ok(row.map(|(key, value)| (Arc::clone(key), value.clone())))
    }

    /// Visits the saved rows from `start` on and within `end`, and moves `start` past each.
    fn visit_saved(
        &self,
        table: &str,
        (start, end): (&mut Vec<u8>, Bound<&[u8]>),
        visit: &mut RowVisitor<'_>,
    ) -> Result<ControlFlow<()>, BoxError> {
        while let Some((key, value)) = self.saved_row(table, (start, end), false)? {
            move_past(start, &key);
            if value.is_some_and(|value| visit(&key, &value).is_break()) {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// Makes `start` the first key that sorts after `key`.
fn move_past(start: &mut Vec<u8>, key: &[u8]) {
    key.clone_into(start);
    start.push(0);
}

impl MapSnapshot for UndoSnapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        let mut live = None;
        self.live
            .get(table, key, &mut |value| live = Some(value.into()))?;
        let saved = self.saved_row(table, (key, Included(key)), false)?;
        saved
            .map_or(live, |row| row.1)
            .inspect(|value| visit(value));
        Ok(())
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let (mut next, mut visited) = (start.to_vec(), Ok(ControlFlow::Continue(())));
        self.live.scan(table, start, end, &mut |key, value| {
            visited = self.visit_saved(table, (&mut next, Included(key)), visit);
            if matches!(visited, Ok(ControlFlow::Continue(()))) && *next <= *key {
                move_past(&mut next, key);
                visited = Ok(visit(key, value));
            }
            *visited.as_ref().unwrap_or(&ControlFlow::Break(()))
        })?;
        if visited?.is_continue() {
            let _ = self.visit_saved(table, (&mut next, end.map_or(Unbounded, Excluded)), visit)?;
        }
        Ok(())
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        let mut end = Arc::<[u8]>::from(end);
        while *start < *end {
            let mut live: Option<SavedRow> = None;
            self.live.last(table, start, &end, &mut |key, value| {
                live = Some((key.into(), Some(value.into())));
            })?;
            let from = live.as_ref().map_or(start, |(key, _)| key);
            match (self.saved_row(table, (from, Excluded(&end)), true)?).or(live) {
                // The key has been added since the snapshot was opened.
                Some((key, None)) => end = key,
                Some((key, Some(value))) => {
                    visit(&key, &value);
                    break;
                }
                None => break,
            }
        }
        Ok(())
    }
}
