//! Shared syncs, the durable watermark, and a disk that fails.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use seqfeed::Durability::{Buffered, Synced};
use seqfeed::stores::fjall::{FjallFeed, WriteError};
use seqfeed::{Event, RecvTimeoutError, Request, Seqno, TryRecvError, Unavailable};

use crate::support::*;

/// A group that forms only when the line is empty, so that a test decides who is in it.
const ENDLESS: Duration = Duration::MAX;

fn is_all_durable(feed: &FjallFeed) -> bool {
    (0..feed.engine().partition_count()).all(|id| {
        let partition = feed.engine().partition(id).unwrap();
        partition.durable_seqno() == partition.high_seqno()
    })
}

fn assert_fenced(feed: &FjallFeed) {
    let outcome = feed
        .engine()
        .partition(0)
        .unwrap()
        .wait_for_recovery(DEADLINE);
    assert!(
        matches!(outcome, Err(Unavailable::Fenced { .. })),
        "{outcome:?}"
    );
}

#[test]
fn buffered_commits_reach_durable_readers_at_the_next_sync() {
    let feed = fresh(options(1));
    let subscribe = |request| feed.engine().subscribe(request).unwrap();
    let mut careful = subscribe(Request::from_now());
    let mut eager = subscribe(Request::from_now().include_buffered());
    let syncs = feed.sync_stats().syncs;
    put(&feed, &numbered(0..3, b"v"), Buffered);
    assert!(matches!(next(&mut eager), Some(Event::Batch(_))));
    assert!(matches!(careful.try_recv(), Err(TryRecvError::Empty)));
    assert_eq!(
        feed.engine().partition(0).unwrap().durable_seqno(),
        Seqno::ZERO
    );
    assert_eq!(feed.sync_stats().syncs, syncs);

    // An open transaction does not hold a sync up.
    let _open = feed.begin_write().unwrap();
    feed.sync().unwrap();
    let Some(Event::Batch(batch)) = next(&mut careful) else {
        panic!("the changes are durable");
    };
    assert_eq!(batch.changes().count(), 3);
}

#[test]
fn a_synced_commit_releases_the_buffered_ones_of_other_partitions() {
    let feed = fresh(options(8).group_window(ENDLESS));
    put(&feed, &numbered(0..100, b"v"), Buffered);
    assert!(!is_all_durable(&feed));
    put(&feed, &numbered([0], b"w"), Synced);
    assert!(is_all_durable(&feed));
}

#[test]
fn committers_in_line_share_one_sync() {
    let feed = &fresh(options(4).group_window(ENDLESS));
    let before = feed.sync_stats().syncs;
    thread::scope(|scope| {
        let holder = feed.begin_write().unwrap();
        for number in 0..8 {
            scope.spawn(move || {
                put(feed, &numbered([number], b"v"), Synced);
                assert!(is_all_durable(feed));
            });
        }
        until(|| feed.sync_stats().writers_in_line == 9);
        holder.abort();
    });
    assert_eq!(feed.sync_stats().syncs - before, 1);
    assert_eq!(read_all(feed).len(), 8);
}

#[test]
fn each_of_many_committers_returns_with_its_own_change_durable() {
    let feed = &fresh(options(1));
    let before = feed.sync_stats().syncs;
    let commit = |number| {
        let txn = feed.begin_write().unwrap();
        let seqno = txn.open_table(USERS).unwrap().insert(&key(number), b"v");
        txn.commit().unwrap();
        assert!(feed.engine().partition(0).unwrap().durable_seqno() >= seqno.unwrap());
    };
    thread::scope(|scope| {
        for writer in 0..8 {
            scope.spawn(move || (writer * 50..).take(50).for_each(commit));
        }
    });
    println!(
        "400 commits took {} syncs",
        feed.sync_stats().syncs - before
    );
    assert!(applied(&read_all(feed), 0) == numbered(0..400, b"v"));
}

/// Starts a synced commit, and runs `then` once that is published and a later transaction is open.
fn commit_ahead_of_a_holder(
    feed: &FjallFeed,
    then: impl FnOnce(&dyn Fn() -> bool),
) -> Result<(), WriteError> {
    thread::scope(|scope| {
        let (began, has_begun) = mpsc::channel();
        let first = scope.spawn(move || {
            let txn = feed.begin_write()?;
            began.send(()).unwrap();
            txn.open_table(USERS)?.insert(b"k", b"v")?;
            until(|| feed.sync_stats().writers_in_line == 2);
            txn.commit()
        });
        has_begun.recv_timeout(DEADLINE).unwrap();
        let holder = feed.begin_write().unwrap();
        then(&|| first.is_finished());
        holder.abort();
        first.join().unwrap()
    })
}

#[test]
fn an_open_transaction_holds_a_commit_up_for_no_longer_than_the_window() {
    let feed = fresh(options(1));
    commit_ahead_of_a_holder(&feed, |has_returned| until(has_returned)).unwrap();
    assert_eq!(
        feed.engine().partition(0).unwrap().durable_seqno(),
        Seqno(1)
    );
}

#[test]
fn a_failed_sync_fences_and_tells_the_readers() {
    let feed = fresh(options(1).group_window(ENDLESS));
    let mut reader = feed.engine().subscribe(Request::from_now()).unwrap();
    let outcome = commit_ahead_of_a_holder(&feed, |_| break_database(feed.database()));
    assert!(matches!(outcome, Err(WriteError::CommitInDoubt(_))));
    let told = reader.recv_timeout(DEADLINE);
    assert!(matches!(told, Err(RecvTimeoutError::Recv(_))), "{told:?}");
    assert_fenced(&feed);
}

#[test]
fn a_failed_commit_fences_until_the_database_is_opened_again() {
    let folder = Folder::default();
    let feed = folder.attach(options(1));
    put(&feed, &numbered(0..5, b"kept"), Synced);
    let (_, positions) = read(&feed, Request::from_start());
    break_database(feed.database());
    let outcome = try_put(&feed, USERS, &numbered(0..9, b"lost"), Buffered);
    assert!(matches!(outcome, Err(WriteError::CommitInDoubt(_))));
    assert_fenced(&feed);
    assert!(matches!(feed.close(), Err(WriteError::File(_))));

    let feed = folder.attach(options(1).verify(true));
    assert_eq!(plain_rows(feed.database(), USERS), numbered(0..5, b"kept"));
    assert!(read(&feed, positions.into()).0.is_empty());
}
