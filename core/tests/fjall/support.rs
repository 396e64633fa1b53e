//! Short ways to write to a feed and to read its tables.

use std::ops::Range;

use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode};
use seqfeed::stores::fjall::{FjallFeed, Options, Table, WriteError};
use seqfeed::{Config, Durability, Engine, Role};
use tempfile::TempDir;

pub use seqfeed::stores::fjall as adapter;

pub use crate::adapters::feeds::*;

pub type Attached = FjallFeed;
pub type Place = Folder;
pub type Definition = &'static str;

pub const USERS: &str = "users";
pub const ORDERS: &str = "orders";
pub const NOTES: &str = "notes";

pub const TABLES_HOLD_THE_EMPTY_KEY: bool = false;
/// An adoption takes many commits, and one that is cut short keeps those that it has made.
pub const ROWS_OF_A_CUT_ADOPTION: Range<usize> = 1000..3000;

impl Feed for FjallFeed {
    fn engine(&self) -> &Engine {
        self.engine()
    }
}

pub struct Folder(pub TempDir);

impl Default for Folder {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

impl Folder {
    pub fn open(&self) -> Database {
        Database::builder(&self.0).open().unwrap()
    }

    pub fn attach(&self, options: Options) -> FjallFeed {
        FjallFeed::attach(self.open(), options).unwrap()
    }
}

/// A feed whose folder goes with it.
pub fn fresh(options: Options) -> FjallFeed {
    let builder = Database::builder(TempDir::new().unwrap().keep());
    FjallFeed::attach(builder.temporary(true).open().unwrap(), options).unwrap()
}

pub fn options(partitions: u16) -> Options {
    Options::new(Config::new().partitions(partitions)).table(USERS)
}

pub fn replica_options(partitions: u16) -> Options {
    Options::new(Config::new().partitions(partitions).role(Role::Replica)).table(USERS)
}

pub fn try_put(
    feed: &FjallFeed,
    table: &str,
    rows: &Rows,
    durability: Durability,
) -> Result<(), WriteError> {
    let mut txn = feed.begin_write()?;
    txn.set_durability(durability);
    let mut table = txn.open_table(table)?;
    for (key, value) in rows {
        table.insert(key, value)?;
    }
    txn.commit()
}

pub fn put_in(feed: &FjallFeed, table: &str, rows: &Rows, durability: Durability) {
    try_put(feed, table, rows, durability).unwrap();
}

pub fn put(feed: &FjallFeed, rows: &Rows, durability: Durability) {
    put_in(feed, USERS, rows, durability);
}

pub fn remove(feed: &FjallFeed, numbers: impl IntoIterator<Item = u32>, durability: Durability) {
    let mut txn = feed.begin_write().unwrap();
    txn.set_durability(durability);
    let mut table = txn.open_table(USERS).unwrap();
    for number in numbers {
        table.remove(&key(number)).unwrap().unwrap();
    }
    txn.commit().unwrap();
}

pub fn value_in(table: &Table<'_>, key: &[u8]) -> Option<Vec<u8>> {
    table.get(key).unwrap().map(|row| row.to_vec())
}

pub fn has_table(db: &Database, name: &str) -> bool {
    db.keyspace_exists(name)
}

pub fn keyspace(db: &Database, name: &str) -> Keyspace {
    db.keyspace(name, KeyspaceCreateOptions::default).unwrap()
}

pub fn plain_put(db: &Database, table: &str, rows: &Rows) {
    let (mut batch, keyspace) = (db.batch(), keyspace(db, table));
    for (key, value) in rows {
        batch.insert(&keyspace, key, value);
    }
    batch.commit().unwrap();
}

pub fn plain_delete(db: &Database, table: &str) {
    db.delete_keyspace(keyspace(db, table)).unwrap();
}

pub fn plain_rows(db: &Database, table: &str) -> Rows {
    assert!(db.keyspace_exists(table), "there is no keyspace {table}");
    let rows = keyspace(db, table).iter();
    let rows = rows.map(|row| row.into_inner().unwrap());
    rows.map(|(key, value)| (key.to_vec(), value.to_vec()))
        .collect()
}

/// Every keyspace, the feed's own included.
pub fn everything(db: &Database) -> Vec<(String, Rows)> {
    let names = db.list_keyspace_names();
    let mut all =
        Vec::from_iter((names.iter()).map(|name| (name.to_string(), plain_rows(db, name))));
    all.sort();
    all
}

/// Has a flush fail, after which fjall refuses every commit and sync.
pub fn break_database(db: &Database) {
    let tiny = || KeyspaceCreateOptions::default().max_memtable_size(1);
    let doomed = db.keyspace("doomed", tiny).unwrap();
    std::fs::remove_dir_all(doomed.path()).unwrap();
    doomed.insert("key", "value").unwrap();
    until(|| db.persist(PersistMode::Buffer).is_err());
}

pub fn read_point(feed: &FjallFeed) -> fjall::Snapshot {
    feed.snapshot()
}

pub fn is_consistent_in(feed: &FjallFeed, snapshot: &fjall::Snapshot) -> bool {
    feed.is_consistent(snapshot, 0).unwrap()
}
