//! What `/health` and `status` say of a node whose chain is not as it should be.

use std::net::TcpStream;

use seqfeed::dcp::wire::Opcode;
use serde_json::json;

use crate::link::Link;
use crate::operator::*;
use crate::support::*;

#[test]
fn two_nodes_that_follow_each_other_are_not_ok() {
    let (mut a, mut b) = (Node::new(), Node::new());
    (a.address, b.address) = (free_address(), free_address());
    a.start(&[
        "--name",
        "a",
        "--partitions",
        "4",
        "--replica-of",
        &b.address,
    ]);
    b.start(&["--name", "b", "--replica-of", &a.address]);
    for node in [&a, &b] {
        node.until_health("not_ready", "not whole yet");
        node.assert_takes_no_write();
    }
}

#[test]
fn replicas_that_have_data_and_follow_each_other_are_not_ok_and_can_be_promoted() {
    let mut a = Node::active();
    let (b, c) = (
        Node::replica("b", &a.address),
        Node::replica("c", &a.address),
    );
    a.load_plainly(0..20);
    [&b, &c]
        .iter()
        .for_each(|node| node.until_caught_up_with(&a));
    a.kill();
    ok(&["follow", &b.address, &c.address]);
    ok(&["follow", &c.address, &b.address]);
    for node in [&b, &c] {
        node.until_health("degraded", "lead to no active copy");
        assert!(node.all_are("lag_seqnos", json!(null)));
    }
    ok(&["promote", &b.address]);
    b.load_plainly(20..40);
    c.until_caught_up_with(&b);
    c.assert_holds(0..40);
    c.until_health("ok", "");
}

#[test]
fn an_active_node_whose_replica_is_gone_is_degraded_and_says_how_far_that_lags() {
    let (a, mut b) = pair();
    a.load_durably(0..20);
    b.until_caught_up_with(&a);
    a.until_health("ok", "");
    b.kill();
    a.until_health("degraded", "\"b\" has no stream, and lags by 0 seqnos");
    a.load_plainly(20..50);
    a.until_health("degraded", "\"b\" has no stream, and lags by 30 seqnos");
    assert_eq!(a.sum("lag_seqnos"), 30);
    assert!(
        a.each("absent_replicas")
            .iter()
            .all(|list| list[0]["name"] == "b")
    );

    b.start(&[]);
    b.until_caught_up_with(&a);
    a.until_health("ok", "");
    b.assert_holds(0..50);
}

#[test]
fn a_replica_of_a_replica_has_the_lag_and_the_health_of_its_whole_chain() {
    let mut a = Node::active();
    let link = Link::to(&a);
    let b = Node::replica("b", &link.address);
    let c = Node::replica("c", &b.address);
    a.load_plainly(0..20);
    c.until_caught_up_with(&a);
    link.hold_after(0, Opcode::SNAPSHOT_MARKER);
    a.load_plainly(20..50);
    assert_eq!(c.sum("lag_seqnos"), 30);
    link.repair();
    c.until_caught_up_with(&a);

    a.kill();
    c.until_health("degraded", "lead to no active copy");
    assert!(c.all_are("streaming", true) && c.all_are("lag_seqnos", json!(null)));
    c.assert_holds(0..50);
    a.start(&[]);
    a.load_plainly(50..60);
    c.until_caught_up_with(&a);
    c.until_health("ok", "");
    c.assert_holds(0..60);
}

#[test]
fn a_new_replica_is_not_ready_and_cannot_be_read_to_its_end_until_its_first_copy_is_whole() {
    let a = Node::active();
    a.load_plainly(0..500);
    let link = Link::to(&a);
    link.hold_after(10, Opcode::MUTATION);
    let b = Node::with(&["--name", "b", "--replica-of", &link.address]);
    link.until_holding();
    b.until_health("not_ready", "partitions 0-3: not whole yet");
    assert!(b.all_are("whole", false));
    fails(&["tail", &b.address, "--to-now"], "not whole yet");
    link.repair();
    b.until_health("ok", "");
    b.assert_holds(0..500);
}

#[test]
fn a_replica_that_starts_before_its_source_waits_to_learn_its_partitions() {
    let (mut a, mut b) = (Node::new(), Node::new());
    (a.address, b.http) = (free_address(), free_address());
    b.spawn(&mut b.serve_command(&["--name", "b", "--replica-of", &a.address, "--http", &b.http]));
    until(|| b.log().contains("waiting for the source") && TcpStream::connect(&b.http).is_ok());
    b.until_health("not_ready", "waiting for its source");

    a.start(&["--name", "a", "--partitions", "4"]);
    a.load_plainly(0..20);
    b.until_listening();
    b.until_caught_up_with(&a);
    assert_eq!(b.each("role"), ["replica"; 4]);
    b.assert_holds(0..20);
}
