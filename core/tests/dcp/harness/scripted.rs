//! A real producer or consumer, with the test as its peer. Most methods send a message, and return
//! a description of the frames that come back.

use seqfeed::dcp::wire::{
    Body, Opcode, OpenFlags, OpenRequest, ResponseBody, Status, StreamFlags, StreamRequest,
};
use seqfeed::dcp::{Consumer, ConsumerConfig, ConsumerEvent, Features, Producer, ProducerConfig};
use seqfeed::{Branch, Seqno};

use super::*;

pub const OPAQUE: u32 = 77;

pub struct Scripted<'a, E> {
    node: &'a Node,
    pub driven: Driven<E>,
    pub opaque: u32,
}

/// The test is a client of a real producer.
pub type Client<'a> = Scripted<'a, Producer>;
/// The test is the source of a real consumer.
pub type Source<'a> = Scripted<'a, Consumer>;

impl<E: Endpoint> Scripted<'_, E> {
    /// Returns all that the endpoint sends until both it and its engine are idle.
    pub fn frames(&mut self) -> Vec<Bytes> {
        let mut frames = self.driven.output();
        while self.node.step() {
            frames.extend(self.driven.output());
        }
        if self.driven.disconnect.is_none() {
            self.driven.assert_no_lost_wake();
        }
        frames
    }

    pub fn recv(&mut self) -> String {
        describe_all(&self.frames())
    }

    pub fn put(&mut self, body: Body<'_>) {
        self.driven.feed(&request_in(0, self.opaque, body));
    }

    pub fn send(&mut self, body: Body<'_>) -> String {
        self.send_all([body])
    }

    pub fn send_all<'b>(&mut self, bodies: impl IntoIterator<Item = Body<'b>>) -> String {
        bodies.into_iter().for_each(|body| self.put(body));
        self.recv()
    }

    pub fn respond(&mut self, opcode: Opcode, status: Status) -> String {
        self.driven
            .feed(&response(opcode, status, self.opaque, ResponseBody::Empty));
        self.recv()
    }
}

impl<'a> Client<'a> {
    pub fn unopened(node: &'a Node, features: Features) -> Self {
        let producer =
            Producer::new(&node.engine, ProducerConfig::new().features(features)).unwrap();
        Self {
            node,
            driven: Driven::new(producer),
            opaque: OPAQUE,
        }
    }

    pub fn with(
        node: &'a Node,
        features: Features,
        flags: OpenFlags,
        controls: &[(&str, &str)],
    ) -> Self {
        let mut client = Self::unopened(node, features);
        let open = OpenRequest {
            flags: flags | OpenFlags::PRODUCER,
            name: b"client",
            json: b"",
        };
        assert_eq!(client.send(Body::Open(open)), "OPEN SUCCESS");
        for (name, setting) in controls {
            assert_eq!(
                client.send(control(name, setting)),
                "CONTROL SUCCESS",
                "{name}"
            );
        }
        client
    }

    /// Returns a client that has sent no HELLO and no control.
    pub fn oldest(node: &'a Node) -> Self {
        Self::with(node, Features::NONE, OpenFlags::empty(), &[])
    }

    pub fn new(node: &'a Node) -> Self {
        Self::with(
            node,
            Features::default(),
            OpenFlags::empty(),
            &[("enable_noop", "true")],
        )
    }

    pub fn replicating(node: &'a Node, name: &str) -> Self {
        let controls = [
            ("enable_noop", "true"),
            ("enable_sync_writes", "true"),
            ("consumer_name", name),
        ];
        Self::with(node, Features::default(), OpenFlags::empty(), &controls)
    }

    /// Requests a stream, and returns what follows a successful reply, or else the refusal.
    pub fn stream(&mut self, request: StreamRequest<'_>) -> String {
        let received = self.send(Body::StreamRequest(request));
        received
            .strip_prefix("STREAM_REQUEST SUCCESS")
            .map_or(&*received, |rest| rest.trim_start_matches(", "))
            .to_owned()
    }
}

impl<'a> Source<'a> {
    pub fn new(node: &'a Node, config: ConsumerConfig) -> Self {
        let mut source = Self {
            node,
            driven: Driven::new(Consumer::for_controller(&node.engine, config).unwrap()),
            opaque: OPAQUE,
        };
        let open = OpenRequest {
            flags: OpenFlags::empty(),
            name: b"source",
            json: b"",
        };
        assert_eq!(source.send(Body::Open(open)), "OPEN SUCCESS");
        source
    }

    /// Adds a stream, grants every control that a stock producer would, and returns the stream
    /// request. Its opaque is used from then on.
    pub fn add(&mut self, flags: StreamFlags) -> String {
        self.put(Body::AddStream(flags));
        loop {
            let frames = self.frames();
            assert!(!frames.is_empty(), "no stream request came");
            for frame in frames {
                let (opcode, opaque) = (opcode_of(&frame), opaque_of(&frame));
                if opcode != Opcode::CONTROL {
                    self.opaque = opaque;
                    return describe(&frame);
                }
                let status = match with_frame(&frame, |parsed| parsed.key.starts_with(b"seqfeed_"))
                {
                    true => Status::EINVAL,
                    false => Status::SUCCESS,
                };
                self.driven
                    .feed(&response(opcode, status, opaque, ResponseBody::Empty));
            }
        }
    }

    pub fn events(&mut self) -> Vec<ConsumerEvent> {
        std::iter::from_fn(|| self.driven.end().next_event()).collect()
    }

    pub fn accept(&mut self, log: &[(u64, u64)]) -> String {
        let log = Vec::from_iter(log.iter().map(|&(uuid, start)| Branch {
            uuid,
            start: Seqno(start),
        }));
        let body = ResponseBody::FailoverLog(log[..].into());
        self.driven.feed(&response(
            Opcode::STREAM_REQUEST,
            Status::SUCCESS,
            self.opaque,
            body,
        ));
        self.recv()
    }

    pub fn roll_back(&mut self, to: u64) -> String {
        let body = ResponseBody::Rollback(Seqno(to));
        self.driven.feed(&response(
            Opcode::STREAM_REQUEST,
            Status::ROLLBACK,
            self.opaque,
            body,
        ));
        self.recv()
    }

    /// Returns a source with a live stream, whose only branch is 0xa.
    pub fn streaming_as(node: &'a Node, config: ConsumerConfig, flags: StreamFlags) -> Self {
        let mut source = Self::new(node, config);
        source.add(flags);
        assert!(source.accept(&[(0xa, 0)]).starts_with("ADD_STREAM SUCCESS"));
        source
    }

    /// Each message goes to the store as it comes, whole snapshot or not.
    pub fn streaming(node: &'a Node) -> Self {
        Self::streaming_as(
            node,
            ConsumerConfig::new("b").batch_bytes(1),
            StreamFlags::empty(),
        )
    }

    /// Sends one mutation for each seqno, each to its own key.
    pub fn mutations(&mut self, seqnos: impl IntoIterator<Item = u64>) -> String {
        seqnos
            .into_iter()
            .for_each(|seqno| self.put(mutation(seqno, &format!("k{seqno}"))));
        self.recv()
    }
}
