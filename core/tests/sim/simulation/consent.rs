//! Makes a replica accept the loss of changes that its source lacks. A replica never discards them
//! without consent, so the coordinator runs the real `follow` command after a lossy failover.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use seqfeed::cluster::commands::{
    FollowMode, NodeReports, RoleSteps, Transport, TransportError, follow,
};
use seqfeed::{Engine, PartitionId, RoleError};

use super::World;
use super::audit::Cause;
use super::network::Route;
use super::node::{NAMES, NodeId};
use super::tracer::{RarePath, trace};

/// A transport between a replica and a source, both of which reply at once.
struct DirectTransport<'a> {
    replica: (NodeId, &'a Engine),
    source: (NodeId, &'a Engine),
}

impl DirectTransport<'_> {
    fn at(&self, address: Option<&str>) -> (NodeId, &Engine) {
        address.map_or(self.replica, |_| self.source)
    }
}

impl Transport for DirectTransport<'_> {
    fn own_address(&self) -> Option<&str> {
        None
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> Vec<Result<NodeReports, TransportError>> {
        let answer = |&address: &Option<&str>| {
            let (id, engine) = self.at(address);
            Ok(NodeReports {
                name: NAMES[id].to_owned(),
                reports: partitions.iter().map(|&id| engine.report(id)).collect(),
            })
        };
        nodes.iter().map(answer).collect()
    }

    async fn apply(
        &self,
        node: Option<&str>,
        steps: RoleSteps,
    ) -> Result<Vec<Result<(), RoleError>>, TransportError> {
        Ok(self.at(node).1.take_steps(steps))
    }

    async fn take_over(&self, _: &[PartitionId]) -> Option<String> {
        unreachable!("following moves nothing")
    }
}

impl World<'_, '_> {
    /// Lets a replica that has refused its source discard whatever the active copy lacks. A source
    /// that is itself a replica is used for the comparison only once it has caught up.
    pub(super) fn accept_loss(&mut self, route: Route, partition: PartitionId) {
        let (id, active) = (route.replica, self.plan(partition).active);
        let tip = |id: NodeId| {
            let info = self.nodes[id].info(partition)?;
            Some((&info.failover_log, info.high_seqno))
        };
        let source = match tip(route.source) == tip(active) {
            true => route.source,
            false => active,
        };
        let [Some(replica), Some(engine)] = [id, source].map(|id| self.nodes[id].engine()) else {
            return;
        };
        let transport = DirectTransport {
            replica: (id, replica),
            source: (source, engine),
        };
        let partitions = [partition];
        let command = follow(
            &transport,
            NAMES[source],
            &partitions,
            FollowMode::AcceptingLoss,
        );
        let context = &mut Context::from_waker(Waker::noop());
        let Poll::Ready(outcome) = pin!(command).poll(context) else {
            unreachable!("the pair never waits");
        };
        trace!(self.tracer, "n{id} p{partition} consents: {outcome:?}");
        self.tracer
            .count_if(RarePath::ConsentGiven, outcome.is_ok());
        self.audit(id, Cause::Admin);
    }
}
