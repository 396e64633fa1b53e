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
