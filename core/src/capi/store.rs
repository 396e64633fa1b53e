//! Implements [`Store`] over the table of callbacks that C passes to `seqfeed_engine_open`. The
//! engine calls it from several threads at once.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use super::args::{SizePrefixed, required, seqfeed_bytes};
use super::callback::{Closer, run_callback};
use super::limits::seqfeed_limits;
use super::sinks::{seqfeed_chunk, seqfeed_states};
use super::status::{self, seqfeed_status, seqfeed_status::*};
use crate::{BoxError, Chunk, Limits, PartitionId, Scanned, Seqno, Store, View};

/// One partition at one moment, for `open_view` to fill in. It arrives zeroed, with `size` set.
#[repr(C)]
pub struct seqfeed_view {
    pub size: usize,
    /// The host's pointer for this view, which is passed to `scan` and `close_view`.
    pub handle: *mut c_void,
    /// The last seqno of the last transaction, or zero.
    pub high_seqno: u64,
    /// No tombstone above this has been removed.
    pub purge_seqno: u64,
}

/// The host's storage, which is the source of truth. `purge` and `clear` may be null.
///
/// A callback returns `SEQFEED_OK`, or fails through `seqfeed_store_fail`. It may block. It runs on
/// one of the engine's threads, or on a thread that called a function that blocks on the store,
/// concurrently with other callbacks and the host's writers. It must not throw or `longjmp`, nor
/// call a function that takes the engine. Its arguments are valid only until it returns.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_store {
    pub size: usize,
    /// The host's pointer, which may be null. It is in use until `seqfeed_engine_free` returns, or
    /// `seqfeed_engine_open` fails, and the host destroys it after that.
    pub context: *mut c_void,
    /// Calls `seqfeed_states_add` for each partition that has a saved state.
    pub load_state: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            states: *mut seqfeed_states,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Replaces the states of `count` partitions, and returns once that is durable. A state is
    /// opaque, and under 20 KiB. After a crash, each must be the old one or the new.
    pub save_state: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            partitions: *const u32,
            states: *const seqfeed_bytes,
            count: usize,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Makes all that has been committed durable.
    pub sync: Option<unsafe extern "C" fn(context: *mut c_void) -> MaybeUninit<seqfeed_status>>,
    /// Opens a view that holds whole transactions, including every one published so far. Later
    /// writes and purges must not change the view. It is used only on the thread that opened it.
    pub open_view: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            partition: u32,
            view: *mut seqfeed_view,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Calls `seqfeed_chunk_push` with the newest change of each key that last changed above
    /// `after`, tombstones included, in seqno order. Returns `SEQFEED_FULL` if a push does, and
    /// `SEQFEED_OK` at the end of the view.
    pub scan: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            handle: *mut c_void,
            after: u64,
            chunk: *mut seqfeed_chunk<'_>,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Closes a view. The engine calls this once for each `open_view` that succeeded.
    pub close_view: Option<unsafe extern "C" fn(context: *mut c_void, handle: *mut c_void)>,
    /// Removes tombstones at or below `through`, and sets `purge_seqno` to the partition's. A view
    /// that lacks a tombstone must have a purge seqno at or above it. The high seqno is unchanged.
    pub purge: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            partition: u32,
            through: u64,
            purge_seqno: *mut u64,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Durably removes a partition's keys, and sets its high and purge seqnos to zero. Its saved
    /// state stays. After a crash, the engine calls this again.
    pub clear: Option<
        unsafe extern "C" fn(context: *mut c_void, partition: u32) -> MaybeUninit<seqfeed_status>,
    >,
    pub limits: seqfeed_limits,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_store {}

/// A table whose required callbacks are all present.
pub(super) struct CallbackStore {
    pub(super) table: seqfeed_store,
    /// The conformance suite closes what it has opened. Any other host does that itself.
    #[cfg_attr(not(feature = "testing"), allow(dead_code))]
    pub(super) closer: Option<Closer>,
}

// SAFETY: rule 3.
unsafe impl Send for CallbackStore {}
// SAFETY: rule 3.
unsafe impl Sync for CallbackStore {}

impl CallbackStore {
    /// # Safety
    ///
    /// Rule 3 must hold for as long as the result is kept.
    pub(super) unsafe fn new(table: seqfeed_store, closer: Option<Closer>) -> status::Result<Self> {
        required(table.load_state, "store.load_state")?;
        required(table.save_state, "store.save_state")?;
        required(table.sync, "store.sync")?;
        required(table.open_view, "store.open_view")?;
        required(table.scan, "store.scan")?;
        required(table.close_view, "store.close_view")?;
        Ok(Self { table, closer })
    }
}

impl Store for CallbackStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        let mut states = seqfeed_states::default();
        run_callback("load_state", self.table.load_state, &[SEQFEED_OK], |load| {
            // SAFETY: rule 3, and `states` outlives the call.
            unsafe { load(self.table.context, &raw mut states) }
        })?;
        Ok(states.finish()?)
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        let (ids, states): (Vec<_>, Vec<_>) = states
            .iter()
            .map(|(id, state)| (u32::from(*id), seqfeed_bytes::new(state)))
            .unzip();
        run_callback("save_state", self.table.save_state, &[SEQFEED_OK], |save| {
            // SAFETY: rule 3, and both arrays have this length, and outlive the call.
            unsafe { save(self.table.context, ids.as_ptr(), states.as_ptr(), ids.len()) }
        })?;
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        run_callback("sync", self.table.sync, &[SEQFEED_OK], |sync| {
            // SAFETY: rule 3.
            unsafe { sync(self.table.context) }
        })?;
        Ok(())
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        let mut view = seqfeed_view {
            size: size_of::<seqfeed_view>(),
            handle: ptr::null_mut(),
            high_seqno: 0,
            purge_seqno: 0,
        };
        run_callback("open_view", self.table.open_view, &[SEQFEED_OK], |open| {
            // SAFETY: rule 3, and `view` outlives the call.
            unsafe { open(self.table.context, partition.into(), &raw mut view) }
        })?;
        let table = &self.table;
        Ok(Box::new(CallbackView { table, view }))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        let mut purged = 0;
        run_callback("purge", self.table.purge, &[SEQFEED_OK], |purge| {
            // SAFETY: rule 3, and `purged` outlives the call.
            unsafe {
                purge(
                    self.table.context,
                    partition.into(),
                    through.0,
                    &raw mut purged,
                )
            }
        })?;
        Ok(Seqno(purged))
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        run_callback("clear", self.table.clear, &[SEQFEED_OK], |clear| {
            // SAFETY: rule 3.
            unsafe { clear(self.table.context, partition.into()) }
        })?;
        Ok(())
    }

    fn limits(&self) -> Limits {
        self.table.limits.to_limits()
    }
}

struct CallbackView<'a> {
    table: &'a seqfeed_store,
    view: seqfeed_view,
}

impl View for CallbackView<'_> {
    fn high_seqno(&self) -> Seqno {
        Seqno(self.view.high_seqno)
    }

    fn purge_seqno(&self) -> Seqno {
        Seqno(self.view.purge_seqno)
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        let mut sink = seqfeed_chunk::new(chunk);
        let expected = [SEQFEED_OK, SEQFEED_FULL];
        let status = run_callback("scan", self.table.scan, &expected, |scan| {
            // SAFETY: rule 3, the view is open, and `sink` outlives the call.
            unsafe { scan(self.table.context, self.view.handle, after.0, &raw mut sink) }
        })?;
        let has_more = sink.finish()? || status == SEQFEED_FULL;
        Ok(if has_more {
            Scanned::Part
        } else {
            Scanned::All
        })
    }
}

impl Drop for CallbackView<'_> {
    fn drop(&mut self) {
        if let Some(close) = self.table.close_view {
            // SAFETY: rule 3, and the view is open until now.
            unsafe { close(self.table.context, self.view.handle) }
        }
    }
}
