//! A replica of an active on the same adapter, over DCP.

use seqfeed::Durability::Synced;
use seqfeed::{Request, Role, Seqno, Unavailable};

use super::link::Link;
use crate::support::adapter::Conflict;
use crate::support::*;

pub fn assert_same_rows(active: &Attached, replica: &Attached, tables: &[Definition]) {
    for &table in tables {
        let rows = plain_rows(active.database(), table);
        assert!(plain_rows(replica.database(), table) == rows, "{table}");
    }
}

#[test]
fn a_dropped_table_goes_from_the_replica_and_can_come_back() {
    let active = fresh(options(4).table(ORDERS).table(NOTES));
    let replica = fresh(replica_options(4));
    for table in [ORDERS, NOTES] {
        put_in(&active, table, &numbered(0..50, b"old"), Synced);
    }
    Link::new(&active, &replica).converge();
    assert_same_rows(&active, &replica, &[ORDERS, NOTES]);

    active.drop_table(NOTES).unwrap();
    active.drop_table(ORDERS).unwrap();
    active.create_table(ORDERS).unwrap();
    put_in(&active, ORDERS, &numbered(40..60, b"new"), Synced);
    Link::new(&active, &replica).converge();
    assert!(!has_table(replica.database(), NOTES));
    assert_eq!(replica.collection("orders"), active.collection("orders"));
    assert_eq!(
        plain_rows(replica.database(), ORDERS),
        numbered(40..60, b"new")
    );
    assert_same_rows(&active, &replica, &[ORDERS]);
}

/// Active copies whose histories have a branch in common, and no change.
fn two_of_one_origin() -> [Attached; 2] {
    let origin = fresh(options(1));
    [(); 2].map(|()| {
        let copy = fresh(replica_options(1));
        Link::new(&origin, &copy).converge();
        put_in_role(&copy, Role::Active);
        copy
    })
}

#[test]
fn a_replica_is_not_consistent_until_its_rows_have_got_as_far_as_they_must() {
    let ([first, second], replica) = (two_of_one_origin(), fresh(replica_options(1)));
    put(&first, &numbered(0..10, &[1; 5000]), Synced);
    put(&second, &numbered(0..5, &[2; 5000]), Synced);
    assert!(is_consistent_in(&replica, &read_point(&replica)));

    // First it has had no byte. Then a rollback has emptied it, and no change has come since.
    for (source, allowance) in [(&first, 0), (&second, 2000)] {
        let (mut link, partition) = (
            Link::new(source, &replica),
            replica.engine().partition(0).unwrap(),
        );
        link.allowance = allowance;
        link.run_until(|_| {
            let info = partition.info();
            info.role.is_some() && info.behind_itself && info.high_seqno == Seqno::ZERO
        });
        drop(link);
        let short = read_point(&replica);
        assert!(!is_consistent_in(&replica, &short));

        Link::new(source, &replica).converge();
        assert!(is_consistent_in(&replica, &read_point(&replica)));
        assert!(!is_consistent_in(&replica, &short));
    }
}

#[test]
fn a_rollback_empties_the_replica_and_frees_its_ids() {
    let ([lost, active], replica) = (two_of_one_origin(), fresh(replica_options(1)));
    lost.engine().create_collection(8, "notes").unwrap();
    put(&lost, &numbered(0..1500, b"lost"), Synced);
    put_in(&lost, NOTES, &numbered(0..50, b"lost"), Synced);
    Link::new(&lost, &replica).converge();

    for (id, name) in [(8, "orders"), (9, "notes")] {
        active.engine().create_collection(id, name).unwrap();
    }
    put(&active, &numbered(40..60, b"user"), Synced);
    put_in(&active, ORDERS, &numbered(0..5, b"order"), Synced);
    Link::new(&active, &replica).converge();
    assert_same_rows(&active, &replica, &[USERS, ORDERS, NOTES]);
    assert_eq!(read_all(&replica).len(), 25);
}

#[test]
fn a_promoted_replica_takes_writes_and_the_old_active_follows_it() {
    let (old, new) = (fresh(options(4).table(ORDERS)), fresh(replica_options(4)));
    put_in(&old, ORDERS, &numbered(0..40, b"shared"), Synced);
    Link::new(&old, &new).converge();
    put_in(&old, ORDERS, &numbered(100..140, b"lost"), Synced);

    put_in_role(&old, Role::Replica);
    put_in_role(&new, Role::Active);
    let (_, positions) = read(&new, Request::from_start());
    put_in(&new, ORDERS, &numbered(30..50, b"later"), Synced);
    new.create_table(NOTES).unwrap();
    let (seen, _) = read(&new, positions.into());
    assert_eq!(
        applied(&seen, id_of(&new, ORDERS)),
        numbered(30..50, b"later")
    );

    Link::new(&new, &old).converge();
    assert_same_rows(&new, &old, &[USERS, ORDERS, NOTES]);
}

#[test]
fn a_source_cannot_write_to_an_unfed_table_of_the_replica() {
    let (active, place) = (
        fresh(options(1).table(ORDERS).table(NOTES)),
        Place::default(),
    );
    let db = share(place.open());
    let replica = Attached::attach(db.clone(), replica_options(1)).unwrap();
    put_in(&active, NOTES, &numbered(0..5, b"theirs"), Synced);
    let private = numbered(0..5, b"private");
    plain_put(&db, NOTES, &private);
    let reason: Conflict = Link::new(&active, &replica).refusal();
    assert!(matches!(reason, Conflict::NotFed { .. }), "{reason}");
    assert_eq!(plain_rows(replica.database(), NOTES), private);

    // The table that the refused update had created is not then taken for the user's.
    plain_delete(&db, NOTES);
    let recovered = replica
        .engine()
        .partition(0)
        .unwrap()
        .wait_for_recovery(DEADLINE);
    assert!(matches!(recovered, Err(Unavailable::NotActive { .. })));
    Link::new(&active, &replica).converge();
    assert_same_rows(&active, &replica, &[ORDERS, NOTES]);
}

#[test]
fn an_id_that_an_active_partition_holds_is_not_taken_for_the_sources() {
    let (active, mixed) = (fresh(options(1)), fresh(replica_options(2)));
    mixed.engine().set_role(1, Role::Active).unwrap();
    active.engine().create_collection(8, "orders").unwrap();
    mixed.engine().create_collection(8, "notes").unwrap();
    put_in(&active, ORDERS, &numbered(0..20, b"order"), Synced);
    let reason: Conflict = Link::new(&active, &mixed).refusal();
    assert!(matches!(reason, Conflict::IdTaken { .. }), "{reason}");
    assert_eq!(plain_rows(mixed.database(), NOTES), Rows::new());
}
