//! Positions, which C only ever holds in their saved form.

use super::args::{Growable, Output, seqfeed_bytes};
use super::status::{Result, enter, seqfeed_status, seqfeed_status::*};
use crate::Position;

/// What a position says.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_position_info {
    pub size: usize,
    /// Nothing at or below this will be delivered again.
    pub seqno: u64,
    pub partition: u32,
    /// Whether a reader there holds exactly what the partition held at `seqno`.
    pub consistent: bool,
}

// SAFETY: `size` is first, and every field may be zero.
unsafe impl Growable for seqfeed_position_info {
    const SHORTER_SIZES: &[usize] = &[];
}

/// # Safety
///
/// Rule 1.
pub(super) unsafe fn load(saved: seqfeed_bytes) -> Result<Position> {
    // SAFETY: by the contract.
    let bytes = unsafe { saved.get("position", usize::MAX) }?;
    Ok(Position::from_bytes(bytes)?)
}

/// Checks a saved position, and fills in `info`. A position is versioned, checksummed bytes: save
/// them in the same transaction as the effects of the changes that led to it.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_position_describe(
    position: seqfeed_bytes,
    info: *mut seqfeed_position_info,
) -> seqfeed_status {
    enter(|| {
        // SAFETY: rule 1.
        let (position, mut info) = unsafe { (load(position)?, Output::new(info, "info")?) };
        info.write(seqfeed_position_info {
            size: size_of::<seqfeed_position_info>(),
            seqno: position.seqno().0,
            partition: position.partition().into(),
            consistent: position.is_consistent(),
        });
        Ok(SEQFEED_OK)
    })
}
