//! Short ways to write to a feed and to read its tables.

use std::path::Path;
use std::sync::Arc;

pub use redb::Database;
use redb::{ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, TableHandle};
use seqfeed::stores::redb::{DatabaseReader, Options, RedbFeed, Table};
use seqfeed::{Config, Durability, Engine, Role};

pub use seqfeed::stores::redb as adapter;

pub use crate::adapters::feeds::*;
use crate::disk::Disk;

pub type Attached = RedbFeed;
pub type Place = Disk;
/// A database that a test and a feed can both hold.
pub type Shared = Arc<Database>;

pub type Definition = TableDefinition<'static, &'static [u8], &'static [u8]>;

pub const USERS: Definition = TableDefinition::new("users");
pub const ORDERS: Definition = TableDefinition::new("orders");
pub const NOTES: Definition = TableDefinition::new("notes");
pub const HISTORY: Definition = TableDefinition::new("seqfeed.history");
pub const META: TableDefinition<&str, &[u8]> = TableDefinition::new("seqfeed.meta");

pub const TABLES_HOLD_THE_EMPTY_KEY: bool = true;

impl Feed for RedbFeed {
    fn engine(&self) -> &Engine {
        self.as_ref()
    }
}

pub fn fresh(options: Options) -> RedbFeed {
    RedbFeed::attach(Disk::default().open(), options).unwrap()
}

pub fn options(partitions: u16) -> Options {
    Options::new(Config::new().partitions(partitions)).table(USERS)
}

pub fn replica_options(partitions: u16) -> Options {
    Options::new(Config::new().partitions(partitions).role(Role::Replica)).table(USERS)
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

pub fn value_in(table: &Table<'_>, key: &[u8]) -> Option<Vec<u8>> {
    table.get(key).unwrap().map(|row| row.value().to_vec())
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

pub fn plain_delete(db: &Database, table: Definition) {
    plain_write(db, |txn| assert!(txn.delete_table(table).unwrap()));
}

pub fn plain_rows(
    db: &impl Readable,
    table: TableDefinition<'_, &'static [u8], &'static [u8]>,
) -> Rows {
    let table = db.read().open_table(table).unwrap();
    let rows = table.iter().unwrap().map(Result::unwrap);
    rows.map(|(key, value)| (key.value().to_vec(), value.value().to_vec()))
        .collect()
}

pub fn has_table(db: &impl Readable, table: Definition) -> bool {
    let names = Vec::from_iter(db.read().list_tables().unwrap());
    names.iter().any(|found| found.name() == table.name())
}

pub fn read_point(feed: &RedbFeed) -> ReadTransaction {
    feed.database().begin_read().unwrap()
}

pub fn is_consistent_in(feed: &RedbFeed, txn: &ReadTransaction) -> bool {
    feed.is_consistent(txn, 0).unwrap()
}

pub trait Readable {
    fn read(&self) -> ReadTransaction;
}

impl Readable for Database {
    fn read(&self) -> ReadTransaction {
        self.begin_read().unwrap()
    }
}

impl Readable for Shared {
    fn read(&self) -> ReadTransaction {
        self.begin_read().unwrap()
    }
}

impl Readable for DatabaseReader {
    fn read(&self) -> ReadTransaction {
        self.begin_read().unwrap()
    }
}

pub fn table(name: &str) -> TableDefinition<'_, &'static [u8], &'static [u8]> {
    TableDefinition::new(name)
}

pub fn id_of(feed: &RedbFeed, table: Definition) -> u32 {
    feed.collection(table.name()).unwrap()
}

pub fn share(db: Database) -> Shared {
    Arc::new(db)
}

pub fn open_in(folder: &Path) -> Database {
    Database::create(folder.join("feed.redb")).unwrap()
}

/// Opens what `feed` has synced.
pub fn crash(feed: RedbFeed, disk: &Disk) -> Database {
    let crashed = disk.after_crash();
    drop(feed);
    crashed.open()
}

pub fn plain_remove(db: &Database, table: Definition, key: &[u8]) {
    plain_write(db, |txn| {
        assert!(
            txn.open_table(table)
                .unwrap()
                .remove(key)
                .unwrap()
                .is_some()
        )
    });
}

pub fn set_format(db: &Database, row: &[u8]) {
    plain_write(db, |txn| {
        drop(txn.open_table(META).unwrap().insert("format", row).unwrap())
    });
}

/// Every table, with its rows if it holds bytes or is the one with the format.
pub fn everything(db: &Database) -> Vec<(String, Rows)> {
    let txn = db.read();
    let dump = |name: &str| match txn.open_table(table(name)) {
        Ok(_) => plain_rows(db, table(name)),
        Err(_) if name == META.name() => {
            let meta = txn.open_table(META).unwrap();
            let rows = meta.iter().unwrap().map(Result::unwrap);
            rows.map(|(key, value)| (key.value().into(), value.value().into()))
                .collect()
        }
        Err(_) => Rows::new(),
    };
    txn.list_tables()
        .unwrap()
        .map(|table| (table.name().to_owned(), dump(table.name())))
        .collect()
}
