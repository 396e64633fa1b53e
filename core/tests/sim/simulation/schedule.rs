//! Who runs next. A party is run only if it has been woken or has input, and is not stalled.

use std::time::Duration;

use super::World;
use super::link::Part;
use super::network::Route;
use super::node::NodeId;
use super::report::trace;
use super::session::Session;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Party {
    Background(NodeId),
    Link(Route, Part),
    Reader(usize),
    Client,
    Waiter(usize),
}

impl World<'_, '_> {
    /// Returns false if nobody could run.
    pub(super) fn run_someone(&mut self) -> bool {
        let mut ready = std::mem::take(&mut self.ready);
        ready.clear();
        self.list_ready(&mut ready);
        ready.retain(|party| self.stalls.iter().all(|(stalled, _)| stalled != party));
        let chosen = (!ready.is_empty()).then(|| self.dice.pick(&ready));
        self.ready = ready;
        match chosen {
            Some(Party::Background(id)) => _ = self.step(id),
            Some(Party::Link(route, part)) => _ = self.run_link(route, part),
            Some(Party::Reader(index)) => _ = self.poll_reader(index),
            Some(Party::Waiter(index)) => self.poll_waiter(index),
            Some(Party::Client) => _ = self.run_client(),
            None => return false,
        }
        self.audit_roles();
        true
    }

    fn list_ready(&self, ready: &mut Vec<Party>) {
        for (id, node) in self.nodes.iter().enumerate() {
            if node
                .process
                .as_ref()
                .is_some_and(|process| !process.is_idle)
            {
                ready.push(Party::Background(id));
            }
        }
        for (&route, link) in &self.links {
            for part in Part::ALL {
                if link.is_ready(part) {
                    ready.push(Party::Link(route, part));
                }
            }
        }
        for (index, reader) in self.readers.iter().enumerate() {
            if reader.is_ready() {
                ready.push(Party::Reader(index));
            }
        }
        if self.client.session.as_ref().is_some_and(Session::is_ready) {
            ready.push(Party::Client);
        }
        for (index, waiter) in self.sync_writes.waiters.iter().enumerate() {
            if waiter.bell.has_rung() {
                ready.push(Party::Waiter(index));
            }
        }
    }

    /// Moves the clock, and wakes those whose deadlines have come.
    pub(super) fn pass(&mut self, time: Duration) {
        trace!(self.report, "{time:?} pass");
        self.now += time;
        for node in &mut self.nodes {
            node.rouse_if_due(self.now);
        }
        for link in self.links.values() {
            link.ring_if_due(self.now);
        }
    }
}
