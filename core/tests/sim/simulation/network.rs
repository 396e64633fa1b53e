//! The simulated network: at most one link for each pair of a source and a replica. The coordinator
//! opens streams on the links, the scheduler runs them, and injected faults cut them.

use std::fmt;

use seqfeed::dcp::{Disconnect, StreamFailure};
use seqfeed::{PartitionId, Role};

use super::World;
use super::invariant::{broken, check};
use super::link::{Link, LinkTask, StreamKind};
use super::node::{NAMES, NODES, NodeId};
use super::tracer::{RarePath, trace};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    pub source: NodeId,
    pub replica: NodeId,
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}>n{}", self.source, self.replica)
    }
}

impl Route {
    pub fn new(source: NodeId, replica: NodeId) -> Self {
        Self { source, replica }
    }

    fn touches(self, node: NodeId) -> bool {
        self.source == node || self.replica == node
    }
}

impl World<'_, '_> {
    pub(super) fn routes(&self) -> Vec<Route> {
        self.links.keys().copied().collect()
    }

    /// Runs one task of a link. Returns whether it did anything.
    pub(super) fn run_link(&mut self, route: Route, task: LinkTask) -> bool {
        let Some(link) = self.links.get_mut(&route) else {
            return false;
        };
        trace!(self.tracer, "{route:?} {task:?}");
        let node = match task {
            LinkTask::Consumer | LinkTask::ToConsumer => route.replica,
            LinkTask::Producer | LinkTask::ToProducer | LinkTask::Controller => route.source,
        };
        let device = self.nodes[route.replica].store.device();
        link.checker.may_replace_streams =
            device.has_reported_stale_rows || device.has_repaired_in_part;
        drop(device);
        let run = || link.run(task, self.now, self.rng, self.tracer);
        match self.nodes[node].without_store(run) {
            Ok(has_worked) => return has_worked,
            Err(Disconnect::Silent(_)) => {}
            // The link has already checked that this disconnect was required.
            Err(Disconnect::Refused { .. }) if task == LinkTask::ToProducer => {}
            Err(reason) => broken!(Snapshots, "two correct ends were disconnected: {reason}"),
        }
        self.cut(route);
        true
    }

    /// Connects the client to node `id`, and drops its previous connection.
    pub(super) fn connect_client(&mut self, id: NodeId) {
        if let Some(old) = self.client.connection.take() {
            self.nodes[old.node].without_store(|| drop(old));
        }
        if let Some(engine) = self.nodes[id].engine() {
            self.client
                .connect((id, engine), self.now, self.rng, self.tracer);
        }
    }

    /// Returns whether the client had anything to read.
    pub(super) fn run_client(&mut self) -> bool {
        let node = self
            .client
            .connection
            .as_ref()
            .map(|connection| connection.node);
        let run = || self.client.run(&self.model, self.now, self.tracer);
        node.is_some_and(|id| self.nodes[id].without_store(run))
    }

    /// Drops the link. Bytes in flight are lost, even in the middle of a frame.
    pub(super) fn cut(&mut self, route: Route) {
        let Some(link) = self.links.remove(&route) else {
            return;
        };
        trace!(self.tracer, "{route:?} is cut");
        for (partition, &stream) in (0..).zip(&link.streams) {
            let roles = [route.source, route.replica].map(|id| self.nodes[id].role(partition));
            if stream == Some(StreamKind::TakeOver) && roles[1] != Some(Role::Active) {
                self.tracer.count(RarePath::TakeoverCut);
                self.tracer
                    .count_if(RarePath::TakeoverCutFenced, roles[0] == Some(Role::Dead));
            }
        }
        self.nodes[route.replica].without_store(|| drop(link));
        self.nodes[route.source].wake();
    }

    pub(super) fn cut_links_of(&mut self, id: NodeId) {
        for route in self.routes().into_iter().filter(|route| route.touches(id)) {
            self.cut(route);
        }
    }

    /// Checks that each link reports that the node's engine has closed, and then cuts it.
    pub(super) fn drain_links_of(&mut self, id: NodeId) {
        for (route, link) in self.links.iter_mut().filter(|(route, _)| route.touches(id)) {
            let end = match route.source == id {
                true => LinkTask::Producer,
                false => LinkTask::Consumer,
            };
            let outcome = link.run(end, self.now, self.rng, self.tracer);
            let is_closed = outcome == Err(Disconnect::EngineClosed);
            check!(Teardown, is_closed, "a closed {end:?} returns {outcome:?}");
        }
        self.cut_links_of(id);
    }

    pub(super) fn close_stream(&mut self, route: Route, partition: PartitionId) {
        let Some(link) = self.links.get_mut(&route) else {
            return;
        };
        trace!(self.tracer, "{route:?} closes p{partition}");
        match self.rng.one_in(2) {
            true => link.close_from_outside(partition, self.now),
            false => link.close(partition),
        }
    }

    /// Opens this stream, replacing any other of the replica's. Returns false if it was open
    /// already.
    pub(super) fn ensure_stream(
        &mut self,
        route: Route,
        partition: PartitionId,
        kind: StreamKind,
    ) -> bool {
        let (source, replica) = (&self.nodes[route.source], &self.nodes[route.replica]);
        let (Some(source), Some(replica)) = (source.engine(), replica.engine()) else {
            return false;
        };
        let connect = || Link::connect(source, replica, NAMES[route.replica], self.rng);
        let link = self.links.entry(route).or_insert_with(connect);
        if link.streams[usize::from(partition)] == Some(kind) {
            return false;
        }
        if std::mem::take(&mut link.needs_consent[usize::from(partition)]) {
            self.accept_loss(route, partition);
        }
        if let Err(StreamFailure::HasAStream) = self.add_stream(route, partition, kind) {
            (0..NODES).for_each(|source| self.close_stream(Route { source, ..route }, partition));
            let added = self.add_stream(route, partition, kind);
            let is_free = !matches!(added, Err(StreamFailure::HasAStream));
            check!(Roles, is_free, "a closed stream holds p{partition}");
        }
        true
    }

    fn add_stream(
        &mut self,
        route: Route,
        partition: PartitionId,
        kind: StreamKind,
    ) -> Result<(), StreamFailure> {
        // Flush the consumer, so that the checker cannot mistake an earlier request for this
        // stream's.
        self.run_link(route, LinkTask::Consumer);
        let Some(link) = self.links.get_mut(&route) else {
            return Ok(());
        };
        let added = link.add(partition, kind);
        trace!(self.tracer, "{route:?} p{partition} {kind:?}: {added:?}");
        added
    }
}
