//! One case's store, beside a model of what it should hold.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;

use super::failure::Finding;
use super::harness::{Harness, PARTITIONS};
use super::picture::{Picture, Shown, Version, mismatch};
use crate::change::{CollectionChange, Edit, PartitionId, Seqno, partition_of};
use crate::store_api::{BoxError, Store, Update};
use crate::sync::{Arc, thread};

pub(super) type Outcome = Result<(), Finding>;

/// How long the suite waits for another thread before it takes the store to be stuck.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

/// How many writes another thread watches.
pub(super) const ROUNDS: u64 = 60;

/// A key that belongs in `partition`. A higher number sorts lower, so key order is never mistaken
/// for seqno order.
pub(super) fn key(partition: PartitionId, number: u32) -> Vec<u8> {
    belonging_in(partition, format!("key-{:04}-", 9999 - number).as_bytes())
}

/// `start`, and two more bytes that put it in `partition`.
pub(super) fn belonging_in(partition: PartitionId, start: &[u8]) -> Vec<u8> {
    let endings = (b'a'..=b'z').flat_map(|a| (b'a'..=b'z').map(move |b| [a, b]));
    let mut keys = endings.map(|ending| [start, &ending].concat());
    let found = keys.find(|key| partition_of(key, PARTITIONS) == partition);
    found.expect("the endings reach every partition")
}

/// A put, whose value tells it from every other.
pub(super) fn put(key: &[u8], seqno: u64) -> Version {
    let value = format!("value-{seqno}");
    Version::of(Edit::put(key, value.as_bytes()).at(Seqno(seqno)))
}

pub(super) fn delete(key: &[u8], seqno: u64) -> Version {
    Version::of(Edit::delete(key).at(Seqno(seqno)))
}

/// Changes at `seqnos`, which go round `keys` keys of `partition`. Every fifth is a deletion.
pub(super) fn churn(
    partition: PartitionId,
    keys: u64,
    seqnos: impl IntoIterator<Item = u64>,
) -> Vec<Version> {
    let version = |seqno| {
        let make = if seqno % 5 == 0 { delete } else { put };
        make(&key(partition, (seqno % keys) as u32), seqno)
    };
    seqnos.into_iter().map(version).collect()
}

/// A consistent update that has only `versions`, and ends with them.
pub(super) fn update(partition: PartitionId, versions: &[Version]) -> Update<'_> {
    Update::new(
        partition,
        &Vec::from_iter(versions.iter().map(Version::change)),
    )
}

pub(super) struct Trial<'a, H: Harness> {
    harness: &'a mut H,
    pub(super) store: Arc<H::Store>,
    pub(super) model: [Picture; PARTITIONS as usize],
}

impl<'a, H: Harness> Trial<'a, H> {
    pub(super) fn new(harness: &'a mut H) -> Result<Self, BoxError> {
        Ok(Self {
            store: Arc::new(harness.create()?),
            harness,
            model: Default::default(),
        })
    }

    /// Commits as the host does.
    pub(super) fn commit(&mut self, partition: PartitionId, versions: &[Version]) -> Outcome {
        let changes = Vec::from_iter(versions.iter().map(Version::change));
        self.harness.commit(&self.store, partition, &changes)?;
        self.model[usize::from(partition)].apply(versions);
        Ok(())
    }

    /// Commits as the engine does.
    pub(super) fn apply(&mut self, updates: &[Update<'_>]) -> Outcome {
        self.store.writer()?.commit(updates)?;
        for update in updates {
            let model = &mut self.model[usize::from(update.partition)];
            let changes = update.changes.iter().copied();
            model.apply(&Vec::from_iter(changes.map(Version::of)));
            for change in &update.collection_changes {
                if let &CollectionChange::Dropped { id } = change {
                    model.versions.retain(|old| old.metadata.collection != id);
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
    /// A store may put the removal off, so the tombstones need not be gone.
    pub(super) fn purge(&mut self, partition: PartitionId, through: u64) -> Outcome {
        self.store.sync()?;
        let answer = self.store.purge(partition, Seqno(through))?;
        let seen = self.picture(partition)?;
        let model = &mut self.model[usize::from(partition)];
        let what = format!("after a purge through {through}, partition {partition}");
        seen.must_be_purged_from(model, Seqno(through), &what)?;
        // The engine relies on the answer as it does on a view.
        let answered = Picture {
            purged: answer,
            ..seen.clone()
        };
        answered.must_be_purged_from(model, Seqno(through), &what)?;
        *model = seen;
        Ok(())
    }

    pub(super) fn clear(&mut self, partition: PartitionId) -> Outcome {
        self.model[usize::from(partition)] = Picture::default();
        Ok(self.store.clear(partition)?)
    }

    pub(super) fn picture(&self, partition: PartitionId) -> Result<Picture, Finding> {
        Picture::read(&mut *self.store.view(partition)?)
    }

    /// Compares a new view of each partition with the model.
    pub(super) fn check(&self, when: &str) -> Outcome {
        (0..).zip(&self.model).try_for_each(|(id, expected)| {
            let seen = self.picture(id)?;
            seen.must_be(expected, format_args!("{when}, partition {id}"))
        })
    }

    /// `expected` is in the order of its partitions.
    pub(super) fn check_states(&self, expected: &[(PartitionId, Vec<u8>)], when: &str) -> Outcome {
        let mut seen = self.store.load_state()?;
        seen.sort();
        if seen == expected {
            return Ok(());
        }
        let [seen, due] = [&*seen, expected].map(|states| {
            let shown = |(id, state): &(_, Vec<u8>)| format!("{id}: {}", Shown(state));
            Vec::from_iter(states.iter().map(shown)).join(", ")
        });
        mismatch(format!("{when}, the states are [{seen}], not [{due}]"))
    }

    /// Runs `write` many times while another thread reads partition 0, which must always see the
    /// outcome of one of them.
    pub(super) fn watch(&mut self, mut write: impl FnMut(&mut Self, u64) -> Outcome) -> Outcome {
        let mut allowed = vec![Picture::default()];
        let seen = self.pictures_during(|trial, round| {
            write(trial, round)?;
            allowed.push(trial.model[0].clone());
            Ok(())
        })?;
        let what = "a view that was opened during the writes";
        (seen.iter()).try_for_each(|seen| seen.must_be_among(&allowed, what))
    }

    /// What another thread sees of partition 0 while `write` runs for each of the [`ROUNDS`].
    pub(super) fn pictures_during(
        &mut self,
        mut write: impl FnMut(&mut Self, u64) -> Outcome,
    ) -> Result<Vec<Picture>, Finding> {
        let store = Arc::clone(&self.store);
        let (writing, is_over) = mpsc::channel::<()>();
        let (started, has_started) = mpsc::channel::<()>();
        let watch = move || {
            drop(started);
            let mut seen = Vec::new();
            loop {
                let is_last = is_over.try_recv() == Err(TryRecvError::Disconnected);
                seen.push(Picture::read(&mut *store.view(0)?)?);
                seen.dedup();
                // No round has more than two right outcomes, so by then one is wrong already.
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
        let store = Arc::into_inner(self.store).expect("the case has let go of the store");
        let store = Arc::new(replace(self.harness, store)?);
        Ok(Self { store, ..self })
    }
}
