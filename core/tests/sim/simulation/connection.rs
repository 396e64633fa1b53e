//! The [client](super::client)'s connection to a producer, which lasts for one stream. Requests
//! reach the producer at once, and its output waits in a buffer until the client reads it.

use std::task::Poll;
use std::time::Instant;

use seqfeed::dcp::wire::{Body, Control, DcpRequest, OpenFlags, OpenRequest};
use seqfeed::dcp::{Features, Producer, ProducerConfig};
use seqfeed::{Branch, Engine, PartitionId, Seqno};

use super::SimRng;
use super::checker::ProtocolChecker;
use super::invariant::{broken, check};
use super::link::each_frame;
use super::node::NodeId;
use super::tracer::Tracer;
use super::waker::SimWaker;

pub(super) struct Connection {
    pub node: NodeId,
    producer: Producer,
    pub waker: SimWaker,
    window_bytes: u32,
    checker: ProtocolChecker,
    pub unread: Vec<u8>,
    pub failover_log: Vec<Branch>,
    /// The range of the last marker read.
    pub marker: (Seqno, Seqno),
}

impl Connection {
    pub fn new(node: NodeId, engine: &Engine, has_collections: bool, rng: &mut SimRng<'_>) -> Self {
        let features = match has_collections {
            true => Features::default(),
            false => Features::NONE,
        };
        let producer = Producer::new(engine, ProducerConfig::new().features(features));
        let window_bytes = rng.pick(&[1, 500, 1 << 20]);
        Self {
            node,
            producer: producer.expect("the engine is open"),
            waker: SimWaker::new(),
            window_bytes,
            checker: ProtocolChecker::new(window_bytes, has_collections),
            unread: Vec::new(),
            failover_log: Vec::new(),
            marker: Default::default(),
        }
    }

    pub fn open(&mut self, now: Instant, tracer: &mut Tracer) {
        let open = OpenRequest {
            flags: OpenFlags::PRODUCER | OpenFlags::INCLUDE_DELETE_TIMES,
            name: b"client",
            json: b"",
        };
        self.send(0, Body::Open(open), now, tracer);
        for (name, setting) in [
            ("enable_noop", "true"),
            // The links exercise noops. No run lasts long enough for one here.
            ("set_noop_interval", "1000000"),
            ("enable_expiry_opcode", "true"),
            ("connection_buffer_size", &self.window_bytes.to_string()),
        ] {
            let (name, setting) = (name.as_bytes(), setting.as_bytes());
            self.send(0, Body::Control(Control { name, setting }), now, tracer);
        }
    }

    pub fn is_ready(&self) -> bool {
        self.waker.is_woken() || !self.unread.is_empty()
    }

    pub fn send(
        &mut self,
        vbucket: PartitionId,
        body: Body<'_>,
        now: Instant,
        tracer: &mut Tracer,
    ) {
        let request = DcpRequest {
            vbucket,
            opaque: 1,
            stream_id: None,
            body,
        };
        let mut bytes = Vec::new();
        request.encode(false, &mut bytes).expect("it is small");
        each_frame(&bytes, |frame| {
            self.checker.on_consumer_frame(frame, tracer)
        });
        self.waker.wake();
        let taken = self.producer.receive(&bytes, now);
        check!(Snapshots, taken.is_ok(), "{body:?} got {taken:?}");
    }

    pub fn poll_if_woken(&mut self, now: Instant, tracer: &mut Tracer) {
        if !self.waker.is_woken() {
            return;
        }
        let mut out = Vec::new();
        match (self.producer).poll_transmit(&mut self.waker.begin_poll(), now, &mut out) {
            Poll::Ready(Ok(())) => self.waker.wake(),
            Poll::Ready(Err(reason)) => broken!(Snapshots, "a client was disconnected: {reason}"),
            Poll::Pending => {}
        }
        each_frame(&out, |frame| self.checker.on_producer_frame(frame, tracer));
        self.unread.append(&mut out);
    }
}
