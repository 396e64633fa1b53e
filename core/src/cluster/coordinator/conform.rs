//! The duty that keeps the map's members current, and gives each local copy the role that the map
//! has for it. It asks no other node, so a silent one cannot delay it.

use super::context::{Coordinator, MapView, Progress, apply, own_reports};
use super::error::{RequestError, Standby};
use super::map::{Assignment, ClusterMap, NodeId};
use super::membership::first_map;
use super::registry::Registry;
use crate::change::PartitionId;
use crate::cluster::commands::Transport;
use crate::cluster::{Precondition, Report, Role, RoleStep};

/// What must change for a copy to agree with the map.
#[derive(Debug)]
pub(super) enum Correction {
    Step(RoleStep),
    /// The copy is appointed, and cannot be active. Its partition needs a new term.
    Resign,
}

/// Compares the copy of `node` with its assignment, whose term must be no older than the copy's.
pub(super) fn correction(
    map: &ClusterMap,
    assignment: &Assignment,
    node: NodeId,
    copy: &Report,
) -> Option<Correction> {
    let term = assignment.term;
    let seal = (copy.state.term < term).then_some(RoleStep::Seal(term));
    if assignment.is_steady() && assignment.active() == node {
        return correct_appointed(map, assignment, copy, seal);
    }
    let step = if !copy.is_open || assignment.depends_on(node) {
        None
    } else if seal.is_some() && (copy.state.is_sealed() || copy.role() == Some(Role::Pending)) {
        // A late step or the end of a takeover could still make it active in its old term.
        seal
    } else if !assignment.includes(node) {
        (!copy.is_detached()).then_some(RoleStep::Detach)
    } else if assignment.is_vacant || (assignment.is_steady() && !copy.follows() && seal.is_some())
    {
        seal
    } else {
        let source = &map.members[&assignment.active()].address;
        (copy.source() != Some(source)).then(|| follow(source, copy))
    };
    step.map(Correction::Step)
}

pub(super) fn follow(source: &str, copy: &Report) -> RoleStep {
    RoleStep::Follow {
        source: Some(source.to_owned()),
        high: copy.high,
        consent: None,
    }
}

/// Returns what the appointed `copy` must do to be active.
fn correct_appointed(
    map: &ClusterMap,
    assignment: &Assignment,
    copy: &Report,
    seal: Option<RoleStep>,
) -> Option<Correction> {
    let (state, accepts_loss) = (&copy.state, assignment.loss_term == assignment.term);
    let is_current = state.term == assignment.term;
    let step = if is_current && copy.is_active() {
        return None;
    } else if is_current && state.is_sealed() && (copy.is_whole() || accepts_loss) {
        Some(RoleStep::Activate {
            topology: Some(map.topology(assignment)),
            witnesses: Vec::new(),
            accepts_loss,
            // The caller sets this if the election has shown that named subscribers may resume.
            keeps_names: false,
        })
    } else {
        // An election appoints only sealed copies, but an appointment that accepts a loss may come
        // before the seal.
        seal.filter(|_| accepts_loss)
    };
    Some((step.filter(|_| copy.is_open)).map_or(Correction::Resign, Correction::Step))
}

/// Whether the copy has a term that the map in `view` has not reserved.
fn is_ahead(view: &MapView, (partition, copy): &(PartitionId, Report)) -> bool {
    copy.has_data() && copy.state.term > view.assignment(*partition).term
}

impl Coordinator {
    pub(super) async fn conform(
        &self,
        transport: &impl Transport,
        registry: &impl Registry,
    ) -> Result<Progress, RequestError> {
        let outcome = self.try_to_conform(transport, registry).await;
        let mut memory = self.memory.lock();
        match &outcome {
            Err(RequestError::Standby(why)) => {
                memory.conformed_under = None;
                // These two states are not logged, since every start passes through them.
                if !matches!(why, Standby::NoLease | Standby::Joining)
                    && memory.standby.replace(why.clone()).as_ref() != Some(why)
                {
                    tracing::warn!(why = ?why.to_string(), "this node refuses documents");
                }
            }
            Err(_) => {}
            Ok(_) => memory.standby = None,
        }
        outcome
    }

    async fn try_to_conform(
        &self,
        transport: &impl Transport,
        registry: &impl Registry,
    ) -> Result<Progress, RequestError> {
        let snapshot = registry.latest();
        if let Ok(None) = snapshot.map {
            self.check_registered(&snapshot)?;
            let map = first_map(self.new_map_id(&snapshot), self.layout, &snapshot.live)?;
            registry.swap(&snapshot, &map).await?;
            return Ok(Progress::Advanced);
        }
        let all = Vec::from_iter(0..self.layout.partitions);
        if let Err(Standby::Joining) = self.view(registry) {
            self.update(registry, |_, _| Ok(())).await?;
        }

        // The copies are read after the map, so that none seems to be behind its appointment.
        let view = self.view(registry)?;
        let copies = own_reports(transport, &all).await?;
        if copies.iter().any(|copy| is_ahead(&view, copy)) {
            registry.refresh().await?;
            let view = self.view(registry)?;
            if copies.iter().any(|copy| is_ahead(&view, copy)) {
                self.memory.lock().outdated = Some(view.map().id);
            }
            return Ok(Progress::Advanced);
        }

        let (mut steps, mut resigned, mut stale) = (Vec::new(), Vec::new(), Vec::new());
        for (partition, copy) in copies {
            let mut assignment = view.assignment(partition).clone();
            match correction(view.map(), &assignment, view.own, &copy) {
                None => {}
                Some(Correction::Step(mut step)) => {
                    if let RoleStep::Activate { keeps_names, .. } = &mut step {
                        *keeps_names = self.memory.lock().keeps_names.get(&partition)
                            == Some(&assignment.term);
                    }
                    // A copy of an older term may have been made active since its report.
                    let is_stale = copy.is_active() || copy.state.term < assignment.term;
                    stale.extend(is_stale.then_some(partition));
                    steps.push((partition, Precondition::of(&copy), step));
                }
                Some(Correction::Resign) => {
                    assignment.vacate();
                    resigned.push((partition, assignment));
                }
            }
        }
        let is_due = !steps.is_empty();
        let applied = apply(transport, None, steps).await;
        if stale.iter().all(|it| applied.binary_search(it).is_ok()) {
            self.memory.lock().conformed_under = view.live(view.own).map(|node| node.lease);
        }
        let has_swapped = match resigned.is_empty() {
            true => self.update(registry, |_, _| Ok(())).await?,
            false => self.replace(registry, &view, resigned).await?,
        };
        Ok(Progress::of(has_swapped || !applied.is_empty(), is_due))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::coordinator::fixture::*;

    /// Has node 1 win an election beside node 2. Returns whether its activation lets names resume.
    fn keeps_names_after(edit: impl FnOnce(&mut Report, &mut Report)) -> bool {
        let (map, mut winner, mut other) = (vacant_map(), sealed(5), sealed(4));
        winner.membership.topology = Some(map.topology(&map.assignments[0]));
        edit(&mut winner, &mut other);
        let node = Fixture::new(map, 1, [(1, winner), (2, other)]);
        finish(node.coordinator.elect(&node, &node)).unwrap();
        finish(node.coordinator.conform(&node, &node)).unwrap();
        match node.steps.lock()[..] {
            [RoleStep::Activate { keeps_names, .. }] => keeps_names,
            ref steps => panic!("{steps:?}"),
        }
    }

    #[test]
    fn names_resume_only_if_the_election_has_shown_that_they_may() {
        assert!(keeps_names_after(|_, _| {}));
        assert!(!keeps_names_after(
            |winner, _| winner.membership.topology = None
        ));
        assert!(!keeps_names_after(|_, other| {
            let names = &mut other.membership.names;
            names.held = names.held.next(TERM);
        }));
    }

    #[test]
    fn an_empty_former_member_forms_no_new_cluster_once_the_map_is_lost() {
        for was_member in [false, true] {
            let node = Fixture::new(steady_map(), 3, [2, 3, 4].map(|id| (id, no_copy())));
            if was_member {
                finish(node.coordinator.conform(&node, &node)).unwrap();
            }
            let own = node.coordinator.registration(2, ("h:3", 0), false);
            node.edit(|snapshot| {
                snapshot.map = Ok(None);
                snapshot.live.insert("n3".to_owned(), own);
            });
            let outcome = finish(node.coordinator.conform(&node, &node));
            let waits = matches!(outcome, Err(RequestError::Standby(Standby::NotAdopted(_))));
            assert_eq!(
                (waits, node.latest().map == Ok(None)),
                (was_member, was_member)
            );
        }
    }
}
