//! The two buffered halves of a connection. Every wait on either can be cancelled without loss.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadHalf, WriteHalf};
use tokio::time::Sleep;

use super::error::Error;
use crate::dcp::Disconnect;
use crate::dcp::wire::{Datatype, Decoder, Frame, HEADER_BYTES, MAX_FRAME_BYTES};

const READ_BYTES: usize = 64 << 10;
/// A larger buffer is given back once it is empty.
const KEPT_BYTES: usize = 1 << 20;
/// With this much unsent, nothing more is made.
pub(super) const FULL_BYTES: usize = 64 << 10;
/// A peer that leaves this much unread at a deadline is cut off.
const MAX_UNSENT_BYTES: usize = 64 << 20;
/// Writes before the connection's input, and other tasks, get a turn.
const WRITES_PER_TURN: usize = 4;

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// The runtime's time, which a test can control.
pub(super) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub(super) fn split(io: impl Io + 'static) -> (Inbox, Outbox) {
    let (reader, writer) = tokio::io::split(Box::new(io) as Box<dyn Io>);
    let inbox = Inbox {
        reader,
        bytes: Vec::new(),
        taken: 0,
        has_heard: false,
        decoder: Decoder::new(),
        max_frame_bytes: MAX_FRAME_BYTES,
        admitted_bytes: usize::MAX,
    };
    let outbox = Outbox {
        writer,
        bytes: Vec::new(),
        written: 0,
        unreported_bytes: 0,
        timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
    };
    (inbox, outbox)
}

pub(super) struct Inbox {
    reader: ReadHalf<Box<dyn Io>>,
    /// It grows with what arrives, not with what a header claims.
    bytes: Vec<u8>,
    taken: usize,
    /// Bytes have arrived since the owner last took this.
    pub(super) has_heard: bool,
    /// It is given only whole frames, so it copies nothing.
    decoder: Decoder,
    pub(super) max_frame_bytes: usize,
    /// Reading stops at the header of a longer frame, until the owner raises this.
    pub(super) admitted_bytes: usize,
}

fn frame_bytes(header: &[u8; HEADER_BYTES]) -> usize {
    let body = u32::from_be_bytes([header[8], header[9], header[10], header[11]]);
    HEADER_BYTES.saturating_add(body as usize)
}

impl Inbox {
    /// The length and the datatype of the next frame, if it has not been admitted.
    pub(super) fn held_back(&self) -> Option<(usize, Datatype)> {
        let header = self.bytes[self.taken..].first_chunk()?;
        let bytes = frame_bytes(header);
        (bytes > self.admitted_bytes).then(|| (bytes, Datatype::from_bits_retain(header[5])))
    }

    /// Gives back the memory of a long frame that has been taken.
    pub(super) fn release(&mut self) {
        if self.taken > KEPT_BYTES {
            self.bytes = self.bytes[std::mem::take(&mut self.taken)..].to_vec();
        }
    }

    fn has_frame(&self) -> Result<bool, Error> {
        let rest = &self.bytes[self.taken..];
        let Some(header) = rest.first_chunk::<HEADER_BYTES>() else {
            return Ok(false);
        };
        let (bytes, limit_bytes) = (frame_bytes(header), self.max_frame_bytes);
        if bytes <= rest.len().min(limit_bytes) {
            return Ok(true);
        }
        // Something else than frames should be refused as that, and at once.
        Decoder::new().next(&mut &header[..])?;
        match bytes > limit_bytes {
            true => Err(Error::TooLarge { bytes, limit_bytes }),
            false => Ok(false),
        }
    }

    /// The next frame, if all of it has arrived.
    pub(super) fn take(&mut self) -> Result<Option<Frame<'_>>, Error> {
        if !self.has_frame()? {
            return Ok(None);
        }
        let frame = self.decoder.next(&mut &self.bytes[self.taken..])?;
        self.taken += frame.map_or(0, |frame| frame.wire_len());
        Ok(frame)
    }

    /// Ready once [`take`](Self::take) has a frame to give. No wake is arranged for one that is
    /// [held back](Self::held_back).
    pub(super) fn poll_wait(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while !self.has_frame()? {
            self.bytes.drain(..std::mem::take(&mut self.taken));
            if self.bytes.is_empty() {
                self.bytes.shrink_to(KEPT_BYTES);
            }
            if self.held_back().is_some() {
                return Poll::Pending;
            }
            self.bytes.reserve(READ_BYTES.min(self.max_frame_bytes));
            // A buffer that has grown for one long frame must not fill with the next.
            let mut reader = (&mut self.reader).take(KEPT_BYTES as u64);
            if ready!(pin!(reader.read_buf(&mut self.bytes)).poll(context))? == 0 {
                return Poll::Ready(Err(Error::Closed));
            }
            self.has_heard = true;
        }
        Poll::Ready(Ok(()))
    }
}

/// Something that has frames for a peer, as a producer and a consumer have.
pub(super) trait Talker {
    /// Appends frames to `out`. If it appends none, the task is woken when there may be some.
    fn talk(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Error>;

    /// When it must be asked again, even if the peer is not reading.
    fn deadline(&self) -> Option<Instant>;
}

pub(super) struct Outbox {
    writer: WriteHalf<Box<dyn Io>>,
    /// Append whole frames.
    pub(super) bytes: Vec<u8>,
    written: usize,
    /// What has been written since the owner last took this.
    pub(super) unreported_bytes: u64,
    timer: Pin<Box<Sleep>>,
}

impl Outbox {
    pub(super) fn unsent_bytes(&self) -> usize {
        self.bytes.len() - self.written
    }

    pub(super) fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while self.unsent_bytes() > 0 {
            if self.written > self.unsent_bytes() {
                self.bytes.drain(..std::mem::take(&mut self.written));
                self.bytes.shrink_to(KEPT_BYTES.max(2 * self.bytes.len()));
            }
            let unsent = &self.bytes[self.written..];
            let count = ready!(Pin::new(&mut self.writer).poll_write(context, unsent))?;
            if count == 0 {
                return Poll::Ready(Err(Error::Closed));
            }
            self.written += count;
            self.unreported_bytes += count as u64;
        }
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
        self.written = 0;
        Pin::new(&mut self.writer)
            .poll_flush(context)
            .map_err(Error::from)
    }

    /// Sends the rest, and then says that no more will come.
    pub(super) async fn finish(&mut self) -> Result<(), Error> {
        poll_fn(|context| self.poll_flush(context)).await?;
        Ok(poll_fn(|context| Pin::new(&mut self.writer).poll_shutdown(context)).await?)
    }

    /// Sends what `talker` has, as fast as the peer takes it. The task is woken when there may be
    /// more to do.
    pub(super) fn pump(
        &mut self,
        context: &mut Context<'_>,
        talker: &mut impl Talker,
    ) -> Result<(), Error> {
        for _ in 0..WRITES_PER_TURN {
            let now = now();
            let has_room = self.unsent_bytes() < FULL_BYTES;
            let is_due = !has_room && talker.deadline().is_some_and(|at| at <= now);
            if is_due && self.unsent_bytes() > MAX_UNSENT_BYTES {
                return Err(Disconnect::NotReading.into());
            }
            let before = self.bytes.len();
            if has_room || is_due {
                talker.talk(context, now, &mut self.bytes)?;
            }
            let is_asleep = has_room && self.bytes.len() == before;
            // A socket that is full wakes us when it takes more, so then the talker need not.
            let is_blocked = self.poll_flush(context)?.is_pending();
            if (is_asleep || is_blocked)
                && self.poll_deadline(context, talker.deadline()).is_pending()
            {
                return Ok(());
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }

    fn poll_deadline(&mut self, context: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()> {
        let Some(deadline) = deadline.map(tokio::time::Instant::from_std) else {
            return Poll::Pending;
        };
        if self.timer.deadline() != deadline {
            self.timer.as_mut().reset(deadline);
        }
        self.timer.as_mut().poll(context)
    }
}
