//! What a store's callbacks fill. Each remembers what it has refused, so that a callback that
//! ignores a status cannot make a change or a state go missing.

use std::collections::BTreeMap;

use super::args::{partition_id, required, seqfeed_bytes};
use super::change::seqfeed_change;
use super::status::{Error, Result, enter, seqfeed_status, seqfeed_status::*};
use crate::{Chunk, PartitionId};

/// Far more than any release writes, so that a newer format is reported as one.
const MAX_STATE_BYTES: usize = 1 << 20;

/// Takes the states in one call of `load_state`.
#[derive(Default)]
pub struct seqfeed_states {
    states: BTreeMap<PartitionId, Vec<u8>>,
    fault: Option<Error>,
}

impl seqfeed_states {
    fn add(&mut self, partition: u32, state: &[u8]) -> Result<()> {
        match self.states.insert(partition_id(partition)?, state.into()) {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format_args!(
                "partition {partition} has two states"
            ))),
        }
    }

    pub(super) fn finish(self) -> Result<Vec<(PartitionId, Vec<u8>)>> {
        self.fault.map_or(Ok(Vec::from_iter(self.states)), Err)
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
    enter(|| {
        let states = required(states, "states")?;
        // SAFETY: rule 1.
        unsafe { state.get("state", MAX_STATE_BYTES) }
            .and_then(|state| states.add(partition, state))
            .map_err(|error| states.fault.get_or_insert(error).clone())?;
        Ok(SEQFEED_OK)
    })
}

/// Takes the changes in one call of `scan`.
pub struct seqfeed_chunk<'a> {
    chunk: &'a mut Chunk,
    overflowed: bool,
    fault: Option<Error>,
}

impl<'a> seqfeed_chunk<'a> {
    pub(super) fn new(chunk: &'a mut Chunk) -> Self {
        Self {
            chunk,
            overflowed: false,
            fault: None,
        }
    }

    /// Whether it turned a change away for want of room.
    pub(super) fn finish(self) -> Result<bool> {
        self.fault.map_or(Ok(self.overflowed), Err)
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
    enter(|| {
        let sink = required(chunk, "chunk")?;
        // SAFETY: rule 1.
        let change = unsafe { seqfeed_change::get(change) }
            .map_err(|error| sink.fault.get_or_insert(error).clone())?;
        if sink.chunk.is_full() {
            sink.overflowed = true;
            return Ok(SEQFEED_FULL);
        }
        sink.chunk.push(change);
        Ok(SEQFEED_OK)
    })
}
