//! A reader that has only its name, and is stopped whenever the cluster changes.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::operator::numbered;
use crate::support::*;
use crate::waiting::*;

/// What all the runs of one named `tail` have printed.
#[derive(Default)]
struct Reader {
    mirror: Mirror,
    /// The partition and the seqno of each change, unless a rollback has taken it back.
    changes: BTreeSet<(u64, u64)>,
}

impl Reader {
    /// Reads until it has just the documents `ids`, as the cluster of `nodes` must. Returns the
    /// partitions that were rolled back.
    #[track_caller]
    fn catch_up(&mut self, nodes: &[&Node], ids: Range<u32>) -> Vec<u64> {
        nodes[0].until_holding(ids.clone());
        let mut rollbacks = Vec::new();
        eventually(|| {
            let output = ok(&[
                "tail",
                &nodes[0].address,
                "--subscriber",
                "index",
                "--to-now",
            ]);
            for line in json_lines(&output) {
                let partition = line["partition"].as_u64().unwrap();
                if line["op"] == "rollback" {
                    self.changes.retain(|&(other, _)| other != partition);
                    rollbacks.push(partition);
                } else {
                    let change = (partition, line["seqno"].as_u64().unwrap());
                    assert!(self.changes.insert(change), "it came again: {line}");
                }
            }
            let held = self.mirror.apply(&output).documents();
            require(held == numbered(ids.clone()), held.keys())
        });
        // A failover may repeat changes whose acknowledgement has yet to reach the replicas.
        eventually(|| {
            let places = Vec::from_iter(nodes.iter().map(|node| {
                let name = block_on(node.client().subscribers()).unwrap().pop();
                name.map(|it| it.acknowledged)
            }));
            require(places.iter().all(|it| *it == places[0]), &places)
        });
        rollbacks.sort_unstable();
        rollbacks
    }
}

fn delete(node: &Node, id: u32) {
    ok(&["delete", &node.address, &id.to_string()]);
}

#[test]
#[ignore = "needs etcd"]
fn a_name_resumes_after_a_failover_and_a_handover_and_is_rolled_back_after_a_loss() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let [mut a, mut b, mut c] = cluster.form(["a", "b", "c"]);
    let (mut reader, none) = (Reader::default(), [0_u64; 0]);
    a.load(0..30);
    assert_eq!(reader.catch_up(&[&a, &b, &c], 0..30), none);

    delete(&a, 0);
    a.kill();
    etcd.end_lease_of("a");
    b.until_shares(&["b", "c"], 3, 6);
    b.load(30..50);
    assert_eq!(reader.catch_up(&[&b, &c], 1..50), none);

    // Partitions are handed over to the node that returns, and then by the node that stops.
    cluster.restart(&mut a);
    until_healthy(&[&a, &b, &c]);
    b.stop();
    a.load(50..70);
    delete(&a, 1);
    assert_eq!(reader.catch_up(&[&a, &c], 2..70), none);

    // The only node that is left lacks the last writes and the deletion, which the reader has.
    a.kill();
    c.kill();
    etcd.end_lease_of("a");
    etcd.end_lease_of("c");
    cluster.restart(&mut b);
    eventually(|| {
        let outcome = block_on(b.client().accept_loss(Vec::from_iter(0..PARTITIONS)));
        require(
            b.appointed_to("b").len() == usize::from(PARTITIONS),
            outcome,
        )
    });
    cluster.restart(&mut a);
    cluster.restart(&mut c);
    until_healthy(&[&a, &b, &c]);
    let all = Vec::from_iter(0..u64::from(PARTITIONS));
    assert_eq!(reader.catch_up(&[&a, &b, &c], 1..50), all);
    delete(&a, 1);
    assert_eq!(reader.catch_up(&[&a, &b, &c], 2..50), none);
}

#[test]
#[ignore = "needs etcd"]
fn with_one_copy_a_name_resumes_after_a_stop_and_after_a_kill() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE).with(&["--copies", "1"]);
    let [mut a] = cluster.form(["a"]);
    let (mut reader, none) = (Reader::default(), [0_u64; 0]);
    a.load(0..20);
    assert_eq!(reader.catch_up(&[&a], 0..20), none);

    delete(&a, 0);
    a.stop();
    cluster.restart(&mut a);
    until_healthy(&[&a]);
    assert_eq!(reader.catch_up(&[&a], 1..20), none);

    a.load(20..40);
    a.kill();
    etcd.end_lease_of("a");
    cluster.restart(&mut a);
    until_healthy(&[&a]);
    assert_eq!(reader.catch_up(&[&a], 1..40), none);
}
