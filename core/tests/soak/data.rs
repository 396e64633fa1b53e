//! The keys and values that the soak writes, and how a reader can tell that it has all of them.
//!
//! Every value ends in a checksum. Keys come in groups, and each transaction also writes a
//! *summary* for each group that it touches: the sum of the checksums of its live values. So a
//! missed change shows at the next consistent point, before a later write can cover it up.

use std::ops::RangeInclusive;

use seqfeed::{PartitionId, Request};

pub const PARTITIONS: u16 = 6;
pub const BUDGET_BYTES: usize = 128 << 10;
/// The engine derives these three sizes from the budget.
pub const SEGMENT_BYTES: usize = BUDGET_BYTES / 64;
pub const PIN_LIMIT_BYTES: usize = BUDGET_BYTES / 16;
pub const TRANSACTION_LIMIT_BYTES: usize = BUDGET_BYTES / 4;

pub const COLLECTION: u32 = 8;
pub const KEYS_PER_GROUP: u8 = 24;

/// A group of keys that each filter either passes or rejects as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyGroup {
    Plain,
    Prefixed,
    InCollection,
}

impl KeyGroup {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Prefixed, Self::InCollection];

    pub fn collection(self) -> u32 {
        match self {
            Self::Plain | Self::Prefixed => 0,
            Self::InCollection => COLLECTION,
        }
    }

    pub fn key(self, index: u8) -> Vec<u8> {
        vec![self as u8, index]
    }

    pub fn summary_key(self) -> Vec<u8> {
        self.key(u8::MAX)
    }

    /// Returns the range of the group's keys in a [`KeyValues`](crate::support::KeyValues), less the
    /// summary.
    pub fn range(self, partition: PartitionId) -> RangeInclusive<(PartitionId, u32, Vec<u8>)> {
        let at = |index| (partition, self.collection(), self.key(index));
        at(0)..=at(KEYS_PER_GROUP - 1)
    }

    /// Narrows `request` to this group.
    pub fn filter(self, request: Request) -> Request {
        match self {
            Self::InCollection => request.collections([COLLECTION]),
            Self::Plain | Self::Prefixed => request.key_prefix([self as u8]),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub sum: u32,
    /// The last round whose writing is over.
    pub ended_round: u32,
}

impl Summary {
    pub fn to_body(self) -> Vec<u8> {
        [self.sum, self.ended_round].map(u32::to_be_bytes).concat()
    }

    pub fn from_value(value: &[u8]) -> Self {
        let field = |index: usize| u32::from_be_bytes(value.as_chunks().0[index]);
        Self {
            sum: field(0),
            ended_round: field(1),
        }
    }
}

pub fn with_checksum(partition: PartitionId, key: &[u8], mut body: Vec<u8>) -> Vec<u8> {
    body.extend(checksum(partition, key, &body).to_be_bytes());
    body
}

/// Returns the checksum at the end of `value`.
pub fn checksum_of(value: &[u8]) -> u32 {
    u32::from_be_bytes(*value.last_chunk().expect("a value has its checksum"))
}

pub fn is_intact(partition: PartitionId, key: &[u8], value: &[u8]) -> bool {
    value
        .split_last_chunk()
        .is_some_and(|(body, &sum)| checksum(partition, key, body) == u32::from_be_bytes(sum))
}

fn checksum(partition: PartitionId, key: &[u8], body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(partition.into());
    hasher.update(key);
    hasher.update(body);
    hasher.finalize()
}
