//! The subscription handle, and the C functions that receive its events and answer its rollbacks.
//! Each wraps a method of [`Subscription`], and an [`Event`] is flattened into one C struct.

use std::mem::MaybeUninit;
use std::ptr;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::args::{
    SizePrefixed, free, handle_slot, into_handle, output_struct, partition_id, required,
    seqfeed_bytes,
};
use super::batch::seqfeed_batch;
use super::engine::seqfeed_engine;
use super::position;
use super::request::seqfeed_request;
use super::status::{CallError, ffi_guard, seqfeed_status, seqfeed_status::*};
use super::waker::seqfeed_waker;
use crate::{
    EndReason, Event, PartitionId, Position, RecvError, RecvTimeoutError, Subscription,
    TryRecvError,
};
use {seqfeed_end_reason::*, seqfeed_event_kind::*};

/// The kinds of event that a subscriber must handle.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum seqfeed_event_kind {
    /// `seqfeed_recv` did not return `SEQFEED_OK`.
    SEQFEED_EVENT_NONE = 0,
    /// Changes to apply.
    SEQFEED_EVENT_BATCH = 1,
    /// The subscriber holds changes that the partition has lost, or lacks tombstones that it has
    /// purged. Nothing is delivered until `seqfeed_resume` or `seqfeed_start_over`.
    SEQFEED_EVENT_ROLLBACK = 2,
    /// The stream of one partition is over.
    SEQFEED_EVENT_END = 3,
    /// Under `SEQFEED_EVERY_VERSION`, the store lacks the versions from the stream's position through
    /// `seqno`. Nothing is delivered until `seqfeed_accept_missing_versions`.
    SEQFEED_EVENT_MISSING_VERSIONS = 4,
}

/// Why a stream ended. Treat a reason that you do not know as `SEQFEED_END_OTHER`.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum seqfeed_end_reason {
    /// The event is not an end.
    SEQFEED_END_NONE = 0,
    /// The stream reached the end that the request set.
    SEQFEED_END_REACHED = 1,
    /// The partition was deleted: discard its keys and its position. A subscription to every
    /// partition, with no end, continues from zero if the partition is created again.
    SEQFEED_END_DELETED = 2,
    /// The engine was closed. The stream had no end set, and had delivered every visible change.
    SEQFEED_END_CLOSED = 3,
    /// Anything else. Subscribe again from the position to find out whether there is more.
    SEQFEED_END_OTHER = 4,
    /// Every collection in the request's filter has been dropped.
    SEQFEED_END_FILTER_EMPTY = 5,
}

/// What `seqfeed_recv` fills in.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_event {
    pub size: usize,
    /// Null except in a batch event. The caller must free the batch.
    pub batch: *mut seqfeed_batch,
    /// How far the stream has got. In a rollback, the highest seqno that the subscriber may keep.
    /// With missing versions, the last seqno of their range.
    pub seqno: u64,
    pub kind: seqfeed_event_kind,
    pub partition: u32,
    pub end_reason: seqfeed_end_reason,
    /// After a batch or an end, whether the subscriber holds exactly what the partition held at
    /// `seqno`.
    pub consistent: bool,
    /// The batch may lack versions that later ones have replaced.
    pub compacted: bool,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_event {}

impl seqfeed_event {
    fn new(kind: seqfeed_event_kind, partition: PartitionId) -> Self {
        Self {
            size: size_of::<Self>(),
            batch: ptr::null_mut(),
            seqno: 0,
            kind,
            partition: partition.into(),
            end_reason: SEQFEED_END_NONE,
            consistent: false,
            compacted: false,
        }
    }

    fn at(kind: seqfeed_event_kind, position: &Position) -> Self {
        Self {
            seqno: position.seqno().0,
            consistent: position.is_consistent(),
            ..Self::new(kind, position.partition())
        }
    }

    fn from_event(event: Event) -> Self {
        match event {
            Event::Batch(batch) => {
                let event = Self::at(SEQFEED_EVENT_BATCH, batch.position());
                let compacted = batch.is_compacted();
                let batch = into_handle(seqfeed_batch::new(batch));
                Self {
                    batch,
                    compacted,
                    ..event
                }
            }
            Event::Rollback(rollback) => Self {
                seqno: rollback.bound().0,
                ..Self::new(SEQFEED_EVENT_ROLLBACK, rollback.partition())
            },
            Event::MissingVersions(missing) => Self {
                seqno: missing.through().0,
                ..Self::new(SEQFEED_EVENT_MISSING_VERSIONS, missing.partition())
            },
            Event::End(end) => Self {
                end_reason: match end.reason() {
                    EndReason::Reached => SEQFEED_END_REACHED,
                    EndReason::Deleted => SEQFEED_END_DELETED,
                    EndReason::Closed => SEQFEED_END_CLOSED,
                    EndReason::FilterEmpty => SEQFEED_END_FILTER_EMPTY,
                    _ => SEQFEED_END_OTHER,
                },
                ..Self::at(SEQFEED_EVENT_END, end.position())
            },
        }
    }
}

/// The changes of some partitions, each in order, with the partitions taking turns. However slowly
/// a subscription is read, it delays no writer and misses no key.
pub struct seqfeed_subscription {
    subscription: Subscription,
    /// The bytes that C borrowed in its last call of `seqfeed_subscription_position`.
    position_bytes: Vec<u8>,
    waker: Option<Waker>,
}

/// Subscribes, and copies the request. The subscription is live on return. A position that cannot
/// be served is not an error: its stream begins with a rollback.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_subscribe(
    engine: Option<&seqfeed_engine>,
    request: *const seqfeed_request,
    subscription: Option<&mut MaybeUninit<*mut seqfeed_subscription>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let slot = handle_slot(subscription, "subscription")?;
        let engine = required(engine, "engine")?.engine()?;
        // SAFETY: rule 1.
        let request = unsafe { seqfeed_request::from_c(request) }?;
        *slot = into_handle(seqfeed_subscription {
            subscription: engine.subscribe(request)?,
            position_bytes: Vec::new(),
            waker: None,
        });
        Ok(SEQFEED_OK)
    })
}

/// Gives the subscription a waker, in place of any that it had, and copies the struct. From now on,
/// each `seqfeed_recv` that has a timeout of zero and returns `SEQFEED_TIMEOUT` asks for one call of
/// `wake` when there may be more. So receive until that status, at first and after each wake-up. On
/// an error, neither callback is ever called.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_subscription_set_waker(
    subscription: Option<&mut seqfeed_subscription>,
    waker: *const seqfeed_waker,
) -> seqfeed_status {
    ffi_guard(|| {
        let handle = required(subscription, "subscription")?;
        // SAFETY: rules 1 and 3.
        handle.waker = Some(unsafe { seqfeed_waker::from_c(waker) }?);
        Ok(SEQFEED_OK)
    })
}

/// Fills in the next event, or returns `SEQFEED_TIMEOUT`, or `SEQFEED_DONE` once every stream has
/// ended. After `SEQFEED_ERR_STORE` or `SEQFEED_ERR_CLOSED`, the stream of `event->partition` has
/// ended early, and the others continue. After `SEQFEED_ERR_MUST_RESUME` or
/// `SEQFEED_ERR_MISSING_VERSIONS`, `event` repeats the unanswered event's partition and seqno.
///
/// One thread at a time. Blocks for up to `timeout_ms`, which may be zero or `SEQFEED_FOREVER`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_recv(
    subscription: Option<&mut seqfeed_subscription>,
    timeout_ms: u64,
    event: *mut seqfeed_event,
) -> seqfeed_status {
    ffi_guard(|| {
        // SAFETY: rule 1.
        let output = unsafe { output_struct(event, "event") }?;
        output.write(seqfeed_event::new(SEQFEED_EVENT_NONE, 0));
        match receive(required(subscription, "subscription")?, timeout_ms) {
            None => Ok(SEQFEED_TIMEOUT),
            Some(Ok(None)) => Ok(SEQFEED_DONE),
            Some(Ok(Some(event))) => {
                output.write(seqfeed_event::from_event(event));
                Ok(SEQFEED_OK)
            }
            Some(Err(error)) => {
                let seqno = match &error {
                    RecvError::MustResume(rollback) => rollback.bound().0,
                    RecvError::MissingVersions(missing) => missing.through().0,
                    _ => 0,
                };
                let none = seqfeed_event::new(SEQFEED_EVENT_NONE, error.partition());
                output.write(seqfeed_event { seqno, ..none });
                Err(error.into())
            }
        }
    })
}

/// Receives one event, or returns `None` on a timeout. `u64::MAX` is `SEQFEED_FOREVER`.
fn receive(
    handle: &mut seqfeed_subscription,
    timeout_ms: u64,
) -> Option<Result<Option<Event>, RecvError>> {
    let subscription = &mut handle.subscription;
    match (timeout_ms, &handle.waker) {
        (0, Some(waker)) => match subscription.poll_recv(&mut Context::from_waker(waker)) {
            Poll::Ready(received) => Some(received),
            Poll::Pending => None,
        },
        (0, None) => match subscription.try_recv() {
            Ok(event) => Some(Ok(event)),
            Err(TryRecvError::Recv(error)) => Some(Err(error)),
            Err(TryRecvError::Empty) => None,
        },
        (u64::MAX, _) => Some(subscription.recv()),
        _ => match subscription.recv_timeout(Duration::from_millis(timeout_ms)) {
            Ok(event) => Some(Ok(event)),
            Err(RecvTimeoutError::Recv(error)) => Some(Err(error)),
            // The wait has taken the waker's place, and a timeout promises a call of the waker.
            Err(RecvTimeoutError::Timeout) => receive(handle, 0),
        },
    }
}

/// Answers a rollback: the subscriber has rolled back to `position`. That must be a consistent
/// position that it held, at or below the rollback's seqno. If the position cannot be served
/// either, another rollback follows.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_resume(
    subscription: Option<&mut seqfeed_subscription>,
    position: seqfeed_bytes,
) -> seqfeed_status {
    ffi_guard(|| {
        let subscription = &mut required(subscription, "subscription")?.subscription;
        // SAFETY: rule 1.
        subscription.resume(unsafe { position::decode(position) }?)?;
        Ok(SEQFEED_OK)
    })
}

/// Answers a rollback: the subscriber has discarded all that came from `partition`.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_start_over(
    subscription: Option<&mut seqfeed_subscription>,
    partition: u32,
) -> seqfeed_status {
    ffi_guard(|| {
        let subscription = &mut required(subscription, "subscription")?.subscription;
        subscription.resume(Position::start(partition_id(partition)?))?;
        Ok(SEQFEED_OK)
    })
}

/// Answers `SEQFEED_EVENT_MISSING_VERSIONS`: the subscriber goes on without them. It gets each key's
/// newest version for their range, in compacted batches, and then every version again.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_accept_missing_versions(
    subscription: Option<&mut seqfeed_subscription>,
) -> seqfeed_status {
    ffi_guard(|| {
        let subscription = &mut required(subscription, "subscription")?.subscription;
        subscription.accept_missing_versions();
        Ok(SEQFEED_OK)
    })
}

/// Sets `position` to the position in `partition` after the events so far. The bytes are valid
/// until the next call of this on `subscription`, or until that is freed. After `SEQFEED_FROM_NOW`,
/// save each partition's position at once, so that a partition with no writes has one too.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_subscription_position(
    subscription: Option<&mut seqfeed_subscription>,
    partition: u32,
    position: Option<&mut MaybeUninit<seqfeed_bytes>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let handle = required(subscription, "subscription")?;
        let output = required(position, "position")?;
        let Some(position) = handle.subscription.position(partition_id(partition)?) else {
            let message = format_args!("the subscription does not cover partition {partition}");
            return Err(CallError::new(SEQFEED_ERR_NO_PARTITION, message));
        };
        handle.position_bytes = position.to_bytes();
        output.write(seqfeed_bytes::new(&handle.position_bytes));
        Ok(SEQFEED_OK)
    })
}

/// Unsubscribes, and frees `subscription`. Its batches stay valid.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_subscription_free(
    subscription: Option<Box<seqfeed_subscription>>,
) -> seqfeed_status {
    free(subscription, "subscription")
}
