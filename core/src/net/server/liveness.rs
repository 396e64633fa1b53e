//! Whether the peer of a connection is still there.

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::dcp::Disconnect;
use crate::dcp::wire::Frame;
use crate::net::control::{MISSED_HEARTBEATS, RESUME};
use crate::net::error::Error;
use crate::net::pulse::Pulse;
use crate::net::remote::codec::Message;
use crate::net::socket::Outbox;
use crate::net::tcp::{SEND_DEADLINE, SharedStream};

const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a peer may move no byte while others wait for the memory that it holds.
const STALL_IN_THE_WAY: Duration = Duration::from_secs(5);

pub(super) struct Liveness {
    /// `None` if the host has brought a connection of its own.
    stream: Option<SharedStream>,
    sending: Pulse,
    /// Unlike `sending`, it is not satisfied by heartbeats.
    holding: Pulse,
    /// A subscriber's, from version 2 on.
    heartbeats: Option<Pulse>,
}

impl Liveness {
    pub(super) fn new(stream: Option<SharedStream>) -> Self {
        Self {
            stream,
            sending: Pulse::new(STALL_CHECK_INTERVAL),
            holding: Pulse::new(STALL_CHECK_INTERVAL),
            heartbeats: None,
        }
    }

    /// From now on the peer may read as slowly as it likes, as long as it sends something.
    pub(super) fn start_heartbeats(&mut self, interval: Duration) -> io::Result<()> {
        self.stream
            .iter()
            .try_for_each(SharedStream::lift_send_deadline)?;
        self.heartbeats = Some(Pulse::new(interval));
        Ok(())
    }

    pub(super) fn is_heartbeat(&self, frame: &Frame<'_>) -> bool {
        self.heartbeats.is_some() && frame.opcode == RESUME && frame.value.is_empty()
    }

    /// Call only while the connection is being read, since the peer cannot be heard otherwise.
    pub(super) fn exchange_heartbeats(
        &mut self,
        context: &mut Context<'_>,
        has_heard: bool,
        outbox: &mut Outbox,
    ) -> Result<(), Error> {
        let Some(pulse) = &mut self.heartbeats else {
            return Ok(());
        };
        if has_heard {
            pulse.note_life();
            self.sending.note_life();
        }
        while let Poll::Ready(silence) = pulse.poll_beat(context) {
            if silence >= pulse.interval() * MISSED_HEARTBEATS {
                return Err(Disconnect::Silent(silence).into());
            }
            if outbox.unsent_bytes() == 0 {
                Message::Heartbeat.encode(&mut Vec::new(), &mut outbox.bytes);
            }
        }
        Ok(())
    }

    /// Notes that a reply or a long request has made progress.
    pub(super) fn note_progress(&mut self) {
        self.holding.note_life();
    }

    /// Call with whether it is the peer's turn to send or to take bytes that are held for it.
    pub(super) fn check_holding(
        &mut self,
        context: &mut Context<'_>,
        is_holding: bool,
        is_in_the_way: impl Fn() -> bool,
    ) -> Result<(), Error> {
        if !is_holding {
            self.note_progress();
        }
        while is_holding && let Poll::Ready(stall) = self.holding.poll_beat(context) {
            if stall >= STALL_IN_THE_WAY && is_in_the_way() {
                tracing::warn!("a stalled connection is closed, since others wait for its memory");
                return Err(Error::Timeout(STALL_IN_THE_WAY));
            }
        }
        Ok(())
    }

    /// Call after each attempt to send, with whether it got anywhere, and whether more is left.
    pub(super) fn check_sending(
        &mut self,
        context: &mut Context<'_>,
        has_sent: bool,
        has_unsent: bool,
    ) -> Result<(), Error> {
        if has_sent || !has_unsent {
            self.sending.note_life();
        }
        while has_unsent && let Poll::Ready(stall) = self.sending.poll_beat(context) {
            if stall >= SEND_DEADLINE {
                return Err(Disconnect::NotReading.into());
            }
        }
        Ok(())
    }
}
