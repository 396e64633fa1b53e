//! The clients' writes and their acknowledgements.

use seqfeed::DurabilityLevel::{Majority, PersistOnMajority};
use seqfeed::{PartitionId, Role};

use super::World;
use super::tracer::{RarePath, trace};
use crate::common::writes::{Waiter, take_acknowledged, write_plainly};

#[derive(Debug)]
pub(super) struct ClientWrite {
    pub partition: PartitionId,
    pub branch: u64,
    pub term: u64,
    /// The write was acknowledged as durable.
    pub is_acknowledged: bool,
    /// No replica has to sync the write at its durability level.
    pub is_in_memory: bool,
    /// A node has crashed since the write, so a replica may have lost it from memory.
    pub has_seen_crash: bool,
}

impl World<'_> {
    /// Writes to every active copy, as clients with different addresses would.
    pub(super) fn write(&mut self, partition: PartitionId, is_durable: bool) {
        for node in 0..self.nodes.len() {
            if self.role(node, partition) == Some(Role::Active) {
                self.write_to(node, partition, is_durable);
                self.observe(node, None);
            }
        }
    }

    fn write_to(&mut self, node: usize, partition: PartitionId, is_durable: bool) {
        let id = self.writes.len();
        let disk = self.nodes[node].dir.disk.clone();
        let process = self.nodes[node].process.as_mut().expect("it is active");
        let (engine, info) = (&process.engine, &process.infos[usize::from(partition)]);
        let level = self.rng.pick(&[Majority, PersistOnMajority]);
        if is_durable {
            (self.waiters).extend(Waiter::prepare((node, engine), partition, id, level));
        } else {
            let is_synced = self.syncs_first || self.rng.one_in(2);
            write_plainly((&disk, engine), partition, id, is_synced);
        }
        trace!(
            self.tracer,
            "n{node} p{partition} writes #{id}, durable: {is_durable}, {level:?}"
        );
        self.writes.push(ClientWrite {
            partition,
            branch: info.failover_log[0].uuid,
            term: info.term,
            is_acknowledged: false,
            is_in_memory: level == Majority,
            has_seen_crash: false,
        });
        self.nodes[node].dir.authored.insert(id);
        self.record_branch(node, partition);
    }

    /// Acknowledges the durable writes of `node` that have their majority.
    pub(super) fn acknowledge(&mut self, node: usize) {
        let Some(process) = &self.nodes[node].process else {
            return;
        };
        for id in take_acknowledged(&mut self.waiters, (node, &process.infos), self.syncs_first) {
            trace!(self.tracer, "n{node} acknowledges #{id}");
            self.writes[id].is_acknowledged = true;
            self.tracer.count(RarePath::Acknowledged);
            (self.tracer).count_if(
                RarePath::AcknowledgedAfterFailover,
                self.writes[id].term > 0,
            );
            self.check_acknowledgement(node, id);
        }
    }
}
