//! Connects the operator's nodes with the shared [`Network`], and checks the streams that start.

use std::time::Instant;

use seqfeed::dcp::ConsumerEvent;
use seqfeed::dcp::StreamFailure::Guard;
use seqfeed::{PartitionId, RoleError};

use super::tracer::{RarePath, trace};
use super::{SimRng, World};
use crate::common::links::{Link, Links, Network, Route};
use crate::common::nodes::node_at;

impl Network for World<'_> {
    fn parts(&mut self) -> (&mut Links, &mut SimRng<'static>, Instant) {
        (&mut self.links, &mut self.rng, self.now)
    }

    fn partitions(&self) -> u16 {
        self.partitions
    }

    fn source_of(&self, replica: usize, partition: PartitionId) -> Option<usize> {
        let process = self.nodes[replica].process.as_ref()?;
        process.engine.report(partition).source().map(node_at)
    }

    fn connect(&mut self, route @ (replica, source): Route) {
        let names = [replica, source].map(|id| self.nodes[id].dir.name);
        if self.can_reach(replica, source) && self.is_serving(source) && names[0] != names[1] {
            let engines =
                [replica, source].map(|id| &self.nodes[id].process.as_ref().unwrap().engine);
            let link = Link::new(&mut self.rng, route, names, engines);
            self.links.insert(route, link);
            self.record_source(route);
        }
    }

    fn on_event(&mut self, route @ (replica, source): Route, event: &ConsumerEvent) {
        trace!(self.tracer, "n{replica}<n{source}: {event:?}");
        match *event {
            ConsumerEvent::StreamStarted { partition, .. }
                if self.links[&route].streaming.contains(&partition) =>
            {
                let authored = &mut self.nodes[replica].dir.authored;
                authored.retain(|&id| self.writes[id].partition != partition);
                self.check_unique_name(route);
            }
            ConsumerEvent::StreamFailed {
                cause: Guard(ref cause),
                ..
            } => match cause {
                RoleError::DurableWrites => self.tracer.count(RarePath::KeptDurableWrites),
                RoleError::Unrelated => self.tracer.count(RarePath::RefusedUnrelated),
                RoleError::NameInUse => self.tracer.count(RarePath::NameRefused),
                _ => {}
            },
            _ => {}
        }
    }

    fn wake_engine(&mut self, node: usize) {
        (self.nodes[node].process.iter_mut()).for_each(|process| process.is_idle = false);
    }
}

impl World<'_> {
    /// A clone must not acknowledge for the replica that it was copied from.
    fn check_unique_name(&self, (replica, source): Route) {
        let name = self.nodes[replica].dir.name;
        let namesakes = self.links.iter().filter(|&(&(other, to), link)| {
            to == source && self.nodes[other].dir.name == name && !link.streaming.is_empty()
        });
        let count = namesakes.count();
        assert_eq!(count, 1, "rule 1: two replicas stream as {name}");
    }
}
