//! The `consumer` target. A real consumer receives arbitrary messages from a fake producer and
//! controller, on a replica that crashes now and then. `fake_producer` generates the messages, and
//! `replica` checks the invariants.

mod fake_producer;
mod replica;

use std::time::{Duration, Instant};

use seqfeed::dcp::wire::{Body, OpenRequest, StreamFlags};
use seqfeed::dcp::{Consumer, ConsumerConfig, Features};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Engine, Role, Stepper};

use crate::endpoint::{self, Driver};
use crate::node::{self, MAX_STEPS, PARTITIONS};
use crate::{Choices, Milestones};
use fake_producer::FakeProducer;
use replica::Replica;

pub fn run(input: &[u8]) -> Milestones {
    let (mut choices, mut store) = (Choices::new(input), MemoryStore::new());
    let (mut replica, mut now) = (Replica::default(), Instant::now());
    for seed in (0..).step_by(1 << 20) {
        let config = node::config(seed).role(Role::Replica);
        let opened = Engine::open_unthreaded(store.clone(), config);
        let (engine, mut background) = opened.expect("it can read what it has stored");
        let mut stepper = background.stepper();
        replica.attach(&engine, &store);
        if choices.is_exhausted() {
            break;
        }
        loop {
            let features = node::features(&mut choices);
            Connection {
                consumer: Driver::new(consumer(&mut choices, &engine, features)),
                producer: FakeProducer::new(features, choices.one_in(2)),
                choices: &mut choices,
                engine: &engine,
                stepper: &mut stepper,
                now: &mut now,
                replica: &mut replica,
            }
            .run();
            if choices.is_exhausted() || choices.one_in(4) {
                break;
            }
        }
        if !choices.one_in(2) {
            replica.settle(&engine, &mut stepper, now);
        }
        store = store.after_crash();
    }
    replica.reached
}

fn consumer(choices: &mut Choices<'_>, engine: &Engine, features: Features) -> Consumer {
    let config = ConsumerConfig::new("b")
        .features(features)
        .window_bytes(choices.pick(&[1 << 20, 1 << 20, 4000]))
        .batch_bytes(choices.pick(&[u32::MAX, 200, 1]))
        .v7_statuses(choices.any());
    Consumer::for_controller(engine, config).unwrap()
}

struct Connection<'a, 'input, 'engine> {
    choices: &'a mut Choices<'input>,
    engine: &'a Engine,
    stepper: &'a mut Stepper<'engine>,
    now: &'a mut Instant,
    consumer: Driver<Consumer>,
    producer: FakeProducer,
    replica: &'a mut Replica,
}

impl Connection<'_, '_, '_> {
    fn run(mut self) {
        let open = OpenRequest {
            name: b"source",
            json: self.choices.mostly(b""),
            ..OpenRequest::default()
        };
        self.control(0, Body::Open(open));
        while !self.choices.is_exhausted()
            && !self.consumer.is_closed()
            && !self.choices.one_in(128)
        {
            self.act();
        }
        if !self.choices.one_in(2) {
            self.assert_all_credit_returns();
        }
        self.take_events();
        let has_refused = self.consumer.has_refused_a_report();
        self.replica
            .reached
            .extend(has_refused.then_some("bad report"));
    }

    fn act(&mut self) {
        let partition = node::partition(self.choices);
        match self.choices.below(64) {
            ..48 if self.producer.is_streaming(partition) => {
                let message = self.producer.next_message(self.choices, partition);
                self.send(&message);
            }
            ..48 => self.start_stream(partition),
            48..53 => self.settle(),
            53..56 => self.check_output(),
            56..58 => self.step(),
            58 => self.start_stream(partition),
            59 => self.control(partition, Body::CloseStream),
            60 => self.pass(Duration::from_secs(6)),
            61 => {
                let frame = endpoint::any_frame(self.choices, self.producer.opaque(partition));
                self.send(&frame);
            }
            62 => {
                let message = self.producer.next_message(self.choices, partition);
                self.send(&message);
            }
            _ => {
                let role = self.choices.pick(&[Role::Replica, Role::Active]);
                self.replica.change_role(self.engine, partition, role);
            }
        }
    }

    fn start_stream(&mut self, partition: u16) {
        match self.choices.below(4) {
            0 => _ = self.consumer.call().add_stream(partition),
            1 => _ = self.consumer.call().take_over(partition),
            2 => self.control(partition, Body::AddStream(StreamFlags::empty())),
            _ => {
                let flags = StreamFlags::from_bits_retain(self.choices.mostly(1));
                let partition = self.choices.mostly(partition);
                self.control(partition, Body::AddStream(flags));
            }
        }
        // The first pass answers the controls, and the second the stream request.
        for _ in 0..2 {
            self.settle();
            while let Some(response) = self.producer.next_response(self.choices, self.engine) {
                self.send(&response);
            }
        }
    }

    fn control(&mut self, partition: u16, body: Body<'_>) {
        let bytes = endpoint::request(self.choices, (partition, u32::MAX), body, false);
        self.send(&bytes);
    }

    fn send(&mut self, bytes: &[u8]) {
        self.consumer.send(bytes, self.choices, *self.now);
        endpoint::for_each_frame(bytes, |frame| {
            self.producer.note_sent(frame, self.replica);
            self.replica.note_sent(frame, self.producer.features);
        });
        if !self.producer.is_open {
            // Only the consumer's response shows whether a damaged frame has opened the connection.
            self.check_output();
        }
    }

    fn check_output(&mut self) {
        let output = self.consumer.output(*self.now);
        endpoint::for_each_frame(&output, |frame| self.producer.check(frame, self.replica));
        self.take_events();
    }

    fn take_events(&mut self) {
        while let Some(event) = self.consumer.peek().next_event() {
            self.replica.note_event(&event);
        }
    }

    fn step(&mut self) {
        self.take_events();
        self.replica.step(self.stepper, *self.now);
    }

    fn pass(&mut self, time: Duration) {
        *self.now += time;
        self.consumer.call();
    }

    /// Runs the consumer and its engine until both are idle.
    fn settle(&mut self) {
        let is_idle = (0..MAX_STEPS).any(|_| {
            self.check_output();
            !self.replica.step(self.stepper, *self.now)
        });
        assert!(is_idle, "the work never ends");
        if !self.consumer.is_closed() {
            self.consumer.assert_no_lost_wakeup(*self.now);
            self.replica.settle(self.engine, self.stepper, *self.now);
        }
    }

    /// Checks that the consumer acknowledges every byte for flow control once its streams close.
    fn assert_all_credit_returns(&mut self) {
        (0..PARTITIONS).for_each(|id| self.consumer.call().close_stream(id));
        self.settle();
        self.pass(Duration::from_secs(5));
        self.settle();
        assert!(self.consumer.is_closed() || self.producer.unacked_bytes == 0);
    }
}
