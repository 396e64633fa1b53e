//! Passes each frame that a session has read to its handler. Requests for documents run
//! concurrently. Any other request waits for all earlier replies, and finishes before the next
//! frame is read. An `Err(Error)` closes the connection, while an `ErrorReply` refuses only one
//! request.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Instant;

use super::Session;
use crate::change::DurabilityLevel;
use crate::dcp::wire::{Frame, FrameKind, Invalid, Opcode, Status};
use crate::dcp::{Disconnect, require};
use crate::net::coordinated::with_lease;
use crate::net::document::{Key, Refusal, Write, server_side};
use crate::net::error::Error;
use crate::net::hello::WRITER;
use crate::net::protocol;
use crate::net::remote::codec;
use crate::net::server::budget::FREE_BYTES;
use crate::net::server::feed::{self, Feed};
use crate::net::server::replies::{ErrorReply, Responder, read_cost_bytes, write_cost_bytes};
use crate::net::server::subscriber::ServedSubscription;
use crate::net::server::{admin, named, queries, slots};
use crate::partition::subscribers;

enum DocumentOp {
    Get(Key),
    Write(Write),
}

impl Session<'_> {
    pub(super) async fn route(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), Error> {
        let server = self.outgoing.server;
        server.counters.received_bytes.add(frame.wire_len() as u64);
        if self.liveness.is_heartbeat(frame) {
            return Ok(());
        }
        if let Some(feed) = &self.outgoing.feed
            && feed::is_for_a_feed(frame)
            && feed::check_allowed(&server.config, frame).is_ok()
        {
            return feed.state.lock().handle_frame(frame, now);
        }
        let FrameKind::Request { vbucket } = frame.kind else {
            return Err(Disconnect::Unexpected(frame.opcode).into());
        };
        let responder = Responder {
            opcode: frame.opcode,
            opaque: frame.opaque,
            features: self.handshake.features,
        };
        if *server.is_starting.borrow() && self.handshake.is_logged_in() && depends_on_roles(frame)
        {
            self.wait_for_node_start().await?;
        }
        if server_side::is_for_a_document(frame.opcode) && self.handshake.is_logged_in() {
            return self.pass_to_host(frame, responder).await;
        }
        self.wait_for_earlier_replies().await?;
        let has_feed = self.outgoing.feed.is_some();
        let (handshake, out) = (&mut self.handshake, &mut self.output.bytes);
        if handshake.handle_frame(server, frame, responder, has_feed, out)? {
            return Ok(());
        }
        let checked = check_framing(frame)
            .and(protocol::check_version(frame))
            .and(feed::check_allowed(&server.config, frame));
        let answered = match checked {
            Err(invalid) => Err(invalid.into()),
            Ok(()) if [protocol::STATUS, protocol::REPORTS].contains(&frame.opcode) => {
                self.send_status(frame, responder).await?
            }
            Ok(()) if frame.opcode == protocol::ADMIN => self.run_request(frame, responder).await?,
            Ok(()) if frame.opcode == protocol::SUBSCRIBE => self.subscribe(frame, responder).await,
            Ok(()) => self.answer(frame, vbucket, responder),
        };
        if let Err(error) = answered {
            responder.reply_error(error, &mut self.output.bytes);
        }
        // The next request must see the effect of a set vbucket state.
        self.send_until(|session| session.outgoing.replies.is_empty())
            .await
    }

    fn answer(
        &mut self,
        frame: &Frame<'_>,
        vbucket: u16,
        responder: Responder,
    ) -> Result<(), ErrorReply> {
        let (server, out) = (self.outgoing.server, &mut self.output.bytes);
        match frame.opcode {
            _ if feed::is_for_a_feed(frame) => {
                let features = responder.features.for_dcp();
                let feed = Feed::open(&server.internals, &server.config, frame, features)?;
                self.outgoing.start_feed(frame.key, feed);
                responder.reply(&[], out);
            }
            WRITER => {
                let id = frame.value.try_into().map(u128::from_be_bytes);
                let id = id.map_err(|_| Invalid::einval("a writer's id has 16 bytes"))?;
                let newest = slots::join_writer(&server.slots, id, self.outgoing.number);
                self.newest_of_writer = Some(newest);
                responder.reply(&[], out);
            }
            protocol::LIST_SUBSCRIBERS => {
                let list = protocol::to_json(&subscribers::list(server.table()));
                responder.reply_json(Status::SUCCESS, &list, out);
            }
            protocol::DROP_SUBSCRIBER => {
                server.config.check_subscriber_drops()?;
                let dropped = named::drop_subscriber(server.table(), frame.key)?;
                self.outgoing.replies.push_outcome(responder, dropped);
            }
            Opcode::SET_ROLE => {
                let change = admin::set_state(server, frame, vbucket)?;
                self.outgoing.replies.push_outcome(responder, change);
            }
            Opcode::CLUSTER_CONFIG => {
                let config = (server.cluster_config.lock())
                    .refresh(server.table(), &server.config)?
                    .reply(&server.config, self.via, self.handshake.has_bucket);
                responder.reply_json(Status::SUCCESS, &config, out);
            }
            _ => queries::answer(server, frame, vbucket, responder, out)?,
        }
        Ok(())
    }

    async fn subscribe(
        &mut self,
        frame: &Frame<'_>,
        responder: Responder,
    ) -> Result<(), ErrorReply> {
        require(
            self.outgoing.feed.is_none(),
            Invalid::einval("the connection has a feed already"),
        )?;
        let (interval, request) = codec::split_interval(frame.value)
            .ok_or(Invalid::einval("heartbeats must be 10 ms to 30 s apart"))?;
        let internals = &self.outgoing.server.internals;
        let (subscriber, reply) = ServedSubscription::new(internals, frame.key, request).await?;
        self.liveness
            .start_heartbeats(interval)
            .map_err(Error::from)?;
        let name = Some(frame.key).filter(|name| !name.is_empty());
        let feed = Feed::Subscriber(Box::new(subscriber));
        self.outgoing
            .start_feed(name.unwrap_or(b"subscriber"), feed);
        responder.reply(&reply, &mut self.output.bytes);
        Ok(())
    }

    /// Sends a status or reports. They can be long, so each frame is made only once there is room.
    async fn send_status(
        &mut self,
        frame: &Frame<'_>,
        responder: Responder,
    ) -> Result<Result<(), ErrorReply>, Error> {
        let parts = match queries::status(self.outgoing.server, frame) {
            Ok(parts) => parts,
            Err(error) => return Ok(Err(error)),
        };
        for part in parts {
            self.send_until(Self::has_room).await?;
            match frame.opcode {
                protocol::STATUS => {
                    responder.reply_json(Status::SUCCESS, &part, &mut self.output.bytes)
                }
                _ => responder.reply(&part, &mut self.output.bytes),
            }
        }
        Ok(Ok(()))
    }

    /// Runs an admin request. That can take any time, so the peer is sent heartbeats meanwhile.
    async fn run_request(
        &mut self,
        frame: &Frame<'_>,
        responder: Responder,
    ) -> Result<Result<(), ErrorReply>, Error> {
        let mut work = pin!(admin::run_request(self.outgoing.server, frame.value));
        loop {
            let waiting = async {
                tokio::select! {
                    biased;
                    outcome = &mut work => Ok(outcome),
                    Err(cause) = self.send_until(|_| false) => Err(cause),
                }
            };
            let Ok(outcome) = tokio::time::timeout(protocol::ADMIN_HEARTBEAT, waiting).await else {
                responder.reply(&[], &mut self.output.bytes);
                continue;
            };
            return Ok(outcome?
                .map(|json| responder.reply_json(Status::SUCCESS, &json, &mut self.output.bytes)));
        }
    }

    /// Passes a read or a write to the host, once the connection has room for it.
    async fn pass_to_host(&mut self, frame: &Frame<'_>, responder: Responder) -> Result<(), Error> {
        let server = self.outgoing.server;
        let (features, partitioner) = (responder.features, server.table().partitioner());
        let operation = match frame.opcode {
            Opcode::GET => {
                server_side::parse_get(frame, features, partitioner).map(DocumentOp::Get)
            }
            _ => server_side::parse_write(frame, features, partitioner).map(DocumentOp::Write),
        };
        let documents = server.config.documents.as_ref();
        let documents = documents.ok_or(Invalid::new(
            Status::NOT_SUPPORTED,
            "the server is read-only, and has only a feed",
        ));
        self.send_until(|session| {
            let is_held = match &operation {
                Ok(DocumentOp::Get(key) | DocumentOp::Write(Write { key, .. })) => {
                    session.outgoing.replies.holds(key)
                }
                Err(_) => false,
            };
            session.has_room() && !is_held
        })
        .await?;
        let cost_bytes = match &operation {
            Ok(DocumentOp::Get(_)) => read_cost_bytes(&server.counters),
            Ok(DocumentOp::Write(write)) => write_cost_bytes(write),
            Err(_) => 0,
        };
        if self.outgoing.replies.cost_bytes() + cost_bytes > FREE_BYTES {
            poll_fn(|context| {
                let memory = &mut self.outgoing.memory;
                if memory.poll_request(context, cost_bytes).is_ready() {
                    return Poll::Ready(Ok::<_, Error>(()));
                }
                self.pump(context, false)?;
                Poll::Pending
            })
            .await?;
        }
        let mut admitted = None;
        if let Some(cluster) = &server.config.cluster
            && let Ok(DocumentOp::Get(key) | DocumentOp::Write(Write { key, .. })) = &operation
        {
            tokio::select! {
                biased;
                admission = cluster.gate().admit(partitioner.of(&key.bytes)) => admitted = Some((cluster, admission)),
                Err(cause) = self.send_until(|_| false) => return Err(cause),
            }
        }
        let replies = &mut self.outgoing.replies;
        match documents.and_then(|documents| Ok((documents, operation?))) {
            Ok((documents, DocumentOp::Get(key))) => {
                let answer = with_lease(admitted, Refusal::NoLease, || documents.get(key));
                replies.push_read(responder, cost_bytes, answer)
            }
            Ok((documents, DocumentOp::Write(mut write))) => {
                // The writer has given this write up, and may have sent later ones of its key.
                let newest = self.newest_of_writer.as_ref().map(|it| it.lock());
                if newest
                    .as_ref()
                    .is_some_and(|it| **it != self.outgoing.number)
                {
                    return Err(Error::Closed);
                }
                server.counters.note_value(cost_bytes);
                // This comes after the wait, since the topology may have changed during it.
                let may_be_plain = std::mem::take(&mut write.plain_without_topology);
                if admitted.is_some() {
                    write
                        .durability
                        .get_or_insert(DurabilityLevel::Majority.into());
                } else if may_be_plain {
                    let partition = partitioner.of(&write.key.bytes);
                    if !server.table().replication(partition).has_topology() {
                        write.durability = None;
                    }
                }
                replies.push_write(responder, write, |write| {
                    with_lease(admitted, Refusal::Ambiguous, || documents.write(write))
                })
            }
            Err(invalid) => replies.push_outcome(responder, async move { Err(invalid.into()) }),
        }
        Ok(())
    }
}

/// Returns whether the roles of a node that is still starting could mislead this request.
fn depends_on_roles(request: &Frame<'_>) -> bool {
    match request.opcode {
        // A status of no partitions is part of connecting.
        protocol::STATUS => request.value != b"[]",
        protocol::SUBSCRIBE | protocol::DROP_SUBSCRIBER | Opcode::CLUSTER_CONFIG => true,
        opcode => server_side::is_for_a_document(opcode) || feed::is_for_a_feed(request),
    }
}

fn check_framing(frame: &Frame<'_>) -> Result<(), Invalid> {
    let is_plain =
        feed::is_for_a_feed(frame) || server_side::parse_framing(frame)?.durability.is_none();
    require(is_plain, Invalid::einval("only a write can be durable"))
}
