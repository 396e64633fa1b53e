//! What a connection has yet to send: its replies, and its feed.

use std::task::Context;
use std::time::Instant;

use super::budget::{FREE_BYTES, Share};
use super::feed::{Feed, Reader};
use super::replies::Replies;
use super::shared::Shared;
use crate::net::error::Error;
use crate::net::socket::{Outbox, Talker};
use crate::sync::Arc;

/// All that a connection has to say.
pub(super) struct Owed<'a> {
    pub(super) shared: &'a Arc<Shared>,
    pub(super) number: u64,
    pub(super) replies: Replies,
    pub(super) reader: Option<Reader>,
    pub(super) share: Share<'a>,
}

impl Owed<'_> {
    pub(super) fn start_feed(&mut self, name: &[u8], feed: Feed) {
        let reader = self.reader.insert(Reader::new(name, feed));
        self.shared
            .readers
            .lock()
            .insert(self.number, reader.clone());
    }

    /// The longest frame that may be read without a wait for the budget. A source that pushes
    /// never waits, since the writes that fill the budget may be waiting for its messages.
    pub(super) fn free_frame_bytes(&self) -> usize {
        match &self.reader {
            Some(reader) if !reader.feed.lock().sends_changes() => usize::MAX,
            _ => FREE_BYTES,
        }
    }

    /// Tells the budget what the connection holds now.
    pub(super) fn charge(&mut self, outbox: &Outbox) {
        let (request_bytes, queued_bytes) = (self.replies.cost_bytes(), outbox.bytes.len());
        match self.reader {
            Some(_) => self.share.charge(request_bytes, queued_bytes),
            None => self.share.charge(request_bytes + queued_bytes, 0),
        }
        if self.reader.is_none() || outbox.unsent_bytes() > 0 {
            self.share.leave_feed_queue();
        }
    }

    pub(super) fn end_feed(&mut self) {
        if self.reader.take().is_some() {
            let registered = self.shared.readers.lock().remove(&self.number);
            drop(registered);
        }
    }
}

impl Drop for Owed<'_> {
    fn drop(&mut self) {
        self.end_feed();
    }
}

impl Talker for Owed<'_> {
    fn talk(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        self.replies.talk(context, &self.shared.counters, out);
        let Some(reader) = &self.reader else {
            return Ok(());
        };
        let mut feed = reader.feed.lock();
        let has_turn = !feed.sends_changes() || self.share.poll_feed(context).is_ready();
        // A noop that is due cannot wait, or else the peer would take this node for dead.
        match has_turn || feed.deadline().is_some_and(|at| at <= now) {
            true => feed.talk(context, now, out),
            false => Ok(()),
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.reader.as_ref()?.feed.lock().deadline()
    }
}
