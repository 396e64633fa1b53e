//! Plays the replica to a real producer.

use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use seqfeed_loom::Seqno;
use seqfeed_loom::dcp::wire::{
    Body, Control, Frame, Kind, MarkerFlags, Opcode, Open, OpenFlags, Request, Status, StreamFlags,
    StreamRequest,
};
use seqfeed_loom::dcp::{Disconnect, Features, Producer, ProducerConfig};

use super::wire::{encode_request, for_each_frame};
use super::{Host, Message, block_on};

const OPAQUE: u32 = 1;

pub struct Downstream {
    producer: Producer,
    /// The stream so far, without its markers.
    pub received: Vec<Message>,
}

impl Downstream {
    /// Its name in a topology.
    pub const NODE: &str = "replica";

    /// Opens a producer, asks it for partition 0 from the start, and takes what it has.
    pub fn connect(host: &Host, flags: StreamFlags) -> Self {
        let mut this = Self::open(host);
        this.request(flags);
        this
    }

    /// As `connect`, for a replica of our own that has all of the source's history.
    pub fn connect_with_reports(host: &Host) -> Self {
        let mut this = Self::open(host);
        this.send(Body::Control(Control {
            name: b"seqfeed_reports",
            setting: b"true",
        }));
        this.send(Body::Report {
            address: b"",
            report: &host.engine.report(0).to_bytes(),
        });
        this.request(StreamFlags::empty());
        this
    }

    fn open(host: &Host) -> Self {
        let config = ProducerConfig::new().features(Features::NONE);
        let mut this = Self {
            producer: Producer::new(&host.engine, config).unwrap(),
            received: Vec::new(),
        };
        this.send(Body::Open(Open {
            flags: OpenFlags::PRODUCER,
            name: b"model",
            ..Open::default()
        }));
        for (name, setting) in [
            ("enable_sync_writes", "true"),
            ("consumer_name", Self::NODE),
        ] {
            let (name, setting) = (name.as_bytes(), setting.as_bytes());
            this.send(Body::Control(Control { name, setting }));
        }
        this
    }

    fn request(&mut self, flags: StreamFlags) {
        self.send(Body::StreamRequest(StreamRequest {
            flags,
            end: Seqno::MAX,
            ..StreamRequest::default()
        }));
        self.read_until_idle();
    }

    pub fn send(&mut self, body: Body<'_>) {
        let bytes = encode_request(OPAQUE, body);
        self.producer.receive(&bytes, Instant::now()).unwrap();
    }

    /// Answers the producer's last `opcode` with success.
    pub fn accept(&mut self, opcode: Opcode) {
        let answer = Frame::response(opcode, Status::SUCCESS, OPAQUE);
        self.producer
            .receive_frame(&answer, Instant::now())
            .unwrap();
    }

    pub fn read_until_idle(&mut self) {
        while let Poll::Ready(read) = self.poll(&mut Context::from_waker(Waker::noop())) {
            read.unwrap();
        }
    }

    /// Blocks until it has received `message`.
    pub fn read_through(&mut self, message: &Message) {
        while !self.received.contains(message) {
            block_on(|task| self.poll(task)).unwrap();
        }
    }

    /// Blocks until the producer hangs up.
    pub fn read_to_disconnect(&mut self) -> Disconnect {
        loop {
            if let Err(reason) = block_on(|task| self.poll(task)) {
                return reason;
            }
        }
    }

    fn poll(&mut self, task: &mut Context<'_>) -> Poll<Result<(), Disconnect>> {
        let mut bytes = Vec::new();
        ready!(
            self.producer
                .poll_transmit(task, Instant::now(), &mut bytes)
        )?;
        for_each_frame(&bytes, |frame| self.take(frame));
        Poll::Ready(Ok(()))
    }

    fn take(&mut self, frame: &Frame<'_>) {
        if let Kind::Response { status } = frame.kind {
            return assert_eq!(status, Status::SUCCESS, "{frame:?}");
        }
        match Request::parse(frame, false).unwrap().body {
            Body::Marker(marker) if marker.flags.contains(MarkerFlags::ACK) => {
                self.accept(frame.opcode);
            }
            Body::Marker(_) => {}
            body => self.received.push(body.into()),
        }
    }
}
