//! Checks the frames of one DCP connection as each end sends them: flow control, the order of
//! snapshots and seqnos, takeovers, and the statuses of replies. Each link and each client
//! connection has one checker.

use std::collections::BTreeMap;

use seqfeed::dcp::wire::{
    Body, DcpRequest, Frame, FrameKind, MarkerFlags, Opcode, Status, StreamEndReason, VbucketState,
};
use seqfeed::{PartitionId, Seqno};

use super::invariant::{broken, check};
use super::tracer::{RarePath, Tracer};

/// A stream that has been requested.
struct TrackedStream {
    partition: PartitionId,
    /// This stream's number among those that the consumer has added for the partition, from one.
    serial: u32,
    last: Seqno,
    /// The range of its last marker.
    snapshot: Option<(Seqno, Seqno)>,
    has_read_memory: bool,
    has_handed_over: bool,
    has_ended: bool,
    may_be_replaced: bool,
}

/// How many streams the consumer has added for one partition, and which it last abandoned.
#[derive(Clone, Copy, Default)]
struct StreamCounts {
    added: u32,
    /// The serial of the last stream that was closed, or failed.
    abandoned: u32,
}

pub(super) struct ProtocolChecker {
    window_bytes: u64,
    has_collections: bool,
    charged: u64,
    credited: u64,
    /// The streams, keyed by opaque, the id that all frames of a stream carry.
    streams: BTreeMap<u32, TrackedStream>,
    counts: BTreeMap<PartitionId, StreamCounts>,
    /// A consumer whose store has reported stale rows, or may hold an unfinished repair, may close and
    /// replace a stream by itself.
    pub may_replace_streams: bool,
}

/// Returns whether a producer must disconnect on this response.
pub(super) fn is_fatal(frame: &Frame<'_>) -> bool {
    let refusals =
        [Status::KEY_ENOENT, Status::EINVAL].map(|status| FrameKind::Response { status });
    [Opcode::PREPARE, Opcode::COMMIT, Opcode::ABORT].contains(&frame.opcode)
        && refusals.contains(&frame.kind)
}

impl ProtocolChecker {
    pub fn new(window_bytes: u32, has_collections: bool) -> Self {
        Self {
            window_bytes: window_bytes.into(),
            has_collections,
            charged: 0,
            credited: 0,
            streams: BTreeMap::new(),
            counts: BTreeMap::new(),
            may_replace_streams: false,
        }
    }

    pub fn on_add(&mut self, partition: PartitionId) {
        self.counts.entry(partition).or_default().added += 1;
    }

    pub fn on_abandon(&mut self, partition: PartitionId) {
        let counts = self.counts.entry(partition).or_default();
        counts.abandoned = counts.added;
    }

    pub fn newest_opaque(&self) -> Option<u32> {
        self.streams.keys().next_back().copied()
    }

    pub fn uncredited_bytes(&self) -> u64 {
        self.charged - self.credited
    }

    fn parse<'a>(&self, frame: &Frame<'a>) -> DcpRequest<'a> {
        DcpRequest::parse(frame, self.has_collections)
            .unwrap_or_else(|invalid| broken!(Snapshots, "{frame:?} is {invalid:?}"))
    }

    pub fn on_consumer_frame(&mut self, frame: &Frame<'_>, tracer: &mut Tracer) {
        if let FrameKind::Response { status } = frame.kind {
            return self.on_response(frame, status, tracer);
        }
        let request = self.parse(frame);
        match request.body {
            Body::BufferAck { bytes } => {
                let (bytes, owed) = (u64::from(bytes), self.uncredited_bytes());
                check!(Budgets, bytes <= owed, "{bytes} of {owed} bytes credited");
                self.credited += bytes;
            }
            Body::StreamRequest(stream) => {
                let (start, end) = (stream.snapshot_start, stream.snapshot_end);
                let is_valid = (start..=end).contains(&stream.start);
                check!(Snapshots, is_valid, "{stream:?} is outside its snapshot");
                tracer.count_if(RarePath::ResumedInSnapshot, start < end);
                let tracked = TrackedStream {
                    partition: request.vbucket,
                    serial: self.counts.entry(request.vbucket).or_default().added,
                    last: stream.start,
                    snapshot: None,
                    has_read_memory: false,
                    has_handed_over: false,
                    has_ended: false,
                    may_be_replaced: false,
                };
                self.streams.insert(request.opaque, tracked);
            }
            Body::CloseStream if self.may_replace_streams => {
                let closed = (self.streams.values_mut()).filter(|s| s.partition == request.vbucket);
                closed.for_each(|stream| stream.may_be_replaced = true);
            }
            _ => {}
        }
    }

    /// Checks a consumer's status. It must recognise a stream until the stream's end arrives, even
    /// after a close, unless it has abandoned a later stream that replaced this one.
    fn on_response(&mut self, frame: &Frame<'_>, status: Status, tracer: &mut Tracer) {
        let Some(stream) = self.streams.get(&frame.opaque) else {
            return;
        };
        let counts = self.counts[&stream.partition];
        let is_valid = match status {
            Status::KEY_ENOENT | Status::STREAM_NOT_FOUND => {
                counts.abandoned > stream.serial || stream.may_be_replaced
            }
            Status::KEY_EEXISTS | Status::OPAQUE_NO_MATCH => {
                tracer.count(RarePath::StaleOpaque);
                (counts.added > stream.serial || stream.may_be_replaced)
                    && frame.opcode != Opcode::STREAM_END
            }
            Status::SUCCESS | Status::NOT_MY_VBUCKET | Status::ETMPFAIL => true,
            _ => false,
        };
        check!(Roles, is_valid, "{:?} got {status:?}", frame.opcode);
    }

    pub fn on_producer_frame(&mut self, frame: &Frame<'_>, tracer: &mut Tracer) {
        if frame.credit() == 0 {
            return;
        }
        // One message may overshoot the window.
        let (in_flight, window) = (self.uncredited_bytes(), self.window_bytes);
        check!(
            Budgets,
            in_flight < window,
            "{in_flight} bytes are in a window of {window}"
        );
        self.charged += u64::from(frame.credit());
        tracer.count_if(RarePath::WindowFull, self.uncredited_bytes() >= window);

        let body = self.parse(frame).body;
        let Some(stream) = self.streams.get_mut(&frame.opaque).filter(|s| !s.has_ended) else {
            broken!(Snapshots, "{body:?} belongs to no stream");
        };
        let is_closed =
            stream.serial > 0 && self.counts[&stream.partition].abandoned == stream.serial;
        tracer.count_if(
            RarePath::DataAfterClose,
            is_closed && frame.opcode != Opcode::STREAM_END,
        );
        stream.check_message(&body, tracer);
    }
}

impl TrackedStream {
    fn check_message(&mut self, body: &Body<'_>, tracer: &mut Tracer) {
        let (last, snapshot) = (self.last, self.snapshot);
        let is_whole = snapshot.is_none_or(|(_, end)| end == last);
        let is_end = matches!(body, Body::StreamEnd(_));
        check!(
            Roles,
            is_end || !self.has_handed_over,
            "{body:?} follows the handover"
        );
        let seqno = match *body {
            Body::Marker(marker) => {
                let follows_on = match snapshot {
                    None => marker.start <= last && last < marker.end,
                    Some((_, end)) if is_whole => end < marker.start,
                    Some((start, end)) => marker.start == start && end <= marker.end,
                };
                check!(
                    Snapshots,
                    follows_on,
                    "{marker:?} follows {last} in {snapshot:?}"
                );
                let is_from_disk = marker.flags.contains(MarkerFlags::DISK);
                tracer.count_if(RarePath::SnapshotExtended, !is_whole);
                tracer.count_if(RarePath::Fallback, is_from_disk && self.has_read_memory);
                self.has_read_memory = !is_from_disk;
                self.snapshot = Some((marker.start, marker.end));
                return;
            }
            Body::SetVbucketState(state) => {
                check!(Roles, is_whole, "{state:?} at {last} in {snapshot:?}");
                self.has_handed_over = state == VbucketState::Active;
                return;
            }
            Body::StreamEnd(reason) => {
                let is_valid = is_whole || reason != StreamEndReason::OK;
                check!(Snapshots, is_valid, "an OK end at {last} in {snapshot:?}");
                self.has_ended = true;
                return;
            }
            Body::Mutation(document)
            | Body::Expiration(document)
            | Body::Deletion { document, .. }
            | Body::Prepare { document, .. } => document.seqno,
            Body::Commit(step) | Body::Abort(step) => step.seqno,
            Body::SystemEvent(event) => event.seqno,
            Body::SeqnoAdvanced(seqno) => seqno,
            _ => broken!(Snapshots, "a producer sent {body:?}"),
        };
        let is_marked = snapshot.is_some_and(|(start, end)| (start..=end).contains(&seqno));
        check!(
            Snapshots,
            is_marked && last < seqno,
            "{seqno} follows {last} in {snapshot:?}"
        );
        self.last = seqno;
    }
}
