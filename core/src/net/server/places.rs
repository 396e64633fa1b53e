//! The limit on connections, and what those past it are told.

use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::time::Duration;

use tokio::sync::oneshot;

use super::replies::Asked;
use crate::dcp::wire::{Opcode, Status};
use crate::net::control::no_place;
use crate::net::error::Error;
use crate::net::hello::Agreed;
use crate::net::socket::{Inbox, Outbox};
use crate::sync::{Arc, Mutex};

/// How many connections past the limit may wait to be told of it, and for how long.
pub(super) const MAX_REFUSALS: usize = 32;
pub(super) const REFUSAL_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Places {
    /// The connections that have yet to log in, or to ask anything, oldest first. Dropping the
    /// sender of one tells it to go.
    newcomers: BTreeMap<u64, oneshot::Sender<()>>,
    settled: usize,
    next_number: u64,
}

impl Places {
    pub(super) fn taken(&self) -> usize {
        self.newcomers.len() + self.settled
    }
}

/// One of the connections that a server may have.
pub(super) struct Place {
    places: Arc<Mutex<Places>>,
    pub(super) number: u64,
    /// `None` once it is settled.
    loss: Option<oneshot::Receiver<()>>,
}

impl Place {
    /// At the limit it takes the place of the oldest newcomer, so that silent clients lock nobody out.
    pub(super) fn take(shared: &Arc<Mutex<Places>>, limit: usize) -> Option<Self> {
        let mut places = shared.lock();
        if places.taken() >= limit {
            places.newcomers.pop_first()?;
        }
        let (number, (sender, loss)) = (places.next_number, oneshot::channel());
        places.next_number += 1;
        places.newcomers.insert(number, sender);
        Some(Self {
            places: Arc::clone(shared),
            number,
            loss: Some(loss),
        })
    }

    /// Returns once another connection has taken this place. It must not be called again then.
    pub(super) async fn lost(&mut self) {
        match &mut self.loss {
            Some(loss) => drop(loss.await),
            None => pending().await,
        }
    }

    /// Keeps the place for good. `false` if it has been lost already.
    #[must_use]
    pub(super) fn settle(&mut self) -> bool {
        let mut places = self.places.lock();
        let is_kept = places.newcomers.remove(&self.number).is_some();
        if is_kept {
            places.settled += 1;
            self.loss = None;
        }
        is_kept
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut places = self.places.lock();
        match self.loss {
            Some(_) => drop(places.newcomers.remove(&self.number)),
            None => places.settled -= 1,
        }
    }
}

/// Appends the answer that names the limit.
pub(super) fn name_limit(opcode: Opcode, opaque: u32, limit: usize, out: &mut Vec<u8>) {
    let asked = Asked {
        opcode,
        opaque,
        agreed: Agreed::default(),
    };
    asked.reply_json(Status::EBUSY, &no_place(limit), out);
}

/// Answers the first request of a connection that has no place.
pub(super) async fn refuse(
    mut inbox: Inbox,
    mut outbox: Outbox,
    limit: usize,
) -> Result<(), Error> {
    poll_fn(|context| inbox.poll_wait(context)).await?;
    if let Some(frame) = inbox.take()? {
        name_limit(frame.opcode, frame.opaque, limit, &mut outbox.bytes);
    }
    outbox.finish().await
}
