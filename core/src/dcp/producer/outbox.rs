//! The queue of encoded stream messages that wait for room in the peer's flow-control window.
//! `snapshots` stages messages here, and `poll_transmit` releases them in order. The queue holds
//! one batch at a time, and the stream ends that have come due meanwhile.

use std::collections::{BTreeSet, VecDeque};

use super::stream_table::Slot;
use crate::change::Seqno;
use crate::dcp::wire::{Body, DcpRequest, EncodeError, Opcode};

/// An empty outbox frees its capacity beyond this.
const KEPT_BYTES: usize = 4 << 20;

/// Identifies one stream among all that a producer has had. A peer may reuse an opaque.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StreamIdentity {
    pub(super) slot: Slot,
    /// The id that the peer has given the stream, if it has turned stream ids on.
    pub(super) stream_id: Option<u16>,
    pub(super) opaque: u32,
    /// Counts the streams that the producer has started, so no two have the same.
    pub(super) serial: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct StagedFrame {
    /// The slot and the serial of its stream.
    pub(super) slot: Slot,
    pub(super) serial: u64,
    /// The message's seqno, or zero if it has none.
    pub(super) seqno: Seqno,
    pub(super) opcode: Opcode,
    len: usize,
}

#[derive(Debug, Default)]
pub(super) struct StreamOutbox {
    bytes: Vec<u8>,
    /// How many of `bytes` have been sent.
    sent: usize,
    frames: VecDeque<StagedFrame>,
    /// The serials of the streams that have staged a frame behind another stream's, until they end.
    /// Any other stream's frames are at the front, so `discard` can tell at once if it has none.
    queued_behind: BTreeSet<u64>,
    /// The bytes of unsent stream ends, which pile up if the peer closes streams and does not read.
    stream_end_bytes: usize,
    /// The size of the window, or zero for no flow control.
    window: u64,
    unacked: u64,
}

impl StreamOutbox {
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
        stream: StreamIdentity,
        seqno: Seqno,
        body: Body<'_>,
        collections: bool,
    ) -> Result<(), EncodeError> {
        let request = DcpRequest {
            vbucket: stream.slot.partition,
            opaque: stream.opaque,
            stream_id: stream.stream_id,
            body,
        };
        let (opcode, len) = (body.opcode(), request.encode(collections, &mut self.bytes)?);
        self.stream_end_bytes += if opcode == Opcode::STREAM_END { len } else { 0 };
        if (self.frames.back()).is_some_and(|last| last.serial != stream.serial) {
            self.queued_behind.insert(stream.serial);
        }
        self.frames.push_back(StagedFrame {
            slot: stream.slot,
            serial: stream.serial,
            seqno,
            opcode,
            len,
        });
        Ok(())
    }

    /// Stages a message with no key and no value, whose encoding cannot fail.
    pub(super) fn stage_bare(&mut self, stream: StreamIdentity, seqno: Seqno, body: Body<'_>) {
        let staged = self.stage(stream, seqno, body, false);
        debug_assert!(staged.is_ok());
    }

    /// Moves frames to `out` while the window has room and `out` is shorter than `max_len`.
    pub(super) fn release(
        &mut self,
        out: &mut Vec<u8>,
        max_len: usize,
        mut on_sent: impl FnMut(&StagedFrame),
    ) {
        let start = self.sent;
        while self.has_room()
            && out.len() + (self.sent - start) < max_len
            && let Some(frame) = self.frames.pop_front()
        {
            self.sent += frame.len;
            self.unacked += u64::from(frame.opcode.credit(frame.len));
            if frame.opcode == Opcode::STREAM_END {
                self.stream_end_bytes -= frame.len;
                self.queued_behind.remove(&frame.serial);
            }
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
    pub(super) fn discard(&mut self, stream: StreamIdentity) {
        let is_first = (self.frames.front()).is_some_and(|first| first.serial == stream.serial);
        if !self.queued_behind.remove(&stream.serial) && !is_first {
            return;
        }
        let (mut from, mut to) = (self.sent, self.sent);
        self.frames.retain(|frame| {
            let keep = frame.serial != stream.serial;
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
