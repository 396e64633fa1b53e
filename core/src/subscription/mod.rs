//! Subscriptions. Blocking, timed, non-blocking and async reads are four faces of one poll.

mod request;
mod streams;

pub use request::{Request, SubscribeError};
pub(crate) use streams::Streams;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::change::PartitionId;
use crate::event::{Event, RecvError, Rollback};
use crate::history::{Position, Positions};
use crate::ready::block_on;
use crate::stream::{Sources, Stream};
use crate::sync::{Arc, spin_until};
use streams::Next;

/// The changes of some partitions, each in order, with the partitions taking turns.
///
/// However slowly it is read, it holds up no writer and misses no key: what it has not taken from
/// memory in time, it gets from the store. Dropping it unsubscribes, and never waits.
///
/// It is also a [`futures_core::Stream`] of `Result<Event, RecvError>`, on any runtime. Its waker
/// is called on a writer's thread, and must not block.
pub struct Subscription {
    streams: Streams,
    look_interval: Duration,
    last_look: Option<Instant>,
}

impl Subscription {
    pub(crate) fn new(
        sources: &Arc<Sources>,
        request: &Request,
        look_interval: Duration,
    ) -> Result<Self, SubscribeError> {
        let mut streams = Streams::new(sources, request.visibility, request.shape)?;
        let (table, filter) = (&sources.table, request.filter()?);
        for partition in request.select(table)? {
            streams.add(partition, |reader| {
                let (start, terms) = request.range(table, partition);
                Stream::new(reader, start.with_filter(filter.as_ref()), terms)
            });
        }
        Ok(Self {
            streams,
            look_interval,
            last_look: None,
        })
    }

    /// Blocks until there is an event. `None` once every stream has ended. While changes keep
    /// coming it spins, for up to the [look interval](crate::Config::look_interval).
    ///
    /// # Errors
    ///
    /// If a stream has failed, or none can go on without [`resume`](Self::resume).
    pub fn recv(&mut self) -> Result<Option<Event>, RecvError> {
        self.block(None).expect("only a deadline ends the wait")
    }

    /// As [`recv`](Self::recv), but blocks for no longer than `timeout`.
    ///
    /// # Errors
    ///
    /// As `recv`, or if the time passes first.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Event>, RecvTimeoutError> {
        let next = self.block(Instant::now().checked_add(timeout));
        Ok(next.ok_or(RecvTimeoutError::Timeout)??)
    }

    /// As [`recv`](Self::recv), but never blocks.
    ///
    /// # Errors
    ///
    /// As `recv`, or if there is no event yet. That can be so while a backfill is under way; to
    /// read exactly what exists now, use [`Request::until_now`].
    pub fn try_recv(&mut self) -> Result<Option<Event>, TryRecvError> {
        match self.streams.poll(|_| ()) {
            Poll::Ready(next) => Ok(next?),
            Poll::Pending => Err(TryRecvError::Empty),
        }
    }

    /// As [`try_recv`](Self::try_recv), but arranges for the task to be woken. Never blocks.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub fn poll_recv(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Event>, RecvError>> {
        self.streams.poll_or_sleep(context.waker(), |_| ())
    }

    /// Where each stream stands, after the events returned so far. Never blocks.
    ///
    /// Save these straight after subscribing from now, so that a quiet partition has one too.
    pub fn positions(&self) -> Positions {
        self.streams
            .iter()
            .map(|stream| stream.position().clone())
            .collect()
    }

    /// Where the stream of one partition stands, if there is one. Wait-free.
    pub fn position(&self, partition: PartitionId) -> Option<&Position> {
        self.streams.get(partition).map(Stream::position)
    }

    /// Answers an [`Event::Rollback`]: the subscriber has gone back to `position`. Never blocks.
    ///
    /// If that position cannot be served either, another rollback follows.
    ///
    /// # Errors
    ///
    /// If its partition was not told to roll back, or the rollback does not
    /// [allow](Rollback::allows) it, or it is from a narrower filter.
    pub fn resume(&mut self, position: Position) -> Result<(), ResumeError> {
        let partition = position.partition();
        let pending = self
            .streams
            .get(partition)
            .and_then(|stream| Some((stream.rollback()?, stream.position())));
        check_resume(pending, &position)?;
        self.streams.resume(position);
        Ok(())
    }

    fn block(&mut self, deadline: Option<Instant>) -> Option<Next> {
        // A reader that chased the tail would take the writer's cache lines away at every change,
        // and one that armed at once would have it make a system call. So one that has just caught
        // up lets a few microseconds pass, looks once more, and arms only if there is nothing.
        let mut pace = |caught_up: bool| {
            if self.look_interval.is_zero() {
                return;
            }
            if let Some(last) = self.last_look.filter(|_| caught_up) {
                let due = last + self.look_interval;
                spin_until(deadline.map_or(due, |deadline| deadline.min(due)));
            }
            self.last_look = Some(Instant::now());
        };
        match self.streams.poll(&mut pace) {
            Poll::Ready(next) => Some(next),
            Poll::Pending => block_on(deadline, |waker| {
                self.streams.poll_or_sleep(waker, &mut pace)
            }),
        }
    }
}

/// `pending` is the unanswered rollback of the position's partition, and where its stream stands.
pub(crate) fn check_resume(
    pending: Option<(Rollback, &Position)>,
    position: &Position,
) -> Result<(), ResumeError> {
    let partition = position.partition();
    let (rollback, current) = pending.ok_or(ResumeError::NotRolledBack(partition))?;
    if !position.covers(current.filter()) {
        return Err(ResumeError::WiderFilter(partition));
    }
    if !rollback.allows(position) {
        return Err(ResumeError::NotAllowed(rollback));
    }
    Ok(())
}

impl futures_core::Stream for Subscription {
    type Item = Result<Event, RecvError>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_recv(context).map(Result::transpose)
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription")
            .field("streams", &self.streams.iter().count())
            .finish_non_exhaustive()
    }
}

/// [`Subscription::try_recv`] returned no event.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TryRecvError {
    /// There is none yet.
    #[error("no event is ready")]
    Empty,
    /// Something is wrong.
    #[error(transparent)]
    Recv(#[from] RecvError),
}

/// [`Subscription::recv_timeout`] returned no event.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RecvTimeoutError {
    /// None came in time.
    #[error("no event came in time")]
    Timeout,
    /// Something is wrong.
    #[error(transparent)]
    Recv(#[from] RecvError),
}

/// [`Subscription::resume`] refused a position. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ResumeError {
    /// No rollback is pending for this partition.
    #[error("partition {0} has not been told to roll back")]
    NotRolledBack(PartitionId),
    /// The position in this partition was reached under a narrower filter than the subscription's.
    #[error("the position in partition {0} is from a narrower filter; start over")]
    WiderFilter(PartitionId),
    /// The position is inside a snapshot, or above the bound of this rollback.
    #[error("partition {} needs a consistent position at or below seqno {}", .0.partition, .0.bound)]
    NotAllowed(Rollback),
}
