//! The writes of a `ClusterClient`, and the rule for repeating one.
//!
//! A connection is not closed to give up on a write whose partition has moved, since the outcomes of
//! its other writes would be lost. Once a connection is replaced, its node takes no more writes from it.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};

use super::Address;
use super::client::{ClusterClient, NodeConnection, UnfinishedWrite};
use super::retry::{Backoff, Failure};
use crate::change::PartitionId;
use crate::net::document::{Condition, Refusal, Write, Written, client_side};
use crate::net::error::Error;
use crate::net::protocol::refusal_in;
use crate::sync::Arc;

/// A write whose partition has moved is given up once its old node has been silent for this long
/// since. Earlier silence shows nothing, as a node holds writes back while it hands over.
const MOVED_SILENCE: Duration = Duration::from_secs(1);

impl ClusterClient {
    /// Writes a document, and [repeats](Self::may_repeat) the write until it is accepted. It first
    /// gives up any writes that have been started and not finished.
    ///
    /// # Errors
    ///
    /// [`Error::Document`] with [`Refusal::Ambiguous`] if the write may or may not take effect.
    /// Otherwise with the first failure that no retry can cure, or the last one before the timeout,
    /// and the write has not happened unless the [`Refusal`] says so.
    pub async fn write(&mut self, write: &Write) -> Result<Written, Error> {
        self.give_up_writes();
        let (mut backoff, limit) = (Backoff::default(), self.retry_timeout);
        let (mut may_have_happened, mut failure) = (false, Error::Timeout(limit));
        let trying = async {
            loop {
                self.start_write(write).await?;
                let refusal = match self.finish_write().await?.expect("a write was started") {
                    Ok(written) => return Ok(written),
                    Err(refusal) => refusal,
                };
                may_have_happened |= refusal == Refusal::Ambiguous;
                if !self.may_repeat(write, &refusal) {
                    return Err(refusal.into());
                }
                failure = (self.failed.pop_first()).map_or(refusal.into(), |(_, cause)| cause);
                self.pause(&Arc::clone(&self.write_routes), &mut backoff)
                    .await;
            }
        };
        let outcome = timeout(limit, trying).await.unwrap_or(Err(failure));
        may_have_happened |= self.give_up_writes();
        outcome.map_err(|cause| match may_have_happened {
            true => Refusal::Ambiguous.into(),
            false => cause,
        })
    }

    /// Whether it is safe and of use to send `write` again after this refusal.
    ///
    /// After [`Refusal::Ambiguous`], only a set with no condition is repeated. It may then take effect
    /// twice, and replace what another client has written in between. Any other write could fail its
    /// condition because of its own first try.
    pub fn may_repeat(&self, write: &Write, refusal: &Refusal) -> bool {
        match refusal {
            Refusal::Ambiguous => write.content.is_some() && write.condition == Condition::Always,
            // A partition gets its topology a moment after it arrives.
            Refusal::Impossible => {
                self.cluster_name().is_some()
                    || self.moved.contains(&self.partition_of(&write.key.bytes))
            }
            _ => Failure::of_refusal(refusal) == Failure::Refused,
        }
    }

    /// Queues one try of a write, as [`Client::start_write`](crate::net::Client::start_write) does. It
    /// waits only if it has to connect. The caller bounds how many are unfinished.
    ///
    /// The writes of a key take effect in the order of their start. So that they do, a move is followed
    /// only once none is unfinished: after a refusal, finish all before you repeat any.
    ///
    /// # Errors
    ///
    /// If connecting fails, and is not to be tried again. The write has then not been started.
    pub async fn start_write(&mut self, write: &Write) -> Result<(), Error> {
        if self.unfinished.is_empty() {
            self.take_newest_routes();
        }
        let (partitioner, partition) = (self.partitioner(), self.partition_of(&write.key.bytes));
        let mut sent = Err(Refusal::NotActive);
        if let Some(address) = self.write_routes.node_of(partition).cloned()
            && let Some(node) = self.connection_for(partition, &address).await?
        {
            let opaque = node.client.connection.fresh_opaque();
            let out = &mut node.client.connection.output.bytes;
            sent = client_side::encode_write(write, partitioner, opaque, out).map(|()| {
                node.unanswered.push_back(opaque);
                (address, opaque)
            });
        }
        self.unfinished
            .push_back(UnfinishedWrite { partition, sent });
        Ok(())
    }

    /// Returns the outcome of the oldest write that has been started and not finished, or `None` if
    /// there is none. Dropping the future loses nothing.
    ///
    /// A write whose node could not be reached is [`Refusal::NotActive`]. One whose node was lost or
    /// replaced before it answered is [`Refusal::Ambiguous`].
    ///
    /// # Errors
    ///
    /// If a connection fails, and is not to be made again. The write may then have happened.
    pub async fn finish_write(&mut self) -> Result<Option<Result<Written, Refusal>>, Error> {
        let Some(oldest) = self.unfinished.front() else {
            return Ok(None);
        };
        let partition = oldest.partition;
        let outcome = match oldest.sent.clone() {
            Err(refusal) => Err(refusal),
            Ok((address, opaque)) => match self.answer(partition, &address, opaque).await {
                Ok(outcome) => outcome,
                Err(cause) => {
                    self.connections.remove(&address);
                    self.note_failure(address, cause)?;
                    Err(Refusal::Ambiguous)
                }
            },
        };
        self.unfinished.pop_front();
        if matches!(&outcome, Err(refusal) if Failure::of_refusal(refusal) != Failure::Final) {
            self.locator.refresh();
        }
        Ok(Some(outcome))
    }

    /// Returns whether any had been sent.
    fn give_up_writes(&mut self) -> bool {
        let mut any_was_sent = false;
        for (address, _) in self.unfinished.drain(..).flat_map(|write| write.sent) {
            self.connections.remove(&address);
            any_was_sent = true;
        }
        any_was_sent
    }

    fn take_newest_routes(&mut self) {
        self.failed.clear();
        let (old, routes) = (&self.write_routes, self.locator.routes());
        if !Arc::ptr_eq(old, &routes) {
            let all = 0..self.partition_count();
            (self.moved).extend(all.filter(|&id| old.node_of(id) != routes.node_of(id)));
            // A connection that owes answers is kept, in case its partitions come back.
            (self.connections).retain(|address, connection| {
                routes.has_any_on(address) && routes.up.contains(address)
                    || !connection.unanswered.is_empty()
            });
            self.write_routes = routes;
        }
        // A node that has restarted has closed its connection. A write that found that out would be
        // ambiguous for no reason.
        (self.connections).retain(|_, connection| {
            !connection.unanswered.is_empty() || connection.client.connection.is_quiet()
        });
    }

    /// Returns `None` if the node cannot be used for now.
    async fn connection_for(
        &mut self,
        partition: PartitionId,
        address: &Address,
    ) -> Result<Option<&mut NodeConnection>, Error> {
        if !self.connections.contains_key(address) && !self.failed.contains_key(address) {
            let connected = tokio::select! {
                biased;
                () = self.locator.until_moved(partition, address) => {
                    Err(Error::Document(Refusal::NotActive))
                }
                connected = self.locator.connect(address, Some(self.writer_id)) => connected,
            };
            let address = Arc::clone(address);
            match connected {
                Ok(client) => {
                    self.connections
                        .insert(address, NodeConnection::new(client));
                }
                Err(cause) => self.note_failure(address, cause)?,
            }
        }
        let is_usable = !self.failed.contains_key(address);
        Ok(self.connections.get_mut(address).filter(|_| is_usable))
    }

    /// Stops writes to a node until none is unfinished. Returns a failure that is not to be retried.
    fn note_failure(&mut self, address: Address, cause: Error) -> Result<(), Error> {
        if !self.locator.config.retries(Failure::of(&cause)) {
            self.failed.insert(address, Error::Closed);
            return Err(cause);
        }
        self.failed.insert(address, cause);
        Ok(())
    }

    async fn answer(
        &mut self,
        partition: PartitionId,
        address: &Address,
        opaque: u32,
    ) -> Result<Result<Written, Refusal>, Error> {
        let (mut ours, mut others) = (None, Vec::new());
        for (node, connection) in &mut self.connections {
            if node == address {
                ours = Some(connection).filter(|_| !self.failed.contains_key(address));
            } else if connection.client.connection.output.unsent_bytes() > 0 {
                others.push(&mut connection.client.connection.output);
            }
        }
        // The other nodes are sent their writes meanwhile. A failure there shows in its own turn.
        let mut sending = poll_fn(|context| {
            (others.iter_mut()).for_each(|output| drop(output.poll_flush(context)));
            Poll::<()>::Pending
        });
        while let Some(node) = &mut ours
            && let Some(&next) = node.unanswered.front()
        {
            let (locator, moved_at) = (&self.locator, &mut node.moved_at);
            let replaced = async move {
                locator.until_moved(partition, address).await;
                sleep_until(*moved_at.get_or_insert_with(Instant::now) + MOVED_SILENCE).await;
            };
            let reply = tokio::select! {
                biased;
                () = &mut sending => continue,
                reply = node.client.connection.reply(next) => reply?,
                () = replaced => break,
            };
            node.unanswered.pop_front();
            node.moved_at = None;
            if next == opaque {
                return Ok(match refusal_in(&reply) {
                    None => Ok(client_side::parse_written(&reply)?),
                    Some((status, message)) => Err(Refusal::of(status, message)),
                });
            }
        }
        Ok(Err(Refusal::Ambiguous))
    }
}
