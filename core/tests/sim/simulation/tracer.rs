//! What both simulations record: how often each rare path was reached and, on request, every step.
//! A batch of seeds fails if it misses a rare path, because its checks have then proved little.

use std::fmt;
use std::marker::PhantomData;

use seqfeed::PartitionInfo;

/// An enum of the rare paths of one simulation.
pub trait RarePathSet {
    const MEANINGS: &[&str];

    fn index(self) -> usize;
}

/// Declares `RarePath`, with a variant for each rare path.
macro_rules! paths {
    ($($path:ident: $meaning:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum RarePath {
            $($path,)*
        }

        impl RarePathSet for RarePath {
            const MEANINGS: &[&str] = &[$($meaning,)*];

            fn index(self) -> usize {
                self as usize
            }
        }
    };
}

paths! {
    ReaderRollback: "a subscriber rolled back, and kept some",
    ReaderRestart: "a subscriber rolled back to zero",
    ReplicaRollback: "a replica rolled back",
    Repaired: "a replica was repaired to its source's state",
    RepairedInPart: "a repair began a snapshot",
    StaleKeys: "a stream ended for rows to be fetched again",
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
    ConsentGiven: "a replica was allowed to discard what its source lacks",
    Superseded: "a copy was promoted over a later term",
    SyncWriteCommitted: "a synchronous write was confirmed",
    SyncWriteAmbiguous: "a synchronous write was ambiguous",
    Recommitted: "another node committed a prepare",
    TransactionRecommitted: "another node committed a synchronous transaction",
    TransactionAborted: "a synchronous transaction was aborted",
    SurvivedFailover: "a committed write outlived a failover",
    NameRolledBack: "a named reader was told to roll back",
    NameMoved: "a name followed a move",
    NameDropped: "every node confirmed the drop of a name",
    PurgeHeld: "a purge met a named subscriber that was behind",
    CommitAmbiguous: "a host's commit was ambiguous",
    StoreFailure: "a store's error ended a stream",
    CrashLostWrites: "a crash lost commits",
    Restored: "a node was restored from an old copy",
    DataAfterClose: "data was on its way to a closed stream",
    StaleOpaque: "data came for a stream that had been replaced",
    FatalRefusal: "a refused synchronous step closed a connection",
    WindowFull: "a flow-control window filled",
}

/// Counts the rare paths over any number of runs, and holds the trace.
#[derive(Debug)]
pub struct Tracer<P = RarePath> {
    counts: Vec<u64>,
    /// Every step is appended here, if the caller has set this to `Some`.
    pub trace: Option<String>,
    paths: PhantomData<P>,
}

impl<P: RarePathSet> Default for Tracer<P> {
    fn default() -> Self {
        Self {
            counts: vec![0; P::MEANINGS.len()],
            trace: None,
            paths: PhantomData,
        }
    }
}

impl<P: RarePathSet> Tracer<P> {
    pub(crate) fn count(&mut self, path: P) {
        self.count_if(path, true);
    }

    pub(crate) fn count_if(&mut self, path: P, reached: bool) {
        self.counts[path.index()] += u64::from(reached);
    }

    /// Returns each rare path's description and count.
    pub fn paths(&self) -> impl Iterator<Item = (&'static str, u64)> {
        P::MEANINGS.iter().copied().zip(self.counts.iter().copied())
    }
}

impl<P: RarePathSet> fmt::Display for Tracer<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.paths()
            .try_for_each(|(meaning, count)| writeln!(f, "{count:>10}  {meaning}"))
    }
}

/// Summarises a copy in one line of the trace.
pub(crate) fn describe(info: &PartitionInfo) -> String {
    let branches = info.failover_log.iter();
    let branches = branches.map(|branch| format!("{:x}@{}", branch.uuid, branch.start));
    format!(
        "{:?}, unconfirmed {}, in term {} at {}, durable {}, prepared {}, {} open, consistent {}, \
         behind {}, whole {}, on {}, {:?}",
        info.role,
        info.unconfirmed,
        info.term,
        info.high_seqno,
        info.durable_seqno,
        info.high_prepared_seqno,
        info.open_prepares,
        info.consistent,
        info.behind_itself,
        info.is_whole(),
        Vec::from_iter(branches).join(" "),
        info.topology
    )
}

/// Adds a line to the trace. If tracing is off, nothing is formatted.
macro_rules! trace {
    ($tracer:expr, $($line:tt)+) => {
        if let Some(trace) = &mut $tracer.trace {
            trace.push_str(&format!($($line)+));
            trace.push('\n');
        }
    };
}

#[allow(unused_imports, reason = "a fuzz target has only one simulation")]
pub(crate) use {paths, trace};
