//! How a run begins: with a new cluster, or with a manual one that is to be adopted.

use seqfeed::Topology;

use super::World;
use super::tracer::trace;
use crate::common::nodes::name_of;

impl World<'_> {
    pub(super) fn set_up(&mut self) {
        let (nodes, copies) = (self.nodes.len(), usize::from(self.layout.copies));
        let (layout, syncs_first) = (self.layout, self.syncs_first);
        trace!(
            self.tracer,
            "{nodes} nodes, {layout}, syncs first: {syncs_first}"
        );
        // The other nodes may join later.
        let count = copies + self.rng.below(nodes - copies + 1);
        if self.rng.one_in(10) {
            return self.set_up_manually(count);
        }
        (0..count).for_each(|node| self.start(node));
        // Sometimes the faults begin while the cluster forms.
        if !self.rng.one_in(8) {
            self.settle();
            for _ in 0..self.rng.below(4) {
                self.write_somewhere();
            }
        }
    }

    fn write_somewhere(&mut self) {
        let partition = self.rng.below(self.layout.partitions.into()) as u16;
        let is_durable = self.rng.one_in(2);
        self.write(partition, is_durable);
    }

    /// Runs `count` nodes with no coordinator, and restarts most of them with one.
    fn set_up_manually(&mut self, count: usize) {
        self.is_manual = true;
        for node in 0..count {
            self.start(node);
            self.settle();
        }
        let chain = self.rng.pick(&[0, 2, count, count]).min(count).min(4);
        for partition in (0..self.layout.partitions).filter(|_| chain > 0) {
            let topology = Topology::new((0..chain).map(name_of)).unwrap();
            self.process(0)
                .engine
                .set_topology(partition, topology)
                .unwrap();
        }
        self.write(0, false);
        (0..3).for_each(|_| self.write_somewhere());
        self.settle();
        (0..count).for_each(|node| self.stop(node));
        (self.is_manual, self.exemptions.awaits_adoption) = (false, true);
        let restarted = count - usize::from(count > 1 && self.rng.one_in(4));
        (0..restarted).for_each(|node| self.start(node));
        if self.rng.one_in(2) {
            self.settle();
            self.adopt(0, false);
        }
    }
}
