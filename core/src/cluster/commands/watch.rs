//! What a node asks of the others by itself: at its start, and then while any link is missing.

use super::nodes::{Nodes, OWN, copy_on};
use super::transport::Transport;
use crate::change::PartitionId;
use crate::cluster::election::confirmation;
use crate::cluster::review::{Finding, needs_review, review};
use crate::durability::Topology;

/// Confirms each partition that was active with no replica in its topology, unless a peer that can
/// be reached has replaced it or is ahead. Call it before the node serves anything.
pub async fn start(transport: &impl Transport, partitions: &[PartitionId]) {
    let Ok(mut nodes) = Nodes::own(transport, partitions).await else {
        return;
    };
    if !(nodes.by_partition()).any(|(_, copies)| copies[OWN].report.state.unconfirmed) {
        return;
    }
    nodes.find_peers(|_, _| true).await;
    let is_sure = nodes.refusal.is_none();
    let confirmations = nodes.by_partition().filter_map(|(partition, copies)| {
        let own = copy_on(&copies, OWN).ok()?;
        let has_chain =
            (own.report.membership.topology.as_ref()).is_some_and(Topology::has_replicas);
        let is_due = own.report.state.unconfirmed && !has_chain && is_sure;
        Some((
            partition,
            confirmation(&own, &copies).ok().filter(|_| is_due)?,
        ))
    });
    let confirmations = Vec::from_iter(confirmations);
    // A partition that is not confirmed takes no writes, and the node's health says so.
    let _ = nodes.apply(confirmations).await;
}

/// Reviews the partitions that need it, and takes the steps that follow. Returns what it found.
pub async fn watch(
    transport: &impl Transport,
    partitions: &[PartitionId],
) -> Vec<(PartitionId, Finding)> {
    let Ok(own) = Nodes::own(transport, partitions).await else {
        return Vec::new();
    };
    let due = (own.by_partition())
        .filter(|(_, copies)| needs_review(copies[OWN].report, copies[OWN].name));
    let due = Vec::from_iter(due.map(|(partition, _)| partition));
    if due.is_empty() {
        return Vec::new();
    }
    let Ok(mut nodes) = Nodes::own(transport, &due).await else {
        return Vec::new();
    };
    nodes
        .find_peers(|report, name| !(report.is_active() && report.streams_to(name)))
        .await;
    // This copy is read last, so that it never seems behind for having been read first.
    nodes.refresh_where(|place| place == OWN).await;
    let (mut steps, mut findings) = (Vec::new(), Vec::new());
    for (partition, copies) in nodes.by_partition() {
        if let Some(own) = copy_on(&copies, OWN).ok().filter(|own| own.report.is_open) {
            let (planned, finding) = review(&own, &copies);
            steps.extend(planned.into_iter().map(|planned| (partition, planned)));
            findings.push((partition, finding));
        }
    }
    // The next review decides again on whatever is refused.
    let _ = nodes.apply(steps).await;
    findings
}
