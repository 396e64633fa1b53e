//! The suite catches each flaw of a map, names the duty that it breaks, and says what it saw.

use std::fs;

use seqfeed::stores::conformance::{Duty, check_map, check_map_with_crash};
use seqfeed::stores::map::WithSnapshots;

use crate::flawed_map::MapFlaw::{self, *};
use crate::flawed_map::opener;

fn assert_caught(duty: Duty, flaws: &[(MapFlaw, &str)]) {
    for &(flaw, words) in flaws {
        let failure = check_map(opener(flaw)).expect_err(&format!("{flaw:?}"));
        println!("{flaw:?}: {failure}");
        assert!(failure.duty == duty && failure.to_string().contains(words));
    }
}

#[test]
fn a_map_with_short_keys_and_no_empty_key_passes() {
    check_map(opener(None)).unwrap();
}

#[test]
fn a_map_with_no_snapshots_passes_once_it_is_wrapped() {
    let mut open = opener(ReadsLiveRows);
    check_map(|folder| open(folder).map(WithSnapshots::new)).unwrap();
}

#[test]
fn wrong_reads_are_caught() {
    let flaws = [
        (FailsOnAMissingTable, "no such table"),
        (IgnoresDeletesIn("other"), "a `scan` of \"other\" has"),
        (GetFindsTheNextKey, "`get` finds"),
    ];
    assert_caught(Duty::MapRows, &flaws);
    let flaws = [
        (IncludesTheEnd, "`scan` shows"),
        (OrdersSignedBytes, "`scan` shows"),
        (IgnoresAStop, "stopped at once"),
        (LastIgnoresTheStart, "`last` shows"),
    ];
    assert_caught(Duty::MapRanges, &flaws);
}

#[test]
fn a_name_that_is_allowed_and_fails_is_caught() {
    assert_caught(Duty::MapTables, &[(FailsOnAZeroInAName, "`check_table`")]);
}

#[test]
fn wrong_limits_are_caught() {
    let flaws = [
        (DeletesOnAnEmptyValue, "an empty value"),
        (DeclaresAnEmptyKey, "`Limits::no_empty_key`"),
        (DeclaresLongerKeys, "the longest key"),
        (DeclaresLongerValues, "the longest value"),
        (LimitsTheHistorysValues, "a value of 21 MiB"),
        (FailsOnALongStart, "(512 bytes)"),
    ];
    assert_caught(Duty::MapLimits, &flaws);
}

#[test]
fn wrong_snapshots_are_caught() {
    let flaws = [
        (ReadsLiveRows, "from before some batches"),
        (HasOneSnapshotAtATime, "with 1 open on this thread"),
        (FailsInAVisitor, "the cursor is in use"),
    ];
    assert_caught(Duty::MapSnapshots, &flaws);
    let flaws = [
        (ShowsHalfABatch, "on another thread"),
        (LosesOtherThreadsWrites, "two threads wrote"),
    ];
    assert_caught(Duty::MapThreads, &flaws);
}

/// This waits out the suite's deadline.
#[test]
fn a_snapshot_that_holds_up_writes_does_not_hang_the_suite() {
    assert_caught(
        Duty::MapSnapshots,
        &[(WritesWaitForSnapshots, "`apply` waits")],
    );
}

#[test]
fn wrong_tables_are_caught() {
    let flaws = [
        (IsAlwaysFree, "`is_free` is true"),
        (DeletesTablesByPrefix, "after `delete_table`"),
        (IgnoresRenames, "was renamed"),
    ];
    assert_caught(Duty::MapTables, &flaws);
}

#[test]
fn lost_and_torn_batches_are_caught() {
    let flaws = [
        (SavesNothing, "and a reopen"),
        (SavesOnlyAtClose, "a crash, with round 4 due"),
        (SavesOneTableEarly, "a crash, with round 9 due"),
    ];
    assert_caught(Duty::MapDurability, &flaws);
}

#[test]
fn the_hosts_own_crash_is_used() {
    let failure = check_map_with_crash(opener(None), |map, folder| {
        drop(map);
        Ok(fs::remove_file(folder.join("copy"))?)
    });
    assert_eq!(failure.unwrap_err().case, "a_crash_keeps_what_was_synced");
}

/// Each of these cases has tables of its own, so a flaw in one table gets past the cases before it.
#[test]
fn the_history_layer_and_the_feed_look_at_the_maps_rows() {
    for (duty, flaw, words) in [
        (
            Duty::Tombstones,
            IgnoresDeletesIn("collection-0"),
            "the host's own table",
        ),
        (
            Duty::Transactions,
            IgnoresDeletesIn("users"),
            "the map's table",
        ),
        (Duty::Adoption, IgnoresDeletesIn("prices"), "adopted rows"),
        (
            Duty::Replication,
            IgnoresOtherThreadsDeletesIn("payments"),
            "after a rollback",
        ),
        (
            Duty::FailedCommit,
            IgnoresDeletesIn("totals"),
            "the injected failure",
        ),
    ] {
        assert_caught(duty, &[(flaw, words)]);
    }
}
