//! The [`Store`] of a simulated node, which injects faults into calls to its [`Disk`]. It also
//! counts calls and open views, for the checks that nothing blocks on the store or leaks a view.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Instant;

use seqfeed::{
    BoxError, Chunk, Maintenance, PartitionId, Scanned, Seqno, Store, Update, View, Writer,
};

use super::disk::{Disk, Image};
use super::state::{Commit, dropped_id};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// The call fails, and does nothing.
    Refuse,
    /// The call takes effect, but returns an error.
    LoseReply,
    /// This call and all later ones fail, as in a crash in the middle of an operation.
    PowerCut,
}

#[derive(Default)]
pub(super) struct Device {
    pub disk: Disk,
    subscribers: BTreeMap<u16, Vec<u8>>,
    /// The next fault, and how many calls succeed before it.
    pub fault: Option<(Fault, usize)>,
    pub has_no_power: bool,
    pub rewind_overshoot: usize,
    pub can_repair: bool,
    /// What the next step of maintenance reports.
    pub maintenance: Option<Maintenance>,
    pub has_reported_stale_rows: bool,
    pub has_repaired_in_part: bool,
    pub calls: u64,
    pub open_views: usize,
}

#[derive(Clone)]
pub(super) struct SimStore(Arc<Mutex<Device>>);

impl SimStore {
    pub fn new(partitions: u16, rewind_overshoot: usize, can_repair: bool) -> Self {
        Self(Arc::new(Mutex::new(Device {
            disk: Disk::new(partitions),
            rewind_overshoot,
            can_repair,
            ..Device::default()
        })))
    }

    pub fn device(&self) -> MutexGuard<'_, Device> {
        // Views are dropped while a failed check unwinds.
        self.0.lock().unwrap_or_else(|poison| poison.into_inner())
    }

    pub fn image(&self, partition: PartitionId) -> Arc<Image> {
        Arc::clone(self.device().disk.file(partition).image())
    }

    fn call<T>(&self, work: impl FnOnce(&mut Device) -> T) -> Result<T, BoxError> {
        let device = &mut *self.device();
        device.calls += 1;
        let due = device.fault.take_if(|(_, calls_left)| *calls_left == 0);
        if let Some((_, calls_left)) = &mut device.fault {
            *calls_left -= 1;
        }
        match due {
            _ if device.has_no_power => {}
            None => return Ok(work(device)),
            Some((Fault::Refuse, _)) => {}
            Some((Fault::LoseReply, _)) => drop(work(device)),
            Some((Fault::PowerCut, _)) => device.has_no_power = true,
        }
        Err("an injected fault".into())
    }
}

impl Store for SimStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.call(|device| {
            let files = (0..).zip(&device.disk.files);
            let states = files.filter_map(|(id, file)| Some((id, file.engine_state.clone()?)));
            states.collect()
        })
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        // Each state is a separate call, since a crash may keep some and not others.
        states.iter().try_for_each(|(id, state)| {
            self.call(|device| device.disk.file(*id).engine_state = Some(state.clone()))
        })
    }

    fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
        self.call(|device| Vec::from_iter(device.subscribers.clone()))
    }

    fn save_subscribers(&self, records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
        records.iter().try_for_each(|(number, record)| {
            self.call(|device| match record {
                Some(record) => _ = device.subscribers.insert(*number, record.clone()),
                None => _ = device.subscribers.remove(number),
            })
        })
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.call(|Device { disk, .. }| {
            (0..disk.files.len() as PartitionId).for_each(|partition| disk.sync(partition));
        })
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        let image = self.call(|device| Arc::clone(device.disk.file(partition).image()))?;
        self.device().open_views += 1;
        Ok(Box::new(SimView { store: self, image }))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.call(|device| device.disk.purge(partition, through))
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.call(|device| {
            device.disk.rewind(partition, Seqno::ZERO, usize::MAX);
            device.disk.sync(partition);
        })
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        self.call(|_| ())?;
        Ok(Box::new(self.clone()))
    }

    fn needs_maintenance(&self) -> bool {
        true
    }

    fn maintain(&self, _: &Waker, _: Instant) -> Result<Maintenance, BoxError> {
        let due = self.device().maintenance.take();
        Ok(due.unwrap_or(Maintenance::Idle(None)))
    }
}

fn commit_of(update: &Update<'_>) -> Commit {
    let dropped = update.collection_changes.iter().filter_map(dropped_id);
    let records =
        (update.records.iter()).map(|(key, record)| (*key, record.as_deref().map(Arc::from)));
    Commit {
        changes: update.changes.iter().map(|&change| change.into()).collect(),
        dropped: dropped.collect(),
        records: records.collect(),
        high: update.high_seqno,
    }
}

impl Writer for SimStore {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        // Each update is a separate call, since only a single update has to be atomic.
        updates.iter().try_for_each(|update| {
            let commit = commit_of(update);
            self.call(|device| (device.disk).commit(update.partition, commit, !update.consistent))
        })
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        self.call(|device| (device.disk).rewind(partition, bound, device.rewind_overshoot))
    }

    fn can_repair(&self) -> bool {
        self.device().can_repair
    }

    fn repair(&mut self, keys: &[(u32, Vec<u8>)], update: &Update<'_>) -> Result<bool, BoxError> {
        self.call(
            |Device {
                 disk,
                 calls,
                 has_repaired_in_part,
                 ..
             }| {
                // A store may decline any repair.
                let accepts = !calls.is_multiple_of(8);
                if accepts {
                    *has_repaired_in_part |= !update.consistent;
                    disk.repair(
                        update.partition,
                        keys,
                        &commit_of(update),
                        !update.consistent,
                    );
                }
                accepts
            },
        )
    }
}

struct SimView<'a> {
    store: &'a SimStore,
    image: Arc<Image>,
}

impl View for SimView<'_> {
    fn high_seqno(&self) -> Seqno {
        self.image.state.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.image.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        self.store.call(|_| ())?;
        let versions = self.image.state.versions.values();
        let mut rest = Vec::from_iter(versions.filter(|version| version.seqno > after));
        rest.sort_unstable_by_key(|version| version.seqno);
        for version in rest {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(version.change());
        }
        Ok(Scanned::All)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        let records = self.image.state.records.iter();
        let records = records.map(|(&key, record)| (key, record.to_vec()));
        self.store.call(|_| records.collect())
    }
}

impl Drop for SimView<'_> {
    fn drop(&mut self) {
        self.store.device().open_views -= 1;
    }
}
