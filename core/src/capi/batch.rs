//! The batch handle, which `seqfeed_recv` creates. It pairs a [`Batch`] with a cursor, so that C
//! can read the changes one at a time without copying them.

use std::mem::MaybeUninit;
use std::vec;

use super::args::{SizePrefixed, free, output_struct, required, seqfeed_bytes};
use super::change::seqfeed_change;
use super::status::{ffi_guard, seqfeed_status, seqfeed_status::*};
use crate::sync::Arc;
use crate::{Batch, Changes, CollectionChange, OldValue, Versions};
use seqfeed_old_state::*;

/// A collection was created or dropped. An id is never used twice.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_collection_change {
    pub size: usize,
    /// A new collection's name, which is its table's. It is empty in a drop.
    pub name: seqfeed_bytes,
    pub collection: u32,
    /// All the collection's keys in the partition are gone, and none of them gets a tombstone.
    pub is_drop: bool,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_collection_change {}

/// What is known of the value that a change replaced.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum seqfeed_old_state {
    /// The request lacks `SEQFEED_OLD_VALUES`, or the store does not know this one.
    SEQFEED_OLD_UNKNOWN = 0,
    /// The key had no value.
    SEQFEED_OLD_ABSENT = 1,
    /// The key had `old_value`.
    SEQFEED_OLD_PRESENT = 2,
}

/// What `seqfeed_batch_next_version` adds to a change.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_version {
    pub size: usize,
    /// Empty unless `old_state` is `SEQFEED_OLD_PRESENT`.
    pub old_value: seqfeed_bytes,
    pub old_state: seqfeed_old_state,
    /// The subscriber gets no more of this transaction in this partition. Always false in a
    /// compacted batch.
    pub ends_transaction: bool,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_version {}

/// Changes to one partition, in seqno order, and the position after them. A batch may have no
/// changes. Until it is freed, it keeps its part of the log from being reused.
pub struct seqfeed_batch {
    /// This borrows from `batch`, so it is declared, and dropped, first.
    changes: Changes<'static>,
    /// This borrows from `batch` too.
    versions: Versions<'static>,
    /// This borrows from `batch` too. It is made on first use, which tells the subscription that
    /// the drops have been seen.
    collections: Option<vec::IntoIter<CollectionChange<'static>>>,
    batch: Arc<Batch>,
    /// The position's saved bytes, which are encoded on first use.
    position: Option<Vec<u8>>,
}

impl seqfeed_batch {
    pub(super) fn new(batch: Batch) -> Self {
        let batch = Arc::new(batch);
        // SAFETY: the value in an `Arc` does not move, and the handle keeps the `Arc` for longer
        // than the cursors.
        let borrowed = unsafe { &*Arc::as_ptr(&batch) };
        Self {
            changes: borrowed.changes(),
            versions: borrowed.versions(),
            collections: None,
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

/// As `seqfeed_batch_next`, and also fills in the change's old value and whether it ends its
/// transaction. Each of the two functions goes through all the changes by itself.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_batch_next_version(
    batch: Option<&mut seqfeed_batch>,
    change: *mut seqfeed_change,
    version: *mut seqfeed_version,
) -> seqfeed_status {
    ffi_guard(|| {
        let batch = required(batch, "batch")?;
        // SAFETY: rule 1.
        let change = unsafe { output_struct(change, "change") }?;
        // SAFETY: rule 1.
        let version = unsafe { output_struct(version, "version") }?;
        let Some(next) = batch.versions.next() else {
            return Ok(SEQFEED_DONE);
        };
        let (old_state, old_value) = match next.old_value() {
            OldValue::Value(value) => (SEQFEED_OLD_PRESENT, value),
            OldValue::Absent => (SEQFEED_OLD_ABSENT, &[][..]),
            OldValue::Unknown => (SEQFEED_OLD_UNKNOWN, &[][..]),
        };
        change.write(next.change().into());
        version.write(seqfeed_version {
            size: size_of::<seqfeed_version>(),
            old_value: seqfeed_bytes::new(old_value),
            old_state,
            ends_transaction: next.ends_transaction(),
        });
        Ok(SEQFEED_OK)
    })
}

/// Fills in the next collection that the batch creates or drops, or returns `SEQFEED_DONE`. Create
/// before applying the changes, and drop afterwards. The name is valid until the batch is freed.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_batch_next_collection(
    batch: Option<&mut seqfeed_batch>,
    change: *mut seqfeed_collection_change,
) -> seqfeed_status {
    ffi_guard(|| {
        let handle = required(batch, "batch")?;
        // SAFETY: rule 1.
        let output = unsafe { output_struct(change, "change") }?;
        // SAFETY: as in `seqfeed_batch::new`.
        let batch = unsafe { &*Arc::as_ptr(&handle.batch) };
        let read = || Vec::from_iter(batch.collection_changes()).into_iter();
        let (collection, name) = match handle.collections.get_or_insert_with(read).next() {
            None => return Ok(SEQFEED_DONE),
            Some(CollectionChange::Created { id, name }) => (id, Some(name)),
            Some(CollectionChange::Dropped { id }) => (id, None),
        };
        output.write(seqfeed_collection_change {
            size: size_of::<seqfeed_collection_change>(),
            name: seqfeed_bytes::new(name.unwrap_or_default().as_bytes()),
            collection,
            is_drop: name.is_none(),
        });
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
