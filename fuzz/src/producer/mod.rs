//! The `producer` target. A real producer receives arbitrary requests while `host` keeps writing to
//! its engine. `requests` generates the requests, and `client` checks what the producer sends.

mod client;
mod host;
mod requests;
mod retaining;

use std::time::{Duration, Instant};

use seqfeed::dcp::wire::{Body, DcpRequest, DcpResponse, Opcode, Status};
use seqfeed::dcp::{Producer, ProducerConfig};
use seqfeed::{Engine, PartitionId, Stepper};

use crate::endpoint::{self, Driver};
use crate::node::{self, MAX_STEPS};
use crate::{Choices, Milestones};
use client::Client;
use host::Host;
use retaining::RetainingStore;

pub fn run(input: &[u8]) -> Milestones {
    let (mut choices, store) = (Choices::new(input), RetainingStore::default());
    let (engine, mut background) = Engine::open_unthreaded(store.clone(), node::config(1)).unwrap();
    let (mut stepper, mut now) = (background.stepper(), Instant::now());
    let (host, mut reached) = (Host::new(&engine, &store), Milestones::new());
    while !choices.is_exhausted() {
        let features = node::features(&mut choices);
        let config = ProducerConfig::new()
            .features(features)
            .remember_peers(choices.any());
        let producer = Producer::new(&engine, config).unwrap();
        let mut connection = Connection {
            choices: &mut choices,
            host: &host,
            stepper: &mut stepper,
            now: &mut now,
            producer: Driver::new(producer),
            client: Client::new(&host, features, &mut reached),
            last_opaque: 0,
            sends_reports: false,
        };
        connection.handshake();
        while !connection.choices.is_exhausted() && !connection.producer.is_closed() {
            connection.act();
        }
        connection.settle();
        let has_refused = connection.producer.has_refused_a_report();
        drop(connection);
        reached.extend(has_refused.then_some("bad report"));
    }
    node::run_until_idle(&mut stepper, now);
    let stats = engine.stats();
    assert_eq!((stats.subscriptions, stats.pinned_bytes), (0, 0));
    reached
}

struct Connection<'a, 'input, 'engine> {
    choices: &'a mut Choices<'input>,
    host: &'a Host<'a>,
    stepper: &'a mut Stepper<'engine>,
    now: &'a mut Instant,
    producer: Driver<Producer>,
    client: Client<'a>,
    /// No two requests share an opaque, so that every message can be traced to its stream.
    last_opaque: u32,
    sends_reports: bool,
}

impl Connection<'_, '_, '_> {
    fn handshake(&mut self) {
        let open = requests::open(self.choices, self.client.features);
        self.request(0, open);
        let is_replica = !self.choices.one_in(3);
        for control in if is_replica {
            requests::REPLICA_CONTROLS
        } else {
            requests::CLIENT_CONTROLS
        } {
            if !self.choices.one_in(8) {
                self.request(0, requests::control(control));
            }
        }
        self.sends_reports = is_replica && self.choices.one_in(2);
        if self.sends_reports {
            self.request(0, requests::control(("seqfeed_reports", "true")));
        }
    }

    fn act(&mut self) {
        let partition = node::partition(self.choices);
        match self.choices.below(32) {
            ..6 => self.settle(),
            6..8 => self.check_output(),
            8..10 => _ = self.stepper.step(*self.now),
            10..19 => self.host.act(self.choices, partition),
            19..22 => {
                let info = self.host.info(partition);
                let stream_id = self.stream_id();
                let json = requests::json(self.choices, stream_id);
                let request = requests::stream(self.choices, &info, &json);
                let partition = self.choices.mostly(partition);
                if self.sends_reports != self.choices.one_in(64) {
                    let report = &requests::report(self.choices, &info);
                    let address = self.choices.pick(&["", "b:1", "b:2"]).as_bytes();
                    let address = self.choices.mostly(address);
                    self.request(partition, Body::Report { address, report });
                }
                self.request(partition, request);
            }
            22..26 => self.answer(),
            26 => {
                let seqno = self.choices.near(self.client.last_seqno(partition).0);
                self.request(partition, Body::SeqnoAck(seqno));
            }
            27 => {
                let bytes = self.choices.pick(&[u32::MAX, 100, 1, 0]);
                self.request(0, Body::BufferAck { bytes });
            }
            29 if self.sends_reports => {
                let request = requests::repair(self.choices, &self.host.info(partition));
                self.request(partition, Body::Repair(&request));
            }
            29 => {
                let request = DcpRequest {
                    vbucket: partition,
                    opaque: self.fresh_opaque(),
                    stream_id: self.stream_id(),
                    body: Body::CloseStream,
                };
                let mut bytes = Vec::new();
                request.encode(true, &mut bytes).unwrap();
                self.send(&bytes);
            }
            28 => {
                let request = requests::other(self.choices);
                self.request(partition, request);
            }
            30 => {
                *self.now += Duration::from_secs(self.choices.pick(&[1, 21, 61, 400]));
                self.producer.call();
            }
            _ if self.choices.one_in(2) => {
                let opaque = self.fresh_opaque();
                let frame = endpoint::any_frame(self.choices, opaque);
                self.send(&frame);
            }
            _ => {
                let opcode = self.choices.pick(&[Opcode::MUTATION, Opcode::PREPARE]);
                let status = self.choices.pick(&[Status::ETMPFAIL, Status::KEY_ENOENT]);
                self.respond(opcode, status, self.client.opaque(partition));
            }
        }
    }

    /// Returns one of a few ids, so that they often meet, or none if the peer has not turned them on.
    fn stream_id(&mut self) -> Option<u16> {
        let usual = self.choices.pick(&[1, 2, 3]);
        (self.client.has_stream_ids != self.choices.one_in(32)).then(|| self.choices.mostly(usual))
    }

    /// Answers the markers, set-states and noops that have come.
    fn answer(&mut self) {
        self.settle();
        for (opcode, opaque) in std::mem::take(&mut self.client.unanswered) {
            let (status, opaque) = (Status(self.choices.mostly(0)), self.choices.mostly(opaque));
            self.respond(opcode, status, opaque);
        }
    }

    fn respond(&mut self, opcode: Opcode, status: Status, opaque: u32) {
        let bytes = endpoint::response(self.choices, DcpResponse::empty(opcode, status, opaque));
        self.send(&bytes);
    }

    fn request(&mut self, partition: PartitionId, body: Body<'_>) {
        let (to, features) = ((partition, self.fresh_opaque()), self.client.features);
        let bytes = endpoint::request(self.choices, to, body, features.collections);
        self.send(&bytes);
    }

    fn fresh_opaque(&mut self) -> u32 {
        self.last_opaque += 1;
        self.last_opaque
    }

    fn send(&mut self, bytes: &[u8]) {
        endpoint::for_each_frame(bytes, |frame| self.client.note_sent(frame));
        self.producer.send(bytes, self.choices, *self.now);
    }

    fn check_output(&mut self) {
        let output = self.producer.output(*self.now);
        endpoint::for_each_frame(&output, |frame| self.client.check(frame));
    }

    /// Runs the producer and its engine until both are idle.
    fn settle(&mut self) {
        let is_idle = (0..MAX_STEPS).any(|_| {
            self.check_output();
            !self.stepper.step(*self.now)
        });
        assert!(is_idle, "the work never ends");
        if !self.producer.is_closed() {
            self.producer.assert_no_lost_wakeup(*self.now);
            let live = Vec::from_iter(self.producer.peek().progress().map(|(id, _)| id));
            self.client.assert_has_all(&live);
        }
    }
}
