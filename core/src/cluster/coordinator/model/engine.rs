//! The events that no coordinator decides: writes, streams, acknowledgements, takeovers and faults.

use super::copy::{CopyRef, Edit, name};
use super::decisions::Weakening;
use super::registry::{MapEdit, MapRef, NodeSet, has, knows};
use super::scenario::Model;
use super::shared::cached;
use super::state::{Event, MAX_NODES, State, Term};
use crate::cluster::Role;
use crate::cluster::coordinator::NodeId;

/// The states that can follow one state.
pub(super) type Successors = Vec<(Event, State)>;

cached! {
    /// Returns the sets of replicas that satisfy the topology of `active`, and have none to spare.
    fn quorums(active: CopyRef) -> &'static [NodeSet] {
        let topology = active.report.membership.topology.as_ref().unwrap();
        let members = |set| (0..MAX_NODES as NodeId).filter(move |&node| has(set, node));
        let is_enough =
            |set| topology.is_satisfied(true, |it| members(set).any(|node| name(node) == it));
        let is_least = |&set: &NodeSet| {
            is_enough(set) && members(set).all(|node| !is_enough(set ^ (1 << node)))
        };
        Vec::from_iter((0..1 << MAX_NODES).filter(is_least)).leak()
    }
}

cached! {
    fn has_as_source(map: MapRef, copy: CopyRef, source: NodeId) -> bool {
        copy.report.source() == Some(&map.members[&source].address)
    }
}

/// Adds the state after `edit`, if there is one, and returns it.
fn push<'a>(
    next: &'a mut Successors,
    state: &State,
    node: NodeId,
    edit: Edit,
) -> Option<&'a mut State> {
    next.push((Event::Copy(node, edit), state.edit(node, edit)?));
    next.last_mut().map(|(_, state)| state)
}

impl Model {
    pub(super) fn run_engines(&self, state: &State, next: &mut Successors) {
        for (number, term) in (1..self.bounds.terms).zip(&state.terms) {
            let Some(term) = term else { continue };
            let source = term.source;
            if state.copy(source.node) == source && source.report.is_active() {
                self.serve(state, (number, term), next);
            }
            for node in 0..self.scenario.nodes {
                if node != source.node && state.copy(node).report.state.role.follows() {
                    replicate(state, node, (number, term), next);
                }
            }
        }
    }

    fn serve(&self, state: &State, (number, term): (u8, &Term), next: &mut Successors) {
        let (active, node) = (term.source, term.source.node);
        if state.spent.writes < self.bounds.writes {
            push(next, state, node, Edit::Write).unwrap().spent.writes += 1;
        }
        if let Some((to, true)) = term.memory.takeover {
            push(next, state, node, Edit::HandOver(to));
        }
        let count = active.committed() + 1;
        if count > active.writes.len() {
            return;
        }
        // A copy syncs only when its acknowledgement is needed, which is the worst case.
        let with_ack = |state: State, replica: NodeId| {
            let copy = state.copy(replica);
            match copy.stream == Some(number) && copy.writes.len() >= count {
                true => state.edit(replica, Edit::SyncThrough(count)),
                false => {
                    (usize::from(term.memory.late_acks[replica as usize]) >= count).then_some(state)
                }
            }
        };
        for &quorum in quorums(active) {
            let mut replicas = (0..self.scenario.nodes).filter(|&it| has(quorum, it));
            if let Some(acked) = replicas.try_fold(*state, with_ack) {
                let committed = acked.edit(node, Edit::CommitThrough(count)).unwrap();
                next.push((Event::Acknowledge(node, quorum), committed));
            }
        }
    }

    /// Adds what can happen at any moment: a new term, a new target, a crash, and a registration.
    pub(super) fn disturb(&self, state: &State, next: &mut Successors) {
        let mut edits = vec![match self.is(Weakening::ElectOnNextChain) {
            true => MapEdit::VacateOnNextChain,
            false => MapEdit::Vacate,
        }];
        edits.retain(|_| !self.is_last_term(state.map));
        let target = self
            .scenario
            .targets
            .get(usize::from(state.spent.targets) + 1);
        edits.extend(target.map(|it| MapEdit::Retarget(it)));
        for node in 0..self.scenario.nodes {
            let copy = state.copy(node);
            if state.spent.crashes > 0 && !knows(state.map, copy) {
                edits.push(MapEdit::Register(node, copy.report.instance));
            }
            if state.spent.crashes < self.bounds.crashes {
                for count in copy.synced..=copy.writes.len() {
                    push(next, state, node, Edit::CrashKeeping(count))
                        .unwrap()
                        .spent
                        .crashes += 1;
                }
            }
        }
        for edit in edits {
            let mut after = state.edit_map(edit).unwrap();
            after.spent.targets += u8::from(matches!(edit, MapEdit::Retarget(_)));
            next.push((Event::Map(edit), after));
        }
    }
}

/// Adds what the replica on `node` can do with the messages of a term, which may be long over.
fn replicate(state: &State, node: NodeId, (number, term): (u8, &Term), next: &mut Successors) {
    let (copy, source) = (state.copy(node), term.source);
    if term.memory.takeover == Some((node, false))
        && let Some(after) = push(next, state, node, Edit::AdoptForTakeover(source))
    {
        after.memory(number.into()).unwrap().takeover = Some((node, true));
    }
    if copy.stream == Some(number) {
        if copy.writes.len() < source.writes.len() {
            push(next, state, node, Edit::Receive(source));
        }
        push(next, state, node, Edit::UpdateMembership(source));
        if copy.report.state.role == Role::Pending {
            push(next, state, node, Edit::TakeOver(source));
        }
    } else if has_as_source(state.map, copy, source.node) {
        for edit in [Edit::Adopt, Edit::RollBack, Edit::RollBackToZero] {
            push(next, state, node, edit(source));
        }
    }
}
