//! An etcd that is down, has lost a member, or has compacted its history.

use std::io::{Read, Write};
use std::net::TcpListener;

use seqfeed::net::{Error, Refusal};

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::operator::{free_address, numbered};
use crate::proxy::{Caller, Failure, Proxy};
use crate::support::*;
use crate::waiting::*;

#[test]
#[ignore = "needs etcd"]
fn without_etcd_documents_are_refused_and_feeds_go_on() {
    let mut etcd = Etcd::started();
    let nodes = Cluster::on(&etcd, SHORT_LEASE).form(["a", "b", "c"]);
    nodes[0].load(0..40);
    let mut earlier = Tail::start(&[&nodes[0].address]);
    earlier.until_it_has(&numbered(0..40));

    etcd.kill();
    for node in &nodes {
        node.until_health("not_ready", "no lease");
        node.until_health("not_ready", &format!("etcd at {}", etcd.address));
        for partition in 0..PARTITIONS {
            let key = key_in(partition, "k");
            assert_eq!(node.write_once(&key), Err(Refusal::NoLease));
            let read = block_on(node.client().get(&key.into()));
            assert!(
                matches!(read, Err(Error::Document(Refusal::NoLease))),
                "{read:?}"
            );
        }
    }
    let mut later = Tail::start(&[&nodes[1].address]);
    later.until_it_has(&numbered(0..40));

    etcd.start();
    nodes[2].load(40..60);
    until_healthy(&nodes.each_ref());
    earlier.until_it_has(&numbered(0..60));
    later.until_it_has(&numbered(0..60));
}

#[test]
#[ignore = "needs etcd"]
fn nodes_pass_over_dead_urls_and_outlast_the_loss_of_etcds_leader() {
    let mut members = Etcd::trio();
    members.sort_by_cached_key(|member| {
        let status = member.status();
        status["leader"] != status["header"]["member_id"]
    });
    let urls = members.each_ref().map(Etcd::url).join(",");
    let cluster = Cluster::at(&format!("http://{},{urls}", free_address()), SHORT_LEASE);
    let [mut a, b, c] = cluster.form(["a", "b", "c"]);
    a.load(0..20);
    // A member that has frozen closes no connection, so its watches only go quiet.
    members[0].process().signal("STOP");
    a.kill();
    b.load(20..40);
    assert!(b.appointed_to("a").is_empty());
    c.until_holding(0..40);
}

#[test]
#[ignore = "needs etcd"]
fn a_node_catches_up_with_changes_that_etcd_has_compacted() {
    let etcd = Etcd::started();
    let (cluster, link) = (Cluster::on(&etcd, LONG_LEASE), Proxy::to(&etcd.address));
    let [a, b, c] = cluster.form(["a", "b", "c"]);
    a.load(0..20);
    let d = Cluster::at(&format!("http://{}", link.address), LONG_LEASE).node("d");
    until_healthy(&[&d, &a, &b, &c]);
    ok(&["drain", &d.address]);

    link.fail(Caller::Anyone, Failure::Cut);
    fails(&["drain", &a.address], "stays a replica");
    etcd.control(&["put", "other", "v"]);
    let revision = etcd.status()["header"]["revision"].to_string();
    etcd.control(&["compact", "--physical", &revision]);
    assert!(!d.appointed_to("a").is_empty());
    link.repair();
    d.until_shares(&["a"], 0, 6);

    // The watches that stayed open must still work too.
    ok(&["drain", &d.address, "--cancel"]);
    c.until_shares(&["b", "c", "d"], 2, 6);
    d.until_holding(0..20);
}

#[test]
#[ignore = "needs etcd"]
fn a_node_stops_waiting_to_hand_over_once_its_lease_has_lapsed() {
    let mut etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, SHORT_LEASE).with(&["--copies", "2"]);
    let [mut a, _b] = cluster.form(["a", "b"]);
    etcd.kill();
    a.stop();
    // A node says this when it has waited for as long as it ever does.
    assert!(!a.log().contains("could not be handed over"));
}

#[test]
#[ignore = "needs etcd"]
fn a_node_that_etcd_hears_but_cannot_answer_is_replaced() {
    let etcd = Etcd::started();
    let (cluster, link) = (Cluster::on(&etcd, LONG_LEASE), Proxy::to(&etcd.address));
    let a = Cluster::at(&format!("http://{}", link.address), SHORT_LEASE).node("a");
    let [b, c] = cluster.form(["b", "c"]);
    link.fail(Caller::Anyone, Failure::NoReplies);
    b.until_shares(&["b", "c"], 3, 6);
    b.load(0..20);
    link.repair();
    until_healthy(&[&a, &b, &c]);
    a.until_holding(0..20);
}

/// Returns the options for an etcd that gives `answer` to every request.
fn answering(answer: &'static str) -> Cluster {
    let listener = TcpListener::bind((fresh_host(), 0)).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let head = "Content-Length: 6\r\nConnection: close";
            let _ = write!(stream, "HTTP/1.1 {answer}\r\n{head}\r\n\r\n<html>");
            let _ = stream.read_to_end(&mut Vec::new());
        }
    });
    Cluster::at(&url, LONG_LEASE)
}

#[test]
fn a_node_starts_while_a_proxy_says_that_etcd_is_down_but_not_on_another_server() {
    let node = answering("503 Service Unavailable").node("a");
    node.until_health("not_ready", "it answered 503");
    Node::new().refuses(&answering("404 Not Found"), "not that of etcd");
}
