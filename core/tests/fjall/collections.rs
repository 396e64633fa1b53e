//! Dropping tables and deleting partitions, whose rows go in several batches.

use seqfeed::Durability::{Buffered, Synced};
use seqfeed::stores::fjall::{Options, TableError, WriteError};
use seqfeed::{Config, Request, partition_of};

use crate::adapters::history::{SEGMENT, rows_of_kind, set_history_row};
use crate::support::*;

#[test]
fn a_dropped_table_is_deleted_and_comes_back_under_a_new_id() {
    let folder = Folder::default();
    let feed = folder.attach(options(2).table(ORDERS));
    let mut orders = numbered(0..2500, b"old");
    orders.insert(Vec::new(), b"empty".to_vec());
    put_in(&feed, ORDERS, &orders, Buffered);
    put(&feed, &numbered(0..5, b"user"), Synced);
    assert!(matches!(
        feed.drop_table(USERS),
        Err(TableError::DefaultCollection(_))
    ));
    let dropped = id_of(&feed, ORDERS);
    feed.drop_table(ORDERS).unwrap();
    assert!(!feed.database().keyspace_exists(ORDERS));
    let refused = try_put(&feed, ORDERS, &orders, Synced);
    assert!(matches!(refused, Err(WriteError::NotFed(_))));

    let id = feed.create_table(ORDERS).unwrap();
    assert_ne!(id, dropped);
    assert_eq!(feed.table_name(id).as_deref(), Some(ORDERS));
    put_in(&feed, ORDERS, &numbered(0..3, b"new"), Synced);
    let (_, positions) = read(&feed, Request::from_now());
    feed.close().unwrap();

    let feed = folder.attach(options(2).verify(true));
    assert!(read(&feed, positions.into()).0.is_empty());
    let seen = read_all(&feed);
    assert_eq!(seen.len(), 8);
    assert_eq!(applied(&seen, id), plain_rows(feed.database(), ORDERS));
}

#[test]
fn a_deleted_partition_takes_its_rows_and_no_others() {
    let feed = fresh(options(2).table(ORDERS));
    let mut rows = numbered(0..2500, b"v");
    for table in [USERS, ORDERS] {
        put_in(&feed, table, &rows, Buffered);
    }
    feed.engine().delete_partition(1).unwrap();
    rows.retain(|key, _| partition_of(key, 2) == 0);
    for table in [USERS, ORDERS] {
        assert!(plain_rows(feed.database(), table) == rows);
    }
    feed.engine().create_partition(1).unwrap();
    assert!(
        read(&feed, Request::from_start().partitions([1]))
            .0
            .is_empty()
    );
}

fn large_orders() -> Rows {
    numbered(0..300, &[1; 3000])
}

/// A backfill of [`large_orders`] takes many chunks, and looks each value up in its table.
fn backfill_options() -> Options {
    let config = Config::new()
        .memory_budget_bytes(64 << 10)
        .view_timeout(std::time::Duration::MAX);
    let options = Options::new(config).inline_value_bytes(0);
    options.table(USERS).table(ORDERS)
}

/// A feed of [`large_orders`] that has not written to their keyspace since it was attached.
fn reattached(folder: &Folder) -> Attached {
    let feed = folder.attach(backfill_options());
    put_in(&feed, ORDERS, &large_orders(), Synced);
    feed.compact().unwrap();
    feed.close().unwrap();
    folder.attach(backfill_options().verify(true))
}

fn check_backfill_across_a_drop(feed: &Attached) {
    let request = Request::from_start().until_now();
    let mut reader = feed.engine().subscribe(request).unwrap();
    let Some(seqfeed::Event::Batch(first)) = next(&mut reader) else {
        panic!("there are changes to read");
    };
    assert!(!first.is_consistent());
    let dropped = id_of(feed, ORDERS);
    let before_drop = feed.engine().partition(0).unwrap().high_seqno();
    feed.drop_table(ORDERS).unwrap();
    let seen = Vec::from_iter(seen_in(&first).chain(drain(&mut reader)));
    // An idle view is let go after half a second. So if the drop was slow, the reader gets that instead.
    let has_seen_drop = reader.positions().get(0).unwrap().seqno() > before_drop;
    assert!(has_seen_drop || applied(&seen, dropped) == large_orders());
}

#[test]
fn a_backfill_under_way_reads_on_from_a_deleted_keyspace() {
    let feed = fresh(backfill_options());
    put_in(&feed, ORDERS, &large_orders(), Synced);
    check_backfill_across_a_drop(&feed);
}

#[test]
fn a_backfill_reads_on_from_a_deleted_keyspace_that_only_an_earlier_attach_wrote() {
    check_backfill_across_a_drop(&reattached(&Folder::default()));
}

#[test]
fn a_snapshot_keeps_a_deleted_keyspace_that_only_an_earlier_attach_wrote() {
    let folder = Folder::default();
    let feed = reattached(&folder);
    let snapshot = feed.snapshot();
    feed.drop_table(ORDERS).unwrap();
    let rows = snapshot.range(ORDERS, ..).unwrap().map(Result::unwrap);
    let rows = Rows::from_iter(rows.map(|(key, value)| (key.to_vec(), value.to_vec())));
    assert!(rows == large_orders(), "{} rows are left", rows.len());
    assert!(snapshot.get(ORDERS, key(0)).unwrap().is_some());
}

#[test]
fn a_drop_that_stops_halfway_is_whole_to_lookups_and_is_finished_later() {
    let folder = Folder::default();
    let feed = folder.attach(options(1).table(ORDERS).divide_sizes(64));
    put(&feed, &numbered(0..5, b"user"), Buffered);
    put_in(&feed, ORDERS, &numbered(0..2500, b"order"), Synced);
    feed.compact().unwrap();
    let (dropped, history) = (id_of(&feed, ORDERS), plain_rows(feed.database(), HISTORY));
    let (segment, intact) = rows_of_kind(&history, SEGMENT).next_back().unwrap();
    set_history_row(feed.database(), segment, b"damaged");

    assert!(matches!(
        feed.drop_table(ORDERS),
        Err(TableError::Collection(_))
    ));
    assert!((1..2500).contains(&plain_rows(feed.database(), ORDERS).len()));
    let snapshot = feed.snapshot();
    assert!(!feed.is_consistent(&snapshot, 0).unwrap());
    assert_eq!(feed.metadata(&snapshot, dropped, &key(2400)).unwrap(), None);
    drop(snapshot);
    assert!(matches!(feed.begin_write(), Err(WriteError::File(_))));

    set_history_row(feed.database(), segment, intact);
    let db = feed.database().clone();
    feed.close().unwrap();
    let feed = Attached::attach(db, options(1)).unwrap();
    assert!(!feed.database().keyspace_exists(ORDERS));
    assert!(feed.is_consistent(&feed.snapshot(), 0).unwrap());
    assert_eq!(read_all(&feed).len(), 5);
}
