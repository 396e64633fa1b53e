//! What a producer and a consumer have in common: one connection's frames, replies and health.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::wire::{
    Body, Datatype, Decoder, Frame, FrameError, Kind, Opcode, Request, Response, ResponseBody,
    Status, ValueError, VbucketSeqno, VbucketState, Xattrs, decompress,
};
use crate::change::{MAX_VALUE_BYTES, PartitionId};
use crate::durability::MAX_NODE_NAME_BYTES;
use crate::partition::{PartitionTable, Role};
use crate::subscription::SubscribeError;

pub(super) const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(360);
/// A value, with room for its system xattrs.
const MAX_INFLATED_BYTES: usize = MAX_VALUE_BYTES + (1 << 20);
/// Enough for a full failover log of every partition, twice.
pub(super) const MAX_UNSENT_BYTES: usize = 40 << 20;
const MAX_EVENTS: usize = 16_384;

/// What the two ends agreed in their HELLO, which comes before DCP. All are on by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Features {
    /// Keys start with their collection. Without this, only the default collection is sent.
    pub collections: bool,
    /// Values may be compressed.
    pub snappy: bool,
    /// Values may start with extended attributes.
    pub xattrs: bool,
}

impl Features {
    /// What a peer has that sent no HELLO.
    pub const NONE: Self = Self {
        collections: false,
        snappy: false,
        xattrs: false,
    };
}

impl Default for Features {
    fn default() -> Self {
        Self {
            collections: true,
            snappy: true,
            xattrs: true,
        }
    }
}

/// Why a connection must be closed. A new one can resume from where this one got to.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Disconnect {
    /// The bytes are not frames.
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// The peer sent a message that this end never takes.
    #[error("the peer sent {0:?}, which is not for this end of a connection")]
    Unexpected(Opcode),
    /// The peer broke this rule.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    /// The peer refused a message that the connection cannot do without.
    #[error("the peer answered {opcode:?} with {status:?}")]
    Refused {
        /// What it refused.
        opcode: Opcode,
        /// How.
        status: Status,
    },
    /// Nothing has arrived for this long, with noops on.
    #[error("the peer has sent nothing for {0:?}")]
    Silent(Duration),
    /// The peer goes on asking, and does not take the answers.
    #[error("the peer is not reading its replies")]
    NotReading,
    /// The engine has been closed.
    #[error("the engine is closed")]
    EngineClosed,
}

/// A producer or a consumer could not be made.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The engine is closed, or has too many subscriptions. A producer counts as one.
    #[error(transparent)]
    Subscribe(#[from] SubscribeError),
    /// A setting is out of range, as this says.
    #[error("{0}")]
    Config(&'static str),
}

/// How long a peer may be silent. Without noops, silence means nothing.
pub(super) fn silence_allowed(
    idle_timeout: Duration,
    noop_interval: Option<Duration>,
) -> Option<Duration> {
    Some(idle_timeout.max(noop_interval?.saturating_mul(2)))
}

pub(super) fn node_name(name: &[u8]) -> Option<String> {
    let name = str::from_utf8(name).ok()?;
    (1..=MAX_NODE_NAME_BYTES)
        .contains(&name.len())
        .then(|| name.to_owned())
}

/// The uncompressed value, and the part of it after any xattrs.
pub(super) fn value_parts<'a>(
    datatype: Datatype,
    value: &'a [u8],
    scratch: &'a mut Vec<u8>,
) -> Result<(&'a [u8], &'a [u8]), ValueError> {
    let whole = match datatype.contains(Datatype::SNAPPY) {
        true => decompress(value, MAX_INFLATED_BYTES, scratch)?,
        false => value,
    };
    let body = if datatype.contains(Datatype::XATTR) {
        Xattrs::split(whole)?.1
    } else {
        whole
    };
    Ok((whole, body))
}

impl From<Role> for VbucketState {
    fn from(role: Role) -> Self {
        match role {
            Role::Active => Self::Active,
            Role::Replica => Self::Replica,
            Role::Pending => Self::Pending,
            Role::Dead => Self::Dead,
        }
    }
}

#[derive(Debug)]
pub(super) struct Link<E> {
    decoder: Decoder,
    /// Frames that flow control does not hold back.
    unsent: Vec<u8>,
    events: VecDeque<E>,
    last_heard: Option<Instant>,
    closed: Option<Disconnect>,
}

/// One end of a connection.
pub(super) trait End {
    type Event;

    fn link(&mut self) -> &mut Link<Self::Event>;
    fn on_request(
        &mut self,
        frame: &Frame<'_>,
        partition: PartitionId,
        now: Instant,
    ) -> Result<(), Disconnect>;
    fn on_response(&mut self, frame: &Frame<'_>, status: Status) -> Result<(), Disconnect>;

    fn take_bytes(&mut self, mut bytes: &[u8], now: Instant) -> Result<(), Disconnect> {
        if !bytes.is_empty() {
            self.link().last_heard = Some(now);
        }
        let mut decoder = std::mem::take(&mut self.link().decoder);
        let taken = self.unless_closed(|end| {
            while let Some(frame) = decoder.next(&mut bytes)? {
                end.take_frame(&frame, now)?;
            }
            Ok(())
        });
        self.link().decoder = decoder;
        taken
    }

    fn take_frame(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), Disconnect> {
        self.link().last_heard = Some(now);
        self.unless_closed(|end| match frame.kind {
            _ if end.link().unsent.len() > MAX_UNSENT_BYTES => Err(Disconnect::NotReading),
            Kind::Request { vbucket } => end.on_request(frame, vbucket, now),
            Kind::Response { status } => end.on_response(frame, status),
        })
    }

    /// Ready if `transmit` has appended anything.
    fn give_bytes(
        &mut self,
        out: &mut Vec<u8>,
        transmit: impl FnOnce(&mut Self, &mut Vec<u8>) -> Result<(), Disconnect>,
    ) -> Poll<Result<(), Disconnect>> {
        let before = out.len();
        self.unless_closed(|end| transmit(end, out))?;
        if out.len() > before {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    /// The first error is the answer to every later call.
    fn unless_closed<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Disconnect>,
    ) -> Result<T, Disconnect> {
        if let Some(reason) = &self.link().closed {
            return Err(reason.clone());
        }
        work(self).inspect_err(|reason| {
            if self.link().closed.replace(reason.clone()).is_none() {
                tracing::info!(%reason, "a DCP connection must close");
            }
        })
    }
}

impl<E> Link<E> {
    pub(super) fn new() -> Self {
        Self {
            decoder: Decoder::new(),
            unsent: Vec::new(),
            events: VecDeque::new(),
            last_heard: None,
            closed: None,
        }
    }

    pub(super) fn reply(&mut self, opcode: Opcode, status: Status, opaque: u32) {
        self.reply_with(opcode, status, opaque, ResponseBody::Empty);
    }

    pub(super) fn reply_with(
        &mut self,
        opcode: Opcode,
        status: Status,
        opaque: u32,
        body: ResponseBody<'_>,
    ) {
        let encoded = Response {
            opcode,
            status,
            opaque,
            body,
        }
        .encode(&mut self.unsent);
        debug_assert!(encoded.is_ok(), "our replies are small");
    }

    /// For requests that have no document key.
    pub(super) fn request(&mut self, vbucket: PartitionId, opaque: u32, body: Body<'_>) {
        let encoded = Request {
            vbucket,
            opaque,
            stream_id: None,
            body,
        }
        .encode(false, &mut self.unsent);
        debug_assert!(encoded.is_ok(), "these requests are small");
    }

    /// Either end answers this, open or not. Seqnos are not kept by collection.
    pub(super) fn reply_all_seqnos(
        &mut self,
        table: &PartitionTable,
        opaque: u32,
        state: Option<VbucketState>,
        collection: Option<u32>,
    ) {
        if collection.is_some() {
            return self.reply(Opcode::GET_ALL_SEQNOS, Status::NOT_SUPPORTED, opaque);
        }
        let wanted = |role: Role| state.map_or(role != Role::Dead, |state| state == role.into());
        let seqnos = Vec::from_iter((0..table.count()).filter_map(|vbucket| {
            let (epoch, seqno) = table.within_epoch(vbucket, |_, head| head.high());
            epoch
                .role()
                .is_some_and(wanted)
                .then_some(VbucketSeqno { vbucket, seqno })
        }));
        let body = ResponseBody::AllSeqnos(seqnos[..].into());
        self.reply_with(Opcode::GET_ALL_SEQNOS, Status::SUCCESS, opaque, body);
    }

    pub(super) fn flush(&mut self, out: &mut Vec<u8>) {
        out.append(&mut self.unsent);
    }

    pub(super) fn emit(&mut self, event: E) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    pub(super) fn next_event(&mut self) -> Option<E> {
        self.events.pop_front()
    }

    pub(super) fn silent_at(&self, timeout: Option<Duration>) -> Option<Instant> {
        self.last_heard?.checked_add(timeout?)
    }

    pub(super) fn check_health(
        &mut self,
        table: &PartitionTable,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Result<(), Disconnect> {
        if table.is_closed() {
            return Err(Disconnect::EngineClosed);
        }
        if timeout.is_some() {
            self.last_heard.get_or_insert(now);
        }
        match timeout.filter(|_| self.silent_at(timeout).is_some_and(|at| at <= now)) {
            Some(timeout) => Err(Disconnect::Silent(timeout)),
            None => Ok(()),
        }
    }
}
