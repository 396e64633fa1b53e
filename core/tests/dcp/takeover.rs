//! Tests moving a partition, and finishing or undoing an interrupted move.

use seqfeed::dcp::wire::{Body, Opcode, Status, StreamFlags, StreamRequest};
use seqfeed::dcp::{
    ConsumerConfig, Features, MoveError, MoveStep, ProducerEvent, TakeoverStep, finish_move,
    undo_move,
};
use seqfeed::{Ambiguous, Durability, DurabilityLevel::Majority, Edit, Request, Role, Topology};

use crate::harness::*;

fn step(source: &Node, destination: &Node) -> MoveStep {
    MoveStep::of(&source.info(), &destination.info(), "b")
}

fn try_put(node: &Node, key: &str) -> bool {
    node.store
        .data
        .write(
            &node.partition(0),
            [Edit::put(key.as_bytes(), b"v")],
            Durability::Buffered,
        )
        .is_ok()
}

fn takeover() -> StreamRequest<'static> {
    StreamRequest {
        flags: StreamFlags::TAKEOVER,
        ..from(0, 0)
    }
}

#[test]
fn mb_29541_a_takeover_that_the_backfill_supplies_wholly() {
    let source = Node::active();
    source.fill(0, 3, 1);
    let source = source.crashed();
    let mut client = Client::replicating(&source, "b");
    assert_eq!(client.stream(takeover()), "disk 0-3, put 1, put 2, put 3");
    assert_eq!(
        client.respond(Opcode::SNAPSHOT_MARKER, Status::SUCCESS),
        "become Pending"
    );
    assert_eq!(source.role(), Role::Active);
    assert_eq!(
        client.respond(Opcode::SET_VBUCKET_STATE, Status::SUCCESS),
        "become Active"
    );
    assert_eq!(source.crashed().role(), Role::Dead);
    assert_eq!(
        client.respond(Opcode::SET_VBUCKET_STATE, Status::SUCCESS),
        "end OK"
    );
}

#[test]
fn mb_17766_writes_up_to_the_fence_come_before_the_handover_and_none_after() {
    let (source, destination) = (Node::active(), Node::replica());
    source.fill(0, 6, 1);
    let mut relay = Relay::following(&source, &destination);
    let mut bystander = Client::new(&source);
    bystander.stream(from(0, 0));
    relay.start_takeover();
    relay.run_until_down("become Pending");
    assert!(try_put(&source, "seven") && try_put(&source, "eight"));
    relay.down.take_frames();
    relay.release();
    assert_eq!(
        relay.down.take_log(),
        "REPORT, memory 6-8, put 7, put 8, become Active, end OK"
    );
    assert!(!try_put(&source, "nine"));
    assert_eq!(
        bystander.recv(),
        "memory 7-8, put 7, put 8",
        "its other streams stay open"
    );
    let (old, new) = (source.info(), destination.info());
    assert_eq!(new.failover_log[1..], old.failover_log);
    assert_eq!((new.failover_log[0].start.0, old.term, new.term), (8, 1, 1));
    assert_eq!(
        (destination.crashed().state(), destination.put("nine", "v")),
        (source.state(), 9)
    );
}

#[test]
fn an_acknowledgement_just_before_the_fence_is_saved_at_the_destination() {
    let (source, destination) = (Node::active(), Node::replica());
    let subscribed = source.engine.subscribe_as("a", Request::from_start());
    let mut feed = subscribed.unwrap();
    source.fill(0, 2, 1);
    let mut relay = Relay::following(&source, &destination);
    relay.start_takeover();
    relay.run_until_down("become Pending");
    source.transcript(&mut feed);
    feed.acknowledge(feed.positions()).unwrap();
    relay.release();
    assert_eq!(destination.role(), Role::Active);
    let names = destination.crashed().engine.subscribers();
    assert_eq!(names[0].acknowledged[&0].0, 2);
}

#[test]
fn the_last_acknowledgement_precedes_the_handover_though_an_earlier_one_is_unanswered() {
    let (source, destination) = (Node::active(), Node::replica());
    let subscribed = source.engine.subscribe_as("a", Request::from_start());
    let mut feed = subscribed.unwrap();
    let [first, last] = ["one", "two"].map(|key| {
        source.put(key, "v");
        source.transcript(&mut feed);
        feed.positions()
    });
    let mut relay = Relay::following(&source, &destination);
    relay.start_takeover();
    relay.run_until_down("become Pending");
    feed.acknowledge(first).unwrap();
    source.work();
    source.pass(std::time::Duration::from_secs(1));
    relay.settle();
    assert_eq!(relay.down.waiting.len(), 2, "the places follow set-state");
    feed.acknowledge(last).unwrap();
    // The source is fenced before the destination gets those places.
    relay.pass_down();
    relay.settle();
    relay.run_until_down("become Active");
    let names = destination.crashed().engine.subscribers();
    assert_eq!(names[0].acknowledged[&0].0, 2);
}

#[test]
fn a_takeover_completes_against_a_writer_that_never_pauses() {
    let (source, destination) = (Node::active(), Node::replica());
    let mut relay = Relay::following_as(
        &source,
        &destination,
        ConsumerConfig::new("b").window_bytes(500),
    );
    relay.start_takeover();
    let mut written = 0;
    while try_put(&source, &format!("k{written}")) {
        written += 1;
        assert!(written < 100_000, "the source was never fenced");
        (0..3).for_each(|_| _ = relay.step());
    }
    relay.settle();
    assert_eq!(
        (step(&source, &destination), destination.state().len()),
        (MoveStep::Arrived, written)
    );
}

#[test]
fn mb_66609_no_restriction_outlives_its_takeover() {
    let (source, destination) = (Node::active(), Node::replica());
    let mut relay = Relay::following(&source, &destination);
    relay.start_takeover();
    relay.run_until_down("become Pending");
    relay.producer.pass(std::time::Duration::from_secs(300));
    relay.settle();
    drop(relay);
    assert!(try_put(&source, "after a cut"));

    for (from, to) in [(&source, &destination), (&destination, &source)] {
        let mut relay = Relay::following(from, to);
        relay.start_takeover();
        relay.settle();
        finish_move(&from.engine, &to.engine, "b", 0).unwrap();
    }
    assert!(try_put(&source, "after moving back"));
    let info = source.info();
    assert_eq!((info.failover_log.len(), info.term), (3, 2));
}

#[test]
fn a_refused_marker_or_set_state_is_not_an_ack() {
    for answered in 0..3 {
        let source = Node::active();
        source.put("k", "v");
        let mut client = Client::replicating(&source, "b");
        client.stream(takeover());
        let opcodes = [
            Opcode::SNAPSHOT_MARKER,
            Opcode::SET_VBUCKET_STATE,
            Opcode::SET_VBUCKET_STATE,
        ];
        opcodes[..answered]
            .iter()
            .for_each(|&opcode| drop(client.respond(opcode, Status::SUCCESS)));
        assert_eq!(
            client.respond(opcodes[answered], Status::ETMPFAIL),
            "end STATE_CHANGED"
        );
        assert_eq!(
            source.role(),
            if answered < 2 {
                Role::Active
            } else {
                Role::Dead
            }
        );
    }
}

#[test]
fn a_stream_that_ends_well_in_the_close_window_is_not_a_move() {
    let (source, destination) = (Node::active(), Node::replica());
    let mut relay = Relay::between(&source, &destination);
    relay.add_stream(StreamFlags::TAKEOVER);
    relay.run_until_down("become Active");
    relay.send_to_consumer(Body::CloseStream);
    relay.release();
    let steps = relay
        .producer_events()
        .into_iter()
        .filter_map(|event| match event {
            ProducerEvent::Takeover { step, .. } => Some(step),
            _ => None,
        });
    use TakeoverStep::*;
    assert_eq!(
        Vec::from_iter(steps),
        [PendingSent, SourceFenced, ActiveSent, ActiveAnswered]
    );
    assert!(relay.down.take_log().ends_with("end OK"));
    let refused = finish_move(&source.engine, &destination.engine, "b", 0);
    assert!(matches!(
        refused,
        Err(MoveError::WrongStep(MoveStep::SourceFenced))
    ));
}

#[test]
fn a_takeover_that_is_cut_anywhere_can_be_finished_or_undone() {
    let mut steps_seen = Vec::new();
    for (undo, crash) in [(false, false), (true, false), (false, true), (true, true)] {
        for cut in 0.. {
            let (source, destination) = (Node::active(), Node::replica());
            let mut relay = Relay::following(&source, &destination);
            relay.start_takeover();
            let finished = !(0..cut).all(|index| {
                let _ = index % 7 == 0 && try_put(&source, &format!("k{index}"));
                relay.step()
            });
            drop(relay);
            let (source, destination) = if crash {
                (source.crashed(), destination.crashed())
            } else {
                (source, destination)
            };

            // Undoing races with whatever the cut connection has left for the writer threads.
            let reached = step(&source, &destination);
            let undone = undo && undo_move(&source.engine, &destination.engine, "b", 0).is_ok();
            assert_eq!(undone, undo && reached != MoveStep::Arrived, "cut {cut}");
            source.work();
            destination.work();
            assert!(
                [source.role(), destination.role()] != [Role::Active; 2],
                "cut {cut}"
            );
            let written = source.state();
            if !undone && destination.role() != Role::Active {
                let mut relay = Relay::between(&source, &destination);
                relay.add_stream(StreamFlags::TAKEOVER);
                relay.settle();
            }
            let (active, replica) = if undone {
                (&source, &destination)
            } else {
                (&destination, &source)
            };
            if !undone {
                finish_move(&source.engine, &destination.engine, "b", 0).unwrap();
            }
            assert_eq!(
                (active.role(), replica.role(), active.state()),
                (Role::Active, Role::Replica, written),
                "cut {cut}"
            );
            active.put("afterwards", "v");
            drop(Relay::following(active, replica));
            assert_eq!(replica.state(), active.state());
            steps_seen.extend((!steps_seen.contains(&reached)).then_some(reached));
            if finished {
                break;
            }
        }
    }
    assert_eq!(
        steps_seen,
        [
            MoveStep::NotStarted,
            MoveStep::DestinationPending,
            MoveStep::SourceFenced,
            MoveStep::Arrived
        ]
    );
}

#[test]
fn an_undo_stops_a_handover_that_is_already_on_its_way() {
    for delivered in [false, true] {
        let (source, destination) = (Node::active(), Node::replica());
        let mut relay = Relay::between(&source, &destination);
        relay.add_stream(StreamFlags::TAKEOVER);
        relay.run_until_down("become Active");
        if delivered {
            relay.pass_down();
            relay.collect();
        }
        undo_move(&source.engine, &destination.engine, "b", 0).unwrap();
        relay.release();
        assert_eq!(
            (
                source.role(),
                destination.role(),
                source.info().failover_log.len()
            ),
            (Role::Active, Role::Replica, 2)
        );
    }
}

#[test]
fn only_one_of_two_takeovers_succeeds_and_the_loser_cannot_undo_it() {
    let (source, first, second) = (Node::active(), Node::replica(), Node::replica());
    let mut relays = [("b", &first), ("c", &second)].map(|(name, node)| {
        let mut relay = Relay::named(&source, node, name);
        relay.add_stream(StreamFlags::TAKEOVER);
        relay.run_until_down("become Pending");
        relay
    });
    relays.iter_mut().for_each(Relay::release);
    assert_eq!([first.role(), second.role()], [Role::Active, Role::Pending]);
    relays[1].take_replies();
    relays[1].add_stream(StreamFlags::TAKEOVER);
    relays[1].settle();
    assert_eq!(relays[1].take_replies(), "ADD_STREAM NOT_MY_VBUCKET");
    let undone = undo_move(&source.engine, &second.engine, "c", 0);
    assert!(matches!(
        undone,
        Err(MoveError::WrongStep(MoveStep::Unrelated))
    ));
    assert_eq!(source.role(), Role::Dead);
}

/// Stock peers do not identify their process, so neither is refused for its name.
#[test]
fn only_one_of_two_takeovers_under_one_name_succeeds() {
    let source = Node::active();
    let clients = [(); 2].map(|()| {
        let mut client = Client::replicating(&source, "b");
        assert_eq!(client.stream(takeover()), "become Pending");
        client
    });
    assert_eq!(
        clients.map(|mut client| client.respond(Opcode::SET_VBUCKET_STATE, Status::SUCCESS)),
        ["become Active", "end STATE_CHANGED"]
    );
    assert_eq!(source.role(), Role::Dead);
}

#[test]
fn the_topology_and_open_prepares_move_too() {
    let (source, destination) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::between(&source, &destination);
    relay.add_stream(StreamFlags::TAKEOVER);
    relay.run_until_down("become Pending");
    let write = source.prepare("k", "v", Majority);
    relay.release();
    assert_eq!(write.wait(), Err(Ambiguous::Interrupted));
    assert_eq!(destination.info().topology, Topology::new(["b", "a"]).ok());
    for _again in 0..2 {
        finish_move(&source.engine, &destination.engine, "b", 0).unwrap();
    }
    assert_eq!(
        [destination.info().topology, source.info().topology],
        [["b", "a"], ["a", "b"]].map(|chain| Topology::new(chain).ok())
    );
    assert_eq!(destination.get("k"), None);
    drop(Relay::following_as(
        &destination,
        &source,
        ConsumerConfig::new("a"),
    ));
    assert_eq!(
        [source.get("k"), destination.get("k")],
        [Some("v".into()), Some("v".into())]
    );
    assert_eq!(source.info().topology, destination.info().topology);
}

#[test]
fn a_takeover_that_would_leave_something_out_fails() {
    let (source, destination) = (Node::active(), Node::replica());
    source.write(
        0,
        &[in_collection(8, Edit::put(b"k", b"v"))],
        Durability::Synced,
    );
    let mut relay = Relay::open(
        &source,
        &destination,
        ConsumerConfig::new("b"),
        Features::NONE,
    );
    relay.add_stream(StreamFlags::TAKEOVER);
    relay.settle();
    assert!(relay.down.take_log().ends_with("end BACKFILL_FAILED"));
    assert_eq!(step(&source, &destination), MoveStep::NotStarted);
}
