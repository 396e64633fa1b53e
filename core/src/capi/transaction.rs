//! Transactions, and the three outcomes of a commit.

use std::mem::MaybeUninit;

use super::args::{free, handle_slot, into_handle, number_in, required};
use super::change::seqfeed_change;
use super::engine::seqfeed_engine;
use super::status::{Error, enter, seqfeed_status, seqfeed_status::*};
use crate::sync::Arc;
use crate::{Durability, Partition, Seqno, Transaction};
use seqfeed_durability::*;

/// Whether a commit will survive a crash.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum seqfeed_durability {
    /// It will, and so will every earlier commit to its partition.
    SEQFEED_SYNCED = 1,
    /// Not yet. The host reports it through a `seqfeed_sync_point` once it will.
    SEQFEED_BUFFERED = 2,
}

/// Changes to one partition, which subscribers get together or not at all. It ends with one of
/// `seqfeed_txn_publish`, `seqfeed_txn_abort` and `seqfeed_txn_abandon`.
pub struct seqfeed_txn {
    /// Borrows from `partition`, so it is declared, and dropped, first.
    transaction: Transaction<'static>,
    _partition: Arc<Partition>,
}

/// Starts a transaction. The host orders a partition's writers, from here to the transaction's
/// end: an overlapping one is `SEQFEED_ERR_BUSY`, not a wait.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_txn_begin(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    txn: Option<&mut MaybeUninit<*mut seqfeed_txn>>,
) -> seqfeed_status {
    enter(|| {
        let slot = handle_slot(txn, "txn")?;
        let partition = Arc::clone(required(engine, "engine")?.partition(partition)?);
        // SAFETY: what an `Arc` holds does not move, and the handle keeps this one until the
        // transaction has ended.
        let borrowed = unsafe { &*Arc::as_ptr(&partition) };
        *slot = into_handle(seqfeed_txn {
            transaction: borrowed.begin()?,
            _partition: partition,
        });
        Ok(SEQFEED_OK)
    })
}

/// Copies in `change`, unseen as yet, and gives the seqno to commit it with. That is the next one
/// if `change->seqno` is zero; the host's own must rise, and may leave gaps. After an error, the
/// transaction is as it was.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_txn_stage(
    txn: Option<&mut seqfeed_txn>,
    change: *const seqfeed_change,
    seqno: *mut u64,
) -> seqfeed_status {
    enter(|| {
        let transaction = &mut required(txn, "txn")?.transaction;
        if seqno.is_null() {
            return Err(Error::null("seqno"));
        }
        // SAFETY: rule 1.
        let change = unsafe { seqfeed_change::get(change) }?;
        match change.seqno() {
            Seqno::ZERO => _ = transaction.stage(change.edit())?,
            chosen => transaction.stage_at(chosen, change.edit())?,
        }
        // SAFETY: rule 1, and it is not null. It may point into the change, so it is no `&mut`.
        unsafe { seqno.write(transaction.last_seqno().0) };
        Ok(SEQFEED_OK)
    })
}

/// The store has committed the changes: shows them to subscribers, and frees `txn`. It fails only
/// on a bad argument, and a bad `durability` abandons the transaction.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_txn_publish(
    txn: Option<Box<seqfeed_txn>>,
    durability: MaybeUninit<seqfeed_durability>,
) -> seqfeed_status {
    enter(|| {
        let txn = required(txn, "txn")?;
        // SAFETY: `seqfeed_durability` is `repr(i32)`, and C has passed one.
        let durability = match unsafe { number_in(durability) } {
            number if number == SEQFEED_SYNCED as i32 => Durability::Synced,
            number if number == SEQFEED_BUFFERED as i32 => Durability::Buffered,
            number => {
                return Err(Error::invalid(format_args!(
                    "{number} is not a seqfeed_durability, so the transaction was abandoned"
                )));
            }
        };
        txn.transaction.publish(durability);
        Ok(SEQFEED_OK)
    })
}

/// The store has not committed the changes, and never will: frees `txn`. Its seqnos are used again.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_txn_abort(txn: Option<Box<seqfeed_txn>>) -> seqfeed_status {
    enter(|| {
        let txn = required(txn, "txn")?;
        txn.transaction.abort();
        Ok(SEQFEED_OK)
    })
}

/// The store may have committed the changes: frees `txn`. If any were staged, the partition takes
/// no writes while the engine asks the store what it holds.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_txn_abandon(txn: Option<Box<seqfeed_txn>>) -> seqfeed_status {
    free(txn, "txn")
}
