//! Promotions: which copy wins, what is refused, and what becomes of the others.

use seqfeed::dcp::wire::{Opcode, Status};
use seqfeed::partition_of;
use serde_json::json;

use crate::link::{FrameAction, Link};
use crate::operator::*;
use crate::support::*;

#[test]
fn a_replica_in_its_first_copy_is_not_promoted() {
    let mut a = Node::active();
    a.load_plainly(0..600);
    let (link, whole) = (Link::to(&a), a.each("high_seqno"));
    link.hold_after(200, Opcode::MUTATION);
    let mut b = Node::with(&["--name", "b", "--replica-of", &link.address]);
    link.until_holding();
    a.kill();
    link.cut();

    for _ in ["as it is", "after a restart"] {
        fails(&["promote", &b.address], "not whole");
        let (highs, mut controller) = (b.each("high_seqno"), Raw::connect(&b.address));
        let behind = Vec::from_iter((0..4).filter(|&id| highs[id] != whole[id]));
        assert!(behind.len() >= 3);
        for id in behind {
            fails(
                &["promote", &b.address, "--partition", &id.to_string()],
                "not whole",
            );
            assert_ne!(controller.set_role(id as u16, 1), Status::SUCCESS);
        }
        assert!(b.all_are("role", "replica"));
        b.kill();
        b.start(&[]);
    }

    assert!(
        a.refuses_to_start(&["--replica-of", &b.address])
            .contains("has not taken its place")
    );
    a.start(&[]);
    link.repair();
    b.until_caught_up_with(&a);
    a.assert_holds(0..600);
    b.assert_holds(0..600);
}

#[test]
fn a_live_active_node_is_not_replaced_and_does_not_rejoin_its_own_replica() {
    let (mut a, b, c) = trio();
    fails(&["promote", &b.address], "\"a\" is active and answers");
    assert!(b.all_are("role", "replica") && b.all_are("term", 0));
    a.load_durably(0..90);
    a.kill();
    assert!(
        a.refuses_to_start(&["--replica-of", &b.address])
            .contains("has not taken its place")
    );
    a.start(&[]);
    ok(&["confirm", &a.address]);
    for replica in [&b, &c] {
        replica.until_caught_up_with(&a);
        replica.assert_holds(0..90);
    }
}

#[test]
fn accepting_loss_stops_a_live_active_node_before_another_takes_writes() {
    let (a, b, c) = trio();
    a.load_durably(0..20);
    b.until_caught_up_with(&a);
    ok(&["promote", &b.address, "--accept-loss"]);
    a.assert_takes_no_write();
    b.load_durably(20..40);
    for replica in [&a, &c] {
        replica.until_caught_up_with(&b);
        replica.assert_holds(0..40);
    }
}

#[test]
fn each_partition_is_promoted_on_the_replica_that_is_ahead_in_it() {
    let mut a = Node::active();
    let links = [Link::to(&a), Link::to(&a)];
    let (b, c) = (
        Node::replica("b", &links[0].address),
        Node::replica("c", &links[1].address),
    );
    a.set_topology(&["a", "b", "c"], &[&b, &c]);
    for (link, kept) in links.iter().zip([0, 1]) {
        link.set_rule(move |frame| {
            let changes = [
                Opcode::SNAPSHOT_MARKER,
                Opcode::MUTATION,
                Opcode::PREPARE,
                Opcode::COMMIT,
            ];
            let is_change = frame.is_from_the_node && changes.contains(&frame.opcode);
            match is_change && frame.partition % 2 != kept {
                true => FrameAction::Discard,
                false => FrameAction::Pass,
            }
        });
    }
    a.load_durably(0..100);
    a.kill();

    fails(&["promote", &b.address], "partitions 1,3: \"c\" is ahead");
    assert!(b.all_are("role", "replica"));
    for _ in ["once", "again"] {
        ok(&["promote", &b.address, &c.address]);
        assert_eq!(b.each("role"), ["active", "replica", "active", "replica"]);
        assert_eq!(c.each("role"), ["replica", "active", "replica", "active"]);
    }
    // The two still make a majority, so the topology stays and durable writes go on.
    assert_eq!(b.each("topology")[0], json!([["b", "a", "c"]]));
    b.load_durably(100..120);
    until(|| {
        [&b, &c]
            .iter()
            .all(|node| node.all_are("whole", true) && node.documents() == numbered(0..120))
    });

    a.start(&[]);
    until(|| {
        a.all_are("role", "replica") && a.all_are("streaming", true) && a.all_are("lag_seqnos", 0)
    });
    a.assert_holds(0..120);
}

#[test]
fn the_one_survivor_of_a_trio_needs_consent_and_so_does_the_replica_that_has_more() {
    let (mut a, mut b, mut c) = trio();
    a.load_durably(0..20);
    b.until_caught_up_with(&a);
    b.stop();
    a.load_durably(20..60);
    c.until_caught_up_with(&a);
    a.kill();
    c.kill();
    b.start(&[]);

    fails(
        &["promote", &b.address],
        "[\"a\", \"c\"] may have durable writes",
    );
    assert!(b.all_are("role", "replica"));
    ok(&["promote", &b.address, "--accept-loss"]);
    assert!(b.all_are("topology", json!(null)));
    b.load_plainly(100..110);

    c.start(&["--replica-of", &b.address]);
    c.until_health("degraded", "acknowledged as durable");
    b.until_health("degraded", "\"c\" has durable writes");
    fails(&["follow", &c.address, &b.address], "--demote");
    c.assert_holds(0..60);
    ok(&["follow", &c.address, &b.address, "--demote"]);
    c.until_caught_up_with(&b);
    c.assert_holds((0..20).chain(100..110));
    assert_eq!(c.rolled_back(), numbered(20..60));
}

#[test]
fn a_frozen_active_node_stops_taking_writes_when_it_thaws_after_a_promotion() {
    let (a, b) = pair();
    a.load_durably(0..20);
    b.until_caught_up_with(&a);
    a.pause();
    ok(&["promote", &b.address]);
    b.load_plainly(20..40);
    a.process().signal("CONT");
    // The old active node may not know of the promotion yet, but it can get no majority.
    error_message(with_input(&["put", &a.address, "late", "v"], b""));
    until(|| a.each("role").iter().all(|role| role != "active"));
    a.assert_takes_no_write();

    ok(&["follow", &a.address, &b.address]);
    a.until_caught_up_with(&b);
    a.assert_holds(0..40);
    b.assert_holds(0..40);
}

#[test]
fn an_active_node_that_its_replicas_cannot_reach_learns_of_their_promotion_by_asking() {
    let a = Node::active();
    let link = Link::to(&a);
    let (b, c) = (
        Node::replica("b", &link.address),
        Node::replica("c", &link.address),
    );
    a.set_topology(&["a", "b", "c"], &[&b, &c]);
    a.load_durably(0..20);
    [&b, &c]
        .iter()
        .for_each(|node| node.until_caught_up_with(&a));
    link.cut();
    ok(&["promote", &b.address]);
    b.load_durably(20..40);
    until(|| a.all_are("role", "replica"));
    a.until_caught_up_with(&b);
    a.assert_holds(0..40);
}

#[test]
fn a_chain_of_four_takes_durable_writes_with_one_replica_down_and_not_with_two() {
    let mut a = Node::active();
    let [b, mut c, mut d] = ["b", "c", "d"].map(|name| Node::replica(name, &a.address));
    a.set_topology(&["a", "b", "c", "d"], &[&b, &c, &d]);
    d.kill();
    printed(a.start_loading(&numbered(0..40), &[]).finish());
    c.kill();
    let load = a.start_loading(&numbered([40]), &[]);
    until(|| b.each("open_prepares")[usize::from(partition_of(b"40", 4))] == 1);
    a.assert_holds(0..40);
    d.start(&[]);
    printed(load.finish());

    a.kill();
    ok(&["promote", &b.address, &d.address]);
    until(|| {
        [&b, &d]
            .iter()
            .all(|node| node.all_are("whole", true) && node.documents() == numbered(0..41))
    });
}

#[test]
fn the_replicas_that_a_promotion_seals_do_not_stop_its_candidate() {
    let (mut a, mut b, mut c) = trio();
    a.load_durably(0..20);
    // The active node is now the last by name.
    ok(&["move", &a.address, &c.address]);
    for _ in 0..3 {
        for node in [&mut c, &mut b, &mut a] {
            node.kill();
            node.start(&[]);
        }
        ok(&["promote", &a.address, &b.address, &c.address]);
        assert!(c.all_are("role", "active"));
    }
}
