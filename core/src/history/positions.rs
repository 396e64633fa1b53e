//! A reader's positions in many partitions. A subscription returns them, and resumes from them.

use std::collections::BTreeMap;

use super::Position;
use crate::change::PartitionId;
use crate::encoding::DecodeError;
use crate::encoding::envelope::{self, EnvelopeKind};

/// At most one [`Position`] for each partition, to save and resume as one value.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// use seqfeed::{Config, Durability, Edit, Engine, Position, Positions, Request, Seqno};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// let engine = Engine::open(store.clone(), Config::new().partitions(2))?;
/// store.write(&engine.partition(1)?, [Edit::put(b"tea", b"2")], Durability::Synced)?;
/// let saved = engine.subscribe(Request::from_now())?.positions().to_bytes();
///
/// let positions = Positions::from_bytes(&saved)?;
/// assert_eq!(Vec::from_iter(positions.iter().map(Position::seqno)), [Seqno(0), Seqno(1)]);
///
/// // Damaged bytes are an error, and never a wrong position.
/// assert!(Positions::from_bytes(&saved[..saved.len() - 1]).is_err());
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Positions(BTreeMap<PartitionId, Position>);

impl Positions {
    /// Returns an empty set, from which every partition is read from its start.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records `position`, in place of any other for its partition.
    pub fn set(&mut self, position: Position) {
        self.0.insert(position.partition(), position);
    }

    /// The position in `partition`, if there is one.
    pub fn get(&self, partition: PartitionId) -> Option<&Position> {
        self.0.get(&partition)
    }

    /// The positions, in the order of their partitions.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Position> {
        self.0.values()
    }

    /// Returns the positions as versioned, checksummed bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        envelope::wrap(EnvelopeKind::Positions, |bytes| {
            self.iter().for_each(|position| position.encode(bytes));
        })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged, or of a newer format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        envelope::unwrap(EnvelopeKind::Positions, bytes, |fields| {
            let mut positions = BTreeMap::new();
            while !fields.is_empty() {
                let position = Position::decode(fields)?;
                if positions.insert(position.partition(), position).is_some() {
                    return Err(DecodeError::Damaged("a partition has two positions"));
                }
            }
            Ok(Self(positions))
        })
    }
}

impl From<Position> for Positions {
    fn from(position: Position) -> Self {
        Self::from_iter([position])
    }
}

/// The last position given for a partition is the one kept.
impl FromIterator<Position> for Positions {
    fn from_iter<I: IntoIterator<Item = Position>>(positions: I) -> Self {
        let mut all = Self::new();
        all.extend(positions);
        all
    }
}

impl Extend<Position> for Positions {
    fn extend<I: IntoIterator<Item = Position>>(&mut self, positions: I) {
        for position in positions {
            self.set(position);
        }
    }
}

impl IntoIterator for Positions {
    type Item = Position;
    type IntoIter = std::vec::IntoIter<Position>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.0.into_values()).into_iter()
    }
}
