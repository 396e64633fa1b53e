//! One DCP connection from a producer to a consumer, with a byte buffer in each direction. A
//! controller stands for a cluster manager, and can close a stream at either end. The `network`
//! module owns the links.

use std::time::{Duration, Instant};

use seqfeed::dcp::wire::{DcpRequest, DcpResponse, Decoder, Frame, Opcode, Status};
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Producer, ProducerConfig, StreamFailure,
};
use seqfeed::{Engine, PartitionId, RoleError, StoreError};

use super::SimRng;
use super::checker::{ProtocolChecker, is_fatal};
use super::invariant::{broken, check};
use super::tracer::{RarePath, Tracer, trace};
use super::waker::SimWaker;

/// The opaque of the controller's requests. Replies to them are not forwarded.
const CONTROLLER: u32 = 0xc0de_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StreamKind {
    Follow,
    TakeOver,
}

/// The parts of a link that are scheduled separately. `ToProducer` and `ToConsumer` deliver bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkTask {
    Producer,
    Consumer,
    ToProducer,
    ToConsumer,
    Controller,
}

impl LinkTask {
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
    producer_waker: SimWaker,
    consumer_waker: SimWaker,
    to_producer: Vec<u8>,
    to_consumer: Vec<u8>,
    /// The offset in `to_producer` of the end of the first frame that must disconnect the producer.
    fatal_at: Option<usize>,
    /// Streams that the controller has yet to close at the producer.
    closing: Vec<PartitionId>,
    /// Each partition's stream, according to the consumer's events so far.
    pub streams: Vec<Option<StreamKind>>,
    /// For each partition, whether its last stream was refused because no loss had been accepted.
    pub needs_consent: Vec<bool>,
    /// For each partition, whether its last takeover was refused with `ETMPFAIL`.
    pub takeover_must_wait: Vec<bool>,
    pub checker: ProtocolChecker,
}

pub(super) fn each_frame(mut bytes: &[u8], mut visit: impl FnMut(&Frame<'_>)) {
    let mut decoder = Decoder::new();
    while let Some(frame) = decoder.next(&mut bytes).expect("an end sends only frames") {
        visit(&frame);
    }
    assert!(!decoder.is_mid_frame(), "an end sends only whole frames");
}

pub(super) fn describe(frame: &Frame<'_>, has_collections: bool) -> String {
    match DcpRequest::parse(frame, has_collections) {
        Ok(request) => format!("p{} #{} {:?}", request.vbucket, frame.opaque, request.body),
        Err(_) => format!("{:?}", DcpResponse::parse(frame)),
    }
}

impl Link {
    pub fn connect(source: &Engine, replica: &Engine, name: &str, rng: &mut SimRng<'_>) -> Self {
        let window_bytes = rng.pick(&[1, 200, 1000, 4000, 1 << 20, 1 << 20]);
        let config = ConsumerConfig::new(name)
            .window_bytes(window_bytes)
            .batch_bytes(rng.pick(&[1, 400, u32::MAX]))
            .noop_interval(Some(Duration::from_secs(rng.pick(&[1, 20]))))
            .idle_timeout(Duration::from_secs(rng.pick(&[40, 360])))
            .v7_statuses(rng.one_in(4));
        Self {
            producer: Producer::new(source, ProducerConfig::new()).expect("the engine is open"),
            consumer: Consumer::connect(replica, config).expect("the settings are in range"),
            producer_waker: SimWaker::new(),
            consumer_waker: SimWaker::new(),
            to_producer: Vec::new(),
            to_consumer: Vec::new(),
            fatal_at: None,
            closing: Vec::new(),
            streams: vec![None; source.partition_count().into()],
            needs_consent: vec![false; source.partition_count().into()],
            takeover_must_wait: vec![false; source.partition_count().into()],
            checker: ProtocolChecker::new(window_bytes, true),
        }
    }

    pub fn is_ready(&self, task: LinkTask) -> bool {
        match task {
            LinkTask::Producer => self.producer_waker.is_woken(),
            LinkTask::Consumer => self.consumer_waker.is_woken(),
            LinkTask::ToProducer => !self.to_producer.is_empty(),
            LinkTask::ToConsumer => !self.to_consumer.is_empty(),
            LinkTask::Controller => !self.closing.is_empty(),
        }
    }

    pub fn wake_if_due(&self, now: Instant) {
        if self.producer.deadline().is_some_and(|at| at <= now) {
            self.producer_waker.wake();
        }
        if self.consumer.deadline().is_some_and(|at| at <= now) {
            self.consumer_waker.wake();
        }
    }

    /// Returns whether the task did anything.
    pub fn run(
        &mut self,
        task: LinkTask,
        now: Instant,
        rng: &mut SimRng<'_>,
        tracer: &mut Tracer,
    ) -> Result<bool, Disconnect> {
        let mut some_of = |bytes: &[u8]| match rng.one_in(3) {
            true => 1 + rng.below(bytes.len()),
            false => bytes.len(),
        };
        match task {
            LinkTask::Producer => return self.poll_producer(now, tracer),
            LinkTask::Consumer => return self.poll_consumer(now, tracer),
            LinkTask::ToProducer => {
                self.deliver_to_producer(some_of(&self.to_producer), now, tracer)?
            }
            LinkTask::ToConsumer => {
                let bytes = self.to_consumer.drain(..some_of(&self.to_consumer));
                trace!(tracer, "  {} bytes", bytes.len());
                self.consumer_waker.wake();
                self.consumer.receive(bytes.as_slice(), now)?;
            }
            LinkTask::Controller => {
                let close =
                    Frame::request(Opcode::CLOSE_STREAM, self.closing.remove(0), CONTROLLER);
                self.producer_waker.wake();
                self.producer.receive_frame(&close, now)?;
            }
        }
        Ok(true)
    }

    fn deliver_to_producer(
        &mut self,
        len: usize,
        now: Instant,
        tracer: &mut Tracer,
    ) -> Result<(), Disconnect> {
        trace!(tracer, "  {len} bytes");
        self.producer_waker.wake();
        let outcome = self.producer.receive(&self.to_producer[..len], now);
        self.to_producer.drain(..len);
        let is_fatal = self.fatal_at.is_some_and(|end| end <= len);
        check!(
            SyncWrites,
            is_fatal == matches!(outcome, Err(Disconnect::Refused { .. })),
            "a producer gave {outcome:?}; a synchronous step was refused: {is_fatal}"
        );
        tracer.count_if(RarePath::FatalRefusal, is_fatal);
        self.fatal_at = self.fatal_at.map(|end| end.saturating_sub(len));
        outcome
    }

    fn poll_producer(&mut self, now: Instant, tracer: &mut Tracer) -> Result<bool, Disconnect> {
        let mut out = Vec::new();
        let polled =
            (self.producer).poll_transmit(&mut self.producer_waker.begin_poll(), now, &mut out)?;
        while let Some(event) = self.producer.next_event() {
            trace!(tracer, "  {event:?}");
        }
        each_frame(&out, |frame| {
            trace!(tracer, "  {}", describe(frame, true));
            if frame.opaque != CONTROLLER {
                self.checker.on_producer_frame(frame, tracer);
                frame.encode(&mut self.to_consumer).expect("it was a frame");
            }
        });
        if polled.is_ready() {
            self.producer_waker.wake();
        }
        Ok(polled.is_ready())
    }

    fn poll_consumer(&mut self, now: Instant, tracer: &mut Tracer) -> Result<bool, Disconnect> {
        let mut out = Vec::new();
        let polled =
            (self.consumer).poll_transmit(&mut self.consumer_waker.begin_poll(), now, &mut out)?;
        let mut had_events = false;
        while let Some(event) = self.consumer.next_event() {
            trace!(tracer, "  {event:?}");
            self.on_event(event, tracer);
            had_events = true;
        }
        each_frame(&out, |frame| {
            trace!(tracer, "  {}", describe(frame, true));
            if frame.opaque != CONTROLLER {
                self.checker.on_consumer_frame(frame, tracer);
                self.send_to_producer(frame);
            }
        });
        if polled.is_ready() {
            self.consumer_waker.wake();
        }
        Ok(polled.is_ready() || had_events)
    }

    fn send_to_producer(&mut self, frame: &Frame<'_>) {
        frame.encode(&mut self.to_producer).expect("it is small");
        if is_fatal(frame) {
            self.fatal_at.get_or_insert(self.to_producer.len());
        }
    }

    fn on_event(&mut self, event: ConsumerEvent, tracer: &mut Tracer) {
        match event {
            ConsumerEvent::RollingBack { .. } => tracer.count(RarePath::ReplicaRollback),
            ConsumerEvent::StreamEnded { partition, .. } => {
                self.streams[usize::from(partition)] = None
            }
            ConsumerEvent::StreamFailed {
                partition, cause, ..
            } => {
                let kind = self.streams[usize::from(partition)].take();
                self.takeover_must_wait[usize::from(partition)] = kind
                    == Some(StreamKind::TakeOver)
                    && matches!(cause, StreamFailure::Refused(Status::ETMPFAIL));
                self.checker.on_abandon(partition);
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
                        tracer.count(RarePath::SourceRefused);
                        self.needs_consent[usize::from(partition)] = true;
                    }
                    // One of the two copies changed its role while the stream was starting.
                    StreamFailure::Guard(RoleError::Changed) => {}
                    StreamFailure::StaleKeys => tracer.count(RarePath::StaleKeys),
                    StreamFailure::Store(StoreError::Failed(_)) => {
                        tracer.count(RarePath::StoreFailure)
                    }
                    other => broken!(Snapshots, "a replica's stream failed: {other}"),
                }
            }
            _ => {}
        }
    }

    /// The consumer must have no live stream for the partition, and must have been polled.
    pub fn add(&mut self, partition: PartitionId, kind: StreamKind) -> Result<(), StreamFailure> {
        self.consumer_waker.wake();
        match kind {
            StreamKind::Follow => self.consumer.add_stream(partition)?,
            StreamKind::TakeOver => {
                self.checker.on_abandon(partition);
                self.consumer.take_over(partition)?;
            }
        }
        self.checker.on_add(partition);
        self.streams[usize::from(partition)] = Some(kind);
        Ok(())
    }

    pub fn close(&mut self, partition: PartitionId) {
        self.consumer.close_stream(partition);
        self.on_close(partition);
    }

    /// Closes a stream as a cluster manager does: at the consumer now, and at the producer later.
    pub fn close_from_outside(&mut self, partition: PartitionId, now: Instant) {
        let close = Frame::request(Opcode::CLOSE_STREAM, partition, CONTROLLER);
        let taken = self.consumer.receive_frame(&close, now);
        taken.expect("the link is up");
        self.closing.push(partition);
        self.on_close(partition);
    }

    fn on_close(&mut self, partition: PartitionId) {
        self.consumer_waker.wake();
        self.checker.on_abandon(partition);
        self.streams[usize::from(partition)] = None;
    }

    /// Injects a refusal that seems to come from the consumer, as another implementation might
    /// send.
    pub fn forge_refusal(&mut self, rng: &mut SimRng<'_>) {
        let opcode = rng.pick(&[
            Opcode::MUTATION,
            Opcode::PREPARE,
            Opcode::COMMIT,
            Opcode::ABORT,
        ]);
        let status = rng.pick(&[Status::KEY_ENOENT, Status::ETMPFAIL, Status::ENOMEM]);
        if let Some(opaque) = self.checker.newest_opaque() {
            self.send_to_producer(&Frame::response(opcode, status, opaque));
        }
    }
}
