//! Nodes that come back from an old copy of their folder, from another's, with none, or elsewhere.

use std::sync::mpsc;

use seqfeed::dcp::wire::Opcode;

use crate::link::{FrameAction, Link, REPORTS};
use crate::operator::*;
use crate::support::*;

#[test]
fn an_active_node_from_an_old_copy_is_neither_confirmed_nor_moved_and_its_replica_takes_over() {
    let (mut a, b) = pair();
    a.load_durably(0..10);
    let backup = a.backup();
    a.load_durably(10..100);
    b.until_caught_up_with(&a);
    a.kill();
    a.restore(&backup);
    a.start(&[]);

    for command in [
        &["move", &a.address, &b.address][..],
        &["confirm", &a.address],
    ] {
        let message = error_message(with_input(command, b""));
        assert!(
            message.contains("\"b\" is ahead") && message.contains("`seqfeed promote`"),
            "{message}"
        );
        a.assert_takes_no_write();
        b.assert_holds(0..100);
    }
    a.until_health("failing", "behind \"b\"");

    ok(&["promote", &a.address, &b.address]);
    assert!(b.all_are("role", "active"));
    b.load_durably(100..110);
    a.until_caught_up_with(&b);
    a.assert_holds(0..110);
}

#[test]
fn a_loss_that_was_accepted_once_does_not_cover_a_source_that_comes_back_empty() {
    let mut a = Node::active();
    let mut b = Node::replica("b", &a.address);
    a.load_plainly(0..100);
    b.until_caught_up_with(&a);
    ok(&["follow", &b.address, &a.address, "--demote"]);
    a.kill();
    std::fs::remove_dir_all(a.path("data")).unwrap();
    a.start(&["--name", "a", "--partitions", "4"]);
    for _ in ["as it is", "after a restart"] {
        b.until_health("degraded", "shares no history");
        b.assert_holds(0..100);
        b.kill();
        b.start(&["--replica-of", &a.address]);
    }

    a.stop();
    ok(&["promote", &b.address]);
    a.start(&["--replica-of", &b.address]);
    a.until_caught_up_with(&b);
    a.assert_holds(0..100);
}

/// Returns "a", its replica "b" behind a link, and a clone of "b" that has been refused.
fn pair_and_clone() -> (Node, Node, Node, Link) {
    let a = Node::active();
    let link = Link::to(&a);
    let b = Node::replica("b", &link.address);
    a.set_topology(&["a", "b"], &[&b]);
    a.load_durably(0..10);
    b.until_caught_up_with(&a);
    let mut clone = b.backup();
    clone.start(&["--replica-of", &a.address]);
    clone.until_health("degraded", "another node of the same name");
    a.until_health("degraded", "a second node named \"b\"");
    (a, b, clone, link)
}

#[test]
fn a_copy_of_a_replica_acknowledges_nothing_while_the_replica_is_connected() {
    let (mut a, b, clone, link) = pair_and_clone();
    link.hold_after(0, Opcode::PREPARE);
    let load = a.start_loading(&numbered(10..100), &[]);
    link.until_holding();
    a.assert_holds(0..10);
    link.repair();
    printed(load.finish());
    clone.assert_holds(0..10);
    a.kill();
    ok(&["promote", &b.address]);
    until(|| b.documents() == numbered(0..100));
}

#[test]
fn writes_that_a_copy_acknowledged_once_the_replica_was_gone_are_not_given_up_for_the_replica() {
    let (mut a, b, clone, link) = pair_and_clone();
    link.cut();
    a.load_durably(10..100);
    clone.until_caught_up_with(&a);
    a.kill();
    // Nothing that the first "b" can reach knows of the second.
    ok(&["promote", &b.address]);
    assert!(
        a.refuses_to_start(&["--replica-of", &b.address])
            .contains("acknowledged as durable")
    );
    a.start(&[]);
    a.assert_holds(0..100);
    clone.assert_holds(0..100);
}

#[test]
fn a_replica_keeps_the_new_address_of_a_source_that_has_changed_it() {
    let (mut a, b) = pair();
    a.load_durably(0..10);
    a.stop();
    a.address = free_address();
    a.start(&[]);
    ok(&["confirm", &a.address]);
    // The replica's stream waits while it asks twice about its peers. It knows "a" by its old
    // address.
    let (link, (asked, questions)) = (Link::to(&a), mpsc::channel());
    let mut is_streaming = false;
    link.set_rule(move |frame| {
        is_streaming |= frame.opcode == Opcode::STREAM_REQUEST;
        if is_streaming && frame.opcode == REPORTS && !frame.is_from_the_node {
            let _ = asked.send(());
        }
        match frame.opcode {
            Opcode::STREAM_REQUEST if frame.is_from_the_node => FrameAction::Hold,
            _ => FrameAction::Pass,
        }
    });
    let follow = Running::start(&mut command(&["follow", &b.address, &link.address]));
    (0..2).for_each(|_| questions.recv_timeout(DEADLINE).unwrap());
    assert!(b.all_are("source", &*link.address));
    link.repair();
    printed(follow.finish());
    a.load_durably(10..20);
    b.until_caught_up_with(&a);
    b.assert_holds(0..20);
}
