//! `seqfeed backup`, and each way of restoring one that the manual gives for a cluster without etcd.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use seqfeed::dcp::wire::Opcode;

use crate::collections::{key_in, split_pair};
use crate::link::Link;
use crate::operator::*;
use crate::support::*;

/// Returns a node that has not been started, whose folder is a backup of `addresses`.
fn back_up(addresses: &str) -> Node {
    let copy = Node::new();
    ok(&["backup", addresses, text(&copy.path("data"))]);
    copy
}

#[test]
fn a_backup_restores_alone_with_its_collections_and_readers_resume_or_are_rolled_back() {
    let mut a = Node::with(&["--name", "a", "--partitions", "4", "--collection", "users"]);
    let [early, late] = ["early", "late"].map(|name| a.path(name));
    let tail = |node: &Node, options: &[&str]| {
        ok(&[&["tail", &node.address, "--to-now"], options].concat())
    };
    let mut mirrors = [(); 3].map(|()| Mirror::default());
    let readers = [
        ["--position", text(&early)],
        ["--position", text(&late)],
        ["--subscriber", "search"],
    ];
    // A mirror takes only documents, so the readers start after the collection's events.
    for reader in &readers {
        tail(&a, reader);
    }
    a.load_plainly(0..50);
    mirrors[0].apply(&tail(&a, &readers[0]));
    a.load_plainly(50..100);
    let mut copy = back_up(&a.address);
    a.load_plainly(100..150);
    for (mirror, reader) in mirrors.iter_mut().zip(&readers).skip(1) {
        assert_eq!(mirror.apply(&tail(&a, reader)).documents().len(), 150);
    }

    let mode = |name| fs::metadata(copy.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode("data"), mode(DATA)], [0o700, 0o600]);
    ok(&["check", text(&copy.path("data"))]);
    copy.start(&[]);
    assert_eq!(copy.each("failover_log"), a.each("failover_log"));
    assert!(copy.all_are("promotable", true) && copy.all_are("source", ()));
    a.kill();
    ok(&["promote", &copy.address]);
    assert!(ok(&["subscribers", &copy.address]).contains("\"search\""));
    for (index, (mirror, reader)) in mirrors.iter_mut().zip(&readers).enumerate() {
        let lines = tail(&copy, reader);
        assert_eq!(lines.contains("rollback"), index > 0, "{reader:?}");
        let changes = lines.lines().filter(|line| !line.contains("_collection"));
        mirror.apply(&Vec::from_iter(changes).join("\n"));
        assert_eq!(mirror.documents(), numbered(0..100), "{reader:?}");
    }
    ok(&["put", &copy.address, "k", "v", "--collection", "users"]);
}

#[test]
fn a_backup_under_load_has_every_earlier_write_and_its_restore_leaves_the_cluster_alone() {
    let (mut a, mut b) = pair();
    a.load_durably(0..200);
    let load = a.start_loading(&numbered(200..2000), &[]);
    let mut copy = back_up(&a.address);
    printed(load.finish());
    copy.start(&["--name", "a"]);
    fails(&["promote", &copy.address], "--accept-loss");
    ok(&["promote", &copy.address, "--accept-loss"]);
    let held = copy.documents();
    assert!(numbered(0..200).keys().all(|key| held.contains_key(key)));
    copy.put("only", "here");

    a.load_durably(2000..2010);
    assert!(a.all_are("term", 0) && b.all_are("term", 0));
    // A node saves the name of each peer that it remembers.
    a.stop();
    b.stop();
    let has = |name: &[u8]| {
        fs::read(a.path(DATA))
            .unwrap()
            .windows(7)
            .any(|it| it == name)
    };
    assert!(!has(b"backup-") && has(&b.address.as_bytes()[..7]));
}

#[test]
fn a_backup_takes_a_lost_nodes_place_behind_the_replica_that_survived() {
    let (mut a, b) = pair();
    a.load_durably(0..20);
    let mut copy = back_up(&a.address);
    a.load_durably(20..40);
    a.kill();
    ok(&["promote", &b.address]);
    copy.start(&["--name", "a", "--replica-of", &b.address]);
    b.set_topology(&["b", "a"], &[&copy]);
    b.load_durably(40..50);
    copy.until_caught_up_with(&b);
    copy.assert_holds(0..50);
}

#[test]
fn several_addresses_give_each_partitions_active_copy() {
    let (a, b) = split_pair(&[], false);
    let link = Link::to(&b);
    ok(&["follow", &a.address, &link.address, "--partition", "1"]);
    link.hold_after(0, Opcode::MUTATION);
    a.put(&key_in(0), "a");
    b.put(&key_in(1), "b");
    link.until_holding();
    let mut copy = back_up(&format!("{},{}", a.address, b.address));
    copy.start(&[]);
    let expected = [(key_in(0), "a".to_owned()), (key_in(1), "b".to_owned())];
    assert_eq!(copy.documents(), Documents::from(expected));

    let alone = with_input(&["backup", &a.address, text(&a.path("alone"))], b"");
    let message = String::from_utf8_lossy(&alone.stderr);
    assert!(message.contains("a replica for 1 partition"), "{message}");
}

#[test]
fn a_backup_that_is_cut_is_no_backup_and_holds_up_no_writer() {
    let (mut a, _b) = pair();
    a.load_plainly(0..100);
    let copy = Node::new();
    let folder = copy.path("data");
    let start = |a: &Node| {
        let link = Link::to(a);
        link.hold_after(10, Opcode::MUTATION);
        let backup = Running::start(&mut command(&["backup", &link.address, text(&folder)]));
        link.until_holding();
        (backup, link)
    };

    let (backup, _link) = start(&a);
    a.load_durably(100..110);
    backup.signal("TERM");
    assert!(error_message(backup.finish()).contains("no backup was made"));
    assert!(!folder.exists());

    let (backup, _link) = start(&a);
    backup.signal("KILL");
    backup.finish();
    fails(&["check", text(&folder)], "has not finished");
    assert!(copy.refuses_to_start(&[]).contains("has not finished"));
    fails(&["backup", &a.address, text(&folder)], "not empty");
    fs::remove_dir_all(&folder).unwrap();

    let (backup, link) = start(&a);
    a.kill();
    link.cut();
    assert!(error_message(backup.finish()).contains("no backup was made"));
    assert!(!folder.exists());
}

#[test]
fn a_backup_of_a_node_with_a_login_is_not_served_without_one() {
    let with_login = |mut command: std::process::Command| {
        command.envs([("SEQFEED_USER", "admin"), ("SEQFEED_PASSWORD", "secret")]);
        command
    };
    let (mut node, copy) = (Node::new(), Node::new());
    node.start_as(&mut with_login(node.serve_command(&["--partitions", "1"])));
    let backup = command(&["backup", &node.address, text(&copy.path("data"))]);
    printed(Running::start(&mut with_login(backup)).finish());
    assert!(copy.refuses_to_start(&[]).contains("had a user"));
}
