//! The rare paths that a batch of runs must reach.

pub(super) use crate::simulation::report::trace;
use crate::simulation::report::{RarePath, paths};

pub type Report = crate::simulation::Report<Path>;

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
