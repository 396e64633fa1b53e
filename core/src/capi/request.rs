//! The C form of a [`Request`], which says what a subscription covers. `seqfeed_subscribe` calls
//! this module to check and convert it.

use super::args::{SizePrefixed, array, partition_id, read_struct, seqfeed_bytes};
use super::position;
use super::status::{CallError, Result};
use crate::{MAX_KEY_BYTES, MAX_PARTITIONS, Positions, Request, Seqno};

/// A request flag: start after the changes that are visible now. It cannot be used with positions.
pub const SEQFEED_FROM_NOW: u64 = 1;
/// A request flag: end each stream once it has delivered the changes that are visible now.
pub const SEQFEED_UNTIL_NOW: u64 = 2;
/// A request flag: deliver each key at most once in a batch.
pub const SEQFEED_LATEST_ONLY: u64 = 4;
/// A request flag: do not wait for the durable watermark. A crash may then cause a rollback.
pub const SEQFEED_INCLUDE_BUFFERED: u64 = 8;
/// A request flag: deliver every version of every key, or `SEQFEED_EVENT_MISSING_VERSIONS`. It needs
/// a feed that keeps history.
pub const SEQFEED_EVERY_VERSION: u64 = 16;
/// A request flag: `seqfeed_batch_next_version` gives the value that each change replaced. It needs
/// a feed that keeps old values.
pub const SEQFEED_OLD_VALUES: u64 = 32;

/// Where a subscription starts and ends, and what it sees. With only `size` set, it sees every
/// durable change in every partition, from the start and for ever.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_request {
    pub size: usize,
    /// Saved positions, at most one for each partition. A partition with none starts from zero.
    pub positions: *const seqfeed_bytes,
    pub position_count: usize,
    pub flags: u64,
    /// The partitions to subscribe to. An empty list means all of them.
    pub partitions: *const u32,
    pub partition_count: usize,
    /// Null, or a seqno for each of `partitions`. That partition's stream ends at the first
    /// consistent point at or above the seqno.
    pub until: *const u64,
    /// A filter: only keys with this prefix. A position cannot be resumed under a wider filter.
    pub key_prefix: seqfeed_bytes,
    /// A filter: only these collections, of which there may be 4,096. An empty list means all.
    pub collections: *const u32,
    pub collection_count: usize,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_request {}

/// # Safety
///
/// Rule 1 must hold for each unsafe method.
impl seqfeed_request {
    pub(super) unsafe fn from_c(request: *const Self) -> Result<Request> {
        // SAFETY: the caller upholds rule 1.
        unsafe {
            let given = read_struct(request, "request")?;
            let request = given.with_partitions(given.start()?)?;
            given.with_flags(given.with_filter(request)?)
        }
    }

    unsafe fn start(&self) -> Result<Request> {
        let (count, limit) = (self.position_count, MAX_PARTITIONS.into());
        if self.flags & SEQFEED_FROM_NOW != 0 {
            return match count {
                0 => Ok(Request::from_now()),
                _ => Err(CallError::invalid("SEQFEED_FROM_NOW takes no positions")),
            };
        }
        let mut positions = Positions::new();
        // SAFETY: the caller upholds rule 1.
        for &saved in unsafe { array(self.positions, count, "request.positions", limit) }? {
            // SAFETY: the caller upholds rule 1.
            let position = unsafe { position::decode(saved) }?;
            let partition = position.partition();
            if positions.get(partition).is_some() {
                let message = format_args!("partition {partition} has two positions");
                return Err(CallError::invalid(message));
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
                false => Err(CallError::invalid(
                    "`request.until` needs `request.partitions`",
                )),
            };
        }
        // SAFETY: the caller upholds rule 1.
        let ids = unsafe { array(self.partitions, count, "request.partitions", limit) }?;
        let ids = ids.iter().map(|&id| partition_id(id));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        if !self.until.is_null() {
            // SAFETY: the caller upholds rule 1.
            let ends = unsafe { array(self.until, count, "request.until", limit) }?;
            for (&id, &end) in ids.iter().zip(ends) {
                request = request.until(id, Seqno(end));
            }
        }
        Ok(request.partitions(ids))
    }

    unsafe fn with_filter(&self, request: Request) -> Result<Request> {
        // SAFETY: the caller upholds rule 1.
        let prefix = unsafe {
            self.key_prefix
                .as_slice("request.key_prefix", MAX_KEY_BYTES)
        }?;
        let (request, count) = (request.key_prefix(prefix), self.collection_count);
        // SAFETY: the caller upholds rule 1.
        match unsafe { array(self.collections, count, "request.collections", usize::MAX) }? {
            [] => Ok(request),
            ids => Ok(request.collections(ids.iter().copied())),
        }
    }

    fn with_flags(&self, mut request: Request) -> Result<Request> {
        let setters = [
            (SEQFEED_UNTIL_NOW, Request::until_now as fn(_) -> _),
            (SEQFEED_LATEST_ONLY, Request::latest_only),
            (SEQFEED_INCLUDE_BUFFERED, Request::include_buffered),
            (SEQFEED_EVERY_VERSION, Request::every_version),
            (SEQFEED_OLD_VALUES, Request::old_values),
        ];
        let mut unknown = self.flags & !SEQFEED_FROM_NOW;
        for (flag, set) in setters
            .into_iter()
            .filter(|(flag, _)| self.flags & flag != 0)
        {
            (request, unknown) = (set(request), unknown & !flag);
        }
        if unknown != 0 {
            let message = format_args!("this release has no request flags {unknown:#x}");
            return Err(CallError::invalid(message));
        }
        Ok(request)
    }
}
