//! Runs the coordinator's duties and an operator's requests as futures, each on one node. A job
//! advances only when the scheduler serves its requests, so jobs interleave with each other and
//! with faults.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use seqfeed::cluster::commands::{self, FollowMode};
use seqfeed::cluster::coordinator::{Duty, MemberState, Progress, RequestError};

use super::World;
use super::tracer::{RarePath, trace};
use super::transport::{Caller, Request};
use crate::common::nodes::{address_of, name_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobKind {
    Start,
    /// The start of a node with no coordinator, which follows node 0.
    StartManually,
    Duty(Duty),
    SetState(usize, MemberState),
    AcceptLoss,
    Adopt {
        accepts_loss: bool,
    },
}

type JobResult = Result<Progress, RequestError>;

pub(super) struct Job {
    pub caller: Rc<Caller>,
    future: Pin<Box<dyn Future<Output = JobResult>>>,
}

/// What a node's task for one duty remembers between runs.
#[derive(Clone, Copy)]
pub(super) struct DutyState {
    pub is_due: bool,
    pub is_running: bool,
    pub last: Progress,
}

async fn run(caller: Rc<Caller>, partitions: u16) -> JobResult {
    let (node, coordinator) = (&*caller, &caller.shared.coordinator);
    let all = || Vec::from_iter(0..partitions);
    match caller.kind {
        JobKind::Duty(duty) => return Ok(coordinator.run(duty, node, node).await),
        JobKind::Start => commands::mark_new_replicas(node, &all()).await?,
        JobKind::StartManually => {
            let source = (caller.node != 0).then_some((address_of(0), FollowMode::ByDefault));
            commands::start(node, source, &all(), || {}).await?;
        }
        JobKind::SetState(of, state) => {
            coordinator
                .set_member_state(node, name_of(of), state)
                .await?
        }
        JobKind::AcceptLoss => drop(coordinator.accept_loss(node, node, &all()).await?),
        JobKind::Adopt { accepts_loss } => drop(coordinator.adopt(node, node, accepts_loss).await?),
    }
    Ok(Progress::Settled)
}

impl World<'_> {
    pub(super) fn launch(&mut self, node: usize, kind: JobKind) {
        let process = self.nodes[node].process.as_mut().unwrap();
        if let JobKind::Duty(duty) = kind {
            let state = &mut process.duties[duty as usize];
            (state.is_due, state.is_running) = (false, true);
        } else {
            trace!(self.tracer, "n{node} runs {kind:?}");
        }
        let caller = Caller::new(node, kind, &process.shared);
        let future = Box::pin(run(Rc::clone(&caller), self.layout.partitions));
        self.jobs.push(Job { caller, future });
        self.poll_job(self.jobs.len() - 1);
    }

    /// Polls a job, and queues its new requests.
    pub(super) fn poll_job(&mut self, index: usize) {
        let Job { caller, future } = &mut self.jobs[index];
        caller.outbox.has_reply.set(false);
        let polled = future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()));
        let caller = Rc::clone(caller);
        for (partition, term, to) in caller.permits.take() {
            (self.process(caller.node).engine).permit_takeover(partition, term, &to);
        }
        caller
            .take_requests()
            .for_each(|request| self.queue(request));
        if let Poll::Ready(outcome) = polled {
            self.jobs.remove(index);
            self.on_exit(&caller, outcome);
        }
        if caller.kind == JobKind::Duty(Duty::Conform) {
            self.check_serving(caller.node);
        }
    }

    fn queue(&mut self, request: Request) {
        self.remote_calls += u64::from(!request.is_local());
        let key = (request.caller.node, request.kind());
        match self.delays.iter().position(|&delay| delay == key) {
            Some(index) => {
                trace!(
                    self.tracer,
                    "n{} is delayed in {:?}: {:?}", key.0, request.caller.kind, key.1
                );
                self.delays.remove(index);
                self.delayed.push(request);
            }
            None => self.requests.push(request),
        }
    }

    fn on_exit(&mut self, &Caller { node, kind, .. }: &Caller, outcome: JobResult) {
        let process = self.nodes[node].process.as_mut().unwrap();
        match (kind, outcome) {
            (JobKind::Duty(duty), Ok(progress)) => {
                let state = &mut process.duties[duty as usize];
                (state.last, state.is_running) = (progress, false);
                state.is_due |= progress == Progress::Advanced;
            }
            (JobKind::Start | JobKind::StartManually, Ok(_)) => process.has_started = true,
            (JobKind::Start | JobKind::StartManually, Err(_)) => self.crash(node),
            (_, outcome) => trace!(self.tracer, "n{node} ends {kind:?}: {outcome:?}"),
        }
    }

    /// Drops one of the node's jobs, and a delayed one if there is any. What it has sent stays in flight.
    pub(super) fn drop_job(&mut self, node: usize) {
        let is_running = |&index: &usize| self.jobs[index].caller.node == node && self.is_up(node);
        let mut running = Vec::from_iter((0..self.jobs.len()).filter(is_running));
        let is_delayed = |&index: &usize| {
            (self.delayed.iter()).any(|it| Rc::ptr_eq(&it.caller, &self.jobs[index].caller))
        };
        if running.iter().any(is_delayed) {
            running.retain(is_delayed);
        }
        if running.is_empty() {
            return;
        }
        let kind = self.jobs.remove(self.rng.pick(&running)).caller.kind;
        trace!(self.tracer, "n{node} drops {kind:?}");
        if let JobKind::Duty(duty) = kind {
            let state = &mut self.nodes[node].process.as_mut().unwrap().duties[duty as usize];
            (state.is_due, state.is_running) = (true, false);
            self.tracer.count(RarePath::DutyDropped);
        }
    }

    /// Drops a crashed node's jobs. Their requests to etcd and to other nodes stay in flight.
    pub(super) fn drop_jobs_of(&mut self, node: usize) {
        self.jobs.retain(|job| job.caller.node != node);
        for requests in [&mut self.requests, &mut self.delayed] {
            requests.retain(|request| request.caller.node != node || !request.is_local());
        }
    }

    /// Makes the node give up waiting for its takeovers.
    pub(super) fn time_out_takeovers(&mut self, node: usize) {
        for Job { caller, .. } in self.jobs.iter().filter(|job| job.caller.node == node) {
            if caller.awaits_takeover.take() {
                trace!(self.tracer, "n{node} gives up a takeover");
                caller.outbox.has_reply.set(true);
            }
        }
    }
}
