//! Promotion, and what a change of role waits for.

use seqfeed::DurabilityLevel::Majority;
use seqfeed::dcp::wire::{Body, Marker, MarkerFlags, MarkerVersion, StreamEndReason, StreamFlags};
use seqfeed::dcp::{ConsumerConfig, ConsumerEvent, StreamFailure};
use seqfeed::{
    AdminError, Durability, Edit, Request, Role, RoleError, Seqno, Store, Topology, Unavailable,
};

use crate::harness::*;

fn branch_starts(node: &Node) -> Vec<u64> {
    node.info()
        .failover_log
        .iter()
        .map(|branch| branch.start.0)
        .collect()
}

#[test]
fn mb_50874_a_marker_with_no_item_takes_no_seqno_from_a_promoted_replica() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    source.send(memory(1, 10));
    source.mutations([10]);
    source.send(memory(12, 12));
    replica.engine.set_role(0, Role::Active).unwrap();
    assert_eq!(replica.put("k", "new"), 11);
    assert_eq!(
        Client::new(&replica).stream(from(0xa, 10)),
        "memory 10-11, put 11"
    );
    assert_eq!(replica.crashed().get("k").as_deref(), Some("new"));
}

#[test]
fn mb_35003_a_branch_starts_at_the_last_whole_snapshot_however_the_writes_were_batched() {
    for flushes in 0..64 {
        let replica = Node::replica();
        let mut source = Source::streaming(&replica);
        for seqno in 1..=6 {
            match seqno {
                1 => source.put(memory(1, 3)),
                4 => source.put(memory(4, 8)),
                _ => {}
            }
            source.put(mutation(seqno, &format!("k{seqno}")));
            if flushes >> (seqno - 1) & 1 == 1 || seqno == 6 {
                source.recv();
            }
        }
        drop(source);
        let replica = if flushes % 2 == 0 {
            replica.crashed()
        } else {
            replica
        };
        assert!(matches!(
            replica.engine.set_role(0, Role::Active),
            Err(AdminError::WouldLose(0))
        ));
        replica.engine.promote_accepting_loss(0).unwrap();
        assert_eq!(
            (branch_starts(&replica), replica.put("k", "v")),
            (vec![3, 0], 7)
        );
        assert_eq!(Client::new(&replica).stream(from(0xa, 6)), "rollback 3");
        assert_eq!(replica.crashed().high(), 7);
    }
}

#[test]
fn a_crash_in_the_middle_of_accepting_a_loss_does_not_pass_part_of_a_snapshot_for_the_old_history()
{
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    source.send(memory(1, 8));
    source.mutations(1..=4);
    replica.store.inject(Call::Commit, Fault::Error);
    assert!(replica.engine.promote_accepting_loss(0).is_err());
    let replica = replica.crashed();
    assert!(replica.role() == Role::Dead && replica.info().failover_log[0].uuid != 0xa);
    replica.engine.promote_accepting_loss(0).unwrap();
    assert_eq!(replica.put("k", "v"), 5);
}

#[test]
fn an_emptied_replica_is_not_whole_until_it_has_caught_up() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    source.send(memory(1, 8));
    source.mutations(1..=8);
    source.send(Body::StreamEnd(StreamEndReason::STATE_CHANGED));
    source.add(StreamFlags::empty());
    assert_eq!(source.roll_back(5), "request 0 in 0-0");
    source.accept(&[(0xb, 5), (0xa, 0)]);
    for (seqno, behind) in [(4, true), (5, false)] {
        source.send_all([memory(seqno, seqno), mutation(seqno, "k")]);
        let restarted = replica.crashed();
        assert_eq!(restarted.info().behind_itself, behind);
        assert_eq!(
            matches!(
                restarted.engine.set_role(0, Role::Active),
                Err(AdminError::WouldLose(0))
            ),
            behind
        );
    }
}

#[test]
fn a_promotion_removes_the_replicas_stream_and_what_it_had_yet_to_apply() {
    let (source, replica) = (Node::active(), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    source.put("on its way", "v");
    while relay.collect() || relay.pass_down() {}
    replica.engine.set_role(0, Role::Active).unwrap();
    relay.settle();
    assert!(matches!(
        relay.consumer_events()[0],
        ConsumerEvent::StreamFailed {
            cause: StreamFailure::NotAReplica,
            ..
        }
    ));
    assert!(relay.down.take_log().ends_with("end STATE_CHANGED") && replica.state().is_empty());

    // Nor does it land once the partition is a replica again.
    let (source, replica) = (Node::active(), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    source.put("on its way", "v");
    while relay.collect() || relay.pass_down() {}
    replica.engine.set_role(0, Role::Active).unwrap();
    replica.engine.set_role(0, Role::Replica).unwrap();
    relay.settle();
    assert!(replica.state().is_empty());
}

#[test]
fn a_change_of_role_waits_for_a_transaction_and_is_saved_after_its_data() {
    let node = Node::active();
    let (host, partition): (&TestHost, _) = (&node, node.partition(0));
    let ordering = host.store.data.writer().unwrap();
    let mut transaction = partition.begin().unwrap();
    let change = Edit::put(b"k", b"v").at(transaction.put(b"k", b"v").unwrap());
    std::thread::scope(|scope| {
        let demotion = scope.spawn(|| host.engine.set_role(0, Role::Dead));
        host.store
            .wait_until(|seen| seen.calls.contains_key(&Call::Writer));
        host.store.data.commit(0, &[change], Durability::Buffered);
        assert_eq!(partition.info().role, Some(Role::Active));
        transaction.publish(Durability::Buffered);
        drop(ordering);
        demotion.join().unwrap().unwrap();
    });
    assert!(matches!(
        partition.begin(),
        Err(Unavailable::NotActive {
            role: Role::Dead,
            ..
        })
    ));
    assert_eq!(
        node.transcript(&mut node.subscribe(Request::from_start())),
        "1"
    );
    let restarted = node.crashed();
    assert_eq!(
        (restarted.role(), restarted.get("k").as_deref()),
        (Role::Dead, Some("v"))
    );
}

#[test]
fn a_role_is_not_saved_if_the_data_could_not_be_synced() {
    let node = Node::active();
    node.write(0, &[Edit::put(b"k", b"v")], Durability::Buffered);
    node.store.inject(Call::Sync, Fault::Error);
    assert!(matches!(
        node.engine.set_role(0, Role::Dead),
        Err(AdminError::Store(_))
    ));
    assert_eq!(
        (node.info().role, node.crashed().role()),
        (None, Role::Active)
    );
}

#[test]
fn an_active_with_replicas_reopens_fenced_until_its_role_is_confirmed() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    source.put("synced", "v");
    source.write(
        0,
        &[Edit::put(b"only on the replica", b"v")],
        Durability::Buffered,
    );
    drop(Relay::following(&source, &replica));
    let source = source.crashed().crashed();
    assert!(source.info().unconfirmed && branch_starts(&source) == [0]);
    assert!(matches!(
        source.partition(0).begin(),
        Err(Unavailable::Unconfirmed { partition: 0, .. })
    ));
    let mut relay = Relay::between(&source, &replica);
    relay.add_stream(StreamFlags::empty());
    relay.settle();
    assert_eq!(
        (relay.take_replies().as_str(), replica.high()),
        ("ADD_STREAM NOT_MY_VBUCKET", 2)
    );

    source.engine.set_role(0, Role::Active).unwrap();
    assert_eq!(
        (branch_starts(&source), source.put("k", "v")),
        (vec![1, 0], 2)
    );
    assert_eq!(
        source.info().topology,
        Some(Topology::new(["a", "b"]).unwrap())
    );
    assert!(!Node::leading(["a"]).crashed().info().unconfirmed);
}

#[test]
fn a_subscription_goes_on_through_changes_of_role() {
    let (node, other) = (Node::active(), Node::replica());
    node.put("a", "v");
    drop(Relay::following(&node, &other));
    let mut feed = other.subscribe(Request::from_start());
    assert_eq!(other.transcript(&mut feed), "1");
    other.engine.set_role(0, Role::Active).unwrap();
    other.put("b", "v");
    other.engine.set_role(0, Role::Dead).unwrap();
    assert_eq!(other.transcript(&mut feed), "2");
    assert_eq!(
        Source::new(&other, ConsumerConfig::new("b")).send(Body::AddStream(StreamFlags::empty())),
        "ADD_STREAM NOT_MY_VBUCKET"
    );
}

#[test]
fn a_replica_emptied_for_a_purge_is_behind_until_it_has_all_that_still_stands() {
    for (log, regained_at) in [
        (&[(0xa, 0)][..], 8),
        (&[(0xb, 6), (0xa, 0)], 6),
        (&[(0xf, 0)], 1),
    ] {
        let replica = Node::replica();
        let mut source = Source::streaming(&replica);
        source.send_all([
            memory(1, 8),
            mutation(8, "k"),
            Body::StreamEnd(StreamEndReason::STATE_CHANGED),
        ]);
        source.add(StreamFlags::empty());
        source.roll_back(0);
        source.accept(log);
        for seqno in 1..=8 {
            assert_eq!(
                replica.info().behind_itself,
                seqno <= regained_at,
                "{log:?} before {seqno}"
            );
            source.send_all([memory(seqno, seqno), mutation(seqno, "k")]);
        }
        assert!(!replica.info().behind_itself);
    }
}

#[test]
fn a_promotion_in_mid_snapshot_forgets_a_purge_that_it_never_reached() {
    for restarts in [false, true] {
        let replica = Node::replica();
        let mut source = Source::streaming(&replica);
        source.send(Body::Marker(Marker {
            version: MarkerVersion::V2_2,
            end: Seqno(9),
            purge: Seqno(8),
            flags: MarkerFlags::DISK,
            ..Marker::default()
        }));
        source.mutations(1..=2);
        drop(source);
        replica.engine.promote_accepting_loss(0).unwrap();
        let promoted = if restarts { replica.crashed() } else { replica };
        promoted.engine.set_role(1, Role::Active).unwrap();
        let mut feed = promoted.subscribe(promoted.now());
        promoted.put("k", "v");
        promoted.evict();
        assert_eq!(promoted.transcript(&mut feed), "3", "restarts: {restarts}");
    }
}

#[test]
fn a_replica_that_has_yet_to_roll_back_does_not_outrank_one_with_a_confirmed_write() {
    let (a, b, c) = (
        Node::leading(["a", "b", "c"]),
        Node::replica(),
        Node::replica(),
    );
    a.put("shared", "v");
    drop(Relay::following(&a, &b));
    let _unconfirmed = ["k2", "k3"].map(|key| a.prepare(key, "v", Majority));
    a.engine.set_role(0, Role::Replica).unwrap();

    b.engine.set_role(0, Role::Active).unwrap();
    let chain = Topology::new(["b", "c", "a"]).unwrap();
    b.engine.set_topology(0, chain).unwrap();
    let mut write = b.prepare("k", "v", Majority);
    drop(Relay::following_as(&b, &c, ConsumerConfig::new("c")));
    assert_eq!(write.outcome(), Some(Ok(Seqno(3))));

    let (lost, infos) = (b.info().failover_log, [a.info(), c.info()]);
    let ranks = infos.map(|info| (info.high_prepared_seqno.0, info.high_prepared_on(&lost).0));
    assert_eq!(ranks, [(3, 1), (2, 2)]);
    assert_eq!(c.info().high_prepared_on(&[]), Seqno::ZERO);
    // A log that was read before the lost copy's last branch does not hold the replica back.
    assert_eq!(c.info().high_prepared_on(&lost[1..]), Seqno(2));
}

#[test]
fn the_host_of_a_coordinated_engine_can_change_no_role_and_no_topology() {
    let node = Node::leading(["a", "b"]);
    node.engine.set_coordinated();
    let before = node.engine.report(0);
    for outcome in [
        node.engine.set_role(0, Role::Replica),
        node.engine.promote_accepting_loss(0),
        node.engine.set_topology(0, None),
    ] {
        assert!(
            matches!(
                outcome,
                Err(AdminError::Refused {
                    cause: RoleError::Coordinated,
                    ..
                })
            ),
            "{outcome:?}"
        );
    }
    assert_eq!(node.engine.report(0), before);
}
