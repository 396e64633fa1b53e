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
    Promoted: "a promotion made a copy active",
    PromotedAcceptingLoss: "a promotion accepted a loss",
    Confirmed: "a restarted copy was confirmed",
    Moved: "a takeover made a copy active",
    Rejoined: "a copy that was active became a replica",
    CommandDropped: "a command was dropped half way",
    CommandsOverlapped: "two commands ran at once",
    StepWasStale: "a step found its copy changed",
    RefusedAsBehind: "a command found another copy ahead",
    RefusedAsIncomplete: "a command found a copy that was not whole",
    RefusedAsTooFew: "a promotion heard from too few copies",
    RefusedAsActive: "a command found another copy active",
    KeptDurableWrites: "a replica kept durable writes from its source",
    KeptFromAStranger: "a replica kept its data from an unrelated source",
    NameRefused: "a second replica of one name was refused",
    SavedDiscarded: "a rollback handed its changes to the host",
    DiscardedWithConsent: "an acknowledged write was discarded with consent",
    TwoActive: "two copies were active, apart",
    Acknowledged: "a durable write was acknowledged",
    AcknowledgedAfterFailover: "a durable write was acknowledged in a later term",
    MoveFinishedByRerun: "a move that was cut was finished by running it again",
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
