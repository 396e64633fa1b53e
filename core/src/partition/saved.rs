//! The state that the engine keeps in the store for each partition.

use crate::history::envelope::{self, Kind};
use crate::history::{DecodeError, FailoverLog};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Saved {
    Absent,
    /// Absent, but its data may still be in the store.
    Deleting,
    Active(FailoverLog),
}

const ABSENT: u8 = 0;
const DELETING: u8 = 1;
const ACTIVE: u8 = 2;

impl Saved {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        envelope::seal(Kind::PartitionState, |bytes| match self {
            Self::Absent => bytes.push(ABSENT),
            Self::Deleting => bytes.push(DELETING),
            Self::Active(failover) => {
                bytes.push(ACTIVE);
                failover.encode(bytes);
            }
        })
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        envelope::open(Kind::PartitionState, bytes, |fields| match fields.u8()? {
            ABSENT => Ok(Self::Absent),
            DELETING => Ok(Self::Deleting),
            ACTIVE => FailoverLog::decode(fields).map(Self::Active),
            _ => Err(DecodeError::Damaged("the partition has no such state")),
        })
    }
}
