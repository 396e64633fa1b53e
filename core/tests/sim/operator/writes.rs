//! The clients' writes and their acknowledgements. Each write has a unique key that contains its
//! id, so the checks can tell from a store's keys which writes it holds.

use std::time::Duration;

use seqfeed::DurabilityLevel::{Majority, PersistOnMajority};
use seqfeed::{Durability, Edit, PartitionId, Requirement, Role, SyncWrite};

use super::World;
use super::tracer::{RarePath, trace};

pub(super) type WriteId = usize;

const PREFIX: &[u8] = b"write#";
const DIGITS: usize = 4;
/// A few values fill a chunk of 256 bytes, so that a snapshot can be cut in the middle.
const VALUE: [u8; 100] = [b'v'; 100];

/// Returns the id of the write whose key is in `bytes`, which may be a prepare's engine record.
pub(super) fn id_in(bytes: &[u8]) -> Option<WriteId> {
    let start = bytes.windows(PREFIX.len()).position(|w| w == PREFIX)? + PREFIX.len();
    str::from_utf8(&bytes[start..][..DIGITS]).ok()?.parse().ok()
}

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

pub(super) struct Waiter {
    pub node: usize,
    id: WriteId,
    write: SyncWrite,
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
        let key = [PREFIX, format!("{id:0DIGITS$}").as_bytes()].concat();
        let edit = Edit::put(&key, &VALUE);
        let disk = self.nodes[node].dir.disk.clone();
        let process = self.nodes[node].process.as_mut().expect("it is active");
        let (engine, info) = (&process.engine, &process.infos[usize::from(partition)]);
        let level = self.rng.pick(&[Majority, PersistOnMajority]);
        if is_durable {
            let requirement = Requirement::new(level, Some(Duration::from_secs(1)));
            let write = engine.prepare(partition, edit, requirement);
            self.waiters
                .extend(write.ok().map(|write| Waiter { node, id, write }));
        } else {
            let durability = match self.syncs_first || self.rng.one_in(2) {
                true => Durability::Synced,
                false => Durability::Buffered,
            };
            let handle = engine.partition(partition).unwrap();
            disk.store.write(&handle, [edit], durability).unwrap();
            disk.monitor().ever_held.insert(id);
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
        let mut acknowledged = Vec::new();
        self.waiters.retain_mut(|waiter| {
            let durable =
                process.infos[usize::from(self.writes[waiter.id].partition)].durable_seqno;
            if waiter.node != node {
                return true;
            }
            match waiter.write.outcome() {
                Some(Ok(seqno)) if self.syncs_first && durable < seqno => true,
                Some(outcome) => {
                    acknowledged.extend(outcome.ok().map(|_| waiter.id));
                    false
                }
                None => true,
            }
        });
        for id in acknowledged {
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
