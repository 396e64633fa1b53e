//! Short ways to write to a feed and to read its tables.

use std::ops::Range;

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableHandle};
use seqfeed::stores::redb::{Options, RedbFeed, Table};
use seqfeed::{Config, Durability, Engine, Role};

pub use seqfeed::stores::redb as adapter;

pub use crate::adapters::feeds::*;
use crate::disk::Disk;

pub type Attached = RedbFeed;
pub type Place = Disk;

pub type Definition = TableDefinition<'static, &'static [u8], &'static [u8]>;

pub const USERS: Definition = TableDefinition::new("users");
pub const ORDERS: Definition = TableDefinition::new("orders");
pub const NOTES: Definition = TableDefinition::new("notes");

pub const TABLES_HOLD_THE_EMPTY_KEY: bool = true;
/// An adoption is one commit, so of one that is cut short there is only the write that stopped it.
pub const ROWS_OF_A_CUT_ADOPTION: Range<usize> = 1..2;

impl Feed for RedbFeed {
    fn engine(&self) -> &Engine {
        self.engine()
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

pub fn read_point(feed: &RedbFeed) -> redb::ReadTransaction {
    feed.database().begin_read().unwrap()
}

pub fn is_consistent_in(feed: &RedbFeed, txn: &redb::ReadTransaction) -> bool {
    feed.is_consistent(txn, 0).unwrap()
}
