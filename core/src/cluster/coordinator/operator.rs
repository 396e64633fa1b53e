//! What an operator can ask of a coordinator. Each request is safe to repeat. It changes the map,
//! and the duties then do the work.

use super::balance::balance;
use super::context::Coordinator;
use super::error::{RequestError, Standby};
use super::map::{Assignment, ClusterMap, MemberState};
use super::membership::{LiveNodes, check_layouts};
use super::problem::ClusterProblem;
use super::registry::Registry;
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::cluster::commands::{self, Refused, Transport};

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

    /// Appoints this node, whatever it lacks, to those of `partitions` that are vacant, and have no
    /// copy that qualifies. Returns them.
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
        let vacant = view.partitions(|it| it.is_vacant && !it.is_new);
        let chosen = Vec::from_iter(vacant.into_iter().filter(|it| partitions.contains(it)));
        // A partition that is about to elect a copy with all its writes must be left to do so.
        let mut stuck = Vec::new();
        for (partition, outcome) in view.elections(transport, &chosen).await {
            match outcome {
                Ok(_) => {}
                Err(ClusterProblem::Unsealed(names)) => return Err(RequestError::Unsealed(names)),
                Err(_) => stuck.push(partition),
            }
        }
        let appoint = |&partition: &PartitionId| {
            let mut assignment = view.assignment(partition).clone();
            assignment.vacate();
            assignment.appoint_accepting_loss(view.own);
            (partition, assignment)
        };
        self.replace(registry, &view, stuck.iter().map(appoint).collect())
            .await?;
        let after = self.view(registry)?;
        let is_done = |&it: &PartitionId| after.assignment(it).loss_term > view.assignment(it).term;
        Ok(stuck.into_iter().filter(is_done).collect())
    }

    /// Forms the cluster from the live nodes and the data that they have. It first promotes the best
    /// copy of each partition by the manual rules. Returns false if the cluster has formed already.
    ///
    /// # Errors
    ///
    /// If the nodes differ in their layout, one does not answer, or a promotion is refused.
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
        commands::promote(transport, &others, &all, accepts_loss).await?;
        let addresses = Vec::from_iter(live.values().map(|node| Some(node.address.as_str())));
        let answers = transport.reports(&addresses, &all).await.into_iter();
        let answers = answers.collect::<Result<Vec<_>, _>>();
        let answers = answers.map_err(|cause| Refused::new(&all, cause))?;
        for &partition in &all {
            let copies = answers.iter().map(|it| &it.reports[usize::from(partition)]);
            let copies = Vec::from_iter((0..).zip(copies));
            let term = copies
                .iter()
                .map(|(_, copy)| copy.state.term)
                .max()
                .unwrap_or(0);
            let active = (copies.iter()).find(|(_, it)| it.is_active() && it.state.term == term);
            let &(holder, active) = active.ok_or(Refused::new(&[partition], RoleError::Changed))?;
            // A node of a chain that is down now must be able to return with its data.
            for membership in copies.iter().map(|(_, copy)| &copy.membership) {
                for peer in &membership.peers {
                    if membership.is_in_chain(&peer.name) && map.find(&peer.name).is_none() {
                        map.add_member(&peer.name, &peer.address);
                    }
                }
            }
            map.assignments.push(Assignment {
                is_new: !active.has_data(),
                target: vec![holder],
                loss_term: if accepts_loss { term } else { 0 },
                ..Assignment::vacant(term.saturating_add(1), holder)
            });
        }
        balance(&mut map);
        match registry.swap(&snapshot, &map).await? {
            true => Ok(true),
            false => Err(RequestError::Contended),
        }
    }
}
