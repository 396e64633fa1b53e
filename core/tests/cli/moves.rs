//! Moves that are cut, frozen or raced, and the replicas that they leave behind.

use std::time::{Duration, Instant};

use seqfeed::dcp::wire::Opcode;
use serde_json::json;

use crate::link::{FrameAction, Link, REPORTS};
use crate::operator::*;
use crate::support::*;

#[test]
fn a_confirmation_that_a_move_overtakes_fails() {
    let (mut a, mut b) = (Node::active(), Node::new());
    b.address = free_address();
    let link = Link::to(&b);
    b.start(&[
        "--name",
        "b",
        "--replica-of",
        &a.address,
        "--advertise",
        &link.address,
    ]);
    a.set_topology(&["a", "b"], &[&b]);
    a.load_durably(0..20);
    a.stop();
    a.start(&[]);

    // Only the confirmation asks about just this partition. Its reply is held until after the move.
    let mut asker = None;
    link.set_rule(move |frame| {
        if frame.opcode == REPORTS && frame.body.ends_with(b"[0]") {
            asker = Some(frame.connection);
        }
        match frame.is_from_the_node && asker == Some(frame.connection) {
            true => FrameAction::Hold,
            false => FrameAction::Pass,
        }
    });
    let confirm = Running::start(&mut command(&["confirm", &a.address, "--partition", "0"]));
    link.until_holding();
    ok(&["move", &a.address, &b.address]);
    link.repair();
    let message = error_message(confirm.finish());
    assert!(message.contains("is a replica of"), "{message}");
    assert!(a.all_are("role", "replica") && b.all_are("role", "active"));
    b.load_durably(20..40);
    a.until_caught_up_with(&b);
    a.assert_holds(0..40);
}

#[test]
fn a_confirmation_in_the_middle_of_a_move_makes_nothing_active_twice() {
    let (mut a, b) = pair();
    a.load_durably(0..20);
    a.stop();
    a.start(&[]);
    let link = Link::to(&a);
    link.hold_after(1, Opcode::SET_VBUCKET_STATE);
    let moving = Running::start(&mut command(&[
        "move",
        &link.address,
        &b.address,
        "--partition",
        "0",
    ]));
    link.until_holding();
    fails(
        &["confirm", &a.address, "--partition", "0"],
        "is moving to \"b\"",
    );
    link.repair();
    printed(moving.finish());
    assert_eq!(
        [&a.each("role")[0], &b.each("role")[0]],
        ["replica", "active"]
    );
    until(|| b.documents() == numbered(0..20));
}

#[test]
fn the_other_replicas_follow_a_move() {
    let (mut a, b, c) = trio();
    a.load_durably(0..20);
    ok(&["move", &a.address, &b.address]);
    a.kill();
    b.load_durably(20..40);
    assert!(c.all_are("source", &*b.address) && c.all_are("topology", json!([["b", "a", "c"]])));
    c.until_caught_up_with(&b);
    c.assert_holds(0..40);
}

#[test]
fn a_move_that_is_cut_as_its_destination_becomes_pending_is_reported_and_recovers() {
    let (a, b) = pair();
    a.load_durably(0..20);
    let link = Link::to(&a);
    link.set_rule(|frame| {
        match frame.opcode == Opcode::SET_VBUCKET_STATE && !frame.is_from_the_node {
            true => FrameAction::Cut,
            false => FrameAction::Pass,
        }
    });
    let arguments = ["move", &link.address, &b.address];
    fails(&arguments, "the same command goes on");
    b.until_health("degraded", "pending, as the destination of a move");
    assert!(a.all_are("role", "active"));

    link.repair();
    b.until_health("ok", "");
    assert!(b.all_are("role", "replica"));
    a.load_durably(20..40);
    ok(&arguments);
    assert!(b.all_are("role", "active"));
    b.assert_holds(0..40);
}

#[test]
fn a_move_that_is_cut_once_its_source_has_stopped_is_reported_and_finished_by_the_same_command() {
    let (a, b) = pair();
    a.load_durably(0..20);
    let link = Link::to(&a);
    link.cut_after(1, Opcode::SET_VBUCKET_STATE);
    let arguments = ["move", &link.address, &b.address, "--partition", "0"];
    fails(&arguments, "the same command goes on");
    a.until_health("degraded", "partition 0: moving to \"b\"");
    b.until_health("degraded", "partition 0: pending");

    link.repair();
    ok(&arguments);
    assert_eq!(
        [&a.each("role")[0], &b.each("role")[0]],
        ["replica", "active"]
    );
    a.load_durably(20..40);
    until(|| b.documents() == numbered(0..40));
}

/// Freezes a node before a move or in the middle of it, and moves again after the thaw.
fn move_with_a_frozen_node(is_the_source: bool, is_under_way: bool) {
    let (a, b) = pair();
    a.load_durably(0..20);
    let (link, frozen) = (Link::to(&a), if is_the_source { &a } else { &b });
    let arguments = ["move", &link.address, &b.address];
    match is_under_way {
        true => link.hold_after(0, Opcode::SET_VBUCKET_STATE),
        false => frozen.pause(),
    }
    let moving = Running::start(&mut command(&arguments));
    if is_under_way {
        link.until_holding();
        frozen.pause();
        link.repair();
    }
    let silent_since = Instant::now();
    let message = error_message(moving.finish());
    let waited = silent_since.elapsed();
    assert!(waited < Duration::from_secs(20), "{waited:?}: {message}");

    frozen.process().signal("CONT");
    ok(&arguments);
    assert!(a.all_are("role", "replica") && b.all_are("role", "active"));
    b.load_durably(20..40);
    b.assert_holds(0..40);
}

/// The cases wait for their timeouts side by side.
#[test]
fn a_move_gives_up_on_a_frozen_node() {
    std::thread::scope(|scope| {
        for (is_the_source, is_under_way) in [(false, false), (false, true), (true, true)] {
            scope.spawn(move || move_with_a_frozen_node(is_the_source, is_under_way));
        }
    });
}
