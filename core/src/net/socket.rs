//! Buffered reading and writing of frames, for every connection in `net`. A wait on either half can
//! be cancelled without losing bytes.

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
/// A larger buffer shrinks to this size once it is empty.
const KEPT_BYTES: usize = 1 << 20;
/// With this many bytes unsent, no more frames are produced.
pub(super) const HIGH_WATER_BYTES: usize = 64 << 10;
/// A peer that leaves this much unread at a deadline is disconnected.
const MAX_UNSENT_BYTES: usize = 64 << 20;
/// After this many writes, the task yields to the connection's input and to other tasks.
const WRITES_PER_TURN: usize = 4;

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Returns the runtime's time, which a test can control.
pub(super) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub(super) fn split(io: impl Io + 'static) -> (FrameReader, FrameWriter) {
    let (reader, writer) = tokio::io::split(Box::new(io) as Box<dyn Io>);
    let input = FrameReader {
        reader,
        bytes: Vec::new(),
        taken: 0,
        has_received: false,
        decoder: Decoder::new(),
        max_frame_bytes: MAX_FRAME_BYTES,
        admitted_bytes: usize::MAX,
    };
    let output = FrameWriter {
        writer,
        bytes: Vec::new(),
        written: 0,
        unreported_bytes: 0,
        timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
    };
    (input, output)
}

pub(super) struct FrameReader {
    reader: ReadHalf<Box<dyn Io>>,
    /// The buffer grows with what arrives, not with the length that a header claims.
    bytes: Vec<u8>,
    /// How many of `bytes` have been returned as frames.
    taken: usize,
    /// Whether bytes have arrived since the owner last cleared this.
    pub(super) has_received: bool,
    /// The decoder gets only whole frames, so it copies nothing.
    decoder: Decoder,
    pub(super) max_frame_bytes: usize,
    /// Reading stops at the header of a longer frame, until the owner raises this.
    pub(super) admitted_bytes: usize,
}

fn frame_bytes(header: &[u8; HEADER_BYTES]) -> usize {
    let body = u32::from_be_bytes([header[8], header[9], header[10], header[11]]);
    HEADER_BYTES.saturating_add(body as usize)
}

impl FrameReader {
    /// Returns the length and the datatype of the next frame, if it exceeds `admitted_bytes`.
    pub(super) fn unadmitted_frame(&self) -> Option<(usize, Datatype)> {
        let header = self.bytes[self.taken..].first_chunk()?;
        let bytes = frame_bytes(header);
        (bytes > self.admitted_bytes).then(|| (bytes, Datatype::from_bits_retain(header[5])))
    }

    /// Frees the memory of a long frame that has been taken.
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
        // Bytes that are no frame header must fail as such, without a wait for a body.
        Decoder::new().next(&mut &header[..])?;
        match bytes > limit_bytes {
            true => Err(Error::TooLarge { bytes, limit_bytes }),
            false => Ok(false),
        }
    }

    /// Returns the next frame, if all of it has arrived.
    pub(super) fn take(&mut self) -> Result<Option<Frame<'_>>, Error> {
        if !self.has_frame()? {
            return Ok(None);
        }
        let frame = self.decoder.next(&mut &self.bytes[self.taken..])?;
        self.taken += frame.map_or(0, |frame| frame.wire_len());
        Ok(frame)
    }

    /// Is ready once [`take`](Self::take) has a frame. No wake is arranged while the next frame
    /// [awaits admission](Self::unadmitted_frame).
    pub(super) fn poll_wait(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while !self.has_frame()? {
            self.bytes.drain(..std::mem::take(&mut self.taken));
            if self.bytes.is_empty() {
                self.bytes.shrink_to(KEPT_BYTES);
            }
            if self.unadmitted_frame().is_some() {
                return Poll::Pending;
            }
            self.bytes.reserve(READ_BYTES.min(self.max_frame_bytes));
            // A buffer that has grown for one long frame must not fill with the next.
            let mut reader = (&mut self.reader).take(KEPT_BYTES as u64);
            if ready!(pin!(reader.read_buf(&mut self.bytes)).poll(context))? == 0 {
                return Poll::Ready(Err(Error::Closed));
            }
            self.has_received = true;
        }
        Poll::Ready(Ok(()))
    }
}

/// Produces the frames that a `FrameWriter` sends, as a DCP producer or consumer does.
pub(super) trait FrameSource {
    /// Appends frames to `out`. If it appends none, the task is woken when there may be some.
    fn produce(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Error>;

    /// Returns when `produce` must be called again, even if the peer is not reading.
    fn deadline(&self) -> Option<Instant>;
}

pub(super) struct FrameWriter {
    writer: WriteHalf<Box<dyn Io>>,
    /// The frames to send. Callers append only whole frames.
    pub(super) bytes: Vec<u8>,
    written: usize,
    /// How many bytes have been written since the owner last cleared this.
    pub(super) unreported_bytes: u64,
    timer: Pin<Box<Sleep>>,
}

impl FrameWriter {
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

    /// Sends the rest, and then shuts this half of the connection down.
    pub(super) async fn finish(&mut self) -> Result<(), Error> {
        poll_fn(|context| self.poll_flush(context)).await?;
        Ok(poll_fn(|context| Pin::new(&mut self.writer).poll_shutdown(context)).await?)
    }

    /// Sends the frames of `source`, as fast as the peer reads them. The task is woken when there
    /// may be more to do.
    pub(super) fn pump(
        &mut self,
        context: &mut Context<'_>,
        source: &mut impl FrameSource,
    ) -> Result<(), Error> {
        for _ in 0..WRITES_PER_TURN {
            let now = now();
            let has_room = self.unsent_bytes() < HIGH_WATER_BYTES;
            let is_due = !has_room && source.deadline().is_some_and(|at| at <= now);
            if is_due && self.unsent_bytes() > MAX_UNSENT_BYTES {
                return Err(Disconnect::NotReading.into());
            }
            let before = self.bytes.len();
            if has_room || is_due {
                source.produce(context, now, &mut self.bytes)?;
            }
            let is_asleep = has_room && self.bytes.len() == before;
            // A full socket wakes the task when it has room, so then the source need not.
            let is_blocked = self.poll_flush(context)?.is_pending();
            if (is_asleep || is_blocked)
                && self.poll_deadline(context, source.deadline()).is_pending()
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
