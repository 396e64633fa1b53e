//! The life of one connection, from its login to its close. `Server` calls `run`, which reads
//! frames and passes each to `dispatch`. Every wait also sends what is ready, so replies and the
//! feed keep flowing while a request waits.

mod dispatch;

use std::future::{pending, poll_fn};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::budget::{ConnectionBudget, FREE_BYTES};
use super::config::ListenerInfo;
use super::handshake::Handshake;
use super::liveness::Liveness;
use super::outgoing::Outgoing;
use super::replies::ReplyQueue;
use super::slots::{self, ConnectionSlot};
use super::state::ServerState;
use crate::dcp::Disconnect;
use crate::dcp::wire::{MAX_FRAME_BYTES, Opcode};
use crate::net::error::Error;
use crate::net::socket::{self, FrameReader, FrameSource, FrameWriter, HIGH_WATER_BYTES};
use crate::net::tcp::SharedStream;
use crate::sync::{Arc, Mutex};

/// How long requests that are under way have to finish, once a connection or the server is closing.
pub(super) const GRACE: Duration = Duration::from_secs(5);

pub(super) async fn run(
    server: &Arc<ServerState>,
    mut slot: ConnectionSlot,
    (mut input, output): (FrameReader, FrameWriter),
    via: ListenerInfo,
    stream: Option<SharedStream>,
    login_time: Duration,
) -> Result<(), Error> {
    let mut session = Session {
        output,
        outgoing: Outgoing {
            server,
            number: slot.number,
            replies: ReplyQueue::default(),
            feed: None,
            memory: ConnectionBudget::new(&server.budget),
        },
        handshake: Handshake::new(server, via.allows_plain),
        liveness: Liveness::new(stream),
        via,
        newest_of_writer: None,
    };
    input.admitted_bytes = FREE_BYTES;
    let arrived = tokio::select! {
        biased;
        () = slot.evicted() => None,
        arrived = session.start(&mut input, login_time) => Some(arrived),
    };
    let served = match arrived {
        Some(Ok(())) if slot.establish() => session.serve(&mut input).await,
        Some(Err(cause)) => Err(cause),
        _ => return Err(evict(server, &mut session.output)),
    };
    // The peer may have closed only its own half, and the last reply may say why we close ours.
    session.outgoing.end_feed();
    session.outgoing.memory.end_request();
    drop(input);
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
        () = slot.evicted() => {}
    }
    served
}

/// Tells an evicted connection of the limit. It no longer counts, so this does not wait to flush.
pub(super) fn evict(server: &ServerState, output: &mut FrameWriter) -> Error {
    let limit = server.config.max_connections;
    slots::reply_limit(Opcode::HELLO, 0, limit, &mut output.bytes);
    let _ = output.poll_flush(&mut Context::from_waker(Waker::noop()));
    server.count_rejection()
}

struct Session<'a> {
    output: FrameWriter,
    outgoing: Outgoing<'a>,
    handshake: Handshake,
    liveness: Liveness,
    via: ListenerInfo,
    /// If the peer has given a writer's id, the only connection of that writer that may write.
    newest_of_writer: Option<Arc<Mutex<u64>>>,
}

impl Session<'_> {
    /// Returns once the peer has logged in, or if it need not, has sent its first request.
    async fn start(&mut self, input: &mut FrameReader, login_time: Duration) -> Result<(), Error> {
        let server = self.outgoing.server;
        if self.handshake.is_logged_in() {
            input.max_frame_bytes = MAX_FRAME_BYTES;
            return self.wait_for_frame(input).await;
        }
        let login = tokio::time::timeout(login_time, self.log_in(input)).await;
        login.map_err(|_| Error::Timeout(server.config.login_timeout))?
    }

    async fn log_in(&mut self, input: &mut FrameReader) -> Result<(), Error> {
        while !self.handshake.is_logged_in() {
            self.wait_for_frame(input).await?;
            if let Some(frame) = input.take()? {
                self.route(&frame, socket::now()).await?;
            }
        }
        input.max_frame_bytes = MAX_FRAME_BYTES;
        Ok(())
    }

    async fn serve(&mut self, input: &mut FrameReader) -> Result<(), Error> {
        let mut is_stopping = Some(self.outgoing.server.is_stopping.subscribe());
        loop {
            // A connection with a feed drops its receiver, so a server that is stopping does not
            // wait for it. The feed goes on until the other connections have finished.
            is_stopping.take_if(|_| self.outgoing.feed.is_some());
            let stop = async {
                match &mut is_stopping {
                    Some(is_stopping) => drop(is_stopping.wait_for(|&is_met| is_met).await),
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                () = stop => return self.finish().await,
                arrived = self.wait_for_frame(input) => arrived?,
            }
            let now = socket::now();
            while let Some(frame) = input.take()? {
                self.route(&frame, now).await?;
                input.release();
                input.admitted_bytes = self.outgoing.free_frame_bytes();
                self.outgoing.charge(&self.output);
                self.outgoing.memory.end_request();
            }
        }
    }

    async fn finish(&mut self) -> Result<(), Error> {
        self.send_until(|session| session.outgoing.replies.is_empty())
            .await?;
        self.output.finish().await
    }

    /// Sends what is ready, and checks for a stalled peer. `is_reading` means that the session is
    /// waiting for the peer's bytes.
    fn pump(&mut self, context: &mut Context<'_>, is_reading: bool) -> Result<(), Error> {
        let pumped = self.output.pump(context, &mut self.outgoing);
        let sent_bytes = std::mem::take(&mut self.output.unreported_bytes);
        self.outgoing.server.counters.sent_bytes.add(sent_bytes);
        pumped?;
        self.outgoing.charge(&self.output);
        let has_unsent = self.output.unsent_bytes() > 0;
        if sent_bytes > 0 {
            self.liveness.note_progress();
        }
        let memory = &self.outgoing.memory;
        let is_holding = has_unsent || (is_reading && memory.has_request());
        self.liveness
            .check_holding(context, is_holding, || memory.blocks_others())?;
        self.liveness
            .check_sending(context, sent_bytes > 0, has_unsent)
    }

    /// Waits until a whole frame has arrived.
    async fn wait_for_frame(&mut self, input: &mut FrameReader) -> Result<(), Error> {
        poll_fn(|context| {
            let mut arrived = input.poll_wait(context);
            if arrived.is_pending() && self.outgoing.memory.poll_admit(context, input).is_ready() {
                arrived = input.poll_wait(context);
            }
            let has_received = std::mem::take(&mut input.has_received);
            if has_received && self.outgoing.memory.has_request() {
                self.liveness.note_progress();
            }
            self.liveness
                .exchange_heartbeats(context, has_received, &mut self.output)?;
            self.pump(context, true)?;
            arrived
        })
        .await
    }

    /// Sends until `is_met` holds. Nothing is read meanwhile, which slows a client that asks too
    /// much.
    async fn send_until(&mut self, is_met: impl Fn(&Self) -> bool) -> Result<(), Error> {
        poll_fn(|context| {
            if !is_met(self) {
                self.pump(context, false)?;
            }
            if is_met(self) {
                Poll::Ready(Ok(()))
            } else {
                Poll::Pending
            }
        })
        .await
    }

    async fn wait_for_node_start(&mut self) -> Result<(), Error> {
        let mut is_starting = self.outgoing.server.is_starting.subscribe();
        tokio::select! {
            _ = is_starting.wait_for(|&is_met| !is_met) => Ok(()),
            Err(cause) = self.send_until(|_| false) => Err(cause),
        }
    }

    fn has_room(&self) -> bool {
        self.output.unsent_bytes() < HIGH_WATER_BYTES && self.outgoing.replies.has_room()
    }

    /// Waits until all earlier replies are in the output, and the output has room for the next.
    async fn wait_for_earlier_replies(&mut self) -> Result<(), Error> {
        self.send_until(|session| {
            session.outgoing.replies.is_empty()
                && session.output.unsent_bytes() < 64 * HIGH_WATER_BYTES
        })
        .await?;
        // The feed may have replies of its own. It is polled again before the task sleeps.
        let context = &mut Context::from_waker(Waker::noop());
        self.outgoing
            .produce(context, socket::now(), &mut self.output.bytes)
    }
}
