//! The events of the four duties: when each decides, and how a decision takes effect.
//!
//! A step may be decided on any of a node's views. A swap is decided only on the latest map, since
//! the registry would refuse any other.

use super::copy::{CopyRef, Edit};
use super::decisions::{
    Weakening, appointments, conforming_step, ended_move, finished_change, rejoin_step,
    started_changes, sync_step, topology_step,
};
use super::engine::Successors;
use super::registry::{MapEdit, MapRef, has, knows, with_view};
use super::scenario::Model;
use super::state::{Decision, Event, MAX_DELAYED, Mark, State};
use crate::cluster::coordinator::NodeId;

impl Model {
    pub(super) fn run_duties(&self, state: &State, next: &mut Successors) {
        for place in 0..MAX_DELAYED {
            if let Some(decision) = state.delayed[place] {
                let mut state = *state;
                state.delayed[place] = None;
                next.push((
                    Event::Late(decision),
                    self.carry_out(&state, decision).unwrap_or(state),
                ));
            }
        }
        for node in 0..self.scenario.nodes {
            self.act_on_views(state, node, next);
        }
        if state.map.assignment().is_vacant {
            self.elect(state, next);
        }
    }

    fn act_on_views(&self, state: &State, node: NodeId, next: &mut Successors) {
        let (copy, mut decided) = (state.copy(node), Vec::new());
        let mut later = Some(state.views[node as usize]);
        while let Some(views) = later {
            later = views.later;
            let (map, assignment) = (views.map, views.map.assignment());
            let (active, is_last) = (assignment.active(), self.is_last_term(map));
            if is_last && assignment.is_steady() && active != node {
                continue;
            }
            let mut state = *state;
            state.views[node as usize] = views;
            let rejoin = match assignment.is_steady() && active != node {
                true => rejoin_step(map, copy, state.copy(active)),
                false => None,
            };
            for step in [conforming_step(map, copy), rejoin] {
                // An older view that gives the same step leaves the node more that it can do later.
                if let Some(step) = step
                    && !decided.contains(&step)
                {
                    decided.push(step);
                    self.decide(&state, Decision::Step(node, step), next);
                }
            }
            if active == node && !assignment.is_vacant && knows(map, copy) {
                match assignment.destination {
                    Some(to) if later.is_none() => self.end_move(&state, to, next),
                    None if !is_last => self.lead(&state, (map, later.is_none()), copy, next),
                    _ => {}
                }
            }
        }
    }

    fn elect(&self, state: &State, next: &mut Successors) {
        let (map, chain) = (state.map, &state.map.assignment().chain);
        let copies = state
            .copies
            .map(|it| (chain.contains(&it.node) && knows(map, it)).then_some(it));
        for &new in appointments(map, copies, self.weakening) {
            let mut state = *state;
            state.views[new.assignment().active() as usize] = with_view(None, map);
            self.decide(&state, Decision::Swap(map, new), next);
        }
    }

    fn end_move(&self, state: &State, to: NodeId, next: &mut Successors) {
        let (map, arrival) = (state.map, state.copy(to));
        let failed = ended_move(map, None);
        let answered = ended_move(map, knows(map, arrival).then_some(arrival));
        self.decide(state, Decision::Swap(map, failed), next);
        if answered != failed {
            self.decide(state, Decision::Swap(map, answered), next);
        }
    }

    fn lead(
        &self,
        state: &State,
        (map, is_latest): (MapRef, bool),
        own: CopyRef,
        next: &mut Successors,
    ) {
        let (assignment, mut state) = (map.assignment(), *state);
        let memory = state.memory(assignment.term).copied();
        let Some(memory) = memory.filter(|_| own.report.is_active()) else {
            return;
        };
        let high = if self.is(Weakening::NoMark) {
            0
        } else {
            own.writes.len() as u8
        };
        let mark = (!assignment.next.is_empty()).then(|| match memory.mark {
            Some(mark) if mark.map == map => mark,
            Some(mark) if mark.map.assignment() == assignment => Mark {
                map,
                synced: 0,
                ..mark
            },
            _ => Mark {
                map,
                seqno: high,
                synced: 0,
            },
        });
        let finished = mark.and_then(|mark| finished_change(map, own, mark.synced));

        // The duty awaits this step and is never dropped, so a delay of it is the same as a stale
        // view. The mark is taken at once, which makes it the lowest that it can be.
        state.memory(assignment.term).unwrap().mark = mark;
        if mark != memory.mark {
            // The duty has gone on, so a sync step may still arrive, but its answer is not heard.
            for decision in state.delayed.iter_mut().flatten() {
                if let Decision::SyncStep(node, step, _) = *decision {
                    *decision = Decision::Step(node, step);
                }
            }
        }
        let wanted = finished.filter(|_| self.is(Weakening::OldChainDroppedFirst));
        if let Some(step) = topology_step(wanted.unwrap_or(map), own) {
            let edit = Edit::Step(step);
            return next.push((
                Event::Copy(own.node, edit),
                state.edit(own.node, edit).unwrap(),
            ));
        } else if mark != memory.mark {
            return next.push((Event::Mark(own.node), state));
        } else if !is_latest {
            return;
        }

        let mut ready = 0;
        for node in (0..self.scenario.nodes).filter(|&it| it != own.node && assignment.includes(it))
        {
            let seqno = mark.map_or(0, |mark| mark.seqno);
            let Some(step) = sync_step(map, own, state.copy(node), seqno, self.weakening) else {
                continue;
            };
            ready |= 1 << node;
            if mark.is_some_and(|mark| !has(mark.synced, node)) && assignment.next.contains(&node) {
                self.decide(&state, Decision::SyncStep(node, step, map), next);
            }
        }
        if let Some(new) = finished {
            self.decide(&state, Decision::Swap(map, new), next);
        }
        // While there is a next chain, the only other change is to give it up.
        state.spent.aborts += u8::from(mark.is_some());
        if state.spent.aborts <= self.bounds.aborts {
            for &new in started_changes(map, own, ready, self.weakening) {
                self.decide(&state, Decision::Swap(map, new), next);
            }
        }
    }

    /// Adds the state in which `decision` has taken effect, and the one in which it has yet to.
    fn decide(&self, state: &State, decision: Decision, next: &mut Successors) {
        if let Some(after) = self.carry_out(state, decision) {
            next.push((Event::AtOnce(decision), after));
        }
        let places = &state.delayed[..usize::from(self.bounds.delayed)];
        if let Some(place) = places.iter().position(Option::is_none)
            && !places.contains(&Some(decision))
        {
            let mut state = *state;
            state.delayed[place] = Some(decision);
            next.push((Event::Delay(decision), state));
        }
    }

    fn carry_out(&self, state: &State, decision: Decision) -> Option<State> {
        match decision {
            Decision::Step(node, step) => state.edit(node, Edit::Step(step)),
            Decision::SyncStep(node, step, map) => {
                // The engine must sync for this step, even if the step changes nothing.
                let sync = Edit::SyncThrough(state.copy(node).writes.len());
                let mut state = match self.weakening {
                    Some(Weakening::NoSync) => *state,
                    Some(Weakening::SyncOnlyOnChange) => state.edit(node, Edit::Step(step))?,
                    _ => state.edit(node, Edit::Step(step))?.edit(node, sync)?,
                };
                let mark = state
                    .memory(map.assignment().term)
                    .and_then(|it| it.mark.as_mut());
                if let Some(mark) = mark.filter(|mark| mark.map == map) {
                    mark.synced |= 1 << node;
                }
                Some(state)
            }
            Decision::Swap(read, new) => {
                let mut state = state.edit_map(MapEdit::Swap(read, new))?;
                // The permit only allows more, so the earliest moment for it is the worst.
                if let (None, Some(to)) =
                    (read.assignment().destination, new.assignment().destination)
                    && let Some(memory) = state.memory(read.assignment().term)
                {
                    memory.takeover = Some((to, false));
                }
                Some(state)
            }
        }
    }
}
