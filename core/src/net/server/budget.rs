//! The limit on the memory that all of a server's connections hold, and each connection's use of
//! it. A session charges what it holds, and waits here before it reads or produces more.

use std::task::{Context, Poll, ready};

use super::pool::{BytePermit, BytePool, PermitWaiter};
use crate::change::MAX_VALUE_BYTES;
use crate::dcp::wire::Datatype;
use crate::net::socket::{FrameReader, HIGH_WATER_BYTES};
use crate::sync::Arc;

/// What a connection may hold without drawing on a pool, so that a status or a small write never waits.
pub(super) const FREE_BYTES: usize = HIGH_WATER_BYTES;
/// Snappy expands one byte to at most this many.
const MAX_EXPANSION: usize = 22;

/// Requests and feeds have half of the limit each. A synchronous write holds its bytes until a feed
/// has carried it to a replica, so neither may wait for the other.
pub(super) struct BufferBudget {
    requests: Arc<BytePool>,
    feeds: Arc<BytePool>,
}

impl BufferBudget {
    pub(super) fn new(limit_bytes: usize) -> Self {
        Self {
            requests: BytePool::new(limit_bytes / 2),
            feeds: BytePool::new(limit_bytes / 2),
        }
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.requests.used_bytes() + self.feeds.used_bytes()
    }
}

/// One connection's part of the budget.
pub(super) struct ConnectionBudget<'a> {
    budget: &'a BufferBudget,
    requests: BytePermit,
    feed: BytePermit,
    /// The permit for the request that is being read or started.
    next_request: Option<BytePermit>,
    request_waiter: PermitWaiter,
    /// The permit for the feed's next batch, if the feed had to wait.
    next_batch: Option<BytePermit>,
    feed_waiter: PermitWaiter,
}

impl<'a> ConnectionBudget<'a> {
    pub(super) fn new(budget: &'a BufferBudget) -> Self {
        Self {
            budget,
            requests: BytePermit::empty(&budget.requests),
            feed: BytePermit::empty(&budget.feeds),
            next_request: None,
            request_waiter: PermitWaiter::default(),
            next_batch: None,
            feed_waiter: PermitWaiter::default(),
        }
    }

    /// Is ready once the next request has a permit, which it keeps until `end_request`.
    pub(super) fn poll_request(&mut self, context: &mut Context<'_>, bytes: usize) -> Poll<()> {
        if self.next_request.is_none() {
            let permit = ready!(
                self.request_waiter
                    .poll(context, &self.budget.requests, bytes)
            );
            self.next_request = Some(permit);
        }
        Poll::Ready(())
    }

    /// Is ready once the long frame at whose header `input` has stopped may be read.
    pub(super) fn poll_admit(
        &mut self,
        context: &mut Context<'_>,
        input: &mut FrameReader,
    ) -> Poll<()> {
        let Some((bytes, datatype)) = input.unadmitted_frame() else {
            return Poll::Pending;
        };
        let expanded_bytes = match datatype.contains(Datatype::SNAPPY) {
            true => (bytes * MAX_EXPANSION).min(MAX_VALUE_BYTES),
            false => 0,
        };
        ready!(self.poll_request(context, bytes + expanded_bytes));
        input.admitted_bytes = bytes;
        Poll::Ready(())
    }

    pub(super) fn has_request(&self) -> bool {
        self.next_request.is_some()
    }

    /// Releases the request's permit. The caller must first [charge](Self::charge) what it still
    /// holds.
    pub(super) fn end_request(&mut self) {
        (self.next_request, self.request_waiter) = Default::default();
    }

    /// Is ready if the feed may produce more frames.
    pub(super) fn poll_feed(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let pool = &self.budget.feeds;
        if self.next_batch.is_none() && (self.feed_waiter.is_queued() || pool.is_full()) {
            // Each waiter counts as a large batch, or else they would all be let in at once.
            self.next_batch = Some(ready!(self.feed_waiter.poll(
                context,
                pool,
                MAX_VALUE_BYTES
            )));
        }
        Poll::Ready(())
    }

    /// Records what the connection holds now.
    pub(super) fn charge(&mut self, request_bytes: usize, feed_bytes: usize) {
        self.requests
            .resize(request_bytes.saturating_sub(FREE_BYTES));
        self.feed.resize(feed_bytes.saturating_sub(FREE_BYTES));
        self.next_batch = None;
    }

    /// Takes a feed that cannot send anyway out of the queue for a permit.
    pub(super) fn leave_feed_queue(&mut self) {
        self.feed_waiter = PermitWaiter::default();
    }

    /// Returns whether the connection holds memory that another is waiting for.
    pub(super) fn blocks_others(&self) -> bool {
        let held = [&self.requests, &self.feed].into_iter();
        held.chain(&self.next_request)
            .any(BytePermit::blocks_others)
    }
}
