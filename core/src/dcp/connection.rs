//! The connection handling that a producer and a consumer share: decoding frames, queueing replies
//! and events, and detecting a silent peer.
//!
//! Each embeds a `ConnectionState` and implements `DcpEndpoint`. The first `Disconnect` is final:
//! every later call returns it again.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::all_seqnos::reply_all_seqnos;
use super::error::Disconnect;
use super::wire::{
    Body, DcpRequest, DcpResponse, Decoder, Frame, FrameKind, Opcode, ResponseBody, Status,
    VbucketState,
};
use crate::change::PartitionId;
use crate::cluster::Report;
use crate::partition::PartitionTable;

pub(super) const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(360);
/// This is enough for the longest report and failover log of every partition.
pub(super) const MAX_UNSENT_BYTES: usize = 40 << 20;
/// Makes each end send a `Report` of its copy with every stream. Couchbase's producer refuses it.
pub(super) const REPORTS_CONTROL: &str = "seqfeed_reports";
/// Has the producer send the steps of synchronous transactions, each prepare with its `Part` in place
/// of the lock time. Any other peer gets only their commits, as plain changes.
pub(super) const TRANSACTIONS_CONTROL: &str = "seqfeed_transactions";
/// Promises that the consumer is never silent for this many seconds.
pub(super) const HEARTBEAT_CONTROL: &str = "seqfeed_heartbeat";
/// Names the consumer's default collection. A producer whose own has another name refuses it with
/// `KEY_EEXISTS`, and that name as the value.
pub(super) const DEFAULT_COLLECTION_CONTROL: &str = "seqfeed_default_collection";
const MAX_EVENTS: usize = 16_384;

/// Returns how long a peer may be silent. Without noops there is no limit.
pub(super) fn silence_allowed(
    idle_timeout: Duration,
    noop_interval: Option<Duration>,
) -> Option<Duration> {
    Some(idle_timeout.max(noop_interval?.saturating_mul(2)))
}

#[derive(Debug)]
pub(crate) struct ConnectionState<E> {
    decoder: Decoder,
    /// Encoded frames that are not subject to flow control.
    unsent: Vec<u8>,
    events: VecDeque<E>,
    last_received: Option<Instant>,
    closed: Option<Disconnect>,
}

/// One end of a connection. The provided methods decode frames, and call the required ones.
pub(crate) trait DcpEndpoint {
    type Event;

    fn connection(&mut self) -> &mut ConnectionState<Self::Event>;
    fn on_request(
        &mut self,
        frame: &Frame<'_>,
        partition: PartitionId,
        now: Instant,
    ) -> Result<(), Disconnect>;
    fn on_response(&mut self, frame: &Frame<'_>, status: Status) -> Result<(), Disconnect>;

    fn handle_bytes(&mut self, mut bytes: &[u8], now: Instant) -> Result<(), Disconnect> {
        if !bytes.is_empty() {
            self.connection().last_received = Some(now);
        }
        let mut decoder = std::mem::take(&mut self.connection().decoder);
        let taken = self.unless_closed(|end| {
            while let Some(frame) = decoder.next(&mut bytes)? {
                end.handle_frame(&frame, now)?;
            }
            Ok(())
        });
        self.connection().decoder = decoder;
        taken
    }

    fn handle_frame(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), Disconnect> {
        self.connection().last_received = Some(now);
        self.unless_closed(|end| match frame.kind {
            _ if end.connection().unsent.len() > MAX_UNSENT_BYTES => Err(Disconnect::NotReading),
            FrameKind::Request { vbucket } => end.on_request(frame, vbucket, now),
            FrameKind::Response { status } => end.on_response(frame, status),
        })
    }

    /// Runs `transmit`, and returns `Ready` if that has appended anything to `out`.
    fn transmit_with(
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

    /// Runs `work`, unless an earlier call has failed. In that case, returns the same error.
    fn unless_closed<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Disconnect>,
    ) -> Result<T, Disconnect> {
        if let Some(reason) = &self.connection().closed {
            return Err(reason.clone());
        }
        work(self).inspect_err(|reason| {
            if self.connection().closed.replace(reason.clone()).is_none() {
                tracing::info!(%reason, "a DCP connection must close");
            }
        })
    }
}

impl<E> ConnectionState<E> {
    pub(super) fn new() -> Self {
        Self {
            decoder: Decoder::new(),
            unsent: Vec::new(),
            events: VecDeque::new(),
            last_received: None,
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
        let mut response = DcpResponse::empty(opcode, status, opaque);
        response.body = body;
        let encoded = response.encode(&mut self.unsent);
        debug_assert!(encoded.is_ok(), "our replies fit in a frame");
    }

    pub(super) fn reply_with_text(
        &mut self,
        opcode: Opcode,
        status: Status,
        opaque: u32,
        text: &str,
    ) {
        let (value, base) = (text.as_bytes(), Frame::response(opcode, status, opaque));
        if (Frame { value, ..base }).encode(&mut self.unsent).is_err() {
            self.reply(opcode, status, opaque);
        }
    }

    /// Queues a request that has no document key.
    pub(super) fn request(&mut self, vbucket: PartitionId, opaque: u32, body: Body<'_>) {
        let encoded = DcpRequest {
            vbucket,
            opaque,
            stream_id: None,
            body,
        }
        .encode(false, &mut self.unsent);
        debug_assert!(encoded.is_ok(), "these requests fit in a frame");
    }

    pub(super) fn send_report(
        &mut self,
        vbucket: PartitionId,
        opaque: u32,
        address: &str,
        report: &Report,
    ) {
        let (address, report) = (address.as_bytes(), &report.to_bytes());
        self.request(vbucket, opaque, Body::Report { address, report });
    }

    /// Records that bytes have arrived, though perhaps no whole frame.
    #[cfg(feature = "net")]
    pub(super) fn record_activity(&mut self, now: Instant) {
        self.last_received = Some(now);
    }

    /// Both ends serve this request, even before they are opened.
    pub(super) fn reply_all_seqnos(
        &mut self,
        table: &PartitionTable,
        opaque: u32,
        state: Option<VbucketState>,
        collection: Option<u32>,
    ) {
        reply_all_seqnos(table, opaque, state, collection, &mut self.unsent);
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
        self.last_received?.checked_add(timeout?)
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
            self.last_received.get_or_insert(now);
        }
        match (timeout, self.silent_at(timeout)) {
            (Some(timeout), Some(deadline)) if deadline <= now => Err(Disconnect::Silent(timeout)),
            _ => Ok(()),
        }
    }
}

pub(super) fn parse_report(bytes: &[u8]) -> Result<Report, Disconnect> {
    Report::from_bytes(bytes).map_err(|_| Disconnect::Protocol("its report is malformed"))
}

/// Returns the status for a message about a partition that has no stream.
pub(super) fn no_stream_status(v7_statuses: bool) -> Status {
    match v7_statuses {
        true => Status::STREAM_NOT_FOUND,
        false => Status::KEY_ENOENT,
    }
}
