//! Short ways to read any adapter's feed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use seqfeed::{
    Batch, DurabilityLevel, Edit, Engine, Event, Metadata, Op, Positions, Request, Requirement,
    Role, Seqno, Subscription, SyncWrite, Topology, partition_of,
};

pub trait Feed {
    fn engine(&self) -> &Engine;
}

impl Feed for Engine {
    fn engine(&self) -> &Engine {
        self
    }
}

pub type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

pub const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seen {
    pub partition: u16,
    pub seqno: Seqno,
    pub op: Op,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub metadata: Metadata,
}

pub fn put_in_role(feed: &impl Feed, role: Role) {
    for id in 0..feed.engine().partition_count() {
        feed.engine().set_role(id, role).unwrap();
    }
}

pub fn key(number: u32) -> Vec<u8> {
    format!("key-{number:08}").into_bytes()
}

pub fn numbered(numbers: impl IntoIterator<Item = u32>, value: &[u8]) -> Rows {
    let row = |number| (key(number), value.to_vec());
    numbers.into_iter().map(row).collect()
}

pub fn next(subscription: &mut Subscription) -> Option<Event> {
    subscription.recv_timeout(DEADLINE).unwrap()
}

/// The callers check drops through the store.
pub fn seen_in(batch: &Batch) -> impl Iterator<Item = Seen> {
    batch.collection_changes().for_each(drop);
    batch.changes().map(|change| Seen {
        partition: batch.partition(),
        seqno: change.seqno(),
        op: change.op(),
        key: change.key().to_vec(),
        value: change.value().to_vec(),
        metadata: change.metadata(),
    })
}

/// Reads a bounded subscription to its end.
pub fn drain(subscription: &mut Subscription) -> Vec<Seen> {
    let mut seen = Vec::new();
    while let Some(event) = next(subscription) {
        match event {
            Event::Batch(batch) => seen.extend(seen_in(&batch)),
            Event::End(_) => {}
            other => panic!("unexpected {other:?}"),
        }
    }
    seen
}

pub fn read(feed: &impl Feed, request: Request) -> (Vec<Seen>, Positions) {
    let mut subscription = feed.engine().subscribe(request.until_now()).unwrap();
    (drain(&mut subscription), subscription.positions())
}

pub fn read_all(feed: &impl Feed) -> Vec<Seen> {
    read(feed, Request::from_start()).0
}

/// What a reader of one collection holds after these changes.
pub fn applied(changes: &[Seen], collection: u32) -> Rows {
    let mut rows = Rows::new();
    for seen in (changes.iter()).filter(|seen| seen.metadata.collection == collection) {
        match seen.op {
            Op::Put => rows.insert(seen.key.clone(), seen.value.clone()),
            _ => rows.remove(&seen.key),
        };
    }
    rows
}

/// The bound of the rollback with which a subscription must begin.
pub fn rollback_bound(feed: &impl Feed, from: impl Into<Request>) -> Seqno {
    match next(&mut feed.engine().subscribe(from).unwrap()) {
        Some(Event::Rollback(rollback)) => rollback.bound(),
        other => panic!("expected a rollback, not {other:?}"),
    }
}

/// Waits for what another thread is bringing about.
pub fn until(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !is_so() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::yield_now();
    }
}

pub fn committed(mut write: SyncWrite) -> Seqno {
    until(|| write.outcome().is_some());
    write.wait().unwrap()
}

pub fn set_all_nodes(feed: &impl Feed, nodes: &[&str]) {
    for id in 0..feed.engine().partition_count() {
        let topology = Topology::new(nodes.iter().copied()).unwrap();
        feed.engine().set_topology(id, topology).unwrap();
    }
}

/// Opens a synchronous write of `v` to `key` in collection 8, which stops an adoption there.
pub fn lock_key(feed: &impl Feed, key: &[u8]) -> SyncWrite {
    let mut metadata = Metadata::default();
    metadata.collection = 8;
    let (engine, edit) = (feed.engine(), Edit::put(key, b"v").with_metadata(metadata));
    let requirement = Requirement::new(DurabilityLevel::PersistOnMajority, None);
    let partition = partition_of(key, engine.partition_count());
    engine.prepare(partition, edit, requirement).unwrap()
}

/// Runs `work` while `key` is locked. The write then commits, and each partition keeps a replica.
pub fn while_locked<T>(feed: &impl Feed, key: &[u8], work: impl FnOnce() -> T) -> T {
    set_all_nodes(feed, &["a", "b"]);
    let write = lock_key(feed, key);
    let outcome = work();
    set_all_nodes(feed, &["a"]);
    committed(write);
    set_all_nodes(feed, &["a", "b"]);
    outcome
}

/// In format 1: the catalog, head, row of the index and entry, after `k` is set to `v` in the one
/// partition of the one table, `users`.
pub fn rows_of_one_put() -> [Vec<u8>; 4] {
    let (zero, one) = (&0_u64.to_le_bytes()[..], &1_u64.to_le_bytes()[..]);
    let bodies = [
        b"\x01\0\x05\0\0\0\0\x05\0\0\0users".to_vec(),
        [one, zero, one, zero].concat(),
        [one, b"\x16\0\0\0\0"].concat(),
        [one, b"\x01\0\x01\0\x01\0\0\0", b"\0\0\0\0kv"].concat(),
    ];
    bodies.map(|body| [&body[..], &crc32fast::hash(&body).to_le_bytes()].concat())
}
