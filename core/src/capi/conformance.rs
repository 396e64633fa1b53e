//! Runs the conformance suite on a C map or a C store, through a table of callbacks that stands for
//! the host. It is built only with the feature `testing`.
//!
//! Each map or store that the host opens is given back to it exactly once, by `close` or by `crash`.

use std::ffi::{CString, c_char, c_void};
use std::mem::{self, MaybeUninit};
use std::path::Path;

use tempfile::TempDir;

use super::args::{SizePrefixed, array, read_struct, required, seqfeed_bytes, text};
use super::callback::{Closer, run_callback};
use super::change::seqfeed_change;
use super::engine::seqfeed_engine;
use super::map::{CallbackMap, seqfeed_map};
use super::status::{self, CallError, ffi_guard, seqfeed_status, seqfeed_status::*};
use super::store::{CallbackStore, seqfeed_store};
use crate::stores::conformance::{
    CommitFault, Duty, Failure, Harness, HostRow, check_map, check_map_with_crash, check_store,
};
use crate::{BoxError, Edit, Partition, Seqno};

/// Opens maps for `seqfeed_check_map`. `crash` may be null. A callback returns `SEQFEED_OK`, or
/// fails through `seqfeed_store_fail`, and must not throw.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_map_harness {
    pub size: usize,
    /// The host's pointer, which may be null.
    pub context: *mut c_void,
    /// Opens the map in `folder`, or creates it if the folder is empty, and fills in `map`, which
    /// arrives zeroed with `size` set. Two maps at most are open at a time.
    pub open: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            folder: *const c_char,
            map: *mut seqfeed_map,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Closes the map that has this context. Its folder may then be opened again.
    pub close: Option<unsafe extern "C" fn(map_context: *mut c_void)>,
    /// Closes a map in place of `close`, even if it fails, and leaves the next `open` as little as
    /// possible of what was not synced. If this is null, the suite takes a copy of the open map's
    /// files. That is no real crash, and cannot reveal a missing fsync.
    pub crash: Option<
        unsafe extern "C" fn(
            map_context: *mut c_void,
            folder: *const c_char,
        ) -> MaybeUninit<seqfeed_status>,
    >,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_map_harness {}

/// Opens stores for `seqfeed_check_store`, one at a time, and acts as their host. `crash` and
/// `fail_next_commit` may be null. A callback returns `SEQFEED_OK`, or fails through
/// `seqfeed_store_fail`, and must not throw.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_store_harness {
    pub size: usize,
    /// The host's pointer, which may be null.
    pub context: *mut c_void,
    /// Opens the store in `folder`, or creates it if the folder is empty, and fills in `store`,
    /// which arrives zeroed with `size` set. It needs `purge`, `clear` and four partitions.
    pub open: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            folder: *const c_char,
            store: *mut seqfeed_store,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Closes the store that has this context. Its folder may then be opened again.
    pub close: Option<unsafe extern "C" fn(store_context: *mut c_void)>,
    /// Closes a store in place of `close`, even if it fails, and leaves the next `open` as little
    /// as possible of what was not synced. If this is null, no missing sync can be revealed.
    pub crash: Option<
        unsafe extern "C" fn(
            store_context: *mut c_void,
            folder: *const c_char,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Calls the host's real commit path, which takes its lock, begins a transaction, stages every
    /// change, commits and publishes. Some cases cause it to fail. The changes have no seqnos yet.
    /// `engine` is valid for this call, and only for transactions and sync points on `partition`.
    pub commit: Option<
        unsafe extern "C" fn(
            store_context: *mut c_void,
            engine: *const seqfeed_engine,
            partition: u32,
            changes: *const seqfeed_change,
            count: usize,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Calls `seqfeed_host_rows_add` with every row of every partition, in any order. It reads them
    /// as the host's users do, and not through a view. A key that has been deleted has none.
    pub rows: Option<
        unsafe extern "C" fn(
            store_context: *mut c_void,
            rows: *mut seqfeed_host_rows,
        ) -> MaybeUninit<seqfeed_status>,
    >,
    /// Has the storage report an error in the next `commit` alone, having committed everything if
    /// `commits` is true, and otherwise nothing. If this is null, waive "FailedCommit".
    pub fail_next_commit: Option<unsafe extern "C" fn(store_context: *mut c_void, commits: bool)>,
    /// The duties to leave out, by the names that start a failure's message. This is for a host
    /// that never writes what their cases do, such as "Metadata" or "Collections".
    pub waived: *const *const c_char,
    pub waived_count: usize,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_store_harness {}

/// Collects the host's rows during one call of `rows`.
pub struct seqfeed_host_rows(Vec<HostRow>);

/// Copies in one of the host's rows.
///
/// Only inside `rows`. Never blocks. It needs the feature `testing`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_host_rows_add(
    rows: Option<&mut seqfeed_host_rows>,
    collection: u32,
    key: seqfeed_bytes,
    value: seqfeed_bytes,
) -> seqfeed_status {
    ffi_guard(|| {
        let rows = &mut required(rows, "rows")?.0;
        // SAFETY: rule 1.
        let key = unsafe { key.as_slice("key", usize::MAX) }?;
        // SAFETY: rule 1.
        let value = unsafe { value.as_slice("value", usize::MAX) }?;
        rows.push((collection, key.into(), value.into()));
        Ok(SEQFEED_OK)
    })
}

/// Checks that a map does all that a feed needs, each case in a new temporary folder. It fails with
/// `SEQFEED_ERR_STORE` at the first duty that is broken, which the message names and explains.
///
/// Any thread. Blocks on the store. It needs the feature `testing`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_check_map(harness: *const seqfeed_map_harness) -> seqfeed_status {
    ffi_guard(|| {
        // SAFETY: rule 1.
        let harness = unsafe { read_struct(harness, "harness") }?;
        required(harness.open, "harness.open")?;
        let close = required(harness.close, "harness.close")?;
        let open = |folder: &Path| {
            // SAFETY: rule 3, which holds for a map until it is closed. A zeroed map is all nulls.
            unsafe {
                let map: seqfeed_map = open_in(folder, harness.open, harness.context)?;
                let closer = Closer::new(close, map.context);
                Ok(CallbackMap::new(read_struct(&map, "map")?, Some(closer))?)
            }
        };
        let crash = |mut map: CallbackMap, folder: &Path| {
            // SAFETY: rule 3, and nothing else has the map.
            unsafe { crash_in(folder, harness.crash, map.closer.take()) }
        };
        report(match harness.crash {
            None => check_map(open),
            Some(_) => check_map_with_crash(open, crash),
        })
    })
}

/// As `seqfeed_check_map`, for a store and its host's commit path.
///
/// Any thread. Blocks on the store. It needs the feature `testing`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_check_store(
    harness: *const seqfeed_store_harness,
) -> seqfeed_status {
    ffi_guard(|| {
        // SAFETY: rule 1.
        let host = unsafe { read_struct(harness, "harness") }?;
        required(host.open, "harness.open")?;
        required(host.close, "harness.close")?;
        required(host.commit, "harness.commit")?;
        required(host.rows, "harness.rows")?;
        // SAFETY: rule 1.
        let names = unsafe { array(host.waived, host.waived_count, "harness.waived", usize::MAX) }?;
        // SAFETY: rule 1.
        let waived = names.iter().map(|&name| unsafe { text(name, "duty") });
        report(check_store(&mut CallbackHarness {
            host,
            waived: waived.collect::<status::Result<_>>()?,
            folder: None,
        }))
    })
}

fn report(outcome: Result<(), Failure>) -> status::Result<seqfeed_status> {
    outcome.map_err(|failure| CallError::new(SEQFEED_ERR_STORE, failure))?;
    Ok(SEQFEED_OK)
}

fn c_path(folder: &Path) -> Result<CString, BoxError> {
    Ok(CString::new(folder.as_os_str().as_encoded_bytes())?)
}

/// Has the host open a map or a store, and returns the table that it has filled in.
///
/// # Safety
///
/// Rule 3 must hold, and a `T` must be valid when zeroed.
unsafe fn open_in<T: SizePrefixed>(
    folder: &Path,
    open: Option<
        unsafe extern "C" fn(*mut c_void, *const c_char, *mut T) -> MaybeUninit<seqfeed_status>,
    >,
    context: *mut c_void,
) -> Result<T, BoxError> {
    let (folder, mut table) = (c_path(folder)?, MaybeUninit::<T>::zeroed());
    // SAFETY: a `SizePrefixed` starts with its size, and the caller guarantees the rest.
    unsafe {
        table.as_mut_ptr().cast::<usize>().write(size_of::<T>());
        run_callback("open", open, &[SEQFEED_OK], |open| {
            open(context, folder.as_ptr(), table.as_mut_ptr())
        })?;
        Ok(table.assume_init())
    }
}

/// Has the host crash what `closer` would have closed.
///
/// # Safety
///
/// Rule 3 must hold, and no callback may be called with that context afterwards.
unsafe fn crash_in(
    folder: &Path,
    crash: Option<unsafe extern "C" fn(*mut c_void, *const c_char) -> MaybeUninit<seqfeed_status>>,
    closer: Option<Closer>,
) -> Result<(), BoxError> {
    let (folder, closer) = (c_path(folder)?, required(closer, "close")?);
    run_callback("crash", crash, &[SEQFEED_OK], |crash| {
        // SAFETY: the caller's guarantees, and `folder` outlives the call.
        unsafe { crash(mem::ManuallyDrop::new(closer).context, folder.as_ptr()) }
    })?;
    Ok(())
}

struct CallbackHarness<'a> {
    host: seqfeed_store_harness,
    waived: Vec<&'a str>,
    folder: Option<TempDir>,
}

impl CallbackHarness<'_> {
    fn folder(&self) -> Result<&Path, BoxError> {
        Ok(self.folder.as_ref().ok_or("no store is open")?.path())
    }

    fn open(&self) -> Result<CallbackStore, BoxError> {
        let (host, close) = (&self.host, required(self.host.close, "close")?);
        // SAFETY: rule 3, which holds for a store until it is closed. A zeroed store is all nulls.
        unsafe {
            let store: seqfeed_store = open_in(self.folder()?, host.open, host.context)?;
            let closer = Closer::new(close, store.context);
            Ok(CallbackStore::new(
                read_struct(&store, "store")?,
                Some(closer),
            )?)
        }
    }
}

impl Harness for CallbackHarness<'_> {
    type Store = CallbackStore;

    fn create(&mut self) -> Result<CallbackStore, BoxError> {
        self.folder = Some(TempDir::new()?);
        self.open()
    }

    fn commit(
        &mut self,
        store: &CallbackStore,
        partition: &Partition,
        edits: &[Edit<'_>],
    ) -> Result<(), BoxError> {
        let (engine, id) = (
            seqfeed_engine::of_partition(partition),
            partition.id().into(),
        );
        let changes = edits.iter().map(|edit| edit.at(Seqno::ZERO).into());
        let changes: Vec<seqfeed_change> = changes.collect();
        run_callback("commit", self.host.commit, &[SEQFEED_OK], |commit| {
            // SAFETY: rule 3, and the arguments outlive the call.
            unsafe {
                commit(
                    store.table.context,
                    &engine,
                    id,
                    changes.as_ptr(),
                    changes.len(),
                )
            }
        })?;
        Ok(())
    }

    fn rows(&mut self, store: &CallbackStore) -> Result<Vec<HostRow>, BoxError> {
        let mut rows = seqfeed_host_rows(Vec::new());
        run_callback("rows", self.host.rows, &[SEQFEED_OK], |read| {
            // SAFETY: rule 3, and `rows` outlives the call.
            unsafe { read(store.table.context, &raw mut rows) }
        })?;
        Ok(rows.0)
    }

    fn fail_next_commit(
        &mut self,
        store: &CallbackStore,
        fault: CommitFault,
    ) -> Result<(), BoxError> {
        let fail = required(self.host.fail_next_commit, "harness.fail_next_commit")?;
        // SAFETY: rule 3.
        unsafe { fail(store.table.context, fault == CommitFault::AfterCommit) };
        Ok(())
    }

    fn reopen(&mut self, store: CallbackStore) -> Result<CallbackStore, BoxError> {
        drop(store);
        self.open()
    }

    fn crash(&mut self, mut store: CallbackStore) -> Result<CallbackStore, BoxError> {
        if self.host.crash.is_some() {
            // SAFETY: rule 3, and the store is only dropped after this.
            unsafe { crash_in(self.folder()?, self.host.crash, store.closer.take()) }?;
        }
        self.reopen(store)
    }

    fn waives(&self, duty: Duty) -> bool {
        self.waived.contains(&&*format!("{duty:?}"))
    }
}
