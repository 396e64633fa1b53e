//! The fast path of a transaction, which `partition::Transaction` calls. An [`Appender`] holds the
//! partition's lease, writes records in place, and then publishes them together. Readers see all of
//! a transaction or none of it. The cases that need another segment are in `rollover`.
//!
//! The parent module defines *lease* and *hole*, and `segment` has the pins and the numbered safety rules.

use super::append_state::AppendState;
use super::head::{LeaseRefused, LogHead, WaitFlags};
use super::pool::SegmentPool;
use super::record;
use super::shared::Log;
use crate::change::{Edit, Entry, EntryKind, KeySet, Op, PartitionId, Seqno};
use crate::sync::Arc;

/// A transaction's hold on the lease. It must end with `publish`, `abort` or `abandon`.
#[derive(Debug)]
#[must_use]
pub(crate) struct Appender<'a> {
    log: &'a Log,
    head: &'a LogHead,
}

/// The log and the head of one partition, so that `begin` needs no lookup.
#[derive(Clone, Debug)]
pub(crate) struct PartitionLog {
    log: Arc<Log>,
    head: Arc<LogHead>,
}

impl PartitionLog {
    pub(crate) fn new(log: &Arc<Log>, partition: PartitionId) -> Self {
        let head = Arc::clone(&log.heads[usize::from(partition)]);
        let log = Arc::clone(log);
        Self { log, head }
    }

    pub(crate) fn partition(&self) -> PartitionId {
        self.head.partition
    }

    /// As [`begin`](Self::begin), with one atomic operation and no call. Returns `None` unless the lease
    /// word is as an earlier transaction found it.
    #[inline(always)]
    pub(crate) fn begin_as_before(&self) -> Option<Appender<'_>> {
        let (log, head) = (&*self.log, &*self.head);
        head.lease_as_before().then_some(Appender { log, head })
    }

    /// Begins one of the host's transactions. It is lock-free, and fails if the partition is fenced.
    pub(crate) fn begin(&self) -> Result<Appender<'_>, LeaseRefused> {
        Appender::begin(&self.log, &self.head, true)
    }
}

impl Log {
    /// Begins one of the engine's own transactions, which the fence does not keep out.
    pub(crate) fn begin_for_engine(
        &self,
        partition: PartitionId,
    ) -> Result<Appender<'_>, LeaseRefused> {
        Appender::begin(self, self.head(partition), false)
    }
}

impl<'a> Appender<'a> {
    fn begin(log: &'a Log, head: &'a LogHead, respect_fence: bool) -> Result<Self, LeaseRefused> {
        let has_pin = head.lease(respect_fence)?;
        let appender = Self { log, head };
        Ok(if has_pin {
            appender
        } else {
            appender.restart()
        })
    }

    /// Forgets the current segment, because the lease word (see `head`) no longer pins it. Either the pool
    /// took the pin, or the log was reset, or the last transaction was a hole or an aborted rollover.
    fn restart(mut self) -> Self {
        let high = self.head.high();
        self.with(|state, _| {
            (state.current, state.offset, state.capacity) = (None, 0, 0);
            (state.staged, state.published) = (high, high);
        });
        self
    }

    #[inline(always)]
    fn with<R>(&mut self, work: impl FnOnce(&mut AppendState, &SegmentPool) -> R) -> R {
        // SAFETY: rule 6: we hold the lease, and `self` is borrowed mutably.
        (self.head.state.0).with_mut(|state| work(unsafe { &mut *state }, &self.log.pool))
    }

    #[inline(always)]
    fn read<R>(&self, read: impl FnOnce(&AppendState) -> R) -> R {
        // SAFETY: rule 6: we hold the lease, and `self` is not borrowed mutably.
        (self.head.state.0).with(|state| read(unsafe { &*state }))
    }

    #[inline(always)]
    pub(crate) fn head(&self) -> &'a LogHead {
        self.head
    }

    #[inline(always)]
    pub(crate) fn partition(&self) -> PartitionId {
        self.head.partition
    }

    /// Returns the last seqno staged, or the last one published if nothing is staged.
    #[inline(always)]
    pub(crate) fn last_seqno(&self) -> Seqno {
        self.read(|state| state.staged)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.read(|state| state.staged == state.published)
    }

    #[inline(always)]
    pub(crate) fn is_locked(&self, collection: u32, key: &[u8]) -> bool {
        self.read(|state| {
            !state.locked_keys.is_empty() && state.locked_keys.contains(collection, key)
        })
    }

    pub(crate) fn locked_keys(&mut self, change: impl FnOnce(&mut KeySet)) {
        self.with(|state, _| change(&mut state.locked_keys));
    }

    /// Makes the transaction a hole that ends at `seqno`.
    pub(crate) fn skip_to(&mut self, seqno: Seqno) {
        let head = self.head;
        self.with(|state, pool| state.skip_to(pool, head, seqno));
    }

    /// Stages `entry`, which must pass its size check and be above [`Self::last_seqno`].
    /// If there is no room for it, the whole transaction becomes a hole.
    #[inline(always)]
    pub(crate) fn push(&mut self, entry: &Entry<'_>) {
        let (log, head) = (self.log, self.head);
        let len = record::encoded_len(entry);
        self.with(
            #[inline(always)]
            |state, _| {
                if len > state.capacity - state.offset {
                    state.make_room(log, head, len);
                }
                state.staged = entry.seqno();
                if let Some(segment) = &state.current {
                    let record = state.offset..state.offset + len;
                    (state.last_record, state.offset) = (record.start, record.end);
                    // SAFETY: we hold the lease, and `offset` is never below the end of the published bytes.
                    unsafe { segment.pin().write(record, entry) };
                }
            },
        );
    }

    /// As [`push`](Self::push), for a change with no metadata. Returns false, with nothing staged, unless
    /// the change is short, the segment has room for it, and no key is locked.
    #[inline(always)]
    pub(crate) fn push_short(&mut self, seqno: Seqno, op: Op, key: &[u8], value: &[u8]) -> bool {
        let entry = Entry::new(Edit::new(op, key, value).at(seqno), EntryKind::Plain);
        record::is_short(key, value)
            && self.with(
                #[inline(always)]
                |state, _| {
                    let record = state.offset..state.offset + record::encoded_len(&entry);
                    let has_room = record.end <= state.capacity && state.locked_keys.is_empty();
                    let Some(segment) = state.current.as_ref().filter(|_| has_room) else {
                        return false;
                    };
                    (state.last_record, state.offset) = (record.start, record.end);
                    state.staged = seqno;
                    // SAFETY: we hold the lease, and `offset` is never below the end of the published bytes.
                    unsafe { segment.pin().write(record, &entry) };
                    true
                },
            )
    }

    /// Lends the appender by value, so that a call which is not inlined leaves this one in registers.
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> Appender<'_> {
        Appender { ..*self }
    }

    /// Shows the staged changes to readers and ends the lease. It is wait-free.
    /// Returns the wait flags that were set. The caller must take them and wake their readers.
    #[inline(always)]
    #[must_use]
    pub(crate) fn publish(mut self, synced: bool) -> WaitFlags {
        let head = self.head;
        if self.read(|state| state.rollover.is_some() || state.staged == state.published) {
            return self.publish_slowly(synced);
        }
        let high = self.with(
            #[inline(always)]
            |state, _| state.end_transaction(),
        );
        head.set_high(high, synced);
        head.release(None, None)
    }

    /// Publishes a transaction that is empty, or that has needed another segment.
    #[cold]
    #[inline(never)]
    fn publish_slowly(mut self, synced: bool) -> WaitFlags {
        let (log, head) = (self.log, self.head);
        // An empty transaction wrote nothing, so it proves nothing about what is synced.
        if self.is_empty() {
            return head.release(None, None);
        }
        let (high, (old_slot, new_slot)) =
            self.with(|state, _| (state.end_transaction(), state.publish_rollover(log, head)));
        head.set_high(high, synced);
        head.release(old_slot, new_slot)
    }

    /// Discards the staged changes and ends the lease.
    pub(crate) fn abort(mut self) {
        let old_slot = self.with(|state, pool| {
            if state.rollover.is_some() {
                // The partition's newest segment is unchanged, and the next writer pins it again.
                return state.unpin_all(pool);
            }
            state.staged = state.published;
            state.offset = (state.current.as_ref()).map_or(0, |last| last.pin().append_offset());
            None
        });
        self.head.release(old_slot, None);
    }

    /// Discards the staged changes, fences the partition, and leaves the lease to recovery.
    pub(crate) fn abandon(mut self) {
        let old_slot = self.with(AppendState::unpin_all);
        self.head.abandon(old_slot);
    }
}

impl AppendState {
    /// Publishes the records in the current segment, and returns the last seqno. At least one must be staged.
    #[inline(always)]
    fn end_transaction(&mut self) -> Seqno {
        let high = self.staged;
        self.published = high;
        if let Some(segment) = &self.current {
            // SAFETY: we hold the lease and staged this record, and `offset` is past it.
            unsafe { segment.pin().end_transaction(self.last_record..self.offset) };
        }
        high
    }
}
