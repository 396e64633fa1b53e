//! Short ways to write to a feed and to read it back.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableHandle};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{
    Batch, Config, Durability, Event, Metadata, Op, Positions, Request, Role, Seqno, Subscription,
    SyncWrite,
};

pub type Definition = TableDefinition<'static, &'static [u8], &'static [u8]>;
pub type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

pub const USERS: Definition = TableDefinition::new("users");
pub const ORDERS: Definition = TableDefinition::new("orders");
pub const NOTES: Definition = TableDefinition::new("notes");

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

pub fn options(partitions: u16) -> Options {
    Options::new(Config::new().partitions(partitions)).table(USERS)
}

pub fn replica_options(partitions: u16) -> Options {
    Options::new(Config::new().partitions(partitions).role(Role::Replica)).table(USERS)
}

pub fn put_in_role(feed: &RedbFeed, role: Role) {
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

pub fn put(feed: &RedbFeed, rows: &Rows, durability: Durability) {
    put_in(feed, USERS, rows, durability);
}

pub fn put_in(feed: &RedbFeed, table: Definition, rows: &Rows, durability: Durability) {
    let mut txn = feed.begin_write().unwrap();
    txn.set_durability(durability);
    let mut table = txn.open_table(table).unwrap();
    for (key, value) in rows {
        table.insert(key, value).unwrap();
    }
    drop(table);
    txn.commit().unwrap();
}

pub fn remove(feed: &RedbFeed, numbers: impl IntoIterator<Item = u32>, durability: Durability) {
    let mut txn = feed.begin_write().unwrap();
    txn.set_durability(durability);
    let mut table = txn.open_table(USERS).unwrap();
    for number in numbers {
        table.remove(&key(number)).unwrap().unwrap();
    }
    drop(table);
    txn.commit().unwrap();
}

pub fn plain_write(db: &Database, work: impl FnOnce(&redb::WriteTransaction)) {
    let txn = db.begin_write().unwrap();
    work(&txn);
    txn.commit().unwrap();
}

pub fn plain_put(db: &Database, table: Definition, rows: &Rows) {
    plain_write(db, |txn| {
        let mut table = txn.open_table(table).unwrap();
        for (key, value) in rows {
            table.insert(&**key, &**value).unwrap();
        }
    });
}

pub fn plain_rows(db: &Database, table: Definition) -> Rows {
    let table = db.begin_read().unwrap().open_table(table).unwrap();
    let rows = table.iter().unwrap().map(Result::unwrap);
    rows.map(|(key, value)| (key.value().to_vec(), value.value().to_vec()))
        .collect()
}

pub fn has_table(db: &Database, table: Definition) -> bool {
    let names = Vec::from_iter(db.begin_read().unwrap().list_tables().unwrap());
    names.iter().any(|found| found.name() == table.name())
}

pub fn next(subscription: &mut Subscription) -> Option<Event> {
    subscription.recv_timeout(DEADLINE).unwrap()
}

pub fn seen_in(batch: &Batch) -> impl Iterator<Item = Seen> {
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

pub fn read(feed: &RedbFeed, request: Request) -> (Vec<Seen>, Positions) {
    let mut subscription = feed.engine().subscribe(request.until_now()).unwrap();
    (drain(&mut subscription), subscription.positions())
}

pub fn read_all(feed: &RedbFeed) -> Vec<Seen> {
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
pub fn rollback_bound(feed: &RedbFeed, from: Positions) -> Seqno {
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
