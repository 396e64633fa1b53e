//! A store that is correct but for one chosen flaw, and its harness. `wrong_stores` runs the suite
//! on it.

mod data;
mod store;

use seqfeed::stores::conformance::{CommitFault, Duty, Harness, HostRow};
use seqfeed::{BoxError, Edit, Partition};

use store::FlawedStore;

/// The store declares short limits, which must leave every check in force.
const KEY_BYTES: usize = 511;
const VALUE_BYTES: usize = 100 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    None,
    ScansInKeyOrder,
    KeepsOldVersions,
    DeletesWithoutTombstones,
    ExpiresAsDeletions,
    DropsTheCas,
    MergesCollections,
    IgnoresAFullChunk,
    ScansFromTheSeqnoItself,
    OnlyScansForwards,
    SkipsTheEmptyKey,
    SharesTheHighSeqno,
    ReadsLiveData,
    ShowsHalfACommit,
    PurgesOneTooFar,
    PurgesSilently,
    PurgeLowersTheHighSeqno,
    SaveForgetsOtherStates,
    ClearKeepsThePurgeSeqno,
    ClearRemovesTheState,
    ReopenForgetsThePurgeSeqno,
    SyncDoesNothing,
    SaveIsNotDurable,
    ViewsFailOnEngineThreads,
    PurgePanics,
    ClearFails,
    HasNoWriter,
    IgnoresTheUpdatesHighSeqno,
    WriterTakesNoLock,
    NeverRemovesRecords,
    DropKeepsTombstones,
    ShowsChangesBeforeRecords,
    RecordsOutliveACrash,
    RewindOnlyTruncates,
    RewindsIntoASnapshot,
    ReadsLargeValuesLive,
    EndsAfterAPage,
    RaisesThePurgeSeqnoLate,
    PurgeSeqnoIsNotDurable,
    RewindHidesAPurge,
    HalfARewindOutlivesACrash,
    SyncMissesARewind,
    RepairOnlyTruncates,
    HalfARepairOutlivesACrash,
    CommitKeepsDeletedRows,
    UpdateWritesNoRows,
    ClearKeepsRows,
    RewindKeepsRows,
    DropKeepsRows,
    RepairKeepsRows,
    ReopenLosesRows,
    RowsOutliveACrash,
    NeverPublishes,
    StagesAnotherValue,
    SkipsARefusedEdit,
    CommitsWhatWasStaged,
    WritesWithoutBegin,
    PublishesAsSynced,
    PublishesBeforeTheCommit,
    AbortsInDoubt,
    HidesAFailedCommit,
    FailedCommitKeepsRows,
    HostTakesNoLock,
    CutsLongKeys,
    CutsLongValues,
    /// This is no flaw: after a commit in doubt, syncs fail until the store is opened again.
    StaysInDoubt,
}

pub struct Flawed {
    pub flaw: Flaw,
    pub waived: Option<Duty>,
}

impl From<Flaw> for Flawed {
    fn from(flaw: Flaw) -> Self {
        Self { flaw, waived: None }
    }
}

impl Harness for Flawed {
    type Store = FlawedStore;

    fn create(&mut self) -> Result<FlawedStore, BoxError> {
        Ok(FlawedStore::new(self.flaw))
    }

    fn commit(
        &mut self,
        store: &FlawedStore,
        partition: &Partition,
        edits: &[Edit<'_>],
    ) -> Result<(), BoxError> {
        store.write(partition, edits)
    }

    fn rows(&mut self, store: &FlawedStore) -> Result<Vec<HostRow>, BoxError> {
        Ok(store.rows())
    }

    fn fail_next_commit(
        &mut self,
        store: &FlawedStore,
        fault: CommitFault,
    ) -> Result<(), BoxError> {
        *store.fault.lock().unwrap() = Some(fault);
        Ok(())
    }

    fn reopen(&mut self, store: FlawedStore) -> Result<FlawedStore, BoxError> {
        Ok(store.reopened())
    }

    fn crash(&mut self, store: FlawedStore) -> Result<FlawedStore, BoxError> {
        Ok(store.crashed())
    }

    fn waives(&self, duty: Duty) -> bool {
        self.waived == Some(duty)
    }
}
