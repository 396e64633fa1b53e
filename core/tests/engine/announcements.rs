//! The engine announces the collections that its store lists, and refuses edits in any other.

use std::sync::{Arc, Mutex};

use seqfeed::{
    Background, BoxError, Config, DurabilityLevel, Edit, Engine, PartitionId, PrepareError, Role,
    Seqno, StageError, Store, StoreCollection, Topology, View, Writer,
};

use crate::support::*;

#[derive(Clone, Default)]
struct ListingStore {
    spy: SpyStore,
    list: Arc<Mutex<Vec<StoreCollection>>>,
}

impl ListingStore {
    fn with(collections: impl IntoIterator<Item = StoreCollection>) -> Self {
        let store = Self::default();
        store.set(collections);
        store
    }

    fn set(&self, collections: impl IntoIterator<Item = StoreCollection>) {
        *self.list.lock().unwrap() = Vec::from_iter(collections);
    }

    fn open(&self, config: Config) -> (Engine, Background) {
        Engine::open_unthreaded(self.clone(), config).unwrap()
    }
}

impl Store for ListingStore {
    fn collections(&self) -> Option<Vec<StoreCollection>> {
        Some(self.list.lock().unwrap().clone())
    }

    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.spy.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.spy.save_state(states)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.spy.sync()
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        self.spy.view(partition)
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.spy.purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.spy.clear(partition)
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        self.spy.writer()
    }
}

fn live(id: u32, name: &str) -> StoreCollection {
    StoreCollection::new(id, name, false)
}

fn dropped(id: u32, name: &str) -> StoreCollection {
    StoreCollection::new(id, name, true)
}

fn numbered(ids: std::ops::Range<u32>) -> impl Iterator<Item = StoreCollection> {
    ids.map(|id| live(id, &format!("c{id}")))
}

fn ids(engine: &Engine, partition: u16) -> Vec<u32> {
    let collections = engine.partition(partition).unwrap().info().collections;
    collections.into_iter().map(|(id, _)| id).collect()
}

fn stage(engine: &Engine, collection: u32) -> Result<(), StageError> {
    let partition = engine.partition(0).unwrap();
    let mut txn = partition.begin().unwrap();
    let staged = txn.stage(in_collection(collection, Edit::put(b"k", b"v")));
    txn.abort();
    staged.map(drop)
}

fn drop_a_transaction(engine: &Engine) {
    let partition = engine.partition(0).unwrap();
    partition.begin().unwrap().put(b"k", b"v").unwrap();
}

fn settle(background: &mut Background) {
    let mut stepper = background.stepper();
    assert!((0..100).any(|_| !stepper.step(still_time())), "it loops");
}

fn reopen(engine: &Engine) {
    engine.fence_partition(0, "a test").unwrap();
    engine.reopen_partition(0).unwrap();
}

#[test]
fn an_open_announces_everything_with_one_commit_and_the_next_with_none() {
    let store = ListingStore::with(numbered(8..108));
    for _ in 0..2 {
        let syncs = store.spy.calls(Call::Sync);
        let commits = store.spy.calls(Call::Commit);
        let (engine, mut background) = store.open(Config::new().partitions(16));
        assert!((0..16).all(|partition| ids(&engine, partition) == Vec::from_iter(8..108)));
        settle(&mut background);
        assert_eq!(store.spy.calls(Call::Commit), 1);
        // Every open syncs once before it reads.
        assert_eq!(store.spy.calls(Call::Sync) - syncs, 2 - commits);
        let info = engine.partition(15).unwrap().info();
        assert_eq!([info.high_seqno, info.durable_seqno], [Seqno(100); 2]);
    }
}

#[test]
fn a_partition_announces_when_it_is_created_recovers_or_is_reopened() {
    let store = ListingStore::with(numbered(8..9));
    let (engine, mut background) = store.open(Config::new());
    engine.delete_partition(0).unwrap();
    engine.create_partition(0).unwrap();
    assert_eq!(ids(&engine, 0), [8]);

    store.set(numbered(8..10));
    drop_a_transaction(&engine);
    settle(&mut background);
    assert_eq!(ids(&engine, 0), [8, 9]);

    store.set(numbered(8..11));
    reopen(&engine);
    assert_eq!(ids(&engine, 0), [8, 9, 10]);

    let writers = store.spy.calls(Call::Writer);
    drop_a_transaction(&engine);
    settle(&mut background);
    assert_eq!(store.spy.calls(Call::Writer), writers);
}

#[test]
fn a_partition_announces_only_as_it_becomes_active() {
    let store = ListingStore::with(numbered(8..9));
    let (engine, background) = store.open(Config::new().role(Role::Replica));
    assert_eq!(store.spy.calls(Call::Commit), 0);
    engine.promote_accepting_loss(0).unwrap();
    assert_eq!(ids(&engine, 0), [8]);

    let topology = Topology::new(["a", "b"]).unwrap();
    engine.set_topology(0, topology).unwrap();
    drop((engine, background));
    store.set(numbered(8..10));
    let (engine, _background) = store.open(Config::new());
    assert_eq!(ids(&engine, 0), [8]);
    engine.set_role(0, Role::Active).unwrap();
    assert_eq!(ids(&engine, 0), [8, 9]);
}

#[test]
fn drops_come_first_and_what_a_partition_cannot_take_is_passed_over() {
    let store = ListingStore::with([live(20, "again"), live(21, "kept")]);
    let (engine, _background) = store.open(Config::new());
    let invalid = [live(3, "reserved"), live(11, ""), live(8, "twice")];
    let valid = [live(8, "again"), dropped(20, "again"), live(10, "new")];
    store.set([live(9, "kept")].into_iter().chain(valid).chain(invalid));
    reopen(&engine);
    assert_eq!(ids(&engine, 0), [8, 10, 21]);

    // Four of the 4,096 places are taken, and a drop of a live collection needs none.
    store.set(numbered(100..5000).chain([dropped(21, "kept")]));
    reopen(&engine);
    let expected = [8, 10].into_iter().chain(100..100 + 4092);
    assert_eq!(ids(&engine, 0), Vec::from_iter(expected));
}

#[test]
fn a_drop_waits_for_the_prepares_of_its_collection() {
    let store = ListingStore::with([live(8, "name")]);
    let (engine, mut background) = store.open(Config::new());
    let alone = Topology::new(["a"]).unwrap();
    engine.set_topology(0, alone).unwrap();
    let edit = in_collection(8, Edit::put(b"k", b"v"));
    let _write = engine.prepare(0, edit, DurabilityLevel::Majority).unwrap();
    store.set([dropped(8, "name"), live(9, "name"), live(10, "other")]);
    reopen(&engine);
    assert_eq!(ids(&engine, 0), [8, 10]);
    settle(&mut background);
    assert_eq!(ids(&engine, 0), [9, 10]);
}

#[test]
fn an_edit_in_a_collection_that_was_not_announced_is_refused() {
    let store = ListingStore::with([live(8, "live"), dropped(9, "dropped")]);
    let (engine, _background) = store.open(Config::new());
    assert_eq!([stage(&engine, 0), stage(&engine, 8)], [Ok(()); 2]);
    assert_eq!(stage(&engine, 9), Err(StageError::CollectionDropped(9)));
    assert_eq!(stage(&engine, 10), Err(StageError::UnknownCollection(10)));
    let edit = in_collection(10, Edit::put(b"k", b"v"));
    assert!(matches!(
        engine.prepare(0, edit, DurabilityLevel::Majority),
        Err(PrepareError::Stage(StageError::UnknownCollection(10)))
    ));

    let (unlisted, _background) = TestHost::stepped(Config::new());
    assert_eq!(stage(&unlisted.engine, 10), Ok(()));
}

#[test]
fn a_failed_announcement_is_not_repeated_and_stops_no_other_collection() {
    let store = ListingStore::with(numbered(8..9));
    drop(store.open(Config::new()));
    store.set(numbered(8..10));
    store.spy.inject(Call::Commit, Fault::Error);
    let (engine, mut background) = store.open(Config::new());
    for commits in [2, 3] {
        settle(&mut background);
        assert_eq!(store.spy.calls(Call::Commit), commits);
        assert_eq!([stage(&engine, 0), stage(&engine, 8)], [Ok(()); 2]);
        assert_eq!(stage(&engine, 9), Err(StageError::UnknownCollection(9)));
        drop_a_transaction(&engine);
    }
    store.spy.heal();
    settle(&mut background);
    assert_eq!(stage(&engine, 9), Ok(()));
}
