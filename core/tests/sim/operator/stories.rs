//! Sequences of faults that chance alone would seldom put in order. Any step may be left out, and
//! everything else runs in between as the dice say.

use super::World;
use super::chaos::Action::{self, *};
use super::node::NODES;

/// The node that is active when the story begins.
const X: usize = 0;
const Y: usize = 1;
/// In a pair, this is `Y` again.
const Z: usize = 2;

/// Each step is an action, the node that it is for, and the other node that it may name.
#[rustfmt::skip]
const STORIES: &[&[(Action, usize, usize)]] = &[
    // The old active copy comes back in the middle of a promotion.
    &[
        (Crash, X, X), (Promote, Y, Y), (Delay, Y, Y), (StartAlone, X, X), (Settle, X, X),
        (Confirm, X, X), (Settle, X, X), (Release, X, X),
    ],
    // It comes back together with its successor.
    &[
        (Crash, X, X), (Promote, Y, Y), (Settle, X, X), (Crash, Y, Y), (StartAlone, X, X),
        (Delay, X, X), (Confirm, X, X), (Delay, X, X), (StartAlone, Y, Y), (Settle, X, X),
        (Confirm, Y, Y), (Settle, X, X), (Release, X, X),
    ],
    // It is promoted again while its successor starts.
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
        (Settle, X, X), (Mend, Z, Z), (StartFollowing, X, Z), (Follow, Y, Z), (Settle, X, X),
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
        (Isolate, Z, Z), (AwaitAcknowledgement, X, X), (Crash, X, X), (Wipe, Y, Y), (Mend, Z, Z),
        (StartFollowing, Y, Z), (Settle, X, X), (Promote, Z, Z),
    ],
    // A node comes back empty, and active.
    &[
        (Wipe, Y, Y), (StartAlone, Y, Y), (Settle, X, X), (Write, X, X), (Watch, X, X),
        (Settle, X, X), (Promote, Y, Y),
    ],
    // The active copy forgets it.
    &[
        (BackUp, X, X), (AwaitAcknowledgement, X, X), (Restore, X, X), (Isolate, X, X),
        (StartAlone, X, X), (Settle, X, X), (Confirm, X, X), (Settle, X, X), (Mend, X, X),
        (Retry, X, X),
    ],
    // A loss is accepted, and then there is another.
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
        (Mend, X, X), (Retry, X, X),
    ],
    // A replica that has missed writes gets a new chain, or a new source.
    &[
        (Isolate, Z, Z), (AwaitAcknowledgement, X, X), (SetTopology, X, X), (Mend, Z, Z),
        (Retry, X, X),
    ],
    &[(AwaitAcknowledgement, X, X), (SetTopology, X, X)],
    &[
        (Isolate, Z, Z), (Write, X, X), (Settle, X, X), (Crash, X, X), (Mend, Z, Z), (Follow, Y, Z),
    ],
    // The destination of a move goes back to before it.
    &[
        (BackUp, Y, Y), (Move, Y, X), (AwaitActive, Y, Y), (Crash, X, X), (Follow, Z, Y),
        (Settle, X, X), (Restore, Y, Y), (StartAlone, X, X), (StartAlone, Y, Y), (Settle, X, X),
        (Move, Y, X),
    ],
];

impl World<'_> {
    /// The steps of one story, with their nodes.
    pub(super) fn draw_story(&mut self) -> Vec<(Action, usize, usize)> {
        let mut others = Vec::from_iter((0..NODES).filter(|&id| self.nodes[id].exists));
        let active = self.active_nodes(0).first().copied().unwrap_or(0);
        others.retain(|&id| id != active);
        let first = self.dice.below(others.len());
        let cast = [active, others[first], others[(first + 1) % others.len()]];
        let steps = self.dice.pick(STORIES).iter();
        (steps.filter(|_| !self.dice.one_in(12)))
            .map(|&(action, node, other)| (action, cast[node], cast[other]))
            .collect()
    }
}
