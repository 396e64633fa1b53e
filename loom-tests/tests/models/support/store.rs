//! The smallest store that a backfill can read and the engine can write. Each key is written once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Instant;

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use seqfeed_loom::{
    BoxError, Change, Chunk, Edit, Maintenance, PartitionId, Scanned, Seqno, Store, Update, View,
    Writer,
};

const HEADER_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub seqno: Seqno,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl Row {
    /// Makes a row whose record takes `bytes` in the log, and whose bytes depend on its seqno.
    pub fn new(seqno: u64, bytes: usize) -> Self {
        let key = seqno.to_be_bytes().to_vec();
        Self {
            seqno: Seqno(seqno),
            value: vec![seqno as u8; bytes - HEADER_BYTES - key.len()],
            key,
        }
    }
}

impl From<Change<'_>> for Row {
    fn from(change: Change<'_>) -> Self {
        Self {
            seqno: change.seqno(),
            key: change.key().to_vec(),
            value: change.value().to_vec(),
        }
    }
}

#[derive(Clone, Default)]
struct PartitionData {
    rows: Vec<Row>,
    records: BTreeMap<u64, Vec<u8>>,
    /// A prepare or an abort takes a seqno, and leaves no row.
    high: Seqno,
    synced: Seqno,
}

/// Loom does not see the lock on the data, so a commit orders nothing on the engine's behalf.
#[derive(Default)]
pub struct TinyStore {
    data: Mutex<[PartitionData; 2]>,
    /// The record of the one named subscriber.
    subscriber: Mutex<Option<Vec<u8>>>,
    /// This atomic makes loom try commits and views in either order.
    accesses: AtomicUsize,
    views: loom::sync::Mutex<ViewCounts>,
    view_closed: loom::sync::Condvar,
    /// Orders the host's transactions and the engine's own writes.
    write_lock: loom::sync::Mutex<()>,
    engine_wrote: loom::sync::Condvar,
    /// Each step of maintenance calls this, and finds nothing to do.
    pub maintenance: Option<Box<dyn Fn() + Send + Sync>>,
}

#[derive(Default)]
struct ViewCounts {
    opened: usize,
    closed: usize,
}

impl TinyStore {
    /// Makes a store whose partition 0 has a row of each size, which only a backfill can deliver.
    pub fn holding(record_bytes: &[usize]) -> Arc<Self> {
        let store = Self::default();
        let row = |(seqno, &bytes)| Row::new(seqno, bytes);
        store.commit(0, (1..).zip(record_bytes).map(row).collect());
        Arc::new(store)
    }

    pub fn commit(&self, partition: PartitionId, rows: Vec<Row>) {
        self.access(partition, |data| {
            data.high = rows.last().map_or(data.high, |row| row.seqno);
            data.rows.extend(rows);
        });
    }

    /// Loses the last row, as a store may if that was never synced.
    pub fn lose_last_row(&self, partition: PartitionId) {
        self.access(partition, |data| {
            data.rows.pop();
            data.high = data.rows.last().map_or(Seqno::ZERO, |row| row.seqno);
        });
    }

    /// Returns the rows for an assertion, without adding schedules.
    pub fn rows(&self, partition: PartitionId) -> Vec<Row> {
        self.with_data(partition, |data| data.rows.clone())
    }

    /// Returns the high seqno, without adding schedules.
    pub(super) fn high_seqno(&self, partition: PartitionId) -> Seqno {
        self.with_data(partition, |data| data.high)
    }

    /// Returns the high seqno at the last sync, without adding schedules.
    pub(super) fn synced_seqno(&self, partition: PartitionId) -> Seqno {
        self.with_data(partition, |data| data.synced)
    }

    /// Blocks until the engine has written `row`.
    pub fn wait_for_row(&self, partition: PartitionId, row: &Row) {
        let mut lock = self.write_lock.lock().unwrap();
        while !self.rows(partition).contains(row) {
            lock = self.engine_wrote.wait(lock).unwrap();
        }
    }

    /// Blocks until no view is open.
    pub fn wait_for_views_to_close(&self) {
        self.wait_until(|views| views.closed == views.opened);
    }

    /// Blocks until a view has been closed, besides the one that opening the engine took.
    pub fn wait_for_a_scan(&self) {
        self.wait_until(|views| views.closed > 1);
    }

    fn wait_until(&self, done: fn(&ViewCounts) -> bool) {
        let mut views = self.views.lock().unwrap();
        while !done(&views) {
            views = self.view_closed.wait(views).unwrap();
        }
    }

    fn access<T>(&self, partition: PartitionId, with: impl FnOnce(&mut PartitionData) -> T) -> T {
        self.accesses.fetch_add(1, Relaxed);
        self.with_data(partition, with)
    }

    fn with_data<T>(
        &self,
        partition: PartitionId,
        with: impl FnOnce(&mut PartitionData) -> T,
    ) -> T {
        with(&mut self.data.lock().unwrap()[usize::from(partition)])
    }
}

/// No model opens a store twice or deletes a key, so this one saves no state and purges nothing.
impl Store for TinyStore {
    fn needs_maintenance(&self) -> bool {
        self.maintenance.is_some()
    }

    fn maintain(&self, _waker: &Waker, _now: Instant) -> Result<Maintenance, BoxError> {
        self.maintenance.iter().for_each(|maintain| maintain());
        Ok(Maintenance::Idle(None))
    }

    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(Vec::new())
    }

    fn save_state(&self, _states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        Ok(())
    }

    fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
        let record = self.subscriber.lock().unwrap().clone();
        Ok(Vec::from_iter(record.map(|record| (0, record))))
    }

    fn save_subscribers(&self, records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
        self.subscriber.lock().unwrap().clone_from(&records[0].1);
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        for data in self.data.lock().unwrap().iter_mut() {
            data.synced = data.high;
        }
        Ok(())
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        self.views.lock().unwrap().opened += 1;
        let data = self.access(partition, |data| data.clone());
        Ok(Box::new(TinyView { store: self, data }))
    }

    fn purge(&self, _partition: PartitionId, _through: Seqno) -> Result<Seqno, BoxError> {
        Ok(Seqno::ZERO)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.access(partition, std::mem::take);
        Ok(())
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        Ok(Box::new(TinyWriter {
            store: self,
            _lock: self.write_lock.lock().unwrap(),
        }))
    }
}

struct TinyWriter<'a> {
    store: &'a TinyStore,
    _lock: loom::sync::MutexGuard<'a, ()>,
}

impl Writer for TinyWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        for update in updates {
            self.store.access(update.partition, |data| {
                data.rows
                    .extend(update.changes.iter().copied().map(Row::from));
                for (key, record) in &update.records {
                    match record {
                        Some(record) => data.records.insert(*key, record.clone()),
                        None => data.records.remove(key),
                    };
                }
                data.high = update.high_seqno;
            });
        }
        self.store.engine_wrote.notify_all();
        Ok(())
    }

    fn rewind(&mut self, partition: PartitionId, _bound: Seqno) -> Result<(), BoxError> {
        self.store.clear(partition)
    }
}

struct TinyView<'a> {
    store: &'a TinyStore,
    data: PartitionData,
}

impl View for TinyView<'_> {
    fn high_seqno(&self) -> Seqno {
        self.data.high
    }

    fn purge_seqno(&self) -> Seqno {
        Seqno::ZERO
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        for row in self.data.rows.iter().filter(|row| row.seqno > after) {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(Edit::put(&row.key, &row.value).at(row.seqno));
        }
        Ok(Scanned::All)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        Ok(self.data.records.clone().into_iter().collect())
    }
}

impl Drop for TinyView<'_> {
    fn drop(&mut self) {
        self.store.views.lock().unwrap().closed += 1;
        self.store.view_closed.notify_all();
    }
}
