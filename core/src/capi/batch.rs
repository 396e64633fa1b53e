//! The batch handle, which `seqfeed_recv` creates. It pairs a [`Batch`] with a cursor, so that C
//! can read the changes one at a time without copying them.

use std::mem::MaybeUninit;

use super::args::{free, output_struct, required, seqfeed_bytes};
use super::change::seqfeed_change;
use super::status::{ffi_guard, seqfeed_status, seqfeed_status::*};
use crate::sync::Arc;
use crate::{Batch, Changes};

/// Changes to one partition, in seqno order, and the position after them. A batch may have no
/// changes. Until it is freed, it keeps its part of the log from being reused.
pub struct seqfeed_batch {
    /// This borrows from `batch`, so it is declared, and dropped, first.
    changes: Changes<'static>,
    batch: Arc<Batch>,
    /// The position's saved bytes, which are encoded on first use.
    position: Option<Vec<u8>>,
}

impl seqfeed_batch {
    pub(super) fn new(batch: Batch) -> Self {
        let batch = Arc::new(batch);
        // SAFETY: the value in an `Arc` does not move, and the handle keeps the `Arc` for longer
        // than the cursor.
        let borrowed = unsafe { &*Arc::as_ptr(&batch) };
        Self {
            changes: borrowed.changes(),
            batch,
            position: None,
        }
    }
}

/// Fills in the next change, or returns `SEQFEED_DONE`. The key and value are valid until the batch
/// is freed.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_batch_next(
    batch: Option<&mut seqfeed_batch>,
    change: *mut seqfeed_change,
) -> seqfeed_status {
    ffi_guard(|| {
        let batch = required(batch, "batch")?;
        // SAFETY: rule 1.
        let output = unsafe { output_struct(change, "change") }?;
        let Some(change) = batch.changes.next() else {
            return Ok(SEQFEED_DONE);
        };
        output.write(change.into());
        Ok(SEQFEED_OK)
    })
}

/// Sets `position` to where to resume once the whole batch has been applied. The bytes are valid
/// until the batch is freed.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_batch_position(
    batch: Option<&mut seqfeed_batch>,
    position: Option<&mut MaybeUninit<seqfeed_bytes>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let handle = required(batch, "batch")?;
        let encode = || handle.batch.position().to_bytes();
        let bytes = handle.position.get_or_insert_with(encode);
        required(position, "position")?.write(seqfeed_bytes::new(bytes));
        Ok(SEQFEED_OK)
    })
}

/// Frees `batch`.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_batch_free(batch: Option<Box<seqfeed_batch>>) -> seqfeed_status {
    free(batch, "batch")
}
