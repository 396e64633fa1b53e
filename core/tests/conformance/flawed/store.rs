//! The flawed store's commit path, `Store` and `Writer`, and their flaws.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use seqfeed::stores::conformance::{CommitFault, HostRow, PARTITIONS};
use seqfeed::{
    BoxError, Change, Durability, Edit, Limits, Partition, PartitionId, Seqno, Store, Update, View,
    Writer,
};

use super::data::{Data, DataView};
use super::{Flaw, KEY_BYTES, VALUE_BYTES};

#[derive(Default)]
struct FlawedPartition {
    data: Data,
    synced: Data,
    /// What other threads see, if they are shown a write halfway.
    halfway: Option<Data>,
    rewind_points: Vec<Data>,
    /// The last write was a rewind.
    is_rewound: bool,
}

pub struct FlawedStore {
    flaw: Flaw,
    slots: [Mutex<FlawedPartition>; PARTITIONS as usize],
    states: Mutex<BTreeMap<PartitionId, Vec<u8>>>,
    write_lock: Mutex<()>,
    host: ThreadId,
    pub fault: Mutex<Option<CommitFault>>,
    is_in_doubt: Mutex<bool>,
}

impl FlawedStore {
    pub fn new(flaw: Flaw) -> Self {
        Self {
            flaw,
            slots: Default::default(),
            states: Mutex::default(),
            write_lock: Mutex::default(),
            host: thread::current().id(),
            fault: Mutex::default(),
            is_in_doubt: Mutex::default(),
        }
    }

    fn slot(&self, partition: PartitionId) -> MutexGuard<'_, FlawedPartition> {
        self.slots[usize::from(partition)].lock().unwrap()
    }

    fn each_slot(&self, mut change: impl FnMut(&mut FlawedPartition)) {
        (0..PARTITIONS).for_each(|partition| change(&mut self.slot(partition)));
    }

    pub fn write(&self, partition: &Partition, edits: &[Edit<'_>]) -> Result<(), BoxError> {
        let (flaw, id) = (self.flaw, partition.id());
        let _write_lock = (flaw != Flaw::HostTakesNoLock).then(|| self.write_lock.lock().unwrap());
        let mut transaction = partition.begin().inspect_err(|_| {
            if flaw == Flaw::WritesWithoutBegin {
                self.store(id, &[edits[0].at(Seqno(partition.high_seqno().0 + 1))]);
            }
        })?;
        let mut changes = Vec::new();
        for &edit in edits {
            let staged = match flaw {
                Flaw::StagesAnotherValue => Edit::new(edit.op(), edit.key(), b""),
                _ => edit,
            };
            match transaction.stage(staged) {
                Ok(seqno) => changes.push(edit.at(seqno)),
                Err(_) if flaw == Flaw::SkipsARefusedEdit => {}
                Err(refused) => {
                    if flaw == Flaw::CommitsWhatWasStaged {
                        self.store(id, &changes);
                    }
                    return Err(refused.into());
                }
            }
        }
        if flaw == Flaw::PublishesBeforeTheCommit {
            transaction.publish(Durability::Buffered);
            return self.commit(id, &changes);
        }
        match (self.commit(id, &changes), flaw) {
            (Ok(()), Flaw::NeverPublishes) => transaction.abort(),
            (Ok(()), Flaw::PublishesAsSynced) => transaction.publish(Durability::Synced),
            (Ok(()), _) => transaction.publish(Durability::Buffered),
            (Err(_), Flaw::HidesAFailedCommit) => {}
            (Err(cause), Flaw::AbortsInDoubt) => {
                transaction.abort();
                return Err(cause);
            }
            (Err(cause), _) => return Err(cause),
        }
        Ok(())
    }

    pub fn rows(&self) -> Vec<HostRow> {
        let rows = (0..PARTITIONS).flat_map(|partition| self.slot(partition).data.rows.clone());
        rows.map(|((collection, key), value)| (collection, key, value.to_vec()))
            .collect()
    }

    fn commit(&self, partition: PartitionId, changes: &[Change<'_>]) -> Result<(), BoxError> {
        let fault = self.fault.lock().unwrap().take();
        if fault != Some(CommitFault::BeforeCommit) {
            self.store(partition, changes);
        } else if self.flaw == Flaw::FailedCommitKeepsRows {
            let data = &mut self.slot(partition).data;
            let mut written = data.clone();
            written.apply(changes, self.flaw);
            data.rows = written.rows;
        }
        *self.is_in_doubt.lock().unwrap() |= fault.is_some() && self.flaw == Flaw::StaysInDoubt;
        fault.map_or(Ok(()), |_| Err("the disk has failed".into()))
    }

    fn store(&self, partition: PartitionId, changes: &[Change<'_>]) {
        let (mut slot, (first, rest)) = (self.slot(partition), changes.split_at(1));
        slot.data.apply(first, self.flaw);
        slot.halfway = (self.flaw == Flaw::ShowsHalfACommit).then(|| slot.data.clone());
        slot.data.apply(rest, self.flaw);
        let high = slot.data.high;
        drop(slot);
        if self.flaw == Flaw::SharesTheHighSeqno && partition != 0 {
            self.each_slot(|slot| slot.data.high = slot.data.high.max(high));
        }
    }

    pub fn reopened(self) -> Self {
        if self.flaw == Flaw::ReopenForgetsThePurgeSeqno {
            self.each_slot(|slot| slot.data.purged = Seqno::ZERO);
        }
        if self.flaw == Flaw::ReopenLosesRows {
            self.each_slot(|slot| slot.data.rows.clear());
        }
        self
    }

    pub fn crashed(self) -> Self {
        self.each_slot(|slot| {
            let lost = std::mem::replace(&mut slot.data, slot.synced.clone());
            if self.flaw == Flaw::RecordsOutliveACrash {
                slot.data.records = lost.records;
            }
            if self.flaw == Flaw::RowsOutliveACrash {
                slot.data.rows = lost.rows;
            }
            slot.rewind_points.clear();
        });
        *self.is_in_doubt.lock().unwrap() = false;
        if self.flaw == Flaw::SaveIsNotDurable {
            self.states.lock().unwrap().clear();
        }
        self
    }
}

impl Store for FlawedStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(self.states.lock().unwrap().clone().into_iter().collect())
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        let mut saved = self.states.lock().unwrap();
        if self.flaw == Flaw::SaveForgetsOtherStates {
            saved.clear();
        }
        saved.extend(states.iter().cloned());
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        if *self.is_in_doubt.lock().unwrap() {
            return Err("a commit is in doubt".into());
        }
        if self.flaw != Flaw::SyncDoesNothing {
            self.each_slot(|slot| {
                if !(self.flaw == Flaw::SyncMissesARewind && slot.is_rewound) {
                    slot.synced = slot.data.clone();
                }
            });
        }
        Ok(())
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        let thread = thread::current();
        let is_engines = (thread.name()).is_some_and(|name| name.starts_with("seqfeed-"));
        if self.flaw == Flaw::ViewsFailOnEngineThreads && is_engines {
            return Err("this thread has no connection".into());
        }
        let slot = self.slot(partition);
        let halfway = slot.halfway.as_ref().filter(|_| thread.id() != self.host);
        Ok(Box::new(DataView {
            data: halfway.unwrap_or(&slot.data).clone(),
            current: Box::new(move || self.slot(partition).data.clone()),
            last_pushed: Seqno::ZERO,
            flaw: self.flaw,
        }))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        assert!(self.flaw != Flaw::PurgePanics, "no purging here");
        let slot = &mut *self.slot(partition);
        let purged = slot.data.purged;
        let answer = slot.data.purge(through, self.flaw);
        let unreported = Data {
            purged,
            ..slot.data.clone()
        };
        match self.flaw {
            Flaw::RaisesThePurgeSeqnoLate => slot.halfway = Some(unreported),
            Flaw::PurgeSeqnoIsNotDurable => slot.synced = unreported,
            _ => {}
        }
        Ok(answer)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        let mut slot = self.slot(partition);
        let old = std::mem::take(&mut *slot);
        match self.flaw {
            Flaw::ClearFails => return Err("the disk is full".into()),
            Flaw::ClearKeepsThePurgeSeqno => slot.data.purged = old.data.purged,
            Flaw::ClearKeepsRows => slot.data.rows = old.data.rows,
            Flaw::ClearRemovesTheState => _ = self.states.lock().unwrap().remove(&partition),
            _ => {}
        }
        Ok(())
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        let _write_lock = match self.flaw {
            Flaw::HasNoWriter => return Err("there is no writer".into()),
            Flaw::WriterTakesNoLock => None,
            _ => Some(self.write_lock.lock().unwrap()),
        };
        let store = self;
        Ok(Box::new(FlawedWriter { store, _write_lock }))
    }

    fn limits(&self) -> Limits {
        Limits::default()
            .key_bytes(KEY_BYTES)
            .value_bytes(VALUE_BYTES)
    }
}

struct FlawedWriter<'a> {
    store: &'a FlawedStore,
    _write_lock: Option<MutexGuard<'a, ()>>,
}

impl Writer for FlawedWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        let flaw = self.store.flaw;
        for update in updates {
            let slot = &mut *self.store.slot(update.partition);
            let rows = (flaw == Flaw::UpdateWritesNoRows).then(|| slot.data.rows.clone());
            slot.data.apply(&update.changes, flaw);
            if let Some(rows) = rows {
                slot.data.rows = rows;
            }
            slot.halfway = (flaw == Flaw::ShowsChangesBeforeRecords).then(|| Data {
                high: update.high_seqno,
                ..slot.data.clone()
            });
            slot.data.finish(update, flaw);
            slot.is_rewound = false;
            if update.consistent || flaw == Flaw::RewindsIntoASnapshot {
                slot.rewind_points.push(slot.data.clone());
            }
        }
        Ok(())
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        let slot = &mut *self.store.slot(partition);
        slot.rewind_points.retain(|point| point.high <= bound);
        let mut point = slot.rewind_points.last().cloned().unwrap_or_default();
        match self.store.flaw {
            Flaw::RewindOnlyTruncates => {
                slot.data.versions.retain(|&seqno, _| seqno <= point.high);
                point.versions = slot.data.versions.clone();
            }
            Flaw::RewindKeepsRows => point.rows = slot.data.rows.clone(),
            Flaw::RewindHidesAPurge => _ = point.purge(slot.data.purged, Flaw::PurgesSilently),
            Flaw::HalfARewindOutlivesACrash => {
                slot.synced.versions.retain(|&seqno, _| seqno <= point.high);
            }
            _ => {}
        }
        slot.data = point;
        slot.is_rewound = true;
        Ok(())
    }

    fn can_repair(&self) -> bool {
        true
    }

    fn repair(&mut self, keys: &[(u32, Vec<u8>)], update: &Update<'_>) -> Result<bool, BoxError> {
        let (flaw, bound) = (self.store.flaw, update.high_seqno);
        let slot = &mut *self.store.slot(update.partition);
        slot.rewind_points.retain(|point| point.high <= bound);
        match flaw {
            Flaw::RepairOnlyTruncates => slot.data.versions.retain(|&seqno, _| seqno <= bound),
            Flaw::RepairKeepsRows => {
                let rows = slot.data.rows.clone();
                slot.data.forget(keys);
                slot.data.rows = rows;
            }
            _ => slot.data.forget(keys),
        }
        if flaw == Flaw::HalfARepairOutlivesACrash {
            slot.synced.forget(keys);
        }
        if flaw != Flaw::RepairOnlyTruncates {
            slot.data.apply(&update.changes, flaw);
        }
        slot.data.finish(update, flaw);
        Ok(true)
    }
}
