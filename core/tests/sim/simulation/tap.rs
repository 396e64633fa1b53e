//! Watches the frames of one connection as they are sent, and holds both ends to the protocol.

use std::collections::BTreeMap;

use seqfeed::dcp::wire::{
    Body, Frame, Kind, MarkerFlags, Opcode, Request, Status, StreamEndReason, VbucketState,
};
use seqfeed::{PartitionId, Seqno};

use super::invariant::{broken, check};
use super::report::{Path, Report};

/// A stream that has been requested.
struct Watched {
    partition: PartitionId,
    /// How many streams the consumer had added for the partition, with this one.
    serial: u32,
    last: Seqno,
    /// The range of its last marker.
    snapshot: Option<(Seqno, Seqno)>,
    has_read_memory: bool,
    has_handed_over: bool,
    has_ended: bool,
}

/// What has been done to one partition at the consumer.
#[derive(Clone, Copy, Default)]
struct Slot {
    added: u32,
    /// The serial of the last stream that was closed, or failed.
    given_up: u32,
}

pub(super) struct Tap {
    window_bytes: u64,
    has_collections: bool,
    charged: u64,
    credited: u64,
    /// By opaque.
    streams: BTreeMap<u32, Watched>,
    slots: BTreeMap<PartitionId, Slot>,
}

/// Whether a producer must disconnect on this response.
pub(super) fn is_fatal(frame: &Frame<'_>) -> bool {
    let refusals = [Status::KEY_ENOENT, Status::EINVAL].map(|status| Kind::Response { status });
    [Opcode::PREPARE, Opcode::COMMIT, Opcode::ABORT].contains(&frame.opcode)
        && refusals.contains(&frame.kind)
}

impl Tap {
    pub fn new(window_bytes: u32, has_collections: bool) -> Self {
        Self {
            window_bytes: window_bytes.into(),
            has_collections,
            charged: 0,
            credited: 0,
            streams: BTreeMap::new(),
            slots: BTreeMap::new(),
        }
    }

    pub fn on_add(&mut self, partition: PartitionId) {
        self.slots.entry(partition).or_default().added += 1;
    }

    pub fn on_give_up(&mut self, partition: PartitionId) {
        let slot = self.slots.entry(partition).or_default();
        slot.given_up = slot.added;
    }

    pub fn newest_opaque(&self) -> Option<u32> {
        self.streams.keys().next_back().copied()
    }

    pub fn uncredited_bytes(&self) -> u64 {
        self.charged - self.credited
    }

    fn parse<'a>(&self, frame: &Frame<'a>) -> Request<'a> {
        Request::parse(frame, self.has_collections)
            .unwrap_or_else(|invalid| broken!(Snapshots, "{frame:?} is {invalid:?}"))
    }

    pub fn on_consumer_frame(&mut self, frame: &Frame<'_>, report: &mut Report) {
        if let Kind::Response { status } = frame.kind {
            return self.on_answer(frame, status, report);
        }
        let request = self.parse(frame);
        match request.body {
            Body::BufferAck { bytes } => {
                let owed = self.uncredited_bytes();
                check!(
                    Budgets,
                    u64::from(bytes) <= owed,
                    "{bytes} of {owed} bytes were credited"
                );
                self.credited += u64::from(bytes);
            }
            Body::StreamRequest(stream) => {
                let (start, end) = (stream.snapshot_start, stream.snapshot_end);
                let is_valid = (start..=end).contains(&stream.start);
                check!(Snapshots, is_valid, "{stream:?} is outside its snapshot");
                report.count_if(Path::ResumedInSnapshot, start < end);
                let watched = Watched {
                    partition: request.vbucket,
                    serial: self.slots.entry(request.vbucket).or_default().added,
                    last: stream.start,
                    snapshot: None,
                    has_read_memory: false,
                    has_handed_over: false,
                    has_ended: false,
                };
                self.streams.insert(request.opaque, watched);
            }
            _ => {}
        }
    }

    /// A consumer knows a stream until its end comes, closed or not. It can forget one sooner only
    /// by giving up a later one, which had taken its place.
    fn on_answer(&mut self, frame: &Frame<'_>, status: Status, report: &mut Report) {
        let Some(stream) = self.streams.get(&frame.opaque) else {
            return;
        };
        let slot = self.slots[&stream.partition];
        let is_due = match status {
            Status::KEY_ENOENT | Status::STREAM_NOT_FOUND => slot.given_up > stream.serial,
            Status::KEY_EEXISTS | Status::OPAQUE_NO_MATCH => {
                report.count(Path::StaleOpaque);
                slot.added > stream.serial && frame.opcode != Opcode::STREAM_END
            }
            Status::SUCCESS | Status::NOT_MY_VBUCKET | Status::ETMPFAIL => true,
            _ => false,
        };
        check!(
            Roles,
            is_due,
            "a consumer answered {:?} with {status:?}",
            frame.opcode
        );
    }

    pub fn on_producer_frame(&mut self, frame: &Frame<'_>, report: &mut Report) {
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
        report.count_if(Path::WindowFull, self.uncredited_bytes() >= window);

        let body = self.parse(frame).body;
        let Some(stream) = self.streams.get_mut(&frame.opaque).filter(|s| !s.has_ended) else {
            broken!(Snapshots, "{body:?} belongs to no stream");
        };
        let is_closed =
            stream.serial > 0 && self.slots[&stream.partition].given_up == stream.serial;
        report.count_if(
            Path::DataAfterClose,
            is_closed && frame.opcode != Opcode::STREAM_END,
        );
        stream.follow(&body, report);
    }
}

impl Watched {
    fn follow(&mut self, body: &Body<'_>, report: &mut Report) {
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
                report.count_if(Path::SnapshotExtended, !is_whole);
                report.count_if(Path::Fallback, is_from_disk && self.has_read_memory);
                self.has_read_memory = !is_from_disk;
                self.snapshot = Some((marker.start, marker.end));
                return;
            }
            Body::SetVbucketState(state) => {
                check!(
                    Roles,
                    is_whole,
                    "{state:?} is sent at {last} in {snapshot:?}"
                );
                self.has_handed_over = state == VbucketState::Active;
                return;
            }
            Body::StreamEnd(reason) => {
                let is_due = is_whole || reason != StreamEndReason::OK;
                check!(
                    Snapshots,
                    is_due,
                    "a stream ends well at {last} in {snapshot:?}"
                );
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
