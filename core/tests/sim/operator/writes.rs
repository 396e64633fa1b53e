//! The clients' writes. Each has a key of its own, so a copy holds it if it holds that key.

use std::time::Duration;

use seqfeed::{Durability, DurabilityLevel, Edit, PartitionId, Requirement, Role, SyncWrite};

use super::World;
use super::report::{Path, trace};

pub(super) type Id = usize;

const PREFIX: &[u8] = b"write#";
const DIGITS: usize = 4;
/// Against chunks of 256 bytes, so that a snapshot can be cut in the middle.
const VALUE: [u8; 100] = [b'v'; 100];

/// The write whose key is in `bytes`, which may be the engine's record of a prepare.
pub(super) fn id_in(bytes: &[u8]) -> Option<Id> {
    let start = bytes.windows(PREFIX.len()).position(|it| it == PREFIX)? + PREFIX.len();
    str::from_utf8(&bytes[start..][..DIGITS]).ok()?.parse().ok()
}

#[derive(Debug)]
pub(super) struct Write {
    pub partition: PartitionId,
    pub branch: u64,
    pub term: u64,
    /// It was acknowledged as durable.
    pub is_acknowledged: bool,
    /// Its level asks no replica to sync it.
    pub is_in_memory: bool,
    /// A node has crashed since, which may have taken it from a replica's memory.
    pub has_met_a_crash: bool,
}

pub(super) struct Waiter {
    pub node: usize,
    id: Id,
    write: SyncWrite,
}

impl World<'_> {
    /// Writes to every copy that takes it, as clients with different addresses would.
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
        let (edit, disk) = (
            Edit::put(&key, &VALUE),
            self.nodes[node].folder.disk.clone(),
        );
        let process = self.nodes[node].process.as_mut().expect("it is active");
        let (engine, info) = (&process.engine, &process.infos[usize::from(partition)]);
        let level = self.dice.pick(&[
            DurabilityLevel::Majority,
            DurabilityLevel::PersistOnMajority,
        ]);
        if is_durable {
            let requirement = Requirement::new(level, Some(Duration::from_secs(1)));
            let write = engine.prepare(partition, edit, requirement);
            self.waiters
                .extend(write.ok().map(|write| Waiter { node, id, write }));
        } else {
            let is_synced = self.syncs_first || self.dice.one_in(2);
            let durability = if is_synced {
                Durability::Synced
            } else {
                Durability::Buffered
            };
            let handle = engine.partition(partition).unwrap();
            disk.store.write(&handle, [edit], durability).unwrap();
            disk.notes().ever_held.insert(id);
        }
        trace!(
            self.report,
            "n{node} p{partition} writes #{id}, durable: {is_durable}, {level:?}"
        );
        self.writes.push(Write {
            partition,
            branch: info.failover_log[0].uuid,
            term: info.term,
            is_acknowledged: false,
            is_in_memory: level == DurabilityLevel::Majority,
            has_met_a_crash: false,
        });
        self.nodes[node].folder.authored.insert(id);
        self.note_parting(node, partition);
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
            match (waiter.node == node)
                .then(|| waiter.write.outcome())
                .flatten()
            {
                Some(Ok(seqno)) if self.syncs_first && durable < seqno => true,
                Some(outcome) => {
                    acknowledged.extend(outcome.ok().map(|_| waiter.id));
                    false
                }
                None => true,
            }
        });
        for id in acknowledged {
            trace!(self.report, "n{node} acknowledges #{id}");
            self.writes[id].is_acknowledged = true;
            self.report.count(Path::Acknowledged);
            (self.report).count_if(Path::AcknowledgedAfterFailover, self.writes[id].term > 0);
            self.check_acknowledgement(node, id);
        }
    }
}
