//! The engine's [`Store`] and [`View`] over a map and its history, and the steps of the maintenance
//! thread.

use std::task::Waker;
use std::time::{Duration, Instant};

use super::batch::WriteBatch;
use super::catalog::DEFAULT_COLLECTION;
use super::commit::Committer;
use super::compaction::CompactorStep;
use super::error::{Damage, FileError};
use super::interface::MapSnapshot;
use super::manifest::PartitionSummary;
use super::options::Retention;
use super::rows::{GO_ON, RowKind, RowReader};
use super::updates::EngineWriter;
use super::verify::Verifier;
use super::view::PartitionView;
use crate::change::{PartitionId, Seqno};
use crate::store_api::{
    BoxError, Chunk, KeptHistory, Limits, Maintenance, Scanned, ScannedVersions, Store,
    StoreCollection, VersionChunk, View, Writer,
};
use crate::sync::{Counter, Mutex};

/// The shortest and the longest time between two looks for retained versions that have become too old.
const TRIM_INTERVALS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(60)];

pub(crate) struct MapStore {
    pub(super) committer: Committer,
    /// How often states have been saved. A partition saves its state before it changes its role, so
    /// this tells that a role may have changed.
    pub(super) state_saves: Counter,
    /// This is not zero if a view has found a row that differs from the history.
    has_found_difference: Counter,
    pub(super) maintenance: Mutex<MaintenanceState>,
}

#[derive(Default)]
pub(super) struct MaintenanceState {
    pub(super) verifier: Verifier,
    /// The count of commits at the last look, and when it was first seen.
    seen_commits: Option<(u64, Instant)>,
    seen_state_saves: u64,
    next_trim: Option<Instant>,
    /// The counts of commits and of saved states when a step last failed.
    failed_at: Option<(u64, u64)>,
}

impl MapStore {
    pub(super) fn new(committer: Committer) -> Self {
        let (state_saves, has_found_difference, maintenance) = Default::default();
        Self {
            committer,
            state_saves,
            has_found_difference,
            maintenance,
        }
    }

    /// Returns the rows of a kind whose key is one `u16`.
    fn read_numbered(&self, kind: RowKind) -> Result<Vec<(u16, Vec<u8>)>, FileError> {
        let mut rows = Vec::new();
        let _ = self.committer.history.read(|reader| {
            reader.scan(kind.all(), |key, row| {
                rows.push((key.partition(), row.to_vec()));
                GO_ON
            })
        })?;
        Ok(rows)
    }

    /// Starts the comparison of every table with the history.
    pub(super) fn restart_verifier(&self, verifier: &mut Verifier) -> Result<(), FileError> {
        let mut lock = self.committer.lock(None);
        lock.ensure_ready()?;
        if self.committer.history.backlog.get() == 0 {
            verifier.restart(&self.committer, 0);
        } else {
            self.committer
                .compactor
                .pause()
                .request_flush(lock.next_row());
            verifier.restart(&self.committer, lock.next_row());
        }
        Ok(())
    }

    /// Takes one step of compaction, or else of the comparison.
    fn take_step(
        &self,
        state: &mut MaintenanceState,
        now: Instant,
    ) -> Result<Maintenance, BoxError> {
        let committer = &self.committer;
        let until_trim = self.trim_when_due(&mut state.next_trim, now);
        match committer.compactor.step()? {
            CompactorStep::Worked => return Ok(Maintenance::Worked),
            CompactorStep::Idle => {}
            CompactorStep::Blocked => {
                let commits = committer.commits.get();
                let seen = state.seen_commits.filter(|seen| seen.0 == commits);
                let (_, since) = *state.seen_commits.insert(seen.unwrap_or((commits, now)));
                let wait =
                    (since + committer.history.options.commit_wait).saturating_duration_since(now);
                if !wait.is_zero() && !committer.needs_reload() {
                    return Ok(Maintenance::Idle(Some(wait)));
                }
                let mut lock = committer.lock(None);
                lock.ensure_ready()?;
                lock.commit_pieces()?;
                return Ok(Maintenance::Worked);
            }
        }
        // The comparison feeds changes through the engine's partitions.
        if committer.history.handles().is_empty() {
            return Ok(Maintenance::Idle(until_trim));
        }
        let state_saves = self.state_saves.get();
        let has_new_roles = state_saves != state.seen_state_saves;
        if state.verifier.is_finished()
            && (self.has_found_difference.get() != 0
                || (state.verifier.awaits_role && has_new_roles))
        {
            self.has_found_difference.set(0);
            state.seen_state_saves = state_saves;
            self.restart_verifier(&mut state.verifier)?;
            return Ok(Maintenance::Worked);
        }
        Ok(match state.verifier.step(committer)? {
            Maintenance::Idle(time) => Maintenance::Idle(time.into_iter().chain(until_trim).min()),
            other => other,
        })
    }

    /// Has retained versions looked over if that is due, and returns how long it is until the next time.
    fn trim_when_due(&self, next_trim: &mut Option<Instant>, now: Instant) -> Option<Duration> {
        let Some(Retention::Time(time)) = self.committer.history.options.retention else {
            return None;
        };
        if next_trim.is_none_or(|due| due <= now) {
            *next_trim = Some(now + (time / 8).clamp(TRIM_INTERVALS[0], TRIM_INTERVALS[1]));
            self.committer.compactor.request_trim();
        }
        next_trim.map(|due| due - now)
    }
}

impl Store for MapStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(self.read_numbered(RowKind::State)?)
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.state_saves.add(1);
        let mut batch = WriteBatch::default();
        states
            .iter()
            .for_each(|(partition, state)| batch.put(RowKind::State.of(*partition), state.clone()));
        self.committer.apply_unordered(batch)?;
        self.committer.waker_slot.wake();
        self.sync()
    }

    fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
        Ok(self.read_numbered(RowKind::Subscriber)?)
    }

    fn save_subscribers(&self, records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
        let mut batch = WriteBatch::default();
        for (number, record) in records {
            match record {
                Some(record) => batch.put(RowKind::Subscriber.of(*number), record.clone()),
                None => batch.delete(RowKind::Subscriber.of(*number)),
            }
        }
        self.committer.apply_unordered(batch)?;
        self.sync()
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(self
            .committer
            .syncs
            .sync(&self.committer.history)
            .map_err(FileError::database)?)
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        let snapshot = self
            .committer
            .history
            .map
            .snapshot()
            .map_err(FileError::database)?;
        let view = PartitionView::open(&self.committer.history, RowReader(&*snapshot), partition)?;
        Ok(Box::new(MapView {
            store: self,
            snapshot,
            view,
        }))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        let mut lock = self.committer.lock(None);
        lock.ensure_ready()?;
        let mut paused = lock.flush_and_pause()?;
        self.committer
            .compactor
            .request_purge(&mut paused, partition, through);
        lock.finish_jobs(&mut paused)?;
        Ok(lock
            .history()
            .read(|reader| PartitionSummary::read(reader, partition))?
            .seqnos
            .purged)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.writer()?.rewind(partition, Seqno::ZERO)?;
        self.sync()
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        let mut lock = self.committer.lock(None);
        // The engine needs the lock even to fence a partition. A write reports what fails here.
        let _ = lock.reload_if_needed();
        Ok(Box::new(EngineWriter(lock)))
    }

    fn limits(&self) -> Limits {
        self.committer.history.map.limits()
    }

    fn collections(&self) -> Option<Vec<StoreCollection>> {
        let catalog = self.committer.history.catalog.load();
        let tables = catalog
            .iter()
            .filter(|(id, table)| *id != DEFAULT_COLLECTION && !table.is_retired);
        Some(
            tables
                .map(|(id, table)| StoreCollection::new(id, &*table.name, table.is_dropped()))
                .collect(),
        )
    }

    fn default_collection_name(&self) -> Option<String> {
        let catalog = self.committer.history.catalog.load();
        let name = &catalog.get(DEFAULT_COLLECTION)?.name;
        (**name != super::collections::stand_in_name(DEFAULT_COLLECTION)).then(|| name.to_string())
    }

    fn kept_history(&self) -> KeptHistory {
        self.committer.history.options.kept()
    }

    fn needs_maintenance(&self) -> bool {
        true
    }

    fn maintain(&self, waker: &Waker, now: Instant) -> Result<Maintenance, BoxError> {
        let (committer, state) = (&self.committer, &mut *self.maintenance.lock());
        // WAKE: this asks to hear of the next commit that leaves work. Models: `compactor_vs_commit`.
        committer.waker_slot.prepare_to_sleep(waker);
        // A failure has fenced the partitions. It would only recur, until one is in service again.
        let counts = (committer.commits.get(), self.state_saves.get());
        if state.failed_at == Some(counts) {
            return Ok(Maintenance::Idle(None));
        }
        self.take_step(state, now)
            .inspect_err(|_| state.failed_at = Some(counts))
    }
}

struct MapView<'a> {
    store: &'a MapStore,
    snapshot: Box<dyn MapSnapshot + 'a>,
    view: PartitionView,
}

impl View for MapView<'_> {
    fn high_seqno(&self) -> Seqno {
        self.view.seqnos.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.view.seqnos.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        let filled = self.view.fill(RowReader(&*self.snapshot), after, chunk);
        if let Err(FileError::Damaged(Damage::Bypassed(_))) = filled {
            self.store.has_found_difference.set(1);
            self.store.committer.waker_slot.wake();
        }
        Ok(if filled?.is_break() {
            Scanned::Part
        } else {
            Scanned::All
        })
    }

    fn scan_versions(
        &mut self,
        after: Seqno,
        chunk: &mut VersionChunk<'_>,
    ) -> Result<ScannedVersions, BoxError> {
        Ok(self
            .view
            .fill_versions(RowReader(&*self.snapshot), after, chunk)?)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        Ok(self.view.engine_records(RowReader(&*self.snapshot))?)
    }
}
