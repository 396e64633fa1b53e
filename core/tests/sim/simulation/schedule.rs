//! The scheduler and the simulated clock. The scheduler picks at random among the tasks that have
//! been woken or have input, and are not stalled.

use std::time::Duration;

use super::World;
use super::connection::Connection;
use super::link::LinkTask;
use super::network::Route;
use super::node::NodeId;
use super::tracer::trace;

/// Something that would have its own thread or async task in a real program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    Background(NodeId),
    Link(Route, LinkTask),
    Reader(usize),
    Client,
    Waiter(usize),
}

impl World<'_, '_> {
    /// Runs one turn of a random ready task. Returns false if no task is ready.
    pub(super) fn run_one_task(&mut self) -> bool {
        let mut ready = std::mem::take(&mut self.ready);
        ready.clear();
        self.list_ready(&mut ready);
        ready.retain(|task| self.stalls.iter().all(|(stalled, _)| stalled != task));
        let chosen = (!ready.is_empty()).then(|| self.rng.pick(&ready));
        self.ready = ready;
        match chosen {
            Some(Task::Background(id)) => _ = self.step(id),
            Some(Task::Link(route, task)) => _ = self.run_link(route, task),
            Some(Task::Reader(index)) => _ = self.poll_reader(index),
            Some(Task::Waiter(index)) => self.poll_waiter(index),
            Some(Task::Client) => _ = self.run_client(),
            None => return false,
        }
        self.audit_roles();
        true
    }

    fn list_ready(&self, ready: &mut Vec<Task>) {
        for (id, node) in self.nodes.iter().enumerate() {
            if node.process.as_ref().is_some_and(|p| !p.is_idle) {
                ready.push(Task::Background(id));
            }
        }
        for (&route, link) in &self.links {
            for task in LinkTask::ALL {
                if link.is_ready(task) {
                    ready.push(Task::Link(route, task));
                }
            }
        }
        for (index, reader) in self.readers.iter().enumerate() {
            if reader.is_ready() {
                ready.push(Task::Reader(index));
            }
        }
        if self
            .client
            .connection
            .as_ref()
            .is_some_and(Connection::is_ready)
        {
            ready.push(Task::Client);
        }
        for (index, waiter) in self.sync_writes.waiters.iter().enumerate() {
            if waiter.waker.is_woken() {
                ready.push(Task::Waiter(index));
            }
        }
    }

    /// Advances the clock, and wakes the tasks whose deadlines have passed.
    pub(super) fn advance_clock(&mut self, time: Duration) {
        trace!(self.tracer, "{time:?} pass");
        self.now += time;
        for node in &mut self.nodes {
            node.wake_if_due(self.now);
        }
        for link in self.links.values() {
            link.wake_if_due(self.now);
        }
    }
}
