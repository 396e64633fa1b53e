//! The collectors that `store` passes to the `load_state` and `scan` callbacks, for C to fill. Each
//! remembers what it has rejected, so that a callback that ignores a status cannot make a change or
//! a state go missing.

use std::collections::BTreeMap;

use super::args::{partition_id, required, seqfeed_bytes};
use super::change::seqfeed_change;
use super::status::{CallError, Result, ffi_guard, seqfeed_status, seqfeed_status::*};
use crate::{Chunk, PartitionId};

/// This is far more than any release writes, so a newer format is not mistaken for a bad length.
const MAX_STATE_BYTES: usize = 1 << 20;

/// Collects the partitions' states during one call of `load_state`.
#[derive(Default)]
pub struct seqfeed_states {
    states: BTreeMap<PartitionId, Vec<u8>>,
    first_error: Option<CallError>,
}

impl seqfeed_states {
    fn add(&mut self, partition: u32, state: &[u8]) -> Result<()> {
        match self.states.insert(partition_id(partition)?, state.into()) {
            None => Ok(()),
            Some(_) => Err(CallError::invalid(format_args!(
                "partition {partition} has two states"
            ))),
        }
    }

    pub(super) fn finish(self) -> Result<Vec<(PartitionId, Vec<u8>)>> {
        self.first_error
            .map_or(Ok(Vec::from_iter(self.states)), Err)
    }
}

/// Copies in the state that was last saved for `partition`. An error also fails the `load_state`.
///
/// Only inside `load_state`. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_states_add(
    states: Option<&mut seqfeed_states>,
    partition: u32,
    state: seqfeed_bytes,
) -> seqfeed_status {
    ffi_guard(|| {
        let states = required(states, "states")?;
        // SAFETY: rule 1.
        unsafe { state.as_slice("state", MAX_STATE_BYTES) }
            .and_then(|state| states.add(partition, state))
            .map_err(|error| states.first_error.get_or_insert(error).clone())?;
        Ok(SEQFEED_OK)
    })
}

/// Collects the changes during one call of `scan`.
pub struct seqfeed_chunk<'a> {
    chunk: &'a mut Chunk,
    overflowed: bool,
    first_error: Option<CallError>,
}

impl<'a> seqfeed_chunk<'a> {
    pub(super) fn new(chunk: &'a mut Chunk) -> Self {
        Self {
            chunk,
            overflowed: false,
            first_error: None,
        }
    }

    /// Returns whether a change was rejected because the chunk was full.
    pub(super) fn finish(self) -> Result<bool> {
        self.first_error.map_or(Ok(self.overflowed), Err)
    }
}

/// Copies in `change`, unless it returns `SEQFEED_FULL`. The scan should return any status but
/// `SEQFEED_OK` at once. An error, or a seqno out of order or above the view's, fails the stream.
///
/// Only inside `scan`. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_chunk_push(
    chunk: Option<&mut seqfeed_chunk<'_>>,
    change: *const seqfeed_change,
) -> seqfeed_status {
    ffi_guard(|| {
        let sink = required(chunk, "chunk")?;
        // SAFETY: rule 1.
        let change = unsafe { seqfeed_change::from_c(change) }
            .map_err(|error| sink.first_error.get_or_insert(error).clone())?;
        if sink.chunk.is_full() {
            sink.overflowed = true;
            return Ok(SEQFEED_FULL);
        }
        sink.chunk.push(change);
        Ok(SEQFEED_OK)
    })
}
