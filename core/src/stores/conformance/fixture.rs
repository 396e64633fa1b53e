//! The fixture that each conformance case receives: a fresh store, and a model of what it should
//! hold. The fixture's methods write to both, and compare the model with the store's views and
//! with the host's own rows.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, TryRecvError};

use super::changes::{Excerpt, OwnedChange};
use super::contents::{Contents, mismatch, same_rows};
use super::failure::Finding;
use super::harness::{Harness, PARTITIONS};
use super::source::partition_at;
use crate::change::{CollectionChange, PartitionId, Seqno};
use crate::partition::Partition;
use crate::store_api::{BoxError, Store, Update};
use crate::sync::{Arc, thread};

pub(super) type CaseResult = Result<(), Finding>;

/// How many writes a case makes while another thread reads.
pub(super) const ROUNDS: u64 = 60;

pub(super) struct Fixture<'a, H: Harness> {
    pub(super) harness: &'a mut H,
    pub(super) store: Arc<H::Store>,
    pub(super) model: [Contents; PARTITIONS as usize],
}

impl<'a, H: Harness> Fixture<'a, H> {
    pub(super) fn new(harness: &'a mut H) -> Result<Self, BoxError> {
        Ok(Self {
            store: Arc::new(harness.create()?),
            harness,
            model: Default::default(),
        })
    }

    /// Commits as the host does, at the seqnos given. A gap starts another transaction.
    ///
    /// Each runs on an engine of its own that does not use the store, so that a case can choose
    /// the seqnos, and can clear and rewind the store.
    pub(super) fn commit(&mut self, partition: PartitionId, changes: &[OwnedChange]) -> CaseResult {
        for run in changes.chunk_by(|a, b| a.seqno.0 + 1 == b.seqno.0) {
            let (_engine, partition) = partition_at(partition, Seqno(run[0].seqno.0 - 1))?;
            self.commit_on(&partition, run)?;
        }
        Ok(())
    }

    /// Runs the host's commit path. The seqnos must be the next ones of `partition`.
    pub(super) fn commit_on(
        &mut self,
        partition: &Partition,
        changes: &[OwnedChange],
    ) -> CaseResult {
        let edits = Vec::from_iter(changes.iter().map(|change| change.borrowed().edit()));
        self.harness.commit(&self.store, partition, &edits)?;
        self.model[usize::from(partition.id())].apply(changes);
        Ok(())
    }

    /// Commits as the engine does.
    pub(super) fn apply(&mut self, updates: &[Update<'_>]) -> CaseResult {
        self.store.writer()?.commit(updates)?;
        for update in updates {
            let model = &mut self.model[usize::from(update.partition)];
            let changes = update.changes.iter().copied();
            model.apply(&Vec::from_iter(changes.map(OwnedChange::of)));
            for change in &update.collection_changes {
                if let &CollectionChange::Dropped { id } = change {
                    model.changes.retain(|old| old.metadata.collection != id);
                }
            }
            for (key, record) in &update.records {
                match record {
                    Some(record) => model.records.insert(*key, record.clone()),
                    None => model.records.remove(key),
                };
            }
            model.high = update.high_seqno;
        }
        Ok(())
    }

    /// Purges, checks that nothing else has changed, and takes the outcome as the model.
    ///
    /// A store may defer the removal, so the tombstones need not be gone.
    pub(super) fn purge(&mut self, partition: PartitionId, through: u64) -> CaseResult {
        self.store.sync()?;
        let result = self.store.purge(partition, Seqno(through))?;
        let seen = self.contents(partition)?;
        let model = &mut self.model[usize::from(partition)];
        let what = format!("after a purge through {through}, partition {partition}");
        seen.must_be_purged_from(model, Seqno(through), &what)?;
        // The engine relies on the returned purge seqno as it does on a view's.
        let reported = Contents {
            purged: result,
            ..seen.clone()
        };
        reported.must_be_purged_from(model, Seqno(through), &what)?;
        *model = seen;
        Ok(())
    }

    pub(super) fn clear(&mut self, partition: PartitionId) -> CaseResult {
        self.model[usize::from(partition)] = Contents::default();
        Ok(self.store.clear(partition)?)
    }

    pub(super) fn contents(&self, partition: PartitionId) -> Result<Contents, Finding> {
        Contents::read(&mut *self.store.view(partition)?)
    }

    /// Compares a new view of each partition, and the host's rows, with the model.
    pub(super) fn check(&mut self, when: &str) -> CaseResult {
        for (id, expected) in (0..).zip(&self.model) {
            let seen = self.contents(id)?;
            seen.must_be(expected, format_args!("{when}, a view of partition {id}"))?;
        }
        self.check_rows(when)
    }

    pub(super) fn check_rows(&mut self, when: &str) -> CaseResult {
        let expected = Vec::from_iter(self.model.iter().flat_map(Contents::rows));
        same_rows(self.harness.rows(&self.store)?, expected, |collection| {
            format!("{when}, the host's own table of collection {collection}")
        })
    }

    /// Takes as the model of partition 0 the member of `allowed` that it has become, and checks.
    pub(super) fn check_among(&mut self, allowed: &[Contents], when: &str) -> CaseResult {
        let what = format!("{when}, partition 0");
        self.model[0] = self.contents(0)?.with_same_high(allowed, &what)?.clone();
        self.check(when)
    }

    /// Compares the saved states with `expected`, which is in partition order.
    pub(super) fn check_states(
        &self,
        expected: &[(PartitionId, Vec<u8>)],
        when: &str,
    ) -> CaseResult {
        let mut seen = self.store.load_state()?;
        seen.sort();
        if seen == expected {
            return Ok(());
        }
        let [seen, wanted] = [&*seen, expected].map(|states| {
            let shown = |(id, state): &(_, Vec<u8>)| format!("{id}: {}", Excerpt(state));
            Vec::from_iter(states.iter().map(shown)).join(", ")
        });
        mismatch(format!("{when}, the states are [{seen}], not [{wanted}]"))
    }

    /// Runs `write` many times while another thread reads partition 0, which must always see the
    /// outcome of one of them.
    pub(super) fn watch(
        &mut self,
        mut write: impl FnMut(&mut Self, u64) -> CaseResult,
    ) -> CaseResult {
        let mut allowed = vec![Contents::default()];
        let seen = self.contents_during(|fixture, round| {
            write(fixture, round)?;
            allowed.push(fixture.model[0].clone());
            Ok(())
        })?;
        let what = "a view that was opened during the writes";
        (seen.iter()).try_for_each(|seen| seen.must_be_among(&allowed, what))
    }

    /// Returns what another thread sees of partition 0 while `write` runs [`ROUNDS`] times.
    pub(super) fn contents_during(
        &mut self,
        mut write: impl FnMut(&mut Self, u64) -> CaseResult,
    ) -> Result<Vec<Contents>, Finding> {
        let store = Arc::clone(&self.store);
        let (writing, is_over) = mpsc::channel::<()>();
        let (started, has_started) = mpsc::channel::<()>();
        let watch = move || {
            drop(started);
            let mut seen = Vec::new();
            loop {
                let is_last = is_over.try_recv() == Err(TryRecvError::Disconnected);
                seen.push(Contents::read(&mut *store.view(0)?)?);
                seen.dedup();
                // A round has at most two correct outcomes, so any more include a wrong one.
                if is_last || seen.len() as u64 > 2 * ROUNDS + 1 {
                    return Ok::<_, Finding>(seen);
                }
            }
        };
        thread::scope(|scope| {
            let watcher = thread::Builder::new().spawn_scoped(scope, watch);
            let watcher = watcher.map_err(BoxError::from)?;
            let _ = has_started.recv();
            for round in 0..ROUNDS {
                write(self, round)?;
            }
            drop(writing);
            watcher.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    pub(super) fn reopen(self) -> Result<Self, Finding> {
        self.store.sync()?;
        self.replace_store(H::reopen)
    }

    pub(super) fn crash(self) -> Result<Self, Finding> {
        self.replace_store(H::crash)
    }

    fn replace_store(
        self,
        replace: fn(&mut H, H::Store) -> Result<H::Store, BoxError>,
    ) -> Result<Self, Finding> {
        let store = Arc::into_inner(self.store).expect("the case has dropped its clones");
        let store = Arc::new(replace(self.harness, store)?);
        Ok(Self { store, ..self })
    }
}
