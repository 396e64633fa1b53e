//! When the commit of a synchronous write is synced, for a host that syncs before acknowledging.

use seqfeed::DurabilityLevel::Majority;
use seqfeed::{Ambiguous, Config, Seqno, Topology};

use crate::harness::*;
use crate::support::{Call, Fault};

fn leading<const N: usize>(names: [&str; N], config: Config) -> Node {
    let node = Node::new(config.syncs_before_acknowledging(true));
    let topology = Topology::new(names).unwrap();
    node.engine.set_topology(0, topology).unwrap();
    node
}

#[test]
fn a_write_succeeds_only_once_a_crash_would_keep_its_commit() {
    let node = leading(["a"], config());
    let mut write = node.prepare("k", "v", Majority);
    while write.outcome().is_none() {
        assert!(node.step());
    }
    assert_eq!(write.outcome(), Some(Ok(Seqno(2))));
    assert_eq!(node.crashed().get("k"), Some("v".into()));
}

#[test]
fn a_write_whose_commit_cannot_be_synced_is_ambiguous() {
    let node = leading(["a"], config());
    node.store.inject(Call::Sync, Fault::Error);
    let mut write = node.prepare("k", "v", Majority);
    node.work();
    assert_eq!(write.outcome(), Some(Err(Ambiguous::Interrupted)));
}
