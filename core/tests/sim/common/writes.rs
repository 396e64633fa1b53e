//! The clients' writes. Each has a unique key that contains its id, so the checks can tell from a
//! store's keys which writes it holds.

use std::time::Duration;

use seqfeed::{
    Durability, DurabilityLevel, Edit, Engine, PartitionId, PartitionInfo, Requirement, SyncWrite,
};

use super::disk::Disk;

pub type WriteId = usize;

const PREFIX: &[u8] = b"write#";
const DIGITS: usize = 4;
/// A few values fill a chunk of 256 bytes, so that a snapshot can be cut in the middle.
const VALUE: [u8; 100] = [b'v'; 100];

fn key_of(id: WriteId) -> Vec<u8> {
    [PREFIX, format!("{id:0DIGITS$}").as_bytes()].concat()
}

/// Returns the id of the write whose key is in `bytes`, which may be a prepare's engine record.
pub fn id_in(bytes: &[u8]) -> Option<WriteId> {
    let start = bytes.windows(PREFIX.len()).position(|w| w == PREFIX)? + PREFIX.len();
    str::from_utf8(&bytes[start..][..DIGITS]).ok()?.parse().ok()
}

/// Makes a write that waits for no replica.
pub fn write_plainly(
    (disk, engine): (&Disk, &Engine),
    partition: PartitionId,
    id: WriteId,
    is_synced: bool,
) {
    let durability = match is_synced {
        true => Durability::Synced,
        false => Durability::Buffered,
    };
    let (handle, key) = (engine.partition(partition).unwrap(), key_of(id));
    (disk
        .store
        .write(&handle, [Edit::put(&key, &VALUE)], durability))
    .unwrap();
    disk.monitor().ever_held.insert(id);
}

/// A client that waits for a durable write.
pub struct Waiter {
    pub node: usize,
    partition: PartitionId,
    id: WriteId,
    write: SyncWrite,
}

impl Waiter {
    /// Starts a durable write. Returns `None` if it is refused.
    pub fn prepare(
        (node, engine): (usize, &Engine),
        partition: PartitionId,
        id: WriteId,
        level: DurabilityLevel,
    ) -> Option<Self> {
        let requirement = Requirement::new(level, Some(Duration::from_secs(1)));
        let write = engine.prepare(partition, Edit::put(&key_of(id), &VALUE), requirement);
        Some(Self {
            node,
            partition,
            id,
            write: write.ok()?,
        })
    }
}

/// Removes the waiters of `node` that have an outcome, and returns the writes that it acknowledges.
/// A host that `syncs_first` waits until the commit is synced.
pub fn take_acknowledged(
    waiters: &mut Vec<Waiter>,
    (node, infos): (usize, &[PartitionInfo]),
    syncs_first: bool,
) -> Vec<WriteId> {
    let mut acknowledged = Vec::new();
    waiters.retain_mut(|waiter| {
        if waiter.node != node {
            return true;
        }
        let durable = infos[usize::from(waiter.partition)].durable_seqno;
        match waiter.write.outcome() {
            Some(Ok(seqno)) if syncs_first && durable < seqno => true,
            Some(outcome) => {
                acknowledged.extend(outcome.ok().map(|_| waiter.id));
                false
            }
            None => true,
        }
    });
    acknowledged
}
