//! The rare paths of the operator's simulation. A batch of seeds must reach every one.

use crate::simulation::tracer::{RarePathSet, paths};
pub(super) use crate::simulation::tracer::{describe, trace};

pub type Tracer = crate::simulation::Tracer<RarePath>;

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
    RefusedUnrelated: "a replica refused an unrelated source",
    NameRefused: "a second replica of one name was refused",
    SavedDiscarded: "a rollback handed its changes to the host",
    DiscardedWithConsent: "an acknowledged write was discarded with consent",
    TwoActive: "two copies were active, apart",
    Acknowledged: "a durable write was acknowledged",
    AcknowledgedAfterFailover: "a durable write was acknowledged in a later term",
    NameRolledBack: "a named reader that held lost writes was told to roll back",
    NameResumed: "a named reader resumed after a failover with no rollback",
    MoveFinishedByRerun: "a move that was cut was finished by running it again",
}
