//! An adoption that was cut short, on a node whose partitions reopen unconfirmed.

use seqfeed::{DurabilityLevel, Edit, Metadata, Requirement, Role, StageError, partition_of};

use super::history::mark_unadopted;
use super::link::Link;
use crate::support::adapter::{TableError, WriteError};
use crate::support::*;

pub const ROWS: u32 = 6000;

fn rows() -> Rows {
    numbered(0..ROWS, b"v")
}

fn adopted(feed: &Attached) -> Rows {
    applied(&read_all(feed), id_of(feed, ORDERS))
}

/// A feed whose adoption of `ORDERS` has stopped at a late key, which has a synchronous write open.
fn stopped_at_a_locked_key(db: impl Fn() -> Database, partitions: u16) -> Attached {
    let feed = Attached::attach(db(), options(partitions).table(ORDERS)).unwrap();
    set_all_nodes(&feed, &["a", "b"]);
    let (mut metadata, key) = (Metadata::default(), key(ROWS - 100));
    metadata.collection = id_of(&feed, ORDERS);
    let edit = Edit::put(&key, b"v").with_metadata(metadata);
    let requirement = Requirement::new(DurabilityLevel::PersistOnMajority, None);
    drop(
        feed.engine()
            .prepare(partition_of(&key, partitions), edit, requirement)
            .unwrap(),
    );
    feed.close().unwrap();

    let db = db();
    plain_put(&db, ORDERS, &rows());
    mark_unadopted(&db, metadata.collection);
    let feed = Attached::attach(db, options(partitions)).unwrap();
    put_in_role(&feed, Role::Active);
    let stopped = feed.create_table(ORDERS);
    assert!(
        matches!(
            stopped,
            Err(TableError::Write(WriteError::Stage(
                StageError::SyncWriteInProgress
            )))
        ),
        "{stopped:?}"
    );
    feed
}

fn has_prepare(feed: &Attached) -> bool {
    (0..feed.engine().partition_count())
        .any(|id| feed.engine().partition(id).unwrap().info().open_prepares > 0)
}

/// Commits the write that stopped the adoption, and leaves the partitions with `nodes`.
pub fn cut_short(db: impl Fn() -> Database, partitions: u16, nodes: &[&str]) -> Attached {
    let feed = stopped_at_a_locked_key(db, partitions);
    set_all_nodes(&feed, &["a"]);
    until(|| !has_prepare(&feed));
    set_all_nodes(&feed, nodes);
    feed.sync().unwrap();
    let count = adopted(&feed).len();
    assert!((1000..ROWS as usize).contains(&count), "{count} rows");
    feed
}

#[test]
fn it_goes_on_once_the_roles_are_confirmed() {
    for options in [options(2), options(2).table(ORDERS)] {
        let place = Place::default();
        cut_short(|| place.open(), 2, &["a", "b"]).close().unwrap();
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
    let feed = stopped_at_a_locked_key(|| place.open(), 1);
    let refused = feed.begin_write().unwrap().open_table(ORDERS).err();
    assert!(matches!(refused, Some(WriteError::NotFed(_))));

    // Unlike a change of topology, an acknowledgement saves no state.
    let replica = Attached::attach(replica_place.open(), replica_options(1)).unwrap();
    Link::new(&feed, &replica).run_until(|_| !has_prepare(&feed));
    feed.begin_write().unwrap().open_table(ORDERS).unwrap();
    assert!(adopted(&feed) == rows());
}

#[test]
fn a_drop_takes_every_row_or_none() {
    let place = Place::default();
    cut_short(|| place.open(), 2, &["a", "b"]).close().unwrap();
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
