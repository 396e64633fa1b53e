//! A memory store that records its calls, and that a test can make fail, panic or block.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{BoxError, Chunk, Engine, PartitionId, Scanned, Seqno, Store, Update, View, Writer};

use super::checker::key_of;
use super::{DEADLINE, KeyValues};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    Load,
    Save,
    SaveSubscribers,
    Sync,
    View,
    Scan,
    Purge,
    Clear,
    Writer,
    Commit,
    Rewind,
    /// A view is closed after a scan's last chunk, and before the scan is complete.
    CloseView,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Error,
    Panic,
    /// The call blocks until [`SpyStore::heal`].
    Hang,
}

/// The calls that the store has seen, and the behaviour that a test has set for it.
#[derive(Debug, Default)]
pub struct SpyState {
    faults: HashMap<Call, Fault>,
    pub calls: HashMap<Call, usize>,
    pub limits: seqfeed::Limits,
    pub open_views: usize,
    pub hanging: usize,
    /// Set this for a store that keeps no past states, as the adapters keep none.
    pub empties_on_rewind: bool,
    /// The `after` of each scan.
    pub scans: Vec<u64>,
    pub scanning_threads: BTreeSet<String>,
}

#[derive(Clone, Debug, Default)]
pub struct SpyStore {
    pub data: MemoryStore,
    seen: Arc<(Mutex<SpyState>, Condvar)>,
}

impl SpyStore {
    pub fn after_crash(&self) -> Self {
        Self {
            data: self.data.after_crash(),
            ..Self::default()
        }
    }

    pub fn seen(&self) -> MutexGuard<'_, SpyState> {
        self.seen.0.lock().unwrap()
    }

    pub fn calls(&self, call: Call) -> usize {
        self.seen().calls.get(&call).copied().unwrap_or(0)
    }

    pub fn inject(&self, call: Call, fault: Fault) {
        self.change(|seen| seen.faults.insert(call, fault));
    }

    pub fn heal(&self) {
        self.change(|seen| seen.faults.clear());
    }

    pub fn wait_until(&self, done: impl Fn(&SpyState) -> bool) {
        let (_, changed) = &*self.seen;
        let waited = changed.wait_timeout_while(self.seen(), DEADLINE, |seen| !done(seen));
        let timed_out = waited.unwrap().1.timed_out();
        assert!(!timed_out, "the store never got there");
    }

    pub fn state(&self, engine: &Engine) -> KeyValues {
        let mut state = KeyValues::new();
        for partition in 0..engine.partition_count() {
            self.data.for_each(partition, |change| {
                state.insert(key_of(partition, &change), change.value().to_vec());
            });
        }
        state
    }

    fn change<T>(&self, change: impl FnOnce(&mut SpyState) -> T) -> T {
        let result = change(&mut self.seen());
        self.seen.1.notify_all();
        result
    }

    /// Counts a call, and triggers any fault that was injected for it.
    pub fn enter(&self, call: Call) -> Result<(), BoxError> {
        let fault = self.change(|seen| {
            *seen.calls.entry(call).or_default() += 1;
            seen.faults.get(&call).copied()
        });
        match fault {
            None => {}
            Some(Fault::Error) => return Err(format!("no {call:?} today").into()),
            Some(Fault::Panic) => panic!("{call:?} blew up"),
            Some(Fault::Hang) => {
                self.change(|seen| seen.hanging += 1);
                self.wait_until(|seen| !seen.faults.contains_key(&call));
                self.change(|seen| seen.hanging -= 1);
            }
        }
        Ok(())
    }
}

impl Store for SpyStore {
    fn limits(&self) -> seqfeed::Limits {
        self.seen().limits
    }

    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.enter(Call::Load)?;
        self.data.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.enter(Call::Save)?;
        self.data.save_state(states)
    }

    fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
        self.data.load_subscribers()
    }

    fn save_subscribers(&self, records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
        self.enter(Call::SaveSubscribers)?;
        self.data.save_subscribers(records)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.enter(Call::Sync)?;
        self.data.sync()
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        self.enter(Call::View)?;
        let view = self.data.view(partition)?;
        self.change(|seen| seen.open_views += 1);
        Ok(Box::new(SpyView { store: self, view }))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.enter(Call::Purge)?;
        self.data.purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.enter(Call::Clear)?;
        self.data.clear(partition)
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        self.enter(Call::Writer)?;
        Ok(Box::new(SpyWriter(self, self.data.writer()?)))
    }
}

struct SpyWriter<'a>(&'a SpyStore, Box<dyn Writer + 'a>);

impl Writer for SpyWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        self.0.enter(Call::Commit)?;
        self.1.commit(updates)
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        self.0.enter(Call::Rewind)?;
        let empties = self.0.seen().empties_on_rewind;
        self.1
            .rewind(partition, if empties { Seqno::ZERO } else { bound })
    }
}

struct SpyView<'a> {
    store: &'a SpyStore,
    view: Box<dyn View + 'a>,
}

impl View for SpyView<'_> {
    fn high_seqno(&self) -> Seqno {
        self.view.high_seqno()
    }

    fn purge_seqno(&self) -> Seqno {
        self.view.purge_seqno()
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        self.store.change(|seen| {
            seen.scans.push(after.0);
            seen.scanning_threads
                .extend(std::thread::current().name().map(String::from));
        });
        self.store.enter(Call::Scan)?;
        self.view.scan(after, chunk)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        self.view.records()
    }
}

impl Drop for SpyView<'_> {
    fn drop(&mut self) {
        let _ = self.store.enter(Call::CloseView);
        self.store.change(|seen| seen.open_views -= 1);
    }
}
