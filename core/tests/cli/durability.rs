//! What `put`, `delete` and `load` wait for when `--durability` is not given.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::process::Stdio;

use crate::bounds::metric;
use crate::support::*;

fn documents(ids: Range<u32>) -> String {
    String::from_iter(ids.map(|id| format!("{{\"id\":{id}}}\n")))
}

fn start_load(node: &Node) -> Running {
    Running::start(command(&["load", &node.address, "-", "--key", "id"]).stdin(Stdio::piped()))
}

fn feed(load: &mut Running, lines: &str) {
    let input = load.0.stdin.as_mut().unwrap();
    input.write_all(lines.as_bytes()).unwrap();
}

#[test]
fn a_put_and_a_delete_wait_for_the_replica_unless_told_not_to() {
    let (a, b) = Node::pair("1");
    b.until_caught_up_with(&a);
    b.pause();
    ok(&["put", &a.address, "old", "v", "--durability", "none"]);
    let waiting = [
        Running::start(&mut command(&["put", &a.address, "new", "v"])),
        Running::start(&mut command(&["delete", &a.address, "old"])),
    ];
    until(|| a.all_are("open_prepares", 2));
    assert_eq!(Vec::from_iter(a.documents().into_keys()), ["old"]);
    b.process().signal("CONT");
    for command in waiting {
        printed(command.finish());
    }
    assert_eq!(Vec::from_iter(a.documents().into_keys()), ["new"]);
    // The replica has synced both prepares.
    assert!(b.each("durable_seqno")[0].as_u64().unwrap() >= 3);
}

#[test]
fn a_durable_put_costs_the_active_node_at_most_two_syncs() {
    const PUTS: u64 = 20;
    let (a, b) = Node::pair("1");
    // Once a durable write has reached the replica, the node has saved all that it learns of that.
    a.put("first", "v");
    b.until_caught_up_with(&a);
    let before = metric(&a, "syncs_total");
    (0..PUTS).for_each(|key| a.put(&key.to_string(), "v"));
    let syncs = metric(&a, "syncs_total") - before;
    assert!((PUTS..=2 * PUTS).contains(&syncs), "{syncs}");
}

/// A plain write takes one seqno, and a durable one takes two.
#[test]
fn a_load_heeds_a_topology_that_comes_and_goes_while_it_runs() {
    let node = Node::single();
    let mut load = start_load(&node);
    feed(&mut load, &documents(0..5).repeat(2));
    until(|| node.all_are("high_seqno", 10));
    ok(&["topology", &node.address, "a"]);
    feed(&mut load, &documents(5..15));
    until(|| node.all_are("high_seqno", 30));
    ok(&["topology", &node.address, "--clear"]);
    feed(&mut load, &documents(15..25));
    assert_eq!(
        printed(load.finish()),
        "Loaded 30 documents; 5 of them replaced an earlier one with the same key.\n"
    );
    assert_eq!(node.each("high_seqno"), [40]);
}

#[test]
fn a_load_outlasts_the_limit_on_open_prepares_and_ends_with_each_keys_last_value() {
    let (a, b) = Node::pair("1");
    let line = |n: u32| format!("{{\"id\":{},\"n\":{n}}}", n % 6000);
    let file = a.path("documents");
    std::fs::write(
        &file,
        String::from_iter((0..12_000).map(|n| line(n) + "\n")),
    )
    .unwrap();
    let load = ok(&["load", &a.address, text(&file), "--key", "id"]);
    assert_eq!(
        load,
        "Loaded 12000 documents; 6000 of them replaced an earlier one with the same key.\n"
    );
    b.until_caught_up_with(&a);
    let expected = BTreeMap::from_iter((0..6000).map(|id| (id.to_string(), line(id + 6000))));
    assert!(a.documents() == expected && b.documents() == expected);
}

/// This test takes the 30 s for which a durable write waits.
#[test]
fn a_load_whose_replica_is_gone_ends_and_counts_only_what_was_confirmed() {
    let (a, mut b) = Node::pair("1");
    let mut load = start_load(&a);
    feed(&mut load, &documents(0..100));
    until(|| a.documents().len() == 100);
    b.kill();
    feed(&mut load, &documents(100..110).repeat(5));
    let message = error_message(load.finish());
    for part in [
        "line 101: ",
        "a majority of its topology",
        "Loaded 100 documents before",
    ] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(a.documents().len(), 100);
}

#[test]
fn a_topology_with_no_majority_refuses_the_default() {
    let node = Node::single();
    ok(&["topology", &node.address, "a", "-"]);
    fails(&["put", &node.address, "k", "v"], "give --durability none");
    let mut load = start_load(&node);
    feed(&mut load, &documents(0..3));
    let message = error_message(load.finish());
    assert!(
        message.contains("line 1: its partition has no topology that allows"),
        "{message}"
    );
    assert_eq!(node.each("high_seqno"), [0]);
}

/// Forwards requests, but raises the version of our own, so that the node seems to be older.
fn forward_in_a_newer_version(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    loop {
        let mut header = [0; 24];
        from.read_exact(&mut header)?;
        let mut body = vec![0; u32::from_be_bytes(header[8..12].try_into().unwrap()) as usize];
        from.read_exact(&mut body)?;
        if matches!(header[1], 0xea | 0xed) {
            body[0] += 1;
        }
        to.write_all(&[&header[..], &body].concat())?;
    }
}

#[test]
fn an_older_node_refuses_the_command_and_takes_no_write() {
    let node = Node::single();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (old, address) = (
        listener.local_addr().unwrap().to_string(),
        node.address.clone(),
    );
    std::thread::spawn(move || {
        for tool in listener.incoming().flatten() {
            let node = TcpStream::connect(&address).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &node, &mut &tool));
                let _ = forward_in_a_newer_version(&tool, &node);
                let _ = node.shutdown(Shutdown::Both);
            });
        }
    });
    let advice = "upgrade the server";
    fails(&["tail", &old], advice);
    fails(&["put", &old, "k", "v"], advice);
    let message = error_message(with_input(
        &["load", &old, "-", "--key", "id"],
        b"{\"id\":1}",
    ));
    assert!(message.contains(advice), "{message}");
    assert_eq!(node.each("high_seqno"), [0]);
}

#[test]
fn a_key_of_any_allowed_length_can_be_written_with_and_without_a_topology() {
    let (single, (a, _b)) = (Node::single(), Node::pair("1"));
    for node in [single, a] {
        for key in [254, 255, 16 << 10].map(|bytes| "k".repeat(bytes)) {
            node.put(&key, "v");
            assert_eq!(ok(&["get", &node.address, &key]), "v");
            ok(&["delete", &node.address, &key]);
            fails(&["get", &node.address, &key], "no such document");
        }
        let too_long = "k".repeat((16 << 10) + 1);
        fails(&["put", &node.address, &too_long, "v"], "16 KiB");
    }
}
