//! The one limit on what all connections hold in memory, and each connection's part of it.

use std::task::{Context, Poll, ready};

use super::pool::{Lease, Pool, Turn};
use crate::change::MAX_VALUE_BYTES;
use crate::dcp::wire::Datatype;
use crate::net::socket::{FULL_BYTES, Inbox};
use crate::sync::Arc;

/// What a connection may hold without drawing on a pool, so that a status or a small write never waits.
pub(super) const FREE_BYTES: usize = FULL_BYTES;
/// Snappy gives no more than this many bytes for one.
const MAX_EXPANSION: usize = 22;

/// It is in two halves. A synchronous write holds its bytes until a feed has carried it to a
/// replica, so neither may wait for the other.
pub(super) struct Budget {
    requests: Arc<Pool>,
    feeds: Arc<Pool>,
}

impl Budget {
    pub(super) fn new(limit_bytes: usize) -> Self {
        Self {
            requests: Pool::new(limit_bytes / 2),
            feeds: Pool::new(limit_bytes / 2),
        }
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.requests.used_bytes() + self.feeds.used_bytes()
    }
}

/// One connection's part of the budget.
pub(super) struct Share<'a> {
    budget: &'a Budget,
    requests: Lease,
    feed: Lease,
    /// For the request that is being read or started.
    next_request: Option<Lease>,
    request_turn: Turn,
    /// For what the feed is about to make, after a wait.
    next_batch: Option<Lease>,
    feed_turn: Turn,
}

impl<'a> Share<'a> {
    pub(super) fn new(budget: &'a Budget) -> Self {
        Self {
            budget,
            requests: Lease::empty(&budget.requests),
            feed: Lease::empty(&budget.feeds),
            next_request: None,
            request_turn: Turn::default(),
            next_batch: None,
            feed_turn: Turn::default(),
        }
    }

    /// Ready once the next request has its bytes. It keeps them until [`end_request`](Self::end_request).
    pub(super) fn poll_request(&mut self, context: &mut Context<'_>, bytes: usize) -> Poll<()> {
        if self.next_request.is_none() {
            let lease = ready!(
                self.request_turn
                    .poll(context, &self.budget.requests, bytes)
            );
            self.next_request = Some(lease);
        }
        Poll::Ready(())
    }

    /// Ready once a long frame, whose header `inbox` has stopped at, may be read.
    pub(super) fn poll_admit(&mut self, context: &mut Context<'_>, inbox: &mut Inbox) -> Poll<()> {
        let Some((bytes, datatype)) = inbox.held_back() else {
            return Poll::Pending;
        };
        let expanded_bytes = match datatype.contains(Datatype::SNAPPY) {
            true => (bytes * MAX_EXPANSION).min(MAX_VALUE_BYTES),
            false => 0,
        };
        ready!(self.poll_request(context, bytes + expanded_bytes));
        inbox.admitted_bytes = bytes;
        Poll::Ready(())
    }

    pub(super) fn has_request(&self) -> bool {
        self.next_request.is_some()
    }

    /// What it costs from now on must have been [charged](Self::charge).
    pub(super) fn end_request(&mut self) {
        (self.next_request, self.request_turn) = Default::default();
    }

    /// Ready if the feed may make more.
    pub(super) fn poll_feed(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let pool = &self.budget.feeds;
        if self.next_batch.is_none() && (self.feed_turn.is_queued() || pool.is_full()) {
            // Each waiter counts as a large batch, or else they would all be let in at once.
            self.next_batch = Some(ready!(self.feed_turn.poll(context, pool, MAX_VALUE_BYTES)));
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

    /// For a feed that could not use its turn.
    pub(super) fn leave_feed_queue(&mut self) {
        self.feed_turn = Turn::default();
    }

    pub(super) fn is_in_the_way(&self) -> bool {
        let held = [&self.requests, &self.feed].into_iter();
        held.chain(&self.next_request).any(Lease::is_in_the_way)
    }
}
