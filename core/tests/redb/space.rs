//! The feed's size follows the live data, and tombstones go when they should.

use redb::{ReadableDatabase, ReadableTableMetadata, TableHandle};
use seqfeed::Durability::{Buffered, Synced};
use seqfeed::stores::redb::RedbFeed;
use seqfeed::{Op, Request, Seqno};

use crate::disk::Disk;
use crate::support::*;

/// The pages of the feed's own tables, apart from the journal, which has a fixed limit.
fn folded_bytes(feed: &RedbFeed) -> u64 {
    let txn = feed.database().begin_read().unwrap();
    let mut total = 0;
    for table in txn.list_tables().unwrap() {
        let name = table.name().to_owned();
        let stats = txn.open_untyped_table(table).unwrap().stats().unwrap();
        match name.strip_prefix("seqfeed.") {
            Some("journal") => assert!(stats.stored_bytes() < 5 << 20),
            Some(_) => {
                total += stats.stored_bytes() + stats.metadata_bytes() + stats.fragmented_bytes();
            }
            None => {}
        }
    }
    total
}

/// A fold sorts keys by their first bytes, padded with zeros.
#[test]
fn a_fold_keeps_keys_apart_that_start_alike() {
    let feed = fresh(options(1));
    let long = |end: &str| format!("customers/europe/{end}").into_bytes();
    let keys = [
        long("b"),
        long("a"),
        long(""),
        b"k\0".to_vec(),
        b"k".to_vec(),
    ];
    for value in [b"old", b"new"] {
        put(
            &feed,
            &keys
                .iter()
                .map(|key| (key.clone(), value.to_vec()))
                .collect(),
            Synced,
        );
    }
    // A purge folds first.
    feed.engine().purge(0, Seqno::ZERO).unwrap();
    let txn = feed.database().begin_read().unwrap();
    let index = txn
        .open_untyped_table(Definition::new("seqfeed.index"))
        .unwrap();
    assert_eq!(index.len().unwrap(), 5);
    assert!(
        keys.iter()
            .all(|key| feed.metadata(&txn, 0, key).unwrap().unwrap().0 > Seqno(5))
    );
}

/// Makes a fold happen, in commits that add only one key.
fn force_fold(feed: &RedbFeed) {
    (0..1024).for_each(|_| put(feed, &numbered([u32::MAX], b""), Buffered));
}

#[test]
fn overwrites_do_not_grow_the_feed() {
    let feed = RedbFeed::attach(Disk::default().open(), options(4)).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..300 {
        // Each round leaves a key behind that is never overwritten, to pin its block.
        let numbers = (0..200).map(|_| rng.u32(..1000)).chain([1000 + round]);
        put(&feed, &numbered(numbers, &[0; 1000]), Synced);
        let bytes = folded_bytes(&feed);
        assert!(bytes < 3 * 1300 * 1000, "{bytes} bytes in round {round}");
    }
}

#[test]
fn keys_that_come_and_go_do_not_grow_the_feed() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(2).keep_tombstones(100)).unwrap();
    put(&feed, &numbered([u32::MAX], b"stays"), Synced);
    let (_, early) = read(&feed, Request::from_start());
    for first in (0..40_000).step_by(200) {
        put(&feed, &numbered(first..first + 200, &[0; 1000]), Synced);
        remove(&feed, first..first + 200, Synced);
        let bytes = folded_bytes(&feed);
        assert!(bytes < 600_000, "{bytes} bytes after {first} keys");
    }
    feed.close().unwrap();

    let feed = RedbFeed::attach(disk.open(), options(2)).unwrap();
    assert_eq!(rollback_bound(&feed, early), Seqno::ZERO);
    let rows = applied(&read_all(&feed), 0);
    assert_eq!(rows, numbered([u32::MAX], b"stays"));
}

#[test]
fn the_oldest_durable_tombstones_beyond_both_limits_are_purged() {
    // Of 100 keys, 80 are deleted. With the one that forces the fold, 21 are live.
    for (keep, durability, kept) in [(5, Synced, 21), (50, Synced, 50), (5, Buffered, 80)] {
        let disk = Disk::default();
        let feed = RedbFeed::attach(disk.open(), options(1).keep_tombstones(keep)).unwrap();
        put(&feed, &numbered(0..100, b"value"), Synced);
        remove(&feed, 0..80, durability);
        force_fold(&feed);
        feed.close().unwrap();

        let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
        let seen = read_all(&feed).into_iter();
        let tombstones = seen.filter(|seen| seen.op == Op::Delete);
        let keys = Vec::from_iter(tombstones.map(|seen| seen.key));
        assert_eq!(keys, Vec::from_iter((80 - kept..80).map(key)));
    }
}

#[test]
fn purging_the_last_change_keeps_the_high_seqno() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    put(&feed, &numbered([0], b"value"), Synced);
    remove(&feed, [0], Synced);
    assert_eq!(feed.engine().purge(0, Seqno::MAX).unwrap(), Seqno(2));
    feed.close().unwrap();

    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    assert_eq!(feed.engine().partition(0).unwrap().high_seqno(), Seqno(2));
    assert_eq!(read_all(&feed), []);
}
