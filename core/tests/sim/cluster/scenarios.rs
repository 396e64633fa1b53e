//! Scripted sequences of faults that random actions would seldom produce in order. Any step may be
//! skipped, and the scheduler runs other tasks between the steps.

use seqfeed::Role::{Active, Dead, Pending};
use seqfeed::cluster::coordinator::ClusterMap;
use seqfeed::cluster::coordinator::MemberState::{Draining, Retired, Serving};

use super::World;
use super::actions::Action::{self, *};
use super::actions::Until::*;
use super::rules::nodes_of;
use super::schedule::Part;
use super::transport::RequestKind::{Reports, Steps, Swap, TakeOver};

/// The node that has partition 0 when the scenario begins.
const X: usize = 0;
/// The other nodes of its chain, in any order.
const Y: usize = 1;
const Z: usize = 2;
/// A node outside the chain. Where there are too few nodes, two of these are the same.
const W: usize = 3;

/// Each step is an action, the node that it is for, and the other node that it may name.
#[rustfmt::skip]
const SCENARIOS: &[&[(Action, usize, usize)]] = &[
    // The old active copy goes on writing, with replicas that can still reach it.
    &[
        (Depose, X, X), (WriteDurably, X, X), (Await(NewTerm), Y, Y), (WriteDurably, X, X),
        (Await(Appointed), X, X), (Stall(Part::Watch), Z, Z), (Stall(Part::Watch), Y, Y),
        (Acknowledge, X, X), (Heal, X, X),
    ],
    // A replica restarts after its seal, and cannot read the map.
    &[
        (Depose, X, X), (Await(NewTerm), Z, Z), (CutFromEtcd, Z, Z), (Await(Appointed), X, X),
        (Crash, Z, Z), (Start, Z, Z), (Await(Quiet), X, X), (Acknowledge, X, X),
    ],
    // The old active copy is back before the election, and is slow to stop.
    &[
        (Stall(Part::Duties), X, X), (EndLease, X, X), (Stall(Part::Lease), X, X),
        (Await(NewTerm), Y, Y), (Heal, X, X), (Delay(Steps), X, X), (Acknowledge, X, X),
    ],
    // A node keeps its lease, and is slow to hear that its move has failed.
    &[
        (Set(Draining), X, Y), (Await(Moving), X, X), (Stall(Part::Duties), X, X), (Depose, Y, Y),
        (Await(NewTerm), Z, Z), (Heal, Y, Y), (Await(Quiet), X, X),
    ],
    // Only one replica has a write, and is lost with the active copy.
    &[
        (Isolate, Z, Z), (Acknowledge, X, X), (Kill, X, X), (Kill, Y, Y), (Heal, Z, Z),
        (Await(Quiet), X, X), (Start, Y, Y),
    ],
    &[
        (Isolate, Z, Z), (Acknowledge, X, X), (Kill, X, X), (Kill, Y, Y), (Heal, Z, Z),
        (Await(Quiet), X, X), (AcceptLoss, Z, Z), (Await(Is(Active)), Z, Z), (Start, Y, Y),
    ],
    // That replica is emptied, and has only begun to copy again.
    &[
        (Isolate, Z, Z), (Acknowledge, X, X), (Wipe, Y, Y), (EndLease, Y, Y), (Start, Y, Y),
        (Await(Streaming), Y, Y), (Kill, X, X), (Heal, Z, Z), (Await(Quiet), X, X),
    ],
    // An old active copy has many writes that no other has, and returns after its successor fails.
    &[
        (Isolate, X, X), (Write, X, X), (Write, X, X), (WriteDurably, X, X), (Write, X, X),
        (Write, X, X), (Kill, X, X), (Await(Quiet), X, X), (Acknowledge, X, X), (Kill, Y, Y),
        (Heal, X, X), (Start, X, X), (Await(Quiet), X, X),
    ],
    // It rolls back further than it must, and then its successor fails.
    &[
        (Isolate, Z, Z), (Acknowledge, X, X), (Isolate, X, X), (Write, X, X), (Kill, X, X),
        (Heal, Z, Z), (Stall(Part::Links), Z, Z), (Await(Is(Active)), Y, Y), (Heal, X, X),
        (Start, X, X), (Await(Rewound), X, X), (Kill, Y, Y), (Heal, Z, Z), (Await(Quiet), X, X),
    ],
    // A node comes back empty, or from a backup, before any other has noticed that it was gone.
    &[
        (Acknowledge, X, X), (Stall(Part::Watch), Y, Y), (Stall(Part::Watch), Z, Z), (Wipe, X, X),
        (EndLease, X, X), (Start, X, X), (Await(Quiet), X, X), (Heal, Y, Y), (Heal, Z, Z),
    ],
    &[
        (BackUp, X, X), (Isolate, Z, Z), (Acknowledge, X, X), (Await(Quiet), X, X), (Kill, Y, Y),
        (Restore, X, X), (EndLease, X, X), (Start, X, X), (Heal, Z, Z), (Await(Quiet), X, X),
        (Start, Y, Y), (Await(Quiet), X, X), (Set(Draining), Y, X),
    ],
    &[
        (Acknowledge, X, X), (Stall(Part::Watch), Y, Y), (Wipe, X, X), (Start, X, X),
        (Await(Quiet), X, X), (Heal, Y, Y),
    ],
    // An appointment is decided, and reaches etcd only after another.
    &[
        (Kill, X, X), (Await(NewTerm), Y, Y), (Delay(Swap), Y, Y), (Await(Delayed), Y, Y),
        (Start, X, X), (Await(Quiet), X, X), (Acknowledge, X, X), (Release, X, X),
    ],
    // A move is cut at each of its stages.
    &[
        (Delay(TakeOver), X, X), (Set(Draining), X, Y), (Await(Delayed), X, X),
        (Set(Serving), X, Y), (Await(Quiet), X, X), (Release, X, X), (Acknowledge, X, X),
    ],
    &[
        (Set(Draining), X, Y), (Await(Is(Pending)), Y, Y), (WriteDurably, X, X), (TimeOut, X, X),
        (Await(NewTerm), Z, Z), (Kill, X, X),
    ],
    &[
        (Set(Draining), X, Y), (Await(Is(Dead)), X, X), (Stall(Part::Engine), Y, Y),
        (Depose, Y, Y), (Await(Quiet), X, X), (Heal, Y, Y), (Stall(Part::Engine), Y, Y),
        (Delay(Steps), Y, Y), (Await(Delayed), Y, Y), (Heal, Y, Y), (Await(Is(Active)), Y, Y),
        (Release, X, X), (Acknowledge, X, X),
    ],
    &[
        (Set(Draining), X, Y), (Await(Is(Dead)), X, X), (Stall(Part::Links), Y, Y),
        (Stall(Part::Links), Z, Z), (Depose, Y, Y), (Await(Quiet), X, X), (Heal, Y, Y),
        (Stall(Part::Links), Y, Y), (Await(Quiet), X, X), (Heal, Y, Y),
    ],
    &[
        (Stop, X, X), (Await(Is(Active)), Y, Y), (Depose, Y, Y), (WriteDurably, X, X),
        (Kill, X, X), (Await(Quiet), X, X), (Heal, Y, Y),
    ],
    // A chain changes while its new member lags, or while its old members do.
    &[
        (Start, W, W), (Acknowledge, X, X), (Set(Draining), Y, X), (Await(Changing(true)), X, X),
        (Stall(Part::Links), W, W), (Acknowledge, X, X), (Await(Quiet), X, X), (Kill, X, X),
    ],
    &[
        (Start, W, W), (Delay(Swap), X, X), (Set(Draining), Y, Z), (Await(Delayed), X, X),
        (Stall(Part::Links), W, W), (Stall(Part::Links), Z, Z), (Acknowledge, X, X),
        (Await(Quiet), X, X), (Release, X, X), (Await(Quiet), X, X), (Heal, W, W),
        (Await(Unsynced), W, W), (Stall(Part::Engine), W, W), (Await(Quiet), X, X), (Kill, W, W),
    ],
    &[
        (Start, W, W), (Set(Draining), Y, X), (Await(Changing(true)), X, X), (Delay(Reports), X, X),
        (Isolate, Y, Y), (Isolate, Z, Z), (Acknowledge, X, X), (Release, X, X), (Kill, X, X),
    ],
    // Writes go on under both chains, and then the new member is lost.
    &[
        (Start, W, W), (Set(Draining), Y, Z), (Await(Changing(true)), X, X), (Delay(Reports), X, X),
        (Await(Delayed), X, X), (Acknowledge, X, X), (Kill, W, W), (Release, X, X),
        (Await(Changing(false)), X, X), (Acknowledge, X, X),
    ],
    &[
        (Start, W, W), (Set(Draining), X, Z), (Await(Changing(true)), X, X), (Delay(Reports), X, X),
        (Await(Delayed), X, X), (Acknowledge, X, X), (Kill, X, X), (Await(Quiet), X, X),
    ],
    // Too many stores are lost for any rule to know what was acknowledged.
    &[(Acknowledge, X, X), (Lose, X, X), (Wipe, Y, Y), (PassTime, X, X), (Start, Y, Y)],
    // A drain is cancelled while the drained node is slow to hear of that.
    &[
        (Start, W, W), (Acknowledge, X, X), (Stall(Part::Duties), Y, Y), (Set(Draining), Y, X),
        (Await(Quiet), X, X), (Stall(Part::Watch), Y, Y), (Set(Serving), Y, X), (Set(Draining), Z, X),
        (Await(Quiet), X, X), (Heal, Y, Y), (Stall(Part::Watch), Y, Y), (Await(Quiet), X, X),
    ],
    // A step is sent, its duty is dropped, and the step arrives much later.
    &[
        (Start, W, W), (Set(Draining), Y, Z), (Await(Changing(true)), X, X),
        (Await(Changing(false)), X, X), (Delay(Steps), X, X), (Await(Delayed), X, X), (DropJob, X, X),
        (Await(Quiet), X, X), (Stall(Part::Watch), Z, Z), (Set(Serving), Y, X), (Set(Draining), Z, X),
        (Await(Quiet), X, X), (Isolate, Y, Y), (Isolate, W, W), (Delay(Steps), X, X), (Release, X, X),
        (Await(Quiet), X, X), (Acknowledge, X, X),
    ],
    &[
        (Kill, X, X), (Await(NewTerm), Y, Y), (Delay(Steps), Y, Y), (Await(Delayed), Y, Y),
        (Freeze, Y, Y), (DropJob, Y, Y), (Depose, Y, Y), (Start, X, X),
        (Await(Quiet), X, X), (Heal, Y, Y), (Stall(Part::Links), Y, Y), (Await(Quiet), X, X),
        (Release, X, X), (Await(Quiet), X, X),
    ],
    // A node returns just as it is retired.
    &[
        (Kill, Y, Y), (Await(Quiet), X, X), (Delay(Swap), X, X), (Set(Retired), Y, X),
        (Await(Delayed), X, X), (Stall(Part::Duties), Z, Z), (Start, Y, Y), (Release, X, X),
    ],
    // Two adoptions overlap, and the first is slow.
    &[
        (Depose, X, X), (Await(NewTerm), Y, Y), (LoseEtcd, X, X), (Heal, X, X), (Await(Quiet), X, X),
        (Delay(Steps), Y, Y), (Adopt, Y, Y), (Await(Delayed), Y, Y), (Adopt, Z, Z),
        (Await(Appointed), X, X), (Release, X, X),
    ],
    // etcd loses its data during a move, or an election.
    &[
        (Acknowledge, X, X), (Set(Draining), X, Y), (Await(Moving), X, X), (LoseEtcd, X, X),
        (Await(Quiet), X, X), (Adopt, Y, Y),
    ],
    &[
        (Delay(TakeOver), X, X), (Set(Draining), X, Y), (Await(Delayed), X, X), (LoseEtcd, X, X),
        (Await(Quiet), X, X), (Delay(Swap), Z, Z), (Adopt, Z, Z), (Await(Delayed), Z, Z),
        (Stall(Part::Watch), X, X), (Stall(Part::Watch), Y, Y), (Release, X, X), (Await(Quiet), X, X),
    ],
    &[
        (Depose, X, X), (Await(Appointed), X, X), (LoseEtcd, X, X), (Heal, X, X), (Acknowledge, X, X),
        (Adopt, X, X),
    ],
];

impl World<'_> {
    /// Picks a scenario, and returns its steps with real nodes in place of `X`, `Y`, `Z` and `W`.
    pub(super) fn draw_scenario(&mut self) -> Vec<(Action, usize, usize)> {
        let chain = |map: &ClusterMap| nodes_of(map, &map.assignments[0].chain);
        let mut nodes = self.etcd.map().map_or(vec![0], chain);
        if nodes.len() > 2 && self.rng.one_in(3) {
            nodes.swap(1, 2);
        }
        nodes.extend(self.nodes_where(|node| !nodes.contains(&node)));
        let last = nodes.len() - 1;
        let nodes =
            [X, Y, Z, W].map(|place| nodes[if place == W { last } else { place.min(last) }]);
        let steps = self.rng.pick(SCENARIOS).iter();
        (steps.filter(|_| !self.rng.one_in(16)))
            .map(|&(action, node, other)| (action, nodes[node], nodes[other]))
            .collect()
    }
}
