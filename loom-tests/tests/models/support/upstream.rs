//! A scripted active copy, which drives a real DCP consumer and records what that sends.

use std::task::{Context, Poll, Waker};
use std::time::Instant;

use seqfeed_loom::dcp::wire::{
    Body, DcpDocument, DcpRequest, DcpResponse, Frame, FrameKind, Marker, MarkerFlags,
    ResponseBody, Status,
};
use seqfeed_loom::dcp::{Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Features};
use seqfeed_loom::{Background, Branch, DurabilityLevel, Seqno};

use super::wire::{encode_request, for_each_frame};
use super::{Host, Row, block_on, work_until_idle};

const FAILOVER_LOG: &[Branch] = &[Branch {
    uuid: 7,
    start: Seqno::ZERO,
}];

/// One small snapshot fits in this, and takes enough of it to be acknowledged at once.
const WINDOW_BYTES: u32 = 256;

pub struct Upstream {
    consumer: Consumer,
    /// The consumer's clock stands still, so that no buffer ack falls due.
    now: Instant,
    /// The opaque of the consumer's stream request.
    pub stream: Option<u32>,
    /// The consumer's last seqno ack.
    pub acked: Option<Seqno>,
    /// The credit of the stream's messages, less what buffer acks have returned.
    pub unacked_bytes: u32,
    /// The consumer's last event.
    pub event: Option<ConsumerEvent>,
}

impl Upstream {
    /// Creates a consumer that has added partition 0, and has yet to be polled.
    pub fn connect(host: &Host) -> Self {
        let config = ConsumerConfig::new("replica")
            .features(Features::NONE)
            .noop_interval(None)
            .window_bytes(WINDOW_BYTES);
        let mut consumer = Consumer::connect(&host.engine, config).unwrap();
        consumer.add_stream(0).unwrap();
        Self {
            consumer,
            now: Instant::now(),
            stream: None,
            acked: None,
            unacked_bytes: 0,
            event: None,
        }
    }

    /// Creates a consumer and starts its stream, doing the engine's work on this thread.
    pub fn streaming(host: &Host, background: &mut Background) -> Self {
        let mut this = Self::connect(host);
        // One job reads the replica's position, and the next saves the failover log.
        for _ in 0..2 {
            this.read_until_idle();
            work_until_idle(background);
        }
        this.read_until_idle();
        let event = this.event.take();
        assert!(matches!(event, Some(ConsumerEvent::StreamStarted { .. })));
        this
    }

    /// Sends a snapshot of one prepare, and has the consumer pass it to the engine.
    pub fn send_prepare(&mut self, row: &Row, level: DurabilityLevel) {
        let marker = Body::Marker(Marker {
            start: row.seqno,
            end: row.seqno,
            flags: MarkerFlags::MEMORY,
            ..Marker::default()
        });
        let document = DcpDocument {
            seqno: row.seqno,
            cas: 1,
            key: &row.key,
            value: &row.value,
            ..DcpDocument::default()
        };
        let prepare = Body::Prepare {
            document,
            deleted: false,
            level,
        };
        for body in [marker, prepare] {
            let bytes = encode_request(self.stream.unwrap(), body);
            self.unacked_bytes += body.opcode().credit(bytes.len());
            self.consumer.receive(&bytes, self.now).unwrap();
        }
        self.read_until_idle();
    }

    /// Blocks until `found` returns a value, or the consumer disconnects.
    pub fn wait_for<T>(&mut self, found: impl Fn(&Self) -> Option<T>) -> Result<T, Disconnect> {
        block_on(|task| {
            self.drive(task)?;
            found(self).map(Ok).map_or(Poll::Pending, Poll::Ready)
        })
    }

    fn read_until_idle(&mut self) {
        self.drive(&mut Context::from_waker(Waker::noop())).unwrap();
    }

    /// Polls the consumer until it is pending.
    fn drive(&mut self, task: &mut Context<'_>) -> Result<(), Disconnect> {
        let mut bytes = Vec::new();
        while (self.consumer.poll_transmit(task, self.now, &mut bytes)?).is_ready() {
            for_each_frame(&std::mem::take(&mut bytes), |frame| {
                self.handle_frame(frame)
            });
        }
        while let Some(event) = self.consumer.next_event() {
            self.event = Some(event);
        }
        Ok(())
    }

    /// Grants every request that a Couchbase producer would.
    fn handle_frame(&mut self, frame: &Frame<'_>) {
        // A refusal comes with an event, which has the details.
        if let FrameKind::Response { .. } = frame.kind {
            return;
        }
        let mut response = DcpResponse::empty(frame.opcode, Status::SUCCESS, frame.opaque);
        match DcpRequest::parse(frame, false).unwrap().body {
            Body::Control(control) if control.name == b"seqfeed_reports" => {
                response.status = Status::EINVAL;
            }
            Body::Open(_) | Body::Control(_) => {}
            Body::StreamRequest(_) => {
                self.stream = Some(frame.opaque);
                response.body = ResponseBody::FailoverLog(FAILOVER_LOG.into());
            }
            Body::SeqnoAck(seqno) => self.acked = Some(seqno),
            Body::BufferAck { bytes } => self.unacked_bytes -= bytes,
            other => panic!("unexpected {other:?}"),
        }
        let mut bytes = Vec::new();
        response.encode(&mut bytes).unwrap();
        self.consumer.receive(&bytes, self.now).unwrap();
    }
}
