//! The size limits of a frame and of its value, which bound what a peer can make this end allocate.

use crate::change::MAX_VALUE_BYTES;

/// The length of a frame's header.
pub const HEADER_BYTES: usize = 24;
/// The longest frame, header included.
pub const MAX_FRAME_BYTES: usize = 30 << 20;
/// The longest value once it is decompressed, with room for its system xattrs.
pub(crate) const MAX_INFLATED_BYTES: usize = MAX_VALUE_BYTES + (1 << 20);
