//! Wrong options, names, rows and records get a typed error, and nothing is lost.

use fjall::Database;
use seqfeed::Durability::Synced;
use seqfeed::stores::fjall::{
    AttachError, Damage, FileError, FjallFeed, Options, TableError, WriteError,
};
use seqfeed::{
    Config, MAX_KEY_BYTES, MAX_VALUE_BYTES, RecvTimeoutError, Request, Role, TooLarge, partition_of,
};

use crate::support::*;

/// A database whose feed has been closed.
fn with_a_feed(folder: &Folder) -> Database {
    let db = folder.open();
    let feed = FjallFeed::attach(db.clone(), options(2)).unwrap();
    put(&feed, &numbered(0..10, b"v"), Synced);
    db
}

fn refused_untouched(db: &Database, options: Options) -> AttachError {
    let before = everything(db);
    let error = FjallFeed::attach(db.clone(), options).unwrap_err();
    assert!(everything(db) == before, "{error}");
    error
}

#[test]
fn options_that_do_not_suit_are_refused_before_any_write() {
    let folder = Folder::default();
    let db = folder.open();
    let error = refused_untouched(&db, Options::new(Config::new().partitions(0)));
    assert!(matches!(error, AttachError::Config(_)));

    let table_error = |name: &str| match refused_untouched(&db, options(1).table(name)) {
        AttachError::Table(error) => error,
        other => panic!("{other}"),
    };
    assert!(matches!(table_error(""), TableError::NameLength(0)));
    assert!(matches!(
        table_error(&"n".repeat(256)),
        TableError::NameLength(256)
    ));
    assert!(matches!(
        table_error("seqfeed.meta"),
        TableError::ReservedName(_)
    ));
    let long = vec![b'k'; MAX_KEY_BYTES + 1];
    keyspace(&db, NOTES).insert(&long, "v").unwrap();
    assert!(matches!(table_error(NOTES), TableError::RowTooLarge { key, .. } if key == long));
}

#[test]
fn a_database_has_one_feed_with_one_partition_count() {
    let folder = Folder::default();
    let db = with_a_feed(&folder);
    let error = refused_untouched(&db, options(3));
    assert!(matches!(
        error,
        AttachError::PartitionCount {
            stored: 2,
            configured: 3,
            ..
        }
    ));
    let _first = FjallFeed::attach(db.clone(), options(2)).unwrap();
    for _ in 0..2 {
        let error = refused_untouched(&db, options(2));
        assert!(matches!(error, AttachError::AlreadyAttached));
    }
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let folder = Folder::default();
    let db = with_a_feed(&folder);
    let meta = keyspace(&db, "seqfeed.meta");
    meta.insert("format", 3_u32.to_le_bytes()).unwrap();
    // It need not have the same keyspaces.
    db.delete_keyspace(keyspace(&db, "seqfeed.records"))
        .unwrap();
    let error = refused_untouched(&db, options(2).table(NOTES).verify(true));
    assert!(matches!(
        error,
        AttachError::NewerFormat {
            found: 3,
            supported: 2,
            ..
        }
    ));
}

#[test]
fn damaged_records_are_named_and_can_be_replaced() {
    let folder = Folder::default();
    let db = with_a_feed(&folder);
    let damage = || match refused_untouched(&db, options(2)) {
        AttachError::File(FileError::Damaged(damage)) => damage,
        other => panic!("{other}"),
    };
    let rows: [(_, &[u8], _); 4] = [
        ("seqfeed.meta", b"format", Damage::Catalog),
        ("seqfeed.meta", b"catalog", Damage::Catalog),
        ("seqfeed.records", b"s\0\x01", Damage::State(1)),
        ("seqfeed.records", b"h\0\x01", Damage::Head(1)),
    ];
    for (name, key, expected) in rows {
        let own = keyspace(&db, name);
        let intact = own.get(key).unwrap().unwrap();
        let mut flipped = intact.to_vec();
        // The format has no checksum, and any number but zero names a format.
        flipped[0] = if key == b"format" { 0 } else { intact[0] ^ 1 };
        for row in [&flipped[..], &intact[1..], &[]] {
            own.insert(key, row).unwrap();
            assert_eq!(damage(), expected);
        }
        own.insert(key, intact).unwrap();
    }
    db.delete_keyspace(keyspace(&db, "seqfeed.records"))
        .unwrap();
    assert_eq!(damage(), Damage::Table("seqfeed.records".to_owned()));

    db.delete_keyspace(keyspace(&db, "seqfeed.meta")).unwrap();
    let feed = FjallFeed::attach(db, options(2)).unwrap();
    assert_eq!(applied(&read_all(&feed), 0), numbered(0..10, b"v"));
}

#[test]
fn a_damaged_change_fails_its_stream() {
    let folder = Folder::default();
    let db = with_a_feed(&folder);
    let records = keyspace(&db, "seqfeed.records");
    let (key, row) = records.prefix("c").next().unwrap().into_inner().unwrap();
    let mut row = row.to_vec();
    // The value's one byte, before the checksum.
    *row.iter_mut().nth_back(4).unwrap() ^= 1;
    records.insert(key, row).unwrap();

    let feed = FjallFeed::attach(db, options(2)).unwrap();
    let request = Request::from_start().partitions([0]);
    let told = feed
        .engine()
        .subscribe(request)
        .unwrap()
        .recv_timeout(DEADLINE);
    let Err(RecvTimeoutError::Recv(error)) = told else {
        panic!("{told:?}");
    };
    assert!(
        error.to_string().contains(&Damage::Entry.to_string()),
        "{error}"
    );
}

#[test]
fn a_damaged_index_poisons_the_transaction() {
    let feed = fresh(options(1));
    put(&feed, &numbered([0], b"old"), Synced);
    let index_key = [&b"i\0\0\0\0\0\0"[..], &key(0)].concat();
    let records = keyspace(feed.database(), "seqfeed.records");
    records.insert(index_key, "damaged").unwrap();

    let txn = feed.begin_write().unwrap();
    let mut users = txn.open_table(USERS).unwrap();
    users.insert(&key(1), b"new").unwrap();
    let failed = users.insert(&key(0), b"new");
    assert!(matches!(
        failed,
        Err(WriteError::File(FileError::Damaged(Damage::Index(0))))
    ));
    assert!(matches!(txn.commit(), Err(WriteError::Poisoned)));
    assert_eq!(plain_rows(feed.database(), USERS), numbered([0], b"old"));
    put(&feed, &numbered([2], b"later"), Synced);
}

#[test]
fn a_refused_write_leaves_the_transaction_usable() {
    let feed = fresh(options(2));
    feed.engine().set_role(1, Role::Replica).unwrap();
    let in_partition = |id| {
        (0..)
            .map(key)
            .find(|key| partition_of(key, 2) == id)
            .unwrap()
    };
    let txn = feed.begin_write().unwrap();
    assert!(matches!(txn.open_table(NOTES), Err(WriteError::NotFed(_))));
    for name in [USERS, "seqfeed.records"] {
        assert!(matches!(
            txn.open_unfed_table(name),
            Err(WriteError::Fed(_))
        ));
    }
    assert!(matches!(
        txn.open_unfed_table(""),
        Err(WriteError::NameLength(0))
    ));

    let (mut users, huge) = (txn.open_table(USERS).unwrap(), vec![0; MAX_VALUE_BYTES + 1]);
    let refused = users.insert(&huge[..=MAX_KEY_BYTES], b"");
    assert!(matches!(
        refused,
        Err(WriteError::TooLarge(TooLarge::Key(_)))
    ));
    let refused = users.insert(&in_partition(0), &huge);
    assert!(matches!(
        refused,
        Err(WriteError::TooLarge(TooLarge::Value(_)))
    ));
    assert!(matches!(users.remove(&huge), Err(WriteError::TooLarge(_))));
    assert_eq!(users.get(&huge).unwrap(), None);
    let refused = users.insert(&in_partition(1), b"");
    assert!(matches!(refused, Err(WriteError::Unavailable(_))));

    let mut notes = txn.open_unfed_table(NOTES).unwrap();
    for key in [&[], &huge[..1 << 16]] {
        for refused in [
            notes.insert(key, b""),
            notes.remove(key),
            notes.get(key).map(drop),
        ] {
            assert!(matches!(refused, Err(WriteError::UnfedRow { .. })));
        }
    }
    users.insert(&in_partition(0), b"v").unwrap();
    txn.commit().unwrap();
    assert_eq!(read_all(&feed).len(), 1);
    assert_eq!(plain_rows(feed.database(), USERS).len(), 1);
}
