//! The fake consumer's model of what it has been sent, for the `producer` target. It checks what a
//! producer must do whatever it is asked: respect the flow-control window, send rising seqnos
//! inside snapshots, leave out no version without saying so on a change stream, and in the end
//! deliver what the store holds.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use seqfeed::dcp::Features;
use seqfeed::dcp::wire::{
    Body, DcpRequest, DcpResponse, Frame, FrameKind, ManifestChange, MarkerFlags, Opcode, Status,
    StreamEndReason, StreamFlags, StreamRequest, VbucketState,
};
use seqfeed::{PartitionId, Role, Seqno};
use serde_json::{Value, json};

use super::host::Host;
use crate::Milestones;
use crate::endpoint::Message;
use crate::node::{Keys, PARTITIONS};

pub struct Client<'a> {
    host: &'a Host<'a>,
    pub features: Features,
    reached: &'a mut Milestones,
    /// What the success of each request would mean, by opaque.
    pending: BTreeMap<u32, PendingRequest>,
    /// The streams by opaque. Opaques rise, so the newest stream is the last.
    streams: BTreeMap<u32, Stream>,
    pub unanswered: Vec<(Opcode, u32)>,
    window_bytes: u64,
    unacked_bytes: u64,
    has_reports: bool,
    pub has_stream_ids: bool,
    has_change_streams: bool,
}

enum PendingRequest {
    Stream(Stream),
    Close(PartitionId, Option<u16>),
    Window(u64),
    Reports,
    StreamIds,
    ChangeStreams,
}

struct Stream {
    partition: PartitionId,
    id: Option<u16>,
    flags: StreamFlags,
    start: Seqno,
    /// The collections that the stream must deliver in full: none, if the request waives anything.
    required_collections: &'static [u32],
    last: Seqno,
    marker: Option<RangeInclusive<Seqno>>,
    /// Whether the last marker had the history flags.
    has_history: bool,
    /// Whether every marker since the one before the last change has had them.
    is_promised_all: bool,
    keys: Keys,
    /// Whether each key's open prepare is a deletion.
    prepares: BTreeMap<(u32, Vec<u8>), bool>,
    is_closed: bool,
}

impl<'a> Client<'a> {
    pub fn new(host: &'a Host<'a>, features: Features, reached: &'a mut Milestones) -> Self {
        Self {
            host,
            features,
            reached,
            pending: BTreeMap::new(),
            streams: BTreeMap::new(),
            unanswered: Vec::new(),
            window_bytes: 0,
            unacked_bytes: 0,
            has_reports: false,
            has_stream_ids: false,
            has_change_streams: false,
        }
    }

    pub fn opaque(&self, partition: PartitionId) -> u32 {
        let newest = (self.streams.iter()).rfind(|(_, stream)| stream.partition == partition);
        newest.map_or(0, |(&opaque, _)| opaque)
    }

    pub fn last_seqno(&self, partition: PartitionId) -> Seqno {
        let stream = self.streams.get(&self.opaque(partition));
        stream.map_or(Seqno::ZERO, |stream| stream.last)
    }

    /// Records a request from its encoded frame, since damage may have changed its meaning.
    pub fn note_sent(&mut self, frame: &Frame<'_>) {
        let Ok(request) = DcpRequest::parse(frame, self.features.collections) else {
            return;
        };
        let pending = match request.body {
            Body::StreamRequest(stream) => {
                PendingRequest::Stream(Stream::new(request.vbucket, &stream, self.features))
            }
            Body::CloseStream => PendingRequest::Close(request.vbucket, request.stream_id),
            Body::Control(control) if control.name == b"connection_buffer_size" => {
                PendingRequest::Window(
                    String::from_utf8_lossy(control.setting)
                        .parse()
                        .unwrap_or(0),
                )
            }
            Body::Control(control) if control.name == b"seqfeed_reports" => PendingRequest::Reports,
            Body::Control(control) if control.name == b"enable_stream_id" => {
                PendingRequest::StreamIds
            }
            Body::Control(control) if control.name == b"change_streams" => {
                PendingRequest::ChangeStreams
            }
            Body::BufferAck { bytes } => {
                self.unacked_bytes = self.unacked_bytes.saturating_sub(bytes.into());
                return;
            }
            _ => return,
        };
        self.pending.insert(request.opaque, pending);
    }

    pub fn check(&mut self, frame: &Frame<'_>) {
        if frame.credit() > 0 {
            assert!(self.has_room(), "{frame:?} is past the window");
            self.unacked_bytes += u64::from(frame.credit());
        }
        if let FrameKind::Response { status } = frame.kind {
            self.reached
                .extend((status == Status::ROLLBACK).then_some("rollback"));
        }
        match Message::valid(frame, self.features.collections) {
            Message::Response(response) => self.on_response(&response),
            Message::Request(request) if request.body == Body::Noop => {
                self.unanswered.push((frame.opcode, frame.opaque));
            }
            Message::Request(request) if frame.opcode == Opcode::REPORT => {
                assert!(self.has_reports, "a stock peer was sent {request:?}");
                self.reached.insert("report");
            }
            Message::Request(request) if frame.opcode == Opcode::SUBSCRIBERS => {
                assert!(self.has_reports, "a stock peer was sent {request:?}");
                self.unanswered.push((frame.opcode, frame.opaque));
            }
            Message::Request(request) => self.on_stream_message(&request),
        }
    }

    /// Checks that the streams have caught up. Call this when the producer is idle, with the
    /// partitions that it says it is streaming.
    pub fn assert_has_all(&mut self, live: &[PartitionId]) {
        assert!(self.pending.is_empty(), "a request has had no answer");
        let is_sealed = (0..PARTITIONS).any(|id| self.host.is_sealed(id));
        self.reached.extend(is_sealed.then_some("later term"));
        if !self.has_room() {
            self.reached.insert("full window");
            return;
        }
        for stream in self.streams.values().filter(|stream| !stream.is_closed) {
            assert!(live.contains(&stream.partition), "a stream has vanished");
            if !stream.flags.contains(StreamFlags::TAKEOVER) {
                stream.assert_has_all(self.host);
                if self.has_change_streams {
                    stream.assert_no_gap(self.host, Seqno::MAX);
                }
                self.reached
                    .extend((!stream.keys.is_empty()).then_some("caught up"));
            }
        }
    }

    fn has_room(&self) -> bool {
        self.window_bytes == 0 || self.unacked_bytes < self.window_bytes
    }

    fn on_response(&mut self, response: &DcpResponse<'_>) {
        let pending = self.pending.remove(&response.opaque);
        match pending.filter(|_| response.status == Status::SUCCESS) {
            Some(PendingRequest::Stream(stream)) => {
                assert_eq!(stream.id.is_some(), self.has_stream_ids);
                let is_beside = |other: &Stream| {
                    other.partition == stream.partition && other.id != stream.id && !other.is_closed
                };
                let is_second = self.streams.values().any(is_beside);
                self.reached.extend(is_second.then_some("second stream"));
                self.streams.insert(response.opaque, stream);
            }
            Some(PendingRequest::Close(partition, id)) => {
                let stream = (self.streams.values_mut())
                    .rfind(|it| (it.partition, it.id) == (partition, id));
                self.reached.extend(id.map(|_| "close by id"));
                stream.expect("it closed no stream").is_closed = true;
            }
            Some(PendingRequest::Window(bytes)) => self.window_bytes = bytes,
            Some(PendingRequest::Reports) => self.has_reports = true,
            Some(PendingRequest::StreamIds) => self.has_stream_ids = true,
            Some(PendingRequest::ChangeStreams) => self.has_change_streams = true,
            None => {}
        }
    }

    fn on_stream_message(&mut self, request: &DcpRequest<'_>) {
        let (body, opaque) = (request.body, request.opaque);
        let stream = self.streams.get_mut(&opaque);
        let stream = stream.unwrap_or_else(|| panic!("no stream is open for {request:?}"));
        assert_eq!(
            (request.vbucket, request.stream_id),
            (stream.partition, stream.id)
        );
        let is_end = matches!(body, Body::StreamEnd(_));
        assert!(is_end || !stream.is_closed, "{request:?} follows a close");
        let milestone = match body {
            Body::StreamEnd(reason) => {
                // A peer without collections takes no `SeqnoAdvanced`, so it gets no message for a
                // deletion that was purged.
                let is_purged = |end| {
                    !self.features.collections && end <= self.host.purge_seqno(stream.partition)
                };
                let is_whole = (stream.marker.as_ref())
                    .is_none_or(|m| *m.end() == stream.last || is_purged(*m.end()));
                assert!(is_whole || reason != StreamEndReason::OK, "a cut snapshot");
                self.streams.remove(&opaque);
                "stream end"
            }
            Body::SetVbucketState(state) => {
                assert!(stream.flags.contains(StreamFlags::TAKEOVER));
                self.unanswered.push((body.opcode(), opaque));
                if state != VbucketState::Active {
                    "takeover begun"
                } else if self.host.info(stream.partition).role == Some(Role::Dead)
                    && self.host.info(stream.partition).high_seqno == stream.last
                {
                    stream.assert_has_all(self.host);
                    "handover"
                } else {
                    // The host can give the source a role while the message waits for credit.
                    "handover overtaken"
                }
            }
            Body::Marker(marker) => {
                let has_history = marker.flags.contains(MarkerFlags::HISTORY);
                assert_eq!(
                    has_history,
                    marker.flags.contains(MarkerFlags::MAY_DUPLICATE_KEYS)
                );
                assert!(self.has_change_streams || !has_history);
                stream.start_snapshot(marker.start..=marker.end, has_history);
                if marker.flags.contains(MarkerFlags::ACK) {
                    self.unanswered.push((body.opcode(), opaque));
                }
                match (marker.flags.contains(MarkerFlags::DISK), has_history) {
                    (true, true) => "history from disk",
                    (false, true) => "history from memory",
                    (true, false) if self.has_change_streams => "missing versions",
                    (true, false) => "disk snapshot",
                    (false, false) => "memory snapshot",
                }
            }
            _ => stream.apply(&body, self.host),
        };
        self.reached.insert(milestone);
    }
}

impl Stream {
    fn new(partition: PartitionId, request: &StreamRequest<'_>, features: Features) -> Self {
        let waives = StreamFlags::FROM_LATEST | StreamFlags::IGNORE_PURGED_TOMBSTONES;
        let from_latest = request.flags.contains(StreamFlags::FROM_LATEST);
        let json: Value = serde_json::from_slice(request.json).unwrap_or_default();
        Self {
            partition,
            id: json["sid"].as_u64().map(|id| id as u16),
            flags: request.flags,
            start: request.start,
            required_collections: match json.get("collections") {
                _ if request.flags.intersects(waives) || json.get("purge_seqno").is_some() => &[],
                None if features.collections => &[0, 8, 9],
                None => &[0],
                Some(ids) if *ids == json!(["8"]) => &[8],
                Some(_) => &[],
            },
            last: if from_latest {
                Seqno::ZERO
            } else {
                request.start
            },
            marker: None,
            has_history: false,
            is_promised_all: true,
            keys: Keys::new(),
            prepares: BTreeMap::new(),
            is_closed: false,
        }
    }

    fn start_snapshot(&mut self, range: RangeInclusive<Seqno>, has_history: bool) {
        assert!(*range.end() > self.last, "{range:?} after {}", self.last);
        if let Some(before) = &self.marker {
            let follows = *before.end() == self.last && *range.start() > self.last;
            let extends = range.start() == before.start() && range.end() > before.end();
            let changes_flags = range == *before && has_history != self.has_history;
            assert!(
                follows || extends || changes_flags,
                "{range:?} after {before:?}"
            );
        }
        (self.marker, self.has_history) = (Some(range), has_history);
        self.is_promised_all &= has_history;
    }

    fn apply(&mut self, body: &Body<'_>, host: &Host<'_>) -> &'static str {
        let (seqno, milestone) = match *body {
            Body::Mutation(put) => {
                self.keys
                    .insert((put.collection, put.key.into()), put.seqno);
                (put.seqno, "mutation")
            }
            Body::Deletion { document, .. } | Body::Expiration(document) => {
                self.keys
                    .remove(&(document.collection, document.key.into()));
                (document.seqno, "tombstone")
            }
            Body::Prepare {
                document, deleted, ..
            } => {
                (self.prepares).insert((document.collection, document.key.into()), deleted);
                (document.seqno, "prepare")
            }
            Body::Commit(commit) => {
                let key = (commit.collection, commit.key.to_vec());
                match self.prepares.remove(&key) {
                    Some(true) => _ = self.keys.remove(&key),
                    Some(false) => _ = self.keys.insert(key, commit.seqno),
                    None => {
                        let start = if self.required_collections.is_empty() {
                            Seqno::MAX
                        } else {
                            self.start
                        };
                        assert!(commit.prepared <= start, "{commit:?} has no prepare");
                        self.required_collections = &[];
                    }
                }
                (commit.seqno, "commit")
            }
            Body::Abort(abort) => (abort.seqno, "abort"),
            Body::SystemEvent(event) => {
                if let ManifestChange::EndCollection { collection, .. } = event.change {
                    self.keys.retain(|key, _| key.0 != collection);
                }
                (event.seqno, "collection event")
            }
            Body::SeqnoAdvanced(seqno) => (seqno, "seqno advanced"),
            _ => panic!("a producer sent {body:?}"),
        };
        let is_marked = self.marker.as_ref().is_some_and(|m| m.contains(&seqno));
        let (last, marker) = (self.last, &self.marker);
        assert!(
            seqno > last && is_marked,
            "{body:?} after {last}, in {marker:?}"
        );
        self.assert_no_gap(host, seqno);
        (self.last, self.is_promised_all) = (seqno, self.has_history);
        milestone
    }

    /// Checks that the stream has passed over no version below `next`, unless it has said so.
    fn assert_no_gap(&self, host: &Host<'_>, next: Seqno) {
        let passed = host.next_written(self.partition, self.last, self.required_collections);
        let is_silent = self.is_promised_all && passed.is_some_and(|seqno| seqno < next);
        assert!(!is_silent, "{passed:?} is left out without notice");
    }

    fn assert_has_all(&self, host: &Host<'_>) {
        let [sent, stored] = [self.keys.clone(), host.keys_in(self.partition)].map(|mut keys| {
            keys.retain(|key, seqno| {
                self.required_collections.contains(&key.0) && *seqno > self.start
            });
            keys
        });
        assert_eq!(sent, stored, "the peer differs from the store");
    }
}
