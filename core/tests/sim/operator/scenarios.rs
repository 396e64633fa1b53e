//! Scripted sequences of faults that random actions would seldom produce in order. Any step may be
//! skipped, and the scheduler runs other tasks between the steps.

use super::World;
use super::actions::Action::{self, *};
use super::node::NODES;

/// The node that is active when the scenario begins.
const X: usize = 0;
const Y: usize = 1;
/// In a cluster of two, this is the same node as `Y`.
const Z: usize = 2;

/// Each step is an action, the node that it is for, and the other node that it may name.
#[rustfmt::skip]
const SCENARIOS: &[&[(Action, usize, usize)]] = &[
    // The old active copy comes back in the middle of a promotion.
    &[
        (Crash, X, X), (Promote, Y, Y), (Delay, Y, Y), (StartAlone, X, X), (Settle, X, X),
        (Confirm, X, X), (Settle, X, X), (Release, X, X),
    ],
    // The old active copy comes back together with its successor.
    &[
        (Crash, X, X), (Promote, Y, Y), (Settle, X, X), (Crash, Y, Y), (StartAlone, X, X),
        (Delay, X, X), (Confirm, X, X), (Delay, X, X), (StartAlone, Y, Y), (Settle, X, X),
        (Confirm, Y, Y), (Settle, X, X), (Release, X, X),
    ],
    // The old active copy is promoted again while its successor starts.
    &[
        (Crash, X, X), (Promote, Y, Y), (Settle, X, X), (Crash, Y, Y), (StartAlone, X, X),
        (Settle, X, X), (Promote, X, X), (AwaitSeal, X, X), (Delay, X, X), (StartAlone, Y, Y),
        (Settle, X, X), (Confirm, Y, Y), (Settle, X, X), (Release, X, X),
    ],
    // Two moves race.
    &[(Move, Y, X), (Move, Z, X), (Settle, X, X)],
    // The one copy that lacks a durable write is promoted.
    &[
        (Isolate, Z, Z), (AwaitAcknowledgement, X, X), (Crash, X, X), (PromoteAcceptingLoss, Z, Z),
        (Settle, X, X), (Reconnect, Z, Z), (StartFollowing, X, Z), (Follow, Y, Z), (Settle, X, X),
    ],
    // A replica forgets what it has acknowledged.
    &[
        (BackUp, Y, Y), (AwaitAcknowledgement, X, X), (Crash, X, X), (Restore, Y, Y),
        (StartAlone, Y, Y), (Settle, X, X), (Promote, Y, Y), (Settle, X, X), (StartFollowing, X, Y),
    ],
    &[
        (Crash, X, X), (Wipe, Y, Y), (StartFollowing, Y, X), (Settle, X, X), (Promote, Z, Z),
    ],
    &[
        (Isolate, Z, Z), (AwaitAcknowledgement, X, X), (Crash, X, X), (Wipe, Y, Y),
        (Reconnect, Z, Z), (StartFollowing, Y, Z), (Settle, X, X), (Promote, Z, Z),
    ],
    // A node comes back empty, and active.
    &[
        (Wipe, Y, Y), (StartAlone, Y, Y), (Settle, X, X), (Write, X, X), (Watch, X, X),
        (Settle, X, X), (Promote, Y, Y),
    ],
    // The active copy forgets an acknowledged write.
    &[
        (BackUp, X, X), (AwaitAcknowledgement, X, X), (Restore, X, X), (Isolate, X, X),
        (StartAlone, X, X), (Settle, X, X), (Confirm, X, X), (Settle, X, X), (Reconnect, X, X),
        (Retry, X, X),
    ],
    // One loss is accepted, and then a second loss happens.
    &[
        (Wipe, X, X), (StartAlone, X, X), (Settle, X, X), (Demote, Y, X), (Settle, X, X),
        (Write, X, X), (Settle, X, X), (Wipe, X, X), (StartAlone, X, X), (Settle, X, X),
        (Retry, X, X),
    ],
    &[
        (Wipe, X, X), (StartAlone, X, X), (Settle, X, X), (Demote, Y, X), (Wipe, X, X),
        (StartAlone, X, X), (Settle, X, X), (Retry, X, X),
    ],
    &[
        (Wipe, X, X), (StartAlone, X, X), (Settle, X, X), (Demote, Y, X), (Settle, X, X),
        (SetTopology, X, X), (BackUp, X, X), (AwaitAcknowledgement, X, X), (Restore, X, X),
        (Isolate, X, X), (StartAlone, X, X), (Settle, X, X), (Confirm, X, X), (Settle, X, X),
        (Reconnect, X, X), (Retry, X, X),
    ],
    // A replica that has missed writes gets a new chain, or a new source.
    &[
        (Isolate, Z, Z), (AwaitAcknowledgement, X, X), (SetTopology, X, X), (Reconnect, Z, Z),
        (Retry, X, X),
    ],
    &[(AwaitAcknowledgement, X, X), (SetTopology, X, X)],
    &[
        (Isolate, Z, Z), (Write, X, X), (Settle, X, X), (Crash, X, X), (Reconnect, Z, Z),
        (Follow, Y, Z),
    ],
    // The destination of a move is restored from a backup taken before the move.
    &[
        (BackUp, Y, Y), (Move, Y, X), (AwaitActive, Y, Y), (Crash, X, X), (Follow, Z, Y),
        (Settle, X, X), (Restore, Y, Y), (StartAlone, X, X), (StartAlone, Y, Y), (Settle, X, X),
        (Move, Y, X),
    ],
];

impl World<'_> {
    /// Picks a scenario, and returns its steps with real nodes in place of `X`, `Y` and `Z`.
    pub(super) fn draw_scenario(&mut self) -> Vec<(Action, usize, usize)> {
        let mut others = Vec::from_iter((0..NODES).filter(|&id| self.nodes[id].exists));
        let active = self.active_nodes(0).first().copied().unwrap_or(0);
        others.retain(|&id| id != active);
        let first = self.rng.below(others.len());
        let nodes = [active, others[first], others[(first + 1) % others.len()]];
        let steps = self.rng.pick(SCENARIOS).iter();
        (steps.filter(|_| !self.rng.one_in(12)))
            .map(|&(action, node, other)| (action, nodes[node], nodes[other]))
            .collect()
    }
}
