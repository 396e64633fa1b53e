//! A host that supplies a [`Map`], as the races drive it.
//!
//! The map may be a real database, whose locks loom does not know. So [`AtomicMap`] lets loom switch
//! threads before each call to it and never during one: a visitor, which may call loom, is shown
//! copies after the call has returned. It also deletes each schedule's rows, so that one open
//! database serves them all, and counts syncs without making them.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{HostOpener, OpenHost, step};
use crate::change::Change;
use crate::engine::Engine;
use crate::partition::Durability;
use crate::store_api::{BoxError, Limits};
use crate::stores::map::{
    ApplyError, Feed, HISTORY_TABLE, Map, MapSnapshot, Options, RowVisitor, WriteBatch,
};
use crate::sync::{Arc, note, switch_point};

/// A host that implements [`Map`], and writes through [`Feed::begin_write`].
///
/// Each schedule has a new one, which several of loom's threads call at once.
pub trait MapHost: 'static {
    /// The fed table that [`commit`](Self::commit) writes to.
    const TABLE: &str;

    /// Returns a map with no rows. Every schedule may be given the same one, since the check deletes
    /// the rows that each has written.
    fn map(&self) -> Arc<dyn Map>;

    /// Runs the real commit path for one put. By default that is a transaction with nothing else in
    /// it. It may block on loom's locks.
    ///
    /// # Errors
    ///
    /// Any error fails the check.
    fn commit(
        &self,
        feed: &Feed,
        key: &[u8],
        value: &[u8],
        durability: Durability,
    ) -> Result<(), BoxError> {
        let mut transaction = feed.begin_write()?;
        transaction.set_durability(durability);
        transaction.open_table(Self::TABLE)?.insert(key, value)?;
        Ok(transaction.commit()?)
    }
}

struct OpenMapHost<H> {
    host: Rc<H>,
    map: AtomicMap,
    feed: Feed,
}

pub(super) fn opener<H: MapHost>(host: H) -> Result<HostOpener, BoxError> {
    let (map, writes, host) = (host.map(), Arc::default(), Rc::new(host));
    for table in [H::TABLE, HISTORY_TABLE] {
        if !copy_rows(|visit| map.snapshot()?.scan(table, &[], None, visit))?.is_empty() {
            return Err(format!("the map must be empty, but `{table}` has rows").into());
        }
    }
    let map = AtomicMap { map, writes };
    Ok(Box::new(move |config| {
        // A window would make the schedule depend on the clock.
        let options = Options::new(config).group_window(Duration::ZERO);
        let (feed, background) = Feed::attach_unthreaded(map.clone(), options.table(H::TABLE))?;
        let (host, map) = (Rc::clone(&host), map.clone());
        Ok((Box::new(OpenMapHost { host, map, feed }), background))
    }))
}

impl<H: MapHost> OpenHost for OpenMapHost<H> {
    fn engine(&self) -> &Engine {
        self.feed.engine()
    }

    fn commit(&self, key: &[u8], value: &[u8], durability: Durability) -> Result<(), BoxError> {
        self.host.commit(&self.feed, key, value, durability)
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(self.feed.sync()?)
    }

    fn is_durable(&self, change: &Change<'_>) -> bool {
        let writes = self.map.writes();
        let mut synced = writes.values[..writes.synced].iter();
        synced.any(|value| value == change.value())
    }

    fn clean_up(&self) -> Result<(), BoxError> {
        let mut batch = WriteBatch::default();
        for (table, key) in &self.map.writes().keys {
            batch.delete_any_row(table, key);
        }
        let applied = self.map.map.apply(&batch);
        applied.map_err(ApplyError::into_cause)
    }
}

/// The host's map, each call to which is one indivisible step.
#[derive(Clone)]
struct AtomicMap {
    map: Arc<dyn Map>,
    /// Loom does not see this lock, so it orders nothing on the feed's behalf.
    writes: Arc<Mutex<MapWrites>>,
}

/// What one schedule has written.
#[derive(Default)]
struct MapWrites {
    /// Each key, with its table.
    keys: BTreeSet<(String, Vec<u8>)>,
    /// The values of the host's rows, in the order of their commits.
    values: Vec<Vec<u8>>,
    /// How many of `values` a sync has covered.
    synced: usize,
}

impl AtomicMap {
    fn writes(&self) -> MutexGuard<'_, MapWrites> {
        self.writes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Map for AtomicMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        step("calls `Map::snapshot`");
        Ok(Box::new(AtomicSnapshot(self.map.snapshot()?)))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        step("calls `Map::apply`");
        self.map.apply(batch)?;
        let mut writes = self.writes();
        for (table, rows) in batch.tables() {
            for (key, value) in rows {
                writes.keys.insert((table.to_owned(), key.to_vec()));
                let value = value.filter(|_| table != HISTORY_TABLE);
                writes.values.extend(value.map(<[u8]>::to_vec));
            }
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        step("syncs the map");
        let mut writes = self.writes();
        writes.synced = writes.values.len();
        Ok(())
    }

    fn check_table(&self, table: &str) -> Result<(), BoxError> {
        self.map.check_table(table)
    }

    fn check_unfed_write(&self, table: &str, key: &[u8], value: &[u8]) -> Result<(), BoxError> {
        self.map.check_unfed_write(table, key, value)
    }

    fn limits(&self) -> Limits {
        self.map.limits()
    }
}

struct AtomicSnapshot<'a>(Box<dyn MapSnapshot + 'a>);

type CopiedRows = Vec<(Vec<u8>, Vec<u8>)>;

/// Returns all the rows that `read` shows its visitor.
fn copy_rows(
    read: impl FnOnce(&mut RowVisitor<'_>) -> Result<(), BoxError>,
) -> Result<CopiedRows, BoxError> {
    switch_point();
    let mut rows = Vec::new();
    read(&mut |key, value| {
        rows.push((key.to_vec(), value.to_vec()));
        ControlFlow::Continue(())
    })?;
    Ok(rows)
}

impl MapSnapshot for AtomicSnapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        let rows = copy_rows(|copy| self.0.get(table, key, &mut |value| _ = copy(key, value)))?;
        if table != HISTORY_TABLE {
            note(|| format!("reads key `{}` from its snapshot", key.escape_ascii()));
        }
        rows.iter().for_each(|(_, value)| visit(value));
        Ok(())
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let rows = copy_rows(|copy| self.0.scan(table, start, end, copy))?;
        let _ = rows.iter().try_for_each(|(key, value)| visit(key, value));
        Ok(())
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        let rows = copy_rows(|copy| {
            (self.0).last(table, start, end, &mut |key, value| _ = copy(key, value))
        })?;
        rows.iter().for_each(|(key, value)| visit(key, value));
        Ok(())
    }
}
