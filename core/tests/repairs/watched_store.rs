//! A store in memory that reports stale keys when a test says so, and notes how its state is saved.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Instant;

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    BoxError, Config, Engine, Maintenance, PartitionId, Role, Seqno, Store, StoreCollection,
    Update, View, Writer,
};

use crate::node::{key, until};

#[derive(Default)]
pub struct WatchedStore {
    store: MemoryStore,
    state: Mutex<Watched>,
}

#[derive(Default)]
struct Watched {
    has_stale_key: bool,
    /// Whether the engine has come back for more work since the last report, and so has taken that.
    is_idle: bool,
    waker: Option<Waker>,
    writers: usize,
    /// For each save of the state, whether the writer was held.
    saves: Vec<bool>,
}

impl WatchedStore {
    pub fn open(role: Role) -> (Arc<Self>, Engine) {
        let (store, config) = (
            Arc::<Self>::default(),
            Config::new().partitions(1).role(role),
        );
        let engine = Engine::open(Arc::clone(&store), config).unwrap();
        (store, engine)
    }

    /// Returns once the engine has the report.
    pub fn report_stale_key(&self) {
        let mut state = self.state.lock().unwrap();
        (state.has_stale_key, state.is_idle) = (true, false);
        state.waker.take().into_iter().for_each(Waker::wake);
        drop(state);
        until(|| self.state.lock().unwrap().is_idle);
    }

    pub fn take_saves(&self) -> Vec<bool> {
        std::mem::take(&mut self.state.lock().unwrap().saves)
    }
}

impl Store for WatchedStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.store.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        let state = &mut *self.state.lock().unwrap();
        state.saves.push(state.writers > 0);
        self.store.save_state(states)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.store.sync()
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        self.store.view(partition)
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.store.purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.store.clear(partition)
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        let writer = self.store.writer()?;
        self.state.lock().unwrap().writers += 1;
        Ok(Box::new(WatchedWriter(self, writer)))
    }

    fn collections(&self) -> Option<Vec<StoreCollection>> {
        Some(Vec::new())
    }

    fn needs_maintenance(&self) -> bool {
        true
    }

    fn maintain(&self, waker: &Waker, _: Instant) -> Result<Maintenance, BoxError> {
        let mut state = self.state.lock().unwrap();
        state.waker = Some(waker.clone());
        state.is_idle = !std::mem::take(&mut state.has_stale_key);
        Ok(match state.is_idle {
            true => Maintenance::Idle(None),
            false => Maintenance::Refetch(0, vec![(0, key(1))]),
        })
    }
}

struct WatchedWriter<'a>(&'a WatchedStore, Box<dyn Writer + 'a>);

impl Writer for WatchedWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        self.1.commit(updates)
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        self.1.rewind(partition, bound)
    }
}

impl Drop for WatchedWriter<'_> {
    fn drop(&mut self) {
        self.0.state.lock().unwrap().writers -= 1;
    }
}
