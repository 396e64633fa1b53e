//! A feed of one partition on a redb file, and short ways to write to it and to read it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use redb::{Database, ReadableTable, TableDefinition};
use seqfeed::stores::map::Feed;
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{
    Config, Edit, Event, Metadata, Op, PartitionInfo, Request, Role, Seqno, Subscription,
};
use tempfile::TempDir;

use crate::link::Link;

pub type Rows = BTreeMap<Vec<u8>, Vec<u8>>;
pub type Definition = TableDefinition<'static, &'static [u8], &'static [u8]>;

pub const USERS: Definition = TableDefinition::new("users");
pub const NOTES: Definition = TableDefinition::new("notes");
const DEADLINE: Duration = Duration::from_secs(60);

pub struct Node {
    pub feed: RedbFeed,
    folder: TempDir,
}

impl Node {
    pub fn new(role: Role) -> Self {
        Self::open(TempDir::new().unwrap(), role, USERS)
    }

    pub fn open(folder: TempDir, role: Role, table: Definition) -> Self {
        let options = Options::new(Config::new().partitions(1).role(role)).table(table);
        let database = Database::create(folder.path().join("db")).unwrap();
        let feed = RedbFeed::attach(database, options).unwrap();
        Self { feed, folder }
    }

    /// Closes a replica, writes these rows with plain redb, and attaches it again.
    pub fn reattach(self, rows: impl IntoIterator<Item = (u32, Option<&'static str>)>) -> Self {
        self.reattach_in(USERS, rows)
    }

    pub fn reattach_in(
        self,
        table: Definition,
        rows: impl IntoIterator<Item = (u32, Option<&'static str>)>,
    ) -> Self {
        self.feed.close().unwrap();
        let database = Database::create(self.folder.path().join("db")).unwrap();
        let txn = database.begin_write().unwrap();
        let mut table = txn.open_table(table).unwrap();
        for (number, value) in rows {
            match value {
                Some(value) => table.insert(&*key(number), value.as_bytes()).unwrap(),
                None => table.remove(&*key(number)).unwrap(),
            };
        }
        drop(table);
        txn.commit().unwrap();
        drop(database);
        Self::open(self.folder, Role::Replica, USERS)
    }

    /// Returns the rows, and whether the feed calls them consistent.
    pub fn read(&self) -> (Rows, bool) {
        self.read_in(USERS)
    }

    pub fn read_in(&self, table: Definition) -> (Rows, bool) {
        let txn = self.feed.database().begin_read().unwrap();
        let table = txn.open_table(table).unwrap();
        let rows = table.iter().unwrap().map(Result::unwrap);
        let rows = rows.map(|(key, value)| (key.value().to_vec(), value.value().to_vec()));
        (rows.collect(), self.feed.is_consistent(&txn, 0).unwrap())
    }

    pub fn assert_equals(&self, source: &Self) {
        assert!(self.read() == (source.read().0, true), "the rows differ");
        let mut histories = [self, source].map(|node| history(&node.feed));
        // The source's log in memory may still serve a tombstone that its store has purged.
        let purged = info(&source.feed).purge_seqno;
        for history in &mut histories {
            history.retain(|_, (seqno, op, ..)| !op.is_tombstone() || *seqno > purged);
        }
        assert_eq!(histories[0], histories[1]);
        assert!(info(&self.feed).is_whole());
    }
}

pub fn key(number: u32) -> Vec<u8> {
    format!("key-{number:08}").into_bytes()
}

pub fn info(feed: &Feed) -> PartitionInfo {
    feed.engine().partition(0).unwrap().info()
}

/// Commits one transaction, which removes the keys if there is no value. Returns the high seqno.
pub fn write(feed: &Feed, numbers: impl IntoIterator<Item = u32>, value: Option<&[u8]>) -> Seqno {
    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table("users").unwrap();
    for number in numbers {
        match value {
            Some(value) => _ = table.insert(&key(number), value).unwrap(),
            None => _ = table.remove(&key(number)).unwrap().unwrap(),
        }
    }
    txn.commit().unwrap();
    info(feed).high_seqno
}

pub fn put(feed: &Feed, numbers: impl IntoIterator<Item = u32>, value: &str) -> Seqno {
    write(feed, numbers, Some(value.as_bytes()))
}

/// Puts one row with a CAS and flags, which a repair must restore too.
pub fn put_with_metadata(node: &Node, table: Definition, number: u32, value: &str) {
    let (txn, key) = (node.feed.begin_write().unwrap(), key(number));
    let mut metadata = Metadata::default();
    (metadata.cas, metadata.flags) = (info(&node.feed).high_seqno.0 + 1, 7);
    let edit = Edit::put(&key, value.as_bytes()).with_metadata(metadata);
    txn.open_table(table).unwrap().apply(edit).unwrap();
    txn.commit().unwrap();
}

pub fn remove(feed: &Feed, numbers: impl IntoIterator<Item = u32>) -> Seqno {
    write(feed, numbers, None)
}

/// Returns an active node with `rows` rows, and a replica that has them.
pub fn pair(rows: u32) -> [Node; 2] {
    let (active, replica) = (Node::new(Role::Active), Node::new(Role::Replica));
    put(&active.feed, 0..rows, "shared");
    Link::new(&active.feed, &replica.feed).converge();
    [active, replica]
}

pub fn fail_over(old: &Feed, new: &Feed) {
    old.engine().set_role(0, Role::Replica).unwrap();
    new.engine().set_role(0, Role::Active).unwrap();
}

pub fn next(subscription: &mut Subscription) -> Option<Event> {
    subscription.recv_timeout(DEADLINE).unwrap()
}

/// Each key's last change, by collection and key.
pub type History = BTreeMap<(u32, Vec<u8>), (Seqno, Op, Metadata, Vec<u8>)>;

/// Returns what a subscriber gets from the start, with the tombstones.
pub fn history(feed: &Feed) -> History {
    let request = Request::from_start().until_now();
    let (mut reader, mut last) = (feed.engine().subscribe(request).unwrap(), History::new());
    while let Some(Event::Batch(batch)) = next(&mut reader) {
        batch.collection_changes().for_each(drop);
        for change in batch.changes() {
            let (metadata, value) = (change.metadata(), change.value().to_vec());
            let key = (metadata.collection, change.key().to_vec());
            last.insert(key, (change.seqno(), change.op(), metadata, value));
        }
    }
    last
}

/// Waits for what another thread is bringing about.
pub fn until(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !is_so() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::yield_now();
    }
}
