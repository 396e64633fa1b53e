//! A real producer and a real consumer, and a controller that relays between them.

use std::collections::VecDeque;

use seqfeed::dcp::wire::{
    Body, DcpRequest, FrameKind, Opcode, OpenFlags, OpenRequest, StreamFlags,
};
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Features, Producer, ProducerConfig, ProducerEvent,
};

use super::*;

/// The controller's own requests have this opaque, and their replies are not relayed.
pub const CONTROLLER: u32 = 0xc0de_0000;

/// The frames that travel in one direction.
#[derive(Default)]
pub struct FrameQueue {
    pub waiting: VecDeque<Bytes>,
    /// While this is set, frames are delivered only by hand.
    pub held: bool,
    sent: Vec<Bytes>,
}

impl FrameQueue {
    /// Returns every frame that has been sent since the last call.
    pub fn take_frames(&mut self) -> Vec<Bytes> {
        std::mem::take(&mut self.sent)
    }

    pub fn take_log(&mut self) -> String {
        describe_all(&self.take_frames())
    }
}

pub struct Relay<'a> {
    nodes: [&'a Node; 2],
    pub producer: Driven<Producer>,
    pub consumer: Driven<Consumer>,
    /// From the producer to the consumer.
    pub down: FrameQueue,
    pub up: FrameQueue,
    replies: Vec<Bytes>,
}

impl<'a> Relay<'a> {
    /// Opens both ends, with no stream.
    pub fn open(
        source: &'a Node,
        replica: &'a Node,
        config: ConsumerConfig,
        features: Features,
    ) -> Self {
        let producer =
            Producer::new(&source.engine, ProducerConfig::new().features(features)).unwrap();
        let mut relay = Self {
            nodes: [source, replica],
            producer: Driven::new(producer),
            consumer: Driven::new(
                Consumer::for_controller(&replica.engine, config.features(features)).unwrap(),
            ),
            down: FrameQueue::default(),
            up: FrameQueue::default(),
            replies: Vec::new(),
        };
        let mut flags = OpenFlags::PRODUCER | OpenFlags::INCLUDE_DELETE_TIMES;
        flags.set(OpenFlags::INCLUDE_XATTRS, features.xattrs);
        let open = |flags| {
            Body::Open(OpenRequest {
                flags,
                name: b"replication",
                json: b"",
            })
        };
        relay.send_to_producer(open(flags));
        relay.send_to_consumer(open(OpenFlags::empty()));
        assert_eq!(relay.take_replies(), "OPEN SUCCESS, OPEN SUCCESS");
        relay
    }

    /// Opens both ends, with a consumer named `b`.
    pub fn between(source: &'a Node, replica: &'a Node) -> Self {
        Self::named(source, replica, "b")
    }

    pub fn named(source: &'a Node, replica: &'a Node, name: &str) -> Self {
        Self::open(
            source,
            replica,
            ConsumerConfig::new(name),
            Features::default(),
        )
    }

    /// Returns a relay whose stream of partition 0 has caught up, with its logs cleared.
    pub fn following_as(source: &'a Node, replica: &'a Node, config: ConsumerConfig) -> Self {
        let mut relay = Self::open(source, replica, config, Features::default());
        relay.add_stream(StreamFlags::empty());
        relay.settle();
        assert_eq!(relay.take_replies(), "ADD_STREAM SUCCESS");
        let _ = (
            relay.up.take_frames(),
            relay.down.take_frames(),
            relay.consumer_events(),
            relay.producer_events(),
        );
        relay
    }

    pub fn following(source: &'a Node, replica: &'a Node) -> Self {
        Self::following_as(source, replica, ConsumerConfig::new("b"))
    }

    pub fn send_to_producer(&mut self, body: Body<'_>) {
        self.producer.feed(&request_in(0, CONTROLLER, body));
        self.collect();
    }

    pub fn send_to_consumer(&mut self, body: Body<'_>) {
        self.consumer.feed(&request_in(0, CONTROLLER, body));
        self.collect();
    }

    pub fn add_stream(&mut self, flags: StreamFlags) {
        self.send_to_consumer(Body::AddStream(flags));
    }

    /// Starts a takeover as Couchbase's cluster manager does, without waiting for the stream's end.
    pub fn start_takeover(&mut self) {
        self.send_to_consumer(Body::CloseStream);
        self.send_to_producer(Body::CloseStream);
        self.add_stream(StreamFlags::TAKEOVER);
    }

    pub fn take_replies(&mut self) -> String {
        describe_all(&std::mem::take(&mut self.replies))
    }

    pub fn producer_events(&mut self) -> Vec<ProducerEvent> {
        std::iter::from_fn(|| self.producer.end().next_event()).collect()
    }

    pub fn consumer_events(&mut self) -> Vec<ConsumerEvent> {
        std::iter::from_fn(|| self.consumer.end().next_event()).collect()
    }

    /// Takes what the ends have to send. Returns whether there was anything.
    pub fn collect(&mut self) -> bool {
        let outputs = [
            (self.producer.output(), &mut self.down),
            (self.consumer.output(), &mut self.up),
        ];
        let mut any = false;
        for (frames, queue) in outputs {
            for frame in frames {
                any = true;
                let is_response = with_frame(&frame, |frame| {
                    matches!(frame.kind, FrameKind::Response { .. })
                });
                if is_response && opaque_of(&frame) == CONTROLLER {
                    self.replies.push(frame);
                } else {
                    queue.sent.push(frame.clone());
                    queue.waiting.push_back(frame);
                }
            }
        }
        any
    }

    /// Delivers one frame, held or not.
    pub fn pass_down(&mut self) -> bool {
        self.down
            .waiting
            .pop_front()
            .map(|frame| self.consumer.feed(&frame))
            .is_some()
    }

    pub fn pass_up(&mut self) -> bool {
        self.up
            .waiting
            .pop_front()
            .map(|frame| self.producer.feed(&frame))
            .is_some()
    }

    pub fn is_connected(&self) -> bool {
        self.producer.disconnect.is_none() && self.consumer.disconnect.is_none()
    }

    /// Does one unit of work. Returns whether there was any.
    pub fn step(&mut self) -> bool {
        self.is_connected()
            && (self.collect()
                || (!self.down.held && self.pass_down())
                || (!self.up.held && self.pass_up())
                || self.nodes.iter().any(|node| node.step()))
    }

    /// Runs until all is idle, and then checks that neither end had more to do.
    pub fn settle(&mut self) {
        while self.step() {}
        if self.is_connected() {
            self.producer.assert_no_lost_wake();
            self.consumer.assert_no_lost_wake();
            assert!(
                !self.nodes.iter().any(|node| node.step()),
                "an end was asleep on work for its engine"
            );
        }
    }

    /// Runs until the next frame for the consumer is the one described, and holds it back.
    pub fn run_until_down(&mut self, description: &str) {
        self.down.held = true;
        loop {
            self.settle();
            match self.down.waiting.front() {
                Some(frame) if describe(frame) == description => return,
                Some(_) => _ = self.pass_down(),
                None => panic!("no {description:?} came, after {}", self.down.take_log()),
            }
        }
    }

    pub fn release(&mut self) {
        (self.down.held, self.up.held) = (false, false);
        self.settle();
    }

    /// Returns the credit that the consumer has sent, once its delay for small acks is over.
    pub fn credit_given(&mut self) -> u32 {
        self.settle();
        self.consumer.pass(Duration::from_secs(5));
        self.settle();
        let credit = |bytes: &Bytes| {
            with_frame(bytes, |frame| {
                match DcpRequest::parse(frame, true).map(|request| request.body) {
                    Ok(Body::BufferAck { bytes }) => bytes,
                    _ => 0,
                }
            })
        };
        self.up
            .sent
            .iter()
            .filter(|frame| opcode_of(frame) == Opcode::BUFFER_ACK)
            .map(credit)
            .sum()
    }
}
