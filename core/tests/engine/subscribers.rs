//! Named subscribers on one engine.

use std::task::{Context, Poll};
use std::time::Duration;

use seqfeed::{
    Engine, Event, MAX_SUBSCRIBERS, OpenError, RecvError, Request, Role, Seqno, Store,
    SubscribeError, SubscriberError, Subscription, TryRecvError,
};

use crate::support::*;

fn named(host: &TestHost, name: &str) -> Subscription {
    (host.engine.subscribe_as(name, Request::from_start())).unwrap()
}

fn refusal(host: &TestHost, name: &str, request: Request) -> SubscriberError {
    match host.engine.subscribe_as(name, request) {
        Err(SubscribeError::Name(refused)) => refused,
        other => panic!("{other:?}"),
    }
}

fn save(stepper: &mut seqfeed::Stepper<'_>) {
    while stepper.step(still_time()) {}
    while stepper.step(still_time() + Duration::from_millis(100)) {}
}

fn purge(host: &TestHost, partition: u16) -> u64 {
    host.engine.purge(partition, Seqno::MAX).unwrap().0
}

#[test]
fn a_name_resumes_from_what_was_saved_after_a_crash_and_from_its_last_acknowledgement_after_a_close()
 {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut stepper = background.stepper();
    host.put("old", "1");
    let mut feed = host.engine.subscribe_as("a", Request::from_now()).unwrap();
    assert!(feed.has_new_name());
    let resumed = || {
        let (host, mut background) = TestHost::stepped_on(host.store.after_crash(), tiny(1));
        let mut feed = host.engine.subscribe_as("a", Request::from_now()).unwrap();
        assert!(!feed.has_new_name());
        transcript(&mut feed, &mut background.stepper())
    };
    let mut read = |key| {
        host.put(key, "1");
        next_batch(&mut feed, &mut stepper).position().clone()
    };
    let (second, third, _) = (read("b"), read("c"), read("d"));
    feed.acknowledge(second).unwrap();
    assert_eq!(resumed(), "2 3 4");
    save(&mut stepper);
    assert_eq!(resumed(), "3 4");
    feed.acknowledge(third).unwrap();
    assert_eq!(host.engine.subscribers()[0].lag_seqnos, 1);
    host.engine.close();
    assert_eq!(resumed(), "4");
    assert!(feed.acknowledge(feed.positions()).is_err());
}

#[test]
fn acknowledgements_in_1024_partitions_share_one_save_and_wake_no_reader() {
    let (host, mut background) = TestHost::stepped(tiny(1024));
    let (mut feed, mut stepper) = (named(&host, "a"), background.stepper());
    (0..1024).for_each(|partition| _ = host.put_in(partition, "key", "1"));
    for _ in 0..1024 {
        let batch = next_batch(&mut feed, &mut stepper);
        feed.acknowledge(batch.position().clone()).unwrap();
    }
    let (wakes, waker) = WakeCounter::new();
    let polled = feed.poll_recv(&mut Context::from_waker(&waker));
    assert!(matches!(polled, Poll::Pending));
    for _ in 0..2 {
        save(&mut stepper);
        feed.acknowledge(feed.positions()).unwrap();
    }
    assert_eq!(
        (host.store.calls(Call::SaveSubscribers), wakes.count()),
        (2, 0)
    );
    assert_eq!(host.engine.subscribers()[0].lag_seqnos, 0);
    assert!(host.store.load_subscribers().unwrap()[0].1.len() < 1024 * 50);
}

#[test]
fn a_purge_waits_for_the_saved_position_until_the_name_is_dropped() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let (mut feed, mut stepper) = (named(&host, "a"), background.stepper());
    host.delete("a");
    let first = next_batch(&mut feed, &mut stepper).position().clone();
    host.delete("b");
    feed.acknowledge(first).unwrap();
    assert_eq!(purge(&host, 0), 0);
    save(&mut stepper);
    assert_eq!(purge(&host, 0), 1);
    drop(feed);
    host.engine.drop_subscriber("a").unwrap().wait().unwrap();
    assert_eq!(purge(&host, 0), 2);
    assert_eq!(host.store.after_crash().load_subscribers().unwrap(), []);
}

#[test]
fn past_the_limit_only_the_forgotten_name_loses_its_place_and_it_is_told_after_a_restart() {
    // The second name starts at zero too, and may have read the key without acknowledging it.
    for request in [Request::from_now(), Request::from_start()] {
        let (host, _background) = TestHost::stepped(tiny(1).max_held_bytes(3500));
        let delete = |number: u32| host.delete(&format!("{number:01000}"));
        host.put("key", "1");
        drop(host.engine.subscribe_as("forgotten", request).unwrap());
        for number in 0..3 {
            delete(number);
            assert_eq!(purge(&host, 0), 0);
        }
        // A tombstone that has been replaced no longer counts.
        delete(2);
        assert_eq!(purge(&host, 0), 0);
        drop(host.engine.subscribe_as("recent", Request::from_now()));
        delete(3);
        assert_eq!(purge(&host, 0), 5);

        let (host, mut background) = TestHost::stepped_on(host.store.after_crash(), tiny(1));
        let lost = host.engine.subscribers().into_iter();
        assert_eq!(
            Vec::from_iter(lost.map(|it| it.lost_partitions)),
            [vec![0], vec![]]
        );
        let ignored = named(&host, "forgotten").batches().next().unwrap();
        assert!(matches!(ignored, Err(RecvError::MustResume(it)) if it.bound() == Seqno::ZERO));
        let mut recent = named(&host, "recent");
        assert_eq!(transcript(&mut recent, &mut background.stepper()), "6");
    }
}

#[test]
fn the_limit_is_shared_by_the_partitions() {
    let (host, _background) = TestHost::stepped(tiny(2).max_held_bytes(1500));
    drop(named(&host, "a"));
    let edit = seqfeed::Edit::delete(&[0; 1000]);
    for partition in 0..2 {
        host.write(partition, &[edit], seqfeed::Durability::Synced);
    }
    assert_eq!(
        [purge(&host, 0), purge(&host, 1), purge(&host, 0)],
        [0, 1, 0]
    );
}

#[test]
fn a_name_that_starts_after_a_purge_is_not_rolled_back_for_it() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    host.put("gone", "1");
    host.delete("gone");
    host.put("stays", "1");
    assert_eq!(purge(&host, 0), 2);
    for _ in 0..2 {
        assert_eq!(
            transcript(&mut named(&host, "a"), &mut background.stepper()),
            "3"
        );
    }
}

#[test]
fn what_cannot_be_named_or_acknowledged_is_refused_and_changes_nothing() {
    use SubscriberError::*;
    let (host, _background) = TestHost::stepped(tiny(1));
    host.put("key", "1");
    let refused = |name: &str| refusal(&host, name, Request::from_start());
    for name in ["", "a\nb", "\u{9b}", &"x".repeat(129)] {
        assert!(matches!(refused(name), InvalidName));
    }
    let long = Request::from_start().key_prefix([0; 1025]);
    assert!(matches!(refusal(&host, "a", long), FilterTooLong));
    assert!(matches!(host.engine.drop_subscriber("a"), Err(Unknown(_))));
    host.store.inject(Call::SaveSubscribers, Fault::Error);
    assert!(matches!(refused("a"), Store(_)));
    host.store.heal();
    assert_eq!(host.engine.subscribers(), []);

    let feed = named(&host, "a");
    assert!(matches!(refused("a"), InUse(_)));
    assert!(matches!(host.engine.drop_subscriber("a"), Err(InUse(_))));
    assert!(matches!(feed.acknowledge(host.now()), Err(NotDelivered(0))));
    let unnamed = host.subscribe(Request::from_now());
    assert!(matches!(unnamed.acknowledge(host.now()), Err(Unnamed)));

    let narrow = Request::from_now().key_prefix("k");
    drop(host.engine.subscribe_as("narrow", narrow).unwrap());
    let wider = host.engine.subscribe_as("narrow", Request::from_start());
    assert!(matches!(wider, Err(SubscribeError::WiderFilter(0))));
    (2..MAX_SUBSCRIBERS).for_each(|number| drop(named(&host, &number.to_string())));
    assert!(matches!(refused("one more"), TooMany));

    host.engine.set_role(0, Role::Replica).unwrap();
    assert!(matches!(
        feed.acknowledge(feed.positions()),
        Err(Unavailable(_))
    ));
    drop(feed);
    assert!(matches!(refused("a"), Unavailable(_)));
    assert!(matches!(
        host.engine.drop_subscriber("a"),
        Err(Elsewhere(_))
    ));
    assert_eq!(host.engine.subscribers().len(), MAX_SUBSCRIBERS);
}

#[test]
fn a_failed_save_is_reported_and_tried_again() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let (mut feed, mut stepper) = (named(&host, "a"), background.stepper());
    host.put("key", "1");
    next_batch(&mut feed, &mut stepper);
    host.store.inject(Call::SaveSubscribers, Fault::Error);
    feed.acknowledge(feed.positions()).unwrap();
    save(&mut stepper);
    host.store.heal();
    let again = feed.acknowledge(feed.positions());
    assert!(matches!(again, Err(SubscriberError::Store(_))));
    save(&mut stepper);
    let (restarted, _background) = TestHost::stepped_on(host.store.after_crash(), tiny(1));
    assert_eq!(restarted.engine.subscribers()[0].lag_seqnos, 0);
}

#[test]
fn a_damaged_record_fails_the_open() {
    let (host, _background) = TestHost::stepped(tiny(1));
    drop(named(&host, "a"));
    let store = host.store.after_crash();
    let (number, mut record) = store.load_subscribers().unwrap().remove(0);
    record[7] ^= 1;
    store.save_subscribers(&[(number, Some(record))]).unwrap();
    assert!(matches!(
        Engine::open(store, tiny(1)),
        Err(OpenError::Subscribers(_))
    ));
}

#[test]
fn a_reader_is_never_told_to_discard_by_a_copy_that_is_not_active() {
    for deletes in [false, true] {
        let (host, mut background) = TestHost::stepped(tiny(1));
        let mut feed = named(&host, "a");
        host.put("key", "1");
        next_batch(&mut feed, &mut background.stepper());
        feed.acknowledge(feed.positions()).unwrap();
        host.engine.set_role(0, Role::Replica).unwrap();
        if deletes {
            host.engine.delete_partition(0).unwrap();
        }
        let ended = feed.try_recv();
        assert!(matches!(
            ended,
            Err(TryRecvError::Recv(RecvError::Store { .. }))
        ));
        let (host, _background) = TestHost::stepped_on(host.store.after_crash(), tiny(1));
        let refused = refusal(&host, "a", Request::from_start());
        assert!(matches!(refused, SubscriberError::Unavailable(_)));
    }
}

#[test]
fn a_rollback_is_owed_until_an_acknowledgement_follows_its_answer() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut feed = named(&host, "a");
    host.put("kept", "1");
    let kept = next_batch(&mut feed, &mut background.stepper())
        .position()
        .clone();
    feed.acknowledge(kept.clone()).unwrap();
    save(&mut background.stepper());
    let crash = |host: &TestHost| TestHost::stepped_on(host.store.after_crash(), tiny(1));
    let resumed = |host: &TestHost| {
        let (host, mut background) = crash(host);
        transcript(&mut named(&host, "a"), &mut background.stepper())
    };
    let (promoted, mut promoted_background) = crash(&host);
    host.put("lost", "1");
    next_batch(&mut feed, &mut background.stepper());
    let (survivor, mut stepper) = (feed.positions(), promoted_background.stepper());

    let mut feed = promoted.engine.subscribe_as("a", survivor).unwrap();
    let Some(Event::Rollback(rollback)) = next(&mut feed, &mut stepper) else {
        panic!("the reader has a change that is lost");
    };
    assert!(rollback.allows(&kept));
    feed.acknowledge(kept).unwrap();
    feed.resume(rollback.start_over()).unwrap();
    save(&mut stepper);
    assert_eq!(resumed(&promoted), "rollback 0");
    // The reader loses its connection before the rollback, and reconnects with its positions.
    let (restarted, mut restarted_background) = crash(&promoted);
    let positions = named(&restarted, "a").positions();
    let mut again = restarted.engine.subscribe_as("a", positions).unwrap();
    let told = transcript(&mut again, &mut restarted_background.stepper());
    assert_eq!(told, "rollback 0");
    next_batch(&mut feed, &mut stepper);
    feed.acknowledge(feed.positions()).unwrap();
    save(&mut stepper);
    assert_eq!(resumed(&promoted), "");
}

#[test]
fn an_event_that_discards_waits_until_the_name_has_saved_that() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let (mut feed, mut stepper) = (named(&host, "a"), background.stepper());
    host.put("key", "1");
    next_batch(&mut feed, &mut stepper);
    feed.acknowledge(feed.positions()).unwrap();
    save(&mut stepper);
    host.engine.delete_partition(0).unwrap();
    let saves = host.store.calls(Call::SaveSubscribers);
    let (wakes, waker) = WakeCounter::new();
    assert!(
        feed.poll_recv(&mut Context::from_waker(&waker))
            .is_pending()
    );
    save(&mut stepper);
    assert_eq!(
        (host.store.calls(Call::SaveSubscribers), wakes.count()),
        (saves + 1, 1)
    );
    assert_eq!(transcript(&mut feed, &mut stepper), "end Deleted");
}

#[test]
fn a_reader_that_resumes_from_zero_keeps_the_tombstones_of_what_an_earlier_run_got() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut stepper = background.stepper();
    let mut feed = named(&host, "a");
    host.put("key", "1");
    next_batch(&mut feed, &mut stepper);
    drop(feed);
    for number in 0..40 {
        host.put(&number.to_string(), [0; 30_000]);
    }
    let deleted = host.delete("key");
    let mut feed = named(&host, "a");
    let first = next_batch(&mut feed, &mut stepper).position().clone();
    assert!(first.seqno().0 < deleted);
    feed.acknowledge(first.clone()).unwrap();
    save(&mut stepper);
    assert!(purge(&host, 0) <= first.seqno().0);
}

#[test]
fn a_purge_measures_a_long_lag_in_steps_between_which_the_write_lock_is_free() {
    let (host, _background) = TestHost::stepped(tiny(1));
    drop(named(&host, "a"));
    for number in 0..40 {
        host.put(&number.to_string(), [0; 30_000]);
    }
    let calls = || [Call::View, Call::Scan].map(|call| host.store.calls(call));
    let before = calls();
    assert_eq!(purge(&host, 0), 0);
    let [views, scans] = [0, 1].map(|index| calls()[index] - before[index]);
    assert!(scans > 3 && views >= scans, "{views} {scans}");
}

#[test]
fn a_name_at_zero_is_rolled_back_once_if_its_partition_is_created_again_while_it_is_away() {
    for lives_on in [false, true] {
        let (host, mut background) = TestHost::stepped(tiny(1));
        let mut feed = named(&host, "a");
        host.put("unacknowledged", "1");
        next_batch(&mut feed, &mut background.stepper());
        drop(feed);
        if lives_on {
            host.engine.set_role(0, Role::Replica).unwrap();
        }
        host.engine.delete_partition(0).unwrap();
        host.engine.create_partition(0).unwrap();

        let (host, mut background) = TestHost::stepped_on(host.store.after_crash(), tiny(1));
        let (mut feed, mut stepper) = (named(&host, "a"), background.stepper());
        let Some(Event::Rollback(rollback)) = next(&mut feed, &mut stepper) else {
            panic!("the reader holds a key that is gone");
        };
        feed.resume(rollback.start_over()).unwrap();
        feed.acknowledge(feed.positions()).unwrap();
        drop(feed);
        assert_eq!(transcript(&mut named(&host, "a"), &mut stepper), "");
    }
}

#[test]
fn an_acknowledgement_of_zero_does_not_hide_a_deletion_that_the_reader_has_yet_to_get() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let (mut feed, mut stepper) = (named(&host, "a"), background.stepper());
    let start = feed.positions();
    host.put("unacknowledged", "1");
    next_batch(&mut feed, &mut stepper);
    host.engine.delete_partition(0).unwrap();
    feed.acknowledge(start).unwrap();
    drop(feed);
    host.engine.create_partition(0).unwrap();
    assert_eq!(
        transcript(&mut named(&host, "a"), &mut stepper),
        "rollback 0"
    );
}
