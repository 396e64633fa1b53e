//! The group fsync, which raises the durable watermarks.
//!
//! Syncs run one at a time, in numbered *rounds*. A commit needs the first round that starts after
//! it. Whoever finds none running leads the next, for all who wait.
//!
//! fjall takes no commit during a sync, so a group cannot gather behind one. A committer therefore
//! lets the writers that are in line go first, for a bounded time.

use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crate::change::PartitionId;
use crate::partition::Partition;
use crate::ready::block_on;
use crate::stores::adapter::leases::{Unsynced, report};
use crate::sync::{Mutex, MutexGuard};

/// How well commits share their syncs. See [`FjallFeed::sync_stats`](super::FjallFeed::sync_stats).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyncStats {
    /// The syncs that the feed has started since it was attached.
    pub syncs: u64,
    /// The threads that hold a transaction, or wait to begin one.
    pub writers_in_line: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Round(u64);

#[derive(Default)]
struct State {
    started: Round,
    succeeded: Round,
    is_syncing: bool,
    writers_in_line: usize,
    unsynced: Unsynced,
    /// At most one for each waiting thread.
    sleepers: Vec<Waker>,
}

fn wake_all(mut state: MutexGuard<'_, State>) {
    let sleepers = std::mem::take(&mut state.sleepers);
    drop(state);
    sleepers.into_iter().for_each(Waker::wake);
}

#[derive(Default)]
pub(super) struct Group(Mutex<State>);

impl Group {
    /// Call before waiting for the writers' lock.
    pub(super) fn get_in_line(&self) -> InLine<'_> {
        self.0.lock().writers_in_line += 1;
        InLine(self)
    }

    /// Notes what has been published as buffered, and returns the round that will cover it and
    /// every other commit so far.
    pub(super) fn next_round(&self, written: impl IntoIterator<Item = PartitionId>) -> Round {
        let mut state = self.0.lock();
        state.unsynced.extend(written);
        Round(state.started.0 + 1)
    }

    /// Blocks until `round` or a later one has succeeded, and may lead it by calling `fsync`.
    /// For up to `window`, it starts none while writers are in line.
    ///
    /// If a leader fails, each of the others leads in turn, and so gets the error for itself.
    pub(super) fn wait_for(
        &self,
        round: Round,
        window: Duration,
        partitions: &[Partition],
        fsync: impl FnOnce() -> fjall::Result<()>,
    ) -> fjall::Result<()> {
        let window_ends = Instant::now().checked_add(window);
        let turn = block_on(window_ends, |waker| self.poll_turn(round, 0, waker))
            .or_else(|| block_on(None, |waker| self.poll_turn(round, usize::MAX, waker)));
        let Some(mut lead) = turn.flatten() else {
            return Ok(());
        };
        // Taken before the sync, so they cover nothing that it might miss.
        let points = Vec::from_iter(self.0.lock().unsynced.take(partitions));
        report(points, fsync())?;
        lead.has_succeeded = true;
        Ok(())
    }

    /// `None` if the round is over. It leads with no more than `most_in_line` writers in line.
    fn poll_turn(
        &self,
        round: Round,
        most_in_line: usize,
        waker: &Waker,
    ) -> Poll<Option<Lead<'_>>> {
        let mut state = self.0.lock();
        if state.succeeded >= round {
            return Poll::Ready(None);
        }
        if state.is_syncing || state.writers_in_line > most_in_line {
            if !state.sleepers.iter().any(|other| other.will_wake(waker)) {
                state.sleepers.push(waker.clone());
            }
            return Poll::Pending;
        }
        state.is_syncing = true;
        state.started.0 += 1;
        Poll::Ready(Some(Lead {
            group: self,
            has_succeeded: false,
        }))
    }

    pub(super) fn stats(&self) -> SyncStats {
        let state = self.0.lock();
        SyncStats {
            syncs: state.started.0,
            writers_in_line: state.writers_in_line,
        }
    }
}

/// A writer's place in the line, until its transaction is over.
pub(super) struct InLine<'a>(&'a Group);

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.writers_in_line -= 1;
        if state.writers_in_line == 0 && !state.is_syncing {
            wake_all(state);
        }
    }
}

/// The round that is running. A drop ends it, even in a panic.
struct Lead<'a> {
    group: &'a Group,
    has_succeeded: bool,
}

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        let mut state = self.group.0.lock();
        state.is_syncing = false;
        if self.has_succeeded {
            state.succeeded = state.started;
        }
        wake_all(state);
    }
}
