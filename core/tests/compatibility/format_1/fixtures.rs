//! Opens a copy of each fixture of format 1, and checks it.

use std::collections::BTreeSet;

use redb::{ReadableDatabase, ReadableTableMetadata, TableHandle};
use seqfeed::{Metadata, Op, PartitionId, Position, Seqno, Store};

use super::checks::check_whole;
use super::contents::{self, change, put};
use crate::feeds::Seen;
use crate::files::{Fixtures, NamedBytes};
use crate::hosts::{Host, OnFjall, OnRedb, OwnStore, USERS, config, only, restore};
use crate::support::SpyStore;
use crate::workload::SavedElsewhere;

pub const FIXTURES: Fixtures = Fixtures(1);

pub fn elsewhere() -> SavedElsewhere {
    SavedElsewhere {
        positions: FIXTURES.read("positions.txt"),
        source: FIXTURES.read("source.txt"),
    }
}

/// Returns a store that holds the host's changes, and what an engine has `saved`.
pub fn own_store(saved: &NamedBytes) -> SpyStore {
    own_store_with(saved, &contents::HIGH_SEQNOS)
}

/// As [`own_store`], for a later format whose partitions have other high seqnos.
pub fn own_store_with(saved: &NamedBytes, highs: &[(PartitionId, u64)]) -> SpyStore {
    let purged = change((0, 6), Op::Delete, "vint", "", only(USERS));
    let uncleared = put((7, 3), "alan", "in 7");
    let mut changes = [
        contents::feed(),
        contents::partial(),
        vec![purged, uncleared],
    ]
    .concat();
    changes.sort_by_key(|seen| (seen.partition, seen.seqno));
    let store = restore(saved, &changes, highs);
    store.data.purge(0, Seqno(6)).unwrap();
    store
}

pub fn check_branches(host: &impl Host) {
    for (id, saved) in (0..).zip(contents::UUIDS) {
        let log = host.engine().partition(id).unwrap().info().failover_log;
        let uuids = Vec::from_iter(log.iter().map(|branch| branch.uuid));
        assert!(uuids.ends_with(&saved), "partition {id} has {uuids:#x?}");
    }
}

fn check_fixture(host: impl Host) {
    check_branches(&host);
    check_whole(host, &elsewhere());
}

/// Checks what an adapter says of each row, and of each partition's consistency.
fn check_lookups(
    metadata: impl Fn(u32, &[u8]) -> Option<(Seqno, Metadata)>,
    is_consistent: impl Fn(u16) -> bool,
) {
    for seen in [contents::feed(), contents::partial()].concat() {
        let Seen { key, seqno, .. } = seen;
        let expected = (seen.op == Op::Put).then_some((seqno, seen.metadata));
        assert_eq!(metadata(seen.metadata.collection, &key), expected);
    }
    assert_eq!(Vec::from_iter((0..8).filter(|&id| !is_consistent(id))), [2]);
}

#[test]
fn the_engines_state_opens_whole() {
    let store = own_store(&FIXTURES.read("engine.txt"));
    check_fixture(OwnStore::open(store, config()));
}

#[test]
fn a_redb_file_opens_whole() {
    let host = OnRedb::open(FIXTURES.unpack("redb.sz"), config());
    let (feed, txn) = (&host.feed, host.feed.database().begin_read().unwrap());
    check_lookups(
        |collection, key| feed.metadata(&txn, collection, key).unwrap(),
        |id| feed.is_consistent(&txn, id).unwrap(),
    );
    drop(txn);
    let ids = ["users", "orders", "notes"].map(|name| feed.collection(name));
    assert_eq!(ids, [Some(0), Some(8), None]);
    check_fixture(host);
}

#[test]
fn a_fjall_directory_opens_whole() {
    let host = OnFjall::open(FIXTURES.unpack("fjall.sz"), config());
    let (feed, snapshot) = (&host.feed, host.feed.snapshot());
    check_lookups(
        |collection, key| feed.metadata(&snapshot, collection, key).unwrap(),
        |id| feed.is_consistent(&snapshot, id).unwrap(),
    );
    drop(snapshot);
    let ids = ["users", "orders", "notes"].map(|name| feed.collection(name));
    assert_eq!(ids, [Some(0), Some(8), None]);
    check_fixture(host);
}

#[test]
fn a_position_names_its_branch() {
    let position = Position::from_bytes(&elsewhere().positions["consistent"]).unwrap();
    assert_eq!(position.uuid(), contents::UUIDS[0][1]);
}

#[test]
fn the_redb_file_has_rows_in_each_of_the_feeds_tables() {
    let folder = FIXTURES.unpack("redb.sz");
    let db = OnRedb::database(&folder);
    let txn = db.begin_read().unwrap();
    let mut filled = Vec::new();
    for table in txn.list_tables().unwrap() {
        let name = table.name().strip_prefix("seqfeed.").map(String::from);
        let is_empty = txn.open_untyped_table(table).unwrap().is_empty().unwrap();
        filled.extend(name.filter(|_| !is_empty));
    }
    let all = "blocks heads index journal ledger marks members meta states tips";
    assert_eq!(filled.join(" "), all);
}

/// The fixture lacks only `o` and `w`, which only a crash in a drop leaves.
#[test]
fn the_fjall_directory_has_each_kind_of_record() {
    let folder = FIXTURES.unpack("fjall.sz");
    let db = OnFjall::database(&folder);
    let records = OnFjall::plain_rows(&db, "seqfeed.records");
    let kinds = BTreeSet::from_iter(records.keys().map(|key| char::from(key[0])));
    assert_eq!(String::from_iter(kinds), "chilmpst");
    assert!(OnFjall::keyspace(&db, "seqfeed.records").table_count() > 0);
}
