//! Tests of staging, publishing and aborting a transaction.

use seqfeed::{
    Config, Durability::Synced, Edit, Event, Metadata, Op, Request, Seqno, StageError, Unavailable,
};

use crate::support::*;

#[test]
fn every_kind_of_change_arrives_as_written_from_memory_and_from_the_store() {
    let mut metadata = Metadata::default();
    (metadata.collection, metadata.cas, metadata.revision) = (u32::MAX, u64::MAX - 1, 3);
    (metadata.flags, metadata.expiry, metadata.datatype) = (0xdead_beef, 5, 6);
    let edits = [
        Edit::put(b"plain", b"value"),
        Edit::put(b"", b""),
        Edit::put(&[0, 255, 10], &[0; 3]).with_metadata(metadata),
        Edit::delete(b"deleted"),
        Edit::expire(b"expired").with_metadata(metadata),
        Edit::new(Op::Delete, b"with a value", b"xattrs"),
    ];
    let live = TestHost::stepped(Config::new());
    live.0.write(0, &edits, Synced);
    let restarted = TestHost::stepped_on(live.0.store.clone(), Config::new());
    for ((host, mut background), backfills) in [(live, 0), (restarted, 1)] {
        let batch = next_batch(
            &mut host.subscribe(Request::from_start()),
            &mut background.stepper(),
        );
        let expected = edits
            .iter()
            .zip(1..)
            .map(|(edit, seqno)| edit.at(Seqno(seqno)));
        assert_eq!(Vec::from_iter(&batch), Vec::from_iter(expected));
        assert_eq!(host.engine.stats().backfills, backfills);
    }
}

#[test]
fn staged_changes_are_unseen_until_they_are_published() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start().include_buffered());
    let partition = host.partition(0);
    let mut transaction = partition.begin().unwrap();
    let staged = [
        transaction.put(b"a", b"1"),
        transaction.delete(b"b"),
        transaction.expire(b"c"),
    ];
    assert_eq!(staged, [1, 2, 3].map(|seqno| Ok(Seqno(seqno))));
    assert_eq!(
        (
            transcript(&mut feed, &mut stepper).as_str(),
            partition.high_seqno()
        ),
        ("", Seqno(0))
    );
    let calls = host.store.seen().calls.clone();
    transaction.publish(Synced);
    let batch = next_batch(&mut feed, &mut stepper);
    assert_eq!(
        Vec::from_iter(batch.changes().map(|c| c.op())),
        [Op::Put, Op::Delete, Op::Expire]
    );
    assert_eq!(
        host.store.seen().calls,
        calls,
        "the engine did not call the store"
    );
}

#[test]
fn an_abort_of_any_size_leaves_no_trace() {
    // The transaction fits a segment, spans two, spans three, or is too large for the log.
    for aborted in [0, 1, 2, 5, 100] {
        let (host, mut background) = TestHost::stepped(Config::new().memory_budget_bytes(64 << 10));
        let mut feed = host.subscribe(Request::from_start());
        host.put("before", [1; 400]);
        let partition = host.partition(0);
        let mut transaction = partition.begin().unwrap();
        (0..aborted).for_each(|_| _ = transaction.put(b"aborted", &[2; 400]).unwrap());
        transaction.abort();
        host.fill(0, 5, 400);
        let mut checker = Checker::default();
        checker.drain(&mut feed, &mut background.stepper());
        assert_eq!(
            (checker.changes, &checker.state),
            (5, &host.state()),
            "{aborted}"
        );
        assert_eq!(host.engine.stats().backfills, 0);
        assert_eq!(host.engine.stats().holes, 0);
    }
}

#[test]
fn an_overlapping_begin_is_an_error_and_not_a_wait() {
    let (host, _background) = TestHost::stepped(tiny(2));
    let [first, second] = [0, 1].map(|id| host.partition(id));
    let transaction = first.begin().unwrap();
    assert!(matches!(
        first.begin(),
        Err(Unavailable::Busy { partition: 0, .. })
    ));
    second.begin().unwrap().abort();
    drop(transaction);
    assert!(
        first.begin().is_ok(),
        "an empty transaction needs no recovery"
    );
}

#[test]
fn a_host_may_choose_its_seqnos() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut feed = host.subscribe(until(Request::from_start(), 15));
    let (partition, edit) = (host.partition(0), Edit::put(b"k", b"v"));
    for seqno in [10, 20, 30] {
        let mut transaction = partition.begin().unwrap();
        transaction.stage_at(Seqno(seqno), edit).unwrap();
        for refused in [0, seqno, u64::MAX].map(Seqno) {
            let error = StageError::SeqnoOutOfOrder {
                seqno: refused,
                last: Seqno(seqno),
            };
            assert_eq!(transaction.stage_at(refused, edit), Err(error));
        }
        transaction.publish(Synced);
    }
    let events = transcript(&mut feed, &mut background.stepper());
    assert_eq!(events, "10 20 | end Reached");

    let mut transaction = partition.begin().unwrap();
    transaction.stage_at(Seqno(u64::MAX - 1), edit).unwrap();
    assert!(matches!(
        transaction.put(b"k", b"v"),
        Err(StageError::SeqnoOutOfOrder { .. })
    ));
    transaction.abort();
}

#[test]
fn a_transaction_over_several_segments_arrives_whole() {
    let (host, mut background) = TestHost::stepped(Config::new().memory_budget_bytes(64 << 10));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start());
    let keys = Vec::from_iter((0..9u8).map(|n| [n]));
    let edits = Vec::from_iter(keys.iter().map(|key| Edit::put(key, &[7; 400])));
    (0..3).for_each(|_| _ = host.write(0, &edits, Synced));
    let mut ends = Vec::new();
    while let Some(Event::Batch(batch)) = next(&mut feed, &mut stepper) {
        assert!(batch.is_consistent() && batch.changes().all(|change| change.value() == [7; 400]));
        ends.push((batch.changes().count(), batch.position().seqno().0));
    }
    assert_eq!(
        (ends, host.engine.stats().backfills),
        (vec![(9, 9), (9, 18), (9, 27)], 0)
    );
}

#[test]
fn a_put_of_any_short_length_arrives_whole_unless_the_store_cannot_hold_it() {
    let bytes = Vec::from_iter(0..=u8::MAX);
    for (key_limit, value_limit) in [(50, 130), (9, 70)] {
        let store = SpyStore::default();
        let limits = seqfeed::Limits::default().no_empty_key();
        store.seen().limits = limits.key_bytes(key_limit).value_bytes(value_limit);
        let (host, mut background) = TestHost::stepped_on(store, Config::new());
        let (partition, mut stepper) = (host.partition(0), background.stepper());
        let mut feed = host.subscribe(Request::from_start());
        for (key_len, value_len) in
            (0..=51).flat_map(|key| (0..=131).map(move |value| (key, value)))
        {
            let (key, value) = (&bytes[..key_len], &bytes[100..][..value_len]);
            let mut transaction = partition.begin().unwrap();
            let staged = transaction.put(key, value);
            transaction.publish(Synced);
            let fits = (1..=key_limit).contains(&key_len) && value_len <= value_limit;
            assert_eq!(staged.is_ok(), fits, "{key_len} and {value_len} bytes");
            if let Ok(seqno) = staged {
                let batch = next_batch(&mut feed, &mut stepper);
                assert_eq!(Vec::from_iter(&batch), [Edit::put(key, value).at(seqno)]);
            }
        }
    }
}
