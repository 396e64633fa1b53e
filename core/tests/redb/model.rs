//! Random work, in transactions that are large enough to fill the journal.

use seqfeed::stores::redb::RedbFeed;
use seqfeed::{Event, Request};

use crate::adapters::model::{Run, Workload, assert_same, compare};
use crate::support::*;

const WORKLOAD: Workload = Workload {
    attach: |disk, options| RedbFeed::attach(disk.open(), options).unwrap(),
    memory_budget_bytes: 1 << 20,
    keys: 1500,
    most_edits: 5000,
};

#[test]
fn one_partition_agrees_with_a_map() {
    compare(WORKLOAD, 1, 1);
}

#[test]
fn several_partitions_agree_with_a_map() {
    compare(WORKLOAD, 2, 7);
}

#[test]
fn many_partitions_agree_with_a_map() {
    compare(WORKLOAD, 6, 200);
}

#[test]
fn many_small_commits_agree_with_a_map() {
    let mut run = Run::new(WORKLOAD, 3, 3);
    for _ in 0..4 {
        (0..700).for_each(|_| run.transact(2, true));
        run.check();
    }
}

#[test]
fn an_abort_undoes_the_journal_rows_that_its_transaction_wrote() {
    let mut run = Run::new(WORKLOAD, 4, 2);
    run.transact(12_000, false);
    run.transact(100, true);
    run.check();
}

#[test]
fn a_view_stays_fixed_under_writes_compaction_and_purges() {
    let mut run = Run::new(WORKLOAD, 5, 1);
    run.transact(2000, true);
    let expected = run.expected();
    let request = Request::from_start().include_buffered().until_now();
    let mut subscription = run.feed.engine().subscribe(request).unwrap();
    let Some(Event::Batch(first)) = next(&mut subscription) else {
        panic!("there are changes to read");
    };
    assert!(!first.is_consistent());

    run.transact(12_000, true);
    run.purge();
    let seen = Vec::from_iter(seen_in(&first).chain(drain(&mut subscription)));
    assert_same(&seen, &expected);
    run.check();
}
