//! The group sync, which raises the durable watermarks.
//!
//! Syncs run one at a time, in numbered rounds. A commit needs the first round that starts after
//! it. Whoever finds no round running leads the next, for all who wait. A map may take no commit
//! during a sync, so a committer first lets the writers that are in line go, for a bounded time.

use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::history::History;
use crate::change::PartitionId;
use crate::partition::{Partition, SyncPoint};
use crate::ready::block_on;
use crate::store_api::{BoxError, with_causes};
use crate::sync::{Counter, Mutex, MutexGuard};

/// How well commits share their syncs. See [`Feed::sync_stats`](super::Feed::sync_stats).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyncStats {
    /// The syncs that the feed has started since it was attached.
    pub syncs: u64,
    /// The threads that hold a transaction, or wait to begin one.
    pub writers_in_line: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SyncRound(u64);

#[derive(Default)]
struct SyncState {
    started: SyncRound,
    succeeded: SyncRound,
    is_syncing: bool,
    /// How many commits have been noted.
    commits: u64,
    /// The partitions with buffered commits, each with the number of its last. One stays here until a
    /// sync has an outcome, since a synced commit can run beside a round, and either may end first.
    unsynced: HashMap<PartitionId, u64>,
    /// At most one for each waiting thread.
    waiting: Vec<Waker>,
}

fn wake_all(mut state: MutexGuard<'_, SyncState>) {
    let waiting = std::mem::take(&mut state.waiting);
    drop(state);
    waiting.into_iter().for_each(Waker::wake);
}

#[derive(Default)]
pub(super) struct GroupSync {
    state: Mutex<SyncState>,
    /// Whoever lowers this to zero then takes the lock, and so wakes all who saw it higher.
    writers_in_line: Counter,
}

impl GroupSync {
    /// Call before waiting for the write lock.
    pub(super) fn get_in_line(&self) -> InLine<'_> {
        self.writers_in_line.add(1);
        InLine(self)
    }

    /// Notes what has been published as buffered, and returns the round that will cover it and
    /// every other commit so far.
    pub(super) fn next_round(&self, written: impl IntoIterator<Item = PartitionId>) -> SyncRound {
        let mut state = self.state.lock();
        state.commits += 1;
        let commit = state.commits;
        (state.unsynced).extend(written.into_iter().map(|id| (id, commit)));
        SyncRound(state.started.0 + 1)
    }

    /// Runs `sync`, which must make every commit so far durable, and reports its outcome to the
    /// partitions that had buffered commits.
    pub(super) fn sync_and_report<E>(
        &self,
        handles: &[Partition],
        sync: impl FnOnce() -> Result<(), E>,
        failure: impl Fn(&E) -> Option<String>,
    ) -> Result<(), E> {
        // The points are taken before the sync, so they cover nothing that it might miss.
        let state = self.state.lock();
        let (partitions, covered) = (
            Vec::from_iter(state.unsynced.keys().copied()),
            state.commits,
        );
        drop(state);
        let points = Vec::from_iter(
            partitions
                .iter()
                .filter_map(|&id| Some(handles.get(usize::from(id))?.sync_point())),
        );
        let synced = sync();
        match synced.as_ref().map_err(failure) {
            Ok(()) => points.into_iter().for_each(SyncPoint::mark_durable),
            Err(Some(cause)) => points
                .into_iter()
                .for_each(|point| point.mark_failed(cause.as_str())),
            // No sync was tried, so they still wait for one.
            Err(None) => return synced,
        }
        (self.state.lock().unsynced).retain(|_, commit| *commit > covered);
        synced
    }

    /// Makes every commit so far durable. It waits for no writer, so a writer may call it.
    pub(super) fn sync(&self, history: &History) -> Result<(), BoxError> {
        self.wait_for(history, self.next_round([]), Duration::ZERO)
    }

    /// Blocks until `round` or a later one has succeeded, and may lead it. For up to `window`, it
    /// starts none while writers are in line.
    ///
    /// If a leader fails, each of the others leads in turn, and so gets the error for itself.
    pub(super) fn wait_for(
        &self,
        history: &History,
        round: SyncRound,
        window: Duration,
    ) -> Result<(), BoxError> {
        let window_ends = Instant::now().checked_add(window);
        let turn = block_on(window_ends, |waker| self.poll_turn(round, 0, waker))
            .or_else(|| block_on(None, |waker| self.poll_turn(round, u64::MAX, waker)));
        let Some(mut leader) = turn.flatten() else {
            return Ok(());
        };
        self.sync_and_report(
            history.handles(),
            || history.map.sync(),
            |cause| Some(with_causes(&**cause)),
        )?;
        leader.has_succeeded = true;
        Ok(())
    }

    /// Is ready with `None` once `round` has succeeded. Before that, it makes the caller the leader
    /// if no sync is running and at most `most_in_line` writers are in line.
    fn poll_turn(
        &self,
        round: SyncRound,
        most_in_line: u64,
        waker: &Waker,
    ) -> Poll<Option<SyncLeader<'_>>> {
        let mut state = self.state.lock();
        if state.succeeded >= round {
            return Poll::Ready(None);
        }
        if state.is_syncing || self.writers_in_line.get() > most_in_line {
            if !state.waiting.iter().any(|other| other.will_wake(waker)) {
                state.waiting.push(waker.clone());
            }
            return Poll::Pending;
        }
        state.is_syncing = true;
        state.started.0 += 1;
        Poll::Ready(Some(SyncLeader {
            group: self,
            has_succeeded: false,
        }))
    }

    pub(super) fn stats(&self) -> SyncStats {
        SyncStats {
            syncs: self.state.lock().started.0,
            writers_in_line: self.writers_in_line.get() as usize,
        }
    }
}

/// A writer's place in the line, until its transaction is over.
pub(super) struct InLine<'a>(&'a GroupSync);

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        self.0.writers_in_line.sub(1);
        let state = self.0.state.lock();
        if self.0.writers_in_line.get() == 0 && !state.is_syncing {
            wake_all(state);
        }
    }
}

/// The round that is running. A drop ends it, even in a panic.
struct SyncLeader<'a> {
    group: &'a GroupSync,
    has_succeeded: bool,
}

impl Drop for SyncLeader<'_> {
    fn drop(&mut self) {
        let mut state = self.group.state.lock();
        state.is_syncing = false;
        if self.has_succeeded {
            state.succeeded = state.started;
        }
        wake_all(state);
    }
}

#[cfg(all(test, feature = "memory"))]
mod tests {
    use super::*;
    use crate::stores::memory::MemoryStore;
    use crate::{Config, Durability, Edit, Engine, Seqno};

    #[test]
    fn a_sync_covers_what_came_before_it_whatever_becomes_of_one_beside_it() {
        let (store, group) = (MemoryStore::new(), GroupSync::default());
        let engine = Engine::open(store.clone(), Config::new()).unwrap();
        let handles = [engine.partition(0).unwrap()];
        let commit = || {
            (store.write(&handles[0], [Edit::put(b"k", b"v")], Durability::Buffered)).unwrap();
            group.next_round([0]);
        };
        let sync = |meanwhile: &dyn Fn() -> Result<(), ()>| {
            let _ = group.sync_and_report(&handles, meanwhile, |()| None);
            handles[0].durable_seqno()
        };

        commit();
        let is_never_tried = || {
            assert_eq!(sync(&|| Ok(())), Seqno(1));
            Err(())
        };
        assert_eq!(sync(&is_never_tried), Seqno(1));

        commit();
        let overlaps_a_commit = || {
            commit();
            Ok(())
        };
        assert_eq!(sync(&overlaps_a_commit), Seqno(2));
        assert_eq!(sync(&|| Ok(())), Seqno(3));
        assert!(group.state.lock().unsynced.is_empty());
    }
}
