//! How far a partition's rows must have got before a reader may rely on them.

use super::codec::unseal;
use super::error::Damage;
use crate::change::{PartitionId, Seqno};
use crate::cluster::codec::SavedState;

/// Reads it from the stored row of the partition's state, if there is one. The engine's own copy
/// will not do, since it may be newer than the rows that a reader sees.
pub(crate) fn whole_at(row: Option<&[u8]>, partition: PartitionId) -> Result<Seqno, Damage> {
    let Some(row) = row else {
        return Ok(Seqno::ZERO);
    };
    match unseal(row).map(SavedState::from_bytes) {
        Some(Ok(SavedState::Present(state, _))) => Ok(state.whole_at),
        Some(Ok(SavedState::Absent | SavedState::Deleting)) => Ok(Seqno::ZERO),
        Some(Err(_)) | None => Err(Damage::State(partition)),
    }
}
