//! A consumer with an arbitrary producer and controller, on a replica that crashes now and then.

mod replica;
mod source;

use std::time::{Duration, Instant};

use seqfeed::dcp::wire::{Body, Open, StreamFlags};
use seqfeed::dcp::{Consumer, ConsumerConfig, Features};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Engine, Role, Stepper};

use crate::end::{self, Driven};
use crate::node::{self, MOST_STEPS, PARTITIONS};
use crate::{Choices, Reached};
use replica::Replica;
use source::Source;

pub fn run(input: &[u8]) -> Reached {
    let (mut choices, mut store) = (Choices::new(input), MemoryStore::new());
    let (mut replica, mut now) = (Replica::default(), Instant::now());
    for seed in (0..).step_by(1 << 20) {
        let config = node::config(seed).role(Role::Replica);
        let opened = Engine::open_unthreaded(store.clone(), config);
        let (engine, mut background) = opened.expect("it can read what it has stored");
        let mut stepper = background.stepper();
        replica.attach(&engine, &store);
        if choices.is_over() {
            break;
        }
        loop {
            let features = node::features(&mut choices);
            Connection {
                consumer: Driven::new(consumer(&mut choices, &engine, features)),
                source: Source::new(features, choices.one_in(2)),
                choices: &mut choices,
                engine: &engine,
                stepper: &mut stepper,
                now: &mut now,
                replica: &mut replica,
            }
            .play();
            if choices.is_over() || choices.one_in(4) {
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
    consumer: Driven<Consumer>,
    source: Source,
    replica: &'a mut Replica,
}

impl Connection<'_, '_, '_> {
    fn play(mut self) {
        let open = Open {
            name: b"source",
            json: self.choices.mostly(b""),
            ..Open::default()
        };
        self.control(0, Body::Open(open));
        while !self.choices.is_over() && !self.consumer.is_closed() && !self.choices.one_in(128) {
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
            ..48 if self.source.is_streaming(partition) => {
                let message = self.source.next_message(self.choices, partition);
                self.send(&message);
            }
            ..48 => self.start_stream(partition),
            48..53 => self.settle(),
            53..56 => self.listen(),
            56..58 => self.step(),
            58 => self.start_stream(partition),
            59 => self.control(partition, Body::CloseStream),
            60 => self.pass(Duration::from_secs(6)),
            61 => {
                let frame = end::any_frame(self.choices, self.source.opaque(partition));
                self.send(&frame);
            }
            62 => {
                let message = self.source.next_message(self.choices, partition);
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
        // The controls, and then the stream request.
        for _ in 0..2 {
            self.settle();
            while let Some(answer) = self.source.next_answer(self.choices, self.engine) {
                self.send(&answer);
            }
        }
    }

    fn control(&mut self, partition: u16, body: Body<'_>) {
        let bytes = end::request(self.choices, (partition, u32::MAX), body, false);
        self.send(&bytes);
    }

    fn send(&mut self, bytes: &[u8]) {
        self.consumer.send(bytes, self.choices, *self.now);
        end::for_each_frame(bytes, |frame| {
            self.source.note_sent(frame, self.replica);
            self.replica.note_sent(frame, self.source.features);
        });
        if !self.source.is_open {
            // Only its answer tells whether a damaged frame has opened it.
            self.listen();
        }
    }

    fn listen(&mut self) {
        let output = self.consumer.output(*self.now);
        end::for_each_frame(&output, |frame| self.source.check(frame, self.replica));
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
        let rests = (0..MOST_STEPS).any(|_| {
            self.listen();
            !self.replica.step(self.stepper, *self.now)
        });
        assert!(rests, "the work never ends");
        if !self.consumer.is_closed() {
            self.consumer.assert_rightly_asleep(*self.now);
            self.replica.settle(self.engine, self.stepper, *self.now);
        }
    }

    fn assert_all_credit_returns(&mut self) {
        (0..PARTITIONS).for_each(|id| self.consumer.call().close_stream(id));
        self.settle();
        self.pass(Duration::from_secs(5));
        self.settle();
        assert!(self.consumer.is_closed() || self.source.unacked_bytes == 0);
    }
}
