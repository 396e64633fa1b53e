//! Somebody else's DCP client: it reads one partition off the wire, takes no part in synchronous
//! writes, and may know nothing of collections.

use std::time::Instant;

use seqfeed::dcp::wire::{
    Body, Decoder, Document, Frame, Kind, ManifestChange, Opcode, Request, Response, ResponseBody,
    Status, StreamEndReason, StreamRequest,
};
use seqfeed::{Engine, Op, PartitionId, Seqno};

use super::Dice;
use super::invariant::{broken, check};
use super::link::describe;
use super::mirror::Filter;
use super::model::{Model, branch_at};
use super::node::NodeId;
use super::report::{Path, Report, trace};
use super::session::Session;
use super::state::{COLLECTIONS, Commit, State, Version};

/// What a client saves, with every message.
#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    uuid: u64,
    snapshot: (Seqno, Seqno),
    pub state: State,
}

pub(super) struct Client {
    pub partition: PartitionId,
    pub filter: Filter,
    pub has_collections: bool,
    pub progress: Progress,
    /// Its progress at the end of each snapshot.
    checkpoints: Vec<Progress>,
    pub session: Option<Session>,
}

impl Client {
    pub fn draw(partitions: u16, dice: &mut Dice<'_>) -> Self {
        let has_collections = dice.one_in(2);
        let filters: [Option<&[u32]>; 3] = [Some(&[0]), Some(&[0, COLLECTIONS[0]]), None];
        Self {
            partition: dice.below(partitions.into()) as PartitionId,
            filter: Filter {
                collections: if has_collections {
                    dice.pick(&filters)
                } else {
                    filters[0]
                },
                key_prefix: "",
            },
            has_collections,
            progress: Progress::default(),
            checkpoints: Vec::new(),
            session: None,
        }
    }

    pub fn connect(
        &mut self,
        (node, engine): (NodeId, &Engine),
        now: Instant,
        dice: &mut Dice<'_>,
        report: &mut Report,
    ) {
        let mut session = Session::new(node, engine, self.has_collections, dice);
        session.open(now, report);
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
        session.send(self.partition, Body::StreamRequest(request), now, report);
        self.session = Some(session);
        trace!(
            report,
            "the client asks n{node} p{} for {request:x?}", self.partition
        );
    }

    /// Polls the producer, or else reads a message. Returns whether there was anything.
    pub fn run(&mut self, model: &Model, now: Instant, report: &mut Report) -> bool {
        let Some(mut session) = self.session.take() else {
            return false;
        };
        session.poll_if_woken(now, report);
        let (unread, mut decoder) = (std::mem::take(&mut session.unread), Decoder::new());
        let mut rest = &unread[..];
        let frame = decoder.next(&mut rest).expect("the tap has read these");
        let goes_on = frame.is_none_or(|frame| {
            trace!(
                report,
                "the client reads {}",
                describe(&frame, self.has_collections)
            );
            if let bytes @ 1.. = frame.credit() {
                session.send(self.partition, Body::BufferAck { bytes }, now, report);
            }
            match frame.kind {
                Kind::Request { .. } => self.on_message(&frame, &mut session, model, report),
                Kind::Response { .. } => self.on_reply(&frame, &mut session),
            }
        });
        session.unread = rest.to_vec();
        self.session = goes_on.then_some(session);
        !unread.is_empty()
    }

    /// Returns whether the session goes on.
    fn on_reply(&mut self, frame: &Frame<'_>, session: &mut Session) -> bool {
        let reply = Response::parse(frame).expect("a producer's replies are valid");
        match (reply.status, reply.body) {
            (_, ResponseBody::FailoverLog(log)) => session.failover_log = log.iter().collect(),
            (_, ResponseBody::Rollback(bound)) => {
                let at = self.progress.state.high;
                check!(
                    History,
                    bound < at,
                    "a client at {at} was sent back to {bound}"
                );
                self.checkpoints.retain(|point| point.state.high <= bound);
                self.progress = self.checkpoints.last().cloned().unwrap_or_default();
            }
            (Status::SUCCESS, _) => {}
            (Status::NOT_MY_VBUCKET | Status::ETMPFAIL | Status::ERANGE, _)
                if reply.opcode == Opcode::STREAM_REQUEST => {}
            // It goes on with the default collection, which is a narrower filter.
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

    /// Returns whether the session goes on.
    fn on_message(
        &mut self,
        frame: &Frame<'_>,
        session: &mut Session,
        model: &Model,
        report: &mut Report,
    ) -> bool {
        let request = Request::parse(frame, self.has_collections).expect("the tap has parsed it");
        let mut commit = Commit::default();
        let mut change = |op, document: Document<'_>| {
            commit.changes.push(Version::of(op, &document));
            document.seqno
        };
        commit.high = match request.body {
            // Saved only with the first item under it, or the position would be outside it.
            Body::Marker(marker) => {
                session.marker = (marker.start, marker.end);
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
            other => broken!(
                Snapshots,
                "a client was sent {other:?}, which it did not ask for"
            ),
        };
        let (progress, (start, end)) = (&mut self.progress, session.marker);
        progress.uuid = branch_at(&session.failover_log, end);
        // A marker starts at its first seqno, and a request at the consistent one before that.
        let last_whole = self
            .checkpoints
            .last()
            .map_or(Seqno::ZERO, |point| point.state.high);
        progress.snapshot = (start.min(last_whole), end);
        for change in &commit.changes {
            let is_real =
                model.has_change(progress.uuid, change) && self.filter.passes(change.write.key);
            check!(
                History,
                is_real,
                "{change:?} is not on the branch {:x}",
                progress.uuid
            );
        }
        progress.state.apply(&commit);
        if commit.high == end {
            progress.snapshot = (end, end);
            self.end_snapshot(model);
            report.count_if(Path::LegacySnapshot, !self.has_collections);
        }
        true
    }

    fn end_snapshot(&mut self, model: &Model) {
        let Progress { uuid, state, .. } = &self.progress;
        // Without collections, a snapshot ends at its last change, and not with its transaction.
        let truth = match self.has_collections {
            true => model.point(*uuid, state.high),
            false => &model.points_from(*uuid, state.high)[0],
        };
        check!(
            Completeness,
            self.filter.agrees(state, &truth.state),
            "a client holds {state:?}, not {:?}",
            truth.state
        );
        self.checkpoints.push(self.progress.clone());
    }
}
