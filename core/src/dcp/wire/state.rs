//! A partition's role as DCP numbers it. Takeovers and requests for all seqnos carry one.

use super::error::Invalid;
use crate::cluster::Role;

/// The role of one copy of a vbucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VbucketState {
    /// Takes writes.
    Active = 1,
    /// Follows the active copy.
    Replica = 2,
    /// About to become active.
    Pending = 3,
    /// Serves nothing.
    Dead = 4,
}

impl VbucketState {
    pub(crate) fn parse(code: u32) -> Result<Self, Invalid> {
        match code {
            1 => Ok(Self::Active),
            2 => Ok(Self::Replica),
            3 => Ok(Self::Pending),
            4 => Ok(Self::Dead),
            _ => Err(Invalid::einval("unknown vbucket state")),
        }
    }
}

impl From<Role> for VbucketState {
    fn from(role: Role) -> Self {
        match role {
            Role::Active => Self::Active,
            Role::Replica => Self::Replica,
            Role::Pending => Self::Pending,
            Role::Dead => Self::Dead,
        }
    }
}
