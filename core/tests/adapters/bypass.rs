//! Writes that went around the feed.

use seqfeed::Durability::Synced;
use seqfeed::{Event, Positions, Request, Role, partition_of};

use super::link::Link;
use crate::support::*;

/// Too long for the history to keep a copy.
pub const LARGE: &[u8] = &[1; 5000];

/// Leaves small values, a large one in key 20 and a tombstone for key 0. Returns where they end.
pub fn fill(place: &Place) -> Positions {
    let feed = Attached::attach(place.open(), options(2)).unwrap();
    put(&feed, &numbered(0..20, b"small"), Synced);
    put(&feed, &numbered([20], LARGE), Synced);
    remove(&feed, [0], Synced);
    read(&feed, Request::from_start()).1
}

/// Waits for the first changes after `positions`, which must come with no rollback.
pub fn next_changes(feed: &Attached, positions: Positions) -> Vec<Seen> {
    match next(&mut feed.engine().subscribe(positions).unwrap()) {
        Some(Event::Batch(batch)) => seen_in(&batch).collect(),
        other => panic!("unexpected {other:?}"),
    }
}

/// Checks that a reader at `positions` hears of a failure that says `what`, and of no change.
pub fn assert_reported(feed: &Attached, positions: &Positions, what: &str) {
    let error = match feed.engine().subscribe(positions.clone()) {
        Ok(mut reader) => with_causes(&reader.recv_timeout(DEADLINE).unwrap_err()),
        Err(error) => with_causes(&error),
    };
    assert!(error.contains(what), "{error}");
    for position in positions.iter() {
        assert_eq!(
            feed.engine()
                .partition(position.partition())
                .unwrap()
                .high_seqno(),
            position.seqno()
        );
    }
}

fn rows_in(partition: u16, value: &[u8]) -> Rows {
    numbered(
        (0..20).filter(|&number| partition_of(&key(number), 2) == partition),
        value,
    )
}

#[test]
fn the_comparison_feeds_nothing_if_nothing_differs() {
    let place = Place::default();
    let positions = fill(&place);
    let feed = Attached::attach(share(place.open()), options(2).verify(true)).unwrap();
    assert_eq!(read(&feed, positions.into()).0, []);
}

#[test]
fn each_kind_of_write_between_two_attaches_reaches_old_and_new_subscribers() {
    let writes: [(u32, Option<&[u8]>); 9] = [
        (0, Some(b"revived")),
        (1, Some(b"SMALL")),
        (1, Some(LARGE)),
        (2, None),
        (20, Some(&[2; 5000])),
        (20, Some(b"small")),
        (20, None),
        (99, Some(b"new")),
        (99, Some(LARGE)),
    ];
    for ((number, value), verify) in writes
        .into_iter()
        .flat_map(|write| [(write, false), (write, true)])
    {
        let place = Place::default();
        let (positions, db) = (fill(&place), place.open());
        match value {
            Some(value) => plain_put(&db, USERS, &numbered([number], value)),
            None => plain_remove(&db, USERS, &key(number)),
        }
        let rows = plain_rows(&db, USERS);

        let (feed, seen);
        if verify {
            feed = Attached::attach(db, options(2).verify(true)).unwrap();
            seen = read(&feed, positions.into()).0;
        } else {
            feed = Attached::attach(db, options(2)).unwrap();
            seen = next_changes(&feed, positions);
        }
        assert_eq!(
            Vec::from_iter(seen.iter().map(|seen| &seen.key)),
            [&key(number)]
        );
        assert!(applied(&seen, 0).values().next().map(Vec::as_slice) == value);
        assert!(applied(&read_all(&feed), 0) == rows);
        assert!(plain_rows(feed.database(), USERS) == rows);
    }
}

/// It may have moved to another node, whose copy must stay the only active one.
#[test]
fn a_deleted_partition_does_not_come_back() {
    for stray_partition in [0, 1] {
        let place = Place::default();
        let feed = Attached::attach(place.open(), options(2)).unwrap();
        put(&feed, &numbered(0..20, b"fed"), Synced);
        feed.engine().delete_partition(1).unwrap();
        feed.close().unwrap();
        plain_put(&place.open(), USERS, &rows_in(stray_partition, b"stray"));

        let feed = Attached::attach(place.open(), options(2).verify(true)).unwrap();
        let roles = [0, 1].map(|id| feed.engine().partition(id).unwrap().info().role);
        assert_eq!(roles, [Some(Role::Active), None]);
        let value: &[u8] = if stray_partition == 0 {
            b"stray"
        } else {
            b"fed"
        };
        assert_eq!(applied(&read_all(&feed), 0), rows_in(0, value));
    }
}

#[test]
fn a_replica_takes_its_sources_rows_again_and_feeds_none_of_its_own() {
    let (active, place, rows) = (fresh(options(2)), Place::default(), numbered(0..20, b"fed"));
    put(&active, &rows, Synced);
    Link::new(
        &active,
        &Attached::attach(place.open(), replica_options(2)).unwrap(),
    )
    .converge();
    let db = place.open();
    plain_put(&db, USERS, &numbered([0, 99], b"stray"));
    plain_remove(&db, USERS, &key(1));

    let replica = Attached::attach(db, replica_options(2).verify(true)).unwrap();
    let mut link = Link::new(&active, &replica);
    link.run_until(|_| plain_rows(replica.database(), USERS) == rows);
    link.converge();
    assert_eq!(applied(&read_all(&replica), 0), rows);
    assert_eq!(
        replica.engine().partition(1).unwrap().info().role,
        Some(Role::Replica)
    );
}
