//! A third-party DCP client. It reads one partition off the wire, takes no part in synchronous
//! writes, and may not support collections. Each snapshot that it completes must match the model.

use std::time::Instant;

use seqfeed::dcp::wire::{
    Body, DcpDocument, DcpRequest, DcpResponse, Decoder, Frame, FrameKind, ManifestChange, Opcode,
    ResponseBody, Status, StreamEndReason, StreamRequest,
};
use seqfeed::{Engine, Op, PartitionId, Seqno};

use super::SimRng;
use super::connection::Connection;
use super::filter::Filter;
use super::invariant::{broken, check};
use super::link::describe;
use super::model::{Model, branch_at};
use super::node::NodeId;
use super::state::{COLLECTIONS, Commit, KvState, Version};
use super::tracer::{RarePath, Tracer, trace};

/// The state that a client saves after every message.
#[derive(Clone, Debug, Default)]
pub(super) struct ClientProgress {
    uuid: u64,
    snapshot: (Seqno, Seqno),
    pub state: KvState,
}

pub(super) struct Client {
    pub partition: PartitionId,
    pub filter: Filter,
    pub has_collections: bool,
    pub progress: ClientProgress,
    /// The progress at the end of each snapshot, for rollbacks.
    checkpoints: Vec<ClientProgress>,
    pub connection: Option<Connection>,
}

impl Client {
    pub fn draw(partitions: u16, rng: &mut SimRng<'_>) -> Self {
        let has_collections = rng.one_in(2);
        let filters: [Option<&[u32]>; 3] = [Some(&[0]), Some(&[0, COLLECTIONS[0]]), None];
        Self {
            partition: rng.below(partitions.into()) as PartitionId,
            filter: Filter {
                collections: match has_collections {
                    true => rng.pick(&filters),
                    false => filters[0],
                },
                key_prefix: "",
            },
            has_collections,
            progress: ClientProgress::default(),
            checkpoints: Vec::new(),
            connection: None,
        }
    }

    pub fn connect(
        &mut self,
        (node, engine): (NodeId, &Engine),
        now: Instant,
        rng: &mut SimRng<'_>,
        tracer: &mut Tracer,
    ) {
        let mut connection = Connection::new(node, engine, self.has_collections, rng);
        connection.open(now, tracer);
        let ids = self.filter.collections.filter(|_| self.has_collections);
        let ids = ids.map(|ids| Vec::from_iter(ids.iter().map(|id| format!("{id:x}"))));
        let json = ids.map(|ids| format!(r#"{{"collections":{ids:?}}}"#));
        let request = StreamRequest {
            start: self.progress.state.high,
            end: Seqno::MAX,
            uuid: self.progress.uuid,
            snapshot_start: self.progress.snapshot.0,
            snapshot_end: self.progress.snapshot.1,
            json: json.as_deref().unwrap_or_default().as_bytes(),
            ..StreamRequest::default()
        };
        connection.send(self.partition, Body::StreamRequest(request), now, tracer);
        self.connection = Some(connection);
        trace!(
            tracer,
            "the client asks n{node} p{} for {request:x?}", self.partition
        );
    }

    /// Polls the producer if it was woken, and reads one message. Returns whether there was one.
    pub fn run(&mut self, model: &Model, now: Instant, tracer: &mut Tracer) -> bool {
        let Some(mut connection) = self.connection.take() else {
            return false;
        };
        connection.poll_if_woken(now, tracer);
        let (unread, mut decoder) = (std::mem::take(&mut connection.unread), Decoder::new());
        let mut rest = &unread[..];
        let frame = decoder.next(&mut rest).expect("the checker has read these");
        let stays_open = frame.is_none_or(|frame| {
            trace!(
                tracer,
                "the client reads {}",
                describe(&frame, self.has_collections)
            );
            if let bytes @ 1.. = frame.credit() {
                connection.send(self.partition, Body::BufferAck { bytes }, now, tracer);
            }
            match frame.kind {
                FrameKind::Request { .. } => {
                    self.on_message(&frame, &mut connection, model, tracer)
                }
                FrameKind::Response { .. } => self.on_reply(&frame, &mut connection),
            }
        });
        connection.unread = rest.to_vec();
        self.connection = stays_open.then_some(connection);
        !unread.is_empty()
    }

    /// Returns whether the connection stays open.
    fn on_reply(&mut self, frame: &Frame<'_>, connection: &mut Connection) -> bool {
        let reply = DcpResponse::parse(frame).expect("a producer's replies are valid");
        match (reply.status, reply.body) {
            (_, ResponseBody::FailoverLog(log)) => connection.failover_log = log.iter().collect(),
            (_, ResponseBody::Rollback(bound)) => {
                let at = self.progress.state.high;
                check!(History, bound < at, "a client at {at} rolls to {bound}");
                self.checkpoints.retain(|point| point.state.high <= bound);
                self.progress = self.checkpoints.last().cloned().unwrap_or_default();
            }
            (Status::SUCCESS, _) => {}
            (Status::NOT_MY_VBUCKET | Status::ETMPFAIL | Status::ERANGE, _)
                if reply.opcode == Opcode::STREAM_REQUEST => {}
            // The client falls back to the default collection, which is a narrower filter.
            (Status::UNKNOWN_COLLECTION, _) => {
                self.filter.collections = Some(&[0]);
                for progress in self.checkpoints.iter_mut().chain([&mut self.progress]) {
                    progress.state.versions.retain(|key, _| key.collection == 0);
                }
            }
            _ => broken!(Snapshots, "a client got {reply:?}"),
        }
        reply.status == Status::SUCCESS
    }

    /// Returns whether the connection stays open.
    fn on_message(
        &mut self,
        frame: &Frame<'_>,
        connection: &mut Connection,
        model: &Model,
        tracer: &mut Tracer,
    ) -> bool {
        let request =
            DcpRequest::parse(frame, self.has_collections).expect("the checker parsed it");
        let mut commit = Commit::default();
        let mut change = |op, document: DcpDocument<'_>| {
            commit.changes.push(Version::of(op, &document));
            document.seqno
        };
        commit.high = match request.body {
            // A marker is saved only with its first item, or the position would be outside it.
            Body::Marker(marker) => {
                connection.marker = (marker.start, marker.end);
                return true;
            }
            Body::StreamEnd(reason) => {
                check!(
                    Completeness,
                    reason != StreamEndReason::OK,
                    "an endless stream ended well"
                );
                return false;
            }
            Body::Mutation(document) => change(Op::Put, document),
            Body::Deletion { document, .. } => change(Op::Delete, document),
            Body::Expiration(document) => change(Op::Expire, document),
            Body::SystemEvent(event) => {
                if let ManifestChange::EndCollection { collection, .. } = event.change {
                    commit.dropped.push(collection);
                }
                event.seqno
            }
            Body::SeqnoAdvanced(seqno) if self.has_collections => seqno,
            other => broken!(Snapshots, "a client did not ask for {other:?}"),
        };
        let (progress, (start, end)) = (&mut self.progress, connection.marker);
        progress.uuid = branch_at(&connection.failover_log, end);
        // A marker starts at its first seqno, and a request at the consistent one before that.
        let last_whole = self.checkpoints.last().map(|point| point.state.high);
        progress.snapshot = (start.min(last_whole.unwrap_or_default()), end);
        let uuid = progress.uuid;
        for change in &commit.changes {
            let is_real = model.has_change(uuid, change) && self.filter.passes(change.write.key);
            check!(History, is_real, "{change:?} is not on branch {uuid:x}");
        }
        progress.state.apply(&commit);
        if commit.high == end {
            progress.snapshot = (end, end);
            self.end_snapshot(model);
            tracer.count_if(RarePath::LegacySnapshot, !self.has_collections);
        }
        true
    }

    fn end_snapshot(&mut self, model: &Model) {
        let ClientProgress { uuid, state, .. } = &self.progress;
        // Without collections, a snapshot ends at its last change, and not with its transaction.
        let expected = match self.has_collections {
            true => model.point(*uuid, state.high),
            false => &model.points_from(*uuid, state.high)[0],
        };
        check!(
            Completeness,
            self.filter.matches(state, &expected.state),
            "a client holds {state:?}, not {:?}",
            expected.state
        );
        self.checkpoints.push(self.progress.clone());
    }
}
