//! A batch, with a cursor over its changes.

use std::mem::MaybeUninit;

use super::args::{Output, free, required, seqfeed_bytes};
use super::change::seqfeed_change;
use super::status::{enter, seqfeed_status, seqfeed_status::*};
use crate::sync::Arc;
use crate::{Batch, Changes};

/// Changes to one partition, in seqno order, and the position after them. It may have no changes.
/// It keeps its part of the log from being reused until it is freed.
pub struct seqfeed_batch {
    /// Borrows from `batch`, so it is declared, and dropped, first.
    changes: Changes<'static>,
    batch: Arc<Batch>,
    /// Encoded when it is first asked for.
    position: Option<Vec<u8>>,
}

impl seqfeed_batch {
    pub(super) fn new(batch: Batch) -> Self {
        let batch = Arc::new(batch);
        // SAFETY: what an `Arc` holds does not move, and the handle keeps this one for longer than
        // the cursor.
        let borrowed = unsafe { &*Arc::as_ptr(&batch) };
        Self {
            changes: borrowed.changes(),
            batch,
            position: None,
        }
    }
}

/// Fills in the next change, or returns `SEQFEED_DONE`. Its key and value last until the batch is
/// freed.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_batch_next(
    batch: Option<&mut seqfeed_batch>,
    change: *mut seqfeed_change,
) -> seqfeed_status {
    enter(|| {
        let batch = required(batch, "batch")?;
        // SAFETY: rule 1.
        let mut output = unsafe { Output::new(change, "change") }?;
        let Some(change) = batch.changes.next() else {
            return Ok(SEQFEED_DONE);
        };
        output.write(change.into());
        Ok(SEQFEED_OK)
    })
}

/// Gives the position to resume from once all of the batch has been applied. Its bytes last until
/// the batch is freed.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_batch_position(
    batch: Option<&mut seqfeed_batch>,
    position: Option<&mut MaybeUninit<seqfeed_bytes>>,
) -> seqfeed_status {
    enter(|| {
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
