//! The [client](super::client)'s connection, which lasts for one stream.

use std::task::Poll;
use std::time::Instant;

use seqfeed::dcp::wire::{Body, Control, Open, OpenFlags, Request};
use seqfeed::dcp::{Features, Producer, ProducerConfig};
use seqfeed::{Branch, Engine, PartitionId, Seqno};

use super::Dice;
use super::bell::Bell;
use super::invariant::{broken, check};
use super::link::each_frame;
use super::node::NodeId;
use super::report::Report;
use super::tap::Tap;

pub(super) struct Session {
    pub node: NodeId,
    producer: Producer,
    pub bell: Bell,
    window_bytes: u32,
    tap: Tap,
    pub unread: Vec<u8>,
    pub failover_log: Vec<Branch>,
    /// The range of the last marker read.
    pub marker: (Seqno, Seqno),
}

impl Session {
    pub fn new(node: NodeId, engine: &Engine, has_collections: bool, dice: &mut Dice<'_>) -> Self {
        let features = if has_collections {
            Features::default()
        } else {
            Features::NONE
        };
        let producer = Producer::new(engine, ProducerConfig::new().features(features));
        let window_bytes = dice.pick(&[1, 500, 1 << 20]);
        Self {
            node,
            producer: producer.expect("the engine is open"),
            bell: Bell::new(),
            window_bytes,
            tap: Tap::new(window_bytes, has_collections),
            unread: Vec::new(),
            failover_log: Vec::new(),
            marker: Default::default(),
        }
    }

    pub fn open(&mut self, now: Instant, report: &mut Report) {
        let open = Open {
            flags: OpenFlags::PRODUCER | OpenFlags::INCLUDE_DELETE_TIMES,
            name: b"client",
            json: b"",
        };
        self.send(0, Body::Open(open), now, report);
        for (name, setting) in [
            ("enable_noop", "true"),
            // The links exercise noops. No run lasts long enough for one here.
            ("set_noop_interval", "1000000"),
            ("enable_expiry_opcode", "true"),
            ("connection_buffer_size", &self.window_bytes.to_string()),
        ] {
            let (name, setting) = (name.as_bytes(), setting.as_bytes());
            self.send(0, Body::Control(Control { name, setting }), now, report);
        }
    }

    pub fn is_ready(&self) -> bool {
        self.bell.has_rung() || !self.unread.is_empty()
    }

    pub fn send(
        &mut self,
        vbucket: PartitionId,
        body: Body<'_>,
        now: Instant,
        report: &mut Report,
    ) {
        let request = Request {
            vbucket,
            opaque: 1,
            stream_id: None,
            body,
        };
        let mut bytes = Vec::new();
        request.encode(false, &mut bytes).expect("it is small");
        each_frame(&bytes, |frame| self.tap.on_consumer_frame(frame, report));
        self.bell.ring();
        let taken = self.producer.receive(&bytes, now);
        check!(Snapshots, taken.is_ok(), "{body:?} got {taken:?}");
    }

    pub fn poll_if_woken(&mut self, now: Instant, report: &mut Report) {
        if !self.bell.has_rung() {
            return;
        }
        let mut out = Vec::new();
        match (self.producer).poll_transmit(&mut self.bell.answer(), now, &mut out) {
            Poll::Ready(Ok(())) => self.bell.ring(),
            Poll::Ready(Err(reason)) => broken!(Snapshots, "a client was disconnected: {reason}"),
            Poll::Pending => {}
        }
        each_frame(&out, |frame| self.tap.on_producer_frame(frame, report));
        self.unread.append(&mut out);
    }
}
