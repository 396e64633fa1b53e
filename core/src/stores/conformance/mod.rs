//! Checks that a [`Map`](super::map::Map) or a [`Store`](crate::Store) does its duties.
//!
//! For a map, call [`check_map`] from a test, with a closure that opens it in a folder.
//!
//! ```no_run
//! # use seqfeed::{BoxError, stores::map::Map};
//! # fn check<MyMap: Map>(open_my_map: fn(&std::path::Path) -> Result<MyMap, BoxError>) {
//! seqfeed::stores::conformance::check_map(|folder| open_my_map(folder)).unwrap();
//! # }
//! ```
//!
//! For a store, write a [`Harness`], and call [`check_store`]. If the store has a
//! [`writer`](crate::Store::writer), call [`check_replica`] as well.

// Each module uses only those before it.
mod failure;
mod harness;

mod changes;

mod contents;
pub(super) mod source;

mod fixture;

mod engine;
mod persistence;
mod repair;
mod replica;
mod scans;

mod map;

pub use failure::{Duty, Failure, Finding};
pub use harness::{CommitFault, Harness, HostRow, PARTITIONS};
pub use map::{check_map, check_map_with_crash};

use crate::store_api::call_host;
use fixture::{CaseResult, Fixture};

/// A duty, the name of a case that checks it, and the case's function.
type ConformanceCase<H> = (Duty, &'static str, fn(Fixture<'_, H>) -> CaseResult);

macro_rules! cases {
    ($($duty:ident: $module:ident::$case:ident,)*) => {
        &[$((Duty::$duty, stringify!($case), $module::$case)),*]
    };
}
use cases;

/// Checks everything that a change feed needs, each case on a fresh store. Blocks on the store.
///
/// # Errors
///
/// At the first duty that is broken, or in whose case the store or the harness fails or panics. The
/// cases build on each other, so fix the first failure first.
pub fn check_store<H: Harness>(harness: &mut H) -> Result<(), Failure> {
    let cases: &[ConformanceCase<H>] = cases! {
        Order: scans::a_new_partition_is_empty,
        CommitPath: engine::a_commit_is_published,
        Order: scans::changes_come_in_seqno_order,
        EachKeyOnce: scans::a_key_comes_at_its_newest_seqno,
        Tombstones: scans::deletions_and_expiries_come_as_tombstones,
        Metadata: scans::metadata_comes_back,
        Collections: scans::equal_keys_in_two_collections_are_unrelated,
        Chunks: scans::a_scan_starts_anywhere_and_stops_when_full,
        Limits: scans::keys_may_be_as_short_and_as_long_as_declared,
        Limits: scans::values_may_be_empty_and_as_long_as_declared,
        Limits: scans::seqnos_take_all_64_bits,
        Partitions: scans::partitions_are_apart,
        FixedView: scans::a_view_ignores_later_commits,
        FixedView: scans::a_view_keeps_its_large_values,
        WholeTransactions: scans::a_view_has_no_part_of_a_transaction,
        Purge: persistence::a_purge_keeps_to_its_boundary,
        Purge: persistence::a_view_has_no_part_of_a_purge,
        FixedView: persistence::a_view_ignores_a_later_purge,
        SavedState: persistence::the_newest_states_are_loaded,
        Clear: persistence::a_cleared_partition_starts_again,
        Reopen: persistence::a_reopened_store_is_the_same,
        Durability: persistence::a_crash_keeps_what_was_synced,
        Durability: persistence::a_crash_keeps_a_saved_state,
        Durability: persistence::a_crash_keeps_the_saved_subscribers,
        Durability: persistence::a_crash_does_not_undo_a_clear,
        Purge: persistence::a_crash_leaves_no_purge_unreported,
        Durability: engine::a_crash_keeps_what_was_published_as_synced,
        Chunks: scans::a_long_scan_reaches_the_end,
        Feed: engine::a_subscriber_catches_up_and_resumes,
        CommitPath: engine::what_the_engine_refuses_is_not_committed,
        FailedCommit: engine::a_commit_that_fails_is_settled,
    };
    run(harness, cases)
}

/// Checks what roles, replicas, synchronous writes and collections need besides: the
/// [`Writer`](crate::Writer), and [`View::records`](crate::View::records). Blocks on the store.
///
/// # Errors
///
/// As [`check_store`], which the store should pass first.
pub fn check_replica<H: Harness>(harness: &mut H) -> Result<(), Failure> {
    let cases: &[ConformanceCase<H>] = cases! {
        Apply: replica::updates_are_stored_as_commits_are,
        WriterLock: replica::a_writer_shuts_out_another,
        WriterLock: replica::a_writer_shuts_out_the_host,
        WriterLock: replica::a_writers_thread_can_sync_save_and_view,
        Records: replica::records_are_set_and_removed,
        DropCollection: replica::a_drop_removes_one_partitions_keys,
        AtomicApply: replica::a_view_has_no_part_of_an_update,
        Rewind: replica::a_rewind_ends_at_a_consistent_point,
        Rewind: replica::a_rewind_to_zero_leaves_nothing,
        Rewind: replica::a_rewind_leaves_no_purge_unreported,
        Clear: replica::a_clear_removes_the_records,
        Reopen: replica::updates_survive_a_reopen,
        AtomicApply: replica::a_crash_leaves_whole_updates,
        Rewind: replica::a_crash_leaves_no_part_of_a_rewind,
        Rewind: replica::a_crash_keeps_a_synced_rewind,
        Repair: repair::a_repair_replaces_its_keys,
        Repair: repair::a_crash_leaves_no_part_of_a_repair,
        Replication: engine::a_replica_follows_rolls_back_and_is_promoted,
    };
    run(harness, cases)
}

fn run<H: Harness>(harness: &mut H, cases: &[ConformanceCase<H>]) -> Result<(), Failure> {
    for &(duty, case, check) in cases {
        run_case(duty, case, || match harness.waives(duty) {
            true => Ok(()),
            false => check(Fixture::new(harness)?),
        })?;
    }
    Ok(())
}

/// Runs one case, in which a panic is a finding too.
fn run_case(
    duty: Duty,
    case: &'static str,
    check: impl FnOnce() -> CaseResult,
) -> Result<(), Failure> {
    let result = call_host(|| Ok(check())).unwrap_or_else(|error| Err(error.into()));
    result.map_err(|finding| Failure {
        duty,
        case,
        finding,
    })
}
