//! Calls the coordinator's functions with the model's copies and maps.

use super::copy::{CopyRef, DecidedStep, name};
use super::registry::{MapRef, NodeSet, has, is_usable};
use super::shared::{Shared, cached};
use super::state::MAX_NODES;
use crate::change::Seqno;
use crate::cluster::coordinator::conform::{Correction, correction};
use crate::cluster::coordinator::elect::Election;
use crate::cluster::coordinator::lead::{Leadership, after_move};
use crate::cluster::coordinator::rejoin::rejoining_step;
use crate::cluster::{ReplicaStream, RoleStep};

/// A mistake in how the duties use the coordinator's functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Weakening {
    NoMark,
    NoSync,
    /// The sync step syncs only a copy whose state it changes.
    SyncOnlyOnChange,
    OldChainDroppedFirst,
    NoReservedTerm,
    ElectOnNextChain,
    OneReportTooFew,
}

type Step = Option<Shared<DecidedStep>>;

cached! {
    pub(super) fn conforming_step(map: MapRef, copy: CopyRef) -> Step {
        is_usable(map, copy).then_some(())?;
        match correction(&map, map.assignment(), copy.node, &copy.report)? {
            Correction::Step(step) => Some(DecidedStep::new(copy, step)),
            // The model can start a term at any moment anyway.
            Correction::Resign => None,
        }
    }
}

cached! {
    pub(super) fn rejoin_step(map: MapRef, copy: CopyRef, active: CopyRef) -> Step {
        let (assignment, report) = (map.assignment(), &copy.report);
        let is_due = match assignment.includes(copy.node) {
            true => !report.is_detached() && copy.stream != Some(assignment.term as u8),
            false => report.is_detached() && report.has_data(),
        };
        (is_due && is_usable(map, copy) && is_usable(map, active)).then_some(())?;
        let address = &map.members[&active.node].address;
        let own = (map.name(copy.node), report);
        let step = rejoining_step(assignment, own, (address, &active.report))?;
        // Following the same source again changes nothing.
        let is_idle = matches!(step, RoleStep::Follow { consent: None, .. });
        (!is_idle).then(|| DecidedStep::new(copy, step))
    }
}

cached! {
    /// Returns each map that an election can want, if any of `copies` may also have lost its lease.
    pub(super) fn appointments(
        map: MapRef,
        copies: [Option<CopyRef>; MAX_NODES],
        weakening: Option<Weakening>,
    ) -> &'static [MapRef] {
        let mut found = Vec::new();
        for own in copies.iter().flatten() {
            let mut others = copies;
            others[usize::from(own.node)] = None;
            let outcomes = appointments(map, others, weakening).iter().copied();
            for new in outcomes.chain(appointment(map, &copies, *own, weakening)) {
                found.extend((!found.contains(&new)).then_some(new));
            }
        }
        found.leak()
    }
}

/// Returns the map in which `own` is appointed, if it can win against `copies`.
fn appointment(
    map: MapRef,
    copies: &[Option<CopyRef>],
    own: CopyRef,
    weakening: Option<Weakening>,
) -> Option<MapRef> {
    let (assignment, mut live) = (map.assignment(), map.leases());
    let mut reports = Vec::from_iter(copies.iter().flatten().map(|it| (it.node, &it.report)));
    if weakening == Some(Weakening::OneReportTooFew) {
        let silent = assignment
            .chain
            .iter()
            .find(|&&node| copies[usize::from(node)].is_none());
        reports.extend(silent.map(|&node| (node, &own.report)));
    }
    live.retain(|key, _| reports.iter().any(|(node, _)| map.name(*node) == key));
    // A node that is stopping ranks last, so this lets any copy win that qualifies.
    for (key, node) in &mut live {
        node.is_stopping = key != map.name(own.node);
    }
    let election = Election {
        map: &map,
        live: &live,
        assignment,
        reports,
    };
    let new = election.decide().ok()?;
    (new.active() == own.node).then(|| map.with(new))
}

/// Calls `decide` for the active copy `own`, to which the nodes in `following` have a stream.
fn lead<T>(
    map: MapRef,
    own: CopyRef,
    following: NodeSet,
    decide: impl FnOnce(Leadership<'_>) -> T,
) -> T {
    let mut own = own.report.clone();
    let nodes = map.members.keys().filter(|&&node| has(following, node));
    own.replicas = Vec::from_iter(nodes.map(|&node| ReplicaStream {
        name: name(node),
        streams: 1,
        sent: Seqno::ZERO,
    }));
    decide(Leadership {
        map: &map,
        live: &map.leases(),
        assignment: map.assignment(),
        own: &own,
    })
}

cached! {
    /// Returns the step that gives `own` the topology of `map`, unless it has that.
    pub(super) fn topology_step(map: MapRef, own: CopyRef) -> Step {
        let topology = Some(map.topology(map.assignment()));
        (own.report.membership.topology != topology)
            .then(|| DecidedStep::new(own, RoleStep::SetTopology(topology)))
    }
}

cached! {
    /// Returns the step that has `replica` sync, if it has caught up and has reached `mark`.
    pub(super) fn sync_step(
        map: MapRef,
        own: CopyRef,
        replica: CopyRef,
        mark: u8,
        weakening: Option<Weakening>
    ) -> Step {
        let (mark, mut report) = (Seqno(mark.into()), replica.report.clone());
        // The names' version comes with the new topology, and so also makes a replica catch up and
        // sync. These weakenings must remove both guards.
        if let Some(Weakening::NoMark | Weakening::NoSync | Weakening::SyncOnlyOnChange) = weakening {
            report.membership.names = own.report.membership.names;
        }
        (is_usable(map, replica) && lead(map, own, 0, |it| it.has_caught_up(&report, mark)))
            .then(|| DecidedStep::new(replica, RoleStep::Behind(mark)))
    }
}

cached! {
    /// Returns each map that `start_change` can want, if any `ready` node may also be silent.
    pub(super) fn started_changes(
        map: MapRef,
        own: CopyRef,
        ready: NodeSet,
        weakening: Option<Weakening>,
    ) -> &'static [MapRef] {
        let mut found = Vec::new();
        for ready in (0..=ready).filter(|set| set & !ready == 0) {
            let is_ready = |node| node == own.node || has(ready, node);
            let Some(mut new) = lead(map, own, ready, |it| it.start_change(is_ready)) else {
                continue;
            };
            if weakening == Some(Weakening::NoReservedTerm) {
                new.term = map.assignment().term;
            }
            let new = map.with(new);
            found.extend((!found.contains(&new)).then_some(new));
        }
        found.leak()
    }
}

cached! {
    pub(super) fn finished_change(map: MapRef, own: CopyRef, synced: NodeSet) -> Option<MapRef> {
        let new = lead(map, own, synced, |it| it.finish_change(|node| has(synced, node)));
        new.map(|new| map.with(new))
    }
}

cached! {
    pub(super) fn ended_move(map: MapRef, arrival: Option<CopyRef>) -> MapRef {
        map.with(after_move(map.assignment(), arrival.as_ref().map(|it| &it.report)))
    }
}
