//! Connects the cluster's nodes with the shared [`Network`].

use std::time::Instant;

use seqfeed::PartitionId;
use seqfeed::dcp::ConsumerEvent;

use super::schedule::Part;
use super::tracer::trace;
use super::{SimRng, World};
use crate::common::links::{Link, Links, Network, Route};
use crate::common::nodes::{name_of, node_at};

impl Network for World<'_> {
    fn parts(&mut self) -> (&mut Links, &mut SimRng<'static>, Instant) {
        (&mut self.links, &mut self.rng, self.now)
    }

    fn partitions(&self) -> u16 {
        self.layout.partitions
    }

    fn source_of(&self, replica: usize, partition: PartitionId) -> Option<usize> {
        let process = self.nodes[replica].process.as_ref()?;
        let is_followed = self.follows_at_start || process.followed.contains(&partition);
        let report = is_followed.then(|| process.engine.report(partition))?;
        report.source().map(node_at)
    }

    fn connect(&mut self, route @ (replica, source): Route) {
        if replica != source && self.can_reach(replica, source) {
            let ends = [replica, source];
            let engines = ends.map(|id| &self.nodes[id].process.as_ref().unwrap().engine);
            let link = Link::new(&mut self.rng, route, ends.map(name_of), engines);
            self.links.insert(route, link);
            let disk = self.nodes[source].disk.clone();
            (self.nodes[replica].process.as_mut().unwrap().sources).push((source, disk));
        }
    }

    fn on_event(&mut self, (replica, source): Route, event: &ConsumerEvent) {
        trace!(self.tracer, "n{replica}<n{source}: {event:?}");
        self.changes += u64::from(matches!(event, ConsumerEvent::StreamStarted { .. }));
    }

    fn wake_engine(&mut self, node: usize) {
        (self.nodes[node].process.iter_mut()).for_each(|process| process.is_idle = false);
    }
}

impl World<'_> {
    pub(super) fn can_reach(&self, from: usize, to: usize) -> bool {
        self.is_up(to)
            && !self.cuts.contains(&(from, to))
            && !self.nodes[to].is_stalled(Part::Requests)
    }

    pub(super) fn cut(&mut self, pairs: impl IntoIterator<Item = (usize, usize)>) {
        self.cuts.extend(pairs);
        trace!(self.tracer, "cut: {:?}", self.cuts);
        let cuts = self.cuts.clone();
        self.drop_links(|route| cuts.contains(&route));
    }

    pub(super) fn is_streaming(&self, replica: usize, partition: PartitionId) -> bool {
        let mut links = self.links.range((replica, 0)..(replica + 1, 0));
        links.any(|(_, link)| link.streaming.contains(&partition))
    }
}
