//! Tests what a reader with only its name is given, and how it resumes after a change of role.

use std::task::{Context, Poll, Waker};
use std::time::Instant;

use seqfeed::cluster::commands::{NodeReports, RoleSteps, Transport, TransportError, promote};
use seqfeed::dcp::ConsumerConfig;
use seqfeed::dcp::wire::{Body, StreamFlags};
use seqfeed::{
    Durability, Edit, Position, RecvError, Request, Role, RoleError, Seqno, Subscription,
    TryRecvError,
};

use crate::harness::*;

/// The nodes that answer a promotion, each at the address that is its name. The first runs it.
struct Survivors<'a>(&'a [(&'a str, &'a Node)]);

impl Survivors<'_> {
    fn at(&self, address: Option<&str>) -> (&str, &Node) {
        let is_there = |(name, _): &&(&str, _)| address.is_none_or(|address| address == *name);
        *self.0.iter().find(is_there).unwrap()
    }
}

impl Transport for Survivors<'_> {
    fn own_address(&self) -> Option<&str> {
        None
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        _: &[u16],
    ) -> Vec<Result<NodeReports, TransportError>> {
        let answer = |(name, node): (&str, &Node)| NodeReports {
            name: name.to_owned(),
            reports: vec![node.engine.report(0)],
        };
        nodes.iter().map(|&at| Ok(answer(self.at(at)))).collect()
    }

    async fn apply(
        &self,
        node: Option<&str>,
        steps: RoleSteps,
    ) -> Result<Vec<Result<(), RoleError>>, TransportError> {
        Ok(self.at(node).1.engine.take_steps(steps))
    }

    async fn take_over(&self, _: &[u16]) -> Option<String> {
        unreachable!("a promotion moves nothing")
    }
}

fn promote_among(nodes: &[(&str, &Node)], accepts_loss: bool) {
    let others = Vec::from_iter(nodes[1..].iter().map(|(name, _)| name.to_string()));
    let survivors = Survivors(nodes);
    let promotion = std::pin::pin!(promote(&survivors, &others, &[0], accepts_loss));
    let outcome = promotion.poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(outcome, Poll::Ready(Ok(_))), "{outcome:?}");
}

fn subscribe(node: &Node, request: impl Into<Request>) -> Subscription {
    let request = request.into().partitions([0]);
    node.engine.subscribe_as("index", request).unwrap()
}

fn named(node: &Node) -> Subscription {
    subscribe(node, Request::from_start())
}

/// Returns the events that the reader gets from `node` while the relay runs.
fn read(feed: &mut Subscription, node: &Node, relay: &mut Relay<'_>) -> String {
    let mut events = Vec::new();
    loop {
        events.push(node.transcript(feed));
        let is_done = !relay.step() || events.last().unwrap().contains("rollback");
        if is_done {
            events.retain(|event| !event.is_empty());
            return events.join(" | ");
        }
    }
}

/// Returns what the name gets from a promoted copy, whose replicas it then need not wait for.
fn resumed(node: &Node) -> String {
    node.engine.set_topology(0, None).unwrap();
    node.transcript(&mut named(node))
}

fn follow<'a>(source: &'a Node, replica: &'a Node, name: &str) -> Relay<'a> {
    Relay::following_as(source, replica, ConsumerConfig::new(name))
}

fn save_acknowledgement(feed: &Subscription, node: &Node, relay: &mut Relay<'_>) {
    feed.acknowledge(feed.positions()).unwrap();
    node.work();
    node.pass(std::time::Duration::from_millis(100));
    relay.settle();
}

#[test]
fn a_name_gets_only_what_a_majority_has_synced_and_resumes_after_the_failover() {
    let (a, b) = (Node::leading(["a", "b"]), Node::replica());
    let (mut relay, mut feed) = (follow(&a, &b, "b"), named(&a));
    for (key, seqno) in [("acknowledged", 1), ("received", 2)] {
        a.put(key, "v");
        while a.transcript(&mut feed).is_empty() {
            assert!(relay.step());
        }
        assert_eq!(b.crashed().high(), seqno);
        if seqno == 1 {
            save_acknowledgement(&feed, &a, &mut relay);
        }
    }
    drop(relay);
    let mut unnamed = a.subscribe(a.now());
    a.put("lost", "v");
    assert_eq!(
        [a.transcript(&mut feed), a.transcript(&mut unnamed)],
        ["", "3"]
    );

    let b = b.crashed();
    promote_among(&[("b", &b)], false);
    assert_eq!(resumed(&b), "2");
}

#[test]
fn a_round_for_changes_alone_costs_no_save_and_no_sync_of_its_own() {
    let (a, b) = (Node::leading(["a", "b"]), Node::replica());
    let (mut relay, mut feed) = (follow(&a, &b, "b"), named(&a));
    assert_eq!(read(&mut feed, &a, &mut relay), "");
    let kinds = [Call::SaveSubscribers, Call::Save, Call::Sync];
    let calls = || kinds.map(|call| a.store.calls(call) + b.store.calls(call));
    let [names, states, syncs] = calls();
    for seqno in 1..=3 {
        a.put("key", "v");
        assert_eq!(read(&mut feed, &a, &mut relay), seqno.to_string());
        feed.acknowledge(feed.positions()).unwrap();
    }
    assert_eq!(calls(), [names, states, syncs + 3]);
}

#[test]
fn a_backfill_waits_for_a_majority_holds_up_no_other_partition_and_ends() {
    let (a, b) = (Node::leading(["a", "b"]), Node::replica());
    (0..2).for_each(|partition| a.fill(partition, 60, 4000));
    a.evict();
    let request = Request::from_start().until_now();
    let mut feed = a.engine.subscribe_as("index", request).unwrap();
    let reached = |feed: &Subscription| [0, 1].map(|id| feed.position(id).unwrap().seqno().0);
    a.transcript(&mut feed);
    assert_eq!(reached(&feed), [0, 60]);

    // A writer that never pauses cannot keep the reader from its end.
    let mut relay = follow(&a, &b, "b");
    let has_ended = (0..1000).any(|_| {
        a.put("busy", "v");
        let events = a.transcript(&mut feed);
        assert!(reached(&feed)[0] <= b.info().durable_seqno.0);
        relay.settle();
        events.contains("end Reached")
    });
    assert!(has_ended && reached(&feed)[0] >= 60);
}

#[test]
fn a_name_gets_no_change_that_a_crash_can_lose() {
    let node = Node::active();
    let mut feed = subscribe(&node, Request::from_start().include_buffered());
    node.put("kept", "v");
    node.write(0, &[Edit::put(b"lost", b"v")], Durability::Buffered);
    assert_eq!(node.transcript(&mut feed), "1");
}

#[test]
fn with_one_copy_a_name_neither_waits_nor_rolls_back_at_a_restart() {
    let a = Node::active();
    set_topology(&a, [Some("a")]);
    a.put("key", "v");
    assert_eq!(a.transcript(&mut named(&a)), "1");
    let a = a.crashed();
    a.engine.set_role(0, Role::Dead).unwrap();
    promote_among(&[("a", &a)], false);
    assert_eq!(a.transcript(&mut named(&a)), "1");
}

#[test]
fn a_name_resumes_after_a_confirmed_restart_and_after_a_move() {
    let (a, b) = (Node::leading(["a", "b"]), Node::replica());
    a.put("key", "v");
    assert_eq!(read(&mut named(&a), &a, &mut follow(&a, &b, "b")), "1");
    let a = a.crashed();
    a.engine.set_role(0, Role::Active).unwrap();
    let mut relay = follow(&a, &b, "b");
    assert_eq!(read(&mut named(&a), &a, &mut relay), "1");
    relay.start_takeover();
    relay.settle();
    assert_eq!(resumed(&b), "1");
}

/// Returns a replica that has seqno 1 and the name, whose reader has also been given seqno 2.
fn behind_its_reader() -> (Node, Node, Subscription) {
    let (a, b) = (Node::active(), Node::replica());
    a.put("kept", "v");
    let mut feed = named(&a);
    b.copy_from(&a, "b");
    a.put("lost", "v");
    assert_eq!(a.transcript(&mut feed), "1 2");
    (a, b, feed)
}

#[test]
fn with_no_topology_a_promotion_rolls_a_name_back_until_it_acknowledges() {
    let (_, b, _) = behind_its_reader();
    promote_among(&[("b", &b)], false);
    assert_eq!(b.engine.subscribers()[0].lost_partitions, [0]);
    let b = b.crashed();
    assert_eq!([resumed(&b), resumed(&b)], ["rollback 0", "rollback 0"]);
    let mut feed = named(&b);
    assert_eq!(b.transcript(&mut feed), "rollback 0");
    feed.resume(Position::start(0)).unwrap();
    assert_eq!(b.transcript(&mut feed), "1");
    feed.acknowledge(feed.positions()).unwrap();
    drop(feed);
    assert_eq!(resumed(&b), "");
}

#[test]
fn a_reader_that_gives_its_position_is_rolled_back_only_as_far_as_it_must() {
    let (_, b, feed) = behind_its_reader();
    let kept = b.now();
    promote_among(&[("b", &b)], false);
    let other = b.crashed();
    assert_eq!(
        b.transcript(&mut subscribe(&b, feed.positions())),
        "rollback 1"
    );
    assert_eq!(other.transcript(&mut subscribe(&other, kept)), "");
    assert_eq!(resumed(&other), "");
}

#[test]
fn a_topology_does_not_cover_what_was_given_before_it_was_set() {
    let (a, b, _) = behind_its_reader();
    set_topology(&a, [Some("a"), Some("b")]);
    let mut relay = Relay::between(&a, &b);
    relay.add_stream(StreamFlags::empty());
    relay.run_until_down("memory 1-2");
    assert_eq!((b.high(), b.info().topology), (1, a.info().topology));
    let behind = b.crashed();
    relay.release();
    promote_among(&[("b", &behind)], false);
    promote_among(&[("b", &b)], false);
    assert_eq!([resumed(&behind), resumed(&b)], ["rollback 0", "1 2"]);
}

#[test]
fn a_promotion_with_no_election_or_with_a_loss_rolls_every_name_back() {
    let promotions: [fn(&Node); 3] = [
        |b| b.engine.set_role(0, Role::Active).unwrap(),
        |b| b.engine.promote_accepting_loss(0).unwrap(),
        |b| promote_among(&[("b", b)], true),
    ];
    for promote in promotions {
        let (a, b) = (Node::leading(["a", "b"]), Node::replica());
        a.put("key", "v");
        assert_eq!(read(&mut named(&a), &a, &mut follow(&a, &b, "b")), "1");
        promote(&b);
        assert_eq!(resumed(&b), "rollback 0");
    }
}

#[test]
fn a_name_that_the_promoted_copy_may_lack_rolls_back_even_from_now_and_after_a_move() {
    let (a, b, c) = (Node::active(), Node::replica(), Node::replica());
    a.put("kept", "v");
    b.copy_from(&a, "b");
    promote_among(&[("b", &b)], false);
    let mut relay = follow(&b, &c, "c");
    relay.start_takeover();
    relay.settle();
    let mut feed = subscribe(&c, Request::from_now());
    assert_eq!(c.transcript(&mut feed), "rollback 0");
    feed.resume(Position::start(0)).unwrap();
    assert_eq!(c.transcript(&mut feed), "1");
}

/// Returns three copies with the same changes, of which `b` has missed that the reader started over.
fn with_stale_names_on_b() -> [Node; 3] {
    let [a, b, c] = [
        Node::leading(["a", "b", "c"]),
        Node::replica(),
        Node::replica(),
    ];
    a.put("key", "v");
    let (mut relay, mut feed) = (follow(&a, &c, "c"), named(&a));
    assert_eq!(read(&mut feed, &a, &mut relay), "1");
    save_acknowledgement(&feed, &a, &mut relay);
    drop(feed);
    b.copy_from(&a, "b");
    let mut feed = subscribe(&a, Position::start(0));
    assert_eq!(a.transcript(&mut feed), "");
    assert_eq!(read(&mut feed, &a, &mut relay), "1");
    drop(relay);
    [a, b, c]
}

#[test]
fn of_three_copies_the_one_with_the_newest_names_wins() {
    let [_, b, c] = with_stale_names_on_b();
    promote_among(&[("b", &b), ("c", &c)], false);
    assert_eq!(resumed(&c), "1");
}

#[test]
fn a_winner_with_more_changes_and_older_names_rolls_them_back() {
    let [a, b, c] = [
        Node::leading(["a", "b", "c"]),
        Node::replica(),
        Node::replica(),
    ];
    a.put("both", "v");
    c.copy_from(&a, "c");
    a.put("only on b", "v");
    b.copy_from(&a, "b");
    let mut feed = named(&a);
    assert_eq!(a.transcript(&mut feed), "");
    let mut relay = Relay::named(&a, &c, "c");
    relay.add_stream(StreamFlags::empty());
    relay.run_until_down("memory 1-2");
    promote_among(&[("b", &b), ("c", &c)], false);
    assert_eq!(resumed(&b), "rollback 0");
}

#[test]
fn a_copy_remembers_newer_names_when_it_follows_one_with_older_ones() {
    let [_, b, c] = with_stale_names_on_b();
    c.copy_from(&b, "c");
    promote_among(&[("b", &b), ("c", &c)], false);
    assert_eq!(resumed(&b), "rollback 0");
}

#[test]
fn a_rollback_waits_until_a_majority_has_saved_that_it_is_owed() {
    let (a, b) = (Node::new(config().max_held_bytes(0)), Node::replica());
    set_topology(&a, [Some("a"), Some("b")]);
    a.put("key", "v");
    let (mut relay, mut feed) = (follow(&a, &b, "b"), named(&a));
    assert_eq!(read(&mut feed, &a, &mut relay), "1");
    save_acknowledgement(&feed, &a, &mut relay);
    a.delete("key");
    relay.settle();
    assert_eq!(a.engine.purge(0, Seqno::MAX).unwrap(), Seqno(2));
    a.evict();
    assert_eq!(a.transcript(&mut feed), "");
    assert_eq!(read(&mut feed, &a, &mut relay), "rollback 0");
    let b = b.crashed();
    promote_among(&[("b", &b)], false);
    assert_eq!(resumed(&b), "rollback 0");
}

#[test]
fn a_replica_that_cannot_save_names_holds_up_no_reader_and_rolls_them_back_once_active() {
    for moves in [false, true] {
        let (a, b) = (Node::leading(["a", "b"]), Node::replica());
        let mut relay = follow(&a, &b, "b");
        b.store.inject(Call::SaveSubscribers, Fault::Error);
        a.put("key", "v");
        assert_eq!(read(&mut named(&a), &a, &mut relay), "1");
        match moves {
            true => relay.start_takeover(),
            false => promote_among(&[("b", &b)], false),
        }
        relay.settle();
        b.store.heal();
        let b = b.crashed();
        b.engine.set_role(0, Role::Active).unwrap();
        assert_eq!(resumed(&b), "rollback 0");
    }
}

#[test]
fn a_version_that_cannot_be_saved_fails_the_stream() {
    let a = Node::leading(["a", "b"]);
    let mut feed = named(&a);
    a.store.inject(Call::Writer, Fault::Error);
    assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
    a.work();
    assert!(matches!(
        feed.try_recv(),
        Err(TryRecvError::Recv(RecvError::Store { .. }))
    ));
}

#[test]
fn a_failed_save_does_not_fail_a_later_reader() {
    let (a, b) = (Node::leading(["a", "b"]), Node::replica());
    let (mut relay, mut feed) = (follow(&a, &b, "b"), named(&a));
    a.store.inject(Call::Writer, Fault::Error);
    assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
    a.work();
    drop(feed);
    a.store.heal();
    a.put("key", "v");
    assert_eq!(read(&mut named(&a), &a, &mut relay), "1");
}

#[test]
fn a_stream_that_has_slept_through_two_changes_of_role_ends() {
    let a = Node::active();
    let mut feed = named(&a);
    for role in [Role::Replica, Role::Active] {
        a.engine.set_role(0, role).unwrap();
    }
    assert!(matches!(
        feed.try_recv(),
        Err(TryRecvError::Recv(RecvError::Store { .. }))
    ));
}

#[test]
fn a_name_waits_under_a_topology_whose_other_places_are_all_vacant() {
    let a = Node::active();
    set_topology(&a, [Some("a"), None, None]);
    let (mut feed, mut unnamed) = (named(&a), a.subscribe(a.now()));
    a.put("key", "v");
    assert_eq!(
        [a.transcript(&mut feed), a.transcript(&mut unnamed)],
        ["", "1"]
    );
    set_topology(&a, [Some("a")]);
    assert_eq!(a.transcript(&mut feed), "1");
}

#[test]
fn a_name_that_fails_to_start_from_now_keeps_the_places_that_a_source_has_sent() {
    let (a, b, c) = (Node::active(), Node::leading(["b", "c"]), Node::replica());
    a.put_in(1, "key", "v");
    let request = Request::from_start().partitions([1]);
    drop(a.engine.subscribe_as("index", request).unwrap());
    b.engine.set_role(1, Role::Replica).unwrap();
    // This replica has a stream and confirms nothing more, so the new name waits for it.
    let _stalled = follow(&b, &c, "c");
    let mut relay = Relay::between(&a, &b);
    let engine = &b.engine;
    let places = || {
        let names = engine.subscribers().into_iter();
        Vec::from_iter(names.flat_map(|name| name.acknowledged.into_keys()))
    };
    let run_until = |relay: &mut Relay<'_>, expected: &[u16]| {
        let began = Instant::now();
        while places() != expected && began.elapsed() < DEADLINE {
            relay.step();
            std::thread::yield_now();
        }
        places()
    };
    std::thread::scope(|scope| {
        let request = Request::from_now().partitions([0]);
        let start = scope.spawn(move || engine.subscribe_as("index", request).map(drop));
        let started = run_until(&mut relay, &[0]);
        let add_stream = Body::AddStream(StreamFlags::empty());
        relay.consumer.feed(&request_in(1, CONTROLLER, add_stream));
        let received = run_until(&mut relay, &[0, 1]);
        // This ends the wait, so it comes before any assertion.
        engine.set_role(0, Role::Dead).unwrap();
        assert!(start.join().unwrap().is_err());
        assert_eq!((started, received), (vec![0], vec![0, 1]));
    });
    assert_eq!(places(), [1]);
    b.work();
    assert_eq!(b.crashed().engine.subscribers()[0].acknowledged.len(), 1);
}
