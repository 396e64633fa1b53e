//! What C asks to subscribe to.

use std::mem::offset_of;

use super::args::{Growable, array, partition_id, seqfeed_bytes};
use super::position;
use super::status::{Error, Result};
use crate::{MAX_KEY_BYTES, MAX_PARTITIONS, Positions, Request, Seqno};

/// A request's flag: start with the first change that cannot be seen yet. It takes no positions.
pub const SEQFEED_FROM_NOW: u64 = 1;
/// A request's flag: end each stream once it has all that can be seen now.
pub const SEQFEED_UNTIL_NOW: u64 = 2;
/// A request's flag: give each key at most once in a batch.
pub const SEQFEED_LATEST_ONLY: u64 = 4;
/// A request's flag: do not wait for the durable watermark. A crash may then cause a rollback.
pub const SEQFEED_INCLUDE_BUFFERED: u64 = 8;

/// Where a subscription starts and ends, and what it sees. With only `size` set, that is every
/// durable change in every partition, from the start and for ever. The struct may end before
/// `partitions` or `key_prefix`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_request {
    pub size: usize,
    /// Saved positions, at most one for each partition. A partition with none starts from zero.
    pub positions: *const seqfeed_bytes,
    pub position_count: usize,
    pub flags: u64,
    /// Only these, if there are any.
    pub partitions: *const u32,
    pub partition_count: usize,
    /// Null, or a seqno for each of `partitions`: its stream ends at the first consistent point at
    /// or above that.
    pub until: *const u64,
    /// Only keys that start with this. A position cannot be resumed under a wider filter.
    pub key_prefix: seqfeed_bytes,
    /// Only these, if there are any: up to 4,096. They are a filter too.
    pub collections: *const u32,
    pub collection_count: usize,
}

// SAFETY: `size` is first, and every field may be zero.
unsafe impl Growable for seqfeed_request {
    const SHORTER_SIZES: &[usize] = &[offset_of!(Self, partitions), offset_of!(Self, key_prefix)];
}

/// # Safety
///
/// Rule 1, for each method.
impl seqfeed_request {
    pub(super) unsafe fn get(request: *const Self) -> Result<Request> {
        // SAFETY: by the contract.
        unsafe {
            let given = Self::read(request, "request")?;
            let request = given.with_partitions(given.start()?)?;
            given.with_flags(given.with_filter(request)?)
        }
    }

    unsafe fn start(&self) -> Result<Request> {
        let (count, limit) = (self.position_count, MAX_PARTITIONS.into());
        if self.flags & SEQFEED_FROM_NOW != 0 {
            return match count {
                0 => Ok(Request::from_now()),
                _ => Err(Error::invalid("SEQFEED_FROM_NOW takes no positions")),
            };
        }
        let mut positions = Positions::new();
        // SAFETY: by the contract.
        for &saved in unsafe { array(self.positions, count, "request.positions", limit) }? {
            // SAFETY: by the contract.
            let position = unsafe { position::load(saved) }?;
            let partition = position.partition();
            if positions.get(partition).is_some() {
                let message = format_args!("partition {partition} has two positions");
                return Err(Error::invalid(message));
            }
            positions.set(position);
        }
        Ok(Request::from_positions(positions))
    }

    unsafe fn with_partitions(&self, mut request: Request) -> Result<Request> {
        let (count, limit) = (self.partition_count, MAX_PARTITIONS.into());
        if count == 0 {
            return match self.until.is_null() {
                true => Ok(request),
                false => Err(Error::invalid("`request.until` needs `request.partitions`")),
            };
        }
        // SAFETY: by the contract.
        let ids = unsafe { array(self.partitions, count, "request.partitions", limit) }?;
        let ids = ids.iter().map(|&id| partition_id(id));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        if !self.until.is_null() {
            // SAFETY: by the contract.
            let ends = unsafe { array(self.until, count, "request.until", limit) }?;
            for (&id, &end) in ids.iter().zip(ends) {
                request = request.until(id, Seqno(end));
            }
        }
        Ok(request.partitions(ids))
    }

    unsafe fn with_filter(&self, request: Request) -> Result<Request> {
        // SAFETY: by the contract.
        let prefix = unsafe { self.key_prefix.get("request.key_prefix", MAX_KEY_BYTES) }?;
        let (request, count) = (request.key_prefix(prefix), self.collection_count);
        // SAFETY: by the contract.
        match unsafe { array(self.collections, count, "request.collections", usize::MAX) }? {
            [] => Ok(request),
            ids => Ok(request.collections(ids.iter().copied())),
        }
    }

    fn with_flags(&self, mut request: Request) -> Result<Request> {
        let mut flags = self.flags & !SEQFEED_FROM_NOW;
        for (flag, apply) in [
            (SEQFEED_UNTIL_NOW, Request::until_now as fn(_) -> _),
            (SEQFEED_LATEST_ONLY, Request::latest_only),
            (SEQFEED_INCLUDE_BUFFERED, Request::include_buffered),
        ] {
            if flags & flag != 0 {
                (request, flags) = (apply(request), flags & !flag);
            }
        }
        match flags {
            0 => Ok(request),
            unknown => Err(Error::invalid(format_args!(
                "this release has no request flags {unknown:#x}"
            ))),
        }
    }
}
