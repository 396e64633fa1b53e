//! Planned changes: nodes that join, are drained, or are restarted. No lease ends in these tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use seqfeed::PartitionId;
use seqfeed::net::{ClusterClient, Condition, Content, RoutingConfig, Write};
use tokio::task::JoinHandle;

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::support::*;
use crate::waiting::*;

#[derive(Default)]
struct Progress {
    counts: [AtomicU64; PARTITIONS as usize],
    is_stopping: AtomicBool,
}

/// A client for each partition, whose writes have a CAS. So an unknown outcome is not repeated, and
/// fails the test as any other error does.
struct Writers {
    progress: Arc<Progress>,
    tasks: Vec<JoinHandle<()>>,
}

async fn keep_writing(mut client: ClusterClient, partition: PartitionId, progress: Arc<Progress>) {
    let (key, mut condition) = (key_in(partition, "counter"), Condition::Absent);
    let count = &progress.counts[usize::from(partition)];
    while !progress.is_stopping.load(Relaxed) {
        let value = (count.load(Relaxed) + 1).to_string();
        let mut write = Write::set(key.as_str(), Content::new(value));
        write.condition = condition;
        let began = SystemTime::now();
        let written = client.write(&write).await;
        let when = || {
            (
                humantime::format_rfc3339_millis(began).to_string(),
                began.elapsed(),
            )
        };
        let written = written.unwrap_or_else(|cause| panic!("{key}, {:?}: {cause}", when()));
        condition = Condition::Cas(written.cas);
        count.fetch_add(1, Relaxed);
    }
}

impl Writers {
    fn start(node: &Node) -> Self {
        let (config, progress) = (RoutingConfig::new([&node.address]), Arc::default());
        let start = |partition| {
            let client = block_on(ClusterClient::connect(&config)).unwrap();
            RUNTIME.spawn(keep_writing(client, partition, Arc::clone(&progress)))
        };
        let tasks = (0..PARTITIONS).map(start).collect();
        Self { progress, tasks }
    }

    fn counts(&self) -> [u64; PARTITIONS as usize] {
        self.progress.counts.each_ref().map(|it| it.load(Relaxed))
    }

    #[track_caller]
    fn until_each_has_written(&mut self) {
        let before = self.counts();
        until(|| {
            (self.tasks.extract_if(.., |it| it.is_finished())).for_each(|it| block_on(it).unwrap());
            self.counts()
                .iter()
                .zip(&before)
                .all(|(now, then)| now > then)
        });
    }

    /// Stops the writers, and compares their counts with the cluster of `node`.
    fn finish(mut self, node: &Node) {
        self.until_each_has_written();
        self.progress.is_stopping.store(true, Relaxed);
        (self.tasks.drain(..)).for_each(|task| block_on(task).unwrap());
        for (partition, count) in (0..).zip(self.counts()) {
            let value = ok(&["get", &node.address, &key_in(partition, "counter")]);
            assert_eq!(value, count.to_string());
        }
    }
}

#[test]
#[ignore = "needs etcd"]
fn a_rolling_restart_fails_no_write() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let mut nodes = cluster.form(["a", "b", "c"]);
    let mut writers = Writers::start(&nodes[0]);
    for index in 0..3 {
        writers.until_each_has_written();
        nodes[index].stop();
        writers.until_each_has_written();
        cluster.restart(&mut nodes[index]);
        until_healthy(&nodes.each_ref());
    }
    writers.finish(&nodes[0]);
}

#[test]
#[ignore = "needs etcd"]
fn a_fourth_node_joins_and_another_leaves_with_no_write_failing() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let [mut a, b, c] = cluster.form(["a", "b", "c"]);
    let mut writers = Writers::start(&a);
    writers.until_each_has_written();
    let d = cluster.node("d");
    until_healthy(&[&d, &a, &b, &c]);
    for name in ["a", "b", "c", "d"] {
        let share = d.appointed_to(name);
        assert!((1..=2).contains(&share.len()), "{name}: {share:?}");
    }

    assert!(ok(&["drain", &a.address]).contains("holds no partition"));
    fails(&["retire", &b.address, "a"], "is up");
    a.stop();
    ok(&["retire", &b.address, "a"]);
    until_healthy(&[&b, &c, &d]);
    b.until_shares(&["b", "c", "d"], 2, 6);
    until(|| {
        b.cluster()
            .nodes
            .iter()
            .map(|it| &it.name)
            .eq(["b", "c", "d"])
    });
    writers.finish(&d);
}

#[test]
#[ignore = "needs etcd"]
fn a_drained_node_stays_a_replica_while_no_other_can_and_a_drain_can_be_cancelled() {
    let etcd = Etcd::started();
    let [a, b, c] = Cluster::on(&etcd, LONG_LEASE).form(["a", "b", "c"]);
    a.load(0..40);
    fails(&["drain", &a.address], "stays a replica of 6");
    b.until_shares(&["a"], 0, 6);
    ok(&["drain", &a.address, "--cancel"]);
    b.until_shares(&["a", "b", "c"], 2, 6);
    c.until_holding(0..40);
}

#[test]
#[ignore = "needs etcd"]
fn all_nodes_can_be_stopped_at_once_and_started_again() {
    let etcd = Etcd::started();
    let cluster = Cluster::on(&etcd, LONG_LEASE);
    let mut nodes = cluster.form(["a", "b", "c"]);
    nodes[0].load(0..40);
    nodes.iter().for_each(|node| node.process().signal("TERM"));
    for node in &mut nodes {
        assert_eq!(node.exit_code(), Some(0));
        assert!(!node.log().contains("could not be handed over"));
    }
    nodes.iter_mut().for_each(|node| cluster.restart(node));
    until_healthy(&nodes.each_ref());
    nodes[1].until_holding(0..40);
}
