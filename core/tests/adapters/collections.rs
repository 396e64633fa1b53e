//! Tables as collections, on an active engine.

use seqfeed::Durability::Synced;
use seqfeed::{CollectionChange, CollectionError, Event, Request, StoreError};

use crate::support::adapter::{Conflict, TableError, WriteError};
use crate::support::*;

/// What a reader of partition 0 hears of collections. A drop has no name.
fn events(feed: &Attached) -> Vec<(u32, Option<String>)> {
    let request = Request::from_start().partitions([0]).until_now();
    let mut subscription = feed.engine().subscribe(request).unwrap();
    let mut events = Vec::new();
    while let Some(Event::Batch(batch)) = next(&mut subscription) {
        events.extend(batch.collection_changes().map(|change| match change {
            CollectionChange::Created { id, name, .. } => (id, Some(name.to_owned())),
            CollectionChange::Dropped { id } => (id, None),
            other => panic!("{other:?}"),
        }));
    }
    events
}

#[test]
fn a_table_is_announced_once_however_often_it_is_attached() {
    let place = Place::default();
    for _ in 0..3 {
        let feed = Attached::attach(place.open(), options(2).table(ORDERS)).unwrap();
        assert_eq!(
            events(&feed),
            [(id_of(&feed, ORDERS), Some("orders".to_owned()))]
        );
        assert_eq!(feed.engine().partition(1).unwrap().high_seqno().0, 1);
    }
}

#[test]
fn a_running_feed_announces_a_table_and_then_adopts_its_rows() {
    let (place, rows) = (Place::default(), numbered(0..50, &[1; 2000]));
    plain_put(&place.open(), ORDERS, &rows);
    let feed = Attached::attach(place.open(), options(4)).unwrap();
    let id = feed.create_table(ORDERS).unwrap();
    assert_eq!(feed.create_table(ORDERS).unwrap(), id);
    let (seen, positions) = read(&feed, Request::from_start());
    assert_eq!(seen.len(), rows.len());
    assert!(seen.iter().all(|change| change.seqno.0 > 1));

    let feed = Attached::attach(crash(feed, &place), options(4).verify(true)).unwrap();
    assert_eq!(read(&feed, positions.into()).0, []);
    assert!(applied(&read_all(&feed), id) == rows);
}

#[test]
fn a_dropped_table_leaves_nothing_and_its_id_is_not_used_again() {
    let place = Place::default();
    let feed = Attached::attach(place.open(), options(3).table(ORDERS)).unwrap();
    put(&feed, &numbered(0..20, b"user"), Synced);
    // Some are in segments, and some are still in the journal.
    put_in(&feed, ORDERS, &numbered(0..6000, &[1; 900]), Synced);
    let id = id_of(&feed, ORDERS);
    feed.drop_table(ORDERS).unwrap();
    assert!(!has_table(feed.database(), ORDERS));
    let txn = feed.begin_write().unwrap();
    assert!(matches!(txn.open_table(ORDERS), Err(WriteError::NotFed(_))));
    txn.abort();
    let (_, positions) = read(&feed, Request::from_start());

    let feed = Attached::attach(crash(feed, &place), options(3).verify(true)).unwrap();
    assert_eq!(read(&feed, positions.into()).0, []);
    assert_eq!(read_all(&feed).len(), 20);
    assert_eq!(events(&feed), [(id, None)]);
    assert_ne!(feed.create_table(ORDERS).unwrap(), id);
    assert_eq!(plain_rows(feed.database(), ORDERS), Rows::new());
}

#[test]
fn a_table_that_cannot_be_added_or_dropped_is_refused() {
    let feed = fresh(options(1));
    let long = "x".repeat(252);
    let refused = [
        feed.drop_table(USERS).unwrap_err(),
        feed.drop_table(NOTES).unwrap_err(),
        (feed.create_table(table("seqfeed.history"))).unwrap_err(),
        feed.create_table(table(&long)).unwrap_err(),
    ];
    assert!(matches!(
        refused,
        [
            TableError::DefaultCollection(_),
            TableError::Write(WriteError::NotFed(_)),
            TableError::ReservedName(_),
            TableError::Collection(CollectionError::Name),
        ]
    ));
    assert_eq!(events(&feed), []);
}

#[test]
fn a_collection_never_opens_a_table_that_is_not_its_own() {
    let (place, private) = (Place::default(), numbered(0..5, b"private"));
    plain_put(&place.open(), NOTES, &private);
    let feed = Attached::attach(place.open(), options(1).table(ORDERS)).unwrap();
    let conflict = |name| {
        let refused = feed.engine().create_collection(20, name);
        let Err(CollectionError::Store(StoreError::Failed(cause))) = refused else {
            panic!("unexpected {refused:?}");
        };
        let partition = feed.engine().partition(0).unwrap();
        partition.wait_for_recovery(DEADLINE).unwrap();
        cause.downcast_ref::<Conflict>().unwrap().clone()
    };
    for name in ["notes", "seqfeed.history", "seqfeed.later"] {
        assert!(matches!(conflict(name), Conflict::NotFed { .. }), "{name}");
    }
    for (name, id) in [("users", 0), ("orders", id_of(&feed, ORDERS))] {
        assert!(matches!(conflict(name), Conflict::NameTaken { other, .. } if other == id));
    }
    assert_eq!(plain_rows(feed.database(), NOTES), private);
}

#[test]
fn a_partition_that_is_created_again_hears_of_the_tables_before_a_write() {
    let feed = fresh(options(2).table(ORDERS));
    feed.engine().delete_partition(0).unwrap();
    feed.engine().create_partition(0).unwrap();
    put_in(&feed, ORDERS, &numbered(0..20, b"order"), Synced);
    assert_eq!(
        events(&feed),
        [(id_of(&feed, ORDERS), Some("orders".to_owned()))]
    );
    assert!(read_all(&feed).iter().all(|change| change.seqno.0 > 1));
}

#[test]
fn a_tables_id_does_not_depend_on_the_order_of_the_tables() {
    let ids = |[first, second]: [Definition; 2]| {
        let feed = fresh(options(1).table(first).table(second));
        [ORDERS, NOTES].map(|table| id_of(&feed, table))
    };
    assert_eq!(ids([ORDERS, NOTES]), ids([NOTES, ORDERS]));
}
