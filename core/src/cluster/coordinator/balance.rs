//! Chooses each partition's target, so that the serving nodes get equal shares of the active copies
//! and of all copies, and few copies move. The active nodes then work towards the targets.

use std::collections::BTreeMap;

use super::map::{ClusterMap, MemberState, NodeId};

/// How many of something each serving node has.
struct Shares(BTreeMap<NodeId, usize>);

impl Shares {
    fn count<'a>(nodes: &[NodeId], held: impl Iterator<Item = &'a NodeId>) -> Self {
        let mut shares = Self(nodes.iter().map(|&node| (node, 0)).collect());
        held.for_each(|&node| shares.add(node));
        shares
    }

    fn add(&mut self, node: NodeId) {
        *self.0.entry(node).or_default() += 1;
    }

    /// Returns the node with the smallest share, of those for which `rank` returns a value. The
    /// lowest value breaks a tie.
    fn least<R: Ord>(&self, rank: impl Fn(NodeId) -> Option<R>) -> Option<NodeId> {
        let ranked = (self.0.iter()).filter_map(|(&node, share)| Some((share, rank(node)?, node)));
        ranked.min().map(|(.., node)| node)
    }

    /// Moves one from `from` to `to`, if that evens the shares and leaves `from` with at least
    /// `fair`.
    fn transfer(&mut self, from: NodeId, to: NodeId, fair: usize) -> bool {
        let is_due = self.0[&from] > fair.max(self.0[&to] + 1);
        if is_due {
            self.0.entry(from).and_modify(|share| *share -= 1);
            self.add(to);
        }
        is_due
    }
}

/// Sets the targets for the nodes that serve now. It changes nothing if there are none.
pub(super) fn balance(map: &mut ClusterMap) {
    let serving = (map.members.iter()).filter(|(_, member)| member.state == MemberState::Serving);
    let nodes = Vec::from_iter(serving.map(|(&id, _)| id));
    if nodes.is_empty() {
        return;
    }
    let mut targets = Vec::from_iter(map.assignments.iter_mut().map(|it| &mut it.target));
    for target in &mut targets {
        target.retain(|node| nodes.contains(node));
    }
    spread_active_copies(&mut targets, &nodes);
    let copies = nodes.len().min(map.layout.copies.into());
    spread_replicas(&mut targets, &nodes, copies);
    spread_successors(&mut targets);
}

fn spread_active_copies(targets: &mut [&mut Vec<NodeId>], nodes: &[NodeId]) {
    let mut shares = Shares::count(nodes, targets.iter().filter_map(|target| target.first()));
    for target in targets.iter_mut().filter(|target| target.is_empty()) {
        target.extend(shares.least(Some));
        shares.add(target[0]);
    }
    let (fair, mut has_changed) = (targets.len() / nodes.len(), true);
    while std::mem::take(&mut has_changed) {
        for target in targets.iter_mut() {
            // A node that has a copy already needs no data.
            let to = shares.least(|node| Some(!target.contains(&node)));
            if let Some(to) = to.filter(|&to| shares.transfer(target[0], to, fair)) {
                match target.iter().position(|&node| node == to) {
                    Some(place) => target.swap(0, place),
                    None => target[0] = to,
                }
                has_changed = true;
            }
        }
    }
}

fn spread_replicas(targets: &mut [&mut Vec<NodeId>], nodes: &[NodeId], copies: usize) {
    let mut shares = Shares::count(nodes, targets.iter().flat_map(|target| target.iter()));
    // Each node's replicas are on many others, so that those share its work when it is lost.
    let mut pairs = BTreeMap::<_, usize>::new();
    for target in targets.iter_mut() {
        while target.len() < copies {
            let shared = |node| pairs.get(&(target[0], node)).copied().unwrap_or(0);
            let node = shares.least(|node| (!target.contains(&node)).then(|| shared(node)));
            let node = node.expect("there are as many nodes as copies");
            *pairs.entry((target[0], node)).or_default() += 1;
            shares.add(node);
            target.push(node);
        }
    }
    // The second pass lets a node at its fair share make room for one that the first could not help.
    for fair in [targets.len() * copies / nodes.len(), 0] {
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for target in targets.iter_mut() {
                for place in 1..target.len() {
                    let to = shares.least(|node| (!target.contains(&node)).then_some(()));
                    if let Some(to) = to.filter(|&to| shares.transfer(target[place], to, fair)) {
                        (target[place], has_changed) = (to, true);
                    }
                }
            }
        }
    }
}

/// Orders the replicas, so that each node's partitions fail over to many others.
fn spread_successors(targets: &mut [&mut Vec<NodeId>]) {
    let mut successions = BTreeMap::<_, usize>::new();
    for target in targets.iter_mut().filter(|target| target.len() > 1) {
        let active = target[0];
        target[1..].sort_by_key(|&node| (successions.get(&(active, node)).copied(), node));
        *successions.entry((active, target[1])).or_default() += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::coordinator::membership::sample_map;

    /// Returns each serving node's count of the given places in the targets.
    fn shares(map: &ClusterMap, places: usize) -> Vec<usize> {
        let serving = (map.members.iter()).filter(|(_, it)| it.state == MemberState::Serving);
        let count = |(node, _)| {
            let targets = map.assignments.iter().map(|it| &it.target);
            (targets.filter(|target| target.iter().take(places).any(|it| it == node))).count()
        };
        serving.map(count).collect()
    }

    fn assert_even(map: &ClusterMap) {
        let copies = usize::from(map.layout.copies).min(shares(map, 1).len());
        for places in [1, copies] {
            let shares = shares(map, places);
            let spread = shares.iter().max().unwrap() - shares.iter().min().unwrap();
            assert!(spread <= 1, "{places} of {:?}: {shares:?}", map.layout);
            assert_eq!(shares.iter().sum::<usize>(), places * map.assignments.len());
        }
    }

    fn set_state(map: &mut ClusterMap, node: NodeId, state: MemberState) {
        map.members.get_mut(&node).unwrap().state = state;
        balance(map);
    }

    #[test]
    fn shares_stay_even_as_nodes_come_and_go() {
        for partitions in [1, 7, 64, 1024] {
            for (nodes, copies) in [(2, 1), (3, 2), (3, 3), (4, 3), (5, 4), (7, 2), (32, 3)] {
                let mut map = sample_map(partitions, nodes, copies);
                assert_even(&map);
                set_state(&mut map, 1, MemberState::Draining);
                assert_even(&map);
                set_state(&mut map, 1, MemberState::Serving);
                assert_even(&map);
            }
        }
    }

    #[test]
    fn a_new_node_takes_its_share_and_nothing_else_moves() {
        let mut map = sample_map(1024, 4, 3);
        set_state(&mut map, 3, MemberState::Draining);
        let before = map.clone();
        set_state(&mut map, 3, MemberState::Serving);
        for (old, new) in before.assignments.iter().zip(&map.assignments) {
            let is_allowed = |node: &NodeId| *node == 3 || old.target.contains(node);
            assert!(new.target.iter().all(is_allowed), "{old:?} to {new:?}");
            assert!([3, old.target[0]].contains(&new.target[0]));
        }
    }

    #[test]
    fn a_lost_nodes_partitions_go_to_many_others() {
        for (nodes, most) in [(3, 171), (32, 3)] {
            let mut successions = BTreeMap::<_, usize>::new();
            for assignment in sample_map(1024, nodes, 3).assignments {
                *successions
                    .entry(assignment.target[..2].to_vec())
                    .or_default() += 1;
            }
            assert!(
                successions.values().all(|&count| count <= most),
                "{successions:?}"
            );
        }
    }
}
