//! A connection from a producer to a consumer, with a controller that can speak to either end.

use std::task::Poll;
use std::time::{Duration, Instant};

use seqfeed::dcp::wire::{Decoder, Frame, Opcode, Request, Response, Status};
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Producer, ProducerConfig, StreamFailure,
};
use seqfeed::{Engine, PartitionId, RoleError, StoreError};

use super::Dice;
use super::bell::Bell;
use super::invariant::{broken, check};
use super::report::{Path, Report, trace};
use super::tap::{Tap, is_fatal};

/// The opaque of the controller's own requests, whose replies go no further.
const CONTROLLER: u32 = 0xc0de_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Follow,
    TakeOver,
}

/// The parts of a link that run by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Producer,
    Consumer,
    ToProducer,
    ToConsumer,
    Controller,
}

impl Part {
    pub const ALL: [Self; 5] = [
        Self::Producer,
        Self::Consumer,
        Self::ToProducer,
        Self::ToConsumer,
        Self::Controller,
    ];
}

pub(super) struct Link {
    producer: Producer,
    consumer: Consumer,
    producer_bell: Bell,
    consumer_bell: Bell,
    to_producer: Vec<u8>,
    to_consumer: Vec<u8>,
    /// Where in `to_producer` the first frame ends on which the producer must disconnect.
    fatal_at: Option<usize>,
    /// Streams that the controller has yet to close at the producer.
    closing: Vec<PartitionId>,
    /// Each partition's stream, as far as the consumer's events have told.
    pub streams: Vec<Option<Purpose>>,
    /// For each partition, whether a guard has refused its last stream for want of consent.
    pub needs_consent: Vec<bool>,
    pub tap: Tap,
}

pub(super) fn each_frame(mut bytes: &[u8], mut visit: impl FnMut(&Frame<'_>)) {
    let mut decoder = Decoder::new();
    while let Some(frame) = decoder.next(&mut bytes).expect("an end sends only frames") {
        visit(&frame);
    }
    assert!(!decoder.is_mid_frame(), "an end sends only whole frames");
}

pub(super) fn describe(frame: &Frame<'_>, has_collections: bool) -> String {
    match (
        Request::parse(frame, has_collections),
        Response::parse(frame),
    ) {
        (Ok(request), _) => format!("p{} #{} {:?}", request.vbucket, frame.opaque, request.body),
        (_, response) => format!("{response:?}"),
    }
}

impl Link {
    pub fn connect(source: &Engine, replica: &Engine, name: &str, dice: &mut Dice<'_>) -> Self {
        let window_bytes = dice.pick(&[1, 200, 1000, 4000, 1 << 20, 1 << 20]);
        let config = ConsumerConfig::new(name)
            .window_bytes(window_bytes)
            .batch_bytes(dice.pick(&[1, 400, u32::MAX]))
            .noop_interval(Some(Duration::from_secs(dice.pick(&[1, 20]))))
            .idle_timeout(Duration::from_secs(dice.pick(&[40, 360])))
            .v7_statuses(dice.one_in(4));
        Self {
            producer: Producer::new(source, ProducerConfig::new()).expect("the engine is open"),
            consumer: Consumer::connect(replica, config).expect("the settings are in range"),
            producer_bell: Bell::new(),
            consumer_bell: Bell::new(),
            to_producer: Vec::new(),
            to_consumer: Vec::new(),
            fatal_at: None,
            closing: Vec::new(),
            streams: vec![None; source.partition_count().into()],
            needs_consent: vec![false; source.partition_count().into()],
            tap: Tap::new(window_bytes, true),
        }
    }

    pub fn is_ready(&self, part: Part) -> bool {
        match part {
            Part::Producer => self.producer_bell.has_rung(),
            Part::Consumer => self.consumer_bell.has_rung(),
            Part::ToProducer => !self.to_producer.is_empty(),
            Part::ToConsumer => !self.to_consumer.is_empty(),
            Part::Controller => !self.closing.is_empty(),
        }
    }

    pub fn ring_if_due(&self, now: Instant) {
        if self.producer.deadline().is_some_and(|at| at <= now) {
            self.producer_bell.ring();
        }
        if self.consumer.deadline().is_some_and(|at| at <= now) {
            self.consumer_bell.ring();
        }
    }

    /// Returns whether the part did anything.
    pub fn run(
        &mut self,
        part: Part,
        now: Instant,
        dice: &mut Dice<'_>,
        report: &mut Report,
    ) -> Result<bool, Disconnect> {
        let mut some_of = |bytes: &[u8]| match dice.one_in(3) {
            true => 1 + dice.below(bytes.len()),
            false => bytes.len(),
        };
        match part {
            Part::Producer => return self.poll_producer(now, report),
            Part::Consumer => return self.poll_consumer(now, report),
            Part::ToProducer => {
                self.deliver_to_producer(some_of(&self.to_producer), now, report)?
            }
            Part::ToConsumer => {
                let bytes = self.to_consumer.drain(..some_of(&self.to_consumer));
                trace!(report, "  {} bytes", bytes.len());
                self.consumer_bell.ring();
                self.consumer.receive(bytes.as_slice(), now)?;
            }
            Part::Controller => {
                let close =
                    Frame::request(Opcode::CLOSE_STREAM, self.closing.remove(0), CONTROLLER);
                self.producer_bell.ring();
                self.producer.receive_frame(&close, now)?;
            }
        }
        Ok(true)
    }

    fn deliver_to_producer(
        &mut self,
        len: usize,
        now: Instant,
        report: &mut Report,
    ) -> Result<(), Disconnect> {
        trace!(report, "  {len} bytes");
        self.producer_bell.ring();
        let outcome = self
            .producer
            .receive(self.to_producer.drain(..len).as_slice(), now);
        let is_fatal = self.fatal_at.is_some_and(|end| end <= len);
        check!(
            SyncWrites,
            is_fatal == matches!(outcome, Err(Disconnect::Refused { .. })),
            "a producer gave {outcome:?}; a synchronous step was refused: {is_fatal}"
        );
        report.count_if(Path::FatalRefusal, is_fatal);
        self.fatal_at = self.fatal_at.map(|end| end.saturating_sub(len));
        outcome
    }

    fn poll_producer(&mut self, now: Instant, report: &mut Report) -> Result<bool, Disconnect> {
        let mut out = Vec::new();
        let polled =
            (self.producer).poll_transmit(&mut self.producer_bell.answer(), now, &mut out)?;
        while let Some(event) = self.producer.next_event() {
            trace!(report, "  {event:?}");
        }
        each_frame(&out, |frame| {
            trace!(report, "  {}", describe(frame, true));
            if frame.opaque != CONTROLLER {
                self.tap.on_producer_frame(frame, report);
                frame.encode(&mut self.to_consumer).expect("it was a frame");
            }
        });
        if polled.is_ready() {
            self.producer_bell.ring();
        }
        Ok(polled.is_ready())
    }

    fn poll_consumer(&mut self, now: Instant, report: &mut Report) -> Result<bool, Disconnect> {
        let mut out = Vec::new();
        let polled =
            (self.consumer).poll_transmit(&mut self.consumer_bell.answer(), now, &mut out)?;
        let mut had_events = false;
        while let Some(event) = self.consumer.next_event() {
            trace!(report, "  {event:?}");
            self.on_event(event, report);
            had_events = true;
        }
        each_frame(&out, |frame| {
            trace!(report, "  {}", describe(frame, true));
            if frame.opaque != CONTROLLER {
                self.tap.on_consumer_frame(frame, report);
                self.send_to_producer(frame);
            }
        });
        if polled == Poll::Ready(()) {
            self.consumer_bell.ring();
        }
        Ok(polled.is_ready() || had_events)
    }

    fn send_to_producer(&mut self, frame: &Frame<'_>) {
        frame.encode(&mut self.to_producer).expect("it is small");
        if is_fatal(frame) {
            self.fatal_at.get_or_insert(self.to_producer.len());
        }
    }

    fn on_event(&mut self, event: ConsumerEvent, report: &mut Report) {
        match event {
            ConsumerEvent::RollingBack { .. } => report.count(Path::ReplicaRollback),
            ConsumerEvent::StreamEnded { partition, .. } => {
                self.streams[usize::from(partition)] = None
            }
            ConsumerEvent::StreamFailed {
                partition, cause, ..
            } => {
                self.streams[usize::from(partition)] = None;
                self.tap.on_give_up(partition);
                match cause {
                    // The controller's close overtook the request of the stream that it was for.
                    StreamFailure::Refused(Status::KEY_EEXISTS) => self.closing.push(partition),
                    StreamFailure::Refused(
                        Status::NOT_MY_VBUCKET | Status::ETMPFAIL | Status::ERANGE,
                    )
                    | StreamFailure::NotAReplica => {}
                    StreamFailure::Guard(
                        RoleError::StaleSource
                        | RoleError::Unrelated
                        | RoleError::DurableWrites
                        | RoleError::NotReplaced
                        | RoleError::SourceBehind,
                    ) => {
                        report.count(Path::SourceRefused);
                        self.needs_consent[usize::from(partition)] = true;
                    }
                    // One of the two changed its role while the stream was starting.
                    StreamFailure::Guard(RoleError::Changed) => {}
                    StreamFailure::Store(StoreError::Failed(_)) => report.count(Path::StoreFailure),
                    other => broken!(Snapshots, "a replica's stream failed: {other}"),
                }
            }
            _ => {}
        }
    }

    /// The consumer must have no live stream for the partition, and must have been polled.
    pub fn add(&mut self, partition: PartitionId, purpose: Purpose) -> Result<(), StreamFailure> {
        self.consumer_bell.ring();
        match purpose {
            Purpose::Follow => self.consumer.add_stream(partition)?,
            Purpose::TakeOver => {
                self.tap.on_give_up(partition);
                self.consumer.take_over(partition)?;
            }
        }
        self.tap.on_add(partition);
        self.streams[usize::from(partition)] = Some(purpose);
        Ok(())
    }

    pub fn close(&mut self, partition: PartitionId) {
        self.consumer.close_stream(partition);
        self.on_close(partition);
    }

    /// As a cluster manager does it: at the consumer now, and at the producer some time later.
    pub fn close_from_outside(&mut self, partition: PartitionId, now: Instant) {
        let close = Frame::request(Opcode::CLOSE_STREAM, partition, CONTROLLER);
        let taken = self.consumer.receive_frame(&close, now);
        taken.expect("the link is up");
        self.closing.push(partition);
        self.on_close(partition);
    }

    fn on_close(&mut self, partition: PartitionId) {
        self.consumer_bell.ring();
        self.tap.on_give_up(partition);
        self.streams[usize::from(partition)] = None;
    }

    /// Refuses a message in the consumer's place, as another kind of consumer might.
    pub fn forge_refusal(&mut self, dice: &mut Dice<'_>) {
        let opcode = dice.pick(&[
            Opcode::MUTATION,
            Opcode::PREPARE,
            Opcode::COMMIT,
            Opcode::ABORT,
        ]);
        let status = dice.pick(&[Status::KEY_ENOENT, Status::ETMPFAIL, Status::ENOMEM]);
        if let Some(opaque) = self.tap.newest_opaque() {
            self.send_to_producer(&Frame::response(opcode, status, opaque));
        }
    }
}
