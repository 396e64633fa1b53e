//! What a transaction writes, and what it leaves behind when it does not commit.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use fjall::{KeyspaceCreateOptions, Readable};
use seqfeed::Durability::{Buffered, Synced};
use seqfeed::stores::fjall::{FjallFeed, WriteError};
use seqfeed::{DurabilityLevel, Edit, Metadata, Op, Request, Seqno, StageError, Topology};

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
    assert!(plain_rows(feed.database(), NOTES).is_empty());

    let (txn, second) = write();
    txn.commit().unwrap();
    assert_eq!(first, second);
    let seen = read_all(&feed);
    assert_eq!(seen.len(), 20);
    assert_eq!(applied(&seen, 8), numbered((1..20).step_by(2), b"v"));
    assert_eq!(applied(&seen, 8), plain_rows(feed.database(), ORDERS));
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

    let lookup = |snapshot, key| feed.metadata(snapshot, 0, key).unwrap();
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
    let users = db.keyspace(USERS, tiny).unwrap();
    let feed = FjallFeed::attach(db, options(1)).unwrap();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                let snapshot = feed.snapshot();
                let values = [0, 1, 2, 3].map(|n| snapshot.get(&users, key(n)).unwrap());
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
fn tombstones_are_purged_once_they_are_too_many_and_durable() {
    let folder = Folder::default();
    let options = || options(1).keep_tombstones(10);
    let feed = folder.attach(options());
    put(&feed, &numbered(0..50, b"v"), Synced);
    let (_, early) = read(&feed, Request::from_start());
    remove(&feed, 0..45, Buffered);
    // Nothing goes while the deletions are above the watermark.
    put(&feed, &numbered([49], b"w"), Synced);
    assert_eq!(feed.engine().purge(0, Seqno::ZERO).unwrap(), Seqno::ZERO);
    // The oldest comes back to life in the commit that purges.
    put(&feed, &numbered([0], b"again"), Synced);
    feed.close().unwrap();

    let feed = folder.attach(options().verify(true));
    let seen = read_all(&feed);
    let tombstones = seen.iter().filter(|seen| seen.op == Op::Delete);
    let keys = Vec::from_iter(tombstones.map(|seen| seen.key.clone()));
    assert_eq!(keys, Vec::from_iter((35..45).map(key)));
    assert_eq!(applied(&seen, 0), plain_rows(feed.database(), USERS));
    assert_eq!(rollback_bound(&feed, early), Seqno::ZERO);
}

#[test]
fn a_purge_goes_on_past_one_batch() {
    let feed = fresh(options(1));
    put(&feed, &numbered(0..2500, b""), Buffered);
    remove(&feed, 0..2500, Synced);
    assert_eq!(feed.engine().purge(0, Seqno(4999)).unwrap(), Seqno(4999));
}

#[test]
fn an_open_synchronous_write_locks_its_key_and_outlasts_a_reopen() {
    let folder = Folder::default();
    let feed = folder.attach(options(1));
    let set_nodes = |feed: &FjallFeed, nodes: &[&str]| {
        let topology = Topology::new(nodes.iter().copied()).unwrap();
        feed.engine().set_topology(0, topology).unwrap();
    };
    set_nodes(&feed, &["a", "b"]);
    let level = DurabilityLevel::Majority;
    drop(
        feed.engine()
            .prepare(0, Edit::put(b"k", b"v"), level)
            .unwrap(),
    );
    let txn = feed.begin_write().unwrap();
    let mut users = txn.open_table(USERS).unwrap();
    for refused in [users.insert(b"k", b"w").map(Some), users.remove(b"k")] {
        let locked = StageError::SyncWriteInProgress;
        assert!(matches!(refused, Err(WriteError::Stage(cause)) if cause == locked));
    }
    txn.commit().unwrap();
    assert!(plain_rows(feed.database(), USERS).is_empty());
    feed.close().unwrap();

    let feed = folder.attach(options(1));
    put_in_role(&feed, seqfeed::Role::Active);
    set_nodes(&feed, &["a"]);
    let later = feed.engine().prepare(0, Edit::put(b"l", b"v"), level);
    committed(later.unwrap());
    assert_eq!(plain_rows(feed.database(), USERS).len(), 2);
}
