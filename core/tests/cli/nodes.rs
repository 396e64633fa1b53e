//! Two nodes: status, moves, failover, and coming back.

use std::io::Write;
use std::process::Stdio;

use seqfeed::dcp::wire::Opcode;
use serde_json::json;

use crate::link::Link;
use crate::support::*;

#[test]
fn every_majority_write_outlives_a_move_a_kill_and_a_promotion() {
    let (a, mut b) = Node::pair("64");
    let arguments = [
        "load",
        &a.address,
        "-",
        "--key",
        "id",
        "--durability",
        "majority",
    ];
    let mut load = Running::start(command(&arguments).stdin(Stdio::piped()));
    let mut input = load.0.stdin.take().unwrap();
    let typist = std::thread::spawn(move || {
        // The input is paced, to spare two busy cores. It ends when `load` does.
        (0..)
            .take_while(|id| writeln!(input, "{{\"id\":{id}}}").is_ok())
            .for_each(|_: u64| std::thread::sleep(std::time::Duration::from_millis(1)));
    });
    let has_acknowledged = |node: &Node| {
        !node
            .http_get("/metrics")
            .1
            .contains("\nseqfeed_writes_total 0\n")
    };
    until(|| has_acknowledged(&a));
    assert!(ok(&["move", &a.address, &b.address]).starts_with("Moved 64 partitions"));
    assert!(a.all_are("role", "replica") && b.all_are("topology", json!([["b", "a"]])));
    let moved = b.documents().len();
    until(|| b.documents().len() > moved + 500);
    b.kill();

    let message = error_message(load.finish());
    typist.join().unwrap();
    let acknowledged: usize = message
        .split_once("Loaded ")
        .unwrap()
        .1
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(ok(&["promote", &a.address]).starts_with("Promoted 64 partitions.\n"));
    let documents = a.documents();
    assert!(
        acknowledged > 0 && (0..acknowledged).all(|id| documents.contains_key(&id.to_string())),
        "{message}"
    );
    fails(
        &["put", &a.address, "k", "v", "--durability", "majority"],
        "no topology",
    );

    b.start(&["--replica-of", &a.address]);
    b.until_caught_up_with(&a);
    assert_eq!(b.documents(), documents);
}

#[test]
fn a_promotion_commits_a_write_that_the_replica_has_only_as_a_prepare() {
    let (mut a, b) = Node::pair("1");
    // A majority is three, and "c" never answers, so the write stays open.
    ok(&["topology", &a.address, "a", "b", "c", "-"]);
    let put = Running::start(&mut command(&[
        "put",
        &a.address,
        "k",
        "v",
        "--durability",
        "majority",
    ]));
    until(|| b.all_are("open_prepares", 1));
    a.kill();
    error_message(put.finish());
    ok(&["promote", &b.address]);
    assert_eq!(
        (b.documents()["k"].as_str(), b.each("topology")),
        ("v", vec![json!(null)])
    );
}

#[test]
fn each_node_follows_the_other_after_a_partial_move_even_when_restarted_as_before() {
    let mut a = Node::with(&["--name", "a", "--partitions", "2"]);
    let source = a.address.clone();
    let mut b = Node::with(&["--name", "b", "--replica-of", &source]);
    for _ in 0..2 {
        ok(&["move", &a.address, &b.address, "--partition", "1"]);
    }
    fails(
        &["move", &a.address, &b.address, "--partition", "2"],
        "there is no partition 2",
    );
    fails(&["move", &a.address, &a.address], "both named \"a\"");
    a.stop();
    b.stop();
    a.start(&[]);
    b.start(&["--replica-of", &source]);
    assert_eq!(
        [a.each("role"), b.each("role")],
        [["active", "replica"], ["replica", "active"]]
    );
    let lines = String::from_iter((0..50).map(|id| format!("{{\"id\":{id}}}\n")));
    printed(with_input(
        &["load", &a.address, "-", "--key", "id"],
        lines.as_bytes(),
    ));
    until(|| a.documents().len() == 50 && b.documents().len() == 50 && a.all_are("lag_seqnos", 0));
    let table = ok(&["status", &a.address]);
    let rows = Vec::from_iter(
        table
            .lines()
            .skip(1)
            .map(|row| Vec::from_iter(row.split_whitespace())),
    );
    assert_eq!(
        rows[0],
        [
            "PARTITION",
            "ROLE",
            "SEQNO",
            "DURABLE",
            "LAG",
            "PREPARES",
            "TOPOLOGY",
            "SOURCE"
        ]
    );
    assert_eq!(
        [rows[2][0], rows[2][1], rows[2][4], rows[2][7]],
        ["1", "replica", "0", &b.address]
    );
}

#[test]
fn the_old_active_node_comes_back_as_a_replica_and_gives_up_what_was_never_replicated() {
    let mut a = Node::single();
    let mut b = Node::with(&["--name", "b", "--replica-of", &a.address]);
    a.put("shared", "v");
    b.until_caught_up_with(&a);
    b.stop();
    a.put("unreplicated", "v");
    a.kill();
    b.start(&[]);
    assert_eq!(b.each("lag_seqnos"), [json!(null)]);
    ok(&["promote", &b.address]);
    b.put("new", "v");
    a.start(&["--replica-of", &b.address]);
    a.until_caught_up_with(&b);
    assert_eq!(Vec::from_iter(a.documents().into_keys()), ["new", "shared"]);
}

#[test]
fn writes_that_a_source_never_had_are_given_up_only_on_request() {
    let (mut node, mut stranger) = (
        Node::single(),
        Node::with(&["--name", "b", "--partitions", "1"]),
    );
    node.put("precious", "v");
    node.stop();
    let source = stranger.address.clone();
    let start = |node: &Node| {
        error_message(Running::start(&mut node.serve_command(&["--replica-of", &source])).finish())
    };
    assert!(start(&node).contains("shares no history with its source"));
    stranger.stop();
    assert!(start(&node).contains(&format!("cannot connect to {source}")));
    stranger.start(&[]);
    node.start(&[]);
    fails(
        &["move", &source, &node.address],
        "FROM must be the only active node",
    );
    fails(&["follow", &node.address, &source], "--demote");
    assert_eq!(node.documents().len(), 1);
    ok(&["follow", &node.address, &source, "--demote"]);
    until(|| node.all_are("streaming", true));
    assert!(node.documents().is_empty());
}

#[test]
fn a_promoted_node_keeps_its_writes_when_its_old_source_is_back_and_its_command_line_is_not_changed()
 {
    let mut a = Node::single();
    let source = a.address.clone();
    let mut b = Node::with(&["--name", "b", "--replica-of", &source]);
    a.put("shared", "v");
    b.until_caught_up_with(&a);
    a.kill();
    ok(&["promote", &b.address]);
    b.stop();
    b.start(&["--replica-of", &source]);
    let warnings = |node: &Node| {
        node.log()
            .matches("has not taken their place, or cannot be asked")
            .count()
    };
    assert_eq!(warnings(&b), 1);
    b.stop();
    a.start(&[]);
    b.start(&["--replica-of", &source]);
    assert_ne!(a.each("role"), ["active"]);
    assert!(b.all_are("role", "active") && b.documents().len() == 1);
    assert_eq!(warnings(&b), 2);
}

#[test]
fn a_topology_starts_with_its_node_and_a_replica_has_none() {
    let (a, b) = Node::pair("1");
    fails(
        &["topology", &a.address, "b", "a"],
        "must start with this node, \"a\"",
    );
    fails(&["topology", &b.address, "b"], "only an active partition");
    let typo = with_input(&["topology", &a.address, "a", "c", "-"], b"");
    assert!(String::from_utf8_lossy(&typo.stderr).contains("no replica named \"c\""));
    assert_eq!(a.each("topology"), [json!([["a", "c", null]])]);
    ok(&["topology", &a.address, "--clear"]);
    assert_eq!(a.each("topology"), [json!(null)]);
}

#[test]
fn a_replica_keeps_its_data_when_its_source_comes_back_empty() {
    let (mut a, b) = Node::pair("1");
    ok(&[
        "put",
        &a.address,
        "k",
        "v",
        "--durability",
        "persist-on-majority",
    ]);
    b.until_caught_up_with(&a);
    a.kill();
    std::fs::remove_dir_all(a.path("data")).unwrap();
    a.start(&["--name", "a", "--partitions", "1"]);
    until(|| b.http_get("/health").1.contains("shares no history"));
    fails(
        &["follow", &b.address, &a.address],
        "--demote` gives up its writes",
    );
    assert_eq!(b.documents().len(), 1);
}

#[test]
fn a_replica_that_has_rolled_back_and_not_caught_up_is_promoted_only_with_consent() {
    let (mut a, b) = (
        Node::single(),
        Node::with(&["--name", "b", "--partitions", "1"]),
    );
    a.put("theirs", "v");
    b.put("own", "v");
    let link = Link::to(&a);
    link.hold_after(0, Opcode::MUTATION);
    ok(&["follow", &b.address, &link.address, "--demote"]);
    until(|| b.all_are("streaming", true));
    a.kill();
    fails(&["promote", &b.address], "--accept-loss");
    ok(&["promote", &b.address, "--accept-loss"]);
    assert!(b.all_are("role", "active") && b.documents().is_empty());
}
