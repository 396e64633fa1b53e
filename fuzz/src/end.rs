//! A real producer or consumer, driven by its contract, and the frames that go to and from it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use seqfeed::PartitionId;
use seqfeed::dcp::wire::{
    Body, Datatype, Decoder, Frame, HEADER_BYTES, Kind, Opcode, Request, Response, Status,
};
use seqfeed::dcp::{Consumer, Disconnect, Producer};

use crate::Choices;
use crate::node::MOST_STEPS;

type Polled = Poll<Result<(), Disconnect>>;

pub trait End {
    fn take(&mut self, bytes: &[u8], now: Instant) -> Result<(), Disconnect>;
    fn give(&mut self, context: &mut Context<'_>, now: Instant, out: &mut Vec<u8>) -> Polled;
}

macro_rules! ends {
    ($($end:ty),*) => {$(
        impl End for $end {
            fn take(&mut self, bytes: &[u8], now: Instant) -> Result<(), Disconnect> {
                self.receive(bytes, now)
            }

            fn give(&mut self, context: &mut Context<'_>, now: Instant, out: &mut Vec<u8>) -> Polled {
                self.poll_transmit(context, now, out)
            }
        }
    )*};
}

ends!(Producer, Consumer);

struct Due(AtomicBool);

impl Wake for Due {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// It is polled only when it must be, so that a lost wake-up shows.
pub struct Driven<E> {
    end: E,
    due: Arc<Due>,
    closed: Option<Disconnect>,
}

impl<E: End> Driven<E> {
    pub fn new(end: E) -> Self {
        Self {
            end,
            due: Arc::new(Due(true.into())),
            closed: None,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    pub fn has_refused_a_report(&self) -> bool {
        self.closed == Some(Disconnect::Protocol("its report is malformed"))
    }

    /// For a call after which no poll is due.
    pub fn peek(&mut self) -> &mut E {
        &mut self.end
    }

    pub fn call(&mut self) -> &mut E {
        self.due.0.store(true, Relaxed);
        &mut self.end
    }

    pub fn send(&mut self, bytes: &[u8], choices: &mut Choices<'_>, now: Instant) {
        let (front, back) = bytes.split_at(choices.below(64).min(bytes.len()));
        for piece in [front, back] {
            let taken = self.call().take(piece, now);
            self.note(taken);
        }
    }

    pub fn output(&mut self, now: Instant) -> Vec<u8> {
        let (waker, mut out) = (Waker::from(Arc::clone(&self.due)), Vec::new());
        for _ in 0..MOST_STEPS {
            if !self.due.0.swap(false, Relaxed) {
                return out;
            }
            let polled = (self.end).give(&mut Context::from_waker(&waker), now, &mut out);
            if let Poll::Ready(given) = polled {
                self.due.0.store(given.is_ok(), Relaxed);
                self.note(given);
            }
        }
        panic!("it never stops sending");
    }

    /// Call when it and its engine are idle.
    pub fn assert_rightly_asleep(&mut self, now: Instant) {
        self.call();
        for_each_frame(&self.output(now), |frame| panic!("it slept on {frame:?}"));
    }

    fn note(&mut self, result: Result<(), Disconnect>) {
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
    Request(Request<'a>),
    Response(Response<'a>),
}

impl<'a> Message<'a> {
    /// All that a real end sends must be valid.
    pub fn valid(frame: &Frame<'a>, collections: bool) -> Self {
        let parsed = match frame.kind {
            Kind::Request { .. } => Request::parse(frame, collections).map(Self::Request),
            Kind::Response { .. } => Response::parse(frame).map(Self::Response),
        };
        parsed.unwrap_or_else(|invalid| panic!("it sent {frame:?}: {invalid}"))
    }
}

/// Now and then with a byte of its body changed. Empty if the request cannot be encoded.
pub fn request(
    choices: &mut Choices<'_>,
    (vbucket, opaque): (PartitionId, u32),
    body: Body<'_>,
    collections: bool,
) -> Vec<u8> {
    let request = Request {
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

pub fn response(choices: &mut Choices<'_>, response: Response<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    response.encode(&mut bytes).unwrap();
    choices.damage(&mut bytes[HEADER_BYTES..]);
    bytes
}

/// A whole frame, with anything in it.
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
