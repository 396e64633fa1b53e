//! The role of one copy of a partition. The type is public, and each copy saves its role.

use std::fmt;

/// What a copy of a partition is for. Subscribers can read it in any role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "net", serde(rename_all = "snake_case"))]
pub enum Role {
    /// The copy takes the host's writes. There must be at most one such copy.
    Active,
    /// The copy replicates another copy.
    Replica,
    /// The copy is a replica that a takeover is about to make active.
    Pending,
    /// The copy takes no writes from anywhere.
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
