//! Short ways to write to a feed and to read its tables.

use std::ops::Deref;
use std::path::Path;

pub use fjall::Database;
use fjall::{Keyspace, KeyspaceCreateOptions, PersistMode};
use seqfeed::stores::fjall::{AttachError, FeedSnapshot, FjallFeed, Options, Table, WriteError};
use seqfeed::{Config, Durability, Engine, Role};
use tempfile::TempDir;

pub use seqfeed::stores::fjall as adapter;

pub use crate::adapters::feeds::*;

/// A database that a test and a feed can both hold.
pub type Shared = Database;
pub type Place = Folder;
pub type Definition = &'static str;

pub const USERS: &str = "users";
pub const ORDERS: &str = "orders";
pub const NOTES: &str = "notes";
pub const HISTORY: &str = "seqfeed.history";
pub const META: &str = "seqfeed.meta";

pub const TABLES_HOLD_THE_EMPTY_KEY: bool = false;

/// A feed, and a handle of the test's own to its database.
#[derive(Debug)]
pub struct Attached(FjallFeed, Handle);

struct Handle(Database);

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Database")
    }
}

impl Attached {
    pub fn attach(db: Database, options: Options) -> Result<Self, AttachError> {
        Ok(Self(FjallFeed::attach(db.clone(), options)?, Handle(db)))
    }

    pub fn database(&self) -> &Database {
        &self.1.0
    }

    pub fn close(self) -> Result<(), WriteError> {
        self.0.close()
    }
}

impl Deref for Attached {
    type Target = FjallFeed;

    fn deref(&self) -> &FjallFeed {
        &self.0
    }
}

impl Feed for Attached {
    fn engine(&self) -> &Engine {
        self.0.as_ref()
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

    pub fn attach(&self, options: Options) -> Attached {
        Attached::attach(self.open(), options).unwrap()
    }
}

/// A feed whose folder goes with it.
pub fn fresh(options: Options) -> Attached {
    let builder = Database::builder(TempDir::new().unwrap().keep());
    Attached::attach(builder.temporary(true).open().unwrap(), options).unwrap()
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

pub fn read_point(feed: &FjallFeed) -> FeedSnapshot<'_> {
    feed.snapshot()
}

pub fn is_consistent_in(feed: &FjallFeed, snapshot: &FeedSnapshot<'_>) -> bool {
    feed.is_consistent(snapshot, 0).unwrap()
}

pub fn table(name: &str) -> &str {
    name
}

pub fn id_of(feed: &FjallFeed, table: &str) -> u32 {
    feed.collection(table).unwrap()
}

pub fn share(db: Database) -> Shared {
    db
}

/// Commits stay in fjall's own buffer, so that a kill loses some of those that were not synced.
pub fn open_in(folder: &Path) -> Database {
    Database::builder(folder)
        .manual_journal_persist(true)
        .open()
        .unwrap()
}

/// Drops `feed` without closing it. Only a kill makes fjall lose commits.
pub fn crash(feed: Attached, folder: &Folder) -> Database {
    drop(feed);
    folder.open()
}

pub fn plain_remove(db: &Database, table: &str, key: &[u8]) {
    keyspace(db, table).remove(key).unwrap();
}

pub fn set_format(db: &Database, row: &[u8]) {
    keyspace(db, META).insert("format", row).unwrap();
}
