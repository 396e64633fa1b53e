//! The end of every fault. The operator now does as the manual says, and that must bring the
//! cluster back: every command ends, and running one again finishes its work.

use std::iter::repeat;

use seqfeed::cluster::commands::Follow;
use seqfeed::cluster::problem;
use seqfeed::{PartitionId, Role, RoleError};

use super::World;
use super::commands::Kind;
use super::node::NODES;
use super::report::{Path, trace};
use super::rules::are_related;

/// Far more than any sound run needs. This only turns a livelock into a failure.
const MAX_TURNS: usize = 2000;

impl World<'_> {
    /// Runs everything until nothing has more to do.
    pub(super) fn settle(&mut self) {
        for _ in 0..MAX_TURNS {
            let mut has_worked = !self.requests.is_empty();
            while !self.requests.is_empty() {
                let request = self.requests.remove(self.dice.below(self.requests.len()));
                self.serve(request);
                self.poll_commands();
            }
            for route in Vec::from_iter(self.links.keys().copied()) {
                has_worked |= self.run_link(route, false) | self.run_link(route, true);
            }
            for id in 0..NODES {
                while self.step(id) {
                    has_worked = true;
                }
            }
            self.poll_commands();
            if !has_worked && self.requests.is_empty() {
                let stuck = Vec::from_iter(self.commands.iter().map(|it| &it.context.kind));
                let may_wait = !self.delayed.is_empty();
                return assert!(stuck.is_empty() || may_wait, "rule 6: {stuck:?} never ends");
            }
        }
        panic!("rule 6: the work never ends");
    }

    /// Lets each node do what it does by itself, for a few seconds.
    fn wait(&mut self) {
        for _ in 0..3 {
            (0..NODES).for_each(|id| self.retry(id));
            self.settle();
            (0..NODES).for_each(|id| self.watch(id));
            self.settle();
        }
    }

    fn run_to_end(
        &mut self,
        node: usize,
        kind: Kind,
        partition: PartitionId,
    ) -> Result<(), RoleError> {
        let ending = self.launch(node, kind, Some(partition));
        self.settle();
        ending.take().expect("it has settled")
    }

    pub(super) fn heal(&mut self) {
        trace!(self.report, "== healing");
        self.cuts.clear();
        self.requests.append(&mut self.delayed);
        for node in &self.nodes {
            let mut notes = node.folder.disk.notes();
            (notes.calls_left, notes.is_full) = (None, false);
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
        self.wait();
        (0..self.partitions).for_each(|partition| self.check_at_rest(partition));

        // A clone has served its purpose.
        self.crash(NODES - 1);
        let nodes = Vec::from_iter((0..NODES).filter(|&id| self.is_serving(id)));
        self.wait();
        for partition in 0..self.partitions {
            let active = self.promote(&nodes, partition);
            self.rejoin(&nodes, active, partition);
            self.check_converged(&nodes, partition);
        }
        self.move_with_a_cut(&nodes);
    }

    /// A replica that asks for a stream stops a source of an older term, with no review.
    fn check_terms_reach_sources(&mut self) {
        (0..NODES).for_each(|id| self.retry(id));
        self.settle();
        let routes = self.links.keys();
        for (&(replica, source), partition) in
            routes.flat_map(|it| repeat(it).zip(0..self.partitions))
        {
            let [here, there] = [replica, source].map(|id| self.info(id, partition).unwrap());
            let is_stale = self.source_of(replica, partition) == Some(source)
                && there.role == Some(Role::Active)
                && there.term < here.term
                && are_related(here, there);
            assert!(
                !is_stale || self.excuses.has_replaced_a_folder,
                "rule 3: n{source} stays active, though its replica n{replica} has a later term"
            );
        }
    }

    /// With every link mended, the nodes must have found each other, and must own up to the rest.
    fn check_at_rest(&self, partition: PartitionId) {
        let active = self.active_nodes(partition);
        if !self.excuses.allow_strangers() {
            assert!(
                active.len() <= 1,
                "rule 3: p{partition} stays active on {active:?}"
            );
            self.check_all_have_heard(partition, active.is_empty());
        }
        let values = |id: usize| self.nodes[id].folder.disk.held(partition).values;
        for id in (0..NODES).filter(|&id| self.is_serving(id) && self.is_healthy(id, partition)) {
            let is_level = active.iter().any(|&it| values(it) == values(id));
            assert!(
                is_level,
                "rule 5: n{id} is healthy, and is not level with an active copy"
            );
            let topology = self.info(id, partition).unwrap().topology.as_ref();
            let members = topology
                .filter(|_| active.contains(&id))
                .into_iter()
                .flat_map(|it| it.chains().flatten().flatten());
            for name in members.skip(1) {
                let streams = self.links.iter().any(|(&(replica, source), link)| {
                    source == id
                        && self.nodes[replica].folder.name == name
                        && link.streaming.contains(&partition)
                });
                assert!(
                    streams,
                    "rule 5: n{id} is healthy, and {name} does not follow it"
                );
            }
        }
    }

    /// No copy is active under a later term. With none active, each knows if another is ahead.
    fn check_all_have_heard(&self, partition: PartitionId, none_is_active: bool) {
        let copies = || (0..NODES).filter_map(|id| Some((id, self.info(id, partition)?)));
        for (id, info) in copies() {
            for (other, theirs) in copies().filter(|(_, it)| are_related(info, it)) {
                assert!(
                    info.role != Some(Role::Active) || theirs.term <= info.term,
                    "rule 3: n{id} stays active under the later term of n{other}"
                );
                let is_behind = theirs.failover_log[0] == info.failover_log[0]
                    && theirs.high_seqno > info.high_seqno;
                assert!(
                    !(is_behind && none_is_active && info.is_whole())
                        || self.excuses.allow_parted_histories(),
                    "rule 5: n{id} passes for whole, and is behind n{other}"
                );
            }
        }
    }

    fn is_healthy(&self, node: usize, partition: PartitionId) -> bool {
        let process = self.nodes[node].process.as_ref().unwrap();
        problem(
            &process.engine.report(partition),
            process.findings.get(&partition),
        )
        .is_none()
    }

    /// One command, given every node, must be enough unless histories have really parted.
    fn promote(&mut self, nodes: &[usize], partition: PartitionId) -> usize {
        let (others, accepts_loss) = (nodes[1..].to_vec(), false);
        if let Err(cause) = self.run_to_end(
            nodes[0],
            Kind::Promote {
                others,
                accepts_loss,
            },
            partition,
        ) {
            let it = &self.excuses;
            let may_have_parted = it.allow_parted_histories();
            // Nodes that have all been told to follow each other before any write have no first copy.
            let is_empty =
                |&id: &usize| self.nodes[id].folder.disk.held(partition).all().is_empty();
            assert!(
                may_have_parted || it.has_changed_a_chain || nodes.iter().all(is_empty),
                "rule 6: no node can be promoted: {cause}"
            );
            let (node, others, accepts_loss) = (self.dice.pick(nodes), Vec::new(), true);
            let forced = self.run_to_end(
                node,
                Kind::Promote {
                    others,
                    accepts_loss,
                },
                partition,
            );
            assert_eq!(
                forced,
                Ok(()),
                "rule 6: a promotion that accepts loss is refused"
            );
            return node;
        }
        let active = self.active_nodes(partition);
        assert_eq!(
            active.len(),
            1,
            "rule 3: a promotion leaves {active:?} active"
        );
        active[0]
    }

    fn rejoin(&mut self, nodes: &[usize], active: usize, partition: PartitionId) {
        for &id in nodes.iter().filter(|&&id| id != active) {
            if self
                .run_to_end(id, Kind::Follow(active, Follow::WhereActive), partition)
                .is_err()
            {
                let demoted =
                    self.run_to_end(id, Kind::Follow(active, Follow::AcceptingLoss), partition);
                assert_eq!(demoted, Ok(()), "rule 6: n{id} cannot be demoted");
            }
        }
        self.wait();
    }

    fn check_converged(&mut self, nodes: &[usize], partition: PartitionId) {
        let &[active] = &self.active_nodes(partition)[..] else {
            panic!(
                "rule 6: p{partition} is active on {:?}",
                self.active_nodes(partition)
            );
        };
        self.check_holds_all(active, partition, "ends");
        let values = |id: usize| self.nodes[id].folder.disk.held(partition).values;
        for &id in nodes {
            assert_eq!(
                values(id),
                values(active),
                "rule 6: n{id} has not caught up"
            );
            let [own, given] = [id, active].map(|id| &self.info(id, partition).unwrap().topology);
            assert_eq!(own, given, "rule 3: n{id} has another chain");
            assert!(
                self.is_healthy(id, partition),
                "rule 6: n{id} is not healthy again"
            );
        }
    }

    /// A move is cut somewhere, by the operator or by a crash of either side, and is run again.
    fn move_with_a_cut(&mut self, nodes: &[usize]) {
        let source = self.active_nodes(0)[0];
        let others = Vec::from_iter(nodes.iter().copied().filter(|&id| id != source));
        let destination = self.dice.pick(&others);
        self.set_topology(source, nodes);
        self.write(0, true);
        self.settle();
        let ending = self.launch(destination, Kind::MoveFrom(source), Some(0));
        for _ in 0..self.dice.below(200) {
            self.run_someone();
        }
        let was_cut = ending.take().is_none();
        self.commands.clear();
        match self.dice.below(4) {
            0 => self.drop_links(|_| true),
            crashed @ (1 | 2) => {
                let id = [source, destination][crashed - 1];
                self.crash(id);
                self.start(id, None);
            }
            _ => {}
        }
        self.settle();
        let moved = self.run_to_end(destination, Kind::MoveFrom(source), 0);
        assert_eq!(
            moved,
            Ok(()),
            "rule 6: a move that is run again does not finish"
        );
        self.report.count_if(Path::MoveFinishedByRerun, was_cut);
        assert_eq!(self.role(destination, 0), Some(Role::Active));

        // The other replicas must follow, or this write gets no majority.
        match self.excuses.has_replaced_a_folder {
            // One may have been sent to the address of a clone, and must find its way back.
            true => self.wait(),
            false => (0..NODES).for_each(|id| self.retry(id)),
        }
        self.write(0, true);
        self.settle();
        (0..NODES).for_each(|id| self.retry(id));
        self.settle();
        let last = self.writes.last().unwrap();
        assert!(
            last.is_acknowledged,
            "rule 6: a durable write hangs after a move"
        );
        self.check_converged(nodes, 0);
    }
}
