//! Forms a cluster from nodes that have data: those of a manual cluster, or of one whose map is lost.

use super::balance::balance;
use super::context::Coordinator;
use super::error::{RequestError, Standby};
use super::map::{Assignment, ClusterMap};
use super::membership::check_layouts;
use super::registry::Registry;
use crate::change::{PartitionId, Seqno};
use crate::cluster::commands::{self, NodeReports, Refused, RoleSteps, Transport, TransportError};
use crate::cluster::compare::are_related;
use crate::cluster::{Report, RoleError};

/// How far an adopted partition's first term is above that of any copy. The terms between are left
/// to what may still be under way: the steps and takeovers of a lost map, or of another adoption.
pub(super) const TERM_GAP: u64 = 100;

/// Sends steps only while the registry has no map. A promotion that went on after another adoption
/// would start terms that the map has not reserved.
struct UntilFormed<'a, T, R> {
    transport: &'a T,
    registry: &'a R,
}

impl<T: Transport, R: Registry> Transport for UntilFormed<'_, T, R> {
    fn own_address(&self) -> Option<&str> {
        self.transport.own_address()
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> Vec<Result<NodeReports, TransportError>> {
        self.transport.reports(nodes, partitions).await
    }

    async fn apply(
        &self,
        node: Option<&str>,
        steps: RoleSteps,
    ) -> Result<Vec<Result<(), RoleError>>, TransportError> {
        (self.registry.refresh().await).map_err(|cause| TransportError::Refused(cause.0))?;
        match self.registry.latest().map {
            Ok(None) => self.transport.apply(node, steps).await,
            _ => Err(TransportError::Refused(
                "the cluster has formed meanwhile".to_owned(),
            )),
        }
    }

    async fn take_over(&self, partitions: &[PartitionId]) -> Option<String> {
        self.transport.take_over(partitions).await
    }
}

/// `answers` must each have a report of every partition.
fn copies_of(answers: &[NodeReports], partition: PartitionId) -> Vec<&Report> {
    Vec::from_iter(answers.iter().map(|it| &it.reports[usize::from(partition)]))
}

/// Whether all of `copies` that have changes are replicas with no topology. Their source is then
/// absent, and may be the only one to have some writes. It could not join later with them.
fn lacks_its_source(copies: &[&Report]) -> bool {
    let holders = Vec::from_iter(copies.iter().filter(|it| it.high > Seqno::ZERO));
    let is_unbound = |it: &&&Report| it.state.role.follows() && it.membership.topology.is_none();
    !holders.is_empty() && holders.iter().all(is_unbound)
}

/// Returns the first assignment of a partition, if one of its `copies` is active and has not been
/// replaced. There is one copy for each of the map's first members.
fn first_assignment(copies: &[&Report], wanted: u8, accepts_loss: bool) -> Option<Assignment> {
    // An empty copy may have been sealed for a later term, but it shares no history, and so
    // replaces nothing.
    let is_replaced = |it: &Report| {
        (copies.iter()).any(|copy| copy.state.term > it.state.term && are_related(it, copy))
    };
    let (holder, active) = (0..)
        .zip(copies)
        .find(|(_, it)| it.is_active() && !is_replaced(it))?;
    let term = copies.iter().map(|copy| copy.state.term).max()?;
    // The replicas that have its data keep it, so that it is not left with one copy meanwhile.
    let mut replicas = Vec::from_iter((0..).zip(copies));
    replicas.retain(|&(node, copy)| node != holder && copy.has_data() && are_related(active, copy));
    replicas.sort_by_key(|(_, copy)| !copy.is_whole());
    let target = [holder]
        .into_iter()
        .chain(replicas.iter().map(|&(node, _)| node));
    Some(Assignment {
        is_new: !active.has_data(),
        target: target.take(wanted.into()).collect(),
        loss_term: if accepts_loss { active.state.term } else { 0 },
        ..Assignment::vacant(term.saturating_add(TERM_GAP), holder)
    })
}

impl Coordinator {
    /// Forms the cluster from the live nodes and the data that they have. It first promotes the best
    /// copy of each partition by the manual rules. Returns false if the cluster has formed already.
    ///
    /// # Errors
    ///
    /// If the nodes differ in their layout, one does not answer, a promotion is refused, or only
    /// replicas with no topology have a partition's changes.
    pub async fn adopt(
        &self,
        transport: &impl Transport,
        registry: &impl Registry,
        accepts_loss: bool,
    ) -> Result<bool, RequestError> {
        registry.refresh().await?;
        let snapshot = registry.latest();
        self.check_registered(&snapshot)?;
        if !matches!(snapshot.map, Ok(None)) {
            return Ok(self.view(registry).map(|_| false)?);
        }
        let live = &snapshot.live;
        check_layouts(self.layout, live.values())?;
        if !live.values().any(|node| node.has_data) {
            return Ok(self.view(registry).map(|_| false)?);
        }
        let mut map = ClusterMap::empty(self.new_map_id(&snapshot), self.layout);
        for (name, node) in live {
            map.add_member(name, &node.address).ok_or(Standby::Full)?;
        }
        map.update_members(live);

        let all = Vec::from_iter(0..self.layout.partitions);
        let others = live.iter().filter(|(name, _)| **name != self.name);
        let others = Vec::from_iter(others.map(|(_, node)| node.address.clone()));
        let until_formed = UntilFormed {
            transport,
            registry,
        };
        let addresses = Vec::from_iter(live.values().map(|node| Some(node.address.as_str())));
        let ask_all = || async {
            let answers = transport.reports(&addresses, &all).await.into_iter();
            (answers.collect::<Result<Vec<_>, _>>()).map_err(|cause| Refused::new(&all, cause))
        };
        if !accepts_loss {
            let answers = ask_all().await?;
            let is_at_risk = |&&id: &&PartitionId| lacks_its_source(&copies_of(&answers, id));
            if let Some(&partition) = all.iter().find(is_at_risk) {
                return Err(RequestError::SourceAbsent(partition));
            }
        }
        commands::promote(&until_formed, &others, &all, accepts_loss).await?;
        let answers = ask_all().await?;
        for &partition in &all {
            let copies = copies_of(&answers, partition);
            let assignment = first_assignment(&copies, self.layout.copies, accepts_loss);
            (map.assignments)
                .push(assignment.ok_or(Refused::new(&[partition], RoleError::Changed))?);
            // A node of a chain that is down now must be able to return with its data.
            for membership in copies.iter().map(|copy| &copy.membership) {
                for peer in &membership.peers {
                    if membership.is_in_chain(&peer.name) && map.find(&peer.name).is_none() {
                        map.add_member(&peer.name, &peer.address);
                    }
                }
            }
        }
        balance(&mut map);
        match registry.swap(&snapshot, &map).await? {
            true => Ok(true),
            false => Err(RequestError::Contended),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Seqno;
    use crate::cluster::Role;
    use crate::cluster::coordinator::fixture::*;
    use crate::history::FailoverLog;

    #[test]
    fn the_first_target_has_the_replicas_with_the_data_and_the_whole_ones_first() {
        let [mut stranger, mut partial, whole] = [5; 3].map(|high| copy(Role::Replica, high));
        stranger.state.failover = FailoverLog::default().branch(Seqno::ZERO, || 9);
        partial.is_partial = true;
        let copies = [
            &no_copy(),
            &stranger,
            &partial,
            &copy(Role::Active, 5),
            &whole,
        ];
        let target = |wanted| first_assignment(&copies, wanted, false).unwrap().target;
        assert_eq!(target(4), [3, 4, 2]);
        assert_eq!(target(2), [3, 4]);
        assert_eq!(target(1), [3]);
    }
}
