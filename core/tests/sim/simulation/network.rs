//! The links between the nodes: making them, running them and cutting them.

use seqfeed::dcp::{Disconnect, StreamFailure};
use seqfeed::{PartitionId, Role};

use super::World;
use super::invariant::{broken, check};
use super::link::{Link, Part, Purpose};
use super::node::{NAMES, NODES, NodeId};
use super::report::{Path, trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    pub source: NodeId,
    pub replica: NodeId,
}

impl Route {
    fn touches(self, node: NodeId) -> bool {
        self.source == node || self.replica == node
    }
}

impl World<'_, '_> {
    pub(super) fn routes(&self) -> Vec<Route> {
        self.links.keys().copied().collect()
    }

    /// Returns whether the part did anything.
    pub(super) fn run_link(&mut self, route: Route, part: Part) -> bool {
        let Some(link) = self.links.get_mut(&route) else {
            return false;
        };
        trace!(self.report, "n{}>n{} {part:?}", route.source, route.replica);
        let node = match part {
            Part::Consumer | Part::ToConsumer => route.replica,
            Part::Producer | Part::ToProducer | Part::Controller => route.source,
        };
        let run = || link.run(part, self.now, self.dice, self.report);
        match self.nodes[node].without_the_store(run) {
            Ok(has_worked) => return has_worked,
            Err(Disconnect::Silent(_)) => {}
            // The link has checked that this one was due.
            Err(Disconnect::Refused { .. }) if part == Part::ToProducer => {}
            Err(reason) => broken!(Snapshots, "two sound ends were disconnected: {reason}"),
        }
        self.cut(route);
        true
    }

    /// In place of any connection that it has.
    pub(super) fn connect_client(&mut self, id: NodeId) {
        if let Some(old) = self.client.session.take() {
            self.nodes[old.node].without_the_store(|| drop(old));
        }
        if let Some(engine) = self.nodes[id].engine() {
            self.client
                .connect((id, engine), self.now, self.dice, self.report);
        }
    }

    /// Returns whether it had anything to read.
    pub(super) fn run_client(&mut self) -> bool {
        let node = self.client.session.as_ref().map(|session| session.node);
        let run = || self.client.run(&self.model, self.now, self.report);
        node.is_some_and(|id| self.nodes[id].without_the_store(run))
    }

    /// Whatever was on its way is lost, even part of a frame.
    pub(super) fn cut(&mut self, route: Route) {
        let Some(link) = self.links.remove(&route) else {
            return;
        };
        trace!(self.report, "n{}>n{} is cut", route.source, route.replica);
        for (partition, &stream) in (0..).zip(&link.streams) {
            let roles = [route.source, route.replica].map(|id| self.nodes[id].role(partition));
            if stream == Some(Purpose::TakeOver) && roles[1] != Some(Role::Active) {
                self.report.count(Path::TakeoverCut);
                self.report
                    .count_if(Path::TakeoverCutFenced, roles[0] == Some(Role::Dead));
            }
        }
        self.nodes[route.replica].without_the_store(|| drop(link));
        self.nodes[route.source].rouse();
    }

    pub(super) fn cut_links_of(&mut self, id: NodeId) {
        for route in self.routes().into_iter().filter(|route| route.touches(id)) {
            self.cut(route);
        }
    }

    /// The node's engine has closed.
    pub(super) fn drain_links_of(&mut self, id: NodeId) {
        for (route, link) in self.links.iter_mut().filter(|(route, _)| route.touches(id)) {
            let end = if route.source == id {
                Part::Producer
            } else {
                Part::Consumer
            };
            let outcome = link.run(end, self.now, self.dice, self.report);
            let has_heard = outcome == Err(Disconnect::EngineClosed);
            check!(
                Teardown,
                has_heard,
                "after a close, a {end:?} gives {outcome:?}"
            );
        }
        self.cut_links_of(id);
    }

    pub(super) fn close_stream(&mut self, route: Route, partition: PartitionId) {
        let Some(link) = self.links.get_mut(&route) else {
            return;
        };
        trace!(
            self.report,
            "n{}>n{} closes p{partition}", route.source, route.replica
        );
        match self.dice.one_in(2) {
            true => link.close_from_outside(partition, self.now),
            false => link.close(partition),
        }
    }

    /// Gives the replica this stream in place of any other. Returns false if it had it already.
    pub(super) fn ensure_stream(
        &mut self,
        route: Route,
        partition: PartitionId,
        purpose: Purpose,
    ) -> bool {
        let (source, replica) = (&self.nodes[route.source], &self.nodes[route.replica]);
        let (Some(source), Some(replica)) = (source.engine(), replica.engine()) else {
            return false;
        };
        let connect = || Link::connect(source, replica, NAMES[route.replica], self.dice);
        let link = self.links.entry(route).or_insert_with(connect);
        if link.streams[usize::from(partition)] == Some(purpose) {
            return false;
        }
        if std::mem::take(&mut link.needs_consent[usize::from(partition)]) {
            self.accept_loss(route, partition);
        }
        if let Err(StreamFailure::HasAStream) = self.add_stream(route, partition, purpose) {
            (0..NODES).for_each(|source| self.close_stream(Route { source, ..route }, partition));
            let added = self.add_stream(route, partition, purpose);
            let is_free = !matches!(added, Err(StreamFailure::HasAStream));
            check!(
                Roles,
                is_free,
                "p{partition} is held by a stream that was closed"
            );
        }
        true
    }

    fn add_stream(
        &mut self,
        route: Route,
        partition: PartitionId,
        purpose: Purpose,
    ) -> Result<(), StreamFailure> {
        // So that the tap does not take an earlier stream's request for this one's.
        self.run_link(route, Part::Consumer);
        let Some(link) = self.links.get_mut(&route) else {
            return Ok(());
        };
        let added = link.add(partition, purpose);
        trace!(
            self.report,
            "n{}>n{} adds p{partition} to {purpose:?}: {added:?}", route.source, route.replica
        );
        added
    }
}
