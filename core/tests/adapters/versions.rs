//! Every version and old values, from the history that a feed retains.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use seqfeed::Durability::{Buffered, Synced};
use seqfeed::{
    Config, DurabilityLevel, Edit, Event, OldValue, Positions, Request, Role, Seqno,
    SubscribeError, Subscription, Version, partition_of,
};

use super::link::Link;
use crate::support::adapter::{Options, Retention};
use crate::support::*;

fn keeping(options: Options) -> Options {
    (options.keep_history(Retention::Bytes(u64::MAX))).keep_old_values(true)
}

fn audit(from: impl Into<Request>) -> Request {
    from.into().every_version().old_values()
}

/// `3:a>b` replaced `a` with `b` in key 3. `-` is no value, `?` an unknown one, and `;` ends a
/// transaction.
fn describe(version: Version<'_>) -> String {
    let (change, text) = (version.change(), |bytes| str::from_utf8(bytes).unwrap());
    let old = match version.old_value() {
        OldValue::Value(value) => text(value),
        OldValue::Absent => "-",
        OldValue::Unknown => "?",
    };
    let new = match change.op().is_tombstone() {
        true => "-",
        false => text(change.value()),
    };
    let number: u32 = text(&change.key()[4..]).parse().unwrap();
    let end = if version.ends_transaction() { ";" } else { "" };
    format!("{number}:{old}>{new}{end} ")
}

/// Adds the next event to its partition's text. Returns false at the end.
fn note(subscription: &mut Subscription, texts: &mut BTreeMap<u16, String>) -> bool {
    let (partition, text) = match next(subscription) {
        Some(Event::Batch(batch)) => {
            batch.collection_changes().for_each(drop);
            (batch.partition(), batch.versions().map(describe).collect())
        }
        Some(Event::MissingVersions(missing)) => {
            subscription.accept_missing_versions();
            let (after, through) = (missing.after(), missing.through());
            (missing.partition(), format!("missing({after},{through}] "))
        }
        Some(Event::End(_)) => return true,
        Some(other) => panic!("unexpected {other:?}"),
        None => return false,
    };
    *texts.entry(partition).or_default() += &text;
    true
}

fn text_of(feed: &Attached, request: Request) -> String {
    let mut subscription = feed.engine().subscribe(request.until_now()).unwrap();
    let mut texts = BTreeMap::new();
    while note(&mut subscription, &mut texts) {}
    String::from_iter(texts.into_values()).trim_end().to_owned()
}

/// Checks the history as it is, and again once the journal has been flushed.
#[track_caller]
fn assert_history(feed: &Attached, expected: &str) {
    assert_eq!(text_of(feed, audit(Positions::new())), expected);
    feed.compact().unwrap();
    assert_eq!(text_of(feed, audit(Positions::new())), expected);
}

fn set(feed: &Attached, numbers: impl IntoIterator<Item = u32>, value: &str) {
    put(feed, &numbered(numbers, value.as_bytes()), Synced);
}

/// Commits random changes, and adds what a reader must get of them to `expected`.
fn commit_some(
    feed: &Attached,
    random: &mut fastrand::Rng,
    (rows, expected): &mut (BTreeMap<u32, String>, BTreeMap<u16, String>),
) {
    let (mut txn, mut texts) = (feed.begin_write().unwrap(), BTreeMap::<_, String>::new());
    txn.set_durability(Buffered);
    {
        let mut table = txn.open_table(USERS).unwrap();
        for _ in 0..[1, 1, 3, 8, 60][random.usize(..5)] {
            let (number, value) = (random.u32(..12), random.u64(..).to_string());
            let value = value.repeat(random.usize(..4));
            let (old, new) = if random.u8(..4) == 0 && rows.contains_key(&number) {
                table.remove(&key(number)).unwrap();
                (rows.remove(&number), "-")
            } else {
                table.insert(&key(number), value.as_bytes()).unwrap();
                (rows.insert(number, value.clone()), &*value)
            };
            *texts.entry(partition_of(&key(number), 3)).or_default() +=
                &format!("{number}:{}>{new} ", old.as_deref().unwrap_or("-"));
        }
    }
    txn.commit().unwrap();
    for (partition, text) in texts {
        *expected.entry(partition).or_default() += &format!("{}; ", text.trim_end());
    }
}

#[test]
fn a_reader_that_stops_anywhere_gets_every_version_once_through_restarts_and_purges() {
    let (place, random) = (Place::default(), &mut fastrand::Rng::with_seed(19));
    let config = Config::new().partitions(3).memory_budget_bytes(64 << 10);
    let options = keeping(Options::new(config).table(USERS).divide_sizes(128));
    let (mut model, mut seen, mut saved) = (Default::default(), BTreeMap::new(), Positions::new());
    for round in 1..=3 {
        let feed = Attached::attach(place.open(), options.clone().keep_tombstones(0)).unwrap();
        for turn in 1..=12 {
            (0..8).for_each(|_| commit_some(&feed, random, &mut model));
            if turn % 4 == 0 {
                feed.engine().purge(random.u16(..3), Seqno::MAX).unwrap();
            }
            let mut reader = feed.engine().subscribe(audit(saved).until_now()).unwrap();
            let events = if (round, turn) == (3, 12) {
                usize::MAX
            } else {
                random.usize(..40)
            };
            let _ = (0..events).all(|_| note(&mut reader, &mut seen));
            saved = Positions::from_bytes(&reader.positions().to_bytes()).unwrap();
        }
        feed.close().unwrap();
    }
    assert_eq!(seen, model.1);
}

#[test]
fn a_live_reader_gets_each_commit_while_the_journal_is_flushed() {
    let options = keeping(options(3).divide_sizes(512));
    let (feed, random) = (fresh(options), &mut fastrand::Rng::with_seed(3));
    let (mut model, mut seen) = (Default::default(), BTreeMap::new());
    let mut reader = feed.engine().subscribe(audit(Request::from_now())).unwrap();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for turn in 1..=50 {
                (0..3).for_each(|_| commit_some(&feed, random, &mut model));
                // This comes before the sync, which is what lets the reader see these commits.
                is_done.store(turn == 50, SeqCst);
                feed.sync().unwrap();
            }
        });
        let is_behind = |reader: &Subscription, id| {
            reader.position(id).unwrap().seqno() < feed.engine().partition(id).unwrap().high_seqno()
        };
        while !is_done.load(SeqCst) || (0..3).any(|id| is_behind(&reader, id)) {
            note(&mut reader, &mut seen);
        }
    });
    assert_eq!(seen, model.1);
}

#[test]
fn a_reader_behind_retention_is_told_and_still_gets_each_keys_newest() {
    let options = keeping(options(1)).keep_history(Retention::Bytes(1));
    let feed = fresh(options);
    set(&feed, [1, 2], "a");
    set(&feed, [1, 3], "b");
    feed.compact().unwrap();
    set(&feed, [3], "c");
    feed.compact().unwrap();
    remove(&feed, [1], Synced);
    let expected = "missing(0,4] 2:?>a 3:b>c; 1:b>-;";
    assert_eq!(text_of(&feed, audit(Positions::new())), expected);
    // `3:b>c` replaces a value that the reader never got, so a running total must be told too.
    assert_eq!(text_of(&feed, Request::from_start().old_values()), expected);
}

#[test]
fn each_attach_keeps_what_its_options_say() {
    let place = Place::default();
    let attach = |options| Attached::attach(place.open(), options).unwrap();
    let refusal = |feed: &Attached, request| feed.engine().subscribe(request).unwrap_err();

    let feed = attach(options(1).keep_old_values(true));
    set(&feed, [1, 2], "a");
    let every_version = Request::from_start().every_version();
    assert!(matches!(
        refusal(&feed, every_version.clone()),
        SubscribeError::NoHistory
    ));
    feed.close().unwrap();

    let feed = attach(keeping(options(1)).keep_old_values(false));
    set(&feed, [1, 3], "b");
    assert!(matches!(
        refusal(&feed, audit(Positions::new())),
        SubscribeError::NoOldValues
    ));
    feed.close().unwrap();

    let feed = attach(keeping(options(1)));
    set(&feed, [1, 4], "c");
    assert_history(&feed, "missing(0,2] 2:?>a 1:?>b 3:?>b; 1:b>c 4:->c;");
    feed.close().unwrap();

    let feed = attach(options(1).drop_history(true));
    set(&feed, [4], "d");
    feed.compact().unwrap();
    feed.close().unwrap();
    let feed = attach(keeping(options(1)));
    set(&feed, [2], "e");
    assert_history(&feed, "missing(0,7] 3:?>b 1:?>c 4:?>d 2:a>e;");
}

#[test]
fn an_adopted_row_replaces_nothing_and_a_write_around_the_feed_something_unknown() {
    let place = Place::default();
    plain_put(&place.open(), USERS, &numbered([1], b"a"));
    let options = keeping(options(1).verify(true));
    Attached::attach(place.open(), options.clone())
        .unwrap()
        .close()
        .unwrap();
    plain_put(&place.open(), USERS, &numbered([1, 2], b"b"));
    let feed = Attached::attach(place.open(), options).unwrap();
    assert_history(&feed, "1:->a; 1:?>b 2:->b;");
}

#[test]
fn a_synchronous_write_and_a_dropped_table_have_their_versions() {
    let feed = fresh(keeping(options(1).table(ORDERS)));
    set_all_nodes(&feed, &["a"]);
    set(&feed, [1], "a");
    let level = DurabilityLevel::Majority;
    committed(
        feed.engine()
            .prepare(0, Edit::put(&key(1), b"b"), level)
            .unwrap(),
    );
    for value in [b"x", b"y"] {
        put_in(&feed, ORDERS, &numbered([1], value), Synced);
    }
    let orders = id_of(&feed, ORDERS);
    feed.drop_table(ORDERS).unwrap();
    feed.create_table(ORDERS).unwrap();
    put_in(&feed, ORDERS, &numbered([1], b"z"), Synced);
    assert_history(&feed, "1:->a; 1:a>b; 1:->x; 1:x>y; 1:->z;");
    let of_orders = audit(Positions::new()).collections([orders]);
    assert_eq!(text_of(&feed, of_orders), "1:->x; 1:x>y;");

    // The reader holds the dropped table's keys, so it may not ignore the drop.
    let request = audit(Positions::new()).until_now();
    let mut reader = feed.engine().subscribe(request).unwrap();
    let last = reader
        .batches()
        .map(|batch| batch.map(drop))
        .last()
        .unwrap();
    assert!(matches!(last, Err(seqfeed::RecvError::IgnoredDrop { .. })));

    feed.engine().delete_partition(0).unwrap();
    feed.engine().create_partition(0).unwrap();
    set(&feed, [2], "new");
    assert_history(&feed, "2:->new;");
}

#[test]
fn a_replica_gives_the_versions_that_reached_it_and_names_the_rest() {
    let (active, replica) = (fresh(options(1)), fresh(keeping(replica_options(1))));
    let mut link = Link::new(&active, &replica);
    link.converge();
    let mut live = replica
        .engine()
        .subscribe(Request::from_now().every_version())
        .unwrap();
    set(&active, [1, 2], "a");
    link.converge();
    // One snapshot from the source's memory has both, and leaves out the first.
    set(&active, [1], "b");
    set(&active, [1], "c");
    link.converge();
    set(&active, [2], "d");
    link.converge();
    assert_history(&replica, "1:->a 2:->a; missing(2,4] 1:?>c 2:a>d;");
    let mut texts = BTreeMap::new();
    while live.position(0).unwrap().seqno() < Seqno(5) {
        note(&mut live, &mut texts);
    }
    assert_eq!(texts[&0], "1:?>a 2:?>a; missing(2,4] 1:?>c 2:?>d; ");
}

#[test]
fn a_copy_that_rolls_back_keeps_no_version_that_it_has_lost() {
    let (old, new) = (
        fresh(keeping(options(1))),
        fresh(keeping(replica_options(1))),
    );
    let mut link = Link::new(&old, &new);
    link.converge();
    for value in ["a", "b"] {
        set(&old, [1, 2], value);
        link.converge();
    }
    drop(link);
    set(&old, [1, 3], "lost");
    put_in_role(&old, Role::Replica);
    put_in_role(&new, Role::Active);
    let mut link = Link::new(&new, &old);
    link.converge();
    set(&new, [1], "c");
    link.converge();
    for copy in [&old, &new] {
        assert_history(copy, "1:->a 2:->a; 1:a>b 2:a>b; 1:b>c;");
    }
}
