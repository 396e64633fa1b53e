//! Nodes that have data while etcd has no map of them.

use seqfeed::net::Refusal;

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::operator::{numbered, trio};
use crate::support::*;
use crate::waiting::*;

#[track_caller]
fn adopt(nodes: &[Node; 3]) {
    for node in nodes {
        node.until_health("failing", "run `seqfeed adopt`");
        until(|| node.write_once("k") == Err(Refusal::NoLease));
    }
    eventually(|| {
        let joined = nodes[0].cluster().nodes;
        require(joined.len() == 3, joined)
    });
    let formed = ok(&["adopt", &nodes[0].address]);
    assert!(
        formed.contains(r#"has formed, with the nodes ["a", "b", "c"]"#),
        "{formed}"
    );
    until_healthy(&nodes.each_ref());
}

#[test]
#[ignore = "needs etcd"]
fn a_manual_cluster_is_brought_under_etcd() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let mut nodes = <[_; 3]>::from(trio());
    nodes[0].load_durably(0..40);
    for node in &mut nodes {
        node.stop();
        cluster.restart(node);
    }
    adopt(&nodes);
    assert!(ok(&["adopt", &nodes[1].address]).contains("had formed already"));
    nodes[0].stop();
    nodes[1].load(40..60);
    nodes[2].until_holding(0..60);
}

#[test]
#[ignore = "needs etcd"]
fn replicas_with_no_topology_are_not_adopted_without_their_source() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let a = Node::active();
    a.load_plainly(0..20);
    let [b, c] = ["b", "c"].map(|name| Node::replica(name, &a.address));
    let mut nodes = [a, b, c];
    until(|| (nodes.iter()).all(|node| node.sum("high_seqno") == nodes[0].sum("high_seqno")));
    nodes[1..].iter_mut().for_each(|node| node.stop());
    nodes[0].load_plainly(20..40);
    nodes[0].stop();
    nodes[1..].iter_mut().for_each(|node| cluster.restart(node));
    until(|| nodes[1].cluster().nodes.len() == 2);
    fails(
        &["adopt", &nodes[1].address],
        "only replicas of partition 0",
    );

    cluster.restart(&mut nodes[0]);
    adopt(&nodes);
    nodes[2].until_holding(0..40);
}

#[test]
#[ignore = "needs etcd"]
fn a_cluster_is_formed_again_after_etcd_has_lost_its_data() {
    let mut etcd = Etcd::started();
    let nodes = Cluster::on(&etcd, SHORT_LEASE).form(["a", "b", "c"]);
    nodes[0].load(0..40);
    let mut tail = Tail::start(&[&nodes[0].address, "--retry"]);
    tail.until_it_has(&numbered(0..40));
    etcd.kill();
    etcd.remove_data();
    etcd.start();
    adopt(&nodes);
    nodes[1].load(40..60);
    nodes[2].until_holding(0..60);
    tail.until_it_has(&numbered(0..60));
}

#[test]
#[ignore = "needs etcd"]
fn a_cluster_is_formed_again_after_its_keys_have_been_deleted() {
    let etcd = Etcd::started();
    let nodes = Cluster::on(&etcd, LONG_LEASE).form(["a", "b", "c"]);
    // The first of these leaves the registrations, which the nodes made when they were empty.
    for (ids, prefix) in [(0..20, "/seqfeed/test/map"), (20..40, "/seqfeed/test/")] {
        nodes[0].load(ids.clone());
        eventually(|| {
            let found = etcd.control(&["get", "--prefix", "/seqfeed/test/nodes/"]);
            require(found.matches(r#""has_data":true"#).count() == 3, found)
        });
        etcd.control(&["del", "--prefix", prefix]);
        adopt(&nodes);
        nodes[1].until_holding(0..ids.end);
    }
}

#[test]
#[ignore = "needs etcd"]
fn nodes_give_up_their_leases_under_an_old_map_and_an_adoption_recovers_every_write() {
    let etcd = Etcd::started();
    let nodes = Cluster::on(&etcd, SHORT_LEASE).form(["a", "b", "c"]);
    nodes[0].load(0..20);
    let old_map = etcd.value("/seqfeed/test/map");
    fails(&["drain", &nodes[0].address], "stays a replica");
    for node in &nodes {
        node.until_shares(&["a"], 0, 6);
    }
    nodes[1].load(20..40);

    etcd.put("/seqfeed/test/map", &old_map);
    for node in &nodes {
        node.until_health("failing", "is older than this node's data");
    }
    eventually(|| {
        let found = etcd.control(&["get", "--prefix", "/seqfeed/test/nodes/"]);
        require(found.trim().is_empty(), found)
    });
    for node in &nodes {
        assert_eq!(node.write_once("k"), Err(Refusal::NoLease));
    }
    assert_eq!(etcd.value("/seqfeed/test/map"), old_map);

    etcd.control(&["del", "--prefix", "/seqfeed/test/"]);
    for node in &nodes {
        node.until_health("failing", "etcd has no map");
    }
    adopt(&nodes);
    nodes[0].load(40..60);
    nodes[2].until_holding(0..60);
}
