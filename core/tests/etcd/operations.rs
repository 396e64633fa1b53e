//! Collections, the status, and a backup with its restore, where each node holds only some partitions.

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::support::*;
use crate::waiting::*;

#[test]
#[ignore = "needs etcd"]
fn a_collection_reaches_nodes_that_do_not_follow_each_other_and_absent_partitions_are_no_replicas()
{
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE).with(&["--copies", "1"]);
    let [a, b] = cluster.form(["a", "b"]);
    a.until_shares(&["a", "b"], 3, 3);
    eventually(|| {
        let mut roles = Vec::from_iter(a.each("role").iter().map(ToString::to_string));
        roles.sort();
        let expected = [["\"absent\""; 3], ["\"active\""; 3]].concat();
        require(roles == expected, roles)
    });
    let table = ok(&["status", &a.address]);
    assert!(table.contains("no copy of 3 partitions"), "{table}");
    assert!(!table.contains(" replica "), "{table}");

    for node in [&a, &b] {
        ok(&["create-collection", &node.address, "users"]);
        for key in (0..PARTITIONS).map(|partition| key_in(partition, "k")) {
            let get = ["get", &a.address, &key, "--collection", "users"];
            fails(&get, "no such document");
            ok(&["put", &b.address, &key, "v", "--collection", "users"]);
        }
        ok(&["drop-collection", &a.address, "users", "--yes"]);
        assert!(!ok(&["collections", &b.address]).contains("users"));
    }
}

#[test]
#[ignore = "needs etcd"]
fn a_backup_has_every_partition_and_a_new_cluster_is_formed_from_it() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE).with(&["--copies", "2"]);
    let mut old = cluster.form(["a", "b", "c"]);
    old[0].until_shares(&["a", "b", "c"], 2, 4);
    old[0].load(0..60);
    let mut a = Node::new();
    ok(&["backup", &old[0].address, text(&a.path("data"))]);
    old[0].load(60..70);
    until_healthy(&old.each_ref());

    old.iter_mut().for_each(Node::kill);
    etcd.control(&["del", "--prefix", "/seqfeed/test/"]);
    cluster.start(&mut a, "a");
    a.until_health("failing", "run `seqfeed adopt`");
    let [b, c] = ["b", "c"].map(|name| cluster.node(name));
    eventually(|| {
        let joined = a.cluster().nodes;
        require(joined.len() == 3, joined)
    });
    ok(&["adopt", &a.address, "--accept-loss"]);
    until_healthy(&[&a, &b, &c]);
    b.until_holding(0..60);
    c.load(60..80);
    a.until_holding(0..80);
}
