//! What an operator can ask of a coordinator. Each request is safe to repeat. It changes the map,
//! and the duties then do the work.

use super::balance::balance;
use super::context::Coordinator;
use super::error::RequestError;
use super::map::{ClusterMap, MemberState};
use super::membership::LiveNodes;
use super::problem::ClusterProblem;
use super::registry::Registry;
use crate::change::{PartitionId, Seqno};
use crate::cluster::commands::Transport;

fn set_state(
    map: &mut ClusterMap,
    live: &LiveNodes,
    name: &str,
    state: MemberState,
) -> Result<(), RequestError> {
    let node = map.find(name);
    let node = node.ok_or_else(|| RequestError::UnknownNode(name.to_owned()))?;
    let mut others = map.members.iter().filter(|&(&id, _)| id != node);
    let refusal = match (map.members[&node].state, state) {
        (old, new) if old == new => return Ok(()),
        (MemberState::Retired, _) => RequestError::Retired,
        (_, MemberState::Retired) if live.contains_key(name) => RequestError::StillLive,
        (MemberState::Serving, _) if !others.any(|(_, it)| it.state == MemberState::Serving) => {
            RequestError::LastNode
        }
        _ => {
            map.members.entry(node).and_modify(|it| it.state = state);
            balance(map);
            return Ok(());
        }
    };
    Err(refusal(name.to_owned()))
}

impl Coordinator {
    /// Drains the member `name`, has it serve again, or retires it.
    ///
    /// # Errors
    ///
    /// If there is no such member, it is the last that serves, or it is retired. A member that holds
    /// a lease cannot be retired.
    pub async fn set_member_state(
        &self,
        registry: &impl Registry,
        name: &str,
        state: MemberState,
    ) -> Result<(), RequestError> {
        registry.refresh().await?;
        let edit = |map: &mut ClusterMap, live: &LiveNodes| set_state(map, live, name, state);
        self.update(registry, edit).await.map(drop)
    }

    /// Appoints the best copy that is up, whatever it lacks, to those of `partitions` that are vacant
    /// and have no copy that qualifies. If none has any data, it appoints this node. Returns them.
    ///
    /// # Errors
    ///
    /// If this node takes no part in the cluster, a live member does not answer, or the registry fails.
    pub async fn accept_loss(
        &self,
        transport: &impl Transport,
        registry: &impl Registry,
        partitions: &[PartitionId],
    ) -> Result<Vec<PartitionId>, RequestError> {
        registry.refresh().await?;
        let view = self.view(registry)?;
        let mut vacant = view.partitions(|it| it.is_vacant && !it.is_new);
        vacant.retain(|partition| partitions.contains(partition));
        // A copy that is joining or has left may be all that remains.
        let members = || view.map().members.keys().copied();
        let wanted = vacant
            .iter()
            .flat_map(|&id| members().map(move |node| (id, node)));
        let reports = view.reports(transport, Vec::from_iter(wanted)).await;
        let mut changes = Vec::new();
        for partition in vacant {
            let election = view.election(partition, &reports);
            match election.decide() {
                // The partition is about to elect a copy with all of its writes.
                Ok(_) => continue,
                Err(ClusterProblem::Unsealed(names)) => return Err(RequestError::Unsealed(names)),
                Err(_) => {}
            }
            let is_silent =
                |&node: &_| view.live(node).is_some() && !reports.contains_key(&(partition, node));
            let silent = Vec::from_iter(members().filter(is_silent));
            if !silent.is_empty() {
                return Err(RequestError::Unsealed(view.map().names(&silent)));
            }
            let copies = (election.reports.iter()).filter(|(_, it)| it.is_open && it.has_data());
            let best = copies.max_by_key(|(_, it)| {
                let has_changes = it.high > Seqno::ZERO;
                (has_changes, it.state.history_term, it.high, !it.is_partial)
            });
            let mut assignment = view.assignment(partition).clone();
            assignment.vacate();
            assignment.appoint_accepting_loss(best.map_or(view.own, |&(node, _)| node));
            changes.push((partition, assignment));
        }
        let mut appointed = Vec::from_iter(changes.iter().map(|(partition, _)| *partition));
        self.replace(registry, &view, changes).await?;
        let after = self.view(registry)?;
        appointed.retain(|&it| after.assignment(it).loss_term > view.assignment(it).term);
        Ok(appointed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Report;
    use crate::cluster::coordinator::fixture::*;

    /// Returns node 4, which has no copy. Of the chain only node 2 is up, and node 3 is outside it.
    fn after_two_losses(member: Report, outsider: Report) -> Fixture {
        Fixture::new(
            vacant_map(),
            4,
            [(2, member), (3, outsider), (4, no_copy())],
        )
    }

    fn accept_loss(node: &Fixture) -> Result<Vec<PartitionId>, RequestError> {
        finish(node.coordinator.accept_loss(node, node, &[0]))
    }

    #[test]
    fn an_accepted_loss_appoints_the_fullest_copy_that_is_up() {
        let partial = |high| Report {
            is_partial: true,
            ..sealed(high)
        };
        let mut older = sealed(9);
        older.state.history_term -= 1;
        let mut empty = no_copy();
        empty.state.term = TERM + 1;
        for (member, outsider, expected) in [
            (sealed(8), sealed(5), 2),
            (sealed(5), sealed(8), 3),
            (sealed(5), partial(8), 3),
            (sealed(5), partial(5), 2),
            (sealed(5), older.clone(), 2),
            (sealed(0), older, 3),
            (empty, no_copy(), 4),
        ] {
            let node = after_two_losses(member, outsider);
            assert_eq!(accept_loss(&node).unwrap(), [0]);
            let after = node.assignment();
            assert_eq!(after.chain, [expected], "{:?}", node.reports);
            assert!(after.is_steady() && after.loss_term == after.term);
        }
    }

    #[test]
    fn no_loss_is_accepted_while_a_live_member_does_not_answer() {
        for silent in [2, 3] {
            let mut node = after_two_losses(sealed(5), sealed(8));
            node.reports.remove(&silent);
            let outcome = accept_loss(&node);
            let expected = [format!("n{silent}")];
            assert!(
                matches!(&outcome, Err(RequestError::Unsealed(names)) if *names == expected),
                "{outcome:?}"
            );
            assert_eq!(node.assignment(), vacant_map().assignments[0]);
        }
    }
}
