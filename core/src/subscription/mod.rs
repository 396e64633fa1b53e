//! A local subscription, which `Engine::subscribe` creates from a [`Request`].
//!
//! Blocking, timed, non-blocking and async reads all go through `poll_with`. That checks the
//! `required_actions`, polls the `stream_set`, and lets `held_ends` delay their ends. `named` has
//! the methods of a subscription with a name.

mod batches;
mod held_ends;
mod named;
mod request;
mod required_actions;
mod stream_set;

pub use batches::{BatchStream, Batches};
#[cfg(feature = "net")]
pub(crate) use named::check_delivered;
#[cfg(feature = "net")]
pub(crate) use request::Holding;
pub use request::{Request, SubscribeError};
pub(crate) use required_actions::RequiredActions;
pub(crate) use stream_set::StreamSet;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use crate::change::PartitionId;
use crate::event::{Event, RecvError, Rollback};
use crate::history::{Position, Positions};
use crate::ready::block_on;
use crate::stream::{EngineInternals, Stream};
use crate::sync::{Arc, spin_until};
use held_ends::HeldEnds;
use named::SubscriptionName;
use stream_set::RecvResult;

/// How many events a task takes from the stream before it lets other tasks run.
const EVENTS_PER_TURN: u8 = 8;

/// The changes of some partitions, each in order, with the partitions taking turns.
///
/// However slowly it is read, it holds up no writer and misses no key: what it has not taken from
/// memory in time, it gets from the store. Dropping it unsubscribes, and never waits.
///
/// A loop that reads until `None`, and ignores all but batches, gets everything or an error.
///
/// It is also a [`futures_core::Stream`] of `Result<Event, RecvError>`, on any runtime, which
/// yields to other tasks while it is busy. Its waker is called on a writer's thread, and must not
/// block.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::{Durability, Edit, Event, Request, TryRecvError};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # let partition = engine.partition(0)?;
/// let mut feed = engine.subscribe(Request::from_now())?;
/// assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
///
/// let reader = std::thread::spawn(move || feed.recv());
/// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
///
/// let Some(Event::Batch(batch)) = reader.join().unwrap()? else { panic!("expected a batch") };
/// assert_eq!(batch.changes().next().unwrap().key(), b"tea");
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct Subscription {
    streams: StreamSet,
    ends: HeldEnds,
    required_actions: RequiredActions,
    /// How many events `poll_next` has returned since it last yielded to other tasks.
    streak: u8,
    look_interval: Duration,
    last_look: Option<Instant>,
    is_low_latency: bool,
    name: Option<SubscriptionName>,
}

impl Subscription {
    pub(crate) fn new(
        internals: &Arc<EngineInternals>,
        request: &Request,
        look_interval: Duration,
    ) -> Result<Self, SubscribeError> {
        request.check_history(internals.kept_history)?;
        let mut streams = StreamSet::new(internals, request.visibility(), request.batch_mode)?;
        let (table, filter) = (&internals.table, request.filter()?);
        for partition in request.select(table)? {
            streams.add(partition, |shared| {
                let (start, options) = request.start_of(table, partition);
                Stream::new(shared, start.with_filter(filter.as_ref()), options)
            });
        }
        streams.await_ends(|partition| request.ends_now(partition));
        Ok(Self {
            ends: HeldEnds::new(&streams),
            required_actions: RequiredActions::default(),
            streak: 0,
            streams,
            look_interval,
            last_look: None,
            is_low_latency: request.is_low_latency,
            name: None,
        })
    }

    /// Returns an iterator of batches, which blocks as [`recv`](Self::recv) does.
    ///
    /// A rollback, missing versions, a deleted partition and a close that cuts it short are errors,
    /// and an error is the last item. After [`resume`](Self::resume), or any other answer, call this
    /// again to go on.
    pub fn batches(&mut self) -> Batches<'_> {
        Batches(Some(self))
    }

    /// The async form of [`batches`](Self::batches).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
    /// # #[cfg(feature = "memory")] {
    /// # use seqfeed::{Config, Engine};
    /// use futures::StreamExt;
    /// use seqfeed::{Durability, Edit, Request};
    ///
    /// # let store = seqfeed::stores::memory::MemoryStore::new();
    /// # let engine = Engine::open(store.clone(), Config::new())?;
    /// # let partition = engine.partition(0)?;
    /// let mut feed = engine.subscribe(Request::from_now())?;
    /// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
    ///
    /// let batch = feed.batch_stream().next().await.unwrap()?;
    /// assert_eq!(batch.changes().next().unwrap().key(), b"tea");
    /// # }
    /// # Ok(()) }
    /// ```
    pub fn batch_stream(&mut self) -> BatchStream<'_, Self> {
        BatchStream(Some(self))
    }

    /// Blocks until there is an event. Returns `None` once every stream has ended. While changes
    /// keep coming it spins, for up to the [look interval](crate::Config::look_interval).
    ///
    /// # Errors
    ///
    /// If a stream has failed or been cut short, the last rollback has not been answered with
    /// [`resume`](Self::resume), missing versions have not been
    /// [accepted](Self::accept_missing_versions), or the drop of a collection has been ignored.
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
        match self.poll_with(|streams| streams.poll(|_, _| ())) {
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
        self.poll_with(|streams| streams.poll_or_sleep(context.waker(), |_, _| ()))
    }

    #[inline]
    fn poll_with(
        &mut self,
        poll: impl FnMut(&mut StreamSet) -> Poll<RecvResult>,
    ) -> Poll<RecvResult> {
        self.required_actions.check()?;
        let mut next = self.ends.next(&mut self.streams, poll);
        if let Poll::Ready(Ok(Some(event))) = &mut next {
            self.required_actions.note(event);
        }
        next
    }

    /// Returns each stream's position, after the events returned so far. Never blocks.
    ///
    /// Save these straight after subscribing from now, so that a quiet partition has one too.
    pub fn positions(&self) -> Positions {
        self.streams
            .iter()
            .map(|stream| stream.position().clone())
            .collect()
    }

    /// Returns the position of one partition's stream, if there is one. Wait-free.
    pub fn position(&self, partition: PartitionId) -> Option<&Position> {
        self.streams.get(partition).map(Stream::position)
    }

    /// Answers an [`Event::Rollback`]: the subscriber has rolled back to `position`. Never blocks.
    ///
    /// If that position cannot be served either, another rollback follows.
    ///
    /// # Errors
    ///
    /// If its partition has no pending rollback, or the rollback does not
    /// [allow](Rollback::allows) it, or it is from a narrower filter.
    pub fn resume(&mut self, position: Position) -> Result<(), ResumeError> {
        let current = self.streams.get(position.partition());
        (self.required_actions).resume(current.map(Stream::position), &position)?;
        self.streams.resume(position);
        Ok(())
    }

    /// Answers an [`Event::MissingVersions`]: the subscriber goes on without them. It does nothing if
    /// there has been no such event since the last call. Never blocks.
    pub fn accept_missing_versions(&mut self) {
        self.required_actions.accept_missing_versions();
    }

    fn block(&mut self, deadline: Option<Instant>) -> Option<RecvResult> {
        // A reader that polled without pause would take the writer's cache lines at every change,
        // and one that slept at once would cost the writer a system call. So a reader that has just
        // caught up spins for a few microseconds, reads again, and asks to be woken only if it
        // finds nothing.
        let (look_interval, mut last_look) = (self.look_interval, self.last_look);
        let is_low_latency = self.is_low_latency;
        let mut pace = |streams: &StreamSet, caught_up: bool| {
            if look_interval.is_zero() {
                return;
            }
            if let Some(last) = last_look.filter(|_| caught_up) {
                let due = last + look_interval;
                let due = deadline.map_or(due, |deadline| deadline.min(due));
                spin_until(due, || is_low_latency && streams.may_have_more());
            }
            last_look = Some(Instant::now());
        };
        let next = match self.poll_with(|streams| streams.poll(&mut pace)) {
            Poll::Ready(next) => Some(next),
            Poll::Pending => block_on(deadline, |waker| {
                self.poll_with(|streams| streams.poll_or_sleep(waker, &mut pace))
            }),
        };
        self.last_look = last_look;
        next
    }
}

impl futures_core::Stream for Subscription {
    type Item = Result<Event, RecvError>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let streak = std::mem::take(&mut this.streak);
        if streak == EVENTS_PER_TURN {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let next = ready!(this.poll_recv(context));
        this.streak = streak + 1;
        Poll::Ready(next.transpose())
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
    /// No event is ready yet.
    #[error("no event is ready")]
    Empty,
    /// The read failed.
    #[error(transparent)]
    Recv(#[from] RecvError),
}

/// [`Subscription::recv_timeout`] returned no event.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RecvTimeoutError {
    /// No event came in time.
    #[error("no event came in time")]
    Timeout,
    /// The read failed.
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
