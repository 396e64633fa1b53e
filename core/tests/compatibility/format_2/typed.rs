//! A redb replica with typed tables, a partition rule, and a row that another shadows.

use redb::TableDefinition;
use seqfeed::stores::redb::{AttachError, PartitionRule, RedbFeed, TableError};
use seqfeed::{Op, Request, Role};
use tempfile::TempDir;

use crate::feeds::{put_in_role, read};
use crate::hosts::OnRedb;
use crate::workload::typed::{ITEMS, NAMES, WORDS, attach, partial_options};

pub fn check(folder: TempDir) {
    check_refusals(&folder);
    let feed = attach(&folder, Role::Replica);
    let (mut seen, positions) = read(feed.engine(), Request::from_start());
    seen.sort_by_key(|seen| seen.partition);
    let table = |collection| feed.table_name(collection).unwrap();
    let seen = Vec::from_iter(seen.iter().map(|it| {
        let (key, value) = (it.key.escape_ascii(), it.value.escape_ascii());
        let table = table(it.metadata.collection);
        format!("{}:{} {table} {key} = {value}", it.partition, it.seqno)
    }));
    let expected = [
        r"0:3 words ada = old",
        r"1:3 names \x07\x00\x00\x00\x00\x00\x00\x00 = ada",
        r"1:4 items \x07\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00 = \x01\x02\x12\x00\x0f\x00",
        r"1:5 words Ada = shadowed, and not inline",
    ];
    assert_eq!(seen, expected);

    put_in_role(feed.engine(), Role::Active);
    let txn = feed.begin_write().unwrap();
    {
        let (names, items) = (txn.open_table(NAMES), txn.open_table(ITEMS));
        assert_eq!(names.unwrap().get(7).unwrap().unwrap().value(), "ada");
        let item = items.unwrap().get((7, 1)).unwrap().unwrap().value();
        assert_eq!(item, Some(vec![18, 15]));
        let mut words = txn.open_table(WORDS).unwrap();
        assert_eq!(words.remove("ADA").unwrap().unwrap().value(), "old");
    }
    txn.commit().unwrap();
    let (mut removed, _) = read(feed.engine(), Request::from_positions(positions));
    removed.sort_by_key(|seen| seen.partition);
    let removed = Vec::from_iter(removed.iter().map(|seen| (seen.op, &*seen.key)));
    assert_eq!(removed, [(Op::Delete, &b"ada"[..]), (Op::Delete, b"Ada")]);
}

/// Only what the feed has saved can show that these attaches are wrong.
fn check_refusals(folder: &TempDir) {
    let refusal = |options| RedbFeed::attach(OnRedb::database(folder), options).unwrap_err();
    let options = || partial_options(Role::Replica);
    let refused = refusal(options());
    assert!(matches!(
        refused,
        AttachError::Table(TableError::Undeclared { .. })
    ));
    let refused = refusal(options().table(TableDefinition::<u64, u64>::new("items")));
    assert!(matches!(
        refused,
        AttachError::Table(TableError::Type { .. })
    ));
    let refused = refusal(
        options()
            .table(ITEMS)
            .partition_by(PartitionRule::Prefix(4)),
    );
    assert!(matches!(refused, AttachError::PartitionRule { .. }));
}
