//! A node that comes back with an empty folder, under its old name and address.

use crate::operator::*;
use crate::support::*;

fn wipe(node: &mut Node) {
    node.kill();
    std::fs::remove_dir_all(node.path("data")).unwrap();
}

#[test]
fn an_empty_node_is_stopped_and_is_neither_promoted_nor_read() {
    let (mut a, b) = pair();
    a.load_durably(0..20);
    wipe(&mut a);
    ok(&["promote", &b.address]);
    a.start(&["--name", "a", "--partitions", "4"]);
    a.until_health("failing", "replaced by");
    fails(&["promote", &a.address], "is active and answers");
    fails(&["tail", &a.address, "--to-now"], "not whole");

    ok(&["follow", &a.address, &b.address]);
    a.until_caught_up_with(&b);
    a.assert_holds(0..20);
}

#[test]
fn an_empty_node_is_stopped_even_if_it_has_taken_writes() {
    let (a, mut b) = pair();
    a.load_durably(0..20);
    wipe(&mut b);
    a.pause();
    b.start(&["--name", "b", "--partitions", "4"]);
    b.load_plainly(20..40);
    a.process().signal("CONT");
    until(|| b.all_are("role", "dead"));
    assert!(a.all_are("role", "active"));
}

#[test]
fn a_node_is_not_confirmed_beside_an_empty_one_that_was_promoted() {
    let (mut a, mut b) = pair();
    a.load_durably(0..20);
    a.kill();
    wipe(&mut b);
    b.start(&[
        "--name",
        "b",
        "--partitions",
        "4",
        "--replica-of",
        &a.address,
    ]);
    ok(&["promote", &b.address, "--accept-loss"]);
    a.start(&[]);
    fails(&["confirm", &a.address], "is active and answers");
}

#[test]
fn a_member_that_was_filled_from_a_stale_replica_does_not_count_towards_a_promotion() {
    let (mut a, mut b, mut c) = trio();
    c.kill();
    a.load_durably(0..20);
    a.kill();
    wipe(&mut b);
    c.start(&[]);
    b.start(&["--name", "b", "--replica-of", &c.address]);
    until(|| b.all_are("whole", true));
    fails(&["promote", &c.address, &b.address], "cannot tell");
}
