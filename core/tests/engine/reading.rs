//! Tests of where a subscription starts and ends, and of the ways of reading it.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::StreamExt;
use seqfeed::{
    Batch, Config, Durability::Synced, Edit, Engine, Event, Metadata, Partition, Positions,
    RecvTimeoutError, Request, SubscribeError, Subscription, Transaction, TryRecvError,
    Unavailable,
};

use crate::support::*;

const _: () = {
    const fn sendable<T: Send + Sync>() {}
    sendable::<(
        Engine,
        Partition,
        Transaction<'_>,
        Subscription,
        Batch,
        Event,
    )>();
};

#[test]
fn from_now_gives_a_position_even_for_a_quiet_partition() {
    let (host, _background) = TestHost::stepped(tiny(2));
    host.fill(0, 3, 1);
    host.fill(1, 5, 1);
    let saved = host.subscribe(Request::from_now()).positions().to_bytes();
    host.fill(1, 6, 1);
    let (host, mut background) = TestHost::stepped_on(host.store.clone(), tiny(2));
    let mut feed = host.subscribe(Positions::from_bytes(&saved).unwrap());
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "6");
}

#[test]
fn a_partition_with_no_saved_position_starts_from_zero() {
    let (host, mut background) = TestHost::stepped(tiny(2));
    host.fill(0, 3, 1);
    host.fill(1, 2, 1);
    let events = transcript(&mut host.subscribe(host.now()), &mut background.stepper());
    assert_eq!(events, "1 2");
}

#[test]
fn a_bounded_stream_ends_with_the_transaction_that_reaches_its_bound() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut stepper = background.stepper();
    host.put("a", "1");
    host.write(0, &[Edit::put(b"b", b"2"), Edit::put(b"c", b"3")], Synced);
    host.put("d", "4");
    let expected = [
        "end Reached",
        "1 | end Reached",
        "1 2 3 | end Reached",
        "1 2 3 | end Reached",
    ];
    for (bound, expected) in (0..).zip(expected) {
        let mut feed = host.subscribe(until(Request::from_start(), bound));
        assert_eq!(transcript(&mut feed, &mut stepper), expected);
        assert!(matches!(feed.try_recv(), Ok(None)));
    }
    let mut ahead = host.subscribe(until(Request::from_now(), 5));
    let mut to_now = host.subscribe(Request::from_start().until_now());
    assert_eq!(transcript(&mut ahead, &mut stepper), "");
    host.fill(0, 6, 1);
    assert_eq!(transcript(&mut ahead, &mut stepper), "5 | end Reached");
    let events = transcript(&mut to_now, &mut stepper);
    assert_eq!(events, "1 2 3 4 | end Reached");
}

#[test]
fn latest_only_gives_each_key_once_in_a_batch() {
    let (host, mut background) = TestHost::stepped(Config::new().memory_budget_bytes(1 << 20));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start().latest_only());
    let mut other = Metadata::default();
    other.collection = 8;
    host.put("a", "1");
    host.write(
        0,
        &[Edit::put(b"a", b"another table").with_metadata(other)],
        Synced,
    );
    host.put("b", "3");
    // These writes reach into a second segment.
    (0..20).for_each(|_| _ = host.put("a", [0; 1000]));
    host.delete("b");
    assert_eq!(transcript(&mut feed, &mut stepper), "2 23 24");
    host.put("a", "again");
    assert_eq!(transcript(&mut feed, &mut stepper), "25");
}

#[test]
fn a_busy_partition_does_not_starve_a_quiet_one() {
    let (host, mut background) =
        TestHost::stepped(Config::new().partitions(2).memory_budget_bytes(1 << 20));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start());
    host.fill(0, 500, 1000);
    assert_eq!(next_batch(&mut feed, &mut stepper).partition(), 0);
    for seqno in 1..=5 {
        host.fill(1, seqno, 1);
        let turns = [(); 3].map(|()| next_batch(&mut feed, &mut stepper).partition());
        assert!(turns.contains(&1) && turns.contains(&0), "{turns:?}");
    }
}

#[test]
fn a_read_that_finds_nothing_says_so_and_loses_nothing() {
    let host = TestHost::threaded(tiny(1));
    let mut feed = host.subscribe(Request::from_start());
    assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
    for timeout in [Duration::ZERO, Duration::from_millis(2)] {
        assert!(matches!(
            feed.recv_timeout(timeout),
            Err(RecvTimeoutError::Timeout)
        ));
    }
    for timeout in [Duration::ZERO, Duration::MAX] {
        host.put("k", "v");
        assert!(matches!(
            feed.recv_timeout(timeout),
            Ok(Some(Event::Batch(_)))
        ));
    }
}

#[test]
fn a_subscription_is_an_async_stream() {
    let (host, _background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 100, 100));
    let host = Arc::new(TestHost::threaded_on(host.store.clone(), tiny(1)));
    let mut feed = host.subscribe(until(Request::from_start(), 1000));
    let writer = Arc::clone(&host);
    std::thread::spawn(move || writer.fill(0, 1000, 100));
    let checker = within_deadline(move || {
        futures::executor::block_on(async {
            let mut checker = Checker::default();
            while let Some(event) = feed.next().await {
                checker.handle(&mut feed, event.unwrap());
            }
            checker
        })
    });
    assert_eq!(
        (checker.changes, checker.ends.len(), &checker.state),
        (1000, 1, &host.state())
    );
}

#[test]
fn only_the_newest_waker_is_called_and_only_once() {
    let (host, _background) = TestHost::stepped(tiny(1));
    let mut feed = host.subscribe(Request::from_start());
    let [(old, old_waker), (new, new_waker)] = [WakeCounter::new(), WakeCounter::new()];
    for waker in [old_waker, new_waker] {
        let poll = feed.poll_recv(&mut Context::from_waker(&waker));
        assert!(poll.is_pending());
    }
    host.fill(0, 3, 1);
    assert_eq!((old.count(), new.count()), (0, 1));
    drop(feed);
    assert_eq!([&old, &new].map(Arc::strong_count), [1, 1]);
}

#[test]
fn a_wakers_panic_does_not_reach_the_writer() {
    struct Bomb;
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {
            panic!("a bad waker");
        }
    }
    let (host, mut background) = TestHost::stepped(tiny(1));
    let (wakes, good) = WakeCounter::new();
    let feeds = [Waker::from(Arc::new(Bomb)), good].map(|waker| {
        let mut feed = host.subscribe(Request::from_start());
        let poll = feed.poll_recv(&mut Context::from_waker(&waker));
        assert!(poll.is_pending());
        feed
    });
    host.put("k", "v");
    assert_eq!(wakes.count(), 1);
    for mut feed in feeds {
        assert_eq!(transcript(&mut feed, &mut background.stepper()), "1");
    }
}

#[test]
fn a_closed_engine_still_gives_what_is_in_memory() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 2, 1));
    let mut stepper = background.stepper();
    let mut live = host.subscribe(Request::from_now());
    let mut late = host.subscribe(Request::from_start());
    host.fill(0, 4, 1);
    host.engine.close();
    host.engine.close();
    assert_eq!(transcript(&mut live, &mut stepper), "3 4 | end Closed");
    assert!(matches!(
        late.recv(),
        Err(seqfeed::RecvError::Closed { .. })
    ));
    assert!(matches!(
        host.partition(0).begin(),
        Err(Unavailable::Closed)
    ));
    let refused = host.engine.subscribe(Request::from_now());
    assert!(matches!(
        refused,
        Err(SubscribeError::Unavailable(Unavailable::Closed))
    ));
}
