//! What the readers, the writers and the compactor of one history share.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};

use super::catalog::Catalog;
use super::error::{FileError, TableError};
use super::index::{Directory, RunCursor};
use super::interface::Map;
use super::journal;
use super::manifest::IndexRun;
use super::options::HistoryOptions;
use super::rows::RowReader;
use super::tail::Tail;
use crate::change::PartitionId;
use crate::cluster::Role;
use crate::partition::{Partition, Partitioner};
use crate::sync::{Arc, ArcSwap, Counter, Mutex, OnceLock};

/// Two tails are kept, so that a reader whose snapshot is from before the last flush finds its own.
const CACHED_TAILS: usize = 2;

pub(super) struct History {
    pub(super) map: Arc<dyn Map>,
    pub(super) options: HistoryOptions,
    pub(super) partitions: u16,
    /// This is drawn at each attach, and is in the key of each journal row since.
    pub(super) owner: u32,
    /// As it was last committed. Only the holder of the write lock replaces it.
    pub(super) catalog: ArcSwap<Catalog>,
    /// The engine's partitions, once it is open. Until then the compactor purges no tombstones.
    pub(super) handles: OnceLock<Box<[Partition]>>,
    /// The total weight of the journal rows that have not been flushed. `journal::weight` defines that.
    pub(super) backlog: Counter,
    /// Oldest first.
    tails: Mutex<VecDeque<Arc<Tail>>>,
    directories: Mutex<BTreeMap<u64, Arc<Directory>>>,
}

impl History {
    pub(super) fn new(map: Arc<dyn Map>, options: HistoryOptions, partitions: u16) -> Self {
        Self {
            map,
            options,
            partitions,
            owner: RandomState::new().hash_one(()) as u32,
            catalog: ArcSwap::new(Arc::default()),
            handles: OnceLock::new(),
            backlog: Counter::default(),
            tails: Mutex::default(),
            directories: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn partitioner(&self) -> Partitioner {
        let (rule, count) = (self.options.partition_rule, self.partitions);
        Partitioner { rule, count }
    }

    /// Runs `read` on a new snapshot.
    pub(super) fn read<T, E: From<FileError>>(
        &self,
        read: impl FnOnce(RowReader<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        read(RowReader(
            &*self.map.snapshot().map_err(FileError::database)?,
        ))
    }

    /// Asks the map about a table. An adapter's own error passes through as it is.
    pub(super) fn check_table(&self, name: &str) -> Result<(), TableError> {
        let table = name.to_owned();
        self.map.check_table(name).map_err(|cause| {
            let refused = |cause| TableError::Refused { table, cause };
            cause.downcast().map_or_else(refused, |own| *own)
        })
    }

    /// The first journal row that a snapshot lacks. It fails on a snapshot that this feed did not write,
    /// whose rows must not get into the caches.
    pub(super) fn end_row(&self, reader: RowReader<'_>) -> Result<u64, FileError> {
        let last = journal::last_key(reader)?;
        (last.owner() == self.owner)
            .then(|| last.number().saturating_add(1))
            .ok_or(FileError::NotOwner)
    }

    pub(super) fn handles(&self) -> &[Partition] {
        self.handles.get().map_or(&[], |handles| handles)
    }

    /// `None` if the partition is out of service, or the engine is not open yet.
    pub(super) fn role(&self, partition: PartitionId) -> Option<Role> {
        self.handles().get(usize::from(partition))?.role()
    }

    /// The tail that starts at `first_row`. It may have yet to [catch up](Tail::catch_up).
    pub(super) fn tail(&self, first_row: u64) -> Arc<Tail> {
        let mut tails = self.tails.lock();
        let place = tails.partition_point(|tail| tail.first_row < first_row);
        if let Some(tail) = tails.get(place).filter(|tail| tail.first_row == first_row) {
            return Arc::clone(tail);
        }
        let tail = Arc::new(Tail::new(first_row, self.partitions));
        tails.insert(place, Arc::clone(&tail));
        if tails.len() > CACHED_TAILS {
            tails.pop_front();
        }
        tail
    }

    /// A cursor for each of `runs`, which the snapshot must have.
    pub(super) fn cursors(
        &self,
        reader: RowReader<'_>,
        runs: &[IndexRun],
    ) -> Result<Vec<RunCursor>, FileError> {
        let cursor = |run: &IndexRun| {
            let cached = self.directories.lock().get(&run.id).cloned();
            if let Some(directory) = cached {
                return Ok(RunCursor::new(directory));
            }
            let directory = Arc::new(Directory::read(reader, run.id)?);
            self.directories
                .lock()
                .insert(run.id, Arc::clone(&directory));
            Ok(RunCursor::new(directory))
        };
        runs.iter().map(cursor).collect()
    }

    /// Frees what is cached of flushes before the last, and of runs other than `runs`.
    pub(super) fn trim_caches(&self, previous_first_row: u64, runs: &[IndexRun]) {
        self.tails
            .lock()
            .retain(|tail| tail.first_row >= previous_first_row);
        self.directories
            .lock()
            .retain(|id, _| runs.iter().any(|run| run.id == *id));
    }
}
