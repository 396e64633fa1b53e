//! Positions, which C holds only as their saved bytes. This module decodes those bytes for requests
//! and rollbacks, and lets C inspect them.

use super::args::{SizePrefixed, output_struct, seqfeed_bytes};
use super::status::{Result, ffi_guard, seqfeed_status, seqfeed_status::*};
use crate::Position;

/// The contents of a saved position.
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

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_position_info {}

/// # Safety
///
/// Rule 1 must hold.
pub(super) unsafe fn decode(saved: seqfeed_bytes) -> Result<Position> {
    // SAFETY: the caller upholds rule 1.
    let bytes = unsafe { saved.as_slice("position", usize::MAX) }?;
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
    ffi_guard(|| {
        // SAFETY: rule 1.
        let (position, info) = unsafe { (decode(position)?, output_struct(info, "info")?) };
        info.write(seqfeed_position_info {
            size: size_of::<seqfeed_position_info>(),
            seqno: position.seqno().0,
            partition: position.partition().into(),
            consistent: position.is_consistent(),
        });
        Ok(SEQFEED_OK)
    })
}
