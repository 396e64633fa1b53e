//! The convergence phase, which ends a run.
//!
//! 4. Once every fault is healed, the cluster settles. The operator acts only where a node's health
//!    says so, and each such need must be explained by a lost store, node or etcd, or by what the
//!    operator has done.
//! 5. Writes go on after one node of a full chain of three or four is lost for good.

use seqfeed::PartitionId;
use seqfeed::cluster::coordinator::{ClusterProblem, MemberState, Progress, Standby};

use super::World;
use super::jobs::JobKind;
use super::rules::nodes_of;
use super::tracer::{RarePath, trace};
use crate::common::disk::Disk;

/// No run needs its operator more often than this.
const MAX_REPAIRS: usize = 20;

impl World<'_> {
    pub(super) fn converge(&mut self) {
        trace!(self.tracer, "== convergence");
        self.etcd.is_down = false;
        for node in 0..self.nodes.len() {
            self.heal(node);
            self.nodes[node].slow = 0;
        }
        self.requests.append(&mut self.delayed);
        self.restore_service();
        let chain = self.chain_of(0);
        match self.rng.below(4) {
            0 | 1 if chain.len() >= 3 => {
                let node = self.rng.pick(&chain);
                trace!(self.tracer, "== n{node} is lost for good");
                self.lose(node);
                self.pass_time();
                self.settle();
                self.check_writes_go_on("rule 5");
                self.tracer.count(RarePath::SurvivedLoss);
            }
            2 if chain.len() >= 2 => self.check_graceful_stop(chain[0]),
            _ => {}
        }
    }

    fn restore_service(&mut self) {
        for round in 0..MAX_REPAIRS {
            // A node that has stopped is started again, and one that cannot hand over gives up.
            for node in self.nodes_where(|node| self.nodes[node].exists) {
                if (self.nodes[node].process.as_ref()).is_some_and(|it| it.is_stopping) {
                    self.stop(node);
                }
                if self.nodes[node].process.is_none() {
                    self.start(node);
                }
            }
            self.expire_leases();
            self.settle();
            if !self.repair(round) {
                return self.check_settled();
            }
            self.settle();
        }
        panic!("rule 4: the operator cannot restore the cluster");
    }

    fn chain_of(&self, partition: PartitionId) -> Vec<usize> {
        let map = self.etcd.map().expect("the cluster has formed");
        nodes_of(map, &map.assignments[usize::from(partition)].chain)
    }

    fn problems(&self, node: usize) -> Result<Vec<(PartitionId, ClusterProblem)>, Standby> {
        let process = self.process(node);
        let copies =
            Vec::from_iter((0..self.layout.partitions).map(|id| process.engine.report(id)));
        (process.shared.coordinator).problems(&*self.registry(node), &copies)
    }

    /// Does one thing that the cluster needs of its operator. Returns false if there is none.
    fn repair(&mut self, round: usize) -> bool {
        let up = self.nodes_where(|node| self.is_up(node));
        let health = Vec::from_iter(up.iter().map(|&node| (node, self.problems(node))));
        trace!(self.tracer, "== health: {health:?}");
        let on_standby = |why| {
            health
                .iter()
                .find(|(_, it)| it.as_ref().err() == Some(&why))
        };
        let has_problem = |is_it: fn(&ClusterProblem) -> bool| {
            let mut all = health
                .iter()
                .flat_map(|(node, it)| it.iter().flatten().map(move |it| (*node, it)));
            all.find(|(_, it)| is_it(&it.1))
                .map(|(node, it)| (node, it.0))
        };
        let members = Vec::from_iter(health.iter().filter(|it| it.1.is_ok()).map(|it| it.0));
        let with_state = |state| self.nodes_where(|node| self.state_of(node) == state);
        let gone = self.nodes_where(|node| {
            !self.nodes[node].exists
                && self
                    .state_of(node)
                    .is_some_and(|it| it != MemberState::Retired)
        });
        let (serving, retired) = (
            with_state(Some(MemberState::Serving)),
            with_state(Some(MemberState::Retired)),
        );
        let (draining, outside) = (with_state(Some(MemberState::Draining)), with_state(None));
        let exemptions = &self.exemptions;

        if exemptions.awaits_adoption {
            let node = self.rng.pick(&up);
            self.adopt(node, false);
            self.settle();
            self.adopt(node, true);
        } else if let Some(&(node, _)) = on_standby(Standby::NotAMember) {
            assert!(
                exemptions.has_restored || self.nodes[node].was_left_out,
                "rule 4: n{node} is no longer a member"
            );
            self.wipe(node, Disk::default());
        } else if let Some(&node) = gone.first() {
            match serving.len() > 1 && !members.is_empty() && self.rng.one_in(2) {
                true => self.request(members[0], JobKind::SetState(node, MemberState::Retired)),
                false => self.start(node),
            }
        } else if let Some((_, partition)) = has_problem(|it| {
            matches!(
                it,
                ClusterProblem::WaitingFor(_) | ClusterProblem::NoneQualifies
            )
        }) {
            let is_explained = exemptions.has_lost_a_store
                || self.histories[usize::from(partition)].has_unused_acceptance();
            assert!(
                is_explained,
                "rule 4: p{partition} has no active copy: {health:?}"
            );
            self.tracer.count(RarePath::Waited);
            self.request(members[round % members.len()], JobKind::AcceptLoss);
        } else if let Some(&node) = draining
            .first()
            .filter(|_| serving.len() < self.layout.copies.into())
        {
            self.request(node, JobKind::SetState(node, MemberState::Serving));
        } else if let Some(&node) = outside
            .iter()
            .find(|&&it| !self.is_up(it))
            .filter(|_| serving.len() < self.layout.copies.into())
        {
            self.start(node);
        } else if let Some(&node) = retired.iter().find(|&&node| self.is_up(node)) {
            self.lose(node);
        } else if let Some(node) = self.keeper_of_lost_writes() {
            assert!(
                exemptions.has_restored || exemptions.has_lost_terms,
                "rule 4: n{node} has writes that the active copy lacks"
            );
            assert_ne!(
                self.problems(node),
                Ok(Vec::new()),
                "rule 4: n{node} does not show that"
            );
            self.wipe(node, Disk::default());
        } else {
            return false;
        }
        true
    }

    /// Returns a node that keeps committed writes which the active copy lacks.
    fn keeper_of_lost_writes(&self) -> Option<usize> {
        (0..self.layout.partitions).find_map(|partition| {
            let values = |node: usize| self.nodes[node].disk.held(partition).values;
            let active = values(self.chain_of(partition)[0]);
            (0..self.nodes.len()).find(|&node| self.is_up(node) && !values(node).is_subset(&active))
        })
    }

    pub(super) fn check_settled(&mut self) {
        self.check_writes_go_on("rule 4");
        let up = self.nodes_where(|node| self.is_up(node));
        let serving = self.nodes_where(|node| self.state_of(node) == Some(MemberState::Serving));
        let mut shares = vec![(0, 0); self.nodes.len()];
        for partition in 0..self.layout.partitions {
            let chain = self.chain_of(partition);
            let active = self.nodes_where(|node| self.is_active(node, partition));
            assert_eq!(
                active,
                chain[..1],
                "rule 4: p{partition} is active on the wrong nodes"
            );
            assert_eq!(
                chain.len(),
                usize::from(self.layout.copies),
                "rule 4: a chain is not full"
            );
            let values = self.nodes[chain[0]].disk.held(partition).values;
            for &node in &up {
                let held = self.nodes[node].disk.held(partition).all();
                match chain.contains(&node) {
                    true => assert_eq!(held, values, "rule 4: n{node} differs in p{partition}"),
                    false => assert!(held.is_empty(), "rule 4: n{node} keeps p{partition}"),
                }
            }
            assert!(
                chain.iter().all(|it| serving.contains(it)),
                "rule 4: a drain has not ended"
            );
            shares[chain[0]].0 += 1;
            chain.iter().for_each(|&node| shares[node].1 += 1);
        }
        let shares = Vec::from_iter(serving.iter().map(|&node| shares[node]));
        let is_even = shares
            .iter()
            .all(|a| shares.iter().all(|b| a.0 <= b.0 + 1 && a.1 <= b.1 + 1));
        assert!(is_even, "rule 4: the shares are uneven: {shares:?}");
        for &node in &up {
            assert_eq!(
                self.problems(node),
                Ok(Vec::new()),
                "rule 4: n{node} is not healthy"
            );
            let process = self.process(node);
            let may_serve =
                (process.lease).is_some_and(|it| process.shared.coordinator.may_serve(it.id));
            assert!(may_serve, "rule 4: n{node} may not serve");
            let progress = process.duties.map(|it| it.last);
            assert_eq!(
                progress,
                [Progress::Settled; 4],
                "rule 4: a duty of n{node} still waits"
            );
        }
        let retired = self.nodes_where(|node| self.state_of(node) == Some(MemberState::Retired));
        assert!(
            retired.is_empty() && self.jobs.is_empty(),
            "rule 4: a retirement or a job never ends"
        );
    }

    /// Each partition must acknowledge a write, and have committed all that it ever acknowledged.
    pub(super) fn check_writes_go_on(&mut self, rule: &str) {
        let first = self.writes.len();
        (0..self.layout.partitions).for_each(|partition| self.write(partition, true));
        self.settle();
        for partition in 0..self.layout.partitions {
            let mut writes = self.writes[first..].iter();
            let is_acknowledged = writes.any(|it| it.partition == partition && it.is_acknowledged);
            assert!(
                is_acknowledged,
                "{rule}: p{partition} acknowledges no write"
            );
            let values = self.nodes[self.chain_of(partition)[0]]
                .disk
                .held(partition)
                .values;
            let missing = Vec::from_iter(
                self.durable_writes(partition)
                    .filter(|id| !values.contains(id)),
            );
            assert!(
                missing.is_empty(),
                "rule 1: p{partition} ends without the acknowledged {missing:?}"
            );
        }
    }

    /// A node that stops must first give each partition to another, so that none needs an election.
    fn check_graceful_stop(&mut self, node: usize) {
        trace!(self.tracer, "== n{node} is to stop");
        self.nodes[node].process.as_mut().unwrap().is_stopping = true;
        self.settle();
        assert!(
            !self.is_up(node),
            "rule 4: n{node} never finishes its handover"
        );
        for partition in 0..self.layout.partitions {
            let active = self.nodes_where(|node| self.is_active(node, partition));
            assert_eq!(
                active.len(),
                1,
                "rule 4: n{node} has not handed p{partition} over"
            );
        }
    }
}
