//! The mistakes that only a host of redb can make.

use redb::{ConcurrencyMode, TableDefinition, TableHandle};
use seqfeed::stores::redb::{AttachError, RedbFeed, TableError, WriteError};

use crate::adapters::bad_input::{refusal, used_file};
use crate::disk::Disk;
use crate::support::*;

#[test]
fn a_table_cannot_be_opened_in_the_wrong_way() {
    let feed = RedbFeed::attach(Disk::default().open(), options(1)).unwrap();
    let txn = feed.begin_write().unwrap();
    assert!(matches!(txn.open_table(ORDERS), Err(WriteError::NotFed(name)) if name == "orders"));
    for table in [USERS, HISTORY] {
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

/// redb panics on that name, and only the transaction of the inner `Feed` takes it as a string.
#[test]
fn an_unfed_table_with_an_empty_name_is_refused() {
    let feed = fresh(options(1));
    let txn = seqfeed::stores::map::Feed::begin_write(&feed).unwrap();
    let refused = txn.open_unfed_table("").map(drop);
    assert!(matches!(refused, Err(WriteError::Table(_))), "{refused:?}");
    let mut users = txn.open_table(USERS.name()).unwrap();
    users.insert(b"key", b"value").unwrap();
    txn.commit().unwrap();
    assert_eq!(read_all(&feed).len(), 1);
}

#[test]
fn a_table_of_another_type_is_refused() {
    let db = used_file(&Disk::default());
    let typed = TableDefinition::<u64, &str>::new("orders");
    plain_write(&db, |txn| drop(txn.open_table(typed).unwrap()));
    let error = refusal(&db, options(1).table(ORDERS));
    assert!(
        matches!(error, AttachError::Table(TableError::Type { table, .. }) if table == "orders")
    );
}

#[test]
fn a_mode_that_lets_other_processes_in_is_refused_before_anything_is_written() {
    for mode in [ConcurrencyMode::SingleWriter, ConcurrencyMode::MultiWriter] {
        let folder = tempfile::tempdir().unwrap();
        let db = Database::builder()
            .set_concurrency_mode(mode)
            .create(folder.path().join("feed.redb"));
        let error = refusal(&share(db.unwrap()), options(1));
        assert!(
            matches!(error, AttachError::SharedBetweenProcesses),
            "{error}"
        );
    }
}
