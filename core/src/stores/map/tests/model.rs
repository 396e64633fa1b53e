//! The history against a plain map of each key's newest change, under random work and failures.
//!
//! `HISTORY_SEEDS` sets how many runs there are. A failure names its seed.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::catch_unwind;
use std::task::Waker;
use std::time::Instant;

use fastrand::Rng;

use super::failing_map::{FailingMap, TableRows};
use crate::change::{CollectionChange, Edit, Metadata, Op, PartitionId, Seqno, partition_of};
use crate::engine::Config;
use crate::log::record::RecordReader;
use crate::store_api::{BoxError, Chunk, Scanned, Store, Update, View};
use crate::stores::map::attach::open_store;
use crate::stores::map::collections::stand_in_name;
use crate::stores::map::manifest::{HistoryManifest, PartitionSummary};
use crate::stores::map::rows::{GO_ON, RowKind, RowReader};
use crate::stores::map::segments::DeadList;
use crate::stores::map::store::MapStore;
use crate::stores::map::view::PartitionView;
use crate::stores::map::{FileError, HISTORY_TABLE, Map, Options, Retention};
use crate::sync::Arc;

const PARTITIONS: u16 = 3;
/// An entry has up to this many bytes, so that a run's sizes can make it larger than a segment.
const MAX_VALUE_BYTES: usize = 90;

type Name = (u32, Vec<u8>);

#[derive(Clone, Debug, PartialEq)]
struct ModelChange {
    seqno: Seqno,
    op: Op,
    key: Vec<u8>,
    value: Vec<u8>,
    metadata: Metadata,
}

impl ModelChange {
    fn name(&self) -> Name {
        (self.metadata.collection, self.key.clone())
    }
}

#[derive(Clone, Debug, Default)]
struct ModelPartition {
    high: Seqno,
    /// Tombstones may have been purged up to here.
    purge_limit: Seqno,
    changes: BTreeMap<Name, ModelChange>,
    records: BTreeMap<u64, Vec<u8>>,
    held: BTreeSet<u32>,
    dropped: BTreeSet<u32>,
}

type ModelState = [ModelPartition; PARTITIONS as usize];

fn table_name(collection: u32) -> String {
    match collection {
        0 => stand_in_name(0),
        _ => format!("table-{collection}"),
    }
}

fn scan(
    view: &mut dyn View,
    mut after: Seqno,
    chunk_bytes: usize,
) -> Result<Vec<ModelChange>, BoxError> {
    let mut changes = Vec::new();
    loop {
        let mut chunk = Chunk::new(after, view.high_seqno(), chunk_bytes, &[]);
        let scanned = view.scan(after, &mut chunk)?;
        for change in RecordReader(&chunk.finish(scanned).unwrap().0).map(|entry| entry.change) {
            after = change.seqno();
            let (key, value) = (change.key().to_vec(), change.value().to_vec());
            changes.push(ModelChange {
                seqno: after,
                op: change.op(),
                key,
                value,
                metadata: change.metadata(),
            });
        }
        if scanned == Scanned::All {
            return Ok(changes);
        }
    }
}

impl ModelPartition {
    fn visible(&self, after: Seqno, purged: Seqno) -> Vec<ModelChange> {
        let is_visible = |change: &&ModelChange| {
            change.seqno > after && (change.op == Op::Put || change.seqno > purged)
        };
        let mut changes = Vec::from_iter(self.changes.values().filter(is_visible).cloned());
        changes.sort_by_key(|change| change.seqno);
        changes
    }

    /// Whether `view` shows this, read from `after`. A partial read takes small chunks.
    fn is_shown(&self, view: &mut dyn View, after: Seqno) -> Result<bool, BoxError> {
        Ok(view.high_seqno() == self.high
            && view.purge_seqno() <= self.purge_limit
            && view.records()?.into_iter().eq(self.records.clone())
            && scan(
                view,
                after,
                if after == Seqno::ZERO { 1 << 16 } else { 1000 },
            )? == self.visible(after, view.purge_seqno()))
    }
}

/// One partition's update, which owns its bytes.
#[derive(Default)]
struct ModelUpdate {
    partition: PartitionId,
    changes: Vec<ModelChange>,
    created: Vec<(u32, String)>,
    dropped: Option<u32>,
    records: Vec<(u64, Option<Vec<u8>>)>,
    high: Seqno,
}

impl ModelUpdate {
    fn borrowed(&self) -> Update<'_> {
        let changes = self.changes.iter().map(|change| {
            let edit = Edit::new(change.op, &change.key, &change.value);
            edit.with_metadata(change.metadata).at(change.seqno)
        });
        let created =
            (self.created.iter()).map(|(id, name)| CollectionChange::Created { id: *id, name });
        let dropped = self.dropped.map(|id| CollectionChange::Dropped { id });
        Update {
            changes: changes.collect(),
            collection_changes: created.chain(dropped).collect(),
            records: self.records.clone(),
            high_seqno: self.high,
            ..Update::new(self.partition, &[])
        }
    }

    fn apply_to(&self, state: &mut ModelState) {
        let partition = &mut state[usize::from(self.partition)];
        partition.high = self.high;
        partition.held.extend(self.created.iter().map(|(id, _)| id));
        partition.changes.extend(
            self.changes
                .iter()
                .map(|change| (change.name(), change.clone())),
        );
        if let Some(id) = self.dropped {
            partition.changes.retain(|name, _| name.0 != id);
            partition.held.remove(&id);
            partition.dropped.insert(id);
        }
        for (number, record) in self.records.clone() {
            match record {
                Some(record) => partition.records.insert(number, record),
                None => partition.records.remove(&number),
            };
        }
    }
}

struct ModelRun {
    random: Rng,
    map: FailingMap,
    keys: u32,
    fails_one_in: u32,
    synced_version: usize,
    /// Each state, with the version of the map at which it was last seen. The last is the present.
    states: Vec<(usize, ModelState)>,
}

impl ModelRun {
    fn state(&self) -> &ModelState {
        &self.states.last().unwrap().1
    }

    fn change(&mut self, (collection, key): Name, seqno: Seqno) -> ModelChange {
        let op = self
            .random
            .choice([Op::Put, Op::Put, Op::Put, Op::Delete, Op::Expire])
            .unwrap();
        let len = self.random.usize(..MAX_VALUE_BYTES) * usize::from(op == Op::Put);
        let cas = self.random.u64(..) * u64::from(self.random.bool());
        let metadata = Metadata {
            collection,
            cas,
            ..Metadata::default()
        };
        ModelChange {
            seqno,
            op,
            key,
            value: vec![self.random.u8(..); len],
            metadata,
        }
    }

    fn update(&mut self, partition: PartitionId) -> ModelUpdate {
        let old = self.state()[usize::from(partition)].clone();
        let mut update = ModelUpdate {
            partition,
            high: old.high,
            ..ModelUpdate::default()
        };
        let usable = (8..).filter(|id| !old.dropped.contains(id)).take(2);
        let usable = Vec::from_iter([0, 0].into_iter().chain(usable));
        let most = self.random.choice([3, 3, 10, 60]).unwrap();
        for _ in 0..self.random.usize(..most) {
            let collection = usable[self.random.usize(..usable.len())];
            if collection != 0
                && !old.held.contains(&collection)
                && update.created.iter().all(|new| new.0 != collection)
            {
                update.created.push((collection, table_name(collection)));
            }
            // The long start is the same in many keys, which sorting and the index must tell apart.
            let start = ["", "a start that many keys have in common "][self.random.usize(..2)];
            let mut keys = (self.random.u32(..self.keys)..)
                .map(|number| format!("{start}{number}").into_bytes());
            let key = keys
                .find(|key| partition_of(key, PARTITIONS) == partition)
                .unwrap();
            update.high.0 += self.random.u64(1..3);
            update
                .changes
                .push(self.change((collection, key), update.high));
        }
        update.high.0 += 1;
        update.dropped = old
            .held
            .first()
            .copied()
            .filter(|_| self.random.u8(..25) == 0);
        let record = self.random.bool().then(|| vec![self.random.u8(..)]);
        update.records.push((self.random.u64(..3), record));
        update
    }

    /// Runs `write`, which is to lead to `next`. If it fails, the store may also be as it was.
    fn attempt(
        &mut self,
        store: &MapStore,
        next: ModelState,
        write: impl FnOnce() -> Result<bool, BoxError>,
    ) {
        match self.map.failing(self.fails_one_in, write) {
            // Reading everything after each write would be slow, and would keep the caches full.
            Ok(true) if self.random.u8(..8) != 0 => self.states.push((self.map.version(), next)),
            Ok(true) => self.settle(store, vec![next]),
            Ok(false) => self.settle(store, vec![self.state().clone()]),
            Err(_) => self.settle(store, vec![next, self.state().clone()]),
        }
    }

    /// Goes on from the first of `allowed` that the store shows.
    fn settle(&mut self, store: &MapStore, allowed: Vec<ModelState>) {
        let is_shown = |state: &ModelState| {
            let mut partitions = (0..).zip(state);
            partitions.all(|(id, partition)| {
                partition
                    .is_shown(&mut *store.view(id).unwrap(), Seqno::ZERO)
                    .unwrap()
            })
        };
        let state = allowed.into_iter().find(is_shown);
        self.states.push((
            self.map.version(),
            state.expect("the store shows no state that is allowed"),
        ));
    }

    fn commit(&mut self, store: &MapStore) {
        let first = self.random.u16(..PARTITIONS);
        let partitions = first..self.random.u16(first..PARTITIONS) + 1;
        let updates = Vec::from_iter(partitions.map(|partition| self.update(partition)));
        let mut next = self.state().clone();
        updates.iter().for_each(|update| update.apply_to(&mut next));
        let updates = Vec::from_iter(updates.iter().map(ModelUpdate::borrowed));
        self.attempt(store, next, || {
            store.writer()?.commit(&updates).map(|()| true)
        });
    }

    fn repair(&mut self, store: &MapStore, partition: PartitionId) {
        let mut next = self.state().clone();
        let new = &mut next[usize::from(partition)];
        let high = Seqno(new.high.0.saturating_sub(self.random.u64(..30)));
        let mut keys = Vec::new();
        new.changes.retain(|name, change| {
            let is_repaired = change.seqno > high || self.random.u8(..20) == 0;
            keys.extend(is_repaired.then(|| name.clone()));
            !is_repaired
        });
        let mut taken = BTreeSet::from_iter(new.changes.values().map(|change| change.seqno));
        let mut update = ModelUpdate {
            partition,
            high,
            ..ModelUpdate::default()
        };
        for name in &keys {
            let seqno = Seqno(self.random.u64(..=high.0));
            if seqno != Seqno::ZERO && taken.insert(seqno) {
                update.changes.push(self.change(name.clone(), seqno));
            }
        }
        update.changes.sort_by_key(|change| change.seqno);
        let is_possible = store.view(partition).unwrap().purge_seqno() <= high;
        update.apply_to(&mut next);
        self.attempt(store, next, || {
            let repaired = store.writer()?.repair(&keys, &update.borrowed());
            repaired.inspect(|&is_repaired| assert_eq!(is_repaired, is_possible))
        });
    }

    fn purge(&mut self, store: &MapStore, partition: PartitionId) {
        let mut next = self.state().clone();
        let new = &mut next[usize::from(partition)];
        let through = Seqno(self.random.u64(..=new.high.0));
        new.purge_limit = new.purge_limit.max(through);
        let tombstones = new.changes.values().filter(|change| change.op != Op::Put);
        let last = tombstones
            .map(|change| change.seqno)
            .filter(|&seqno| seqno <= through)
            .max();
        let purged = self
            .map
            .failing(self.fails_one_in, || store.purge(partition, through));
        assert!(purged.is_err() || purged.is_ok_and(|purged| Some(purged) >= last));
        self.settle(store, vec![next]);
    }

    /// Finishes any removal, and compares the tables' rows and the index with the model.
    fn check_rows(&self, store: &MapStore) {
        store.committer.lock(None).ensure_ready().unwrap();
        let (history, snapshot) = (&store.committer.history, self.map.snapshot().unwrap());
        let (reader, mut expected) = (RowReader(&*snapshot), BTreeMap::<_, TableRows>::new());
        for (id, partition) in (0..).zip(self.state()) {
            let view = PartitionView::open(history, reader, id).unwrap();
            for ((collection, key), change) in &partition.changes {
                let live = (change.op == Op::Put).then_some((change.seqno, change.metadata));
                assert_eq!(
                    view.metadata(history, reader, (*collection, key)).unwrap(),
                    live
                );
                if live.is_some() {
                    let rows = expected.entry(table_name(*collection)).or_default();
                    rows.insert(key.clone(), change.value.as_slice().into());
                }
            }
        }
        let mut tables = BTreeMap::clone(&self.map.tables());
        tables.retain(|name, rows| name != HISTORY_TABLE && !rows.is_empty());
        assert_eq!(tables, expected);
    }

    /// Compacts everything, and checks the counts and that no space is left to be freed.
    fn check_compacted(&self, store: &MapStore) {
        self.check_rows(store);
        store.committer.lock(None).compact().unwrap();
        let checked = store.committer.history.read(|reader| {
            for (id, partition) in (0..).zip(self.state()) {
                let _ = DeadList::scan(reader, id, Seqno::ZERO, |list| {
                    assert!(!list.needs_rewrite());
                    GO_ON
                })?;
                let summary = PartitionSummary::read(reader, id)?;
                let changes = partition.visible(Seqno::ZERO, summary.seqnos.purged);
                let live = changes.iter().filter(|change| change.op == Op::Put).count() as u64;
                assert_eq!(
                    (summary.live_keys, summary.tombstones),
                    (live, changes.len() as u64 - live)
                );
            }
            let listed =
                BTreeSet::from_iter(HistoryManifest::read(reader)?.runs.iter().map(|run| run.id));
            for kind in [RowKind::IndexBlock, RowKind::Directory] {
                let stored = reader.keys(kind.all(), usize::MAX)?;
                assert_eq!(
                    BTreeSet::from_iter(stored.iter().map(|key| key.number())),
                    listed
                );
            }
            Ok::<_, FileError>(())
        });
        checked.unwrap();
    }

    /// Does random work on one opening of the store.
    fn work(&mut self, store: &MapStore) {
        let mut held = Vec::new();
        for _ in 0..self.random.usize(..120) {
            let partition = self.random.u16(..PARTITIONS);
            let now = self.state().clone();
            match self.random.u8(..100) {
                0..40 => self.commit(store),
                40..72 => {
                    // A failure stops maintenance until a partition is back in service.
                    store.state_saves.add(1);
                    let mut steps = 0..self.random.usize(..40);
                    let step = |_| store.maintain(Waker::noop(), Instant::now()).map(drop);
                    self.attempt(store, now, || steps.try_for_each(step).map(|()| true));
                }
                72..78 => held.push((
                    store.view(partition).unwrap(),
                    now[usize::from(partition)].clone(),
                )),
                78..84 if !held.is_empty() => {
                    let (mut view, then) = held.swap_remove(self.random.usize(..held.len()));
                    let after = Seqno(self.random.u64(..=then.high.0));
                    let shown = self
                        .map
                        .failing(self.fails_one_in, || then.is_shown(&mut *view, after));
                    assert!(shown.unwrap_or(true) && then.is_shown(&mut *view, after).unwrap());
                }
                84..87 => self.purge(store, partition),
                87..90 => self.repair(store, partition),
                90 => {
                    let mut next = now;
                    next[usize::from(partition)] = ModelPartition::default();
                    self.attempt(store, next, || {
                        store
                            .writer()?
                            .rewind(partition, Seqno::ZERO)
                            .map(|()| true)
                    });
                }
                91..95 => {
                    if self.map.failing(self.fails_one_in, || store.sync()).is_ok() {
                        self.synced_version = self.map.version();
                    }
                }
                95 => self.check_compacted(store),
                _ => self.check_rows(store),
            }
        }
    }

    /// The states that a crash may have left. It may have cut one operation short.
    fn crash(&mut self) -> Vec<ModelState> {
        self.map.crash();
        let version = self.map.version();
        assert!(version >= self.synced_version);
        let later = self
            .states
            .split_off(self.states.partition_point(|state| state.0 <= version));
        let (last_version, last) = self.states.last().unwrap().clone();
        let cut_short = later.into_iter().next().filter(|_| last_version < version);
        cut_short
            .map(|(_, state)| state)
            .into_iter()
            .chain([last])
            .collect()
    }
}

fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut run = ModelRun {
        map: FailingMap::new(seed),
        keys: random.choice([8, 40, 150]).unwrap(),
        fails_one_in: random.choice([0, 15, 100]).unwrap(),
        synced_version: 0,
        states: vec![(0, ModelState::default())],
        random,
    };
    let mut allowed = vec![ModelState::default()];
    for _ in 0..5 {
        // Each opening has other options, since a host may change them.
        let mut options = Options::new(Config::new().partitions(PARTITIONS))
            .divide_sizes(run.random.choice([128, 512, 4096]).unwrap())
            .inline_value_bytes(run.random.usize(..MAX_VALUE_BYTES))
            .drop_history(true);
        if run.random.u8(..4) == 0 {
            options = (options.keep_history(Retention::Bytes(4000))).keep_old_values(true);
        }
        let open = || open_store(Arc::new(run.map.clone()), &options, None);
        let store = (run.map.failing(run.fails_one_in, open)).unwrap_or_else(|_| open().unwrap());
        run.settle(&store, allowed);
        run.work(&store);
        drop(store);
        allowed = run.crash();
    }
}

#[test]
fn the_history_agrees_with_a_plain_map() {
    let seeds = std::env::var("HISTORY_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        assert!(catch_unwind(|| run(seed)).is_ok(), "seed {seed} failed");
    }
}
