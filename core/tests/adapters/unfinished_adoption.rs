//! An adoption that was cut short, on a node whose partitions reopen unconfirmed.

use seqfeed::{Role, StageError};

use super::link::Link;
use crate::support::adapter::{TableError, WriteError};
use crate::support::*;

const ROWS: u32 = 3000;

fn rows() -> Rows {
    numbered(0..ROWS, b"v")
}

fn adopted(feed: &Attached) -> Rows {
    applied(&read_all(feed), 8)
}

/// A feed whose adoption of `ORDERS` stopped at a late key.
fn cut_short(place: &Place) -> Attached {
    let db = place.open();
    plain_put(&db, ORDERS, &rows());
    let feed = Attached::attach(db, options(2)).unwrap();
    let stopped = while_locked(&feed, &key(ROWS - 100), || feed.create_table(ORDERS));
    assert!(matches!(
        stopped,
        Err(TableError::Write(WriteError::Stage(
            StageError::SyncWriteInProgress
        )))
    ));
    feed.sync().unwrap();
    assert_eq!(feed.collection("orders"), Some(8));
    let count = adopted(&feed).len();
    assert!(ROWS_OF_A_CUT_ADOPTION.contains(&count), "{count} rows");
    feed
}

#[test]
fn it_goes_on_once_the_roles_are_confirmed() {
    for options in [options(2), options(2).table(ORDERS)] {
        let place = Place::default();
        cut_short(&place).close().unwrap();
        let feed = Attached::attach(place.open(), options).unwrap();
        assert!(feed.engine().partition(0).unwrap().info().unconfirmed);

        feed.engine().set_role(0, Role::Active).unwrap();
        let refused = feed.begin_write().unwrap().open_table(ORDERS).err();
        assert!(matches!(refused, Some(WriteError::NotFed(_))));

        feed.engine().set_role(1, Role::Active).unwrap();
        feed.begin_write().unwrap().open_table(ORDERS).unwrap();
        assert!(adopted(&feed) == rows());
    }
}

#[test]
fn it_goes_on_once_a_synchronous_write_is_over() {
    let (place, replica_place) = (Place::default(), Place::default());
    let db = place.open();
    plain_put(&db, ORDERS, &rows());
    let feed = Attached::attach(db, options(1)).unwrap();
    set_all_nodes(&feed, &["a", "b"]);
    let mut write = lock_key(&feed, &key(ROWS - 100));
    feed.create_table(ORDERS).unwrap_err();
    let refused = feed.begin_write().unwrap().open_table(ORDERS).err();
    assert!(matches!(refused, Some(WriteError::NotFed(_))));

    // Unlike a change of topology, an acknowledgement saves no state.
    let replica = Attached::attach(replica_place.open(), replica_options(1)).unwrap();
    Link::new(&feed, &replica).run_until(|_| write.outcome().is_some());
    committed(write);
    feed.begin_write().unwrap().open_table(ORDERS).unwrap();
    assert!(adopted(&feed) == rows());
}

#[test]
fn a_drop_takes_every_row_or_none() {
    let place = Place::default();
    cut_short(&place).close().unwrap();
    let feed = Attached::attach(place.open(), options(2)).unwrap();
    feed.engine().set_role(0, Role::Active).unwrap();
    let refused = feed.drop_table(ORDERS);
    assert!(matches!(refused, Err(TableError::NotActive { .. })));
    assert!(plain_rows(feed.database(), ORDERS) == rows());

    feed.engine().set_role(1, Role::Active).unwrap();
    feed.drop_table(ORDERS).unwrap();
    assert!(!has_table(feed.database(), ORDERS));
    let collection = feed.create_table(ORDERS).unwrap();
    assert_eq!(applied(&read_all(&feed), collection), Rows::new());
}
