//! Nodes that are killed, and what an operator does when too many are.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::support::*;

/// Returns the cluster config, as Couchbase's clients get it.
fn client_config(node: &Node) -> Value {
    let (mut stream, mut response) = (TcpStream::connect(&node.address).unwrap(), String::new());
    write!(stream, "GET /pools/default/b/default HTTP/1.1\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

/// Waits until `nodes[0]` lists just `nodes`, with a copy of every partition on each.
fn until_listed(nodes: &[&Node]) -> Value {
    let mut addresses = Vec::from_iter(nodes.iter().map(|node| node.address.clone()));
    addresses.sort();
    let mut config = Value::Null;
    until(|| {
        config = client_config(nodes[0]);
        let map = &config["vBucketServerMap"];
        let servers: Vec<String> = serde_json::from_value(map["serverList"].clone()).unwrap();
        let chains: Vec<Vec<i32>> = serde_json::from_value(map["vBucketMap"].clone()).unwrap();
        assert!(chains.iter().all(|chain| chain[0] >= 0), "{config}");
        let is_everywhere = |chain: &Vec<i32>| {
            let listed = chain.iter().flat_map(|&node| usize::try_from(node));
            let mut holders = Vec::from_iter(listed.map(|node| servers[node].clone()));
            holders.sort();
            holders == addresses
        };
        servers.len() == nodes.len() && chains.iter().all(is_everywhere)
    });
    config
}

#[test]
#[ignore = "needs etcd"]
fn a_killed_node_is_replaced_and_gets_its_share_back() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, SHORT_LEASE);
    let [mut a, b, c] = cluster.form(["a", "b", "c"]);
    b.load(0..40);
    let before = until_listed(&[&b, &a, &c]);
    a.kill();
    b.load(40..80);
    let after = until_listed(&[&b, &c]);
    assert_eq!(after["absentNodes"], json!([a.address]));
    for field in ["rev", "revEpoch"] {
        assert!(after[field].as_u64().unwrap() > before[field].as_u64().unwrap());
    }
    b.until_health("degraded", r#"the copy on "a" is down"#);
    assert!(b.appointed_to("a").is_empty());
    c.until_holding(0..80);

    cluster.restart(&mut a);
    until_healthy(&[&a, &b, &c]);
    until_listed(&[&a, &b, &c]);
    a.until_shares(&["a", "b", "c"], 2, 6);
    a.until_holding(0..80);
}

#[test]
#[ignore = "needs etcd"]
fn a_cluster_that_is_killed_whole_goes_on_once_it_is_started() {
    let mut etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, SHORT_LEASE);
    let mut nodes = cluster.form(["a", "b", "c"]);
    nodes[0].load(0..40);
    etcd.kill();
    nodes.iter_mut().for_each(Node::kill);
    nodes.iter_mut().for_each(|node| cluster.restart(node));
    nodes[0].until_health("not_ready", "no lease");
    etcd.start();
    until_healthy(&nodes.each_ref());
    nodes[0].load(40..60);
    nodes[1].until_holding(0..60);
}

#[test]
#[ignore = "needs etcd"]
fn with_two_nodes_lost_the_cluster_waits_until_the_loss_is_accepted() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let [a, mut b, mut c] = cluster.form(["a", "b", "c"]);
    a.load(0..40);
    until(|| a.each("high_seqno") == b.each("high_seqno") && a.all_are("open_prepares", 0));
    fails(&["retire", &a.address, "b"], "is up");
    b.kill();
    c.kill();
    // A short lease could end early on a slow machine, and change the numbers below.
    etcd.end_lease_of("b");
    etcd.end_lease_of("c");

    let waiting = r#"no active copy; waiting for ["b", "c"]"#;
    a.until_health("failing", waiting);
    let status = ok(&["status", &a.address]);
    assert!(status.contains(waiting), "{status}");
    assert_eq!(status.matches("  down").count(), 2, "{status}");
    a.until_shares(&["a"], 2, 6);

    let promoted = ok(&["promote", &a.address, "--accept-loss"]);
    assert!(promoted.starts_with("Promoted 4 partitions."), "{promoted}");
    fails(&["retire", &a.address, "x"], "no node named");
    ok(&["retire", &a.address, "b"]);
    ok(&["retire", &a.address, "c"]);
    a.until_health("failing", "add a node");

    let [d, e] = ["d", "e"].map(|name| cluster.node(name));
    until_healthy(&[&a, &d, &e]);
    a.until_shares(&["a", "d", "e"], 2, 6);
    until(|| {
        a.cluster()
            .nodes
            .iter()
            .map(|it| &it.name)
            .eq(["a", "d", "e"])
    });
    d.load(40..60);
    e.until_holding(0..60);
    b.refuses(&cluster, "is not a member");
}

#[test]
#[ignore = "needs etcd"]
fn a_node_that_has_lost_its_store_rejoins_under_its_name() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, SHORT_LEASE);
    let [mut a, b, c] = cluster.form(["a", "b", "c"]);
    b.load(0..40);
    a.kill();
    a = cluster.node("a");
    until_healthy(&[&a, &b, &c]);
    a.until_shares(&["a", "b", "c"], 2, 6);
    a.until_holding(0..40);
}
