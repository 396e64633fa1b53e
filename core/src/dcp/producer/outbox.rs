//! Encoded stream messages, and the flow-control window that they wait for.

use std::collections::VecDeque;

use crate::change::{PartitionId, Seqno};
use crate::dcp::wire::{Body, DcpRequest, EncodeError, Opcode};

/// More than this is given back once it has been sent.
const KEPT_BYTES: usize = 4 << 20;

/// Names one stream among all that a producer has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StreamId {
    pub(super) partition: PartitionId,
    pub(super) opaque: u32,
    pub(super) serial: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Staged {
    pub(super) stream: StreamId,
    /// Zero for a message that has none.
    pub(super) seqno: Seqno,
    pub(super) opcode: Opcode,
    len: usize,
}

/// It holds one batch at a time, and the stream ends that have come due meanwhile.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    bytes: Vec<u8>,
    /// How many of `bytes` have been sent.
    sent: usize,
    frames: VecDeque<Staged>,
    stream_end_bytes: usize,
    /// Zero for no flow control.
    window: u64,
    unacked: u64,
}

impl Outbox {
    pub(super) fn set_window(&mut self, bytes: u32) {
        self.window = bytes.into();
    }

    pub(super) fn credit(&mut self, bytes: u32) {
        self.unacked = self.unacked.saturating_sub(bytes.into());
    }

    /// One message may overshoot the window, or a large one could never be sent.
    fn has_room(&self) -> bool {
        self.window == 0 || self.unacked < self.window
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub(super) fn wants_more(&self) -> bool {
        self.is_empty() && self.has_room()
    }

    pub(super) fn stream_end_bytes(&self) -> usize {
        self.stream_end_bytes
    }

    #[inline]
    pub(super) fn stage(
        &mut self,
        stream: StreamId,
        seqno: Seqno,
        body: Body<'_>,
        collections: bool,
    ) -> Result<(), EncodeError> {
        let request = DcpRequest {
            vbucket: stream.partition,
            opaque: stream.opaque,
            stream_id: None,
            body,
        };
        let (opcode, len) = (body.opcode(), request.encode(collections, &mut self.bytes)?);
        self.stream_end_bytes += if opcode == Opcode::STREAM_END { len } else { 0 };
        self.frames.push_back(Staged {
            stream,
            seqno,
            opcode,
            len,
        });
        Ok(())
    }

    /// For a message with no key and no value, which always fits.
    pub(super) fn stage_bare(&mut self, stream: StreamId, seqno: Seqno, body: Body<'_>) {
        let staged = self.stage(stream, seqno, body, false);
        debug_assert!(staged.is_ok());
    }

    /// Moves frames to `out` while the window has room and `out` is shorter than `enough`.
    pub(super) fn release(
        &mut self,
        out: &mut Vec<u8>,
        enough: usize,
        mut on_sent: impl FnMut(&Staged),
    ) {
        let start = self.sent;
        while self.has_room()
            && out.len() + (self.sent - start) < enough
            && let Some(frame) = self.frames.pop_front()
        {
            self.sent += frame.len;
            self.unacked += u64::from(frame.opcode.credit(frame.len));
            self.stream_end_bytes -= if frame.opcode == Opcode::STREAM_END {
                frame.len
            } else {
                0
            };
            on_sent(&frame);
        }
        out.extend_from_slice(&self.bytes[start..self.sent]);
        if self.frames.is_empty() {
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_BYTES);
            self.sent = 0;
        } else if self.sent > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.sent));
        }
    }

    /// Drops all that `stream` has not sent.
    pub(super) fn discard(&mut self, stream: StreamId) {
        let (mut from, mut to) = (self.sent, self.sent);
        self.frames.retain(|frame| {
            let keep = frame.stream != stream;
            if keep {
                self.bytes.copy_within(from..from + frame.len, to);
                to += frame.len;
            } else if frame.opcode == Opcode::STREAM_END {
                self.stream_end_bytes -= frame.len;
            }
            from += frame.len;
            keep
        });
        self.bytes.truncate(to);
    }
}
