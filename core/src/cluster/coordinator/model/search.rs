//! The breadth-first search, and the text of a trace.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::copy::Edit;
use super::engine::Successors;
use super::registry::{MapEdit, MapRef, has};
use super::scenario::Model;
use super::state::{Decision, Event, MAX_NODES, State};
use crate::cluster::RoleStep;

pub(super) struct Outcome {
    pub(super) states: usize,
    /// The first state that was wanted, and a shortest trace to it.
    pub(super) found: Option<(State, Vec<String>)>,
}

impl Model {
    fn successors(&self, state: &State, next: &mut Successors) {
        next.clear();
        self.run_engines(state, next);
        self.run_duties(state, next);
        self.disturb(state, next);
        next.retain_mut(|(_, state)| {
            state.simplify();
            state.map.assignment().term <= self.bounds.terms.into()
        });
    }

    /// Visits each state that the allowed events lead to from `first`, until one is wanted.
    pub(super) fn search(
        &self,
        first: State,
        is_allowed: impl Fn(&Event) -> bool,
        mut is_wanted: impl FnMut(&State) -> bool,
    ) -> Outcome {
        let hasher = foldhash::fast::FixedState::default();
        // Each state is stored with the index of the one that first led to it.
        let (mut states, mut seen) = (vec![(first, 0)], HashTable::<(u64, usize)>::new());
        let hash = hasher.hash_one(first);
        seen.insert_unique(hash, (hash, 0), |it| it.0);
        let (mut index, mut next) = (0, Vec::new());
        while index < states.len() && !is_wanted(&states[index].0) {
            self.successors(&states[index].0, &mut next);
            for (_, state) in next.iter().filter(|(event, _)| is_allowed(event)) {
                let hash = hasher.hash_one(state);
                let is_same = |it: &(u64, usize)| it.0 == hash && states[it.1].0 == *state;
                if let Entry::Vacant(entry) = seen.entry(hash, is_same, |it| it.0) {
                    entry.insert((hash, states.len()));
                    states.push((*state, index));
                }
            }
            index += 1;
        }
        Outcome {
            states: states.len(),
            found: states
                .get(index)
                .map(|it| (it.0, self.trace(&states, index))),
        }
    }

    fn trace(&self, states: &[(State, usize)], mut index: usize) -> Vec<String> {
        let (mut lines, mut next) = (Vec::new(), Vec::new());
        while index > 0 {
            let (state, before) = states[index];
            self.successors(&states[before].0, &mut next);
            let (event, _) = next.iter().find(|(_, it)| *it == state).unwrap();
            lines.push(describe(*event, &state));
            index = before;
        }
        lines.reverse();
        lines
    }
}

fn describe(event: Event, after: &State) -> String {
    match event {
        Event::Copy(node, Edit::Step(step)) => format!("n{node}: {}", describe_step(&step.1)),
        Event::Copy(node, edit) => {
            let (edit, copy) = (format!("{edit:?}"), after.copy(node));
            let (kind, _) = edit.split_once('(').unwrap_or((&edit, ""));
            let (term, high) = (copy.report.state.term, copy.writes.len());
            format!(
                "n{node}: {kind}, now in term {term} with {} of {high} synced",
                copy.synced
            )
        }
        Event::Map(MapEdit::Register(node, _)) => {
            format!("n{node} registers: {}", describe_map(after.map))
        }
        Event::Map(_) => format!("the map becomes: {}", describe_map(after.map)),
        Event::Acknowledge(node, quorum) => {
            let replicas = Vec::from_iter((0..MAX_NODES as u8).filter(|&it| has(quorum, it)));
            format!(
                "n{node} acknowledges seqno {} with {replicas:?}",
                after.copy(node).committed()
            )
        }
        Event::Mark(node) => format!("n{node} takes its mark"),
        Event::AtOnce(decision) => describe_decision(decision),
        Event::Delay(decision) => format!("decided: {}", describe_decision(decision)),
        Event::Late(decision) => format!("late: {}", describe_decision(decision)),
    }
}

fn describe_decision(decision: Decision) -> String {
    match decision {
        Decision::Step(node, step) | Decision::SyncStep(node, step, _) => {
            format!("n{node}: {}", describe_step(&step.1))
        }
        Decision::Swap(_, new) => format!("swap to: {}", describe_map(new)),
    }
}

fn describe_step(step: &RoleStep) -> String {
    format!("{step:?}")
        .replace("Some", "")
        .replace(['"', '(', ')'], " ")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

fn describe_map(map: MapRef) -> String {
    let it = map.assignment();
    let vacant = if it.is_vacant { " (vacant)" } else { "" };
    format!(
        "term {}{vacant}, chain {:?}, next {:?}, destination {:?}, target {:?}",
        it.term, it.chain, it.next, it.destination, it.target
    )
}
