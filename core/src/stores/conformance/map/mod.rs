//! The conformance suite for a [`Map`]: its own duties, then the store's cases on the history layer
//! over it, and then a real feed.

// Each module uses only those before it.
mod faulty;
mod folder;

mod feed;
mod layer;
mod plain;

use std::path::Path;

use super::fixture::CaseResult;
use super::{Duty, Failure, PARTITIONS, cases, run_case};
use crate::engine::Config;
use crate::store_api::BoxError;
use crate::stores::map::{Map, Options};
use folder::{MapHost, crash_by_copy};

/// A duty, the name of a case that checks it, and the case's function.
type MapCase = (Duty, &'static str, fn(&mut MapHost<'_>) -> CaseResult);

/// Checks everything that a feed and a replica need of a map. Blocks on the map.
///
/// `open` opens the map in a folder, and creates it if the folder is empty. It is called on this
/// thread, for each case with a new folder, and for two at most at a time. Once a map has been
/// dropped, its folder may be opened again.
///
/// For a crash, the suite takes a copy of the open map's files. That loses only what the map has not
/// handed to the system, so it cannot reveal a missing fsync.
///
/// # Errors
///
/// At the first duty that is broken, or in whose case the map fails or panics. The cases build on
/// each other, so fix the first failure first.
///
/// # Examples
///
/// The example of [`Map`] keeps nothing in its folder, and the suite finds that out.
///
/// ```
/// use seqfeed::stores::conformance::{Duty, check_map};
///
/// # mod my {
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stores/map/doc_example.rs"));
/// # }
/// # use my::MyMap;
/// let failure = check_map(|_folder| Ok(MyMap::default())).unwrap_err();
/// assert_eq!(failure.duty, Duty::MapDurability, "{failure}");
/// ```
pub fn check_map<M: Map>(open: impl FnMut(&Path) -> Result<M, BoxError>) -> Result<(), Failure> {
    check_map_with_crash(open, crash_by_copy)
}

/// As [`check_map`], with a crash of your own. `crash` is given the map and its folder. It disposes
/// of the map, and leaves the next `open` as little as possible of what was not synced.
///
/// # Errors
///
/// As [`check_map`].
pub fn check_map_with_crash<M: Map>(
    open: impl FnMut(&Path) -> Result<M, BoxError>,
    crash: impl FnMut(M, &Path) -> Result<(), BoxError>,
) -> Result<(), Failure> {
    check(&mut MapHost::new(open, crash))
}

/// This is not generic, so that a host's test has little to compile.
fn check(host: &mut MapHost<'_>) -> Result<(), Failure> {
    let plain: &[MapCase] = cases! {
        MapRows: plain::rows_are_put_replaced_and_deleted,
        MapRanges: plain::ranges_keep_to_their_bounds,
        MapLimits: plain::keys_and_values_reach_their_limits,
        MapSnapshots: plain::a_write_does_not_wait_for_a_snapshot,
        MapSnapshots: plain::snapshots_ignore_later_batches,
        MapSnapshots: plain::a_visitor_may_read,
        MapThreads: plain::other_threads_see_whole_batches,
        MapTables: plain::odd_names_are_kept_apart_or_refused,
        MapTables: plain::an_emptied_table_is_deleted_and_free,
        MapTables: plain::a_table_is_renamed_if_the_map_offers_it,
        MapDurability: plain::a_reopened_map_is_the_same,
        MapDurability: plain::a_crash_keeps_what_was_synced,
    };
    let feed: &[MapCase] = cases! {
        Transactions: feed::transactions_reach_the_tables_and_the_subscribers,
        Adoption: feed::existing_rows_are_adopted,
        Replication: feed::a_replica_follows_and_rolls_back,
        FailedCommit: feed::a_feed_outlives_each_failure_of_the_map,
    };
    let run = |host: &mut MapHost<'_>, cases: &[MapCase]| {
        (cases.iter()).try_for_each(|&(duty, case, check)| run_case(duty, case, || check(host)))
    };
    run(host, plain)?;
    let usual = Options::new(Config::new().partitions(PARTITIONS));
    layer::check(host, usual.clone())?;
    run(host, feed)?;
    // With sizes this small, a few changes flush and merge. It is last because it takes longest.
    layer::check(host, usual.with_small_rows())
}
