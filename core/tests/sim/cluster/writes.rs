//! The clients' writes and their acknowledgements.

use seqfeed::DurabilityLevel::{Majority, PersistOnMajority};
use seqfeed::PartitionId;

use super::World;
use super::schedule::Part;
use super::tracer::trace;
use crate::common::writes::{Waiter, take_acknowledged, write_plainly};

#[derive(Debug, Default)]
pub(super) struct ClientWrite {
    pub partition: PartitionId,
    pub term: u64,
    /// The write was acknowledged as durable.
    pub is_acknowledged: bool,
    /// A copy has become active in a later term without it.
    pub is_left_behind: bool,
    /// An operator has accepted its loss.
    pub is_given_up: bool,
    /// A store that held it has been wiped, or restored from an earlier backup.
    pub was_wiped: bool,
}

impl World<'_> {
    /// Writes to every copy that believes itself active, whether or not its node has a lease.
    pub(super) fn write(&mut self, partition: PartitionId, is_durable: bool) {
        for node in 0..self.nodes.len() {
            if self.is_active(node, partition) && !self.nodes[node].is_stalled(Part::Requests) {
                self.write_to(node, partition, is_durable);
                self.observe(node);
            }
        }
    }

    fn write_to(&mut self, node: usize, partition: PartitionId, is_durable: bool) {
        let (id, term) = (self.writes.len(), self.info(node, partition).unwrap().term);
        let engine = &self.nodes[node].process.as_ref().unwrap().engine;
        if is_durable {
            // Only a coordinated engine persists a write whose level does not ask for that.
            let is_in_memory = !self.is_manual && self.rng.one_in(2);
            let level = if is_in_memory {
                Majority
            } else {
                PersistOnMajority
            };
            (self.waiters).extend(Waiter::prepare((node, engine), partition, id, level));
        } else {
            let is_synced = self.syncs_first || self.rng.one_in(2);
            write_plainly((&self.nodes[node].disk, engine), partition, id, is_synced);
        }
        trace!(
            self.tracer,
            "n{node} p{partition} writes #{id}, durable: {is_durable}"
        );
        let history = &self.histories[usize::from(partition)];
        self.writes.push(ClientWrite {
            partition,
            term,
            is_left_behind: term < history.last_term(),
            is_given_up: term < history.last_loss,
            ..ClientWrite::default()
        });
    }

    /// Acknowledges the durable writes of `node` that have their majority.
    pub(super) fn acknowledge(&mut self, node: usize) {
        let infos = &self.nodes[node].process.as_ref().unwrap().infos;
        for id in take_acknowledged(&mut self.waiters, (node, infos), self.syncs_first) {
            trace!(self.tracer, "n{node} acknowledges #{id}");
            self.writes[id].is_acknowledged = true;
            self.check_acknowledgement(node, id);
        }
    }
}
