//! The suite catches each flaw, and attributes it to the duty that it breaks.

use seqfeed::StoreError;
use seqfeed::stores::conformance::{Duty, Failure, Finding, check_replica, check_store};

use crate::flawed::{Flaw, Flawed};

type Check = fn(&mut Flawed) -> Result<(), Failure>;

fn assert_caught(check: Check, flaws: &[(Flaw, Duty)]) {
    for &(flaw, duty) in flaws {
        let Err(failure) = check(&mut Flawed::from(flaw)) else {
            panic!("{flaw:?} passed");
        };
        println!("{flaw:?}: {failure}");
        assert_eq!(failure.duty, duty, "{flaw:?}: {failure}");
    }
}

#[test]
fn without_a_flaw_the_store_passes() {
    check_store(&mut Flawed::from(Flaw::None)).unwrap();
    check_replica(&mut Flawed::from(Flaw::None)).unwrap();
}

#[test]
fn wrong_scans_are_caught() {
    let flaws = [
        (Flaw::ScansInKeyOrder, Duty::Order),
        (Flaw::KeepsOldVersions, Duty::EachKeyOnce),
        (Flaw::DeletesWithoutTombstones, Duty::Tombstones),
        (Flaw::ExpiresAsDeletions, Duty::Tombstones),
        (Flaw::DropsTheCas, Duty::Metadata),
        (Flaw::MergesCollections, Duty::Collections),
        (Flaw::IgnoresAFullChunk, Duty::Chunks),
        (Flaw::ScansFromTheSeqnoItself, Duty::Chunks),
        (Flaw::OnlyScansForwards, Duty::Chunks),
        (Flaw::SkipsTheEmptyKey, Duty::Limits),
        (Flaw::SharesTheHighSeqno, Duty::Partitions),
        (Flaw::ReadsLiveData, Duty::FixedView),
        (Flaw::ShowsHalfACommit, Duty::WholeTransactions),
        (Flaw::ReadsLargeValuesLive, Duty::FixedView),
        (Flaw::EndsAfterAPage, Duty::Chunks),
    ];
    assert_caught(check_store, &flaws);
}

#[test]
fn wrong_persistence_is_caught() {
    let flaws = [
        (Flaw::PurgesOneTooFar, Duty::Purge),
        (Flaw::PurgesSilently, Duty::Purge),
        (Flaw::PurgeLowersTheHighSeqno, Duty::Purge),
        (Flaw::RaisesThePurgeSeqnoLate, Duty::Purge),
        (Flaw::PurgeSeqnoIsNotDurable, Duty::Purge),
        (Flaw::SaveForgetsOtherStates, Duty::SavedState),
        (Flaw::ClearKeepsThePurgeSeqno, Duty::Clear),
        (Flaw::ClearRemovesTheState, Duty::Clear),
        (Flaw::ReopenForgetsThePurgeSeqno, Duty::Reopen),
        (Flaw::SyncDoesNothing, Duty::Durability),
        (Flaw::SaveIsNotDurable, Duty::Durability),
        (Flaw::ViewsFailOnEngineThreads, Duty::Feed),
    ];
    assert_caught(check_store, &flaws);
}

#[test]
fn wrong_replicas_are_caught() {
    let flaws = [
        (Flaw::HasNoWriter, Duty::Apply),
        (Flaw::IgnoresTheUpdatesHighSeqno, Duty::Apply),
        (Flaw::WriterTakesNoLock, Duty::WriterLock),
        (Flaw::NeverRemovesRecords, Duty::Records),
        (Flaw::DropKeepsTombstones, Duty::DropCollection),
        (Flaw::ShowsChangesBeforeRecords, Duty::AtomicApply),
        (Flaw::RecordsOutliveACrash, Duty::AtomicApply),
        (Flaw::RewindOnlyTruncates, Duty::Rewind),
        (Flaw::RewindsIntoASnapshot, Duty::Rewind),
        (Flaw::RewindHidesAPurge, Duty::Rewind),
        (Flaw::HalfARewindOutlivesACrash, Duty::Rewind),
        (Flaw::SyncMissesARewind, Duty::Rewind),
        (Flaw::RepairOnlyTruncates, Duty::Repair),
        (Flaw::HalfARepairOutlivesACrash, Duty::Repair),
        (Flaw::ViewsFailOnEngineThreads, Duty::Replication),
    ];
    assert_caught(check_replica, &flaws);
}

/// Each flaw must also be found for what it is, which the finding's words show.
fn assert_found(check: Check, flaws: &[(Flaw, Duty, &str)]) {
    for &(flaw, duty, words) in flaws {
        let failure = check(&mut Flawed::from(flaw)).expect_err(&format!("{flaw:?}"));
        let is_found = failure.duty == duty && failure.to_string().contains(words);
        assert!(is_found, "{flaw:?}: {failure}");
    }
}

#[test]
fn wrong_rows_of_the_host_are_caught() {
    let rows = "the host's own table";
    let flaws = [
        (Flaw::CommitKeepsDeletedRows, Duty::Tombstones, rows),
        (Flaw::ClearKeepsRows, Duty::Clear, rows),
        (Flaw::ReopenLosesRows, Duty::Reopen, rows),
        (Flaw::RowsOutliveACrash, Duty::Durability, rows),
        (Flaw::FailedCommitKeepsRows, Duty::FailedCommit, rows),
    ];
    assert_found(check_store, &flaws);
    let flaws = [
        (Flaw::UpdateWritesNoRows, Duty::Apply, rows),
        (Flaw::DropKeepsRows, Duty::DropCollection, rows),
        (Flaw::RewindKeepsRows, Duty::Rewind, rows),
        (Flaw::RepairKeepsRows, Duty::Repair, rows),
    ];
    assert_found(check_replica, &flaws);
}

#[test]
fn wrong_commit_paths_are_caught() {
    let flaws = [
        (
            Flaw::NeverPublishes,
            Duty::CommitPath,
            "0 is the last published",
        ),
        (Flaw::StagesAnotherValue, Duty::CommitPath, "a subscriber"),
        (
            Flaw::SkipsARefusedEdit,
            Duty::CommitPath,
            "a commit succeeded",
        ),
        (
            Flaw::CommitsWhatWasStaged,
            Duty::CommitPath,
            "after a key was too long",
        ),
        (
            Flaw::WritesWithoutBegin,
            Duty::CommitPath,
            "refused to begin",
        ),
        (Flaw::PublishesAsSynced, Duty::Durability, "watermark at 9"),
        (
            Flaw::PublishesBeforeTheCommit,
            Duty::FailedCommit,
            "`BeforeCommit`, seqno 14",
        ),
        (
            Flaw::AbortsInDoubt,
            Duty::FailedCommit,
            "`AfterCommit`, seqno 18",
        ),
        (
            Flaw::HidesAFailedCommit,
            Duty::FailedCommit,
            "the commit succeeded",
        ),
    ];
    assert_found(check_store, &flaws);
    assert_found(
        check_replica,
        &[(Flaw::HostTakesNoLock, Duty::WriterLock, "the host began")],
    );
}

#[test]
fn a_store_is_held_to_each_limit_that_it_declares() {
    let flaws = [
        (Flaw::CutsLongKeys, Duty::Limits, "a key of 511 bytes"),
        (
            Flaw::CutsLongValues,
            Duty::Limits,
            "a value of 102400 bytes",
        ),
    ];
    assert_found(check_store, &flaws);
}

#[test]
fn a_store_may_stay_in_doubt_until_it_is_reopened() {
    check_store(&mut Flawed::from(Flaw::StaysInDoubt)).unwrap();
}

#[test]
fn a_plain_store_needs_no_writer() {
    check_store(&mut Flawed::from(Flaw::HasNoWriter)).unwrap();
}

#[test]
fn a_failure_says_what_was_due_and_what_was_seen() {
    let failure = check_store(&mut Flawed::from(Flaw::KeepsOldVersions)).unwrap_err();
    assert!(matches!(failure.finding, Finding::Mismatch(_)));
    let message = failure.to_string();
    let parts = [
        "EachKeyOnce: A scan gives each key once",
        "`a_key_comes_at_its_newest_seqno`",
        "\"value-1\" at seqno 1, and should not",
    ];
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_panic_is_a_failure() {
    let failure = check_store(&mut Flawed::from(Flaw::PurgePanics)).unwrap_err();
    assert_eq!(failure.duty, Duty::Purge);
    let Finding::Store(StoreError::Panicked(message)) = failure.finding else {
        panic!("{failure}");
    };
    assert_eq!(message, "no purging here");
}

#[test]
fn an_error_is_a_failure() {
    let failure = check_store(&mut Flawed::from(Flaw::ClearFails)).unwrap_err();
    assert_eq!(failure.duty, Duty::Clear);
    let Finding::Store(StoreError::Failed(cause)) = failure.finding else {
        panic!("{failure}");
    };
    assert_eq!(cause.to_string(), "the disk is full");
}

#[test]
fn a_waiver_leaves_out_its_own_duty_and_no_other() {
    let waived = Some(Duty::Metadata);
    let check = |flaw| check_store(&mut Flawed { flaw, waived });
    check(Flaw::DropsTheCas).unwrap();
    let failure = check(Flaw::MergesCollections).unwrap_err();
    assert_eq!(failure.duty, Duty::Collections);
}
