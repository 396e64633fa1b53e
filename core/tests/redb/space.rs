//! The file uses freed space again, and can be shrunk.

use redb::StorageBackend;
use seqfeed::Durability::Synced;
use seqfeed::stores::redb::RedbFeed;
use seqfeed::{Event, Request};

use crate::disk::Disk;
use crate::support::*;

#[test]
fn steady_overwrites_do_not_grow_the_file() {
    let (disk, mut rng) = (Disk::default(), fastrand::Rng::with_seed(1));
    let feed = RedbFeed::attach(disk.open(), options(4).divide_sizes(32)).unwrap();
    // The history takes 30 MB in all, of which 0.25 MB are live at the end.
    for round in 0..600 {
        put(
            &feed,
            &numbered((0..250).map(|_| rng.u32(..1000)), &[0; 230]),
            Synced,
        );
        let bytes = disk.len().unwrap();
        assert!(bytes < 10 << 20, "{bytes} bytes in round {round}");
    }
}

#[test]
fn shrink_gives_free_space_back_and_readers_go_on() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(1).inline_value_bytes(250)).unwrap();
    // The overwrites leave the table's pages in use, and free those of the history's copies.
    put(&feed, &numbered(0..20_000, &[1; 250]), Synced);
    put(&feed, &numbered(0..20_000, b""), Synced);
    let (_, positions) = read(&feed, Request::from_now());
    let (mut reader, before) = (
        feed.engine().subscribe(positions).unwrap(),
        disk.len().unwrap(),
    );

    feed.shrink().unwrap();
    let after = disk.len().unwrap();
    assert!(after < before / 3, "from {before} to {after} bytes");
    put(&feed, &numbered([20_000], b""), Synced);
    assert!(matches!(next(&mut reader), Some(Event::Batch(batch)) if batch.changes().count() == 1));
    let feed = RedbFeed::attach(crash(feed, &disk), options(1).verify(true)).unwrap();
    assert!(applied(&read_all(&feed), 0) == numbered(0..=20_000, b""));
}

#[test]
fn shrink_is_refused_while_the_host_reads_or_shares_the_database() {
    let db = share(Disk::default().open());
    let feed = RedbFeed::attach(db.clone(), options(1)).unwrap();
    assert!(with_causes(&feed.shrink().unwrap_err()).contains("not shared"));
    drop(db);
    let txn = read_point(&feed);
    feed.shrink().unwrap_err();
    put(&feed, &numbered([0], b"value"), Synced);
    drop(txn);
    feed.shrink().unwrap();
}
