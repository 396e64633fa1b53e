//! A transaction on one partition: the host's hot path, which `engine_write` uses too.
//!
//! A transaction holds the partition's lease, the sole right to append to its log. It takes no
//! lock, and never calls the store.

use std::fmt;

use super::epoch::EpochStatus;
use super::error::{StageError, Unavailable};
use super::table::PartitionTable;
use crate::change::{Edit, Entry, EntryKind, KeySet, Op, PartitionId, Seqno};
use crate::log::{Appender, PartitionLog, WaitFlags};
use crate::sync::{note, switch_point};

/// Whether a commit will survive a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The commit will survive, and so will every earlier commit to its partition.
    Synced,
    /// The commit is not durable yet. The host reports its sync through a [`super::SyncPoint`].
    Buffered,
}

/// Changes to one partition, which subscribers get together or not at all.
///
/// Stage each change to learn its seqno, commit them in the store, and then report the outcome:
///
/// | the store's commit | call |
/// |---|---|
/// | happened | [`publish`](Self::publish) |
/// | did not happen | [`abort`](Self::abort) |
/// | may have happened | nothing: drop the transaction |
///
/// A drop with changes staged fences the partition while the engine asks the store what it holds.
/// The drop does not wait for that; [`wait_for_recovery`](crate::Partition::wait_for_recovery)
/// does. A `?` before the commit is such a drop, which
/// [`Partition::transact`](crate::Partition::transact) avoids.
///
/// No method waits for a subscriber, calls the store, or fails for want of memory.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::{Durability, Edit, Seqno};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # let partition = engine.partition(0)?;
/// let mut txn = partition.begin()?;
/// txn.put(b"tea", b"1")?;
/// txn.abort();
/// assert_eq!(partition.high_seqno(), Seqno::ZERO);
///
/// let mut txn = partition.begin()?;
/// let seqno = txn.put(b"tea", b"2")?;
/// store.commit(0, &[Edit::put(b"tea", b"2").at(seqno)], Durability::Synced);
/// txn.publish(Durability::Synced);
/// assert_eq!(partition.high_seqno(), Seqno(1));
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[must_use = "a transaction that is dropped unresolved sends its partition into recovery"]
pub struct Transaction<'a> {
    /// `None` once the transaction is resolved, which consumes it.
    appender: Option<Appender<'a>>,
    table: &'a PartitionTable,
}

const UNRESOLVED: &str = "only a method that consumes the transaction resolves it";

impl<'a> Transaction<'a> {
    #[inline(always)]
    pub(super) fn begin(
        table: &'a PartitionTable,
        log: &'a PartitionLog,
    ) -> Result<Self, Unavailable> {
        note(|| "calls `begin`");
        let appender = Some(match log.begin_as_before() {
            Some(appender) => appender,
            None => begin_slowly(table, log)?,
        });
        Ok(Self { appender, table })
    }

    /// Stages a new value for `key`, and returns its seqno. Lock-free.
    ///
    /// # Errors
    ///
    /// If the key or the value is too long, or the key has a synchronous write open.
    #[inline(always)]
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<Seqno, StageError> {
        self.stage_plain(Op::Put, key, value)
    }

    /// Stages the deletion of `key`, and returns its seqno. Lock-free.
    ///
    /// # Errors
    ///
    /// If the key is too long, or has a synchronous write open.
    pub fn delete(&mut self, key: &[u8]) -> Result<Seqno, StageError> {
        self.stage_plain(Op::Delete, key, &[])
    }

    /// Stages the expiry of `key`, and returns its seqno. Lock-free.
    ///
    /// # Errors
    ///
    /// If the key is too long, or has a synchronous write open.
    pub fn expire(&mut self, key: &[u8]) -> Result<Seqno, StageError> {
        self.stage_plain(Op::Expire, key, &[])
    }

    /// Only a short change is staged inline. Any call on that path, even one that is never made, has
    /// the compiler keep the arguments in memory.
    #[inline(always)]
    fn stage_plain(&mut self, op: Op, key: &[u8], value: &[u8]) -> Result<Seqno, StageError> {
        let (table, appender) = (self.table, self.appender.as_mut().expect(UNRESOLVED));
        let seqno = Seqno(appender.last_seqno().0 + 1);
        let limits = &table.limits;
        // An empty key is never short, so the store's rule for it needs no check here.
        let fits = key.len() <= limits.key_bytes && value.len() <= limits.value_bytes;
        if !(fits && seqno != Seqno::MAX && appender.push_short(seqno, op, key, value)) {
            stage_slowly(table, appender.reborrow(), op, key, value)?;
        }
        Ok(seqno)
    }

    /// Stages any edit, with its metadata, and returns its seqno. Lock-free.
    ///
    /// # Errors
    ///
    /// As [`put`](Self::put), or if its collection is reserved, has been dropped, or is
    /// [unknown](StageError::UnknownCollection).
    #[inline(always)]
    pub fn stage(&mut self, edit: Edit<'_>) -> Result<Seqno, StageError> {
        // No change has the highest seqno, so this cannot overflow.
        let seqno = Seqno(self.last_seqno().0 + 1);
        self.stage_at(seqno, edit).map(|()| seqno)
    }

    /// Stages an edit at a seqno of the host's choosing. Gaps are allowed. Lock-free.
    ///
    /// # Errors
    ///
    /// As [`stage`](Self::stage), or if the seqno is not above the last.
    #[inline(always)]
    pub fn stage_at(&mut self, seqno: Seqno, edit: Edit<'_>) -> Result<(), StageError> {
        stage(self.table, self.appender(), seqno, edit)
    }

    /// Whether `key` has a synchronous write open, so that no edit of it can be staged. Wait-free.
    pub fn is_locked(&self, collection: u32, key: &[u8]) -> bool {
        let appender = self.appender.as_ref().expect(UNRESOLVED);
        appender.is_locked(collection, key)
    }

    /// The last seqno staged, or the partition's high seqno if there is none. Wait-free.
    #[inline]
    pub fn last_seqno(&self) -> Seqno {
        self.appender.as_ref().expect(UNRESOLVED).last_seqno()
    }

    /// Reports that the store has committed the changes, and shows them to subscribers.
    ///
    /// Wait-free unless a subscriber has caught up and asked to be woken. Then it is lock-free,
    /// and calls that subscriber's waker, which for a parked thread is a system call.
    #[inline(always)]
    pub fn publish(mut self, durability: Durability) {
        let appender = self.appender.take().expect(UNRESOLVED);
        let head = appender.head();
        let (synced, due) = match durability {
            Durability::Synced => (true, WaitFlags::BOTH),
            Durability::Buffered => (false, WaitFlags::PUBLISHED),
        };
        let last = || appender.last_seqno();
        note(|| format!("calls `publish` for seqno {} as {durability:?}", last()));
        if appender.publish(synced).overlaps(due) {
            // WAKE: a reader had caught up, and may be asleep. Models: `publish_vs_sleep`.
            self.table.listeners.wake_armed(head.partition(), due);
        }
        switch_point();
    }

    /// Reports that the store has not committed the changes and never will. Their seqnos will be
    /// used again. Wait-free.
    pub fn abort(mut self) {
        self.appender.take().expect(UNRESOLVED).abort();
    }
}

/// For the engine's own writes.
impl<'a> Transaction<'a> {
    pub(super) fn begin_own(
        table: &'a PartitionTable,
        partition: PartitionId,
    ) -> Result<Self, Unavailable> {
        let appender = table.log.begin_for_engine(partition);
        let appender = Some(appender.map_err(|refused| table.unavailable(partition, refused))?);
        Ok(Self { appender, table })
    }

    #[inline(always)]
    fn appender(&mut self) -> &mut Appender<'a> {
        self.appender.as_mut().expect(UNRESOLVED)
    }

    pub(super) fn push(&mut self, entry: &Entry<'_>) {
        self.appender().push(entry);
    }

    pub(super) fn skip_to(&mut self, seqno: Seqno) {
        self.appender().skip_to(seqno);
    }

    pub(super) fn locked_keys(&mut self, change: impl FnOnce(&mut KeySet)) {
        self.appender().locked_keys(change);
    }

    /// Starts recovery, even though nothing is staged.
    pub(super) fn abandon(mut self) {
        start_recovery(self.table, self.appender.take().expect(UNRESOLVED));
    }
}

#[cold]
#[inline(never)]
fn begin_slowly<'a>(
    table: &PartitionTable,
    log: &'a PartitionLog,
) -> Result<Appender<'a>, Unavailable> {
    (log.begin()).map_err(|refused| table.unavailable(log.partition(), refused))
}

/// Stages a change with no metadata that [`Appender::push_short`] has not taken.
#[cold]
#[inline(never)]
fn stage_slowly(
    table: &PartitionTable,
    mut appender: Appender<'_>,
    op: Op,
    key: &[u8],
    value: &[u8],
) -> Result<(), StageError> {
    let seqno = Seqno(appender.last_seqno().0 + 1);
    stage(table, &mut appender, seqno, Edit::new(op, key, value))
}

#[inline(always)]
fn stage(
    table: &PartitionTable,
    appender: &mut Appender<'_>,
    seqno: Seqno,
    edit: Edit<'_>,
) -> Result<(), StageError> {
    table.check_edit(appender.partition(), &edit)?;
    let last = appender.last_seqno();
    if seqno <= last || seqno == Seqno::MAX {
        return Err(StageError::SeqnoOutOfOrder { seqno, last });
    }
    if appender.is_locked(edit.metadata.collection, edit.key) {
        return Err(StageError::SyncWriteInProgress);
    }
    appender.push(&Entry::new(edit.at(seqno), EntryKind::Plain));
    Ok(())
}

impl Drop for Transaction<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(appender) = self.appender.take() {
            drop_unresolved(self.table, appender);
        }
    }
}

#[cold]
fn drop_unresolved(table: &PartitionTable, appender: Appender<'_>) {
    if appender.is_empty() {
        return appender.abort();
    }
    start_recovery(table, appender);
}

fn start_recovery(table: &PartitionTable, appender: Appender<'_>) {
    let partition = appender.partition();
    let epoch = table.epoch(partition);
    // A partition that has failed meanwhile stays fenced until it is reopened.
    if !matches!(epoch.status, EpochStatus::Fenced(_)) {
        table.set_epoch(partition, epoch.with_status(EpochStatus::Recovering));
    }
    appender.abandon();
    // WAKE: the writer thread does the recovery. Models: `dropped_transaction_recovers`.
    table.writer_queue.notify(partition);
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let partition = self.appender.as_ref().map(Appender::partition);
        f.debug_struct("Transaction")
            .field("partition", &partition)
            .field("last_seqno", &self.last_seqno())
            .finish_non_exhaustive()
    }
}
