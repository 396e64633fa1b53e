//! A node's store: a `MemoryStore` whose power can be cut after a set number of calls. It records
//! which writes it gains and loses, for the checks.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{BoxError, PartitionId, Seqno, Store, Update, View, Writer};

use super::writes::{WriteId, id_in};

pub type WriteIds = BTreeSet<WriteId>;

/// The writes that one partition holds.
#[derive(Clone, Debug, Default)]
pub struct HeldWrites {
    pub values: WriteIds,
    pub prepares: WriteIds,
}

impl HeldWrites {
    pub fn all(&self) -> WriteIds {
        &self.values | &self.prepares
    }
}

/// A rewind, with what the partition held before it.
pub struct Rewind {
    pub partition: PartitionId,
    pub before: HeldWrites,
}

/// The faults injected into a disk, and the history that the checks need.
#[derive(Default)]
pub struct DiskMonitor {
    /// How many more calls succeed before the power is cut.
    pub calls_left: Option<usize>,
    pub rewinds: Vec<Rewind>,
    /// Every write that the disk has held since it was opened.
    pub ever_held: WriteIds,
    /// The writes that the engine passed to `on_discard` before a rollback.
    pub handed_over: WriteIds,
    /// The host cannot save what a rollback discards.
    pub is_full: bool,
    /// Every rewind empties the partition, as a store may.
    pub rewinds_to_zero: bool,
}

#[derive(Clone, Default)]
pub struct Disk {
    pub store: MemoryStore,
    monitor: Arc<Mutex<DiskMonitor>>,
}

impl Disk {
    /// Copies what a crash at this moment would keep.
    pub fn synced_copy(&self) -> Self {
        Self {
            store: self.store.after_crash(),
            monitor: Arc::default(),
        }
    }

    pub fn monitor(&self) -> MutexGuard<'_, DiskMonitor> {
        self.monitor.lock().unwrap()
    }

    pub fn is_new(&self) -> bool {
        self.store.load_state().unwrap().is_empty()
    }

    pub fn has_no_power(&self) -> bool {
        self.monitor().calls_left == Some(0)
    }

    pub fn held(&self, partition: PartitionId) -> HeldWrites {
        let mut held = HeldWrites::default();
        (self.store).for_each(partition, |change| held.values.extend(id_in(change.key())));
        let records = self.store.view(partition).unwrap().records().unwrap();
        let prepares = records.iter().filter(|(key, _)| *key > 0);
        held.prepares
            .extend(prepares.filter_map(|(_, record)| id_in(record)));
        held
    }

    fn check_power(&self) -> Result<(), BoxError> {
        match &mut self.monitor().calls_left {
            Some(0) => return Err("the power is off".into()),
            Some(calls) => *calls -= 1,
            None => {}
        }
        Ok(())
    }
}

impl Store for Disk {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.store.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        // States are saved one at a time, since a crash may keep some and not others.
        (states.chunks(1)).try_for_each(|state| {
            self.check_power()
                .and_then(|()| self.store.save_state(state))
        })
    }

    fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
        self.store.load_subscribers()
    }

    fn save_subscribers(&self, records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
        (records.chunks(1)).try_for_each(|record| {
            self.check_power()
                .and_then(|()| self.store.save_subscribers(record))
        })
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.check_power()?;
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
        Ok(Box::new(self.clone()))
    }
}

impl Writer for Disk {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        self.check_power()?;
        for update in updates {
            let records = update.records.iter().filter(|(key, _)| *key > 0);
            let prepares = records.filter_map(|(_, record)| record.as_deref());
            let keys = update.changes.iter().map(|change| change.key());
            (self.monitor().ever_held).extend(keys.chain(prepares).filter_map(id_in));
        }
        self.store.writer()?.commit(updates)
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        self.check_power()?;
        let before = self.held(partition);
        self.monitor().rewinds.push(Rewind { partition, before });
        let bound = Some(bound).filter(|_| !self.monitor().rewinds_to_zero);
        (self.store.writer()?).rewind(partition, bound.unwrap_or_default())
    }
}
