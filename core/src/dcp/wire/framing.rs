//! Framing extras: the optional entries between a flexible frame's header and its extras.
//!
//! An entry starts with one byte, whose high nibble is its id and whose low nibble is its length.

use super::error::Invalid;

/// A nibble with this value has the next byte added to it.
const ESCAPE: u8 = 0x0f;

/// One entry of a frame's framing extras. The ids named here are those of requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameInfo<'a> {
    /// What the entry means.
    pub id: u16,
    pub data: &'a [u8],
}

impl FrameInfo<'_> {
    /// The request may not be reordered. No data.
    pub const BARRIER: u16 = 0;
    /// A client's write is synchronous: a level byte, then perhaps a `u16` timeout in milliseconds.
    pub const DURABILITY: u16 = 1;
    /// Which of a vbucket's streams is meant: a `u16`.
    pub const STREAM_ID: u16 = 2;
}

/// Returns the framing extras of a request that has only a stream id.
#[inline]
pub(super) fn stream_id_framing(stream_id: u16) -> [u8; 3] {
    let [high, low] = stream_id.to_be_bytes();
    [(FrameInfo::STREAM_ID as u8) << 4 | 2, high, low]
}

/// The iterator of [`Frame::infos`](super::Frame::infos). An entry that overruns the section is an
/// error, and the last item.
#[derive(Clone, Debug)]
pub struct FrameInfos<'a> {
    rest: &'a [u8],
}

impl<'a> FrameInfos<'a> {
    #[inline]
    pub(super) fn new(framing: &'a [u8]) -> Self {
        Self { rest: framing }
    }

    fn take_info(&mut self, nibbles: u8) -> Option<FrameInfo<'a>> {
        let id = self.unescape(nibbles >> 4)?;
        let len = self.unescape(nibbles & 0x0f)?;
        let data = self.rest.split_off(..usize::from(len))?;
        Some(FrameInfo { id, data })
    }

    fn unescape(&mut self, nibble: u8) -> Option<u16> {
        let added = match nibble {
            ESCAPE => *self.rest.split_off_first()?,
            _ => 0,
        };
        Some(u16::from(nibble) + u16::from(added))
    }
}

impl<'a> Iterator for FrameInfos<'a> {
    type Item = Result<FrameInfo<'a>, Invalid>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let nibbles = *self.rest.split_off_first()?;
        Some(self.take_info(nibbles).ok_or_else(|| {
            self.rest = &[];
            Invalid::einval("a framing info overruns its section")
        }))
    }
}
