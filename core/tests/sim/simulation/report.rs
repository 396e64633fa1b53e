//! What runs leave behind: how often each rare path was reached and, on request, every step.

use std::fmt;

macro_rules! paths {
    ($($path:ident: $meaning:literal,)*) => {
        /// Something that a batch of runs must reach, or its checks have proved little.
        #[derive(Clone, Copy, Debug)]
        pub(super) enum Path {
            $($path,)*
        }

        const MEANINGS: &[&str] = &[$($meaning,)*];
    };
}

paths! {
    ReaderRollback: "a subscriber rolled back, and kept some",
    ReaderRestart: "a subscriber rolled back to zero",
    ReplicaRollback: "a replica rolled back",
    Fallback: "a stream fell back from memory to backfill",
    Hole: "a transaction did not fit in the log",
    SnapshotExtended: "a later view extended a snapshot",
    ResumedInSnapshot: "a stream resumed inside a snapshot",
    PartialSnapshot: "a replica stored part of a snapshot",
    ViewAheadOfLog: "a view held a commit that was not yet published",
    FilterEmptied: "a filter lost its last collection",
    LegacySnapshot: "a client without collections finished a snapshot",
    TakeoverCut: "a takeover was cut",
    TakeoverCutFenced: "a takeover was cut with neither side active",
    MoveFinished: "a move was finished",
    MoveUndone: "a move was undone",
    Failover: "a copy was promoted",
    LossAccepted: "part of a snapshot was promoted",
    SourceRefused: "a replica refused its source",
    ConsentGiven: "a replica was told to give up what its source lacks",
    Superseded: "a copy was promoted over a later term",
    SyncWriteCommitted: "a synchronous write was confirmed",
    SyncWriteAmbiguous: "a synchronous write was ambiguous",
    Recommitted: "another node committed a prepare",
    SurvivedFailover: "a committed write outlived a failover",
    CommitAmbiguous: "a host's commit was ambiguous",
    StoreFailure: "a store's error ended a stream",
    CrashLostWrites: "a crash lost commits",
    Restored: "a node was restored from an old copy",
    DataAfterClose: "data was on its way to a closed stream",
    StaleOpaque: "data came for a stream that had been replaced",
    FatalRefusal: "a refused synchronous step closed a connection",
    WindowFull: "a flow-control window filled",
}

/// Adds up over any number of runs.
#[derive(Debug, Default)]
pub struct Report {
    counts: [u64; MEANINGS.len()],
    /// Every step, if this is `Some` to begin with.
    pub trace: Option<String>,
}

impl Report {
    pub(super) fn count(&mut self, path: Path) {
        self.count_if(path, true);
    }

    pub(super) fn count_if(&mut self, path: Path, reached: bool) {
        self.counts[path as usize] += u64::from(reached);
    }

    /// Each rare path, and how often it was reached.
    pub fn paths(&self) -> impl Iterator<Item = (&'static str, u64)> {
        MEANINGS.iter().copied().zip(self.counts)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.paths()
            .try_for_each(|(meaning, count)| writeln!(f, "{count:>10}  {meaning}"))
    }
}

/// Adds a line to the trace. Without one, it formats nothing.
macro_rules! trace {
    ($report:expr, $($line:tt)+) => {
        if let Some(trace) = &mut $report.trace {
            trace.push_str(&format!($($line)+));
            trace.push('\n');
        }
    };
}

pub(super) use trace;
