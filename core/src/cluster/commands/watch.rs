//! The commands that a node runs unasked: [`start`] once, and then [`watch`] at intervals.

use super::follow::follow;
use super::nodes::{KnownNodes, OWN, copy_on, flatten};
use super::transport::{Refused, Transport};
use super::{FollowMode, with_retries};
use crate::change::PartitionId;
use crate::cluster::election::{plan_confirmation, plan_sealing_replaced};
use crate::cluster::reconcile::{PeerSummary, needs_reconciling, reconcile};
use crate::cluster::{PartitionState, Report, RoleStep};
use crate::durability::Topology;

/// Joins a node to its cluster. The node follows `source`, if there is one. Then it confirms each
/// partition that was active with no replica in its topology, unless a peer has replaced it or is
/// ahead.
///
/// Calls `answer_peers` as soon as no partition that may have to be demoted takes writes. Two nodes
/// that start together must find each other, and neither may conclude that the other is down.
///
/// # Errors
///
/// If a partition may not follow `source`.
pub async fn start(
    transport: &impl Transport,
    source: Option<(&str, FollowMode)>,
    partitions: &[PartitionId],
    answer_peers: impl FnOnce(),
) -> Result<(), Refused> {
    mark_new_replicas(transport, partitions).await?;
    let own = KnownNodes::ask_own(transport, partitions).await?;
    let is_active = (own.by_partition()).any(|(_, copies)| copies[OWN].report.is_active());
    let mut answer_peers = Some(answer_peers);
    if let Some(answer_peers) = answer_peers.take_if(|_| !is_active) {
        answer_peers();
    }
    if let Some((source, mode)) = source {
        follow(transport, source, partitions, mode).await?;
    }
    if let Some(answer_peers) = answer_peers {
        answer_peers();
    }
    // A partition that is not confirmed takes no writes, and the node's health reports that.
    let _ = with_retries(partitions, || confirm_unreplicated(transport, partitions)).await;
    Ok(())
}

/// Keeps each new replica from counting as whole while it waits to be given its source.
///
/// # Errors
///
/// If that cannot be saved.
pub async fn mark_new_replicas(
    transport: &impl Transport,
    partitions: &[PartitionId],
) -> Result<(), Refused> {
    let mut nodes = KnownNodes::ask_own(transport, partitions).await?;
    let unfinished = nodes.decide(|_, copies| {
        let own = copy_on(copies, OWN)?;
        let is_due = own.report.follows() && own.report.is_new() && own.report.knows_whole_at();
        Ok(is_due.then(|| own.plan(RoleStep::Behind(PartitionState::UNKNOWN))))
    })?;
    nodes.apply(flatten(unfinished)).await
}

/// Confirms the restarted active copies that have no replica in their topology.
async fn confirm_unreplicated(
    transport: &impl Transport,
    partitions: &[PartitionId],
) -> Result<(), Refused> {
    let is_due = |report: &Report| {
        let topology = report.membership.topology.as_ref();
        report.state.unconfirmed && !topology.is_some_and(Topology::has_replicas)
    };
    let mut nodes = KnownNodes::ask_own(transport, partitions).await?;
    if !(nodes.by_partition()).any(|(_, copies)| is_due(copies[OWN].report)) {
        return Ok(());
    }
    nodes.find_peers(|_, _| true).await;
    if let Some(refusal) = nodes.refusal.take() {
        return Err(Refused::new(partitions, refusal));
    }
    let seals = flatten(nodes.decide(|_, copies| {
        let own = copy_on(copies, OWN)?;
        Ok(plan_sealing_replaced(own.report, copies))
    })?);
    if !seals.is_empty() {
        nodes.apply(seals).await?;
        nodes.refresh().await;
    }
    let steps = nodes.decide(|_, copies| {
        let own = Some(copy_on(copies, OWN)?).filter(|own| is_due(own.report));
        Ok((own.and_then(|own| plan_confirmation(&own, copies).ok())).unwrap_or_default())
    })?;
    nodes.apply(flatten(steps)).await
}

/// Reconciles the partitions that need it, and applies the steps. Returns what it saw of the peers.
pub async fn watch(
    transport: &impl Transport,
    partitions: &[PartitionId],
) -> Vec<(PartitionId, PeerSummary)> {
    let Ok(mut nodes) = KnownNodes::ask_own(transport, partitions).await else {
        return Vec::new();
    };
    if !nodes.retain_partitions(needs_reconciling) {
        return Vec::new();
    }
    let is_wanted = |report: &Report, name: &str| !(report.is_active() && report.streams_to(name));
    nodes.find_peers(is_wanted).await;
    // This copy is read last, so that it never seems behind for having been read first.
    nodes.refresh_where(|index| index == OWN).await;
    let (mut steps, mut summaries) = (Vec::new(), Vec::new());
    for (partition, copies) in nodes.by_partition() {
        if let Some(own) = copy_on(&copies, OWN).ok().filter(|own| own.report.is_open) {
            let (planned, summary) = reconcile(&own, &copies);
            steps.extend(planned.into_iter().map(|planned| (partition, planned)));
            summaries.push((partition, summary));
        }
    }
    // The next call decides again on whatever is refused.
    let _ = nodes.apply(steps).await;
    summaries
}
