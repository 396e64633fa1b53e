//! When the ends of a subscription's streams are told.
//!
//! A loop may stop at the first event that is not a batch. So an end waits while another stream
//! still has batches to give, and a stream that is cut short ends with an error.

use std::collections::VecDeque;
use std::task::Poll;

use super::streams::{Next, Streams};
use crate::change::PartitionId;
use crate::event::{EndReason, Event, RecvError, StreamEnd};

#[derive(Debug)]
pub(super) struct Ends {
    held: VecDeque<StreamEnd>,
    /// How many streams have an end to reach, and have not ended.
    bounded: usize,
}

impl Ends {
    pub(super) fn new(streams: &Streams) -> Self {
        Self {
            held: VecDeque::new(),
            bounded: streams.iter().filter(|it| it.is_bounded()).count(),
        }
    }

    /// The next event for the subscriber. `poll` gives that of the streams.
    #[inline]
    pub(super) fn next(
        &mut self,
        streams: &mut Streams,
        mut poll: impl FnMut(&mut Streams) -> Poll<Next>,
    ) -> Poll<Next> {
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
                            let reached = |it: &StreamEnd| it.reason == EndReason::Reached;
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

    fn may_release_when_idle(&self, streams: &Streams) -> bool {
        !self.held.is_empty() && self.bounded == 0 && !streams.is_scanning() && !streams.is_closed()
    }

    fn note_end(&mut self, streams: &Streams, partition: PartitionId) {
        self.bounded -= usize::from(streams.get(partition).is_some_and(|it| it.is_bounded()));
    }

    fn release(&mut self) -> Poll<Next> {
        Poll::Ready(Ok(self.held.pop_front().map(Event::End)))
    }
}
