//! The convergence phase, which ends a run and checks rule 6. All faults are removed, and the
//! operator follows the manual. That must restore the cluster: every command ends, and running one
//! again finishes its work.

use std::iter::repeat;

use seqfeed::cluster::commands::FollowMode;
use seqfeed::cluster::problem;
use seqfeed::{PartitionId, Role, RoleError};

use super::World;
use super::commands::CommandKind;
use super::node::NODES;
use super::rules::{are_related, members};
use super::tracer::{RarePath, trace};
use crate::common::links::Network;

impl World<'_> {
    /// Runs a few rounds of each node's periodic work: retrying streams and checking its peers.
    pub(super) fn run_periodic_work(&mut self) {
        for _ in 0..3 {
            (0..NODES).for_each(|id| self.retry(id));
            self.settle();
            (0..NODES).for_each(|id| self.watch(id));
            self.settle();
        }
    }

    pub(super) fn run_to_end(
        &mut self,
        node: usize,
        kind: CommandKind,
        partition: PartitionId,
    ) -> Result<(), RoleError> {
        let status = self.launch(node, kind, Some(partition));
        self.settle();
        status.take().expect("it has settled")
    }

    pub(super) fn converge(&mut self) {
        trace!(self.tracer, "== convergence");
        self.cuts.clear();
        self.requests.append(&mut self.delayed);
        for node in &self.nodes {
            let mut monitor = node.dir.disk.monitor();
            (monitor.calls_left, monitor.is_full) = (None, false);
        }
        self.settle();
        // Each node starts with its old command line, or with no source if that is refused.
        for keeps_its_source in [true, false] {
            for id in 0..NODES {
                if self.nodes[id].exists && self.nodes[id].process.is_none() {
                    self.start(id, self.nodes[id].replica_of.filter(|_| keeps_its_source));
                }
            }
            self.settle();
        }
        self.check_terms_reach_sources();
        self.run_periodic_work();
        (0..self.partitions).for_each(|partition| self.check_at_rest(partition));

        // The clone takes no part in the recovery.
        self.crash(NODES - 1);
        let nodes = Vec::from_iter((0..NODES).filter(|&id| self.is_serving(id)));
        self.run_periodic_work();
        for partition in 0..self.partitions {
            let active = self.promote(&nodes, partition);
            self.rejoin(&nodes, active, partition);
            self.check_converged(&nodes, partition);
        }
        self.check_names_converged(&nodes);
        self.move_with_a_cut(&nodes);
        self.check_names_resume(&nodes);
    }

    /// A replica's stream request alone must stop a source of an older term, before any `watch`.
    fn check_terms_reach_sources(&mut self) {
        (0..NODES).for_each(|id| self.retry(id));
        self.settle();
        let routes = self.links.keys();
        for (&(replica, source), partition) in
            routes.flat_map(|route| repeat(route).zip(0..self.partitions))
        {
            let [here, there] = [replica, source].map(|id| self.info(id, partition).unwrap());
            let is_stale = self.source_of(replica, partition) == Some(source)
                && there.role == Some(Role::Active)
                && there.term < here.term
                && are_related(here, there);
            assert!(
                !is_stale || self.exemptions.has_replaced_dir,
                "rule 3: n{source} stays active, though its replica n{replica} has a later term"
            );
        }
    }

    /// Once the links are restored, nodes must find each other and report any problem.
    fn check_at_rest(&self, partition: PartitionId) {
        let active = self.active_nodes(partition);
        if !self.exemptions.allow_unknown_nodes() {
            assert!(
                active.len() <= 1,
                "rule 3: p{partition} stays active on {active:?}"
            );
            self.check_peers_known(partition, active.is_empty());
        }
        let values = |id: usize| self.held(id, partition).values;
        for id in (0..NODES).filter(|&id| self.is_serving(id) && self.is_healthy(id, partition)) {
            let matches_active = active.iter().any(|&other| values(other) == values(id));
            assert!(
                matches_active,
                "rule 5: healthy n{id} equals no active copy"
            );
            if !active.contains(&id) {
                continue;
            }
            for &name in members(self.info(id, partition).unwrap()).iter().skip(1) {
                let streams = self.links.iter().any(|(&(replica, source), link)| {
                    source == id
                        && self.nodes[replica].dir.name == name
                        && link.streaming.contains(&partition)
                });
                assert!(streams, "rule 5: {name} does not follow healthy n{id}");
            }
        }
    }

    /// No copy is active under a later term. With none active, each knows if another is ahead.
    fn check_peers_known(&self, partition: PartitionId, none_is_active: bool) {
        let copies = || (0..NODES).filter_map(|id| Some((id, self.info(id, partition)?)));
        for (id, info) in copies() {
            for (other, theirs) in copies().filter(|(_, theirs)| are_related(info, theirs)) {
                assert!(
                    info.role != Some(Role::Active) || theirs.term <= info.term,
                    "rule 3: n{id} stays active under the later term of n{other}"
                );
                let is_behind = theirs.failover_log[0] == info.failover_log[0]
                    && theirs.high_seqno > info.high_seqno;
                assert!(
                    !(is_behind && none_is_active && info.is_whole())
                        || self.exemptions.allow_divergence(),
                    "rule 5: n{id} passes for whole, and is behind n{other}"
                );
            }
        }
    }

    fn is_healthy(&self, node: usize, partition: PartitionId) -> bool {
        let process = self.process(node);
        let report = process.engine.report(partition);
        problem(&report, process.findings.get(&partition)).is_none()
    }

    /// One `promote` that names every node must succeed, unless histories have really diverged.
    fn promote(&mut self, nodes: &[usize], partition: PartitionId) -> usize {
        let command = CommandKind::Promote(nodes[1..].to_vec());
        if let Err(cause) = self.run_to_end(nodes[0], command, partition) {
            let may_fail = self.exemptions.allow_divergence() || self.exemptions.has_changed_chain;
            // Nodes that all follow each other before any write never get an initial copy.
            let is_empty = |&id: &usize| self.held(id, partition).all().is_empty();
            assert!(
                may_fail || nodes.iter().all(is_empty),
                "rule 6: no node can be promoted: {cause}"
            );
            let node = self.rng.pick(nodes);
            let forced = self.run_to_end(node, CommandKind::ForcePromote, partition);
            assert_eq!(forced, Ok(()), "rule 6: a forced promotion is refused");
            return node;
        }
        let active = self.active_nodes(partition);
        assert_eq!(active.len(), 1, "rule 3: {active:?} are left active");
        active[0]
    }

    fn rejoin(&mut self, nodes: &[usize], active: usize, partition: PartitionId) {
        for &id in nodes.iter().filter(|&&id| id != active) {
            let mut follow =
                |mode| self.run_to_end(id, CommandKind::Follow(active, mode), partition);
            if follow(FollowMode::WhereActive).is_err() {
                let demoted = follow(FollowMode::AcceptingLoss);
                assert_eq!(demoted, Ok(()), "rule 6: n{id} cannot be demoted");
            }
        }
        self.run_periodic_work();
    }

    fn check_converged(&mut self, nodes: &[usize], partition: PartitionId) {
        let active = self.active_nodes(partition);
        let [active] = active[..] else {
            panic!("rule 6: p{partition} is active on {active:?}");
        };
        self.check_holds_all(active, partition, "ends");
        let values = |id: usize| self.held(id, partition).values;
        for &id in nodes {
            assert_eq!(
                values(id),
                values(active),
                "rule 6: n{id} has not caught up"
            );
            let [own, given] = [id, active].map(|id| &self.info(id, partition).unwrap().topology);
            assert_eq!(own, given, "rule 3: n{id} has another chain");
            let is_healthy = self.is_healthy(id, partition);
            assert!(is_healthy, "rule 6: n{id} is not healthy again");
        }
    }

    /// A move is cut somewhere, by the operator or by a crash of either side, and is run again.
    fn move_with_a_cut(&mut self, nodes: &[usize]) {
        let source = self.active_nodes(0)[0];
        let others = Vec::from_iter(nodes.iter().copied().filter(|&id| id != source));
        let destination = self.rng.pick(&others);
        self.set_topology(source, nodes);
        self.write(0, true);
        self.settle();
        let status = self.launch(destination, CommandKind::MoveFrom(source), Some(0));
        for _ in 0..self.rng.below(200) {
            self.run_one_task();
        }
        let was_cut = status.take().is_none();
        self.commands.clear();
        match self.rng.below(4) {
            0 => self.drop_links(|_| true),
            crashed @ (1 | 2) => {
                let id = [source, destination][crashed - 1];
                self.crash(id);
                self.start(id, None);
            }
            _ => {}
        }
        self.settle();
        let moved = self.run_to_end(destination, CommandKind::MoveFrom(source), 0);
        assert_eq!(moved, Ok(()), "rule 6: a rerun move does not finish");
        self.tracer.count_if(RarePath::MoveFinishedByRerun, was_cut);
        assert_eq!(self.role(destination, 0), Some(Role::Active));

        // The other replicas must follow, or this write gets no majority.
        match self.exemptions.has_replaced_dir {
            // A replica may have been sent to a clone's address, and must find its source again.
            true => self.run_periodic_work(),
            false => (0..NODES).for_each(|id| self.retry(id)),
        }
        self.write(0, true);
        self.settle();
        (0..NODES).for_each(|id| self.retry(id));
        self.settle();
        let is_acknowledged = self.writes.last().unwrap().is_acknowledged;
        assert!(is_acknowledged, "rule 6: a write hangs after a move");
        self.check_converged(nodes, 0);
    }
}
