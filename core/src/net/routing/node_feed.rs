//! One node's share of a `ClusterSubscription`. A node lets one connection hold a name, so the
//! connection is made again whenever the share changes.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Address;
use super::locator::Locator;
use super::notice::Purpose;
use super::retry::{Backoff, Failure};
use super::streams::Streams;
use crate::batch::Batch;
use crate::change::PartitionId;
use crate::dcp::wire::Status;
use crate::event::{EndReason, Event};
use crate::history::{Position, Positions};
use crate::net::error::Error;
use crate::net::protocol::MISSED_HEARTBEATS;
use crate::net::remote::RemoteSubscription;

/// An outage is over once a connection has lasted this long. Refusals, or the lack of an active
/// copy, are reported only once they have gone on for this long.
pub(super) const SETTLE_TIME: Duration = Duration::from_secs(1);

pub(super) struct NodeFeed {
    pub(super) address: Address,
    /// The partitions of the connection that is open or being opened, in order.
    pub(super) partitions: Vec<PartitionId>,
    state: FeedState,
    outage: Option<Outage>,
}

enum FeedState {
    /// It has the last connection, if that has yet to give up the name.
    Idle(Option<RemoteSubscription>),
    /// This is a task, so that a slow reader cannot make it time out.
    Opening(JoinSet<Result<RemoteSubscription, Error>>),
    Open {
        events: RemoteSubscription,
        opened_at: Instant,
        /// The reader gets these before any event of the node.
        first_batches: Vec<Batch>,
    },
}

struct Outage {
    began: Instant,
    backoff: Backoff,
    retry_at: Instant,
    name_held_since: Option<Instant>,
}

impl NodeFeed {
    pub(super) fn new(address: Address) -> Self {
        Self {
            address,
            partitions: Vec::new(),
            state: FeedState::Idle(None),
            outage: None,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, FeedState::Open { .. })
    }

    /// Starts to read `wanted`, unless it has to wait. Returns when to call this again.
    pub(super) fn assign(
        &mut self,
        wanted: Vec<PartitionId>,
        streams: &Streams,
        locator: &Locator,
    ) -> Option<Instant> {
        let mut current = (self.partitions.iter().copied()).filter(|&id| streams.is_open(id));
        match self.state {
            FeedState::Open { .. } if current.clone().eq(wanted.iter().copied()) => {
                return self.end_outage_if_due(locator);
            }
            // To cancel the opening may leave the name held. So it may finish, unless it has a
            // partition that is no longer wanted here.
            FeedState::Opening(_) if current.all(|id| wanted.binary_search(&id).is_ok()) => {
                return None;
            }
            _ => {}
        }
        self.end_outage_if_due(locator);
        let previous = self.take_connection();
        if wanted.is_empty() {
            self.end_outage(locator);
            return None;
        }
        if let Some(outage) = self
            .outage
            .as_ref()
            .filter(|it| it.retry_at > Instant::now())
        {
            self.state = FeedState::Idle(previous);
            return Some(outage.retry_at);
        }
        let request = streams.request_for(&wanted);
        let (name, config) = (streams.name.clone(), locator.config.client.clone());
        let (connecting, mut task) = (locator.connect(&self.address, None), JoinSet::new());
        task.spawn(async move {
            if let Some(previous) = previous.filter(|_| name.is_some()) {
                // This frees the name. Whatever it fails to save is acknowledged again.
                let _ = previous.close().await;
            }
            let (connection, name) = (connecting.await?.connection, name.unwrap_or_default());
            RemoteSubscription::start(connection, &config, &name, request).await
        });
        (self.state, self.partitions) = (FeedState::Opening(task), wanted);
        None
    }

    /// Lets the next try start at once.
    pub(super) fn retry_now(&mut self) {
        if let Some(outage) = &mut self.outage {
            outage.retry_at = Instant::now();
        }
    }

    /// Leaves the feed idle, and returns its connection.
    pub(super) fn take_connection(&mut self) -> Option<RemoteSubscription> {
        self.partitions.clear();
        match std::mem::replace(&mut self.state, FeedState::Idle(None)) {
            FeedState::Idle(previous) => previous,
            FeedState::Open { events, .. } => Some(events),
            FeedState::Opening(_) => None,
        }
    }

    fn end_outage(&mut self, locator: &Locator) {
        if self.outage.take().is_some() {
            locator.outages.record(&self.address, Purpose::Feed, None);
        }
    }

    /// Returns when the outage will be over, if that is yet to come.
    fn end_outage_if_due(&mut self, locator: &Locator) -> Option<Instant> {
        let (FeedState::Open { opened_at, .. }, Some(_)) = (&self.state, &self.outage) else {
            return None;
        };
        let due = *opened_at + SETTLE_TIME;
        if due > Instant::now() {
            return Some(due);
        }
        self.end_outage(locator);
        None
    }

    /// Is ready when the connection that was being opened is open, or has failed.
    pub(super) fn poll_open(
        &mut self,
        streams: &mut Streams,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let FeedState::Opening(task) = &mut self.state else {
            return Poll::Pending;
        };
        let opened = ready!(task.poll_join_next(context)).and_then(Result::ok);
        let events = opened.ok_or(Error::Closed)??;
        let starts = events.positions();
        if !(starts.iter().map(Position::partition)).eq(self.partitions.iter().copied()) {
            return Poll::Ready(Err(Error::protocol(
                "it started other streams than were asked for",
            )));
        }
        let first_batches = starts.into_iter().filter_map(|at| streams.start(at));
        self.state = FeedState::Open {
            first_batches: first_batches.collect(),
            events,
            opened_at: Instant::now(),
        };
        if let Some(outage) = &mut self.outage {
            outage.name_held_since = None;
        }
        self.acknowledge(&streams.unsaved());
        Poll::Ready(Ok(()))
    }

    pub(super) fn poll_event(
        &mut self,
        streams: &Streams,
        context: &mut Context<'_>,
    ) -> Poll<Result<Event, Error>> {
        let FeedState::Open {
            events,
            first_batches,
            ..
        } = &mut self.state
        else {
            return Poll::Pending;
        };
        if let Some(batch) = first_batches.pop() {
            return Poll::Ready(Ok(Event::Batch(batch)));
        }
        if !self.partitions.iter().any(|&id| streams.is_open(id)) {
            return Poll::Pending;
        }
        Poll::Ready(match ready!(events.poll_event(context))? {
            Some(Event::End(end)) if end.reason == EndReason::Closed => Err(Error::Closed),
            event => event.ok_or(Error::Closed),
        })
    }

    pub(super) fn resume(&mut self, position: &Position) {
        if let FeedState::Open { events, .. } = &mut self.state
            && self.partitions.contains(&position.partition())
        {
            events.send_resume(position.clone());
        }
    }

    /// Sends those of `positions` that are this connection's.
    pub(super) fn acknowledge(&mut self, positions: &Positions) {
        if let FeedState::Open { events, .. } = &mut self.state {
            let is_reached = |at: &&Position| {
                (events.position(at.partition())).is_some_and(|ours| at.seqno() <= ours.seqno())
            };
            let ours = Positions::from_iter(positions.iter().filter(is_reached).cloned());
            // The next read finds a lost connection, and the next connection sends these again.
            if ours.iter().len() > 0 {
                let _ = events.acknowledge(ours);
            }
        }
    }

    /// Ends the connection after `cause`, and sets the time of the next try. Returns `cause` if there
    /// is to be none. `has_started` says that the nodes have accepted the request before.
    pub(super) fn fail(
        &mut self,
        cause: Error,
        locator: &Locator,
        has_started: bool,
    ) -> Result<(), Error> {
        self.end_outage_if_due(locator);
        self.state = FeedState::Idle(self.take_connection());
        let (config, now) = (&locator.config, Instant::now());
        let outage = self.outage.get_or_insert(Outage {
            began: now,
            backoff: Backoff::default(),
            retry_at: now,
            name_held_since: None,
        });
        let failure = match &cause {
            // A node frees the name of a dead connection after its silence timeout. A name that stays
            // held is another reader's.
            Error::Refused { status, .. } if *status == Status::KEY_EEXISTS => {
                let limit = SETTLE_TIME + 2 * MISSED_HEARTBEATS * config.client.heartbeat_interval;
                let held_for = now - *outage.name_held_since.get_or_insert(now);
                match (config.reconnects || has_started) && held_for < limit {
                    true => Failure::Refused,
                    false => Failure::Final,
                }
            }
            _ => Failure::of(&cause),
        };
        let lasted = now - outage.began;
        if !config.retries(failure) || (!config.reconnects && lasted >= config.retry_timeout) {
            return Err(cause);
        }
        outage.retry_at = now + outage.backoff.next_delay();
        if failure == Failure::Lost || lasted >= SETTLE_TIME {
            (locator.outages).record(&self.address, Purpose::Feed, Some(&cause));
        }
        locator.refresh();
        Ok(())
    }
}
