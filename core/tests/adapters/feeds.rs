//! Short ways to read any adapter's feed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use seqfeed::{
    Batch, Engine, Event, Metadata, Op, Positions, Request, Role, Seqno, Subscription, SyncWrite,
    Topology,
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

/// Ends `body` with its CRC-32, as format 1 does with each row.
pub fn with_crc(body: &[u8]) -> Vec<u8> {
    [body, &crc32fast::hash(body).to_le_bytes()].concat()
}

/// A put with no metadata, as an entry of format 1.
pub fn format_1_entry(seqno: Seqno, collection: u32, key: &[u8], value: &[u8]) -> Vec<u8> {
    let (key_len, value_len) = (key.len() as u16, value.len() as u32);
    [
        &seqno.0.to_le_bytes()[..],
        &[1, 0],
        &key_len.to_le_bytes(),
        &value_len.to_le_bytes(),
        &collection.to_be_bytes(),
        key,
        value,
    ]
    .concat()
}

/// The messages of `error` and of its causes.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}
