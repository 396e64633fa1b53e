//! Tests synchronous writes: durability levels, acks, timeouts, and prepares that outlive a node.

use std::time::Duration;

use seqfeed::DurabilityLevel::{Majority, MajorityAndPersistOnActive, PersistOnMajority};
use seqfeed::dcp::wire::Body;
use seqfeed::dcp::{ConsumerConfig, Disconnect};
use seqfeed::{
    Ambiguous, Config, Durability, Edit, PrepareError, Request, Requirement, Role, Seqno,
    StageError, Topology, Unavailable,
};

use crate::harness::*;

fn ack(seqno: u64) -> Body<'static> {
    Body::SeqnoAck(Seqno(seqno))
}

fn replica_of<'a>(node: &'a Node, name: &str) -> Client<'a> {
    let mut client = Client::replicating(node, name);
    client.stream(from(0, 0));
    client
}

#[test]
fn readers_see_only_the_committed_value_and_the_key_is_locked_until_then() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    let [mut here, mut there] =
        [&source, &replica].map(|node| node.subscribe(Request::from_start()));
    source.put("k", "old");
    relay.up.held = true;
    let mut write = source.prepare("k", "new", Majority);
    relay.settle();
    assert_eq!((write.prepared_seqno(), write.outcome()), (Seqno(2), None));
    assert_eq!(
        [source.get("k"), replica.get("k")],
        [Some("old".into()), Some("old".into())]
    );
    assert_eq!(
        [source.transcript(&mut here), replica.transcript(&mut there)],
        ["1", "1"]
    );

    let partition = source.partition(0);
    let mut transaction = partition.begin().unwrap();
    assert_eq!(
        [transaction.put(b"k", b"v"), transaction.delete(b"k")],
        [Err(StageError::SyncWriteInProgress); 2]
    );
    assert!(
        transaction
            .stage(in_collection(8, Edit::delete(b"k")))
            .is_ok()
    );
    transaction.abort();
    let again = source.engine.prepare(0, Edit::delete(b"k"), Majority);
    assert!(matches!(
        again,
        Err(PrepareError::Stage(StageError::SyncWriteInProgress))
    ));

    relay.release();
    assert_eq!([write.outcome(), write.outcome()], [Some(Ok(Seqno(3))); 2]);
    assert_eq!(
        [source.transcript(&mut here), replica.transcript(&mut there)],
        ["3", "3"]
    );
    assert_eq!(
        (replica.get("k").as_deref(), source.put("k", "newer")),
        (Some("new"), 4)
    );
}

/// Each side's thread is stopped in its sync, in turn.
#[test]
fn each_level_waits_for_the_syncs_that_it_names_and_no_others() {
    let levels = [
        (Majority, [true, true]),
        (MajorityAndPersistOnActive, [false, true]),
        (PersistOnMajority, [false, false]),
    ];
    for (level, expected) in levels {
        let commits_without_a_sync_on = |side: usize| {
            let nodes = [Node::leading(["a", "b"]), Node::replica()];
            let mut relay = Relay::following(&nodes[0], &nodes[1]);
            let syncs = nodes[side].store.calls(Call::Sync);
            let mut write = nodes[0].prepare("k", "v", level);
            let settle_all_but = |relay: &mut Relay<'_>| {
                while relay.collect()
                    || relay.pass_down()
                    || relay.pass_up()
                    || nodes[1 - side].step()
                {}
            };
            settle_all_but(&mut relay);
            while write.outcome().is_none() && nodes[side].store.calls(Call::Sync) == syncs {
                assert!(nodes[side].step());
                settle_all_but(&mut relay);
            }
            let early = nodes[side].store.calls(Call::Sync) == syncs;
            relay.settle();
            assert_eq!(write.outcome(), Some(Ok(Seqno(2))));
            early
        };
        assert_eq!([0, 1].map(commits_without_a_sync_on), expected, "{level:?}");
    }
}

#[test]
fn a_replica_acks_nothing_until_the_whole_snapshot_has_come() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    assert_eq!(
        source.send_all([memory(1, 3), prepare(1, "a"), prepare(2, "b")]),
        ""
    );
    assert_eq!(source.mutations([3]), "ack 2");
}

#[test]
fn prepares_complete_in_order_whether_or_not_their_writers_wait() {
    let node = Node::leading(["a", "b"]);
    let mut replica = replica_of(&node, "b");
    drop(node.prepare("a", "v", PersistOnMajority));
    let mut second = node.prepare("b", "v", Majority);
    drop(node.engine.prepare(0, Edit::expire(b"c"), Majority));
    replica.recv();
    assert_eq!(
        replica.send(ack(2)),
        "memory 4-5, commit 4 of 1, commit 5 of 2"
    );
    assert_eq!(
        (second.outcome(), node.info().open_prepares),
        (Some(Ok(Seqno(5))), 1)
    );
    assert_eq!(replica.send(ack(3)), "memory 6-6, commit 6 of 3");
}

#[test]
fn a_timeout_aborts_oldest_first_and_is_reported_as_ambiguous() {
    let node = Node::leading(["a", "b"]);
    let mut replica = replica_of(&node, "b");
    let within = |key: &[u8], seconds| {
        let requirement = Requirement::new(Majority, Some(Duration::from_secs(seconds)));
        node.engine
            .prepare(0, Edit::put(key, b"v"), requirement)
            .unwrap()
    };
    let mut writes = [within(b"a", 10), within(b"b", 1), within(b"c", 20)];
    replica.recv();
    assert_eq!(
        node.stepper.borrow().deadline(),
        Some(node.now.get() + Duration::from_secs(10))
    );
    node.pass(Duration::from_secs(9));
    assert_eq!(replica.recv(), "");
    node.pass(Duration::from_secs(1));
    assert_eq!(replica.recv(), "memory 4-5, abort 4 of 1, abort 5 of 2");
    assert_eq!(
        replica.send(ack(3)),
        "memory 6-6, commit 6 of 3",
        "a late ack changes nothing else"
    );
    let timeout = Some(Err(Ambiguous::Timeout));
    assert_eq!(
        writes.each_mut().map(|write| write.outcome()),
        [timeout, timeout, Some(Ok(Seqno(6)))]
    );
    assert_eq!((node.state().len(), node.put("a", "v")), (1, 7));
}

#[test]
fn a_new_topology_applies_to_open_prepares_and_keeps_known_acks() {
    let node = Node::leading(["a", "b"]);
    let mut joining = replica_of(&node, "c");
    let mut write = node.prepare("k", "v", Majority);
    joining.recv();
    joining.send(ack(1));
    assert_eq!(write.outcome(), None);
    set_topology(&node, [Some("a"), Some("c")]);
    assert_eq!(write.outcome(), Some(Ok(Seqno(2))));

    let mut timed = node.prepare("timed", "v", Majority);
    let mut endless = node
        .engine
        .prepare(
            0,
            Edit::put(b"endless", b"v"),
            Requirement::new(Majority, None),
        )
        .unwrap();
    set_topology(&node, [Some("a"), None]);
    assert_eq!(
        [timed.outcome(), endless.outcome()],
        [Some(Err(Ambiguous::Impossible)), None]
    );
    assert!(matches!(
        node.engine.prepare(0, Edit::delete(b"x"), Majority),
        Err(PrepareError::Impossible)
    ));
    set_topology(&node, [Some("a")]);
    assert_eq!(endless.outcome(), Some(Ok(Seqno(6))));
}

#[test]
fn a_chain_of_four_commits_once_three_have_the_write() {
    let node = Node::leading(["a", "b", "c", "d"]);
    let mut write = node.prepare("k", "v", Majority);
    let [mut b, mut d] = ["b", "d"].map(|name| replica_of(&node, name));
    b.send(ack(1));
    assert_eq!(write.outcome(), None);
    d.send(ack(1));
    assert_eq!(write.outcome(), Some(Ok(Seqno(2))));
}

#[test]
fn an_ack_is_forgotten_with_its_stream_or_when_its_replica_rolls_back() {
    for (name, comes_back) in [("d", false), ("b", true)] {
        let node = Node::active();
        let both = Topology::new(["a", "b"])
            .unwrap()
            .with_second_chain(["a", "c"])
            .unwrap();
        node.engine.set_topology(0, both).unwrap();
        let mut write = node.prepare("k", "v", Majority);
        replica_of(&node, name).send(ack(1));
        let _emptied = comes_back.then(|| replica_of(&node, name));
        set_topology(&node, [Some("a"), Some(name)]);
        assert_eq!(write.outcome(), None, "{name}");
    }
}

#[test]
fn an_ack_above_what_was_sent_is_fatal_and_one_without_replication_is_refused() {
    let node = Node::leading(["a", "b"]);
    assert_eq!(Client::new(&node).send(ack(1)), "SEQNO_ACK EINVAL");
    assert_eq!(
        Client::replicating(&node, "b").send(ack(1)),
        "",
        "it has no stream"
    );
    let mut replica = replica_of(&node, "b");
    let mut write = node.prepare("k", "v", Majority);
    replica.put(ack(1));
    node.work();
    assert!(
        matches!(replica.driven.disconnect, Some(Disconnect::Protocol(_)))
            && write.outcome().is_none()
    );
}

#[test]
fn mb_35361_an_ack_that_was_lost_is_sent_on_the_next_stream() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    relay.up.held = true;
    let mut write = source
        .engine
        .prepare(0, Edit::put(b"k", b"v"), Requirement::new(Majority, None))
        .unwrap();
    relay.settle();
    drop(relay);
    assert_eq!(write.outcome(), None);
    drop(Relay::following(&source, &replica.crashed()));
    assert_eq!(write.outcome(), Some(Ok(Seqno(2))));
}

#[test]
fn mb_37205_a_snapshot_from_disk_replaces_an_open_prepare() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    relay.up.held = true;
    let _first = source.prepare("k", "1", Majority);
    relay.settle();
    relay.pass_up();
    source.work();
    let mut second = source.prepare("k", "3", Majority);
    source.evict();
    relay.down.take_frames();
    relay.release();
    assert_eq!(
        relay.down.take_log(),
        "disk 2-3, put 2, prepare 3, memory 4-4, commit 4 of 3"
    );
    assert_eq!(
        (second.outcome(), replica.get("k").as_deref()),
        (Some(Ok(Seqno(4))), Some("3"))
    );
    assert_eq!(replica.crashed().info().open_prepares, 0);
}

#[test]
fn a_snapshot_from_disk_ends_a_prepare_whose_abort_it_leaves_out() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    relay.up.held = true;
    let _write = source.prepare("k", "aborted", Majority);
    relay.settle();
    drop(relay);
    source.pass(Duration::from_secs(30));
    source.evict();
    drop(Relay::following(&source, &replica));
    replica.engine.set_role(0, Role::Active).unwrap();
    set_topology(&replica, [Some("b")]);
    assert_eq!((replica.info().open_prepares, replica.get("k")), (0, None));
}

#[test]
fn mb_51639_a_replica_rebuilt_from_disk_reports_the_prepares_that_it_stands_for() {
    let (source, x, y) = (
        Node::leading(["a", "x", "y"]),
        Node::replica(),
        Node::replica(),
    );
    let mut relay = Relay::following_as(&source, &x, ConsumerConfig::new("x"));
    relay.up.held = true;
    let _first = source.prepare("a", "v", Majority);
    relay.settle();
    drop(relay);
    let _second = source.prepare("b", "v", Majority);
    replica_of(&source, "y").send(ack(2));
    source.evict();
    drop(Relay::following_as(&source, &y, ConsumerConfig::new("y")));
    let y = y.crashed();
    assert_eq!(
        [x.info().high_prepared_seqno, y.info().high_prepared_seqno],
        [Seqno(1), Seqno(2)]
    );
    y.engine.set_role(0, Role::Active).unwrap();
    assert_eq!(y.state().len(), 2);
}

#[test]
fn an_open_prepare_outlives_a_restart_and_a_promotion_and_never_times_out() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    relay.up.held = true;
    let write = source.prepare("k", "v", PersistOnMajority);
    relay.settle();
    assert!(!source.partition(0).has_inherited_prepare(0, b"k"));
    source.engine.close();
    assert_eq!(write.wait(), Err(Ambiguous::Interrupted));

    for heir in [source.crashed(), replica.crashed()] {
        heir.engine.set_role(0, Role::Active).unwrap();
        set_topology(&heir, [Some("heir"), None]);
        heir.pass(Duration::from_secs(3600));
        let partition = heir.partition(0);
        assert!(partition.has_inherited_prepare(0, b"k") && heir.get("k").is_none());
        assert_eq!(
            partition.begin().unwrap().put(b"k", b"v"),
            Err(StageError::SyncWriteInProgress)
        );
        set_topology(&heir, [Some("heir")]);
        assert!(!partition.has_inherited_prepare(0, b"k") && heir.crashed().get("k").is_some());
    }
}

#[test]
fn a_store_that_fails_leaves_no_writer_waiting() {
    for call in [Call::Writer, Call::Commit, Call::Sync] {
        let node = Node::leading(["a"]);
        let mut write = node.prepare("k", "v", MajorityAndPersistOnActive);
        node.store.inject(call, Fault::Error);
        node.work();
        assert_eq!(
            write.outcome(),
            Some(Err(Ambiguous::Interrupted)),
            "{call:?}"
        );
        node.store.heal();
        node.engine.reopen_partition(0).unwrap();
        node.work();
        assert_eq!(node.get("k").as_deref(), Some("v"), "{call:?}");
    }
}

#[test]
fn a_prepare_is_refused_past_the_limits_and_on_a_replica() {
    let node = Node::leading(["a", "b"]);
    let prepare = |node: &Node, key: u32| {
        node.engine
            .prepare(0, Edit::put(&key.to_be_bytes(), b""), Majority)
            .map(drop)
    };
    (0..4096).for_each(|key| prepare(&node, key).unwrap());
    assert!(matches!(prepare(&node, 4096), Err(PrepareError::TooMany)));
    assert!(matches!(
        prepare(&Node::active(), 0),
        Err(PrepareError::Impossible)
    ));
    assert!(matches!(
        prepare(&Node::replica(), 0),
        Err(PrepareError::Unavailable(Unavailable::NotActive { .. }))
    ));
}

#[test]
fn writers_block_or_await_on_the_engines_own_threads_beside_plain_writes() {
    within_deadline(|| {
        let host = &TestHost::threaded(Config::new());
        host.engine
            .set_topology(0, Topology::new(["a"]).unwrap())
            .unwrap();
        let prepare = |key: String| {
            host.engine
                .prepare(0, Edit::put(key.as_bytes(), b"v"), PersistOnMajority)
                .unwrap()
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..200).for_each(|n| _ = prepare(format!("blocking {n}")).wait().unwrap())
            });
            scope.spawn(|| {
                (0..200).for_each(|n| {
                    _ = futures::executor::block_on(prepare(format!("async {n}"))).unwrap()
                })
            });
            (0..200)
                .for_each(|n| _ = host.write(0, &[Edit::put(&[n], b"v")], Durability::Buffered));
        });
        assert_eq!(
            (host.state().len(), host.partition(0).high_seqno()),
            (600, Seqno(1000))
        );

        host.engine
            .set_topology(0, Topology::new(["a", "absent"]).unwrap())
            .unwrap();
        let soon = Requirement::new(Majority, Some(Duration::from_millis(1)));
        assert_eq!(
            host.engine
                .prepare(0, Edit::delete(b"k"), soon)
                .unwrap()
                .wait(),
            Err(Ambiguous::Timeout)
        );
    });
}

#[test]
fn a_replica_without_collections_acks_only_the_default_one() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::open(
        &source,
        &replica,
        ConsumerConfig::new("b"),
        seqfeed::dcp::Features::NONE,
    );
    relay.add_stream(Default::default());
    let mut unsent = source
        .engine
        .prepare(0, in_collection(8, Edit::put(b"k", b"v")), Majority)
        .unwrap();
    let mut sent = source.prepare("k", "v", Majority);
    relay.settle();
    source.pass(Duration::from_secs(30));
    assert_eq!(
        [unsent.outcome(), sent.outcome()],
        [Some(Err(Ambiguous::Timeout)), Some(Ok(Seqno(4)))]
    );
}

#[test]
fn a_snapshot_from_disk_is_acked_only_once_it_is_durable() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    let syncs = replica.store.calls(Call::Sync);
    source.put(disk(0, 1));
    source.put(mutation(1, "k"));
    while replica.store.calls(Call::Sync) == syncs {
        assert_eq!(describe_all(&source.driven.output()), "");
        assert!(replica.step());
    }
    assert_eq!(source.recv(), "ack 1");
}

#[test]
fn an_ack_on_a_stream_of_an_earlier_branch_does_not_count() {
    let node = Node::leading(["a", "b"]);
    let mut replica = replica_of(&node, "b");
    let _write = node.prepare("k", "v", Majority);
    replica.recv();
    node.engine.set_role(0, Role::Dead).unwrap();
    node.engine.set_role(0, Role::Active).unwrap();
    assert_eq!(
        (replica.send(ack(1)).as_str(), node.info().open_prepares),
        ("end STATE_CHANGED", 1)
    );
}

#[test]
fn each_marker_from_disk_ends_the_prepares_that_it_says_are_over() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    for seqno in 1..=5 {
        let Body::Marker(marker) = disk(0, 100 + seqno) else {
            unreachable!()
        };
        let version = seqfeed::dcp::wire::MarkerVersion::V2_0;
        let marker = seqfeed::dcp::wire::Marker {
            version,
            high_completed: Seqno(seqno - 1),
            ..marker
        };
        source.send_all([Body::Marker(marker), prepare(seqno, &seqno.to_string())]);
        assert_eq!(replica.info().open_prepares, 1);
    }
}
