//! The C form of a [`Change`], and the conversions to and from it. C passes one in to stage it or
//! to answer a scan, and receives one from a batch.

use std::mem::MaybeUninit;

use super::args::{SizePrefixed, enum_value, read_struct, seqfeed_bytes};
use super::status::{CallError, Result};
use crate::{Change, Edit, MAX_KEY_BYTES, MAX_VALUE_BYTES, Metadata, Op, Seqno};
use seqfeed_op::*;

/// What happened to a key.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum seqfeed_op {
    /// The key has a new value.
    SEQFEED_OP_PUT = 1,
    /// The key was deleted.
    SEQFEED_OP_DELETE = 2,
    /// The key was deleted because it expired.
    SEQFEED_OP_EXPIRE = 3,
}

/// One change to one key. The engine passes on the fields from `cas` onwards without interpreting
/// them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_change {
    pub size: usize,
    /// Up to 16 KiB.
    pub key: seqfeed_bytes,
    /// Up to 20 MiB.
    pub value: seqfeed_bytes,
    /// The change's place in the partition's history.
    pub seqno: u64,
    pub op: MaybeUninit<seqfeed_op>,
    /// The key's namespace, such as its table: 0, or 8 and up.
    pub collection: u32,
    /// The host's compare-and-swap token.
    pub cas: u64,
    /// How many times the key has changed.
    pub revision: u64,
    /// Opaque application flags.
    pub flags: u32,
    /// Unix seconds: when a value expires, or when a tombstone was made.
    pub expiry: u32,
    /// How the value is encoded, in DCP's datatype bits.
    pub datatype: u8,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_change {}

impl seqfeed_change {
    /// Checks a change from C, and borrows its key and value.
    ///
    /// # Safety
    ///
    /// Rule 1 of the parent module (valid pointers) must hold for `'a`.
    #[inline]
    pub(super) unsafe fn from_c<'a>(change: *const Self) -> Result<Change<'a>> {
        // SAFETY: the caller upholds rule 1, and `seqfeed_op` is `repr(i32)`.
        let (change, op, key, value) = unsafe {
            let change = read_struct(change, "change")?;
            let key = change.key.as_slice("change.key", MAX_KEY_BYTES)?;
            let value = change.value.as_slice("change.value", MAX_VALUE_BYTES)?;
            (change, enum_value(change.op), key, value)
        };
        let op = match op {
            op if op == SEQFEED_OP_PUT as i32 => Op::Put,
            op if op == SEQFEED_OP_DELETE as i32 => Op::Delete,
            op if op == SEQFEED_OP_EXPIRE as i32 => Op::Expire,
            op => return Err(CallError::invalid(format_args!("{op} is not a seqfeed_op"))),
        };
        let metadata = Metadata {
            collection: change.collection,
            cas: change.cas,
            revision: change.revision,
            flags: change.flags,
            expiry: change.expiry,
            datatype: change.datatype,
        };
        let edit = Edit::new(op, key, value).with_metadata(metadata);
        Ok(edit.at(Seqno(change.seqno)))
    }
}

impl From<Change<'_>> for seqfeed_change {
    #[inline]
    fn from(change: Change<'_>) -> Self {
        let metadata = change.metadata();
        Self {
            size: size_of::<Self>(),
            key: seqfeed_bytes::new(change.key()),
            value: seqfeed_bytes::new(change.value()),
            seqno: change.seqno().0,
            op: MaybeUninit::new(match change.op() {
                Op::Put => SEQFEED_OP_PUT,
                Op::Delete => SEQFEED_OP_DELETE,
                Op::Expire => SEQFEED_OP_EXPIRE,
            }),
            collection: metadata.collection,
            cas: metadata.cas,
            revision: metadata.revision,
            flags: metadata.flags,
            expiry: metadata.expiry,
            datatype: metadata.datatype,
        }
    }
}
