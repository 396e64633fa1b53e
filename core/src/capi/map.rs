//! Implements [`Map`] over the table of callbacks that C passes to `seqfeed_feed_attach`. The feed
//! calls it from several threads at once. An optional callback that is null does what the trait's
//! default does.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::ptr;

use super::args::{SizePrefixed, required, seqfeed_bytes};
use super::callback::{Closer, run_callback};
use super::limits::seqfeed_limits;
use super::rows::seqfeed_rows;
use super::status::{self, CallError, seqfeed_status, seqfeed_status::*};
use crate::stores::map::{ApplyError, Map, MapSnapshot, RowVisitor, WriteBatch};
use crate::{BoxError, Limits};

/// One write of a batch.
#[repr(C)]
pub struct seqfeed_row_write {
    pub key: seqfeed_bytes,
    /// Empty in a deletion.
    pub value: seqfeed_bytes,
    pub is_delete: bool,
}

/// The writes of a batch to one table, in no order. No key comes twice. A table with no writes is
/// only to be created.
#[repr(C)]
pub struct seqfeed_table_writes {
    pub table: *const c_char,
    pub writes: *const seqfeed_row_write,
    pub write_count: usize,
}

/// The host's storage: named tables of byte keys in `memcmp` order, with atomic batches and
/// snapshots. A table that does not exist has no rows. The feed keeps its history in the table
/// "seqfeed.history", whose keys have up to 13 bytes and whose values up to 21 MiB, or 41 MiB
/// where old values are kept. The callbacks from `last` onwards may be null.
///
/// A callback returns `SEQFEED_OK`, or fails through `seqfeed_store_fail`. It may block. It runs on
/// one of the engine's threads, or on a thread that called a function that blocks on the store,
/// concurrently with other callbacks. It must not throw or `longjmp`, nor call a function that
/// takes the feed or its engine. Its arguments are valid only until it returns.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_map {
    pub size: usize,
    /// The host's pointer, which may be null. It is in use until `seqfeed_feed_close` has freed the
    /// feed, or `seqfeed_feed_attach` fails, and the host destroys it after that.
    pub context: *mut c_void,
    /// Sets `snapshot` to the host's pointer for the tables as they are now, with every batch whole
    /// or absent. It is used only on the thread that opened it, which may have several.
    pub open_snapshot: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            snapshot: *mut *mut c_void,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Closes a snapshot. The feed calls this once for each `open_snapshot` that succeeded.
    pub close_snapshot: Option<unsafe extern "C" fn(context: *mut c_void, snapshot: *mut c_void)>,
    /// Calls `seqfeed_rows_push` with the row of `key`, if there is one. Like `scan` and `last`, it
    /// may return whatever the push did.
    pub get: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            snapshot: *mut c_void,
            table: *const c_char,
            key: seqfeed_bytes,
            rows: *mut seqfeed_rows<'_>,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Calls `seqfeed_rows_push` with the rows from `start` on, in key order, for as long as it
    /// returns `SEQFEED_OK`. Unless `end` is null, no row at or above it is wanted. The push checks
    /// that too, so `end` is only for a map that can use it to read less.
    pub scan: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            snapshot: *mut c_void,
            table: *const c_char,
            start: seqfeed_bytes,
            end: *const seqfeed_bytes,
            rows: *mut seqfeed_rows<'_>,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Commits the writes to `table_count` tables atomically, and creates any table that is
    /// missing. They need not be durable until the next `sync`, but a crash may lose only the
    /// latest batches. `seqfeed_store_fail` says that the batch may have been committed, and
    /// `seqfeed_store_refuse` that none of it has been or will be.
    pub apply: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            tables: *const seqfeed_table_writes,
            table_count: usize,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Makes every batch that has been applied durable.
    pub sync: Option<unsafe extern "C" fn(context: *mut c_void) -> MaybeUninit<seqfeed_status>>,
    /// Calls `seqfeed_rows_push` with the last row from `start` on and below `end`, if there is
    /// one. If this is null the feed scans the range, which slows attaching and compaction.
    pub last: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            snapshot: *mut c_void,
            table: *const c_char,
            start: seqfeed_bytes,
            end: seqfeed_bytes,
            rows: *mut seqfeed_rows<'_>,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Fails if the map can have no table of this name. It is asked before a table is fed, or
    /// is written to unfed.
    pub check_table: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            table: *const c_char,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Fails if `apply` could not make this write to a table that is not fed. That refuses only
    /// this write. The table's name is also checked alone, with a key of one zero byte.
    pub check_unfed_write: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            table: *const c_char,
            key: seqfeed_bytes,
            value: seqfeed_bytes,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Deletes a table that has been dropped and has no rows. If this is null, the table stays.
    pub delete_table: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            table: *const c_char,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Checks the map's own checksums, or returns `SEQFEED_TIMEOUT` if that cannot be done just
    /// now. The feed asks before it takes a row that differs from its history for a write, and not
    /// for damage. A failure fences every partition. Null suits a map that verifies what it reads.
    pub check_integrity:
        Option<unsafe extern "C" fn(context: *mut c_void) -> MaybeUninit<seqfeed_status>>,
    pub limits: seqfeed_limits,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_map {}

/// A table whose required callbacks are all present.
pub(super) struct CallbackMap {
    callbacks: seqfeed_map,
    /// The conformance suite closes what it has opened. Any other host does that itself.
    #[cfg_attr(not(feature = "testing"), allow(dead_code))]
    pub(super) closer: Option<Closer>,
}

// SAFETY: rule 3.
unsafe impl Send for CallbackMap {}
// SAFETY: rule 3.
unsafe impl Sync for CallbackMap {}

impl CallbackMap {
    /// # Safety
    ///
    /// Rule 3 must hold for as long as the result is kept.
    pub(super) unsafe fn new(
        callbacks: seqfeed_map,
        closer: Option<Closer>,
    ) -> status::Result<Self> {
        required(callbacks.open_snapshot, "map.open_snapshot")?;
        required(callbacks.close_snapshot, "map.close_snapshot")?;
        required(callbacks.get, "map.get")?;
        required(callbacks.scan, "map.scan")?;
        required(callbacks.apply, "map.apply")?;
        required(callbacks.sync, "map.sync")?;
        Ok(Self { callbacks, closer })
    }
}

/// Only a history that a Rust host wrote can have a name that C cannot.
fn c_name(table: &str) -> status::Result<CString> {
    CString::new(table)
        .map_err(|_| CallError::invalid(format_args!("the table name {table:?} has a zero byte")))
}

/// Runs a callback that takes a table's name, unless it is null.
fn run_if_present<F>(
    name: &str,
    callback: Option<F>,
    table: &str,
    invoke: impl FnOnce(F, *const c_char) -> MaybeUninit<seqfeed_status>,
) -> Result<(), BoxError> {
    // A name that C cannot hold is refused even if the map has no check of its own.
    let table = c_name(table)?;
    if callback.is_some() {
        run_callback(name, callback, &[SEQFEED_OK], |callback| {
            invoke(callback, table.as_ptr())
        })?;
    }
    Ok(())
}

impl Map for CallbackMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        let (map, mut handle) = (&self.callbacks, ptr::null_mut());
        run_callback("open_snapshot", map.open_snapshot, &[SEQFEED_OK], |open| {
            // SAFETY: rule 3, and `handle` outlives the call.
            unsafe { open(map.context, &raw mut handle) }
        })?;
        Ok(Box::new(CallbackSnapshot { map, handle }))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let to_c = |(key, value): (&[u8], Option<&[u8]>)| seqfeed_row_write {
            key: seqfeed_bytes::new(key),
            value: seqfeed_bytes::new(value.unwrap_or_default()),
            is_delete: value.is_none(),
        };
        let owned = (batch.tables())
            .map(|(table, writes)| Ok((c_name(table)?, Vec::from_iter(writes.map(to_c)))))
            .collect::<Result<Vec<_>, BoxError>>()
            .map_err(ApplyError::NotCommitted)?;
        let tables = Vec::from_iter(owned.iter().map(|(table, writes)| seqfeed_table_writes {
            table: table.as_ptr(),
            writes: writes.as_ptr(),
            write_count: writes.len(),
        }));
        let applied = run_callback("apply", self.callbacks.apply, &[SEQFEED_OK], |apply| {
            // SAFETY: rule 3, and `tables` and all that it points to outlive the call.
            unsafe { apply(self.callbacks.context, tables.as_ptr(), tables.len()) }
        });
        applied.map(drop).map_err(|error| match error.status() {
            SEQFEED_ERR_REFUSED => ApplyError::NotCommitted(error.into()),
            _ => ApplyError::InDoubt(error.into()),
        })
    }

    fn sync(&self) -> Result<(), BoxError> {
        run_callback("sync", self.callbacks.sync, &[SEQFEED_OK], |sync| {
            // SAFETY: rule 3.
            unsafe { sync(self.callbacks.context) }
        })?;
        Ok(())
    }

    fn check_table(&self, table: &str) -> Result<(), BoxError> {
        run_if_present(
            "check_table",
            self.callbacks.check_table,
            table,
            |check, table| {
                // SAFETY: rule 3.
                unsafe { check(self.callbacks.context, table) }
            },
        )
    }

    fn check_unfed_write(&self, table: &str, key: &[u8], value: &[u8]) -> Result<(), BoxError> {
        let (key, value) = (seqfeed_bytes::new(key), seqfeed_bytes::new(value));
        let check = self.callbacks.check_unfed_write;
        run_if_present("check_unfed_write", check, table, |check, table| {
            // SAFETY: rule 3.
            unsafe { check(self.callbacks.context, table, key, value) }
        })
    }

    fn delete_table(&self, table: &str) -> Result<(), BoxError> {
        let delete = self.callbacks.delete_table;
        run_if_present("delete_table", delete, table, |delete, table| {
            // SAFETY: rule 3.
            unsafe { delete(self.callbacks.context, table) }
        })
    }

    fn check_integrity(&self) -> Result<bool, BoxError> {
        let check @ Some(_) = self.callbacks.check_integrity else {
            return Ok(true);
        };
        let expected = [SEQFEED_OK, SEQFEED_TIMEOUT];
        let status = run_callback("check_integrity", check, &expected, |check| {
            // SAFETY: rule 3.
            unsafe { check(self.callbacks.context) }
        })?;
        Ok(status == SEQFEED_OK)
    }

    fn limits(&self) -> Limits {
        self.callbacks.limits.to_limits()
    }
}

struct CallbackSnapshot<'a> {
    map: &'a seqfeed_map,
    handle: *mut c_void,
}

/// Runs a callback that pushes rows of `table` to `rows`.
fn read<F>(
    name: &str,
    callback: Option<F>,
    table: &str,
    mut rows: seqfeed_rows<'_>,
    invoke: impl FnOnce(F, *const c_char, *mut seqfeed_rows<'_>) -> MaybeUninit<seqfeed_status>,
) -> Result<(), BoxError> {
    let table = c_name(table)?;
    run_callback(name, callback, &[SEQFEED_OK, SEQFEED_DONE], |callback| {
        invoke(callback, table.as_ptr(), &raw mut rows)
    })?;
    Ok(rows.finish()?)
}

impl MapSnapshot for CallbackSnapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        let mut visit = |found: &[u8], value: &[u8]| {
            if found == key {
                visit(value);
            }
            ControlFlow::Break(())
        };
        let rows = seqfeed_rows::new((key, None), &mut visit);
        let key = seqfeed_bytes::new(key);
        read("get", self.map.get, table, rows, |get, table, rows| {
            // SAFETY: rule 3, the snapshot is open, and the arguments outlive the call.
            unsafe { get(self.map.context, self.handle, table, key, rows) }
        })
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let rows = seqfeed_rows::new((start, end), visit);
        let (start, end) = (seqfeed_bytes::new(start), end.map(seqfeed_bytes::new));
        let end = end.as_ref().map_or(ptr::null(), ptr::from_ref);
        read("scan", self.map.scan, table, rows, |scan, table, rows| {
            // SAFETY: rule 3, the snapshot is open, and the arguments outlive the call.
            unsafe { scan(self.map.context, self.handle, table, start, end, rows) }
        })
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        if self.map.last.is_none() {
            let mut last = None;
            self.scan(table, start, Some(end), &mut |key, _| {
                last = Some(key.to_vec());
                ControlFlow::Continue(())
            })?;
            return last.map_or(Ok(()), |key| {
                self.get(table, &key, &mut |value| visit(&key, value))
            });
        }
        let mut visit = |key: &[u8], value: &[u8]| {
            visit(key, value);
            ControlFlow::Break(())
        };
        let rows = seqfeed_rows::new((start, Some(end)), &mut visit);
        let (start, end) = (seqfeed_bytes::new(start), seqfeed_bytes::new(end));
        read("last", self.map.last, table, rows, |last, table, rows| {
            // SAFETY: rule 3, the snapshot is open, and the arguments outlive the call.
            unsafe { last(self.map.context, self.handle, table, start, end, rows) }
        })
    }
}

impl Drop for CallbackSnapshot<'_> {
    fn drop(&mut self) {
        if let Some(close) = self.map.close_snapshot {
            // SAFETY: rule 3, and the snapshot is open until now.
            unsafe { close(self.map.context, self.handle) }
        }
    }
}
