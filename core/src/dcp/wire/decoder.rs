//! Cuts a byte stream into frames. Each connection has one decoder, and passes it all that arrives.

use super::error::FrameError;
use super::frame::Frame;
use super::header::Header;
use super::limits::HEADER_BYTES;
use crate::debug::debug_fields;

/// A buffer larger than this is freed after its frame, so an idle connection holds little.
const MAX_KEPT_BYTES: usize = 128 << 10;

/// Turns bytes, split anywhere, into frames.
///
/// A frame within one input is borrowed from it. Only a frame that spans inputs is copied, into a
/// buffer that grows with the bytes that arrive, not with the length that the header states.
#[derive(Default)]
pub struct Decoder {
    /// The start of a frame that spans inputs, or the whole frame if `delivered`.
    buffer: Vec<u8>,
    delivered: bool,
}

impl Decoder {
    /// Makes a decoder for the start of a stream, without allocating.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next frame off the front of `input`. Call it until it returns `None`, which means
    /// that all of `input` has been taken.
    ///
    /// After an error, every call returns that error.
    #[inline]
    pub fn next<'frame, 'input: 'frame>(
        &'frame mut self,
        input: &mut &'input [u8],
    ) -> Result<Option<Frame<'frame>>, FrameError> {
        if self.delivered {
            self.recycle();
        }
        // A bad header goes on to the buffer and stays there, which is what makes errors final.
        if self.buffer.is_empty()
            && let Some(Ok(header)) = input.first_chunk().map(Header::parse)
            && let Some(bytes) = input.split_off(..header.wire_len())
        {
            return Ok(Some(Frame::from_bytes(&header, bytes)));
        }
        self.next_buffered(input)
    }

    /// Whether part of a frame has arrived, so that a stream which ends here was cut short.
    #[cfg(feature = "internals")]
    pub fn is_mid_frame(&self) -> bool {
        !self.delivered && !self.buffer.is_empty()
    }

    /// Returns how much memory the decoder holds.
    #[cfg(feature = "internals")]
    pub fn reserved_bytes(&self) -> usize {
        self.buffer.capacity()
    }

    fn next_buffered(&mut self, input: &mut &[u8]) -> Result<Option<Frame<'_>>, FrameError> {
        self.fill_to(HEADER_BYTES, input);
        let Some(header) = self.buffer.first_chunk() else {
            return Ok(None);
        };
        let header = Header::parse(header)?;
        self.fill_to(header.wire_len(), input);
        self.delivered = self.buffer.len() == header.wire_len();
        Ok(self
            .delivered
            .then(|| Frame::from_bytes(&header, &self.buffer)))
    }

    /// Moves bytes from `input` until it is empty or the buffer holds at least `target_bytes`.
    fn fill_to(&mut self, target_bytes: usize, input: &mut &[u8]) {
        let held = self.buffer.len();
        let (taken, rest) = input.split_at(target_bytes.saturating_sub(held).min(input.len()));
        let needed = held + taken.len();
        if needed > self.buffer.capacity() {
            // Doubling keeps the copying linear; the frame's end keeps it from overshooting.
            let capacity = (2 * held).clamp(needed, target_bytes);
            self.buffer.reserve_exact(capacity - held);
        }
        self.buffer.extend_from_slice(taken);
        *input = rest;
    }

    fn recycle(&mut self) {
        self.delivered = false;
        if self.buffer.capacity() > MAX_KEPT_BYTES {
            self.buffer = Vec::new();
        } else {
            self.buffer.clear();
        }
    }
}

debug_fields!(Decoder {
    buffer: Hidden,
    delivered
});
