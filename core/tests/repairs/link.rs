//! A DCP connection between two feeds, which the test's thread drives, watches and can tamper with.

use std::task::{Context, Waker};
use std::time::Instant;

use seqfeed::dcp::wire::{Body, DcpRequest, Decoder, Frame, Opcode, Status};
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Producer, ProducerConfig, StreamFailure,
};
use seqfeed::stores::map::Feed;
use seqfeed::{Engine, Seqno};

use crate::node::until;

pub struct Link<'a> {
    engines: [&'a Engine; 2],
    producer: Producer,
    consumer: Consumer,
    /// Whether the source seems to know none of our own controls.
    pub is_stock: bool,
    /// Whether the source seems not to know the repair request.
    pub refuses_repairs: bool,
    /// Changes the value of each repair reply.
    pub tamper: fn(&mut Vec<u8>),
    /// The consumer's frames that the producer has yet to get.
    unsent: Vec<u8>,
    pub received_bytes: usize,
    pub repair_requests: usize,
    /// The start of each stream request.
    pub starts: Vec<Seqno>,
    pub rollbacks: Vec<Seqno>,
    pub failures: Vec<StreamFailure>,
    /// The last seqno ack that the source has been given.
    pub acked: Seqno,
}

fn each_frame(mut bytes: &[u8], mut visit: impl FnMut(Frame<'_>)) {
    let mut decoder = Decoder::new();
    while let Some(frame) = decoder.next(&mut bytes).unwrap() {
        visit(frame);
    }
}

impl<'a> Link<'a> {
    pub fn new(source: &'a Feed, replica: &'a Feed) -> Self {
        Self::between(source.engine(), replica.engine(), "b")
    }

    pub fn between(source: &'a Engine, replica: &'a Engine, name: &str) -> Self {
        let mut consumer = Consumer::connect(replica, ConsumerConfig::new(name)).unwrap();
        consumer.add_stream(0).unwrap();
        Self {
            engines: [source, replica],
            producer: Producer::new(source, ProducerConfig::new()).unwrap(),
            consumer,
            is_stock: false,
            refuses_repairs: false,
            tamper: |_| {},
            unsent: Vec::new(),
            received_bytes: 0,
            repair_requests: 0,
            starts: Vec::new(),
            rollbacks: Vec::new(),
            failures: Vec::new(),
            acked: Seqno::ZERO,
        }
    }

    /// The source has not seen the consumer's last frames when this returns.
    pub fn run_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) {
        until(|| {
            self.poll_producer().unwrap();
            self.poll_consumer();
            is_done(self)
        });
    }

    /// Runs until the source closes the connection.
    pub fn run_to_disconnect(&mut self) -> Disconnect {
        let mut result = Ok(());
        until(|| {
            result = self.poll_producer();
            self.poll_consumer();
            result.is_err()
        });
        result.unwrap_err()
    }

    /// Runs until the replica durably has all that its source has.
    pub fn converge(&mut self) {
        self.run_until(|link| {
            let [source, replica] = link.engines.map(|e| e.partition(0).unwrap().info());
            source.failover_log == replica.failover_log
                && source.high_seqno == replica.durable_seqno
                && replica.is_whole()
        });
    }

    /// Whether the replica has asked for everything again.
    pub fn has_started_over(&self) -> bool {
        self.starts.contains(&Seqno::ZERO)
    }

    /// Gives the source the consumer's last frames. The consumer does not act on the answers yet.
    pub fn poll_producer(&mut self) -> Result<(), Disconnect> {
        let (mut context, now) = (Context::from_waker(Waker::noop()), Instant::now());
        each_frame(&std::mem::take(&mut self.unsent), |frame| {
            if let Ok(Body::SeqnoAck(seqno)) = DcpRequest::parse(&frame, true).map(|r| r.body) {
                self.acked = seqno;
            }
            let is_unknown = match frame.opcode {
                Opcode::CONTROL => self.is_stock && frame.key.starts_with(b"seqfeed_"),
                opcode => opcode == Opcode::REPAIR && self.refuses_repairs,
            };
            let refusal = Frame::response(frame.opcode, Status::UNKNOWN_COMMAND, frame.opaque);
            match is_unknown {
                true => self.consumer.receive_frame(&refusal, now).unwrap(),
                false => self.producer.receive_frame(&frame, now).unwrap(),
            }
        });
        let mut bytes = Vec::new();
        let sent = self.producer.poll_transmit(&mut context, now, &mut bytes);
        self.received_bytes += bytes.len();
        each_frame(&bytes, |frame| {
            let mut value = frame.value.to_vec();
            if frame.opcode == Opcode::REPAIR {
                (self.tamper)(&mut value);
            }
            let value = &value[..];
            let frame = Frame { value, ..frame };
            self.consumer.receive_frame(&frame, now).unwrap();
        });
        _ = sent?;
        Ok(())
    }

    fn poll_consumer(&mut self) {
        let (mut context, now) = (Context::from_waker(Waker::noop()), Instant::now());
        let sent = (self.consumer).poll_transmit(&mut context, now, &mut self.unsent);
        _ = sent.map(Result::unwrap);
        each_frame(&self.unsent, |frame| {
            match DcpRequest::parse(&frame, true).map(|request| request.body) {
                Ok(Body::StreamRequest(request)) => self.starts.push(request.start),
                Ok(Body::Repair(_)) => self.repair_requests += 1,
                _ => {}
            }
        });
        while let Some(event) = self.consumer.next_event() {
            match event {
                ConsumerEvent::RollingBack { bound, .. } => self.rollbacks.push(bound),
                ConsumerEvent::StreamFailed { cause, .. } => {
                    if matches!(cause, StreamFailure::StaleKeys) {
                        self.consumer.add_stream(0).unwrap();
                    }
                    self.failures.push(cause);
                }
                _ => {}
            }
        }
    }
}
