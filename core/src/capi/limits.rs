//! The C form of [`Limits`], which is part of both a store's and a map's table of callbacks.

use crate::Limits;

/// The keys and values that a store, or a fed table of a map, can hold. The engine refuses any
/// other with `SEQFEED_ERR_TOO_LARGE`. Zero leaves the engine's own limit.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_limits {
    pub key_bytes: usize,
    pub value_bytes: usize,
    /// 1 rules out the empty key, which LMDB, for one, cannot hold.
    pub no_empty_key: u32,
}

impl seqfeed_limits {
    pub(super) fn to_limits(self) -> Limits {
        let or_unlimited = |bytes| if bytes == 0 { usize::MAX } else { bytes };
        let limits = Limits::default()
            .key_bytes(or_unlimited(self.key_bytes))
            .value_bytes(or_unlimited(self.value_bytes));
        match self.no_empty_key {
            0 => limits,
            _ => limits.no_empty_key(),
        }
    }
}
