//! Names and rows that fjall cannot hold get a typed error, and nothing is lost.

use seqfeed::stores::fjall::{AttachError, TableError, WriteError};
use seqfeed::{MAX_KEY_BYTES, MAX_VALUE_BYTES, Role, TooLarge, partition_of};

use crate::adapters::bad_input::refusal;
use crate::support::*;

#[test]
fn options_that_do_not_suit_are_refused_before_any_write() {
    let folder = Folder::default();
    let db = folder.open();
    let table_error = |name: &str| match refusal(&db, options(1).table(name)) {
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
    for name in [USERS, HISTORY] {
        assert!(matches!(
            txn.open_unfed_table(name),
            Err(WriteError::Fed(_))
        ));
    }
    assert!(matches!(
        txn.open_unfed_table(""),
        Err(WriteError::Table(_))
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
            assert!(matches!(refused, Err(WriteError::Table(_))));
        }
    }
    users.insert(&in_partition(0), b"v").unwrap();
    txn.commit().unwrap();
    assert_eq!(read_all(&feed).len(), 1);
    assert_eq!(plain_rows(feed.database(), USERS).len(), 1);
}
