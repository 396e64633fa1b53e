//! A scripted replica, which drives a real DCP producer and records what that sends.

use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use seqfeed_loom::Seqno;
use seqfeed_loom::dcp::wire::{
    Body, Control, DcpRequest, Frame, FrameKind, MarkerFlags, Opcode, OpenFlags, OpenRequest,
    Status, StreamFlags, StreamRequest,
};
use seqfeed_loom::dcp::{Disconnect, Features, Producer, ProducerConfig};

use super::wire::{encode_request, for_each_frame};
use super::{Host, Message, block_on};

const OPAQUE: u32 = 1;
/// A topology whose second node is the `Downstream`.
pub const WITH_A_REPLICA: &[&str] = &["active", "replica"];

pub struct Downstream {
    producer: Producer,
    /// The messages of the stream so far, without its snapshot markers.
    pub received: Vec<Message>,
    /// Whether the window has room for only one message, which is acknowledged when it arrives.
    has_tiny_window: bool,
}

impl Downstream {
    /// Opens a producer, asks it for partition 0 from the start, and takes what it has.
    pub fn connect(host: &Host, flags: StreamFlags) -> Self {
        let mut this = Self::open(host);
        this.request(flags);
        this
    }

    pub fn replica(host: &Host) -> Self {
        Self::connect(host, StreamFlags::empty())
    }

    /// Connects as a seqfeed replica that takes reports and has all of the source's history.
    pub fn connect_with_reports(host: &Host) -> Self {
        let mut this = Self::open(host);
        this.control("seqfeed_reports", "true");
        this.send(Body::Report {
            address: b"",
            report: &host.engine.report(0).to_bytes(),
        });
        this.request(StreamFlags::empty());
        this
    }

    /// Connects with a window of one byte, so that each message must wait for the last one's credit.
    pub fn connect_with_tiny_window(host: &Host) -> Self {
        let mut this = Self::open(host);
        this.control("connection_buffer_size", "1");
        this.request(StreamFlags::empty());
        this.has_tiny_window = true;
        this
    }

    /// Connects as a peer that is no replica, and so is told nothing of a change that it cannot take.
    pub fn subscriber(host: &Host) -> Self {
        let mut this = Self::open_plain(host);
        this.request(StreamFlags::empty());
        this
    }

    fn open(host: &Host) -> Self {
        let mut this = Self::open_plain(host);
        this.control("enable_sync_writes", "true");
        this.control("consumer_name", WITH_A_REPLICA[1]);
        this
    }

    fn open_plain(host: &Host) -> Self {
        let config = ProducerConfig::new().features(Features::NONE);
        let mut this = Self {
            producer: Producer::new(&host.engine, config).unwrap(),
            received: Vec::new(),
            has_tiny_window: false,
        };
        this.send(Body::Open(OpenRequest {
            flags: OpenFlags::PRODUCER,
            name: b"model",
            ..OpenRequest::default()
        }));
        this
    }

    fn control(&mut self, name: &str, setting: &str) {
        let (name, setting) = (name.as_bytes(), setting.as_bytes());
        self.send(Body::Control(Control { name, setting }));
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
        let response = Frame::response(opcode, Status::SUCCESS, OPAQUE);
        let now = Instant::now();
        self.producer.receive_frame(&response, now).unwrap();
    }

    pub fn read_until_idle(&mut self) {
        while let Poll::Ready(read) = self.poll(&mut Context::from_waker(Waker::noop())) {
            read.unwrap();
        }
    }

    /// Blocks until `message` has arrived.
    pub fn read_through(&mut self, message: &Message) {
        while !self.received.contains(message) {
            block_on(|task| self.poll(task)).unwrap();
        }
    }

    /// Blocks until the producer disconnects.
    pub fn read_to_disconnect(&mut self) -> Disconnect {
        loop {
            if let Err(reason) = block_on(|task| self.poll(task)) {
                return reason;
            }
        }
    }

    fn poll(&mut self, task: &mut Context<'_>) -> Poll<Result<(), Disconnect>> {
        let (now, mut bytes) = (Instant::now(), Vec::new());
        ready!(self.producer.poll_transmit(task, now, &mut bytes))?;
        let mut frames = 0;
        for_each_frame(&bytes, |frame| {
            self.handle_frame(frame);
            frames += 1;
        });
        if self.has_tiny_window {
            assert_eq!(frames, 1, "the producer overran the window");
            let bytes = bytes.len() as u32;
            self.send(Body::BufferAck { bytes });
        }
        Poll::Ready(Ok(()))
    }

    fn handle_frame(&mut self, frame: &Frame<'_>) {
        if let FrameKind::Response { status } = frame.kind {
            return assert_eq!(status, Status::SUCCESS, "{frame:?}");
        }
        match DcpRequest::parse(frame, false).unwrap().body {
            Body::Marker(marker) if marker.flags.contains(MarkerFlags::ACK) => {
                self.accept(frame.opcode);
            }
            Body::Marker(_) => {}
            body => self.received.push(body.into()),
        }
    }
}
