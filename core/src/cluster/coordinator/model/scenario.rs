//! What one search covers: the first state, the bounds, and the rule that is weakened, if any.

use super::copy::{DecidedStep, Edit, ModelCopy};
use super::decisions::{Weakening, conforming_step};
use super::registry::{MapRef, with_view};
use super::shared::Shared;
use super::state::{MAX_DELAYED, MAX_TERMS, Spent, State};
use crate::cluster::RoleStep;
use crate::cluster::coordinator::conform::follow;
use crate::cluster::coordinator::membership::sample_map;
use crate::cluster::coordinator::{Assignment, MemberState, NodeId};

#[derive(Clone, Copy, Debug)]
pub(super) struct Scenario {
    pub(super) nodes: u8,
    /// The first chain is the first `copies` nodes, in order.
    pub(super) copies: u8,
    /// The first target, and those that replace it in turn, each at any moment.
    pub(super) targets: &'static [&'static [NodeId]],
    pub(super) retired: Option<NodeId>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    /// The highest term. Its active copy takes no writes, since no later term could lose them.
    pub(super) terms: u8,
    /// The writes after the one that the first chain starts with.
    pub(super) writes: u8,
    pub(super) crashes: u8,
    /// How many decisions may wait at one time. Any others take effect at once.
    pub(super) delayed: u8,
    /// How many changes of chain may be given up.
    pub(super) aborts: u8,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Model {
    pub(super) scenario: Scenario,
    pub(super) bounds: Bounds,
    pub(super) weakening: Option<Weakening>,
}

impl Model {
    pub(super) fn is(&self, weakening: Weakening) -> bool {
        self.weakening == Some(weakening)
    }

    pub(super) fn is_last_term(&self, map: MapRef) -> bool {
        map.assignment().term == u64::from(self.bounds.terms)
    }

    /// Returns a state in which node 0 is active in term 1, and has acknowledged one write, which
    /// all of its chain has synced.
    pub(super) fn first_state(&self) -> State {
        let Scenario {
            nodes,
            copies,
            targets,
            retired,
        } = self.scenario;
        let mut map = sample_map(1, nodes, copies);
        map.assignments[0] = Assignment {
            is_vacant: false,
            chain: Vec::from_iter(0..copies),
            target: targets[0].to_vec(),
            ..Assignment::vacant(1, 0)
        };
        if let Some(node) = retired {
            map.members.get_mut(&node).unwrap().state = MemberState::Retired;
        }
        let map = Shared::new(map);
        let mut state = State {
            map,
            copies: std::array::from_fn(|node| ModelCopy::new(node as NodeId)),
            views: std::array::from_fn(|_| with_view(None, map)),
            terms: [None; MAX_TERMS],
            delayed: [None; MAX_DELAYED],
            spent: Spent::default(),
            has_rival: false,
        };
        let edit = |state: &mut State, node, edit| *state = state.edit(node, edit).unwrap();
        let step = |state: &mut State, node, step| {
            edit(
                state,
                node,
                Edit::Step(DecidedStep::new(state.copy(node), step)),
            );
        };
        step(&mut state, 0, RoleStep::Seal(1));
        let activation = conforming_step(map, state.copy(0)).unwrap();
        edit(&mut state, 0, Edit::Step(activation));
        edit(&mut state, 0, Edit::Write);
        let source = state.copy(0);
        for node in 1..copies {
            let follow = follow(&map.members[&0].address, &state.copy(node).report);
            step(&mut state, node, follow);
            for next in [
                Edit::Adopt(source),
                Edit::Receive(source),
                Edit::SyncThrough(1),
            ] {
                edit(&mut state, node, next);
            }
        }
        edit(&mut state, 0, Edit::CommitThrough(1));
        state
    }

    /// Whether the last target is the chain, and its first node is active with only that chain.
    pub(super) fn has_reached_target(&self, state: &State) -> bool {
        let (map, assignment) = (state.map, state.map.assignment());
        let Assignment {
            chain,
            target,
            next,
            ..
        } = assignment;
        let active = &state.copy(target[0]).report;
        usize::from(state.spent.targets) + 1 == self.scenario.targets.len()
            && assignment.is_steady()
            && next.is_empty()
            && (chain[0], map.names(chain)) == (target[0], map.names(target))
            && active.is_active()
            && active.state.term == assignment.term
            && active.membership.topology == Some(map.topology(assignment))
    }
}
