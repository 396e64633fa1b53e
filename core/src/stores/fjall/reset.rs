//! Discarding the feed's records, in two steps, since no batch can clear a keyspace.

use super::draft::Draft;
use super::error::FileError;
use super::files::Files;
use super::layout::RESETTING_KEY;
use super::store::FjallStore;
use crate::sync::Arc;

/// The mark lets the next attach finish the reset after a crash.
pub(super) fn begin(store: &FjallStore) -> Result<(), FileError> {
    store.lock().write(|batch, catalog| {
        Arc::make_mut(catalog).forget_rows();
        (batch.draft).set(&store.files.meta, RESETTING_KEY.as_bytes(), Some(&[]));
        Ok(())
    })
}

/// Does nothing unless a reset has begun.
pub(super) fn finish(files: &Files) -> fjall::Result<()> {
    if !files.meta.contains_key(RESETTING_KEY)? {
        return Ok(());
    }
    // Part of a clear is durable at once, so the mark must be so already.
    files.sync()?;
    files.records.clear()?;
    let mut draft = Draft::new(files);
    draft.set(&files.meta, RESETTING_KEY.as_bytes(), None);
    files.commit(draft.into_batch(), None)
}
