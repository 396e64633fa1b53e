//! How the coordinator accepts a loss that it has caused, which no replica takes unasked.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use seqfeed::cluster::commands::{Answer, Failure, Follow, Steps, Transport, follow};
use seqfeed::{Engine, PartitionId, RoleError};

use super::World;
use super::audit::Cause;
use super::network::Route;
use super::node::{NAMES, NodeId};
use super::report::{Path, trace};

/// A replica and a source, each of which answers at once.
struct Pair<'a> {
    replica: (NodeId, &'a Engine),
    source: (NodeId, &'a Engine),
}

impl Pair<'_> {
    fn at(&self, address: Option<&str>) -> (NodeId, &Engine) {
        address.map_or(self.replica, |_| self.source)
    }
}

impl Transport for Pair<'_> {
    fn own_address(&self) -> Option<&str> {
        None
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> Vec<Result<Answer, Failure>> {
        let answer = |&address: &Option<&str>| {
            let (id, engine) = self.at(address);
            Ok(Answer {
                name: NAMES[id].to_owned(),
                reports: partitions.iter().map(|&id| engine.report(id)).collect(),
            })
        };
        nodes.iter().map(answer).collect()
    }

    async fn apply(
        &self,
        node: Option<&str>,
        steps: Steps,
    ) -> Result<Vec<Result<(), RoleError>>, Failure> {
        Ok(self.at(node).1.take_steps(steps))
    }

    async fn take_over(&self, _: &[PartitionId]) -> Option<String> {
        unreachable!("following moves nothing")
    }
}

impl World<'_, '_> {
    /// Lets a replica that has refused its source give up whatever the active copy lacks. A source
    /// that is a replica too stands for that copy only once it has caught up.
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
        let pair = Pair {
            replica: (id, replica),
            source: (source, engine),
        };
        let partitions = [partition];
        let Poll::Ready(outcome) = pin!(follow(
            &pair,
            NAMES[source],
            &partitions,
            Follow::AcceptingLoss
        ))
        .poll(&mut Context::from_waker(Waker::noop())) else {
            unreachable!("the pair never waits");
        };
        trace!(
            self.report,
            "n{id} p{partition} accepts a loss: {outcome:?}"
        );
        self.report.count_if(Path::ConsentGiven, outcome.is_ok());
        self.audit(id, Cause::Admin);
    }
}
