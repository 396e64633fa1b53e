//! Random work, while fjall flushes and compacts.

use fjall::KeyspaceCreateOptions;
use seqfeed::stores::fjall::Options;

use crate::adapters::model::{Workload, compare};
use crate::support::*;

const WORKLOAD: Workload = Workload {
    attach: with_small_memtables,
    memory_budget_bytes: 256 << 10,
    keys: 400,
    most_edits: 1500,
};

fn with_small_memtables(folder: &Folder, options: Options) -> Attached {
    let db = folder.open();
    for name in [USERS, HISTORY] {
        let small = || KeyspaceCreateOptions::default().max_memtable_size(512 << 10);
        db.keyspace(name, small).unwrap();
    }
    Attached::attach(db, options).unwrap()
}

#[test]
fn one_partition_agrees_with_a_map() {
    compare(WORKLOAD, 1, 1);
}

#[test]
fn many_partitions_agree_with_a_map() {
    compare(WORKLOAD, 2, 37);
}
