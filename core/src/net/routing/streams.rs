//! What the reader of a `ClusterSubscription` has received and acknowledged in each partition, which
//! outlives any connection. It does no I/O.
//!
//! A position moves only with an event that the reader gets. So a connection can be dropped at any
//! time, and the next one starts from here.

use std::collections::{BTreeMap, VecDeque};

use crate::batch::Batch;
use crate::change::{PartitionId, Seqno};
use crate::event::{EndReason, Event, StreamEnd};
use crate::history::{Position, Positions};
use crate::log::Records;
use crate::net::error::Error;
use crate::partition::{SubscriberError, UnknownPartition};
use crate::subscription::{Request, RequiredActions, ResumeError, SubscribeError, check_delivered};

/// No history has this branch, so a position on it is always rolled back to zero.
const UNKNOWN_BRANCH: u64 = u64::MAX;

#[derive(Default)]
struct PartitionStream {
    /// This is `None` until a node has started the stream.
    position: Option<Position>,
    /// Where the name is to resume.
    acknowledged: Option<Position>,
    /// Whether no node has confirmed that it has saved `acknowledged`.
    is_unsaved: bool,
    /// Whether the reader has been told to discard changes, and has acknowledged nothing since.
    owes_rollback: bool,
    has_ended: bool,
}

pub(super) struct Streams {
    pub(super) request: Request,
    pub(super) name: Option<String>,
    streams: BTreeMap<PartitionId, PartitionStream>,
    pub(super) required_actions: RequiredActions,
    /// The partition whose rollback the reader has yet to answer.
    rolled_back: Option<PartitionId>,
    /// The ends that wait for the last batch of every stream that has an end.
    held_ends: VecDeque<StreamEnd>,
}

impl Streams {
    pub(super) fn new(request: Request, count: u16) -> Result<Self, SubscribeError> {
        let chosen = (request.partitions.clone()).unwrap_or_else(|| (0..count).collect());
        if let Some(&partition) = chosen.range(count..).next() {
            return Err(UnknownPartition { partition, count }.into());
        }
        let streams = chosen
            .into_iter()
            .map(|id| (id, PartitionStream::default()));
        Ok(Self {
            request,
            name: None,
            streams: streams.collect(),
            required_actions: RequiredActions::default(),
            rolled_back: None,
            held_ends: VecDeque::new(),
        })
    }

    /// The partitions that have not ended, in order.
    pub(super) fn open(&self) -> impl Iterator<Item = PartitionId> {
        let open = self.streams.iter().filter(|(_, it)| !it.has_ended);
        open.map(|(&id, _)| id)
    }

    pub(super) fn is_open(&self, partition: PartitionId) -> bool {
        self.streams.get(&partition).is_some_and(|it| !it.has_ended)
    }

    pub(super) fn position(&self, partition: PartitionId) -> Option<&Position> {
        self.streams.get(&partition)?.position.as_ref()
    }

    pub(super) fn positions(&self) -> Positions {
        let positions = self.streams.values().filter_map(|it| it.position.clone());
        positions.collect()
    }

    /// Returns the request that goes on with `partitions`, and what to acknowledge with it.
    ///
    /// A node stores the positions in a name's request, and forgets a rollback that the name owes. So
    /// the name is put back to what the reader has acknowledged, and an owed rollback is had again.
    pub(super) fn request_for(&self, partitions: &[PartitionId]) -> (Request, Positions) {
        let mut request = self.request.clone().partitions(partitions.iter().copied());
        let mut acknowledged = Positions::new();
        for (&id, stream) in partitions
            .iter()
            .filter_map(|id| self.streams.get_key_value(id))
        {
            if self.name.is_some() && stream.owes_rollback {
                (request.saved).set(Position::consistent(id, UNKNOWN_BRANCH, Seqno(1)));
            } else if let Some(position) = &stream.position {
                request.saved.set(position.clone());
                let is_behind = |at: &Position| self.name.is_some() && at != position;
                acknowledged.extend(stream.acknowledged.clone().filter(is_behind));
            }
        }
        (request, acknowledged)
    }

    /// Takes the position at which a node has started a stream. If that is on a newer branch than
    /// the reader's, returns an empty batch that moves the reader there.
    pub(super) fn start(&mut self, start: Position) -> Option<Batch> {
        let stream = self.streams.get_mut(&start.partition())?;
        let Some(position) = &stream.position else {
            (stream.position, stream.acknowledged) = (Some(start.clone()), Some(start));
            return None;
        };
        let has_branched = ![position.uuid(), UNKNOWN_BRANCH].contains(&start.uuid());
        (has_branched && start.seqno() == position.seqno())
            .then(|| Batch::new(Records::owned(Vec::new()), start, None))
    }

    /// Records an event that a node has sent, and returns it unless it has to wait.
    pub(super) fn accept(&mut self, mut event: Event) -> Option<Event> {
        let partition = match &event {
            Event::Batch(batch) => batch.partition(),
            Event::Rollback(rollback) => rollback.partition,
            Event::MissingVersions(missing) => missing.partition,
            Event::End(end) => end.partition(),
        };
        let outlives_partition = self.request.partitions.is_none() && !self.has_end(partition);
        let stream = self.streams.get_mut(&partition)?;
        match &event {
            Event::Batch(batch) => stream.position = Some(batch.position().clone()),
            Event::Rollback(_) => {
                (stream.owes_rollback, stream.is_unsaved) = (true, false);
                self.rolled_back = Some(partition);
            }
            Event::MissingVersions(_) => {}
            Event::End(end) if end.reason == EndReason::Deleted => {
                let start = Position::start(partition).with_filter(end.position.filter());
                (stream.position, stream.has_ended) = (Some(start), !outlives_partition);
                (stream.owes_rollback, stream.is_unsaved) = (true, false);
            }
            Event::End(end) => {
                (stream.position, stream.has_ended) = (Some(end.position.clone()), true);
                self.held_ends.push_back(end.clone());
                return None;
            }
        }
        self.required_actions.note(&mut event);
        Some(event)
    }

    fn has_end(&self, partition: PartitionId) -> bool {
        self.request.until_now || self.request.ends.contains_key(&partition)
    }

    pub(super) fn next_end(&mut self) -> Option<StreamEnd> {
        let is_due = !self.held_ends.is_empty() && !self.open().any(|id| self.has_end(id));
        is_due.then(|| self.held_ends.pop_front()).flatten()
    }

    pub(super) fn resume(&mut self, position: &Position) -> Result<(), ResumeError> {
        let current =
            (self.streams.get_mut(&position.partition())).and_then(|it| it.position.as_mut());
        self.required_actions.resume(current.as_deref(), position)?;
        if let Some(current) = current {
            *current = position.clone().with_filter(current.filter());
        }
        self.rolled_back = None;
        Ok(())
    }

    /// Returns those of `positions` that count.
    pub(super) fn acknowledge(&mut self, positions: Positions) -> Result<Positions, Error> {
        self.name.as_ref().ok_or(SubscriberError::Unnamed)?;
        let answered =
            (positions.into_iter()).filter(|at| self.rolled_back != Some(at.partition()));
        let delivered = answered.map(|at| check_delivered(self.position(at.partition()), at));
        let delivered: Positions = delivered.collect::<Result<_, _>>()?;
        for at in delivered.iter() {
            if let Some(stream) = self.streams.get_mut(&at.partition()) {
                stream.acknowledged = Some(at.clone());
                (stream.is_unsaved, stream.owes_rollback) = (true, false);
            }
        }
        Ok(delivered)
    }

    /// The acknowledgements that no node is known to have saved.
    pub(super) fn unsaved(&self) -> Positions {
        let unsaved = self.streams.values().filter(|it| it.is_unsaved);
        unsaved.filter_map(|it| it.acknowledged.clone()).collect()
    }

    /// Records that a node has saved `partitions`, and leaves open only those that are unsaved.
    pub(super) fn keep_only_unsaved(&mut self, saved: &[PartitionId]) {
        for (id, stream) in &mut self.streams {
            stream.is_unsaved &= !saved.contains(id);
            stream.has_ended = !stream.is_unsaved;
        }
    }
}
