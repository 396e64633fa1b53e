//! The fake producer that the `consumer` target connects to the real consumer. It tracks what a
//! correct producer would send next, and usually sends that. It also checks what the consumer
//! sends. A report is the frame in which a seqfeed node describes its copy of a partition.

use std::collections::VecDeque;

use seqfeed::dcp::Features;
use seqfeed::dcp::wire::{
    Body, DcpDocument, DcpResponse, DeletionVersion, Frame, FrameKind, ManifestChange, Marker,
    MarkerFlags, MarkerVersion, Opcode, Resolution, ResponseBody, Status, StreamEndReason,
    StreamFlags, SystemEvent, VbucketState,
};
use seqfeed::{Branch, Engine, PartitionId, Seqno};

use super::replica::Replica;
use crate::Choices;
use crate::endpoint::{self, Message};
use crate::node::{self, COLLECTIONS, KEYS, LEVELS, PARTITIONS};
use crate::state::{ACTIVE, DEAD, StateFields};

pub struct FakeProducer {
    pub features: Features,
    pub is_open: bool,
    pub unacked_bytes: u64,
    /// The producer acts as Couchbase's does, and refuses the control that asks for reports.
    is_couchbase: bool,
    /// The opaque of that control.
    reports_control: Option<u32>,
    /// The consumer has sent a report, so it expects reports too.
    has_reports: bool,
    unanswered: VecDeque<(Opcode, PartitionId, u32)>,
    streams: [SentStream; PARTITIONS as usize],
}

#[derive(Default)]
struct SentStream {
    opaque: u32,
    is_live: bool,
    is_takeover: bool,
    is_pending: bool,
    last: u64,
    /// The end of the snapshot that is under way, or that the request was inside.
    snapshot_end: u64,
    has_marker: bool,
    prepares: VecDeque<(Seqno, u32, &'static [u8])>,
    log: Vec<Branch>,
    term: u64,
}

impl FakeProducer {
    pub fn new(features: Features, is_couchbase: bool) -> Self {
        Self {
            features,
            is_open: false,
            unacked_bytes: 0,
            is_couchbase,
            reports_control: None,
            has_reports: false,
            unanswered: VecDeque::new(),
            streams: Default::default(),
        }
    }

    pub fn is_streaming(&self, partition: PartitionId) -> bool {
        self.streams[usize::from(partition)].is_live
    }

    pub fn opaque(&self, partition: PartitionId) -> u32 {
        self.streams[usize::from(partition)].opaque
    }

    pub fn note_sent(&mut self, frame: &Frame<'_>, replica: &mut Replica) {
        if matches!(frame.kind, FrameKind::Response { status } if status == Status::ROLLBACK) {
            let ids = (0..PARTITIONS).filter(|&id| self.opaque(id) == frame.opaque);
            ids.for_each(|id| replica.note_rollback_sent(id));
        }
        if self.is_open {
            self.unacked_bytes += u64::from(frame.credit());
        }
    }

    /// Checks a frame from the consumer, and queues it if it needs a response.
    pub fn check(&mut self, frame: &Frame<'_>, replica: &mut Replica) {
        let request = match Message::valid(frame, self.features.collections) {
            Message::Request(request) => request,
            Message::Response(DcpResponse { opcode, status, .. }) if status == Status::SUCCESS => {
                return self.is_open |= opcode == Opcode::OPEN;
            }
            Message::Response(DcpResponse { opaque, .. }) => {
                let refused = self.streams.iter_mut().filter(|s| s.opaque == opaque);
                return refused.for_each(|stream| stream.is_live = false);
            }
        };
        let (partition, opaque) = (request.vbucket, request.opaque);
        let stream = &mut self.streams[usize::from(partition)];
        match request.body {
            Body::Control(control) => {
                if control.name == b"seqfeed_reports" {
                    self.reports_control = Some(opaque);
                }
                self.unanswered.push_back((frame.opcode, partition, opaque));
            }
            Body::Report { .. } => self.has_reports = true,
            Body::StreamRequest(from) => {
                let snapshot = from.snapshot_start..=from.snapshot_end;
                assert!(snapshot.contains(&from.start), "{from:?} is impossible");
                *stream = SentStream {
                    opaque,
                    is_takeover: from.flags.contains(StreamFlags::TAKEOVER),
                    last: from.start.0,
                    snapshot_end: from.snapshot_end.0,
                    ..SentStream::default()
                };
                self.unanswered.push_back((frame.opcode, partition, opaque));
            }
            Body::CloseStream => stream.is_live = false,
            Body::BufferAck { bytes } => {
                let left = self.unacked_bytes.checked_sub(bytes.into());
                self.unacked_bytes = left.expect("it gave more credit than it was due");
            }
            Body::SeqnoAck(seqno) => replica.check_ack(partition, seqno),
            other => panic!("a consumer sent {other:?}"),
        }
    }

    pub fn next_response(
        &mut self,
        choices: &mut Choices<'_>,
        replica: &Engine,
    ) -> Option<Vec<u8>> {
        let (opcode, partition, opaque) = self.unanswered.pop_front()?;
        let stream = &mut self.streams[usize::from(partition)];
        let mut response = DcpResponse::empty(opcode, Status::SUCCESS, opaque);
        let newer = (choices.below(4) as u64 + 0xa, choices.near(stream.last));
        let log = [newer, (0xa, Seqno::ZERO)].map(|(uuid, start)| Branch { uuid, start });
        let log = &log[usize::from(newer.0 == 0xa)..];
        let mut bytes = Vec::new();
        if opcode == Opcode::STREAM_REQUEST && self.has_reports {
            let term = replica.partition(partition).unwrap().info().term;
            (stream.log, stream.term) =
                (log.to_vec(), term.saturating_add(choices.one_in(4).into()));
            if !choices.one_in(64) {
                bytes = stream.report(choices, partition, false);
            }
        }
        if choices.one_in(128) {
            (response.status, response.opaque) = (Status(choices.any()), choices.mostly(opaque));
        } else if self.is_couchbase && self.reports_control == Some(opaque) {
            response.status = Status::EINVAL;
        } else if opcode == Opcode::STREAM_REQUEST && choices.one_in(6) {
            response.status = Status::ROLLBACK;
            response.body = ResponseBody::Rollback(choices.near(stream.last / 2));
        } else if opcode == Opcode::STREAM_REQUEST {
            stream.is_live = true;
            response.body = ResponseBody::FailoverLog(log.into());
        }
        bytes.extend(endpoint::response(choices, response));
        Some(bytes)
    }

    pub fn next_message(&mut self, choices: &mut Choices<'_>, partition: PartitionId) -> Vec<u8> {
        let (stream, collections) = (
            &mut self.streams[usize::from(partition)],
            self.features.collections,
        );
        if choices.one_in(if self.has_reports { 24 } else { 256 }) {
            return stream.report(choices, partition, false);
        }
        let (datatype, value) = node::value(choices);
        let is_consistent = stream.last >= stream.snapshot_end;
        let body = if choices.one_in(48) {
            stream.is_live = false;
            Body::StreamEnd(StreamEndReason(choices.mostly(0)))
        } else if choices.one_in(if stream.is_takeover && is_consistent {
            4
        } else {
            128
        }) {
            Body::SetVbucketState(match std::mem::replace(&mut stream.is_pending, true) {
                _ if choices.one_in(16) => VbucketState::Dead,
                false => VbucketState::Pending,
                true => VbucketState::Active,
            })
        } else if (is_consistent || !stream.has_marker) != choices.one_in(32) {
            Body::Marker(stream.marker(choices))
        } else {
            let (key, collection) = (choices.pick(&KEYS), choices.pick(&COLLECTIONS));
            let document = DcpDocument {
                cas: 1,
                datatype,
                collection: if collections { collection } else { 0 },
                value: &value,
                ..DcpDocument::default()
            };
            stream.item(choices, key, document)
        };
        let mut bytes = Vec::new();
        if self.has_reports && body == Body::SetVbucketState(VbucketState::Active) {
            bytes = stream.report(choices, partition, true);
        }
        let to = (partition, choices.mostly(stream.opaque));
        bytes.extend(endpoint::request(choices, to, body, collections));
        bytes
    }
}

impl SentStream {
    /// Returns a frame with the producer's report, whose chain and peers are random each time.
    fn report(
        &self,
        choices: &mut Choices<'_>,
        partition: PartitionId,
        is_fenced: bool,
    ) -> Vec<u8> {
        let state = StateFields {
            role: if is_fenced { DEAD } else { ACTIVE },
            whole_at: 0,
            moving_to: if is_fenced { "b" } else { "" },
            term: self.term.saturating_add(is_fenced.into()),
            history_term: self.term,
            log: &self.log,
        };
        let (address, report) = (b"", &state.report(choices, self.last));
        let body = Body::Report { address, report };
        endpoint::request(choices, (partition, self.opaque), body, false)
    }

    fn marker(&mut self, choices: &mut Choices<'_>) -> Marker {
        let (last, more) = (self.last, 1 + choices.below(4) as u64);
        let end = choices.near(last.saturating_add(more).max(self.snapshot_end));
        (self.snapshot_end, self.has_marker) = (end.0, true);
        let mut flags = choices.pick(&[MarkerFlags::MEMORY, MarkerFlags::DISK]);
        flags.set(MarkerFlags::ACK, self.is_takeover != choices.one_in(16));
        let mut earlier = || Seqno(choices.pick(&[0, 0, last, end.0, u64::MAX]));
        Marker {
            max_visible: end,
            high_completed: earlier(),
            high_prepared: earlier(),
            purge: earlier(),
            high_committed: earlier(),
            version: choices.pick(&[
                MarkerVersion::V2_2,
                MarkerVersion::V2_0,
                MarkerVersion::V1,
                MarkerVersion::Seqfeed,
            ]),
            start: choices.near(last),
            end,
            flags,
        }
    }

    fn item<'a>(
        &mut self,
        choices: &mut Choices<'_>,
        key: &'static [u8],
        document: DcpDocument<'a>,
    ) -> Body<'a> {
        let next = self.last.saturating_add(1);
        let next = choices.pick(&[next, next, next, self.snapshot_end]);
        let seqno = choices.near(next);
        self.last = seqno.0;
        let (collection, manifest_uid, scope) = (document.collection, seqno.0, 0);
        let document = DcpDocument {
            seqno,
            key,
            ..document
        };
        let event = |change| Body::SystemEvent(SystemEvent { seqno, change });
        match choices.below(16) {
            kind @ 8..12 if !self.prepares.is_empty() || choices.one_in(8) => {
                let missing = (Seqno(seqno.0 / 2), collection, key);
                let (prepared, collection, key) = self.prepares.pop_front().unwrap_or(missing);
                let resolution = Resolution {
                    prepared: choices.near(prepared.0),
                    seqno,
                    collection,
                    key,
                };
                match kind {
                    11 => Body::Abort(resolution),
                    _ => Body::Commit(resolution),
                }
            }
            6..12 => {
                self.prepares.push_back((seqno, collection, key));
                Body::Prepare {
                    document,
                    deleted: choices.one_in(4),
                    level: choices.pick(&LEVELS),
                }
            }
            ..6 => Body::Mutation(document),
            12 => Body::Deletion {
                document,
                version: choices.pick(&[DeletionVersion::V1, DeletionVersion::V2]),
            },
            13 => Body::Expiration(document),
            14 => Body::SeqnoAdvanced(seqno),
            _ => event(match choices.below(4) {
                ..2 => ManifestChange::BeginCollection {
                    manifest_uid,
                    scope,
                    collection: choices.pick(&[8, 9]),
                    name: key,
                    max_ttl: None,
                },
                2 => ManifestChange::EndCollection {
                    manifest_uid,
                    scope,
                    collection: choices.mostly(9),
                },
                _ => ManifestChange::DropScope {
                    manifest_uid,
                    scope,
                },
            }),
        }
    }
}
