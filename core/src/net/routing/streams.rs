//! What the reader of a `ClusterSubscription` has received and acknowledged in each partition, which
//! outlives any connection. It does no I/O.
//!
//! A position moves only with an event that the reader gets. So a connection can be dropped at any
//! time, and the next one starts from here.

use std::collections::{BTreeMap, VecDeque};

use crate::batch::Batch;
use crate::change::PartitionId;
use crate::event::{EndReason, Event, StreamEnd};
use crate::history::{Position, Positions};
use crate::log::Records;
use crate::net::error::Error;
use crate::partition::{SubscriberError, UnknownPartition};
use crate::subscription::{
    Holding, Request, RequiredActions, ResumeError, SubscribeError, check_delivered,
};

#[derive(Default)]
struct PartitionStream {
    /// This is `None` until a node has started the stream.
    position: Option<Position>,
    /// What the reader is known to hold, which a named subscription tells the next node. This is
    /// `None` while the position is still the one that the caller gave.
    holding: Option<Holding>,
    /// The last acknowledgement, until a node has confirmed that it has saved it.
    unsaved: Option<Position>,
    has_ended: bool,
}

pub(super) struct Streams {
    pub(super) request: Request,
    pub(super) name: Option<String>,
    pub(super) is_new_name: bool,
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
            is_new_name: false,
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

    /// Returns the request that goes on with `partitions`, and leaves a name's places as they are.
    pub(super) fn request_for(&self, partitions: &[PartitionId]) -> Request {
        let mut request = self.request.clone().partitions(partitions.iter().copied());
        for (&id, stream) in (partitions.iter()).filter_map(|id| self.streams.get_key_value(id)) {
            request.saved.extend(stream.position.clone());
            let holding = stream.holding.filter(|_| self.name.is_some());
            request.continued.extend(holding.map(|it| (id, it)));
        }
        request
    }

    /// Takes the position at which a node has started a stream. If that is on a newer branch than
    /// the reader's, returns an empty batch that moves the reader there.
    pub(super) fn start(&mut self, start: Position) -> Option<Batch> {
        let stream = self.streams.get_mut(&start.partition())?;
        let Some(position) = &stream.position else {
            let is_given = self.request.saved.get(start.partition()).is_some();
            stream.holding = (!is_given).then_some(Holding::Unknown);
            stream.position = Some(start);
            return None;
        };
        (start.uuid() != position.uuid() && start.seqno() == position.seqno())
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
            Event::Batch(batch) => {
                let earlier = stream.position.replace(batch.position().clone());
                // A rollback that the name had owed would have come before any change.
                let has_advanced = earlier.is_some_and(|at| at.seqno() < batch.position().seqno());
                if has_advanced && (stream.holding.is_none() || self.is_new_name) {
                    stream.holding = Some(Holding::Exact);
                }
            }
            Event::Rollback(_) => {
                (stream.holding, stream.unsaved) = (Some(Holding::Exact), None);
                self.rolled_back = Some(partition);
            }
            Event::MissingVersions(_) => {}
            Event::End(end) if end.reason == EndReason::Deleted => {
                let start = Position::start(partition).with_filter(end.position.filter());
                (stream.position, stream.has_ended) = (Some(start), !outlives_partition);
                (stream.holding, stream.unsaved) = (Some(Holding::Exact), None);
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
                stream.unsaved = Some(at.clone());
            }
        }
        Ok(delivered)
    }

    /// The acknowledgements that no node is known to have saved.
    pub(super) fn unsaved(&self) -> Positions {
        Positions::from_iter(self.streams.values().filter_map(|it| it.unsaved.clone()))
    }

    /// Records that a node has saved `partitions`, and leaves open only those that are unsaved.
    pub(super) fn keep_only_unsaved(&mut self, saved: &[PartitionId]) {
        for (id, stream) in &mut self.streams {
            stream.unsaved.take_if(|_| saved.contains(id));
            stream.has_ended = stream.unsaved.is_none();
        }
    }
}
