//! The rows whose code the fjall adapter shares are as `docs/redb.md` gives them.

use redb::{ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::Durability::Synced;
use seqfeed::stores::redb::RedbFeed;

use crate::disk::Disk;
use crate::support::*;

fn first_row<K: redb::Key + 'static>(feed: &RedbFeed, table: &str) -> Vec<u8> {
    let txn = feed.database().begin_read().unwrap();
    let table = txn.open_table(TableDefinition::<K, &[u8]>::new(table));
    let table = table.unwrap();
    table.first().unwrap().unwrap().1.value().to_vec()
}

#[test]
fn the_rows_are_as_documented() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    put(&feed, &Rows::from([(b"k".to_vec(), b"v".to_vec())]), Synced);
    feed.close().unwrap();
    // An attach folds the journal.
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();

    let [catalog, head, slot, entry] = rows_of_one_put();
    assert_eq!(first_row::<&str>(&feed, "seqfeed.meta"), catalog);
    assert_eq!(first_row::<u16>(&feed, "seqfeed.heads"), head);
    assert_eq!(first_row::<&[u8]>(&feed, "seqfeed.index"), slot);
    assert_eq!(first_row::<(u16, u64)>(&feed, "seqfeed.blocks"), entry);
}
