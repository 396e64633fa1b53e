//! What a feed on a map declares of its keys and tables, and every copy of it must agree on.
//!
//! The feed gives its engine a [`Schema`] before its attach returns. The server takes a key's partition
//! from it, and DCP compares it with a replica's. An engine on any other store has none.

use std::collections::BTreeMap;
use std::fmt;

use super::ordered_keys::KeyOrder;
use crate::change::{PartitionId, partition_of};
use crate::sync::{Arc, ArcSwap};

/// Which part of a key decides its partition. Keys that share that part are in one partition.
///
/// A typed table's keys count as the bytes that encode them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PartitionRule {
    /// All of the key, as Couchbase's clients expect.
    #[default]
    WholeKey,
    /// This many bytes at its start, or all of a shorter key.
    Prefix(u16),
    /// What comes before the first such byte, or all of a key that has none.
    Delimiter(u8),
}

impl PartitionRule {
    /// The number that stands for it in a file, and on the wire.
    pub(crate) fn to_code(self) -> u32 {
        match self {
            Self::WholeKey => 0,
            Self::Prefix(bytes) => 1 << 16 | u32::from(bytes),
            Self::Delimiter(byte) => 2 << 16 | u32::from(byte),
        }
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        match (code >> 16, code as u16) {
            (0, 0) => Some(Self::WholeKey),
            (1, bytes) => Some(Self::Prefix(bytes)),
            (2, byte) => byte.try_into().ok().map(Self::Delimiter),
            _ => None,
        }
    }
}

impl fmt::Display for PartitionRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WholeKey => write!(f, "the whole key"),
            Self::Prefix(bytes) => write!(f, "a key's first {bytes} bytes"),
            Self::Delimiter(byte) => write!(f, "a key's bytes before '{}'", byte.escape_ascii()),
        }
    }
}

/// Maps keys to partitions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partitioner {
    pub(crate) rule: PartitionRule,
    pub(crate) count: u16,
}

impl Partitioner {
    #[inline]
    pub(crate) fn of(self, key: &[u8]) -> PartitionId {
        let end = match self.rule {
            PartitionRule::WholeKey => None,
            PartitionRule::Prefix(bytes) => Some(key.len().min(bytes.into())),
            PartitionRule::Delimiter(delimiter) => key.iter().position(|&byte| byte == delimiter),
        };
        partition_of(end.map_or(key, |end| &key[..end]), self.count)
    }
}

/// The types of a table that has not been declared with others.
pub(crate) const BYTE_TYPES: &str = "<&[u8], &[u8]>";

#[derive(Debug, Default)]
pub(crate) struct TableTypes {
    /// The names of each typed table's types, by the table's name. It need not be fed yet.
    pub(crate) declared: BTreeMap<String, String>,
    pub(crate) fed: Vec<Arc<str>>,
    /// The order of each collection whose key type may treat different bytes as equal.
    pub(crate) key_orders: BTreeMap<u32, KeyOrder>,
}

#[derive(Debug)]
pub(crate) struct Schema {
    pub(crate) rule: PartitionRule,
    /// The feed replaces this before it publishes any change in a new table.
    pub(crate) tables: ArcSwap<TableTypes>,
}

impl Schema {
    pub(crate) fn new(rule: PartitionRule) -> Self {
        let tables = ArcSwap::new(Arc::default());
        Self { rule, tables }
    }
}
