//! The scheduler of the cluster's simulation. It runs one random task at a time. The nodes' timers
//! fire mostly when no task can run.

use seqfeed::cluster::coordinator::{Duty, Progress};

use super::World;
use super::jobs::JobKind;
use super::tracer::RarePath;
use crate::common::links::{Network, Route};

/// A part of a node, which can be slow or stalled by itself.
#[derive(Clone, Copy, Debug)]
pub(super) enum Part {
    Duties,
    /// The node's answers to other nodes and to clients.
    Requests,
    Links,
    Engine,
    Watch,
    Lease,
    /// The calls that the node has sent. They can be slow, and never stall.
    Calls,
}

impl Part {
    pub const FROZEN: u8 = !(1 << Self::Calls as u8);

    pub fn bit(self) -> u8 {
        1 << self as u8
    }
}

#[derive(Clone, Copy)]
enum Task {
    Serve(usize),
    Poll(usize),
    Link(Route, bool),
    Run(Duty),
    Step,
    AskForStreams,
    Watch,
    KeepLease,
}

impl World<'_> {
    /// Calls `offer` with each task that has something to do, its node and the part that runs it.
    fn ready_tasks(&self, mut offer: impl FnMut(Task, usize, Part)) {
        for (index, request) in self.requests.iter().enumerate() {
            let part = if request.is_local() {
                Part::Duties
            } else {
                Part::Calls
            };
            offer(Task::Serve(index), request.caller.node, part);
        }
        for (index, job) in self.jobs.iter().enumerate() {
            if job.caller.outbox.has_reply.get() {
                offer(Task::Poll(index), job.caller.node, Part::Duties);
            }
        }
        for (&route, link) in &self.links {
            for (at_source, node) in [(false, route.0), (true, route.1)] {
                if link.is_ready(at_source) {
                    offer(Task::Link(route, at_source), node, Part::Links);
                }
            }
        }
        for (id, node) in self.nodes.iter().enumerate() {
            let Some(process) = &node.process else {
                continue;
            };
            if !process.is_idle {
                offer(Task::Step, id, Part::Engine);
            }
            if process.has_started && process.wants_streams {
                offer(Task::AskForStreams, id, Part::Links);
            }
            if !process.has_started || node.is_manual {
                continue;
            }
            for (duty, state) in Duty::ALL.into_iter().zip(&process.duties) {
                if state.is_due && !state.is_running {
                    offer(Task::Run(duty), id, Part::Duties);
                }
            }
            if self.reaches_etcd(id) && self.is_snapshot_stale(id) {
                offer(Task::Watch, id, Part::Watch);
            }
            if self.reaches_etcd(id) && self.is_lease_due(id) {
                offer(Task::KeepLease, id, Part::Lease);
            }
        }
    }

    /// Runs up to `limit` tasks, until `is_done` holds or none is ready. Returns how many it has run.
    fn run_some_tasks(&mut self, limit: usize, is_done: &impl Fn(&Self) -> bool) -> usize {
        let mut tasks = Vec::with_capacity(32);
        for count in 0..limit {
            let mut total = 0;
            tasks.clear();
            self.ready_tasks(|task, id, part| {
                let node = &self.nodes[id];
                if !node.is_stalled(part) {
                    total += if node.slow & part.bit() == 0 { 32 } else { 1 };
                    tasks.push((total, task, id));
                }
            });
            if total == 0 || is_done(self) {
                return count;
            }
            let drawn = self.rng.below(total);
            let (_, task, node) = tasks[tasks.partition_point(|&(end, ..)| end <= drawn)];
            self.run_task(task, node);
        }
        limit
    }

    fn run_task(&mut self, task: Task, node: usize) {
        match task {
            Task::Serve(index) => {
                let request = self.requests.remove(index);
                self.serve(request);
            }
            Task::Poll(index) => self.poll_job(index),
            Task::Link(route, at_source) => _ = self.run_link(route, at_source),
            Task::Run(Duty::Lead) if self.may_stop(node) => {
                self.tracer.count(RarePath::Stopped);
                self.stop(node);
            }
            Task::Run(duty) => self.launch(node, JobKind::Duty(duty)),
            Task::Step => self.step(node),
            Task::AskForStreams => {
                self.nodes[node].process.as_mut().unwrap().wants_streams = false;
                self.ask_for_streams(node);
            }
            Task::Watch => self.take_snapshot(node),
            Task::KeepLease => self.keep_lease(node),
        }
    }

    /// Retries the node's streams and its waiting duties. The long timer is for all duties, and
    /// also ends the wait for a takeover.
    pub(super) fn fire_timers(&mut self, node: usize, is_long: bool) {
        let Some(process) = &mut self.nodes[node].process else {
            return;
        };
        process.wants_streams = true;
        for duty in &mut process.duties {
            duty.is_due |= is_long || duty.last == Progress::Waiting;
        }
        if is_long {
            self.time_out_takeovers(node);
        }
    }

    /// Runs up to `limit` tasks, until `is_done` holds or the timers no longer change anything.
    /// Returns whether it has stopped for either of those.
    pub(super) fn run_until(&mut self, mut limit: usize, is_done: impl Fn(&Self) -> bool) -> bool {
        // How many rounds of timers have changed nothing.
        let (mut quiet_rounds, mut changes) = (0, None);
        loop {
            limit -= self.run_some_tasks(limit, &is_done);
            quiet_rounds = match changes.replace(self.changes) == Some(self.changes) {
                true => quiet_rounds + 1,
                false => 0,
            };
            if limit == 0 || quiet_rounds == 2 || is_done(self) {
                return limit > 0;
            }
            (0..self.nodes.len()).for_each(|node| self.fire_timers(node, quiet_rounds == 1));
        }
    }

    /// Runs until nothing changes, with every fault healed. The limit is far above what a correct
    /// run needs, and turns a livelock into a failure.
    pub(super) fn settle(&mut self) {
        let limit = 30_000 * usize::from(self.layout.partitions);
        assert!(
            self.run_until(limit, |_| false),
            "rule 4: the work never ends"
        );
    }
}
