//! The `promote` and `confirm` commands, which make a copy active. `cluster::election` decides.

use std::collections::{BTreeMap, BTreeSet};

use super::nodes::{KnownNodes, OWN, copy_on, flatten};
use super::transport::{Refused, Transport};
use super::with_retries;
use crate::change::PartitionId;
use crate::cluster::copies::NodeCopy;
use crate::cluster::election::{
    PromotionPlan, elect, plan_activation, plan_confirmation, plan_follow_active,
};
use crate::cluster::step::require;
use crate::cluster::{RoleError, RoleStep};

/// Makes the best copy of each partition active, among this node and those at `others`. Returns the
/// partitions that were not active before.
///
/// The command seals every copy that it can reach, and decides on what they report once sealed. It
/// then makes those follow the winner that can do so without a loss.
///
/// # Errors
///
/// If any partition has no copy that qualifies. That is found before anything is sealed, unless
/// the copies change meanwhile.
pub async fn promote(
    transport: &impl Transport,
    others: &[String],
    partitions: &[PartitionId],
    accepts_loss: bool,
) -> Result<Vec<PartitionId>, Refused> {
    let attempt = || promote_once(transport, others, partitions, accepts_loss);
    with_retries(partitions, attempt).await
}

async fn promote_once(
    transport: &impl Transport,
    others: &[String],
    partitions: &[PartitionId],
    accepts_loss: bool,
) -> Result<Vec<PartitionId>, Refused> {
    let refused = |cause| Refused::new(partitions, cause);
    let mut nodes = KnownNodes::ask_own(transport, partitions).await?;
    for address in others {
        nodes.ask_named(Some(address)).await.map_err(refused)?;
    }
    nodes.find_peers(|_, _| true).await;
    if let Some(refusal) = nodes.refusal.take().filter(|_| !accepts_loss) {
        return Err(refused(refusal.into()));
    }

    // For each partition, its new term and the nodes that are asked to grant it.
    let mut grants = BTreeMap::new();
    let seals = nodes.decide(|partition, copies| {
        let PromotionPlan::Seal(term) = elect(copies, accepts_loss)? else {
            return Ok(Vec::new());
        };
        let open = || copies.iter().filter(|copy| copy.report.is_open);
        let granting = BTreeSet::from_iter(open().map(|copy| copy.node));
        grants.insert(partition, (term, granting));
        Ok(open().map(|copy| copy.plan(RoleStep::Seal(term))).collect())
    })?;
    nodes.apply(flatten(seals)).await?;

    // A node that was down may have started since, and have read the reports before the seals. Any
    // node that starts from now on sees the seals.
    if !grants.is_empty() {
        nodes.ask_all_again().await;
    }
    let activations = nodes.decide(|partition, copies| {
        let Some((term, granted)) = grants.get(&partition) else {
            return Ok(None);
        };
        let open = Vec::from_iter(copies.iter().filter(|copy| copy.report.is_open).copied());
        let is_sealed = |NodeCopy { node, report, .. }: &NodeCopy<'_>| {
            granted.contains(node) && report.state.term == *term && report.state.is_sealed()
        };
        require(open.iter().all(is_sealed), RoleError::Changed)?;
        plan_activation(&open, accepts_loss).map(Some)
    })?;
    nodes.apply(flatten(activations)).await?;

    nodes.refresh().await;
    let mut commits = Vec::new();
    let follows = nodes.decide(|partition, copies| {
        let is_winner = |copy: &&NodeCopy<'_>| copy.is_named && copy.report.is_active();
        let active = copies.iter().find(is_winner).ok_or(RoleError::Changed)?;
        if active.report.must_commit_inherited() {
            commits.push((partition, active.plan(RoleStep::CommitInherited)));
        }
        // A replica that has a stream keeps it, since the operator may have chosen its source.
        let idle = copies.iter().filter(|copy| copy.report.stream.is_none());
        let steps = idle.filter_map(|copy| plan_follow_active(copy, active));
        Ok(Vec::from_iter(steps))
    })?;
    nodes.apply(commits).await?;
    // A node that misses this finds the active copy by itself.
    let _ = nodes.apply(flatten(follows)).await;
    Ok(grants.into_keys().collect())
}

/// Lets those of `partitions` take writes again that were active before this node restarted.
/// Returns them.
///
/// # Errors
///
/// If a copy that can be reached is active, has granted a later term, or is ahead. Then none is
/// confirmed.
pub async fn confirm(
    transport: &impl Transport,
    partitions: &[PartitionId],
) -> Result<Vec<PartitionId>, Refused> {
    with_retries(partitions, || async {
        let mut nodes = KnownNodes::ask_own(transport, partitions).await?;
        nodes.find_peers(|_, _| true).await;
        if let Some(refusal) = nodes.refusal.take() {
            return Err(Refused::new(partitions, refusal));
        }
        let mut confirmed = Vec::new();
        let steps = nodes.decide(|partition, copies| {
            let own = copy_on(copies, OWN)?;
            let state = &own.report.state;
            require(!state.is_replaced(), RoleError::Superseded)?;
            if !state.unconfirmed {
                return Ok(Vec::new());
            }
            confirmed.push(partition);
            plan_confirmation(&own, copies)
        })?;
        nodes.apply(flatten(steps)).await?;
        Ok(confirmed)
    })
    .await
}
