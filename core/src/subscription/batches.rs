//! An iterator and an async stream that yield only the batches of a local or remote subscription.
//! Any other event that the subscriber must act on becomes an error.

use std::iter::FusedIterator;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::Subscription;
use crate::batch::Batch;
use crate::event::{EndReason, Event, RecvError};

/// Returns `None` for an event that a reader of batches can ignore.
fn batch_in(event: Event) -> Result<Option<Batch>, RecvError> {
    match event {
        Event::Batch(batch) => Ok(Some(batch)),
        Event::Rollback(rollback) => Err(RecvError::MustResume(rollback)),
        Event::MissingVersions(missing) => Err(RecvError::MissingVersions(missing)),
        Event::End(end) if end.reason() == EndReason::Deleted => Err(RecvError::Deleted {
            partition: end.partition(),
        }),
        Event::End(_) => Ok(None),
    }
}

/// The iterator of [`Subscription::batches`]. It blocks, and ends after its first error.
#[derive(Debug)]
#[must_use]
pub struct Batches<'a>(pub(super) Option<&'a mut Subscription>);

impl Iterator for Batches<'_> {
    type Item = Result<Batch, RecvError>;

    fn next(&mut self) -> Option<Self::Item> {
        let subscription = self.0.take()?;
        loop {
            match subscription.recv().transpose()?.and_then(batch_in) {
                Ok(Some(batch)) => {
                    self.0 = Some(subscription);
                    return Some(Ok(batch));
                }
                Ok(None) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

impl FusedIterator for Batches<'_> {}

/// The stream of [`Subscription::batch_stream`], or that of a remote subscription. It ends after
/// its first error.
#[derive(Debug)]
#[must_use]
pub struct BatchStream<'a, S>(pub(crate) Option<&'a mut S>);

impl<S, E> Stream for BatchStream<'_, S>
where
    S: Stream<Item = Result<Event, E>> + Unpin,
    E: From<RecvError>,
{
    type Item = Result<Batch, E>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some(events) = &mut self.0 {
            let next = ready!(Pin::new(events).poll_next(context));
            match next.map(|event| Ok(batch_in(event?)?)) {
                Some(Ok(Some(batch))) => return Poll::Ready(Some(Ok(batch))),
                Some(Ok(None)) => {}
                Some(Err(error)) => {
                    self.0 = None;
                    return Poll::Ready(Some(Err(error)));
                }
                None => self.0 = None,
            }
        }
        Poll::Ready(None)
    }
}
