//! The commands that take several addresses, and `tail --retry`.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::coordinated::Coordinated;
use crate::link::Link;
use crate::operator::*;
use crate::support::*;

fn list(nodes: &[&Node]) -> String {
    Vec::from_iter(nodes.iter().map(|node| &*node.address)).join(",")
}

fn lines_of(ids: std::ops::Range<u32>) -> String {
    String::from_iter(ids.map(|id| format!("{{\"id\":{id}}}\n")))
}

fn load(addresses: &str, ids: std::ops::Range<u32>) {
    let arguments = ["load", addresses, "-", "--key", "id"];
    printed(with_input(&arguments, lines_of(ids).as_bytes()));
}

fn dump(addresses: &str) -> Documents {
    let lines = ok(&["tail", addresses, "--to-now"]);
    Mirror::default().apply(&lines).documents()
}

#[test]
fn tail_with_retry_goes_on_through_a_restart_a_move_and_a_failover() {
    let (mut a, mut b, c) = trio();
    let (all, file) = (list(&[&a, &b, &c]), c.path("position"));
    let mut tails = [
        Tail::start(&[&all, "--retry", "--position", text(&file)]),
        Tail::start(&[&all, "--retry", "--subscriber", "index"]),
    ];
    let mut load_and_check = |ids: std::ops::Range<u32>| {
        load(&all, ids.clone());
        (tails.iter_mut()).for_each(|tail| tail.until_it_has(&numbered(0..ids.end)));
    };
    load_and_check(0..20);
    a.kill();
    a.start(&[]);
    ok(&["confirm", &a.address]);
    load_and_check(20..40);
    ok(&["move", &a.address, &b.address]);
    load_and_check(40..60);
    b.kill();
    ok(&["promote", &a.address, &c.address]);
    load_and_check(60..80);
    for tail in tails {
        until(|| tail.errors().contains(&format!("regained {}", a.address)));
        assert_eq!(
            tail.errors()
                .matches(&format!("lost {}", b.address))
                .count(),
            1
        );
        assert_eq!(tail.lines().lines().count(), 80);
        tail.stop();
    }
    assert_eq!(
        ok(&["tail", &all, "--to-now", "--position", text(&file)]),
        ""
    );
    assert_eq!(ok(&["tail", &all, "--to-now", "--subscriber", "index"]), "");
}

#[test]
fn tail_with_retry_leaves_a_frozen_node_and_takes_back_what_it_has_lost() {
    let a = Node::active();
    let link = Link::to(&a);
    let b = Node::replica("b", &link.address);
    a.load_plainly(0..20);
    b.until_caught_up_with(&a);
    link.cut();
    a.load_plainly(20..40);
    let mut tail = Tail::start(&[&list(&[&a, &b]), "--retry"]);
    tail.until_it_has(&numbered(0..40));
    a.pause();
    ok(&["promote", &b.address, "--accept-loss"]);
    tail.until_it_has(&numbered(0..20));
    a.process().signal("CONT");
    ok(&["put", &list(&[&a, &b]), "20", "{\"id\":20}"]);
    tail.until_it_has(&numbered(0..21));
}

#[test]
fn tail_with_retry_takes_back_lines_of_an_earlier_run_that_a_later_failover_loses() {
    let a = Node::single();
    let (to_a, file) = (Link::to(&a), a.path("position"));
    let feeds_b = Link::to(&a);
    let b = Node::replica("b", &feeds_b.address);
    a.put("kept", "v");
    b.until_caught_up_with(&a);
    feeds_b.cut();
    let mut mirror = Mirror::default();
    mirror.apply(&ok(&[
        "tail",
        &a.address,
        "--to-now",
        "--position",
        text(&file),
    ]));
    a.put("lost", "v");
    let mut killed = Running::start(&mut command(&[
        "tail",
        &a.address,
        "--position",
        text(&file),
    ]));
    until(|| rustix::io::ioctl_fionread(killed.0.stdout.as_ref().unwrap()).unwrap() > 0);
    killed.0.kill().unwrap();
    mirror.apply(&String::from_utf8(killed.finish().stdout).unwrap());

    // The link withholds the batch that would repeat the line, and lets the check of it pass.
    to_a.set_rule(
        |frame| match frame.body.windows(4).any(|bytes| bytes == b"lost") {
            true => crate::link::FrameAction::Discard,
            false => crate::link::FrameAction::Pass,
        },
    );
    let before = File::open(&file).unwrap();
    let addresses = format!("{},{}", to_a.address, b.address);
    let mut tail = Tail::start(&[&addresses, "--retry", "--position", text(&file)]);
    until(|| std::os::unix::fs::MetadataExt::nlink(&before.metadata().unwrap()) == 0);
    to_a.cut();
    ok(&["promote", &b.address, "--accept-loss"]);
    tail.until_it_has(&b.documents());
    assert_eq!(mirror.apply(&tail.lines()).documents(), b.documents());
}

#[test]
fn a_signal_ends_tail_with_retry_while_its_nodes_are_down() {
    let waiting = Tail::start(&[&free_address(), "--retry"]);
    until(|| waiting.errors().contains("cannot connect"));
    waiting.stop();

    let mut a = Node::active();
    a.load_plainly(0..4);
    let mut named = Tail::start(&[&a.address, "--retry", "--subscriber", "index"]);
    named.until_it_has(&numbered(0..4));
    a.kill();
    until(|| named.errors().contains("lost"));
    named.stop();
}

#[test]
fn tail_without_retry_follows_a_move_and_fails_when_it_loses_a_connection() {
    let (a, mut b) = pair();
    let both = list(&[&a, &b]);
    let mut tail = Tail::start(&[&both, "--subscriber", "index"]);
    load(&both, 0..20);
    tail.until_it_has(&numbered(0..20));
    ok(&["move", &a.address, &b.address]);
    load(&both, 20..40);
    tail.until_it_has(&numbered(0..40));
    b.kill();
    assert_eq!(tail.running.finish().status.code(), Some(1));
}

#[test]
fn a_load_keeps_each_keys_order_through_a_move_and_a_failover() {
    let (a, mut b, c) = trio();
    let all = list(&[&a, &b, &c]);
    let mut load = command(&["load", &all, "-", "--key", "id"]);
    let mut load = Running::start(load.stdin(Stdio::piped()));
    let line = |id: u32, round: u32| format!("{{\"id\":{id},\"round\":{round}}}");
    let mut send = |round| {
        let lines = String::from_iter((0..200).map(|id| line(id, round) + "\n"));
        (load.0.stdin.as_mut().unwrap().write_all(lines.as_bytes())).unwrap();
    };
    send(0);
    until(|| dump(&all).len() == 200);
    send(1);
    ok(&["move", &a.address, &b.address]);
    send(2);
    b.kill();
    send(3);
    ok(&["promote", &a.address, &c.address]);
    send(4);
    assert!(printed(load.finish()).starts_with("Loaded 1000 documents"));
    let last = Documents::from_iter((0..200).map(|id| (id.to_string(), line(id, 4))));
    assert_eq!(dump(&all), last);
}

#[test]
fn every_command_covers_several_nodes_or_one_of_a_cluster_on_etcd() {
    let (a, b) = pair();
    ok(&["move", &a.address, &b.address, "--partition", "2-3"]);
    let proxies = [&a, &b].map(|node| Coordinated::to("c", &node.address));
    let nodes = proxies.each_ref().map(|proxy| &*proxy.address);
    (proxies.iter()).for_each(|proxy| proxy.set_map(1, &nodes, &[0, 0, 1, 1]));
    let with_a_dead_one = format!("{},{}", free_address(), list(&[&a, &b]));
    for at in [&with_a_dead_one, nodes[0]] {
        load(at, 0..20);
        assert_eq!(dump(at), numbered(0..20));
        for key in ["0", "1", "2", "3", "4", "5", "6", "7"] {
            ok(&["put", at, key, "v"]);
            assert_eq!(ok(&["get", at, key]), "v");
            fails(&["delete", at, key, "--cas", "1"], "has changed");
            ok(&["delete", at, key]);
            fails(&["get", at, key], "no such document");
        }
        fails(
            &["get", at, "k", "--collection", "none"],
            "no such collection",
        );
        ok(&["tail", at, "--to-now", "--subscriber", "index"]);
        let expected = json!({
            "name": "index", "in_use": false, "partitions": 4, "lag_seqnos": 0, "lost_partitions": [],
        });
        assert_eq!(json_lines(&ok(&["subscribers", at, "--json"])), [expected]);
        ok(&["drop-subscriber", at, "index"]);
        assert_eq!(ok(&["subscribers", &b.address]), "");
        fails(&["drop-subscriber", at, "index"], "no subscriber");
    }
    let mixed = format!("{},{}", nodes[0], b.address);
    fails(&["get", &mixed, "k"], "not of one cluster");
    fails(&["get", &format!("{},", a.address), "k"], "HOST:PORT");
    let dead = format!("{},{}", free_address(), free_address());
    fails(&["put", &dead, "k", "v"], "cannot connect");
    fails(&["tail", &dead], "cannot connect");
}

#[test]
fn a_command_that_gives_up_on_a_cluster_on_etcd_says_what_the_cluster_says() {
    const PROBLEM: &str = "the cluster starts once 3 nodes have joined";
    let (_a, b) = pair();
    let [unformed, formed] = [(); 2].map(|()| Coordinated::to("c", &b.address));
    // No partition is active on the replica, so it refuses every request.
    formed.set_map(1, &[&formed.address], &[0; 4]);
    std::thread::scope(|scope| {
        for proxy in [&unformed, &formed] {
            proxy.add_problem(PROBLEM);
            let at = &*proxy.address;
            scope.spawn(move || fails(&["put", at, "k", "v"], PROBLEM));
            scope.spawn(move || fails(&["get", at, "k"], PROBLEM));
            scope.spawn(move || {
                let output = with_input(&["load", at, "-", "--key", "id"], b"{\"id\":1}\n");
                let message = error_message(output);
                assert!(message.contains(PROBLEM), "{message}");
            });
        }
    });
}
