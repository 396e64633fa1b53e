//! Keeps the map's members in step with the nodes that hold a lease: it forms a new cluster, admits
//! nodes, and ends the appointments of those that have gone or restarted.

use std::collections::BTreeMap;

use super::balance::balance;
use super::error::Standby;
use super::map::{Assignment, ClusterMap, Layout, MAX_MEMBERS, Member, MemberState, NodeId};
use super::registry::Registration;

pub(super) type LiveNodes = BTreeMap<String, Registration>;

impl ClusterMap {
    /// Returns a map with no member and no assignment yet.
    pub(super) fn empty(id: u64, layout: Layout) -> Self {
        Self {
            id,
            version: 0,
            layout,
            members: BTreeMap::new(),
            assignments: Vec::new(),
        }
    }

    /// Adds a member that has not registered. Returns `None` if there is no room.
    pub(super) fn add_member(&mut self, name: &str, address: &str) -> Option<NodeId> {
        let id = (0..MAX_MEMBERS as NodeId).find(|id| !self.members.contains_key(id))?;
        let member = Member {
            name: name.to_owned(),
            address: address.to_owned(),
            http_port: 0,
            instance: 0,
            state: MemberState::Serving,
        };
        self.members.insert(id, member);
        Some(id)
    }

    /// Returns the registration of `node`, if the process that the map knows still holds its lease.
    pub fn registration<'a>(&self, node: NodeId, live: &'a LiveNodes) -> Option<&'a Registration> {
        let member = &self.members[&node];
        (live.get(&member.name)).filter(|it| it.instance == member.instance)
    }

    /// Whether the member holds a lease, and has been told to stop.
    pub(super) fn is_stopping(&self, node: NodeId, live: &LiveNodes) -> bool {
        self.registration(node, live)
            .is_some_and(|it| it.is_stopping)
    }

    /// Fails unless the node may be a member.
    pub(super) fn check_node(
        &self,
        name: &str,
        here: Layout,
        has_data: bool,
    ) -> Result<(), Standby> {
        let there = self.layout;
        match self.find(name) {
            _ if here != there => Err(Standby::OtherLayout { here, there }),
            // Its data may be the only copy of another cluster's.
            None if has_data => Err(Standby::NotAMember),
            None if self.members.len() >= MAX_MEMBERS => Err(Standby::Full),
            _ => Ok(()),
        }
    }

    /// Makes the members agree with `live`.
    pub(super) fn update_members(&mut self, live: &LiveNodes) {
        let ids = self.members.keys().copied();
        let gone = Vec::from_iter(ids.filter(|&id| self.registration(id, live).is_none()));
        for assignment in &mut self.assignments {
            if gone.iter().any(|&node| assignment.depends_on(node)) {
                assignment.vacate();
            }
        }
        let mut has_grown = false;
        for (name, node) in live {
            if self.check_node(name, node.layout, node.has_data).is_err() {
                continue;
            }
            let known = self.find(name);
            has_grown |= known.is_none();
            let id = known.or_else(|| self.add_member(name, &node.address));
            if let Some(member) = id.and_then(|id| self.members.get_mut(&id)) {
                (member.instance, member.http_port) = (node.instance, node.http_port);
                member.address.clone_from(&node.address);
            }
        }
        if has_grown {
            balance(self);
        }
        let assignments = &self.assignments;
        self.members.retain(|&id, member| {
            member.state != MemberState::Retired
                || live.contains_key(&member.name)
                || assignments.iter().any(|it| it.includes(id))
        });
    }
}

/// Fails unless all of `nodes` have the layout `here`.
pub(super) fn check_layouts<'a>(
    here: Layout,
    nodes: impl Iterator<Item = &'a Registration>,
) -> Result<(), Standby> {
    let other = nodes.map(|node| node.layout).find(|&there| there != here);
    other.map_or(Ok(()), |there| Err(Standby::OtherLayout { here, there }))
}

/// Returns the first map of a cluster whose nodes are all empty.
pub(super) fn first_map(id: u64, layout: Layout, live: &LiveNodes) -> Result<ClusterMap, Standby> {
    if let Some((name, _)) = live.iter().find(|(_, node)| node.has_data) {
        return Err(Standby::NotAdopted(name.clone()));
    }
    check_layouts(layout, live.values())?;
    let (joined, needed) = (live.len(), layout.copies.into());
    if joined < needed {
        return Err(Standby::TooFewNodes { joined, needed });
    }
    let mut map = ClusterMap::empty(id, layout);
    map.assignments = vec![Assignment::vacant(1, 0); layout.partitions.into()];
    map.update_members(live);
    for assignment in &mut map.assignments {
        (assignment.chain, assignment.is_new) = (vec![assignment.target[0]], true);
    }
    Ok(map)
}

/// Returns the nodes `n0`, `n1` and so on, whose instances count from 1.
#[cfg(test)]
pub(super) fn sample_nodes(count: u8, layout: Layout) -> LiveNodes {
    let node = |index: u8| Registration {
        lease: 1,
        address: format!("h:{index}"),
        http_port: 0,
        instance: u64::from(index) + 1,
        layout,
        has_data: false,
        is_stopping: false,
    };
    ((0..count).map(|index| (format!("n{index}"), node(index)))).collect()
}

#[cfg(test)]
pub(super) fn sample_map(partitions: u16, nodes: u8, copies: u8) -> ClusterMap {
    let layout = Layout {
        partitions,
        rule: 0,
        copies,
    };
    first_map(7, layout, &sample_nodes(nodes, layout)).unwrap()
}
