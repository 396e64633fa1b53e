//! A store that is correct but for one chosen flaw, and its harness. `wrong_stores` runs the suite
//! on it.

mod data;
mod store;

use seqfeed::stores::conformance::{Duty, Harness};
use seqfeed::{BoxError, Change, PartitionId};

use store::FlawedStore;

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
        partition: PartitionId,
        changes: &[Change<'_>],
    ) -> Result<(), BoxError> {
        store.commit(partition, changes);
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
