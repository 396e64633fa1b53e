//! Each mistake gets a typed error, and costs nothing that was committed.

use seqfeed::Durability::Synced;
use seqfeed::{ConfigError, Edit, MAX_KEY_BYTES, MAX_VALUE_BYTES, Seqno, TooLarge};

use crate::support::adapter::{AttachError, Options, TableError, WriteError};
use crate::support::*;

/// A database with twelve keys, and each kind of row in its history.
pub fn used_file(place: &Place) -> Shared {
    let db = share(place.open());
    plain_put(&db, USERS, &numbered(0..10, b"in a segment"));
    let feed = Attached::attach(db.clone(), options(1)).unwrap();
    feed.compact().unwrap();
    put(&feed, &numbered(0..2, b"in the journal"), Synced);
    put(&feed, &numbered(20..22, b"in the journal"), Synced);
    db
}

/// The error of an attach that must fail and write nothing.
pub fn refusal(db: &Shared, options: Options) -> AttachError {
    let before = everything(db);
    let error = Attached::attach(db.clone(), options).unwrap_err();
    assert!(
        everything(db) == before,
        "the database changed before: {error}"
    );
    error
}

#[test]
fn an_oversized_key_or_value_leaves_the_transaction_usable() {
    let place = Place::default();
    let feed = Attached::attach(place.open(), options(1)).unwrap();
    let (key, value) = (vec![1; MAX_KEY_BYTES + 1], vec![2; MAX_VALUE_BYTES + 1]);
    let txn = feed.begin_write().unwrap();
    {
        let mut table = txn.open_table(USERS).unwrap();
        let refused = [
            table.insert(&key, b"").map(drop).unwrap_err(),
            table.remove(&key).map(drop).unwrap_err(),
            table.insert(b"key", &value).map(drop).unwrap_err(),
        ];
        assert!(matches!(
            refused,
            [
                WriteError::TooLarge(TooLarge::Key(_)),
                WriteError::TooLarge(TooLarge::Key(_)),
                WriteError::TooLarge(TooLarge::Value(_)),
            ]
        ));
        let longest = Edit::put(&key[1..], &value[1..]);
        assert_eq!(table.apply(longest).unwrap(), Some(Seqno(1)));
    }
    txn.commit().unwrap();
    feed.close().unwrap();

    let feed = Attached::attach(place.open(), options(1)).unwrap();
    let largest = Rows::from([(key[1..].to_vec(), value[1..].to_vec())]);
    assert!(applied(&read_all(&feed), 0) == largest);
    assert!(plain_rows(feed.database(), USERS) == largest);
}

#[test]
fn bad_options_are_refused_before_anything_is_written() {
    let place = Place::default();
    let db = share(place.open());
    let error = refusal(&db, options(0));
    assert!(matches!(
        error,
        AttachError::Config(ConfigError::Partitions(0))
    ));
    let error = refusal(&db, options(1).table(HISTORY));
    assert!(
        matches!(error, AttachError::Table(TableError::ReservedName(name)) if name == "seqfeed.history")
    );
}

#[test]
fn a_second_feed_on_one_database_is_refused() {
    let place = Place::default();
    let db = used_file(&place);
    // It waits for its comparison, and so writes nothing later.
    let first = Attached::attach(db.clone(), options(1).verify(true)).unwrap();
    for _ in 0..2 {
        let error = refusal(&db, options(1));
        assert!(matches!(error, AttachError::AlreadyAttached));
    }
    drop(first);
    Attached::attach(db, options(1)).unwrap();
}

#[test]
fn another_partition_count_is_refused() {
    let place = Place::default();
    let error = refusal(&used_file(&place), options(2));
    let AttachError::PartitionCount {
        stored, configured, ..
    } = error
    else {
        panic!("unexpected {error:?}");
    };
    assert_eq!((stored, configured), (1, 2));
}

#[test]
fn an_oversized_existing_row_is_named() {
    let places = [Place::default(), Place::default()];
    for db in [share(places[0].open()), used_file(&places[1])] {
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
fn a_newer_format_is_refused_whatever_its_tables() {
    let place = Place::default();
    let db = used_file(&place);
    set_format(&db, &3_u32.to_le_bytes());
    plain_delete(&db, HISTORY);
    let error = refusal(&db, options(1).table(NOTES).verify(true));
    assert!(matches!(
        error,
        AttachError::NewerFormat {
            found: 3,
            supported: 2,
            ..
        }
    ));
}
