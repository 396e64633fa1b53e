//! The duty of a partition's active node: it brings the chain to its target, and hands over.
//!
//! A node that is to join first follows like any replica. Once it has caught up:
//!
//! 1. The map records the next chain, and then the active copy needs a majority of each chain.
//! 2. Enough of the next chain syncs through the *mark*, the active copy's high seqno at that moment.
//! 3. The map replaces the chain, and then the active copy drops the old one.
//!
//! For a move, the map first reserves a term for the destination. A move that fails in any way
//! leaves the partition vacant, and an election decides.

use std::collections::{BTreeMap, BTreeSet};

use super::context::{Coordinator, HandOver, MapView, Progress, apply, own_reports};
use super::error::RequestError;
use super::map::{Assignment, ClusterMap, MemberState, NodeId};
use super::membership::LiveNodes;
use super::registry::Registry;
use crate::change::{PartitionId, Seqno};
use crate::cluster::commands::RoleSteps;
use crate::cluster::{BranchOrigin, Peer, Precondition, Report, RoleStep};

/// How many partitions move together. They share syncs, and each is paused until all have moved.
const MOVED_AT_ONCE: usize = 32;

/// What the active node of a partition knows of it.
pub(super) struct Leadership<'a> {
    pub(super) map: &'a ClusterMap,
    pub(super) live: &'a LiveNodes,
    pub(super) assignment: &'a Assignment,
    /// The active copy, which has the topology of the assignment.
    pub(super) own: &'a Report,
}

impl Leadership<'_> {
    /// Whether `node` holds a lease, and has a stream from the active copy.
    pub(super) fn is_following(&self, node: NodeId) -> bool {
        node == self.assignment.active()
            || (self.map.registration(node, self.live).is_some()
                && self.own.streams_to(self.map.name(node)))
    }

    /// Whether `replica` has caught up with the active copy, and has reached `seqno`.
    pub(super) fn has_caught_up(&self, replica: &Report, seqno: Seqno) -> bool {
        replica.follows()
            && replica.state.term == self.own.state.term
            && replica.state.failover.newest_uuid() == self.own.state.failover.newest_uuid()
            && replica.state.origin == BranchOrigin::Adopted
            && replica.is_whole()
            // An election among its chain must be able to tell whether named subscribers may
            // resume.
            && replica.membership.names.newest() >= self.own.membership.names.needed
            && replica.high >= seqno
    }

    /// Returns the assignment after its next change, if one is due and the nodes that
    /// [have caught up](Self::has_caught_up) allow it. `is_ready` must be true of the active node.
    pub(super) fn start_change(&self, is_ready: impl Fn(NodeId) -> bool) -> Option<Assignment> {
        let mut assignment = self.assignment.clone();
        if !assignment.next.is_empty() {
            // Writes wait for the next chain too, so one that has lost a node must be dropped.
            let can_finish = self.is_enough(&assignment.next, |node| self.is_following(node));
            assignment.next.clear();
            return (!can_finish).then_some(assignment);
        }
        if let Some(node) = self.successor(&is_ready) {
            (assignment.term, assignment.destination) =
                (assignment.term.saturating_add(1), Some(node));
            return Some(assignment);
        }
        let next = self.next_chain(&is_ready);
        let members = |nodes: &[NodeId]| BTreeSet::from_iter(nodes.iter().copied());
        let is_due = match assignment.is_new {
            // A new partition takes no writes until each of its nodes that is up has a copy.
            true => (assignment.target.iter())
                .all(|&node| is_ready(node) || self.map.registration(node, self.live).is_none()),
            false => members(&next) != members(&assignment.chain),
        };
        (is_due && self.is_enough(&next, is_ready)).then_some(Assignment { next, ..assignment })
    }

    /// Returns the assignment under its next chain, if enough of that chain has synced the mark.
    pub(super) fn finish_change(&self, has_synced: impl Fn(NodeId) -> bool) -> Option<Assignment> {
        let mut assignment = self.assignment.clone();
        let active = assignment.active();
        assignment.chain = std::mem::take(&mut assignment.next);
        assignment.is_new = false;
        let holds_all = |node| node == active || has_synced(node);
        (self.is_enough(&assignment.chain, holds_all)).then_some(assignment)
    }

    /// Whether `is_met` is true of each node that `next` adds, and of so many of its nodes that any
    /// election hears from one.
    fn is_enough(&self, next: &[NodeId], is_met: impl Fn(NodeId) -> bool) -> bool {
        let count = next.iter().filter(|&&node| is_met(node)).count();
        (next.iter()).all(|&node| is_met(node) || self.assignment.chain.contains(&node))
            && (count == next.len() || count > self.map.places(next) / 2)
    }

    /// Returns the member that should be active in place of this one.
    fn successor(&self, is_ready: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let Assignment { chain, target, .. } = self.assignment;
        let is_stopping = |node| self.map.is_stopping(node, self.live);
        let can_be_active =
            |node: &&NodeId| chain.contains(node) && is_ready(**node) && !is_stopping(**node);
        let fallbacks = chain.iter().filter(|_| is_stopping(chain[0]));
        let best = target.iter().chain(fallbacks).find(can_be_active);
        best.copied().filter(|&node| node != chain[0])
    }

    /// Returns the chain that is closest to the target. A node that should leave stays until another
    /// can take its place, unless it is retired.
    fn next_chain(&self, is_ready: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
        let Assignment { chain, target, .. } = self.assignment;
        let (copies, active) = (usize::from(self.map.layout.copies), chain[0]);
        let mut next = vec![active];
        next.extend(chain[1..].iter().filter(|node| target.contains(node)));
        next.extend((target.iter()).filter(|&&node| !chain.contains(&node) && is_ready(node)));
        // The only copy of a partition needs a replica before it can move.
        next.truncate(copies.max(2));
        let is_kept = |node: &&NodeId| {
            !target.contains(node) && self.map.members[node].state != MemberState::Retired
        };
        let room = copies.saturating_sub(next.len());
        next.extend(chain[1..].iter().filter(is_kept).take(room));
        next
    }
}

impl Coordinator {
    pub(super) async fn lead(
        &self,
        nodes: &impl HandOver,
        registry: &impl Registry,
    ) -> Result<Progress, RequestError> {
        let view = self.view(registry)?;
        let unsure = self.resign_unanswered(&view);
        if !unsure.is_empty() {
            let has_swapped = self.replace(registry, &view, unsure).await?;
            return Ok(Progress::of(has_swapped, true));
        }
        let led = view.partitions(|it| !it.is_vacant && it.active() == view.own);
        let (moving, mut steady): (Vec<_>, Vec<_>) = (own_reports(nodes, &led).await?.into_iter())
            .partition(|(partition, _)| view.assignment(*partition).destination.is_some());
        if !moving.is_empty() {
            return self.move_partitions(nodes, registry, &view, moving).await;
        }
        let is_waiting = steady.iter().any(|(_, own)| !own.is_active());
        steady.retain(|(id, own)| own.is_active() && own.state.term == view.assignment(*id).term);

        let mut topologies = RoleSteps::new();
        steady.retain(|(partition, own)| {
            let topology = Some(view.map().topology(view.assignment(*partition)));
            let is_set = own.membership.topology == topology;
            let step = RoleStep::SetTopology(topology);
            topologies.extend((!is_set).then(|| (*partition, Precondition::of(own), step)));
            is_set
        });
        let is_waiting = is_waiting || !topologies.is_empty();
        let marks = self.update_marks(&view, &steady);
        let sent = topologies
            .iter()
            .map(|&(id, ..)| (id, view.assignment(id).term));
        self.memory.lock().unanswered = sent.collect();
        let applied = apply(nodes, None, topologies).await;
        self.memory.lock().unanswered.clear();
        if !applied.is_empty() {
            return Ok(Progress::Advanced);
        }

        let leadership = |partition, own| Leadership {
            map: view.map(),
            live: &view.snapshot.live,
            assignment: view.assignment(partition),
            own,
        };
        // The others are asked only where a change would be due if every live one had caught up.
        let mut due = Vec::from_iter(steady.iter().map(|(id, own)| (*id, leadership(*id, own))));
        due.retain(|(id, it)| {
            marks.contains_key(id) || it.start_change(|node| view.live(node).is_some()).is_some()
        });
        let highs = due.iter().map(|(id, it)| (*id, it.own.high)).collect();
        let earlier_highs = std::mem::replace(&mut self.memory.lock().highs, highs);
        let changes = plan_changes(nodes, &view, &due, &marks, &earlier_highs).await;
        let has_swapped = self.replace(registry, &view, changes).await?;
        Ok(Progress::of(has_swapped, is_waiting || !due.is_empty()))
    }

    /// Whether a node that is stopping has said so, and has no partition left that another could take.
    pub fn has_handed_over(&self, registry: &impl Registry) -> bool {
        let Ok(view) = self.view(registry) else {
            return true;
        };
        let stays = |&node: &NodeId| view.live(node).is_some_and(|it| !it.is_stopping);
        let is_left = |it: &Assignment| {
            it.depends_on(view.own) && (it.destination.is_some() || it.chain.iter().any(stays))
        };
        !stays(&view.own) && view.partitions(is_left).is_empty()
    }

    /// Returns a new term for each partition to which an earlier call of `lead` sent a topology, if
    /// that call was cancelled before the answer came. In the same term, that step could arrive
    /// after a later one and undo it.
    fn resign_unanswered(&self, view: &MapView) -> Vec<(PartitionId, Assignment)> {
        let resign = |&(partition, term): &(PartitionId, u64)| {
            let mut assignment =
                Some(view.assignment(partition).clone()).filter(|it| it.term == term)?;
            assignment.vacate();
            Some((partition, assignment))
        };
        self.memory
            .lock()
            .unanswered
            .iter()
            .filter_map(resign)
            .collect()
    }

    /// Returns the mark of each copy that has two chains, which is its high seqno when it was first
    /// seen with them.
    fn update_marks(
        &self,
        view: &MapView,
        copies: &[(PartitionId, Report)],
    ) -> BTreeMap<PartitionId, Seqno> {
        let marks = &mut self.memory.lock().marks;
        let mut earlier = std::mem::take(marks);
        for (partition, own) in copies {
            let assignment = view.assignment(*partition);
            if !assignment.next.is_empty() {
                let kept = earlier
                    .remove(partition)
                    .filter(|(then, _)| then == assignment);
                marks.insert(
                    *partition,
                    kept.unwrap_or_else(|| (assignment.clone(), own.high)),
                );
            }
        }
        (marks
            .iter()
            .map(|(&partition, (_, seqno))| (partition, *seqno)))
        .collect()
    }

    /// Hands over those of `moving` that have the first one's destination, and records the outcome.
    async fn move_partitions(
        &self,
        nodes: &impl HandOver,
        registry: &impl Registry,
        view: &MapView,
        mut moving: Vec<(PartitionId, Report)>,
    ) -> Result<Progress, RequestError> {
        let destination = view.assignment(moving[0].0).destination;
        moving.retain(|(partition, _)| view.assignment(*partition).destination == destination);
        let node = destination.expect("they are moving");
        let to = Peer {
            name: view.map().name(node).to_owned(),
            address: view.address(node).to_owned(),
        };
        let terms = moving
            .iter()
            .map(|&(id, _)| (id, view.assignment(id).term.saturating_sub(1)));
        let (answer, pause) = nodes.hand_over(&Vec::from_iter(terms), &to).await;
        let mut arrivals = answer.map(|it| it.reports).unwrap_or_default().into_iter();
        let instance = view.map().members[&node].instance;
        let outcomes = moving.into_iter().map(|(partition, _)| {
            let arrival = arrivals.next().filter(|copy| copy.instance == instance);
            (
                partition,
                after_move(view.assignment(partition), arrival.as_ref()),
            )
        });
        let has_swapped = self.replace(registry, view, outcomes.collect()).await?;
        // Clients that were paused are now sent on by a map that has the destination.
        drop(pause);
        Ok(Progress::of(has_swapped, true))
    }
}

/// Returns the assignment after a move. `arrival` is the destination's report, if it has answered.
pub(super) fn after_move(assignment: &Assignment, arrival: Option<&Report>) -> Assignment {
    let has_arrived = |copy: &Report| copy.is_active() && copy.state.term == assignment.term;
    let mut assignment = assignment.clone();
    match assignment.destination {
        Some(node) if arrival.is_some_and(has_arrived) => assignment.appoint(node),
        _ => assignment.vacate(),
    }
    assignment
}

/// Asks the followers of the `due` partitions, and returns the changes that they allow.
async fn plan_changes(
    nodes: &impl HandOver,
    view: &MapView,
    due: &[(PartitionId, Leadership<'_>)],
    marks: &BTreeMap<PartitionId, Seqno>,
    earlier_highs: &BTreeMap<PartitionId, Seqno>,
) -> Vec<(PartitionId, Assignment)> {
    let mut wanted = Vec::new();
    for (partition, it) in due {
        let others = view.map().members.keys().filter(|&&node| node != view.own);
        let followers =
            others.filter(|&&node| it.assignment.includes(node) && it.is_following(node));
        wanted.extend(followers.map(|&node| (*partition, node)));
    }
    let reports = view.reports(nodes, wanted).await;
    let caught_up = |partition, it: &Leadership<'_>, node| {
        let mark = marks.get(&partition).copied().unwrap_or_default();
        let report = reports.get(&(partition, node));
        report.filter(|copy| it.is_following(node) && it.has_caught_up(copy, mark))
    };

    // A report does not show what a copy has synced. Taking any step syncs it.
    let mut syncs = BTreeMap::<_, RoleSteps>::new();
    for (partition, it) in due {
        for &node in it.assignment.next.iter().skip(1) {
            if let Some(copy) = caught_up(*partition, it, node) {
                let step = RoleStep::Behind(marks[partition]);
                (syncs.entry(node).or_default()).push((*partition, Precondition::of(copy), step));
            }
        }
    }
    let mut synced = BTreeSet::new();
    for (node, steps) in syncs {
        let applied = apply(nodes, Some(view.address(node)), steps).await;
        synced.extend(applied.into_iter().map(|partition| (partition, node)));
    }

    let (mut changes, mut destination, mut moves) = (Vec::new(), None, 0);
    for (partition, it) in due {
        let has_synced = |node| synced.contains(&(*partition, node));
        let finished = marks
            .get(partition)
            .and_then(|_| it.finish_change(has_synced));
        // Writes would wait for a replica that lags, so it must have reached the high seqno that
        // the active copy had at the previous call of `lead`.
        let keeps_up =
            |copy: &Report| copy.high >= *earlier_highs.get(partition).unwrap_or(&it.own.high);
        let is_ready =
            |node| node == view.own || caught_up(*partition, it, node).is_some_and(keeps_up);
        let Some(change) = finished.or_else(|| it.start_change(is_ready)) else {
            continue;
        };
        if let Some(node) = change.destination {
            if moves == MOVED_AT_ONCE || *destination.get_or_insert(node) != node {
                continue;
            }
            moves += 1;
        }
        changes.push((*partition, change));
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Role;
    use crate::cluster::coordinator::fixture::*;

    #[test]
    fn a_replica_that_does_not_know_the_version_of_the_names_has_not_caught_up() {
        let (map, mut own) = (steady_map(), copy(Role::Active, 5));
        own.membership.names.start_topology(TERM, Seqno(5));
        let leadership = Leadership {
            map: &map,
            live: &LiveNodes::new(),
            assignment: &map.assignments[0],
            own: &own,
        };
        let mut replica = copy(Role::Replica, 5);
        assert!(!leadership.has_caught_up(&replica, Seqno(5)));
        replica.membership.names.follow(&own.membership.names);
        assert!(leadership.has_caught_up(&replica, Seqno(5)));
    }
}
