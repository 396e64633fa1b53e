//! Drives a real producer or consumer, and builds the frames that a fake peer sends to it. The
//! `producer`, `consumer` and `frames` targets share this.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use seqfeed::PartitionId;
use seqfeed::dcp::wire::{
    Body, Datatype, DcpRequest, DcpResponse, Decoder, Frame, FrameKind, HEADER_BYTES, Opcode,
    Status,
};
use seqfeed::dcp::{Consumer, Disconnect, Producer};

use crate::Choices;
use crate::node::MAX_STEPS;

type Polled = Poll<Result<(), Disconnect>>;

/// The methods that a producer and a consumer have in common.
pub trait Endpoint {
    fn receive_bytes(&mut self, bytes: &[u8], now: Instant) -> Result<(), Disconnect>;
    fn poll_output(&mut self, context: &mut Context<'_>, now: Instant, out: &mut Vec<u8>)
    -> Polled;
}

macro_rules! impl_endpoint {
    ($($endpoint:ty),*) => {$(
        impl Endpoint for $endpoint {
            fn receive_bytes(&mut self, bytes: &[u8], now: Instant) -> Result<(), Disconnect> {
                self.receive(bytes, now)
            }

            fn poll_output(&mut self, cx: &mut Context<'_>, now: Instant, out: &mut Vec<u8>) -> Polled {
                self.poll_transmit(cx, now, out)
            }
        }
    )*};
}

impl_endpoint!(Producer, Consumer);

/// A waker that records that a poll is due.
struct PollDue(AtomicBool);

impl Wake for PollDue {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// An endpoint that is polled only when its contract requires it, so that a lost wake-up shows.
pub struct Driver<E> {
    endpoint: E,
    due: Arc<PollDue>,
    closed: Option<Disconnect>,
}

impl<E: Endpoint> Driver<E> {
    pub fn new(endpoint: E) -> Self {
        Self {
            endpoint,
            due: Arc::new(PollDue(true.into())),
            closed: None,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    pub fn has_refused_a_report(&self) -> bool {
        self.closed == Some(Disconnect::Protocol("its report is malformed"))
    }

    /// Returns the endpoint for a call after which no poll is due.
    pub fn peek(&mut self) -> &mut E {
        &mut self.endpoint
    }

    /// Returns the endpoint for a call after which a poll is due.
    pub fn call(&mut self) -> &mut E {
        self.due.0.store(true, Relaxed);
        &mut self.endpoint
    }

    pub fn send(&mut self, bytes: &[u8], choices: &mut Choices<'_>, now: Instant) {
        let (front, back) = bytes.split_at(choices.below(64).min(bytes.len()));
        for piece in [front, back] {
            let received = self.call().receive_bytes(piece, now);
            self.record_disconnect(received);
        }
    }

    pub fn output(&mut self, now: Instant) -> Vec<u8> {
        let (waker, mut out) = (Waker::from(Arc::clone(&self.due)), Vec::new());
        for _ in 0..MAX_STEPS {
            if !self.due.0.swap(false, Relaxed) {
                return out;
            }
            let polled =
                (self.endpoint).poll_output(&mut Context::from_waker(&waker), now, &mut out);
            if let Poll::Ready(result) = polled {
                self.due.0.store(result.is_ok(), Relaxed);
                self.record_disconnect(result);
            }
        }
        panic!("it never stops sending");
    }

    /// Checks that an extra poll produces nothing. Call this when the endpoint and its engine are
    /// idle.
    pub fn assert_no_lost_wakeup(&mut self, now: Instant) {
        self.call();
        for_each_frame(&self.output(now), |frame| panic!("it slept on {frame:?}"));
    }

    fn record_disconnect(&mut self, result: Result<(), Disconnect>) {
        match &self.closed {
            Some(reason) => assert_eq!(result.as_ref(), Err(reason), "a disconnect is final"),
            None => self.closed = result.err(),
        }
    }
}

/// `bytes` must be whole frames.
pub fn for_each_frame(mut bytes: &[u8], mut visit: impl FnMut(&Frame<'_>)) {
    let mut decoder = Decoder::new();
    while let Some(frame) = decoder.next(&mut bytes).unwrap() {
        visit(&frame);
    }
    assert!(!decoder.is_mid_frame(), "a frame was cut short");
}

pub enum Message<'a> {
    Request(DcpRequest<'a>),
    Response(DcpResponse<'a>),
}

impl<'a> Message<'a> {
    /// Parses a frame from a real endpoint, and panics if it is invalid.
    pub fn valid(frame: &Frame<'a>, collections: bool) -> Self {
        let parsed = match frame.kind {
            FrameKind::Request { .. } => DcpRequest::parse(frame, collections).map(Self::Request),
            FrameKind::Response { .. } => DcpResponse::parse(frame).map(Self::Response),
        };
        parsed.unwrap_or_else(|invalid| panic!("it sent {frame:?}: {invalid}"))
    }
}

/// Encodes a request, now and then with a byte of its body changed. Returns no bytes if the request
/// cannot be encoded.
pub fn request(
    choices: &mut Choices<'_>,
    (vbucket, opaque): (PartitionId, u32),
    body: Body<'_>,
    collections: bool,
) -> Vec<u8> {
    let request = DcpRequest {
        vbucket,
        opaque,
        stream_id: choices.one_in(128).then_some(1),
        body,
    };
    let mut bytes = Vec::new();
    if request.encode(collections, &mut bytes).is_ok() {
        choices.damage(&mut bytes[HEADER_BYTES..]);
    }
    bytes
}

pub fn response(choices: &mut Choices<'_>, response: DcpResponse<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    response.encode(&mut bytes).unwrap();
    choices.damage(&mut bytes[HEADER_BYTES..]);
    bytes
}

/// Returns a well-formed frame with arbitrary contents.
pub fn any_frame(choices: &mut Choices<'_>, opaque: u32) -> Vec<u8> {
    let dcp_opcode = Opcode::OPEN.0 + choices.below(22) as u8;
    let opcode = Opcode(choices.mostly(dcp_opcode));
    let empty = match choices.one_in(4) {
        true => {
            let status = choices.pick(&[Status::SUCCESS, Status::ROLLBACK, Status::EINVAL]);
            Frame::response(opcode, Status(choices.mostly(status.0)), opaque)
        }
        false => Frame::request(opcode, choices.pick(&[0, 1, 2, u16::MAX]), opaque),
    };
    let frame = Frame {
        datatype: Datatype::from_bits_retain(choices.mostly(0)),
        cas: choices.any::<bool>().into(),
        framing: choices.mostly(&[]),
        extras: choices.section(48),
        key: choices.section(4),
        value: choices.section(52),
        ..empty
    };
    let mut bytes = Vec::new();
    // Framing that is too long leaves nothing to send.
    let _ = frame.encode(&mut bytes);
    bytes
}
