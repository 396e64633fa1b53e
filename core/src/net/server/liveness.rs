//! The timers with which a session closes its connection: when a subscriber is silent, when the
//! peer does not read, or when a stalled peer holds memory that other connections wait for.

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::dcp::Disconnect;
use crate::dcp::wire::Frame;
use crate::net::error::Error;
use crate::net::protocol::{MISSED_HEARTBEATS, RESUME};
use crate::net::remote::codec::ServerMessage;
use crate::net::silence::SilenceTimer;
use crate::net::socket::FrameWriter;
use crate::net::tcp::{SEND_DEADLINE, SharedStream};

const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a peer may move no byte while others wait for the memory that it holds.
const MAX_BLOCKING_STALL: Duration = Duration::from_secs(5);

pub(super) struct Liveness {
    /// This is `None` if the host has supplied the connection.
    stream: Option<SharedStream>,
    /// Measures how long the peer has left unsent bytes unread.
    sending: SilenceTimer,
    /// Measures how long the peer has held memory without progress. Heartbeats do not reset it.
    holding: SilenceTimer,
    /// Measures a subscriber's silence. Other peers send no heartbeats.
    heartbeats: Option<SilenceTimer>,
}

impl Liveness {
    pub(super) fn new(stream: Option<SharedStream>) -> Self {
        Self {
            stream,
            sending: SilenceTimer::new(STALL_CHECK_INTERVAL),
            holding: SilenceTimer::new(STALL_CHECK_INTERVAL),
            heartbeats: None,
        }
    }

    /// From now on the peer may read as slowly as it likes, as long as it sends something.
    pub(super) fn start_heartbeats(&mut self, interval: Duration) -> io::Result<()> {
        self.stream
            .iter()
            .try_for_each(SharedStream::lift_send_deadline)?;
        self.heartbeats = Some(SilenceTimer::new(interval));
        Ok(())
    }

    pub(super) fn is_heartbeat(&self, frame: &Frame<'_>) -> bool {
        self.heartbeats.is_some() && frame.opcode == RESUME && frame.value.is_empty()
    }

    /// Sends and checks heartbeats. Call it only while reading, or the peer would seem silent.
    pub(super) fn exchange_heartbeats(
        &mut self,
        context: &mut Context<'_>,
        has_received: bool,
        output: &mut FrameWriter,
    ) -> Result<(), Error> {
        let Some(timer) = &mut self.heartbeats else {
            return Ok(());
        };
        if has_received {
            timer.note_activity();
            self.sending.note_activity();
        }
        while let Poll::Ready(silence) = timer.poll_tick(context) {
            if silence >= timer.interval() * MISSED_HEARTBEATS {
                return Err(Disconnect::Silent(silence).into());
            }
            if output.unsent_bytes() == 0 {
                ServerMessage::Heartbeat.encode(&mut Vec::new(), &mut output.bytes);
            }
        }
        Ok(())
    }

    /// Notes that a reply or a long request has made progress.
    pub(super) fn note_progress(&mut self) {
        self.holding.note_activity();
    }

    /// Fails if a stalled peer blocks others. `is_holding` means that the server holds memory while
    /// it waits for the peer to send or to read.
    pub(super) fn check_holding(
        &mut self,
        context: &mut Context<'_>,
        is_holding: bool,
        blocks_others: impl Fn() -> bool,
    ) -> Result<(), Error> {
        if !is_holding {
            self.note_progress();
        }
        while is_holding && let Poll::Ready(stall) = self.holding.poll_tick(context) {
            if stall >= MAX_BLOCKING_STALL && blocks_others() {
                tracing::warn!("a stalled connection is closed, since others wait for its memory");
                return Err(Error::Timeout(MAX_BLOCKING_STALL));
            }
        }
        Ok(())
    }

    /// Fails if the peer has read nothing for too long. Call it after each attempt to send.
    pub(super) fn check_sending(
        &mut self,
        context: &mut Context<'_>,
        has_sent: bool,
        has_unsent: bool,
    ) -> Result<(), Error> {
        if has_sent || !has_unsent {
            self.sending.note_activity();
        }
        while has_unsent && let Poll::Ready(stall) = self.sending.poll_tick(context) {
            if stall >= SEND_DEADLINE {
                return Err(Disconnect::NotReading.into());
            }
        }
        Ok(())
    }
}
