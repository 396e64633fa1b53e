//! Starting synchronous writes on an active partition, for the host. Each is stored as a prepare,
//! which locks its key until `resolve` commits or aborts it. A transaction has one for each key.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::fmt;

use super::engine_write::{EngineWrite, PendingUpdate, WriteState};
use super::error::{PrepareError, StageError};
use super::ordered_keys::{KeyOrder, OrderedKeys};
use super::resolve::seqno_after;
use super::table::PartitionTable;
use crate::change::{
    DurabilityLevel, Edit, Entry, EntryKind, KeySet, Op, Part, PartitionId, Seqno,
};
use crate::durability::{PrepareWaiter, Requirement, SyncWrite};
use crate::engine_records::{MAX_OPEN_PREPARE_BYTES, MAX_OPEN_PREPARES};
use crate::ready::oneshot;
use crate::store_api::{HostBox, Store, StoreError, Writer, call_host};
use crate::sync::MutexGuard;

/// Synchronous writes and transactions that start with one commit of the store. Each has its own
/// outcome.
///
/// This holds the host's write lock, so nothing else writes meanwhile: a key that the host reads
/// from its store now, to check a condition, is unchanged when [`add`](Self::add) accepts it.
/// Dropping it starts none of the writes.
///
/// Until it is committed or dropped, its thread must not begin a transaction, wait for a
/// [`SyncWrite`], or call a method of the engine that blocks on the store: that deadlocks.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::{DurabilityLevel, Edit, Topology};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// engine.set_topology(0, Topology::new(["this node"])?)?;
///
/// let mut prepares = engine.begin_prepares()?;
/// // No other writer can take the seat between this check and the commit.
/// assert_eq!(store.get(0, b"seat:7"), None);
/// let edits = [Edit::put(b"seat:7", b"ada"), Edit::put(b"ada", b"seat:7")];
/// let booking = prepares.add_transaction(0, &edits, DurabilityLevel::Majority)?;
/// prepares.commit()?;
///
/// booking.wait()?;
/// assert_eq!(store.get(0, b"seat:7").unwrap(), b"ada");
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[must_use = "the writes start at `commit`"]
pub struct Prepares<'a> {
    /// Declared first, so that the leases are dropped before the write locks.
    staged: BTreeMap<PartitionId, StagedPrepares<'a>>,
    /// The open and the staged keys of each collection that has a [`KeyOrder`], once it is written to.
    ordered: BTreeMap<u32, OrderedKeys>,
    write: EngineWrite<'a>,
}

struct StagedPrepares<'a> {
    update: PendingUpdate<'a>,
    keys: KeySet,
    bytes: usize,
}

/// The engine's write lock. A host's transaction that may turn into [`Prepares`] takes it before the
/// host's own, since by then the writer thread could hold it and be waiting for that.
pub(crate) struct EngineLock<'a> {
    write_states: MutexGuard<'a, Vec<WriteState>>,
    table: &'a PartitionTable,
    store: &'a dyn Store,
}

impl<'a> EngineLock<'a> {
    /// Blocks while the engine is writing.
    pub(crate) fn take(table: &'a PartitionTable, store: &'a dyn Store) -> Self {
        Self {
            write_states: table.write_lock.lock(),
            table,
            store,
        }
    }

    /// The answer cannot change while the lock is held.
    pub(crate) fn allows_a_majority(&self, partition: PartitionId) -> bool {
        (self.table.replication(partition).lock().quorum).allows_a_majority()
    }

    /// The keys of a collection that have a synchronous write open, in any partition.
    #[cfg(feature = "redb")]
    pub(crate) fn locked_keys(&self, collection: u32, order: KeyOrder) -> OrderedKeys {
        OrderedKeys::prepared(&self.write_states, collection, order)
    }

    /// `writer` is the host's write lock. The caller must hold no lease.
    pub(crate) fn into_prepares(self, writer: Box<dyn Writer + 'a>) -> Prepares<'a> {
        let write = EngineWrite {
            writer: HostBox::new(writer),
            write_states: self.write_states,
            table: self.table,
            store: self.store,
        };
        Prepares::new(write)
    }
}

impl<'a> Prepares<'a> {
    pub(crate) fn begin(
        table: &'a PartitionTable,
        store: &'a dyn Store,
    ) -> Result<Self, StoreError> {
        EngineWrite::begin(table, store).map(Self::new)
    }

    fn new(write: EngineWrite<'a>) -> Self {
        Self {
            staged: BTreeMap::new(),
            ordered: BTreeMap::new(),
            write,
        }
    }

    /// Stages a write. Takes a lock that is only ever held briefly, and blocks while the store
    /// [checks](Writer::check_prepare) it. The write makes progress only after the commit.
    ///
    /// An edit with no CAS gets the prepare's seqno as one, and an expiry becomes a deletion.
    ///
    /// # Errors
    ///
    /// If the partition is not active, its topology allows no majority, it has too many writes
    /// open, or the edit is refused. The other writes are not affected.
    pub fn add(
        &mut self,
        partition: PartitionId,
        edit: Edit<'_>,
        requirement: impl Into<Requirement>,
    ) -> Result<SyncWrite, PrepareError> {
        self.add_transaction(partition, &[edit], requirement)
    }

    /// As [`add`](Self::add), for edits that every copy commits together or not at all. Only a key's
    /// last edit counts. With no edit, the transaction has committed already, at seqno zero.
    ///
    /// A replica counts towards the majority of several keys only if it is seqfeed's own.
    ///
    /// # Errors
    ///
    /// As there, or if the transaction is [too large](PrepareError::TransactionTooLarge). None of its
    /// edits has been staged then.
    pub fn add_transaction(
        &mut self,
        partition: PartitionId,
        edits: &[Edit<'_>],
        requirement: impl Into<Requirement>,
    ) -> Result<SyncWrite, PrepareError> {
        let Requirement { mut level, timeout } = requirement.into();
        let table = self.write.table;
        // A coordinator believes a copy that has crashed, so a copy counts only once it has synced.
        if table.is_coordinated() {
            level = DurabilityLevel::PersistOnMajority;
        }
        table.check(partition)?;
        table.active_epoch(partition)?;
        let edits = last_edits(edits);
        (edits.iter()).try_for_each(|edit| table.check_edit(partition, edit))?;
        let bytes: usize = (edits.iter())
            .map(|edit| edit.key.len() + edit.value.len())
            .sum();
        if edits.len() > MAX_OPEN_PREPARES || bytes > MAX_OPEN_PREPARE_BYTES {
            return Err(PrepareError::TransactionTooLarge);
        }
        let replication = table.replication(partition);
        if !replication.lock().quorum.allows_a_majority() {
            return Err(PrepareError::Impossible);
        }
        call_host(|| self.write.writer.check_prepare(partition, &edits)).map_err(|error| {
            match error {
                StoreError::Failed(cause) => PrepareError::Refused(cause),
                error => error.into(),
            }
        })?;
        if edits.iter().any(|edit| self.has_equal_key(edit)) {
            return Err(StageError::SyncWriteInProgress.into());
        }
        let staged = match self.staged.entry(partition) {
            Occupied(staged) => staged.into_mut(),
            Vacant(slot) => slot.insert(StagedPrepares {
                update: self.write.update(partition)?,
                keys: KeySet::default(),
                bytes: 0,
            }),
        };
        let engine_records = &self.write.write_state(partition).engine_records;
        let is_locked = |edit: &Edit<'_>| {
            let has_key = |keys: &KeySet| keys.contains(edit.metadata.collection, edit.key);
            has_key(engine_records.prepared_keys()) || has_key(&staged.keys)
        };
        if edits.iter().any(is_locked) {
            return Err(StageError::SyncWriteInProgress.into());
        }
        let (count, bytes) = (edits.len(), staged.bytes + bytes);
        if !engine_records.has_room_for_prepares(staged.update.waiters.len() + count, bytes, 1) {
            return Err(PrepareError::TooMany);
        }
        let (seqno, last) = (Seqno::MAX, staged.update.high);
        seqno_after(last, count).ok_or(StageError::SeqnoOutOfOrder { seqno, last })?;

        staged.bytes = bytes;
        let mut write = None;
        for (index, mut edit) in edits.into_iter().enumerate() {
            staged.keys.insert(edit.metadata.collection, edit.key);
            if let Some(keys) = self.ordered.get_mut(&edit.metadata.collection) {
                keys.insert(edit.key);
            }
            staged.update.add(|seqno| {
                // DCP has no prepare without a CAS, and none that expires a key.
                if edit.metadata.cas == 0 {
                    edit.metadata.cas = seqno.0;
                }
                if edit.op == Op::Expire {
                    edit.op = Op::Delete;
                }
                let kind = EntryKind::Prepare(level, Part::of(index, count));
                Entry::new(edit.at(seqno), kind)
            });
            // A prepare with no waiter would count as inherited. The host listens only to the last.
            let (sender, receiver) = oneshot();
            (staged.update.waiters).push_back(PrepareWaiter { sender, timeout });
            write = Some(SyncWrite::new(staged.update.high, receiver));
        }
        Ok(write.unwrap_or_else(SyncWrite::empty))
    }

    /// Whether a key that the table's type takes for the edit's is open or staged, in any partition.
    /// The store must have checked the edit.
    fn has_equal_key(&mut self, edit: &Edit<'_>) -> bool {
        let (collection, states) = (edit.metadata.collection, &self.write.write_states);
        let schema = self.write.table.schema.get();
        let order =
            schema.and_then(|schema| schema.tables.load().key_orders.get(&collection).copied());
        order.is_some_and(|order: KeyOrder| {
            let prepared = || OrderedKeys::prepared(states, collection, order);
            let keys = self.ordered.entry(collection).or_insert_with(prepared);
            keys.get(edit.key).is_some()
        })
    }

    /// Starts the writes. Blocks while the store commits their prepares, but not for any replica.
    ///
    /// # Errors
    ///
    /// If the store fails. The writes may still take effect.
    pub fn commit(mut self) -> Result<(), StoreError> {
        let updates = self.staged.into_values().map(|staged| staged.update);
        let updates = updates
            .filter(|update| !update.records.is_empty())
            .collect();
        self.write.commit(updates).map(drop)
    }
}

/// Returns each key's last edit, in order. It stops once those are too many for one transaction.
fn last_edits<'e>(edits: &[Edit<'e>]) -> Vec<Edit<'e>> {
    let mut seen = foldhash::HashSet::default();
    let newest_first = edits.iter().rev().copied();
    let last = newest_first.filter(|edit| seen.insert((edit.metadata.collection, edit.key)));
    let mut last = Vec::from_iter(last.take(MAX_OPEN_PREPARES + 1));
    last.reverse();
    last
}

impl fmt::Debug for Prepares<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepares")
            .field("partitions", &self.staged.len())
            .finish_non_exhaustive()
    }
}
