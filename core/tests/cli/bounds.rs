//! A node at its limits: of connections, files, memory, collections, time to start and size of metrics.

use std::io::Read;
use std::net::TcpStream;
use std::process::Command;

use seqfeed::net::{Client, ClientConfig, Content, Key, RemoteSubscription, Write};
use seqfeed::{Request, Seqno};

use crate::link::Link;
use crate::support::*;

pub fn metric(node: &Node, name: &str) -> u64 {
    let (page, prefix) = (node.http_get("/metrics").1, format!("seqfeed_{name} "));
    let value = page.lines().find_map(|line| line.strip_prefix(&prefix));
    value.unwrap().parse().unwrap()
}

fn serve_under(ulimit: &str, node: &Node, options: &[&str]) -> Command {
    let mut limited = Command::new("sh");
    limited
        .args([
            "-c",
            &format!("ulimit {ulimit}; exec \"$@\""),
            "sh",
            PROGRAM,
        ])
        .args(node.serve_command(&["--partitions", "1"]).get_args())
        .args(options);
    limited
}

fn connect_silently(address: &str, count: usize) -> Vec<TcpStream> {
    Vec::from_iter((0..count).map(|_| TcpStream::connect(address).unwrap()))
}

fn with_collections(node: &Node, partitions: &str, ids: std::ops::Range<u32>) -> Command {
    let mut command = node.serve_command(&["--partitions", partitions]);
    command.args(ids.map(|id| format!("--collection=c{id}")));
    command
}

#[test]
fn silent_clients_do_not_lock_out_health() {
    let node = Node::single();
    let mut silent = connect_silently(&node.http, 100);
    assert_eq!(node.http_get("/health").0, 200);
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
}

#[test]
fn connections_run_out_before_files_do() {
    let mut node = Node::new();
    let refused = serve_under("-n 160", &node, &["--max-connections", "100"]).output();
    let refused = error_message(refused.unwrap());
    assert!(
        refused.contains("need 228 open files, and the limit is 160"),
        "{refused}"
    );
    assert!(!node.path("data").exists());

    node.start_as(&mut serve_under("-n 160", &node, &[]));
    assert!(node.log().contains("which allows 32"));
    let _silent = [
        connect_silently(&node.address, 200),
        connect_silently(&node.http, 100),
    ];
    until(|| metric(&node, "refused_connections_total") > 0);
    assert_eq!(node.http_get("/health").0, 200);
    assert!(!node.log().contains("could not be accepted"));
}

#[test]
fn a_soft_limit_on_files_is_raised() {
    let mut node = Node::new();
    node.start_as(&mut serve_under(
        "-S -n 50",
        &node,
        &["--max-connections", "100"],
    ));
    let _silent = connect_silently(&node.address, 80);
    node.put("k", "v");
}

fn peak_mib(node: &Node) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.process().0.id()));
    let status = status.unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    kib.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<u64>()
        .unwrap()
        >> 10
}

#[test]
fn many_writers_and_stalled_readers_of_the_largest_values_take_under_700_mib() {
    let options = ["--partitions", "1", "--memory-mib", "64"];
    let mut node = Node::with(&options);
    let (runtime, config) = (tokio::runtime::Runtime::new().unwrap(), ClientConfig::new());
    let writes = Vec::from_iter((0..12).map(|key| {
        let value = vec![key; seqfeed::MAX_VALUE_BYTES];
        Write::set(Key::new(0, [key]), Content::new(value))
    }));
    let write = async |write| {
        let mut client = Client::connect(&node.address, &config).await.unwrap();
        client.write([write]).await.unwrap().remove(0).unwrap();
    };
    // On one thread, each writer would stall in mid-request while the others encode theirs.
    std::thread::scope(|scope| {
        for request in writes.iter().cycle().take(48) {
            scope.spawn(|| runtime.block_on(write(request)));
        }
    });
    assert!(peak_mib(&node) < 700, "{} MiB", peak_mib(&node));

    node.stop();
    node.start(&options);
    let subscribe = |_| RemoteSubscription::connect(&node.address, &config, Request::from_start());
    let _stalled = runtime.block_on(futures::future::join_all((0..10).map(subscribe)));
    // By then the node has done all that it can for them.
    until(|| node.log().contains("a stalled connection is closed"));
    assert!(peak_mib(&node) < 700, "{} MiB", peak_mib(&node));
}

#[test]
fn too_many_collections_change_nothing() {
    let mut node = Node::new();
    let refusal = |node: &Node, ids| {
        error_message(Running::start(&mut with_collections(node, "1", ids)).finish())
    };
    assert!(refusal(&node, 0..4097).contains("4096 collections"));
    assert!(!node.path("data").exists());

    node.start_as(&mut with_collections(&node, "1", 0..2));
    node.stop();
    assert!(refusal(&node, 2..4097).contains("4096 collections"));
    node.start(&[]);
    ok(&["put", &node.address, "k", "v", "--collection", "c1"]);
    fails(
        &["put", &node.address, "k", "v", "--collection", "c2"],
        "collection",
    );
}

#[test]
fn a_long_start_says_so_and_can_be_stopped() {
    let mut node = Node::new();
    // These collections take four million events to announce.
    node.spawn(&mut with_collections(&node, "1024", 0..4096));
    until(|| {
        node.log()
            .contains("s: opening its partitions and collections")
    });
    node.process().signal("TERM");
    assert_eq!(node.exit_code(), Some(1));
    assert!(node.log().contains("stopped while opening"));
}

#[test]
fn metrics_stay_small_with_many_streams() {
    let node = Node::with(&["--name", "a", "--partitions", "1024"]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let config = ClientConfig::new();
    let subscribe = |_| {
        let subscribing = RemoteSubscription::connect(&node.address, &config, Request::from_now());
        runtime.block_on(subscribing).unwrap()
    };
    let _readers = Vec::from_iter((0..20).map(subscribe));
    until(|| metric(&node, "streams") == 20 * 1024);
    // The last stream of all has ended before the write, so it is the worst.
    let partition = seqfeed::partition_of(b"k", 1024);
    let ended = Request::from_start().partitions([partition]);
    let ended = ended.until(partition, Seqno::ZERO);
    let ended = runtime.block_on(RemoteSubscription::connect(&node.address, &config, ended));
    let mut ended = ended.unwrap();
    while runtime.block_on(ended.recv()).unwrap().is_some() {}
    node.put("k", "v");
    let worst = format!("partition=\"{partition}\"}} 1\n");
    until(|| node.http_get("/metrics").1.matches(&worst).count() == 1);
    assert!(node.http_get("/metrics").1.len() < 500_000);
}

#[test]
fn the_count_of_changes_does_not_fall_at_a_rollback() {
    let a = Node::active();
    let link = Link::to(&a);
    let b = Node::replica("b", &link.address);
    a.load_plainly(0..20);
    b.until_caught_up_with(&a);
    let c = Node::replica("c", &a.address);
    link.cut();
    a.load_plainly(20..50);
    c.until_caught_up_with(&a);
    assert_eq!(metric(&c, "changes_total"), 50);

    drop(a);
    ok(&["promote", &b.address, "--accept-loss"]);
    ok(&["follow", &c.address, &b.address]);
    c.until_caught_up_with(&b);
    assert_eq!(c.sum("high_seqno"), 20);
    assert_eq!(metric(&c, "changes_total"), 50);
    b.put_plainly("k", "v");
    until(|| metric(&c, "changes_total") == 51);
}
