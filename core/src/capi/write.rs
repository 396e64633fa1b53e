//! The write handle, which is a [`WriteTransaction`] on a feed. It holds the feed's write lock, so
//! unlike any other handle it stays on one thread.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::args::{free, handle_slot, into_handle, required, seqfeed_bytes, text};
use super::change::seqfeed_change;
use super::feed::seqfeed_feed;
use super::status::{CallError, ffi_guard, seqfeed_status, seqfeed_status::*};
use super::transaction::seqfeed_durability;
use crate::stores::map::{Feed, WriteError, WriteTransaction};
use crate::sync::Arc;

/// Writes to a feed's tables, which are held in memory and commit as one batch. It must be used,
/// and ended, on the thread that began it. Until then other writers wait, and so do the functions
/// that block on the store, which therefore deadlock on that thread.
pub struct seqfeed_write {
    /// This borrows from `_feed`, so it is declared, and dropped, first.
    transaction: WriteTransaction<'static>,
    _feed: Arc<Feed>,
    /// The bytes that C borrowed in its last call of `seqfeed_write_get`.
    value: Option<Vec<u8>>,
}

/// Starts a write, which ends with `seqfeed_write_commit` or `seqfeed_write_abort`.
///
/// Any thread that has none open. Blocks on the store, and for a write under way.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_write_begin(
    feed: Option<&seqfeed_feed>,
    write: Option<&mut MaybeUninit<*mut seqfeed_write>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let slot = handle_slot(write, "write")?;
        let feed = Arc::clone(&required(feed, "feed")?.feed);
        // SAFETY: the value in an `Arc` does not move, and the handle keeps the `Arc` until the
        // transaction has ended.
        let borrowed = unsafe { &*Arc::as_ptr(&feed) };
        *slot = into_handle(seqfeed_write {
            transaction: borrowed.begin_write()?,
            _feed: feed,
            value: None,
        });
        Ok(SEQFEED_OK)
    })
}

/// Copies in a change to a fed table. The feed chooses its seqno and its collection, whatever
/// `change` has. Unless `seqno` is null, it is set to the seqno in the key's partition, or to zero
/// for the deletion of an absent key, which is no change.
///
/// After `SEQFEED_ERR_STORE` the write can only be aborted. Any other error leaves it unchanged.
///
/// The write's thread. Blocks on the store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_write_stage(
    write: Option<&mut seqfeed_write>,
    table: *const c_char,
    change: *const seqfeed_change,
    seqno: *mut u64,
) -> seqfeed_status {
    ffi_guard(|| {
        let transaction = &required(write, "write")?.transaction;
        // SAFETY: rule 1.
        let (table, change) = unsafe { (text(table, "table")?, seqfeed_change::from_c(change)?) };
        let staged = transaction.open_table(table)?.apply(change.edit())?;
        if !seqno.is_null() {
            // SAFETY: rule 1. It may point into the change, so it cannot be a `&mut`.
            unsafe { seqno.write(staged.map_or(0, |staged| staged.0)) };
        }
        Ok(SEQFEED_OK)
    })
}

/// Copies in a write to a table that is not fed: it commits with the rest, and reaches no
/// subscriber. A null `value` deletes the key. An error leaves the write unchanged.
///
/// The write's thread. Calls only the map's `check_table` and `check_unfed_write`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_write_stage_unfed(
    write: Option<&mut seqfeed_write>,
    table: *const c_char,
    key: seqfeed_bytes,
    value: Option<&seqfeed_bytes>,
) -> seqfeed_status {
    ffi_guard(|| {
        let transaction = &required(write, "write")?.transaction;
        // SAFETY: rule 1.
        let (table, key, value) = unsafe {
            let value = value.map(|value| value.as_slice("value", usize::MAX));
            let (table, key) = (text(table, "table")?, key.as_slice("key", usize::MAX)?);
            (table, key, value.transpose()?)
        };
        let mut table = transaction.open_unfed_table(table)?;
        match value {
            Some(value) => table.insert(key, value)?,
            None => table.remove(key)?,
        }
        Ok(SEQFEED_OK)
    })
}

/// Sets `value` to that of `key` as the write has left it so far, or returns `SEQFEED_ABSENT`. The
/// bytes are valid until the next call of this, or the write's end. The table need not be fed, and
/// the commit then creates it. After `SEQFEED_ERR_STORE` the write can only be aborted.
///
/// The write's thread. Blocks on the store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_write_get(
    write: Option<&mut seqfeed_write>,
    table: *const c_char,
    key: seqfeed_bytes,
    value: Option<&mut MaybeUninit<seqfeed_bytes>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let (write, output) = (required(write, "write")?, required(value, "value")?);
        // SAFETY: rule 1.
        let (table, key) = unsafe { (text(table, "table")?, key.as_slice("key", usize::MAX)?) };
        write.value = match write.transaction.open_table(table) {
            Err(WriteError::NotFed(_)) => write.transaction.open_unfed_table(table)?.get(key)?,
            fed => fed?.get(key)?,
        };
        let found = write.value.as_deref();
        output.write(seqfeed_bytes::new(found.unwrap_or_default()));
        Ok(found.map_or(SEQFEED_ABSENT, |_| SEQFEED_OK))
    })
}

/// Commits, publishes the changes, and frees `write`. A synced commit lets the next writer in, and
/// then shares a sync with the others that wait. A buffered one becomes durable with the next sync.
///
/// After `SEQFEED_ERR_IN_DOUBT` the partitions that it wrote to recover to what the map has, or are
/// fenced. After any other error, the write has been aborted.
///
/// The write's thread. Blocks on the store, and never on a subscriber.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_write_commit(
    write: Option<Box<seqfeed_write>>,
    durability: MaybeUninit<seqfeed_durability>,
) -> seqfeed_status {
    ffi_guard(|| {
        let mut write = required(write, "write")?;
        // SAFETY: C has passed a `seqfeed_durability`.
        let durability = unsafe { seqfeed_durability::from_c(durability) }.map_err(|number| {
            CallError::invalid(format_args!(
                "{number} is not a seqfeed_durability, so the write was aborted"
            ))
        })?;
        write.transaction.set_durability(durability);
        write.transaction.commit()?;
        Ok(SEQFEED_OK)
    })
}

/// Discards the changes, and frees `write`. Its seqnos are used again.
///
/// The write's thread. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_write_abort(write: Option<Box<seqfeed_write>>) -> seqfeed_status {
    free(write, "write")
}
