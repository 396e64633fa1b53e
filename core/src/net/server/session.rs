//! One connection: what arrives is routed, and whatever is ready is sent meanwhile.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::budget::{FREE_BYTES, Share};
use super::feed::{self, Feed};
use super::handshake::Handshake;
use super::liveness::Liveness;
use super::owed::Owed;
use super::places::{self, Place};
use super::replies::{Asked, Denial, Replies, read_cost_bytes, write_cost_bytes};
use super::shared::Shared;
use super::{cluster, orders, queries};
use crate::change::partition_of;
use crate::dcp::wire::{Frame, FrameKind, Invalid, MAX_FRAME_BYTES, Opcode, Status};
use crate::dcp::{Disconnect, require};
use crate::net::control;
use crate::net::document::{Key, Write, server_side};
use crate::net::error::Error;
use crate::net::remote::codec;
use crate::net::socket::{self, FULL_BYTES, Inbox, Outbox, Talker};
use crate::net::tcp::SharedStream;
use crate::sync::Arc;

/// How long requests that are under way have to finish, once a connection or the server is closing.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// How a connection has reached the server.
#[derive(Clone, Copy)]
pub(super) struct Entrance {
    pub(super) port: u16,
    pub(super) takes_plain: bool,
}

pub(super) async fn run(
    shared: &Arc<Shared>,
    mut place: Place,
    (mut inbox, outbox): (Inbox, Outbox),
    Entrance { port, takes_plain }: Entrance,
    stream: Option<SharedStream>,
    login_time: Duration,
) -> Result<(), Error> {
    let mut session = Session {
        outbox,
        owed: Owed {
            shared,
            number: place.number,
            replies: Replies::default(),
            reader: None,
            share: Share::new(&shared.budget),
        },
        handshake: Handshake::new(shared, takes_plain),
        liveness: Liveness::new(stream),
        port,
    };
    inbox.admitted_bytes = FREE_BYTES;
    let arrived = tokio::select! {
        biased;
        () = place.lost() => None,
        arrived = session.arrive(&mut inbox, login_time) => Some(arrived),
    };
    let served = match arrived {
        Some(Ok(())) if place.settle() => session.serve(&mut inbox).await,
        Some(Err(cause)) => Err(cause),
        _ => {
            // It is no longer counted, so it may not linger.
            let limit = shared.config.max_connections;
            places::name_limit(Opcode::HELLO, 0, limit, &mut session.outbox.bytes);
            let _ = session
                .outbox
                .poll_flush(&mut Context::from_waker(Waker::noop()));
            return Err(shared.turn_away());
        }
    };
    // The peer may have closed only its own half, and the last reply may say why we close ours.
    session.owed.end_feed();
    session.owed.share.end_request();
    drop(inbox);
    let is_stalled = matches!(
        served,
        Err(Error::Timeout(_) | Error::Disconnect(Disconnect::NotReading | Disconnect::Silent(_)))
    );
    if is_stalled {
        return served;
    }
    tokio::select! {
        biased;
        _ = tokio::time::timeout(GRACE, session.finish()) => {}
        () = place.lost() => {}
    }
    served
}

struct Session<'a> {
    outbox: Outbox,
    owed: Owed<'a>,
    handshake: Handshake,
    liveness: Liveness,
    port: u16,
}

enum Operation {
    Get(Key),
    Write(Write),
}

impl Session<'_> {
    /// Returns once the peer has logged in, or if it need not, has sent its first request.
    async fn arrive(&mut self, inbox: &mut Inbox, login_time: Duration) -> Result<(), Error> {
        let shared = self.owed.shared;
        if self.handshake.is_logged_in() {
            inbox.max_frame_bytes = MAX_FRAME_BYTES;
            return self.wait_for(inbox).await;
        }
        let login = tokio::time::timeout(login_time, self.log_in(inbox)).await;
        login.map_err(|_| Error::Timeout(shared.config.login_timeout))?
    }

    async fn log_in(&mut self, inbox: &mut Inbox) -> Result<(), Error> {
        while !self.handshake.is_logged_in() {
            self.wait_for(inbox).await?;
            if let Some(frame) = inbox.take()? {
                self.route(&frame, socket::now()).await?;
            }
        }
        inbox.max_frame_bytes = MAX_FRAME_BYTES;
        Ok(())
    }

    async fn serve(&mut self, inbox: &mut Inbox) -> Result<(), Error> {
        let mut is_stopping = Some(self.owed.shared.is_stopping.subscribe());
        loop {
            // A server that is stopping does not wait for a feed, and does not stop it until the end.
            is_stopping.take_if(|_| self.owed.reader.is_some());
            let stop = async {
                match &mut is_stopping {
                    Some(is_stopping) => drop(is_stopping.wait_for(|&is_so| is_so).await),
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                () = stop => return self.finish().await,
                arrived = self.wait_for(inbox) => arrived?,
            }
            let now = socket::now();
            while let Some(frame) = inbox.take()? {
                self.route(&frame, now).await?;
                inbox.release();
                inbox.admitted_bytes = self.owed.free_frame_bytes();
                self.owed.charge(&self.outbox);
                self.owed.share.end_request();
            }
        }
    }

    async fn finish(&mut self) -> Result<(), Error> {
        self.send_until(|session| session.owed.replies.is_empty())
            .await?;
        self.outbox.finish().await
    }

    /// `is_reading` says that the connection is waiting for the peer's bytes.
    fn pump(&mut self, context: &mut Context<'_>, is_reading: bool) -> Result<(), Error> {
        let pumped = self.outbox.pump(context, &mut self.owed);
        let sent_bytes = std::mem::take(&mut self.outbox.unreported_bytes);
        self.owed.shared.counters.sent_bytes.add(sent_bytes);
        pumped?;
        self.owed.charge(&self.outbox);
        let has_unsent = self.outbox.unsent_bytes() > 0;
        if sent_bytes > 0 {
            self.liveness.note_progress();
        }
        let share = &self.owed.share;
        let is_holding = has_unsent || (is_reading && share.has_request());
        self.liveness
            .check_holding(context, is_holding, || share.is_in_the_way())?;
        self.liveness
            .check_sending(context, sent_bytes > 0, has_unsent)
    }

    async fn wait_for(&mut self, inbox: &mut Inbox) -> Result<(), Error> {
        poll_fn(|context| {
            let mut arrived = inbox.poll_wait(context);
            if arrived.is_pending() && self.owed.share.poll_admit(context, inbox).is_ready() {
                arrived = inbox.poll_wait(context);
            }
            let has_heard = std::mem::take(&mut inbox.has_heard);
            if has_heard && self.owed.share.has_request() {
                self.liveness.note_progress();
            }
            self.liveness
                .exchange_heartbeats(context, has_heard, &mut self.outbox)?;
            self.pump(context, true)?;
            arrived
        })
        .await
    }

    /// Nothing is read meanwhile, which is what slows a client that asks too much.
    async fn send_until(&mut self, is_so: impl Fn(&Self) -> bool) -> Result<(), Error> {
        poll_fn(|context| {
            if !is_so(self) {
                self.pump(context, false)?;
            }
            if is_so(self) {
                Poll::Ready(Ok(()))
            } else {
                Poll::Pending
            }
        })
        .await
    }

    async fn wait_for_start(&mut self) -> Result<(), Error> {
        let mut is_starting = self.owed.shared.is_starting.subscribe();
        tokio::select! {
            _ = is_starting.wait_for(|&is_so| !is_so) => Ok(()),
            Err(cause) = self.send_until(|_| false) => Err(cause),
        }
    }

    fn has_room(&self) -> bool {
        self.outbox.unsent_bytes() < FULL_BYTES && self.owed.replies.has_room()
    }

    /// Waits until a reply would be in its turn, and within bounds.
    async fn settle(&mut self) -> Result<(), Error> {
        self.send_until(|session| {
            session.owed.replies.is_empty() && session.outbox.unsent_bytes() < 64 * FULL_BYTES
        })
        .await?;
        // The feed may have replies of its own. It is polled again before the task sleeps.
        let context = &mut Context::from_waker(Waker::noop());
        self.owed
            .talk(context, socket::now(), &mut self.outbox.bytes)
    }

    async fn route(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), Error> {
        let shared = self.owed.shared;
        shared.counters.received_bytes.add(frame.wire_len() as u64);
        if self.liveness.is_heartbeat(frame) {
            return Ok(());
        }
        if let Some(reader) = &self.owed.reader
            && feed::is_for_a_feed(frame)
            && feed::check_allowed(&shared.config, frame).is_ok()
        {
            return reader.feed.lock().hear(frame, now);
        }
        let FrameKind::Request { vbucket } = frame.kind else {
            return Err(Disconnect::Unexpected(frame.opcode).into());
        };
        let asked = Asked {
            opcode: frame.opcode,
            opaque: frame.opaque,
            agreed: self.handshake.agreed,
        };
        if *shared.is_starting.borrow() && self.handshake.is_logged_in() && depends_on_roles(frame)
        {
            self.wait_for_start().await?;
        }
        if server_side::is_for_a_document(frame.opcode) && self.handshake.is_logged_in() {
            return self.pass_on(frame, asked).await;
        }
        self.settle().await?;
        let has_feed = self.owed.reader.is_some();
        if self
            .handshake
            .hear(shared, frame, asked, has_feed, &mut self.outbox.bytes)?
        {
            return Ok(());
        }
        let checked = check_framing(frame)
            .and(control::check_version(frame))
            .and(feed::check_allowed(&shared.config, frame));
        let answered = match checked {
            Err(invalid) => Err(invalid.into()),
            Ok(()) if [control::STATUS, control::REPORTS].contains(&frame.opcode) => {
                self.report(frame, asked).await?
            }
            Ok(()) if frame.opcode == control::ORDER => self.carry_out(frame, asked).await?,
            Ok(()) => self.answer(frame, vbucket, asked),
        };
        if let Err(denial) = answered {
            asked.deny(denial, &mut self.outbox.bytes);
        }
        // What follows an order must find it carried out.
        self.send_until(|session| session.owed.replies.is_empty())
            .await
    }

    fn answer(&mut self, frame: &Frame<'_>, vbucket: u16, asked: Asked) -> Result<(), Denial> {
        let (shared, out) = (self.owed.shared, &mut self.outbox.bytes);
        match frame.opcode {
            _ if feed::is_for_a_feed(frame) => {
                let feed = Feed::open(
                    &shared.internals,
                    &shared.config,
                    frame,
                    asked.agreed.for_dcp(),
                )?;
                self.owed.start_feed(frame.key, feed);
                asked.reply(&[], out);
            }
            control::SUBSCRIBE => {
                require(
                    self.owed.reader.is_none(),
                    Invalid::einval("the connection has a feed already"),
                )?;
                let (interval, request) = match frame.extras {
                    [1] => (None, frame.value),
                    _ => codec::split_interval(frame.value)
                        .map(|(interval, request)| (Some(interval), request))
                        .ok_or(Invalid::einval("heartbeats must be 10 ms to 30 s apart"))?,
                };
                let (feed, positions) = Feed::subscribe(&shared.internals, request)
                    .map_err(|message| Denial(Status::EINVAL, message))?;
                if let Some(interval) = interval {
                    self.liveness
                        .start_heartbeats(interval)
                        .map_err(Error::from)?;
                }
                self.owed.start_feed(b"subscriber", feed);
                asked.reply(&positions, out);
            }
            Opcode::SET_ROLE => self
                .owed
                .replies
                .owe_outcome(asked, orders::set_state(shared, frame, vbucket)?),
            Opcode::CLUSTER_CONFIG => {
                let config = cluster::config(
                    &mut shared.map.lock(),
                    shared.table(),
                    &shared.config,
                    self.port,
                    self.handshake.has_bucket,
                );
                asked.reply_json(Status::SUCCESS, &config, out);
            }
            _ => queries::answer(shared, frame, vbucket, asked, out)?,
        }
        Ok(())
    }

    /// A status can be long, so it is made as the peer takes it.
    async fn report(
        &mut self,
        frame: &Frame<'_>,
        asked: Asked,
    ) -> Result<Result<(), Denial>, Error> {
        let parts = match queries::status(self.owed.shared, frame) {
            Ok(parts) => parts,
            Err(denial) => return Ok(Err(denial)),
        };
        for part in parts {
            self.send_until(Self::has_room).await?;
            match frame.opcode {
                control::STATUS => asked.reply_json(Status::SUCCESS, &part, &mut self.outbox.bytes),
                _ => asked.reply(&part, &mut self.outbox.bytes),
            }
        }
        Ok(Ok(()))
    }

    /// An order can take any time, so the peer is shown meanwhile that this node is alive.
    async fn carry_out(
        &mut self,
        frame: &Frame<'_>,
        asked: Asked,
    ) -> Result<Result<(), Denial>, Error> {
        let mut work = pin!(orders::carry_out(self.owed.shared, frame.value));
        loop {
            let waiting = async {
                tokio::select! {
                    biased;
                    outcome = &mut work => Ok(outcome),
                    Err(cause) = self.send_until(|_| false) => Err(cause),
                }
            };
            let Ok(outcome) = tokio::time::timeout(control::ORDER_HEARTBEAT, waiting).await else {
                asked.reply(&[], &mut self.outbox.bytes);
                continue;
            };
            return Ok(outcome?
                .map(|json| asked.reply_json(Status::SUCCESS, &json, &mut self.outbox.bytes)));
        }
    }

    async fn pass_on(&mut self, frame: &Frame<'_>, asked: Asked) -> Result<(), Error> {
        let shared = self.owed.shared;
        let (agreed, partitions) = (asked.agreed, shared.table().count());
        let operation = match frame.opcode {
            Opcode::GET => server_side::parse_get(frame, agreed, partitions).map(Operation::Get),
            _ => server_side::parse_write(frame, agreed, partitions).map(Operation::Write),
        };
        let documents = shared.config.documents.as_ref();
        let documents = documents.ok_or(Invalid::new(
            Status::NOT_SUPPORTED,
            "the server has only a feed",
        ));
        self.send_until(|session| {
            let is_held = match &operation {
                Ok(Operation::Get(key) | Operation::Write(Write { key, .. })) => {
                    session.owed.replies.holds(key)
                }
                Err(_) => false,
            };
            session.has_room() && !is_held
        })
        .await?;
        let cost_bytes = match &operation {
            Ok(Operation::Get(_)) => read_cost_bytes(&shared.counters),
            Ok(Operation::Write(write)) => write_cost_bytes(write),
            Err(_) => 0,
        };
        if self.owed.replies.cost_bytes() + cost_bytes > FREE_BYTES {
            poll_fn(
                |context| match self.owed.share.poll_request(context, cost_bytes) {
                    Poll::Ready(()) => Poll::Ready(Ok(())),
                    Poll::Pending => match self.pump(context, false) {
                        Ok(()) => Poll::Pending,
                        failed => Poll::Ready(failed),
                    },
                },
            )
            .await?;
        }
        let replies = &mut self.owed.replies;
        match documents.and_then(|documents| Ok((documents, operation?))) {
            Ok((documents, Operation::Get(key))) => {
                replies.owe_read(asked, cost_bytes, documents.get(key))
            }
            Ok((documents, Operation::Write(mut write))) => {
                shared.counters.note_value(cost_bytes);
                // This comes after the wait, since the topology may have changed during it.
                if std::mem::take(&mut write.plain_without_topology)
                    && !shared
                        .table()
                        .replication(partition_of(&write.key.bytes, partitions))
                        .has_topology()
                {
                    write.durability = None;
                }
                replies.owe_write(asked, write, |write| documents.write(write))
            }
            Err(invalid) => replies.owe_outcome(asked, async move { Err(invalid.into()) }),
        }
        Ok(())
    }
}

/// Whether a client would be misled by the roles of a node that has not finished starting.
fn depends_on_roles(request: &Frame<'_>) -> bool {
    match request.opcode {
        // A status of no partitions is part of connecting.
        control::STATUS => request.value != b"[]",
        control::SUBSCRIBE | Opcode::CLUSTER_CONFIG => true,
        opcode => server_side::is_for_a_document(opcode) || feed::is_for_a_feed(request),
    }
}

fn check_framing(frame: &Frame<'_>) -> Result<(), Invalid> {
    let is_plain =
        feed::is_for_a_feed(frame) || server_side::parse_framing(frame)?.durability.is_none();
    require(is_plain, Invalid::einval("only a write can be durable"))
}
