//! The transaction handle, through which a C host writes. The host stages its changes, commits them
//! to its own store, and then reports the outcome: publish if the commit succeeded, abort if it
//! certainly failed, and abandon if it cannot tell.

use std::mem::MaybeUninit;

use super::args::{enum_value, free, handle_slot, into_handle, required};
use super::change::seqfeed_change;
use super::engine::seqfeed_engine;
use super::status::{CallError, ffi_guard, seqfeed_status, seqfeed_status::*};
use crate::sync::Arc;
use crate::{Durability, Partition, Seqno, Transaction};
use seqfeed_durability::*;

/// Whether a commit will survive a crash.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum seqfeed_durability {
    /// The commit will survive, and so will every earlier commit to its partition.
    SEQFEED_SYNCED = 1,
    /// The commit is not durable yet. On a store, the host reports when it is with a
    /// `seqfeed_sync_point`. On a map, it calls `seqfeed_feed_sync`.
    SEQFEED_BUFFERED = 2,
}

impl seqfeed_durability {
    /// Returns the number as an error, if it matches no variant.
    ///
    /// # Safety
    ///
    /// The bytes must be initialised.
    pub(super) unsafe fn from_c(value: MaybeUninit<Self>) -> Result<Durability, i32> {
        // SAFETY: `Self` is `repr(i32)`, and the caller guarantees the rest.
        match unsafe { enum_value(value) } {
            number if number == SEQFEED_SYNCED as i32 => Ok(Durability::Synced),
            number if number == SEQFEED_BUFFERED as i32 => Ok(Durability::Buffered),
            number => Err(number),
        }
    }
}

/// Changes to one partition, which subscribers get together or not at all. It ends with one of
/// `seqfeed_txn_publish`, `seqfeed_txn_abort` and `seqfeed_txn_abandon`.
pub struct seqfeed_txn {
    /// This borrows from `_partition`, so it is declared, and dropped, first.
    transaction: Transaction<'static>,
    _partition: Arc<Partition>,
}

/// Starts a transaction. The host must serialise a partition's writers, from here to the
/// transaction's end: an overlapping transaction fails with `SEQFEED_ERR_BUSY`, and does not wait.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_txn_begin(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    txn: Option<&mut MaybeUninit<*mut seqfeed_txn>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let slot = handle_slot(txn, "txn")?;
        let engine = required(engine, "engine")?;
        engine.check_not_a_feed("seqfeed_txn_begin")?;
        let partition = Arc::clone(engine.partition(partition)?);
        // SAFETY: the value in an `Arc` does not move, and the handle keeps the `Arc` until the
        // transaction has ended.
        let borrowed = unsafe { &*Arc::as_ptr(&partition) };
        *slot = into_handle(seqfeed_txn {
            transaction: borrowed.begin()?,
            _partition: partition,
        });
        Ok(SEQFEED_OK)
    })
}

/// Copies in `change`, which subscribers cannot see yet, and sets `seqno` to the seqno to commit it
/// with. If `change->seqno` is zero, that is the next seqno. Seqnos that the host chooses must
/// rise, and may leave gaps. An error leaves the transaction unchanged.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_txn_stage(
    txn: Option<&mut seqfeed_txn>,
    change: *const seqfeed_change,
    seqno: *mut u64,
) -> seqfeed_status {
    ffi_guard(|| {
        let transaction = &mut required(txn, "txn")?.transaction;
        if seqno.is_null() {
            return Err(CallError::null("seqno"));
        }
        // SAFETY: rule 1.
        let change = unsafe { seqfeed_change::from_c(change) }?;
        match change.seqno() {
            Seqno::ZERO => _ = transaction.stage(change.edit())?,
            chosen => transaction.stage_at(chosen, change.edit())?,
        }
        // SAFETY: rule 1, and `seqno` is not null. It may point into the change, so it cannot be a
        // `&mut`.
        unsafe { seqno.write(transaction.last_seqno().0) };
        Ok(SEQFEED_OK)
    })
}

/// Reports that the store has committed the changes: shows them to subscribers, and frees `txn`.
/// Fails only on a bad argument, and a bad `durability` abandons the transaction.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_txn_publish(
    txn: Option<Box<seqfeed_txn>>,
    durability: MaybeUninit<seqfeed_durability>,
) -> seqfeed_status {
    ffi_guard(|| {
        let txn = required(txn, "txn")?;
        // SAFETY: C has passed a `seqfeed_durability`.
        let durability = unsafe { seqfeed_durability::from_c(durability) }.map_err(|number| {
            CallError::invalid(format_args!(
                "{number} is not a seqfeed_durability, so the transaction was abandoned"
            ))
        })?;
        txn.transaction.publish(durability);
        Ok(SEQFEED_OK)
    })
}

/// Reports that the store has not committed the changes and never will, and frees `txn`. Its seqnos
/// are used again.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_txn_abort(txn: Option<Box<seqfeed_txn>>) -> seqfeed_status {
    ffi_guard(|| {
        let txn = required(txn, "txn")?;
        txn.transaction.abort();
        Ok(SEQFEED_OK)
    })
}

/// Reports that the store may have committed the changes, and frees `txn`. If any were staged, the
/// partition accepts no writes until the engine has read from the store what it holds.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_txn_abandon(txn: Option<Box<seqfeed_txn>>) -> seqfeed_status {
    free(txn, "txn")
}
