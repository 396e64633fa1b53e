//! Decides when a [`Subscription`](super::Subscription) returns the ends of its streams.
//!
//! A caller's loop may stop at the first event that is not a batch. So an end is held back while
//! another stream still has batches, and a stream that is cut short ends with an error.

use std::collections::VecDeque;
use std::task::Poll;

use super::stream_set::{RecvResult, StreamSet};
use crate::change::PartitionId;
use crate::event::{EndReason, Event, RecvError, StreamEnd};
use crate::stream::Stream;

#[derive(Debug)]
pub(super) struct HeldEnds {
    /// The ends whose reason is `Reached` come first.
    held: VecDeque<StreamEnd>,
    /// How many streams have an end to reach, and have not ended.
    bounded: usize,
}

impl HeldEnds {
    pub(super) fn new(streams: &StreamSet) -> Self {
        Self {
            held: VecDeque::new(),
            bounded: streams.iter().filter(|stream| stream.is_bounded()).count(),
        }
    }

    /// Returns the next event for the subscriber. `poll` returns the next event of the streams.
    #[inline]
    pub(super) fn next(
        &mut self,
        streams: &mut StreamSet,
        mut poll: impl FnMut(&mut StreamSet) -> Poll<RecvResult>,
    ) -> Poll<RecvResult> {
        loop {
            // Streams with no end may never be idle, so this does not wait for them.
            let is_due = |end: &StreamEnd| end.reason == EndReason::Reached && self.bounded == 0;
            if self.held.front().is_some_and(is_due) && !streams.is_closed() {
                return self.release();
            }
            match poll(streams) {
                Poll::Ready(Ok(Some(Event::End(end)))) => {
                    let partition = end.partition();
                    self.note_end(streams, partition);
                    match end.reason {
                        EndReason::Deleted => return Poll::Ready(Ok(Some(Event::End(end)))),
                        EndReason::Closed if streams.is_cut_short(partition) => {
                            return Poll::Ready(Err(RecvError::Closed { partition }));
                        }
                        EndReason::Reached => {
                            let reached = |end: &StreamEnd| end.reason == EndReason::Reached;
                            self.held.insert(self.held.partition_point(reached), end);
                        }
                        _ => self.held.push_back(end),
                    }
                }
                Poll::Ready(Err(error @ RecvError::Store { partition, .. })) => {
                    self.note_end(streams, partition);
                    return Poll::Ready(Err(error));
                }
                Poll::Ready(Ok(None)) => return self.release(),
                Poll::Pending if self.may_release_when_idle(streams) => return self.release(),
                other => return other,
            }
        }
    }

    fn may_release_when_idle(&self, streams: &StreamSet) -> bool {
        !self.held.is_empty() && self.bounded == 0 && !streams.is_scanning() && !streams.is_closed()
    }

    fn note_end(&mut self, streams: &StreamSet, partition: PartitionId) {
        self.bounded -= usize::from(streams.get(partition).is_some_and(Stream::is_bounded));
    }

    fn release(&mut self) -> Poll<RecvResult> {
        Poll::Ready(Ok(self.held.pop_front().map(Event::End)))
    }
}
