//! Looking up the seqno and metadata of a row.

use redb::{Database, ReadableDatabase};
use seqfeed::stores::redb::RedbFeed;
use seqfeed::{Edit, Metadata, Seqno};

use crate::support::*;

fn write(feed: &RedbFeed, table: Definition, edits: &[(Edit<'_>, u64)]) {
    let txn = feed.begin_write().unwrap();
    for &(edit, cas) in edits {
        let mut metadata = Metadata::default();
        metadata.cas = cas;
        let mut table = txn.open_table(table).unwrap();
        table.apply(edit.with_metadata(metadata)).unwrap();
    }
    txn.commit().unwrap();
}

#[test]
fn it_is_that_of_the_newest_version_before_and_after_a_fold() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let database = Database::create(file.path()).unwrap();
    let feed = RedbFeed::attach(database, options(1).table(ORDERS)).unwrap();
    let orders = feed.collection("orders").unwrap();
    assert_eq!(feed.table_name(orders).as_deref(), Some("orders"));
    let fold = || feed.engine().purge(0, Seqno::ZERO).unwrap();
    let look = || {
        let txn = feed.database().begin_read().unwrap();
        [(0, "a"), (0, "b"), (0, "c"), (orders, "a")].map(|(collection, key)| {
            let found = feed.metadata(&txn, collection, key.as_bytes()).unwrap();
            found.map(|(seqno, metadata)| (seqno.0, metadata.cas))
        })
    };
    let (a, b) = (Edit::put(b"a", b"small"), Edit::put(b"b", &[7; 2000]));

    // The announcement of the second table took seqno 1.
    write(&feed, USERS, &[(a, 10), (b, 20), (a, 30)]);
    write(&feed, ORDERS, &[(a, 40)]);
    let first = [Some((4, 30)), Some((3, 20)), None, Some((5, 40))];
    assert_eq!(look(), first);
    fold();
    assert_eq!(look(), first);

    write(&feed, USERS, &[(Edit::delete(b"a"), 50), (b, 60)]);
    let second = [None, Some((7, 60)), None, Some((5, 40))];
    assert_eq!(look(), second);
    fold();
    assert_eq!(look(), second);
}
