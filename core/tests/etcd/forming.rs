//! A new cluster, with each number of copies.

use seqfeed::net::{Content, Refusal, Write};

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::support::*;
use crate::waiting::*;

#[test]
#[ignore = "needs etcd"]
fn a_cluster_waits_for_enough_nodes_and_spreads_its_partitions() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let [a, b] = ["a", "b"].map(|name| cluster.node(name));
    for node in [&a, &b] {
        node.until_health("not_ready", "once 3 nodes have joined, and has 2");
        assert_eq!(node.write_once("k"), Err(Refusal::NoLease));
    }
    // This node learns the number of partitions from the others.
    let c = Node::with(&cluster.with(&["--name", "c"]).options());
    until_healthy(&[&a, &b, &c]);
    c.until_shares(&["a", "b", "c"], 2, 6);
    a.load(0..40);
    c.until_holding(0..40);

    let status = ok(&["status", &b.address]);
    let rows = Vec::from_iter(
        status
            .lines()
            .map(|it| Vec::from_iter(it.split_whitespace())),
    );
    for (name, node) in [("a", &a), ("b", &b), ("c", &c)] {
        let row = vec![name, &node.address, "2", "4", "up"];
        assert!(rows.contains(&row), "{status}");
    }
}

#[test]
#[ignore = "needs etcd"]
fn a_write_that_names_no_level_waits_for_a_majority() {
    let etcd = Etcd::started();
    let [a, b, c] = Cluster::on(&etcd, LONG_LEASE).form(["a", "b", "c"]);
    let partition = a.appointed_to("a")[0];
    let (key, mut writer) = (key_in(partition, "k"), a.client());
    let write = Write::set(key.as_str(), Content::new("v"));
    b.pause();
    c.pause();
    let writing = RUNTIME.spawn(async move { writer.write([&write]).await });
    let mut reader = a.client();
    until(|| {
        block_on(reader.status([partition])).unwrap()[0]
            .info
            .open_prepares
            == 1
    });
    assert_eq!(block_on(reader.get(&key.as_str().into())).unwrap(), None);
    assert!(!writing.is_finished());
    b.process().signal("CONT");
    block_on(writing).unwrap().unwrap().remove(0).unwrap();
    assert_eq!(ok(&["get", &a.address, &key]), "v");
}

#[test]
#[ignore = "needs etcd"]
fn one_copy_moves_to_a_new_node_and_waits_for_a_lost_one() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, SHORT_LEASE).with(&["--copies", "1"]);
    let [a] = cluster.form(["a"]);
    a.load(0..40);
    let mut b = cluster.node("b");
    a.until_shares(&["a", "b"], 3, 3);
    b.until_holding(0..40);

    b.kill();
    a.until_health("failing", r#"waiting for ["b"]"#);
    cluster.restart(&mut b);
    until_healthy(&[&a, &b]);
    a.load(40..60);
    a.until_holding(0..60);
}

#[test]
#[ignore = "needs etcd"]
fn two_copies_fail_over_and_need_both_nodes_for_writes() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, SHORT_LEASE).with(&["--copies", "2"]);
    let [a, mut b] = cluster.form(["a", "b"]);
    a.until_shares(&["a", "b"], 3, 6);
    a.load(0..40);

    b.kill();
    a.until_shares(&["a"], 6, 6);
    a.until_health("failing", r#"too few copies are up; waiting for ["b"]"#);
    cluster.restart(&mut b);
    until_healthy(&[&a, &b]);
    a.load(40..60);
    b.until_holding(0..60);
}
