//! A store whose data takes no memory, so that all that is counted is the engine's.
//!
//! A partition's keys are written in turn, and a change follows from its seqno. So the high seqno
//! determines all that a partition holds.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use seqfeed::{
    BoxError, Chunk, Durability, Edit, Partition, PartitionId, Scanned, Seqno, Store, View,
};

pub const VALUE_BYTES: usize = 4000;
const DISTINCT_VALUES: usize = 251;

static PATTERN: LazyLock<[u8; VALUE_BYTES + DISTINCT_VALUES]> =
    LazyLock::new(|| std::array::from_fn(|index| (index % DISTINCT_VALUES) as u8));

/// One partition's data.
#[derive(Clone, Copy)]
pub struct Contents {
    pub keys: u64,
    pub high: u64,
}

impl Contents {
    pub fn key(self, seqno: u64) -> [u8; 8] {
        (seqno % self.keys).to_be_bytes()
    }
}

pub fn value(seqno: u64) -> &'static [u8] {
    &PATTERN[seqno as usize % DISTINCT_VALUES..][..VALUE_BYTES]
}

pub struct ComputedStore {
    keys_in: fn(PartitionId) -> u64,
    highs: Box<[AtomicU64]>,
}

impl ComputedStore {
    pub fn new(partitions: u16, keys_in: fn(PartitionId) -> u64) -> Self {
        let highs = (0..partitions).map(|_| AtomicU64::new(0)).collect();
        Self { keys_in, highs }
    }

    pub fn contents(&self, partition: PartitionId) -> Contents {
        Contents {
            keys: (self.keys_in)(partition),
            high: self.highs[usize::from(partition)].load(Relaxed),
        }
    }

    pub fn write_next(&self, partition: &Partition) {
        let contents = self.contents(partition.id());
        let (seqno, mut transaction) = (contents.high + 1, partition.begin().unwrap());
        transaction.put(&contents.key(seqno), value(seqno)).unwrap();
        self.highs[usize::from(partition.id())].store(seqno, Relaxed);
        transaction.publish(Durability::Synced);
    }
}

/// No test depends on a saved state, so the store keeps none.
impl Store for ComputedStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(Vec::new())
    }

    fn save_state(&self, _: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(self.contents(partition)))
    }

    fn purge(&self, _: PartitionId, _: Seqno) -> Result<Seqno, BoxError> {
        Ok(Seqno::ZERO)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.highs[usize::from(partition)].store(0, Relaxed);
        Ok(())
    }
}

impl View for Contents {
    fn high_seqno(&self) -> Seqno {
        Seqno(self.high)
    }

    fn purge_seqno(&self) -> Seqno {
        Seqno::ZERO
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        let superseded = self.high.saturating_sub(self.keys);
        for seqno in after.0.max(superseded) + 1..=self.high {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(Edit::put(&self.key(seqno), value(seqno)).at(Seqno(seqno)));
        }
        Ok(Scanned::All)
    }
}
