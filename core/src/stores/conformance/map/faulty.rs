//! The wrapper through which every case uses the map under test. It fails on demand, and notes
//! which tables are written to, so that no row is overlooked.

use std::any::Any;
use std::collections::BTreeSet;

use crate::store_api::{BoxError, Limits};
use crate::stores::map::{ApplyError, HISTORY_TABLE, Map, MapSnapshot, WriteBatch};
use crate::sync::{Arc, Mutex, thread};

/// A map whose type can be recovered, for the host's own crash.
pub(super) trait AnyMap: Map + Any {}

impl<M: Map> AnyMap for M {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MapFault {
    NotCommitted,
    InDoubtAndLost,
    InDoubtAndCommitted,
    Snapshot,
    /// Only this fault applies to every thread, since threads share their syncs.
    Sync,
}

#[derive(Clone)]
pub(super) struct FaultyMap(pub(super) Arc<FaultyState>);

pub(super) struct FaultyState {
    pub(super) map: Box<dyn AnyMap>,
    /// Every table but the history's that a batch has named.
    pub(super) tables: Mutex<BTreeSet<String>>,
    fault: Mutex<Option<(MapFault, std::thread::ThreadId)>>,
}

fn injected() -> BoxError {
    "a failure that the conformance suite has injected".into()
}

impl FaultyMap {
    pub(super) fn new(map: Box<dyn AnyMap>, tables: BTreeSet<String>) -> Self {
        let (tables, fault) = (Mutex::new(tables), Mutex::default());
        Self(Arc::new(FaultyState { map, tables, fault }))
    }

    /// Runs `work`, whose calls meet `fault`. Those of the feed's own threads do not.
    pub(super) fn failing<T>(&self, fault: MapFault, work: impl FnOnce() -> T) -> T {
        *self.0.fault.lock() = Some((fault, thread::current().id()));
        let result = work();
        *self.0.fault.lock() = None;
        result
    }

    fn fault(&self) -> Option<MapFault> {
        let (fault, victim) = (*self.0.fault.lock())?;
        (fault == MapFault::Sync || victim == thread::current().id()).then_some(fault)
    }
}

impl Map for FaultyMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        match self.fault() {
            Some(MapFault::Snapshot) => Err(injected()),
            _ => self.0.map.snapshot(),
        }
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let names = batch.tables().map(|(name, _)| name);
        let names = names.filter(|&name| name != HISTORY_TABLE);
        self.0.tables.lock().extend(names.map(str::to_owned));
        match self.fault() {
            Some(MapFault::NotCommitted) => Err(ApplyError::NotCommitted(injected())),
            Some(MapFault::InDoubtAndLost) => Err(injected().into()),
            Some(MapFault::InDoubtAndCommitted) => {
                self.0.map.apply(batch).and(Err(injected().into()))
            }
            _ => self.0.map.apply(batch),
        }
    }

    fn sync(&self) -> Result<(), BoxError> {
        match self.fault() {
            Some(MapFault::Sync) => Err(injected()),
            _ => self.0.map.sync(),
        }
    }

    fn check_table(&self, table: &str) -> Result<(), BoxError> {
        self.0.map.check_table(table)
    }

    fn check_unfed_write(&self, table: &str, key: &[u8], value: &[u8]) -> Result<(), BoxError> {
        self.0.map.check_unfed_write(table, key, value)
    }

    fn is_free(&self, table: &str) -> Result<bool, BoxError> {
        self.0.map.is_free(table)
    }

    fn delete_table(&self, table: &str) -> Result<(), BoxError> {
        self.0.map.delete_table(table)
    }

    fn can_rename_tables(&self) -> bool {
        self.0.map.can_rename_tables()
    }

    fn check_integrity(&self) -> Result<bool, BoxError> {
        self.0.map.check_integrity()
    }

    fn limits(&self) -> Limits {
        self.0.map.limits()
    }
}
