//! A partition's role and history, and how the store keeps them.

use std::fmt;

use crate::change::Seqno;
use crate::durability::Topology;
use crate::history::envelope::{self, Fields, Kind, put_bytes};
use crate::history::{DecodeError, FailoverLog};

/// What a copy of a partition is for. Subscribers can read it in any role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// It takes the host's writes. There must be at most one such copy.
    Active,
    /// It follows another copy, and gives up whatever that one does not have.
    Replica,
    /// A replica that a takeover is about to make active.
    Pending,
    /// It takes no writes from anywhere.
    Dead,
}

impl Role {
    pub(crate) fn follows(self) -> bool {
        matches!(self, Self::Replica | Self::Pending)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Active => "active",
            Self::Replica => "replica",
            Self::Pending => "pending",
            Self::Dead => "dead",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Standing {
    pub(crate) role: Role,
    pub(crate) failover: FailoverLog,
    /// A replica that has gone back further than it was told to lacks what it once had, until it
    /// is at this seqno again.
    pub(crate) lost_through: Seqno,
    /// The node whose takeover made this copy dead. No other may finish it.
    pub(crate) moving_to: Option<String>,
    /// Saved as active, but not to act as such until the host says so. Never saved itself.
    pub(crate) unconfirmed: bool,
}

impl Standing {
    /// With no history yet.
    pub(super) fn new(role: Role) -> Self {
        Self {
            role,
            failover: FailoverLog::default(),
            lost_through: Seqno::ZERO,
            moving_to: None,
            unconfirmed: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Saved {
    Absent,
    /// Absent, but its data may still be in the store.
    Deleting,
    Present(Standing, Option<Topology>),
}

const ABSENT: u8 = 0;
const DELETING: u8 = 1;
const ROLES: [(u8, Role); 4] = [
    (2, Role::Active),
    (3, Role::Replica),
    (4, Role::Pending),
    (5, Role::Dead),
];

impl Saved {
    pub(super) fn new(role: Role) -> Self {
        Self::Present(Standing::new(role), None)
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        envelope::seal(Kind::PartitionState, |bytes| match self {
            Self::Absent => bytes.push(ABSENT),
            Self::Deleting => bytes.push(DELETING),
            Self::Present(standing, topology) => {
                bytes.extend(
                    ROLES
                        .iter()
                        .filter(|(_, role)| *role == standing.role)
                        .map(|(code, _)| code),
                );
                bytes.extend(standing.lost_through.0.to_be_bytes());
                put_bytes(
                    bytes,
                    standing.moving_to.as_deref().unwrap_or_default().as_bytes(),
                );
                Topology::encode(topology.as_ref(), bytes);
                standing.failover.encode(bytes);
            }
        })
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        envelope::open(Kind::PartitionState, bytes, |fields| match fields.u8()? {
            ABSENT => Ok(Self::Absent),
            DELETING => Ok(Self::Deleting),
            code => Self::decode_present(code, fields),
        })
    }

    fn decode_present(code: u8, fields: &mut Fields<'_>) -> Result<Self, DecodeError> {
        let role = ROLES.iter().find(|(known, _)| *known == code);
        let &(_, role) = role.ok_or(DecodeError::Damaged("the partition has no such state"))?;
        let (lost_through, moving_to) = (Seqno(fields.u64()?), fields.name()?.map(String::from));
        let topology = Topology::decode(fields)?;
        let standing = Standing {
            role,
            failover: FailoverLog::decode(fields)?,
            lost_through,
            moving_to,
            unconfirmed: false,
        };
        Ok(Self::Present(standing, topology))
    }
}
