//! Commands and starts that would harm a cluster.

use seqfeed::dcp::wire::Status;
use seqfeed::net::Refusal;

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::support::*;

#[test]
#[ignore = "needs etcd"]
fn the_manual_commands_are_refused() {
    let etcd = Etcd::started();
    let [a, b, c] = Cluster::on(&etcd, LONG_LEASE).form(["a", "b", "c"]);
    let outsider = Node::with(&["--name", "x", "--partitions", &PARTITIONS.to_string()]);
    let state = || [&a, &b, &c].map(|node| ["role", "term", "source"].map(|it| node.each(it)));
    let (before, own) = (state(), a.appointed_to("a")[0]);
    for arguments in [
        &["move", &a.address, &b.address][..],
        &[
            "move",
            &a.address,
            &outsider.address,
            "--partition",
            &own.to_string(),
        ],
        &["promote", &b.address],
        &["promote", &b.address, &c.address],
        &["confirm", &a.address],
        &["topology", &a.address, "a"],
        &["topology", &a.address, "--clear"],
        &["follow", &a.address, &b.address],
        &["follow", &a.address, &b.address, "--demote"],
    ] {
        fails(arguments, "decides roles by itself");
    }
    assert_ne!(Raw::connect(&a.address).set_role(own, 4), Status::SUCCESS);
    assert!(ok(&["promote", &b.address, "--accept-loss"]).starts_with("Promoted 0"));
    assert_eq!(state(), before);
    a.load(0..20);
}

#[test]
#[ignore = "needs etcd"]
fn a_node_that_does_not_fit_the_cluster_does_not_start() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE).with(&["--copies", "1"]);
    let [a] = cluster.form(["a"]);
    a.load(0..20);
    Node::new().refuses(&Cluster::on(&etcd, LONG_LEASE), "differs from its cluster");
    Node::new().refuses(&cluster.with(&["--partitions", "7"]), "has 6 partitions");

    let mut foreign = Node::with(&["--name", "x", "--partitions", &PARTITIONS.to_string()]);
    foreign.put("k", "v");
    foreign.stop();
    foreign.refuses(&cluster, "has data, and is not a member");
    foreign.start(&[]);
    assert_eq!(ok(&["get", &foreign.address, "k"]), "v");
    assert_eq!(a.cluster().nodes.len(), 1);
    a.until_holding(0..20);
}

#[test]
#[ignore = "needs etcd"]
fn a_member_starts_outside_its_cluster_only_if_told_to_leave() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE).with(&["--copies", "1"]);
    let [mut a] = cluster.form(["a"]);
    a.load(0..20);
    a.stop();
    for options in [&[][..], &["--etcd", &etcd.url(), "--cluster", "other"]] {
        assert!(
            a.refuses_to_start(options)
                .contains(r#"was in the cluster "test""#)
        );
    }
    a.start(&["--leave-cluster"]);
    a.load(20..40);
    a.until_holding(0..40);
}

#[test]
#[ignore = "needs etcd"]
fn a_second_process_of_one_name_takes_no_part() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let [a, b, c] = cluster.form(["a", "b", "c"]);
    let mut second = cluster.node("a");
    second.until_health("not_ready", "another process holds this node's name");
    let key = key_in(a.appointed_to("a")[0], "k");
    assert_eq!(second.write_once(&key), Err(Refusal::NoLease));
    second.stop();
    a.write_once(&key).unwrap();
    until_healthy(&[&a, &b, &c]);
    assert_eq!(b.cluster().nodes[0].address, a.address);
}
