//! The rare paths of the cluster's simulation. A batch of seeds must reach every one.

use crate::simulation::tracer::{RarePathSet, paths};
pub(super) use crate::simulation::tracer::{describe, trace};

pub type Tracer = crate::simulation::Tracer<RarePath>;

paths! {
    Elected: "an election replaced an active copy",
    Moved: "a takeover made a copy active",
    MoveFailed: "a move ended in an election",
    ChainReplaced: "a chain was replaced",
    ChangeCancelled: "a change of chain was given up",
    Waited: "an election waited for its operator",
    LossAccepted: "an operator accepted a loss",
    WriteGivenUp: "an acknowledged write was lost, by an accepted loss",
    Adopted: "a manual cluster was adopted",
    Readopted: "a cluster was adopted after etcd lost its data",
    Cleared: "a copy that was no longer needed was cleared",
    PreparesGivenUp: "a rejoining copy was told to give up what the active copy lacks",
    RolledBack: "a copy discarded writes that its source lacked",
    TwoActive: "two copies were active, in different terms",
    AcknowledgedAfterFailover: "a durable write was acknowledged after an election",
    AcknowledgedInChange: "a durable write was acknowledged under two chains",
    SwapRefused: "a swap found a later map or registration",
    SwapUnanswered: "a swap took effect, and its caller was not told",
    LeaseEndedEarly: "a lease ended while its node believed in it",
    DutyDropped: "a duty was dropped half way",
    PowerCut: "the power failed between two saves",
    CrashLostWrites: "a crash lost writes that were not synced",
    Stopped: "a node handed its partitions over, and stopped",
    Retired: "a retired node left the cluster",
    SurvivedLoss: "writes went on with one node lost for good",
}
