//! The state of the whole cluster, and what follows from a change to a copy or to the map.

use super::copy::{CopyRef, DecidedStep, Edit, edited};
use super::registry::{MapEdit, MapRef, NodeSet, Views, edited_map, usable_views, with_view};
use super::shared::Shared;
use crate::cluster::coordinator::NodeId;

pub(super) const MAX_NODES: usize = 4;
pub(super) const MAX_TERMS: usize = 4;
pub(super) const MAX_DELAYED: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct State {
    pub(super) map: MapRef,
    pub(super) copies: [CopyRef; MAX_NODES],
    pub(super) views: [Shared<Views>; MAX_NODES],
    /// Term 1 is at index 0.
    pub(super) terms: [Option<Term>; MAX_TERMS],
    /// The decisions that have been made, and have yet to take effect.
    pub(super) delayed: [Option<Decision>; MAX_DELAYED],
    pub(super) spent: Spent,
    /// A copy has become active in a term that has had another.
    pub(super) has_rival: bool,
}

/// How often each bounded event has happened.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Spent {
    pub(super) writes: u8,
    pub(super) crashes: u8,
    pub(super) aborts: u8,
    pub(super) targets: u8,
}

/// A term in which a copy has become active.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Term {
    /// That copy when it was last active, or had just handed over. What it had sent by then may
    /// arrive at any later time, and what it had committed has been acknowledged.
    pub(super) source: CopyRef,
    pub(super) memory: Memory,
}

/// What a node keeps only while its copy is active.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Memory {
    /// What each node may have acknowledged on a stream that has ended.
    pub(super) late_acks: [u8; MAX_NODES],
    pub(super) mark: Option<Mark>,
    /// The node that may take the copy over, and whether its stream has started.
    pub(super) takeover: Option<(NodeId, bool)>,
}

/// The seqno that the next chain of `map` must sync, and the nodes that have said that they did.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Mark {
    pub(super) map: MapRef,
    pub(super) seqno: u8,
    pub(super) synced: NodeSet,
}

/// What a duty has decided on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Decision {
    Step(NodeId, Shared<DecidedStep>),
    /// A step whose success counts towards the mark of that map.
    SyncStep(NodeId, Shared<DecidedStep>, MapRef),
    /// The map that was read, and the one that is wanted.
    Swap(MapRef, MapRef),
}

/// What leads from one state to the next.
#[derive(Clone, Copy)]
pub(super) enum Event {
    Copy(NodeId, Edit),
    Map(MapEdit),
    /// The node acknowledges a write, which those replicas have synced.
    Acknowledge(NodeId, NodeSet),
    Mark(NodeId),
    AtOnce(Decision),
    Delay(Decision),
    Late(Decision),
}

impl State {
    pub(super) fn copy(&self, node: NodeId) -> CopyRef {
        self.copies[node as usize]
    }

    /// Returns the memory of the copy that is active in `term`, if it still is.
    pub(super) fn memory(&mut self, term: u64) -> Option<&mut Memory> {
        let term = self.terms[term as usize - 1].as_mut()?;
        let copy = self.copies[term.source.node as usize];
        (copy == term.source && copy.report.is_active()).then_some(&mut term.memory)
    }

    /// Returns the state after `edit`, or `None` if the copy refuses it.
    pub(super) fn edit(&self, node: NodeId, edit: Edit) -> Option<Self> {
        let (old, place) = (self.copy(node), node as usize);
        let new = edited(old, edit)?;
        let mut state = *self;
        state.copies[place] = new;
        state.views[place] = usable_views(self.views[place], new);

        if old.stream != new.stream {
            // Only a crash shows that the copy had not synced all that it had received.
            let is_crash = matches!(edit, Edit::CrashKeeping(_));
            let synced = if is_crash {
                new.synced
            } else {
                old.writes.len()
            };
            for (stream, acked) in [(old.stream, synced), (new.stream, 0)] {
                if let Some(memory) = stream.and_then(|term| state.memory(term.into())) {
                    memory.late_acks[place] = acked as u8;
                }
            }
        }
        let (was_active, is_active) = (old.report.is_active(), new.report.is_active());
        if was_active || is_active {
            let active = if is_active { new } else { old };
            let term = &mut state.terms[active.report.state.term as usize - 1];
            state.has_rival |= !was_active && term.is_some();
            let source = if matches!(edit, Edit::HandOver(_)) {
                new
            } else {
                active
            };
            let memory = term.filter(|_| is_active).map(|it| it.memory);
            *term = Some(Term {
                source,
                memory: memory.unwrap_or_default(),
            });
        }
        Some(state)
    }

    /// Returns the state after `edit`, or `None` if the registry refuses it.
    pub(super) fn edit_map(&self, edit: MapEdit) -> Option<Self> {
        let mut state = *self;
        state.map = edited_map(self.map, edit)?;
        for (views, copy) in state.views.iter_mut().zip(self.copies) {
            *views = match state.map.members.contains_key(&copy.node) {
                true => usable_views(with_view(Some(*views), state.map), copy),
                false => *views,
            };
        }
        Some(state)
    }

    /// Forgets what can have no effect, so that states which differ only in that are one.
    pub(super) fn simplify(&mut self) {
        for term in self.terms.iter_mut().flatten() {
            if term.memory.late_acks != [0; MAX_NODES] {
                let committed = term.source.committed() as u8;
                term.memory.late_acks =
                    (term.memory.late_acks).map(|it| if it > committed { it } else { 0 });
            }
        }
        for place in 0..MAX_DELAYED {
            let is_refused = match self.delayed[place] {
                None => false,
                Some(Decision::Step(node, step) | Decision::SyncStep(node, step, _)) => {
                    step.0.check(&self.copy(node).report).is_err()
                }
                Some(Decision::Swap(read, new)) => {
                    edited_map(self.map, MapEdit::Swap(read, new)).is_none()
                }
            };
            if is_refused {
                self.delayed[place] = None;
            }
        }
        if self.delayed[0].is_none() {
            self.delayed.rotate_left(1);
        }
    }
}
