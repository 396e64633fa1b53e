//! A key type that takes different bytes for equal.

use std::collections::BTreeSet;

use redb::ReadableTable;
use seqfeed::DurabilityLevel::Majority;
use seqfeed::stores::redb::{Conflict, Options, RedbFeed, WriteError};
use seqfeed::{Config, Edit, PrepareError, Requirement, Role, StageError, partition_of};

use crate::adapters::link::Link;
use crate::disk::Disk;
use crate::support::*;
use crate::typed::WORDS;

const PARTITIONS: u16 = 16;
const SPELLINGS: [&str; 3] = ["Ada", "ADA", "ada"];

fn words(partitions: u16, role: Role) -> Options {
    Options::new(Config::new().partitions(partitions).role(role)).table(WORDS)
}

fn partition(word: &str) -> u16 {
    partition_of(word.as_bytes(), PARTITIONS)
}

/// Removes the row that equals `word`, and inserts `word`.
fn respell(feed: &RedbFeed, word: &str) {
    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(WORDS).unwrap();
    table.remove(word).unwrap();
    table.insert(word, ()).unwrap();
    drop(table);
    txn.commit().unwrap();
}

/// The table has just these keys, and so has a subscriber.
#[track_caller]
fn assert_holds(feed: &RedbFeed, expected: &[&str]) {
    feed.sync().unwrap();
    let table = read_point(feed).open_table(WORDS).unwrap();
    let stored = (table.iter().unwrap()).map(|row| row.unwrap().0.value().to_owned());
    assert_eq!(Vec::from_iter(stored), expected);
    let fed = applied(&read_all(feed), 0).into_keys();
    let fed = fed.map(|key| String::from_utf8(key).unwrap());
    assert_eq!(Vec::from_iter(fed), expected);
}

/// Each partition of the replica has heard of its spelling, and none of a removal.
fn with_every_spelling(source: &RedbFeed, replica: &RedbFeed) {
    assert_eq!(BTreeSet::from(SPELLINGS.map(partition)).len(), 3);
    for word in SPELLINGS {
        respell(source, word);
        Link::of([partition(word)], source, replica).converge();
    }
    assert_eq!(applied(&read_all(replica), 0).len(), 3);
}

#[test]
fn a_replica_ends_with_its_sources_row_in_whatever_order_its_partitions_catch_up() {
    for last in SPELLINGS {
        for order in [[0, 1, 2], [1, 0, 2], [2, 1, 0], [1, 2, 0]] {
            let (source, disk) = (fresh(words(PARTITIONS, Role::Active)), Disk::default());
            let options = words(PARTITIONS, Role::Replica).verify(true);
            let replica = RedbFeed::attach(disk.open(), options.clone()).unwrap();
            with_every_spelling(&source, &replica);
            replica.close().unwrap();

            let replica = RedbFeed::attach(disk.open(), options).unwrap();
            respell(&source, last);
            for index in order {
                Link::of([partition(SPELLINGS[index])], &source, &replica).converge();
            }
            assert_holds(&replica, &[last]);
        }
    }
}

#[test]
fn a_removal_after_a_promotion_removes_every_spelling_from_subscribers() {
    for pops in [false, true] {
        let replica = fresh(words(PARTITIONS, Role::Replica));
        let source = fresh(words(PARTITIONS, Role::Active));
        with_every_spelling(&source, &replica);
        put_in_role(&replica, Role::Active);
        let txn = replica.begin_write().unwrap();
        let mut table = txn.open_table(WORDS).unwrap();
        assert!(match pops {
            true => table.pop_first().unwrap().is_some(),
            false => table.remove("aDa").unwrap().is_some(),
        });
        drop(table);
        txn.commit().unwrap();
        assert_holds(&replica, &[]);
    }
}

#[test]
fn a_prepare_cannot_replace_a_row_under_other_bytes() {
    let feed = fresh(words(1, Role::Active));
    set_all_nodes(&feed, &["a"]);
    respell(&feed, "Ada");
    let [upper, lower] = [b"ADA", b"ada"].map(|key| Edit::put(key, b""));
    for edits in [
        &[upper][..],
        &[Edit::delete(b"ADA")],
        &[Edit::delete(b"Ada"), upper, lower],
    ] {
        let mut prepares = feed.engine().begin_prepares().unwrap();
        let error = prepares.add_transaction(0, edits, Majority).unwrap_err();
        assert!(
            matches!(&error, PrepareError::Refused(cause) if matches!(cause.downcast_ref(), Some(Conflict::EqualKey { .. }))),
            "{error}"
        );
    }
    assert_holds(&feed, &["Ada"]);

    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(WORDS).unwrap();
    table.remove("ada").unwrap();
    table.insert("ADA", ()).unwrap();
    drop(table);
    committed(txn.commit_with(Majority).unwrap());
    assert_holds(&feed, &["ADA"]);
}

#[test]
fn a_prepare_locks_every_equal_key_in_every_partition() {
    let feed = fresh(words(PARTITIONS, Role::Active));
    set_all_nodes(&feed, &["a", "b"]);
    let put = |word: &'static str| Edit::put(word.as_bytes(), b"");
    let requirement = Requirement::new(Majority, None);
    let mut prepares = feed.engine().begin_prepares().unwrap();
    let _write = prepares
        .add(partition("ADA"), put("ADA"), requirement)
        .unwrap();
    let staged = prepares.add(partition("Ada"), put("Ada"), requirement);
    prepares.commit().unwrap();
    let stored = feed
        .engine()
        .prepare(partition("Ada"), put("Ada"), requirement);
    for refused in [staged, stored] {
        assert!(matches!(
            refused,
            Err(PrepareError::Stage(StageError::SyncWriteInProgress))
        ));
    }

    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(WORDS).unwrap();
    for refused in [table.insert("ada", ()).err(), table.remove("ada").err()] {
        assert!(matches!(
            refused,
            Some(WriteError::Stage(StageError::SyncWriteInProgress))
        ));
    }
    table.insert("Alan", ()).unwrap();
    drop(table);
    txn.commit().unwrap();
}
