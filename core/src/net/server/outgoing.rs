//! What a session has yet to send: its pending replies and its feed, with the memory that they
//! hold. The feed is listed in the server's state for exactly as long as it is here.

use std::task::Context;
use std::time::Instant;

use super::budget::{ConnectionBudget, FREE_BYTES};
use super::feed::{Feed, NamedFeed};
use super::replies::ReplyQueue;
use super::state::ServerState;
use crate::net::error::Error;
use crate::net::socket::{FrameSource, FrameWriter};
use crate::sync::Arc;

pub(super) struct Outgoing<'a> {
    pub(super) server: &'a Arc<ServerState>,
    /// The connection's number, under which its feed is listed.
    pub(super) number: u64,
    pub(super) replies: ReplyQueue,
    pub(super) feed: Option<NamedFeed>,
    pub(super) memory: ConnectionBudget<'a>,
}

impl Outgoing<'_> {
    pub(super) fn start_feed(&mut self, name: &[u8], feed: Feed) {
        let feed = self.feed.insert(NamedFeed::new(name, feed)).clone();
        self.server.feeds.lock().insert(self.number, feed);
    }

    /// Returns the longest frame that may be read without a wait for the budget. A source that
    /// pushes changes never waits, since the writes that fill the budget may be waiting for its
    /// messages.
    pub(super) fn free_frame_bytes(&self) -> usize {
        match &self.feed {
            Some(feed) if !feed.state.lock().sends_changes() => usize::MAX,
            _ => FREE_BYTES,
        }
    }

    /// Charges the budget with what the connection holds now.
    pub(super) fn charge(&mut self, output: &FrameWriter) {
        let (request_bytes, queued_bytes) = (self.replies.cost_bytes(), output.bytes.len());
        match self.feed {
            Some(_) => self.memory.charge(request_bytes, queued_bytes),
            None => self.memory.charge(request_bytes + queued_bytes, 0),
        }
        if self.feed.is_none() || output.unsent_bytes() > 0 {
            self.memory.leave_feed_queue();
        }
    }

    pub(super) fn end_feed(&mut self) {
        if self.feed.take().is_some() {
            let registered = self.server.feeds.lock().remove(&self.number);
            drop(registered);
        }
    }
}

impl Drop for Outgoing<'_> {
    fn drop(&mut self) {
        self.end_feed();
    }
}

impl FrameSource for Outgoing<'_> {
    fn produce(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        self.replies.produce(context, &self.server.counters, out);
        let Some(feed) = &self.feed else {
            return Ok(());
        };
        let mut feed = feed.state.lock();
        let may_send = !feed.sends_changes() || self.memory.poll_feed(context).is_ready();
        // A noop that is due cannot wait, or else the peer would take this node for dead.
        match may_send || feed.deadline().is_some_and(|at| at <= now) {
            true => feed.produce(context, now, out),
            false => Ok(()),
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.feed.as_ref()?.state.lock().deadline()
    }
}
