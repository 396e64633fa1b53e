//! What a node asks of the others by itself: at its start, and then while any link is missing.

use super::follow::follow;
use super::nodes::{Nodes, OWN, copy_on, flatten};
use super::transport::{Refused, Transport};
use super::{Follow, in_rounds};
use crate::change::PartitionId;
use crate::cluster::compare::are_related;
use crate::cluster::election::confirmation;
use crate::cluster::review::{Finding, needs_review, review};
use crate::cluster::survey::Copy;
use crate::cluster::{PartitionState, Report, Step};
use crate::durability::Topology;

/// Brings a node into its cluster. It follows `source`, if there is one. Then it confirms each
/// partition that was active with no replica in its topology, unless a peer has replaced it or is
/// ahead.
///
/// It calls `answer_peers` as soon as no partition takes writes that may have to step down. Two
/// nodes that start together must find each other, and not take each other to be down.
///
/// # Errors
///
/// If a partition may not follow `source`.
pub async fn start(
    transport: &impl Transport,
    source: Option<(&str, Follow)>,
    partitions: &[PartitionId],
    answer_peers: impl FnOnce(),
) -> Result<(), Refused> {
    let mut own = Nodes::own(transport, partitions).await?;
    let is_active = (own.by_partition()).any(|(_, copies)| copies[OWN].report.is_active());
    // A new replica must not pass for whole while it has yet to be given its source.
    let unfinished = own.decide(|_, copies| {
        let own = copy_on(copies, OWN)?;
        let is_due = own.report.follows() && own.report.is_new() && own.report.knows_its_end();
        Ok(is_due.then(|| own.plan(Step::Behind(PartitionState::UNKNOWN))))
    })?;
    own.apply(flatten(unfinished)).await?;
    let mut answer_peers = Some(answer_peers);
    answer_peers
        .take_if(|_| !is_active)
        .into_iter()
        .for_each(|call| call());
    if let Some((source, mode)) = source {
        follow(transport, source, partitions, mode).await?;
    }
    answer_peers.into_iter().for_each(|call| call());
    // A partition that is not confirmed takes no writes, and the node's health says so.
    let _ = in_rounds(|| confirm_unless_chained(transport, partitions)).await;
    Ok(())
}

async fn confirm_unless_chained(
    transport: &impl Transport,
    partitions: &[PartitionId],
) -> Result<(), Refused> {
    let is_due = |report: &Report| {
        let topology = report.membership.topology.as_ref();
        report.state.unconfirmed && !topology.is_some_and(Topology::has_replicas)
    };
    let mut nodes = Nodes::own(transport, partitions).await?;
    if !(nodes.by_partition()).any(|(_, copies)| is_due(copies[OWN].report)) {
        return Ok(());
    }
    nodes.find_peers(|_, _| true).await;
    if let Some(refusal) = nodes.refusal.take() {
        return Err(Refused::new(partitions, refusal));
    }
    // A copy that this one has replaced may have started again while this one was down.
    let seals = flatten(nodes.decide(|_, copies| {
        let own = copy_on(copies, OWN)?.report;
        let term = own.state.term;
        let replaced = copies.iter().filter(|Copy { report, .. }| {
            report.is_active() && report.state.term < term && are_related(own, report)
        });
        Ok(Vec::from_iter(replaced.map(|it| it.plan(Step::Seal(term)))))
    })?);
    if !seals.is_empty() {
        nodes.apply(seals).await?;
        nodes.refresh().await;
    }
    let steps = nodes.decide(|_, copies| {
        let own = Some(copy_on(copies, OWN)?).filter(|own| is_due(own.report));
        Ok((own.and_then(|own| confirmation(&own, copies).ok())).unwrap_or_default())
    })?;
    nodes.apply(flatten(steps)).await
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
