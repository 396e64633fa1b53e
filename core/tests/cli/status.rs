//! `seqfeed status`.

use std::io::Read;

use seqfeed::dcp::wire::Opcode;

use crate::link::Link;
use crate::support::*;

#[test]
fn json_is_printed_before_the_last_partition_is_asked_about() {
    let node = Node::with(&["--name", "a", "--partitions", "1024"]);
    let mut keys = (0..).map(|n: u32| n.to_string());
    let key = keys.find(|key| seqfeed::partition_of(key.as_bytes(), 1024) == 1023);
    let mut status = Running::start(&mut command(&["status", &node.address, "--json"]));
    // The rest is more than a pipe holds, so the command waits here.
    let stdout = status.0.stdout.as_mut().unwrap();
    stdout.read_exact(&mut [0]).unwrap();
    node.put(&key.unwrap(), "v");
    let all = json_lines(&format!("{{{}", printed(status.finish()))).remove(0);
    let partitions = all["partitions"].as_array().unwrap();
    assert!((partitions.iter().map(|row| row["partition"].as_u64())).eq((0..1024).map(Some)));
    assert_eq!(all["name"], "a");
    assert_eq!(partitions[1023]["high_seqno"], 1);
}

#[test]
fn a_replicas_lag_is_known_for_every_partition_until_its_source_goes() {
    let (mut a, b) = Node::pair("130");
    b.until_caught_up_with(&a);
    assert!(b.all_are("lag_seqnos", 0));
    a.kill();
    assert!(b.all_are("lag_seqnos", ()));
}

#[test]
fn only_a_whole_replica_is_promotable() {
    let a = Node::single();
    (0..3).for_each(|n| a.put(&n.to_string(), "v"));
    let link = Link::to(&a);
    link.hold_after(1, Opcode::MUTATION);
    let b = Node::with(&["--name", "b", "--replica-of", &link.address]);
    link.until_holding();
    assert!(b.all_are("promotable", false));
    link.repair();
    b.until_caught_up_with(&a);
    assert!(b.all_are("promotable", true) && b.all_are("consistent", true));
    assert!(a.all_are("promotable", false) && a.all_are("consistent", true));
}
