//! A loop that reads until `None`, and ignores all but batches, gets everything or an error.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;
use seqfeed::{
    BoxError, Config, Durability, Edit, EndReason, Event, RecvError, Request, Seqno, Subscription,
    Unavailable,
};

use crate::support::*;

/// Counts changes until the first event that is not a batch.
fn count(feed: &mut Subscription) -> Result<usize, RecvError> {
    let mut changes = 0;
    while let Some(Event::Batch(batch)) = feed.recv()? {
        changes += batch.changes().count();
    }
    Ok(changes)
}

fn ends(feed: &mut Subscription) -> Vec<EndReason> {
    let reason = |event| match event {
        Event::End(end) => end.reason(),
        other => panic!("{other:?}"),
    };
    Vec::from_iter(std::iter::from_fn(|| feed.recv().unwrap()).map(reason))
}

/// Partition `n` has `10 * n` changes, and most of them are no longer in memory.
fn uneven() -> TestHost {
    let host = TestHost::threaded(tiny(4));
    (0..4).for_each(|id| host.fill(id, 10 * u64::from(id), 200));
    host
}

#[test]
fn no_end_comes_before_the_last_batch_of_any_partition() {
    let host = uneven();
    let mut feed = host.subscribe(Request::from_start().until_now());
    assert_eq!(count(&mut feed).unwrap(), 60);
    assert_eq!(ends(&mut feed), [EndReason::Reached; 3]);
}

#[test]
fn an_end_does_not_wait_for_streams_that_have_none() {
    let host = uneven();
    let mut feed = host.subscribe(Request::from_start().until(1, Seqno(10)));
    count(&mut feed).unwrap();
    assert_eq!(feed.position(1).unwrap().seqno(), Seqno(10));
}

#[test]
fn a_rollback_that_is_ignored_fails_every_read_until_it_is_answered() {
    let (host, other) = (uneven(), TestHost::threaded(tiny(1)));
    other.put("k", "v");
    let mut feed = host.subscribe(Request::from_positions(other.now()).until_now());
    let Ok(Some(Event::Rollback(rollback))) = feed.recv() else {
        panic!("a rollback comes first");
    };
    for _ in 0..2 {
        assert!(matches!(feed.recv(), Err(RecvError::MustResume(again)) if again == rollback));
    }
    feed.resume(rollback.start_over()).unwrap();
    assert_eq!(count(&mut feed).unwrap(), 60);
}

#[test]
fn a_close_is_an_error_for_a_stream_that_had_more_to_give() {
    for request in [Request::from_start().until_now(), Request::from_start()] {
        let (host, _background) = TestHost::on_disk(tiny(2), |host| host.fill(1, 10, 200));
        let mut feed = host.subscribe(request);
        host.engine.close();
        let error = count(&mut feed).unwrap_err();
        assert!(matches!(error, RecvError::Closed { partition: 1, .. }));
        assert_eq!(ends(&mut feed).len(), 1);
    }
}

#[test]
fn a_close_ends_streams_that_have_caught_up_after_the_last_batch() {
    let host = TestHost::threaded(Config::new().partitions(2));
    let mut feed = host.subscribe(Request::from_start());
    host.fill(1, 5, 1);
    host.engine.close();
    assert_eq!(count(&mut feed).unwrap(), 5);
    assert_eq!(ends(&mut feed), [EndReason::Closed]);
}

#[test]
fn until_now_covers_buffered_commits_and_has_them_synced() {
    for value_bytes in [1, 5000] {
        let (host, mut background) = TestHost::stepped(tiny(1));
        let edit = [Edit::put(b"k", &[0; 5000][..value_bytes])];
        host.write(0, &edit, Durability::Buffered);
        let mut feed = host.subscribe(Request::from_start().until_now());
        let events = transcript(&mut feed, &mut background.stepper());
        assert_eq!(events, "1 | end Reached");
        assert_eq!(host.store.after_crash().state(&host.engine).len(), 1);
    }
}

#[test]
fn until_now_goes_on_when_its_view_has_a_commit_that_is_published_later() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 1, 1));
    let (mut stepper, partition) = (background.stepper(), host.partition(0));
    let mut feed = host.subscribe(Request::from_start().until_now());
    let mut txn = partition.begin().unwrap();
    let change = Edit::put(b"late", b"v").at(txn.put(b"late", b"v").unwrap());
    host.store.data.commit(0, &[change], Durability::Buffered);
    assert_eq!(transcript(&mut feed, &mut stepper), "");

    txn.publish(Durability::Buffered);
    assert_eq!(transcript(&mut feed, &mut stepper), "1 2 | end Reached");
}

#[test]
fn a_deleted_partition_is_an_error_only_for_a_reader_that_ignores_it() {
    for reads_the_reason in [false, true] {
        let host = TestHost::threaded(Config::new());
        host.put("k", "v");
        let mut feed = host.subscribe(Request::from_start());
        assert!(matches!(feed.recv(), Ok(Some(Event::Batch(_)))));
        host.engine.delete_partition(0).unwrap();
        let Ok(Some(Event::End(end))) = feed.recv() else {
            panic!("the stream ends");
        };
        if reads_the_reason {
            assert_eq!(end.reason(), EndReason::Deleted);
        }
        drop(end);
        host.engine.close();
        match feed.recv() {
            Err(RecvError::Deleted { partition: 0, .. }) => assert!(!reads_the_reason),
            other => assert!(reads_the_reason && other.unwrap().is_none()),
        }
    }
}

/// Creates collection 8, writes three keys to it, and drops it.
fn drop_a_collection(host: &TestHost) {
    host.engine.create_collection(8, "gone").unwrap();
    let edits = [b"1", b"2", b"3"].map(|key| in_collection(8, Edit::put(key, b"v")));
    host.write(0, &edits, Durability::Synced);
    host.engine.drop_collection(8).unwrap();
}

#[test]
fn a_drop_that_is_ignored_is_an_error() {
    let host = TestHost::threaded(Config::new());
    drop_a_collection(&host);
    let mut feed = host.subscribe(Request::from_start().until_now());
    let error = count(&mut feed).unwrap_err();
    assert!(matches!(
        error,
        RecvError::IgnoredDrop {
            partition: 0,
            collection: 8,
            ..
        }
    ));
    assert_eq!(ends(&mut feed), [EndReason::Reached]);
}

#[test]
fn a_drop_is_no_error_if_it_is_read_later_or_the_reader_has_none_of_its_keys() {
    let (host, mut background) = TestHost::on_disk(Config::new(), drop_a_collection);
    let mut feed = host.subscribe(Request::from_start().until_now());
    let events = transcript(&mut feed, &mut background.stepper());
    assert_eq!(events, "to 5 | end Reached");

    let host = TestHost::threaded(Config::new());
    drop_a_collection(&host);
    let mut feed = host.subscribe(Request::from_start().until_now());
    let batches = Vec::from_iter(feed.batches().map(Result::unwrap));
    let events = (batches.into_iter()).map(|batch| batch.collection_changes().count());
    assert_eq!(events.sum::<usize>(), 2);
    assert!(feed.recv().unwrap().is_none());

    let mut elsewhere = host.subscribe(Request::from_start().collections([0]).until_now());
    assert_eq!(count(&mut elsewhere).unwrap(), 0);
}

/// Checks each batch's seqnos, or the error's text, from the iterator and from the stream.
fn assert_batches(subscribe: impl Fn() -> (TestHost, Subscription), expected: &[&str]) {
    let describe = |item: Result<seqfeed::Batch, RecvError>| match item {
        Ok(batch) => format!("{:?}", seqnos(&batch)),
        Err(error) => causes::with_causes(&error),
    };
    let (_host, mut feed) = subscribe();
    assert_eq!(Vec::from_iter(feed.batches().map(describe)), expected);

    let (_host, mut feed) = subscribe();
    let (mut stream, (wakes, waker)) = (feed.batch_stream(), WakeCounter::new());
    let next = || {
        loop {
            let before = wakes.count();
            match Pin::new(&mut stream).poll_next(&mut Context::from_waker(&waker)) {
                Poll::Ready(item) => return item,
                Poll::Pending => wakes.wait_for_more_than(before),
            }
        }
    };
    assert_eq!(
        Vec::from_iter(std::iter::from_fn(next).map(describe)),
        expected
    );
}

#[test]
fn batches_end_at_the_end_or_with_their_first_error() {
    let with = |request: Request, then: fn(&TestHost)| {
        move || {
            let host = TestHost::threaded(Config::new().partitions(2));
            host.put_in(1, "k", "v");
            let feed = host.subscribe(request.clone());
            then(&host);
            (host, feed)
        }
    };
    assert_batches(with(Request::from_start().until_now(), |_| ()), &["[1]"]);
    assert_batches(
        with(Request::from_start(), |host| {
            host.engine.delete_partition(1).unwrap()
        }),
        &["partition 1 was deleted; discard what came from it"],
    );
    assert_batches(
        with(Request::from_start().until(1, Seqno(2)), |host| {
            host.engine.close()
        }),
        &[
            "[1]",
            "the engine was closed before all of partition 1 had been read",
        ],
    );
    let stranger = TestHost::threaded(Config::new());
    stranger.put("k", "v");
    assert_batches(
        with(stranger.now().into(), |_| ()),
        &["partition 0 must be resumed at or below seqno 0"],
    );
}

#[test]
fn a_batch_says_if_it_may_lack_versions() {
    let twice = |host: &TestHost| _ = [host.put("k", "1"), host.put("k", "2")];
    let first_batch = |host: &TestHost, request| {
        let batch = host.subscribe(request).batches().next().unwrap().unwrap();
        (seqnos(&batch), batch.is_compacted())
    };
    let host = TestHost::threaded(Config::new());
    twice(&host);
    assert_eq!(
        first_batch(&host, Request::from_start()),
        (vec![1, 2], false)
    );
    let latest = Request::from_start().latest_only();
    assert_eq!(first_batch(&host, latest), (vec![2], true));

    let host = TestHost::threaded_on(host.store.after_crash(), Config::new());
    assert_eq!(first_batch(&host, Request::from_start()), (vec![2], true));
    let now = host.now();
    twice(&host);
    assert_eq!(first_batch(&host, now.into()), (vec![3, 4], false));
}

#[test]
fn a_busy_stream_lets_other_tasks_run() {
    let host = TestHost::threaded(Config::new().partitions(64));
    (0..64).for_each(|id| host.fill(id, 1, 1));
    let (mut feed, (wakes, waker)) = (host.subscribe(Request::from_start()), WakeCounter::new());
    let mut poll = || Pin::new(&mut feed).poll_next(&mut Context::from_waker(&waker));
    let turn = std::iter::repeat_with(&mut poll).take_while(Poll::is_ready);
    assert_eq!((turn.count(), wakes.count()), (8, 1));
    assert!(poll().is_ready());
}

#[test]
fn an_error_in_staging_aborts_and_one_in_the_commit_starts_recovery() {
    let (host, _background) = TestHost::stepped(Config::new());
    let partition = host.partition(0);
    let run = |fails_in: &str| {
        let fail_if = |step| (fails_in != step).then_some(()).ok_or(step);
        partition.transact::<_, BoxError>(
            |txn| {
                let seqno = txn.put(b"k", b"v")?;
                assert!(fails_in != "a panic");
                fail_if("staging")?;
                Ok(Edit::put(b"k", b"v").at(seqno))
            },
            |change| {
                fail_if("the commit")?;
                host.store.data.commit(0, &[change], Durability::Synced);
                Ok(Durability::Synced)
            },
        )
    };
    assert_eq!(run("staging").unwrap_err().to_string(), "staging");
    let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run("a panic")));
    assert!(panicked.is_err());
    run("nothing").unwrap();
    assert_eq!(partition.durable_seqno(), Seqno(1));
    assert_eq!(partition.info().failover_log.len(), 1);

    run("the commit").unwrap_err();
    assert!(matches!(
        partition.begin(),
        Err(Unavailable::Recovering { .. })
    ));
}
