//! What a transaction writes, and what it leaves behind when it does not commit.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use fjall::KeyspaceCreateOptions;
use seqfeed::Durability::{Buffered, Synced};
use seqfeed::stores::fjall::FjallFeed;
use seqfeed::{Edit, Metadata, Request, Seqno};

use crate::support::*;

#[test]
fn fed_and_unfed_tables_commit_or_abort_together() {
    let feed = fresh(options(4).table(ORDERS));
    let write = || {
        let txn = feed.begin_write().unwrap();
        let mut tables = [USERS, ORDERS].map(|name| txn.open_table(name).unwrap());
        let seqnos = (0..20).map(|n| tables[n as usize % 2].insert(&key(n), b"v").unwrap());
        let seqnos = Vec::from_iter(seqnos);
        let mut notes = txn.open_unfed_table(NOTES).unwrap();
        notes.insert(b"kept", b"1").unwrap();
        notes.insert(b"gone", b"2").unwrap();
        notes.remove(b"gone").unwrap();
        assert_eq!(notes.get(b"kept").unwrap().unwrap(), b"1");
        (txn, seqnos)
    };
    let (aborted, first) = write();
    aborted.abort();
    assert!(read_all(&feed).is_empty());
    assert!(!has_table(feed.database(), NOTES));

    let (txn, second) = write();
    txn.commit().unwrap();
    assert_eq!(first, second);
    let seen = read_all(&feed);
    assert_eq!(seen.len(), 20);
    assert_eq!(
        applied(&seen, id_of(&feed, ORDERS)),
        numbered((1..20).step_by(2), b"v")
    );
    assert_eq!(
        applied(&seen, id_of(&feed, ORDERS)),
        plain_rows(feed.database(), ORDERS)
    );
    let kept = Rows::from([(b"kept".to_vec(), b"1".to_vec())]);
    assert_eq!(plain_rows(feed.database(), NOTES), kept);
}

#[test]
fn a_reader_resumes_after_a_reopen() {
    let folder = Folder::default();
    let feed = folder.attach(options(4));
    put(&feed, &numbered(0..30, b"old"), Synced);
    let (_, positions) = read(&feed, Request::from_start());
    put(&feed, &numbered(20..40, &[7; 5000]), Buffered);
    feed.close().unwrap();

    let feed = folder.attach(options(4).verify(true));
    remove(&feed, [0], Synced);
    let (seen, _) = read(&feed, positions.into());
    assert_eq!(seen.len(), 21);
    assert!(applied(&seen, 0) == numbered(20..40, &[7; 5000]));
}

#[test]
fn a_rows_metadata_is_as_of_the_snapshot() {
    let feed = fresh(options(4));
    let mut metadata = Metadata::default();
    metadata.cas = 42;
    let txn = feed.begin_write().unwrap();
    let edit = Edit::put(&b"k"[..], b"v").with_metadata(metadata);
    let seqno = txn.open_table(USERS).unwrap().apply(edit).unwrap().unwrap();
    txn.commit().unwrap();
    let before = feed.snapshot();
    let txn = feed.begin_write().unwrap();
    txn.open_table(USERS).unwrap().remove(b"k").unwrap();
    txn.commit().unwrap();

    let lookup =
        |snapshot: &adapter::FeedSnapshot<'_>, key| feed.metadata(snapshot, 0, key).unwrap();
    let after = feed.snapshot();
    assert_eq!(lookup(&before, b"k"), Some((seqno, metadata)));
    assert_eq!(lookup(&after, b"k"), None);
    assert_eq!(lookup(&after, &[0; 70_000]), None);
}

#[test]
fn a_snapshot_has_whole_transactions_while_fjall_flushes() {
    let folder = Folder::default();
    let db = folder.open();
    let tiny = || KeyspaceCreateOptions::default().max_memtable_size(1);
    db.keyspace(USERS, tiny).unwrap();
    let feed = FjallFeed::attach(db, options(1)).unwrap();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                let snapshot = feed.snapshot();
                let values = [0, 1, 2, 3].map(|n| snapshot.get(USERS, key(n)).unwrap());
                assert!(values.iter().all(|value| *value == values[0]), "{values:?}");
            }
        });
        for round in (0..20).take_while(|_| !reader.is_finished()) {
            put(&feed, &numbered(0..1000, &[round]), Buffered);
        }
        is_over.store(true, Ordering::Relaxed);
    });
}

#[test]
fn a_purge_goes_on_past_one_batch() {
    let feed = fresh(options(1));
    put(&feed, &numbered(0..2500, b""), Buffered);
    remove(&feed, 0..2500, Synced);
    assert_eq!(feed.engine().purge(0, Seqno(4999)).unwrap(), Seqno(4999));
}

/// fjall halts a commit while a keyspace has four memtables to flush, and here nothing flushes them.
#[test]
fn no_reader_waits_for_a_commit_that_fjall_has_halted() {
    let (folder, rows) = (Folder::default(), numbered(0..10, b"before"));
    put(&folder.attach(options(1)), &rows, Synced);
    let db = Database::builder(&folder.0)
        .worker_threads_unchecked(0)
        .open()
        .unwrap();
    let feed = FjallFeed::attach(db.clone(), options(1).verify(true)).unwrap();
    let notes = keyspace(&db, NOTES);
    for number in 0..4 {
        notes.insert(key(number), "sealed").unwrap();
        notes.rotate_memtable().unwrap();
    }
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let txn = feed.begin_write()?;
            txn.open_table(USERS)?.insert(&key(0), b"halted")?;
            txn.open_unfed_table(NOTES)?.insert(b"halted", b"")?;
            txn.commit()
        });
        until(|| notes.contains_key("halted").unwrap());
        let (done, outcome) = std::sync::mpsc::channel();
        let feed = &feed;
        scope.spawn(move || {
            let value = feed.snapshot().get(USERS, key(0)).unwrap().unwrap();
            done.send((value.to_vec(), applied(&read_all(feed.engine()), 0)))
        });
        let (outcome, was_halted) = (outcome.recv_timeout(DEADLINE), !writer.is_finished());
        notes.clear().unwrap();
        assert!(was_halted);
        assert_eq!(outcome.unwrap(), (b"before".to_vec(), rows));
        writer.join().unwrap().unwrap();
    });
}
