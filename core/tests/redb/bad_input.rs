//! Each mistake gets a typed error, and costs nothing that was committed.

use std::sync::Arc;

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableHandle};
use seqfeed::Durability::Synced;
use seqfeed::stores::redb::{
    AttachError, Damage, FileError, Options, RedbFeed, TableError, WriteError,
};
use seqfeed::{ConfigError, MAX_KEY_BYTES, MAX_VALUE_BYTES, Request, Seqno, TooLarge};

use crate::disk::Disk;
use crate::support::*;

type Own<K> = TableDefinition<'static, K, &'static [u8]>;

const META: Own<&str> = TableDefinition::new("seqfeed.meta");
const STATES: Own<u16> = TableDefinition::new("seqfeed.states");
const HEADS: Own<u16> = TableDefinition::new("seqfeed.heads");
const JOURNAL: Own<u64> = TableDefinition::new("seqfeed.journal");
const BLOCKS: Own<(u16, u64)> = TableDefinition::new("seqfeed.blocks");
const MARKS: Own<(u16, u64)> = TableDefinition::new("seqfeed.marks");
const INDEX: Own<&[u8]> = TableDefinition::new("seqfeed.index");

/// A file with rows in each of the feed's tables.
fn used_file() -> Arc<Database> {
    let db = Arc::new(Disk::default().open());
    plain_put(&db, USERS, &numbered(0..10, b"folded"));
    let feed = RedbFeed::attach(Arc::clone(&db), options(1)).unwrap();
    put(&feed, &numbered(0..2, b"in the journal"), Synced);
    put(&feed, &numbered(20..22, b"in the journal"), Synced);
    db
}

/// The names of all tables, and the rows of those that these tests use.
fn contents(db: &Database) -> Vec<Vec<u8>> {
    fn dump<K: redb::Key>(txn: &redb::ReadTransaction, table: Own<K>, out: &mut Vec<Vec<u8>>) {
        if let Ok(table) = txn.open_table(table) {
            for (key, value) in table.iter().unwrap().map(Result::unwrap) {
                out.push(K::as_bytes(&key.value()).as_ref().to_vec());
                out.push(value.value().to_vec());
            }
        }
    }
    let txn = db.begin_read().unwrap();
    let names = txn.list_tables().unwrap().map(|table| table.name().into());
    let mut out = Vec::from_iter(names);
    dump(&txn, META, &mut out);
    dump(&txn, JOURNAL, &mut out);
    for table in [STATES, HEADS] {
        dump(&txn, table, &mut out);
    }
    for table in [BLOCKS, MARKS] {
        dump(&txn, table, &mut out);
    }
    for table in [INDEX, USERS, ORDERS] {
        dump(&txn, table, &mut out);
    }
    out
}

/// The error of an attach that must fail and write nothing.
fn refusal(db: &Arc<Database>, options: Options) -> AttachError {
    let before = contents(db);
    let error = RedbFeed::attach(Arc::clone(db), options).unwrap_err();
    assert!(contents(db) == before, "the file changed before: {error}");
    error
}

fn damage_found(db: &Arc<Database>) -> Damage {
    match refusal(db, options(1)) {
        AttachError::File(FileError::Damaged(damage)) => damage,
        other => panic!("unexpected {other:?}"),
    }
}

/// Replaces the first row of `table`, and returns what it was.
fn swap_first_row<K: redb::Key>(db: &Database, table: Own<K>, row: &[u8]) -> Vec<u8> {
    let mut old = Vec::new();
    plain_write(db, |txn| {
        let mut table = txn.open_table(table).unwrap();
        let key = {
            let (key, _) = table.first().unwrap().unwrap();
            K::as_bytes(&key.value()).as_ref().to_vec()
        };
        let replaced = table.insert(K::from_bytes(&key), row).unwrap();
        old = replaced.unwrap().value().to_vec();
    });
    old
}

#[test]
fn an_oversized_key_or_value_leaves_the_transaction_usable() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    let (key, value) = (vec![1; MAX_KEY_BYTES + 1], vec![2; MAX_VALUE_BYTES + 1]);
    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(USERS).unwrap();
    let refused = [
        table.insert(&key, b"").unwrap_err(),
        table.remove(&key).unwrap_err(),
        table.insert(b"key", &value).unwrap_err(),
    ];
    assert!(matches!(
        refused,
        [
            WriteError::TooLarge(TooLarge::Key(_)),
            WriteError::TooLarge(TooLarge::Key(_)),
            WriteError::TooLarge(TooLarge::Value(_)),
        ]
    ));
    assert_eq!(table.insert(&key[1..], &value[1..]).unwrap(), Seqno(1));
    drop(table);
    txn.commit().unwrap();
    feed.close().unwrap();

    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    let largest = Rows::from([(key[1..].to_vec(), value[1..].to_vec())]);
    assert!(applied(&read_all(&feed), 0) == largest);
    assert!(plain_rows(feed.database(), USERS) == largest);
}

#[test]
fn a_table_cannot_be_opened_in_the_wrong_way() {
    let feed = RedbFeed::attach(Disk::default().open(), options(1)).unwrap();
    let txn = feed.begin_write().unwrap();
    assert!(matches!(txn.open_table(ORDERS), Err(WriteError::NotFed(name)) if name == "orders"));
    for table in [USERS, INDEX] {
        let refused = txn.open_unfed_table(table);
        assert!(matches!(refused, Err(WriteError::Fed(name)) if name == table.name()));
    }
    let mut users = txn.open_table(USERS).unwrap();
    assert!(matches!(txn.open_table(USERS), Err(WriteError::Table(_))));
    users.insert(b"key", b"value").unwrap();
    drop(users);
    txn.commit().unwrap();
    assert_eq!(read_all(&feed).len(), 1);
}

#[test]
fn bad_options_are_refused_before_anything_is_written() {
    let db = Arc::new(Disk::default().open());
    let error = refusal(&db, options(0));
    assert!(matches!(
        error,
        AttachError::Config(ConfigError::Partitions(0))
    ));
    let error = refusal(&db, options(1).table(INDEX));
    assert!(
        matches!(error, AttachError::Table(TableError::ReservedName(name)) if name == INDEX.name())
    );
}

#[test]
fn a_second_feed_on_one_database_is_refused() {
    let db = used_file();
    let first = RedbFeed::attach(Arc::clone(&db), options(1)).unwrap();
    let error = refusal(&db, options(1));
    assert!(matches!(error, AttachError::AlreadyAttached));
    drop(first);
    RedbFeed::attach(db, options(1)).unwrap();
}

#[test]
fn another_partition_count_is_refused() {
    let error = refusal(&used_file(), options(2));
    let AttachError::PartitionCount {
        stored, configured, ..
    } = error
    else {
        panic!("unexpected {error:?}");
    };
    assert_eq!((stored, configured), (1, 2));
}

#[test]
fn a_newer_format_is_refused_whatever_its_tables() {
    let db = used_file();
    plain_write(&db, |txn| {
        let mut meta = txn.open_table(META).unwrap();
        meta.insert("format", &3u32.to_le_bytes()[..]).unwrap();
        txn.delete_table(MARKS).unwrap();
    });
    let error = refusal(&db, options(1));
    assert!(matches!(error, AttachError::NewerFormat { found: 3, .. }));
}

#[test]
fn a_table_of_another_type_is_refused() {
    let db = used_file();
    let typed = TableDefinition::<u64, &str>::new("orders");
    plain_write(&db, |txn| drop(txn.open_table(typed).unwrap()));
    let error = refusal(&db, options(1).table(ORDERS));
    assert!(
        matches!(error, AttachError::Table(TableError::Type { table, .. }) if table == "orders")
    );
}

#[test]
fn an_oversized_existing_row_is_named() {
    for db in [Arc::new(Disk::default().open()), used_file()] {
        let mut rows = numbered(0..10, b"fine");
        rows.insert(b"z\n\xff".repeat(MAX_KEY_BYTES), Vec::new());
        plain_put(&db, ORDERS, &rows);
        let error = refusal(&db, options(1).table(ORDERS));
        assert!(matches!(
            error,
            AttachError::Table(TableError::RowTooLarge { .. })
        ));
        let text = error.to_string();
        assert!(
            text.contains(r#""z\n\xffz"#) && text.contains("orders"),
            "{text}"
        );
        assert!(text.len() < 400, "{text}");
    }
}

#[test]
fn every_changed_byte_and_every_cut_of_a_record_is_found() {
    fn check<K: redb::Key>(table: Own<K>, expected: Damage) {
        let db = used_file();
        let sound = swap_first_row(&db, table, &[]);
        for at in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[at] ^= 0x81;
            for row in [&flipped, &sound[..at]] {
                swap_first_row(&db, table, row);
                assert_eq!(damage_found(&db), expected, "at byte {at}");
            }
        }
        swap_first_row(&db, table, &sound);
        let feed = RedbFeed::attach(db, options(1)).unwrap();
        assert_eq!(read_all(&feed).len(), 12);
    }
    check(META, Damage::Catalog);
    check(STATES, Damage::State(0));
    check(HEADS, Damage::Head(0));
    check(JOURNAL, Damage::Journal);
    check(BLOCKS, Damage::Block(0));
    check(MARKS, Damage::Block(0));
    check(INDEX, Damage::Index(0));
}

#[test]
fn a_lost_table_or_journal_row_is_found() {
    for name in [META.name(), JOURNAL.name(), BLOCKS.name()] {
        let db = used_file();
        plain_write(&db, |txn| {
            assert!(txn.delete_table(Definition::new(name)).unwrap());
        });
        assert_eq!(damage_found(&db), Damage::Table(name.to_owned()));
    }
    let db = used_file();
    plain_write(&db, |txn| {
        txn.open_table(JOURNAL).unwrap().pop_first().unwrap();
    });
    assert_eq!(damage_found(&db), Damage::Journal);
}

#[test]
fn a_damaged_block_fails_the_stream_and_new_records_repair_it() {
    let db = used_file();
    let feed = RedbFeed::attach(Arc::clone(&db), options(1)).unwrap();
    let (_, positions) = read(&feed, Request::from_start());
    swap_first_row(&db, BLOCKS, b"damaged");
    let mut subscription = feed.engine().subscribe(Request::from_start()).unwrap();
    let error = subscription.recv_timeout(DEADLINE).unwrap_err().to_string();
    assert!(error.contains("a block of partition 0"), "{error}");
    drop(feed);

    plain_write(&db, |txn| {
        let tables = Vec::from_iter(txn.list_tables().unwrap());
        for table in tables.into_iter().filter(|table| table.name() != "users") {
            txn.delete_table(table).unwrap();
        }
    });
    let feed = RedbFeed::attach(Arc::clone(&db), options(1)).unwrap();
    assert_eq!(rollback_bound(&feed, positions), Seqno::ZERO);
    assert_eq!(applied(&read_all(&feed), 0), plain_rows(&db, USERS));
}
