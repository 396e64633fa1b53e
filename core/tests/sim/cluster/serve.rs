//! Serves the jobs' requests on the nodes and on etcd, or fails them.

use std::rc::Rc;

use seqfeed::cluster::RoleStep;
use seqfeed::cluster::commands::{NodeReports, RoleSteps, TransportError};
use seqfeed::cluster::coordinator::{ClusterMap, Snapshot};
use seqfeed::{Engine, RoleError};

use super::World;
use super::jobs::JobKind;
use super::schedule::Part;
use super::tracer::{RarePath, trace};
use super::transport::{Caller, EtcdCall, Message, Request, RequestKind};
use crate::common::links::Network;
use crate::common::nodes::name_of;
use crate::common::transport::Call;

impl World<'_> {
    pub(super) fn serve(&mut self, mut request: Request) {
        let caller = Rc::clone(&request.caller);
        let (is_running, is_reached) = match request.message {
            _ if request.is_local() => (true, true),
            Message::Node(target, _) => (self.is_up(target), self.can_reach(caller.node, target)),
            Message::Etcd(ref call) if self.is_against_the_manual(&caller, call) => (false, false),
            Message::Etcd(_) => {
                let is_lost = self.nodes[caller.node].has_lossy_etcd && self.rng.one_in(2);
                (
                    !self.etcd.is_down,
                    self.reaches_etcd(caller.node) && !is_lost,
                )
            }
        };
        if !is_reached {
            request.time_out();
            // The request may have got through all the same, or may do so much later.
            let has_effect = !matches!(request.kind(), RequestKind::Reports | RequestKind::Other);
            let is_frozen = |target: usize| self.nodes[target].is_stalled(Part::Requests);
            match (is_running && has_effect).then(|| self.rng.below(4)) {
                Some(0) if !matches!(request.message, Message::Node(to, _) if is_frozen(to)) => {}
                Some(1) => return self.delayed.push(request),
                _ => return,
            }
        }
        match request.message {
            Message::Node(target, call) => self.serve_on_node(&caller, target, call),
            Message::Etcd(call) => self.serve_on_etcd(&caller, call, is_reached),
        }
        // An adoption must decide on the snapshot that the operator has checked.
        let index = (self.jobs.iter()).position(|job| Rc::ptr_eq(&job.caller, &caller));
        if let Some(index) = index.filter(|_| matches!(caller.kind, JobKind::Adopt { .. })) {
            self.poll_job(index);
        }
    }

    fn serve_on_node(&mut self, caller: &Caller, node: usize, call: Call) {
        match call {
            Call::Reports(partitions, sender) => {
                let engine = &self.process(node).engine;
                let reports = partitions.iter().map(|&id| engine.report(id)).collect();
                let name = name_of(node).to_owned();
                sender.send(Ok(NodeReports { name, reports }));
            }
            Call::Apply(steps, sender) => {
                let outcomes = self.apply(caller, node, steps);
                let is_delivered = self.nodes[node].process.is_some();
                let silence = || TransportError::Silent("the power is off".to_owned());
                sender.send(is_delivered.then_some(outcomes).ok_or_else(silence));
            }
            Call::TakeOver(partition, sender) => {
                trace!(self.tracer, "n{node} p{partition} is told to take over");
                self.ask_for_stream(node, partition, Some(sender));
            }
        }
    }

    fn apply(
        &mut self,
        caller: &Caller,
        node: usize,
        steps: RoleSteps,
    ) -> Vec<Result<(), RoleError>> {
        let process = self.nodes[node].process.as_mut().unwrap();
        let reports =
            |engine: &Engine| Vec::from_iter(steps.iter().map(|step| engine.report(step.0)));
        let before = reports(&process.engine);
        let outcomes = process.engine.take_steps(steps.clone());
        self.changes += u64::from(reports(&process.engine) != before);
        for ((partition, _, step), outcome) in steps.iter().zip(&outcomes) {
            let by = (caller.node, caller.kind);
            trace!(
                self.tracer,
                "n{node} p{partition} takes {step:?} from {by:?}: {outcome:?}"
            );
            match step {
                RoleStep::Follow { consent, .. } => {
                    process.followed.insert(*partition);
                    process.wants_streams = true;
                    (self.tracer).count_if(
                        RarePath::PreparesGivenUp,
                        consent.is_some() && outcome.is_ok(),
                    );
                }
                // A step that failed in a power cut may still have been saved.
                RoleStep::Activate { .. }
                    if caller.kind == (JobKind::Adopt { accepts_loss: true }) =>
                {
                    let term = process.infos[usize::from(*partition)].term;
                    self.histories[usize::from(*partition)].accept_loss(term);
                }
                _ => {}
            }
        }
        let rewinds = std::mem::take(&mut self.nodes[node].disk.monitor().rewinds);
        rewinds.iter().for_each(|it| self.check_clearing(node, it));
        self.observe(node);
        outcomes
    }

    fn serve_on_etcd(&mut self, caller: &Caller, call: EtcdCall, is_answered: bool) {
        let is_waiting = (self.jobs.iter()).any(|job| std::ptr::eq(&*job.caller, caller));
        let has_swapped = (call.swap).is_some_and(|swap| self.swap(caller, &swap.0, &swap.1));
        (self.tracer).count_if(
            RarePath::SwapUnanswered,
            has_swapped && !(is_answered && is_waiting),
        );
        if is_answered && is_waiting {
            self.take_snapshot(caller.node);
            call.reply.send(Ok(has_swapped));
        }
    }

    fn swap(&mut self, caller: &Caller, read: &Snapshot, map: &ClusterMap) -> bool {
        let before = self.etcd.map().cloned();
        if !self.etcd.swap(read, map) {
            self.tracer.count(RarePath::SwapRefused);
            return false;
        }
        self.changes += 1;
        let members = map.members.iter().map(|(id, it)| (id, &it.name, it.state));
        trace!(
            self.tracer,
            "n{} swaps in {:?}: {:?}",
            caller.node,
            caller.kind,
            Vec::from_iter(members)
        );
        for (partition, assignment) in map.assignments.iter().enumerate() {
            if before
                .as_ref()
                .is_none_or(|old| old.assignments[partition] != *assignment)
            {
                trace!(self.tracer, "  p{partition} {assignment:?}");
            }
        }
        self.check_swap(caller.kind, before.as_ref(), map);
        true
    }
}
