//! Promoting a copy of each partition, and confirming one that has restarted.

use std::collections::{BTreeMap, BTreeSet};

use super::in_rounds;
use super::nodes::{Nodes, OWN, copy_on, flatten};
use super::transport::{Refused, Transport};
use crate::change::PartitionId;
use crate::cluster::election::{Election, activation, confirmation, elect, enlistment};
use crate::cluster::step::require;
use crate::cluster::survey::Copy;
use crate::cluster::{RoleError, Step};

/// Makes the best copy of each partition active, among this node and those at `others`. Returns the
/// partitions that were not active before.
///
/// It seals every copy that it can reach, and decides on what they report once they are sealed.
/// Those that can then follow the winner without a loss are told to.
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
    if partitions.is_empty() {
        return Ok(Vec::new());
    }
    in_rounds(|| promote_once(transport, others, partitions, accepts_loss)).await
}

async fn promote_once(
    transport: &impl Transport,
    others: &[String],
    partitions: &[PartitionId],
    accepts_loss: bool,
) -> Result<Vec<PartitionId>, Refused> {
    let refused = |cause| Refused::new(partitions, cause);
    let mut nodes = Nodes::own(transport, partitions).await?;
    for address in others {
        nodes.name(Some(address)).await.map_err(refused)?;
    }
    nodes.find_peers(|_, _| true).await;
    if let Some(refusal) = nodes.refusal.take().filter(|_| !accepts_loss) {
        return Err(refused(refusal.into()));
    }

    // For each partition, its new term and the nodes that are asked to grant it.
    let mut grants = BTreeMap::new();
    let seals = nodes.decide(|partition, copies| {
        let Election::Seal(term) = elect(copies, accepts_loss)? else {
            return Ok(Vec::new());
        };
        let open = || copies.iter().filter(|copy| copy.report.is_open);
        grants.insert(
            partition,
            (term, BTreeSet::from_iter(open().map(|it| it.node))),
        );
        Ok(open().map(|copy| copy.plan(Step::Seal(term))).collect())
    })?;
    nodes.apply(flatten(seals)).await?;

    // A node that was down may have started since, and have asked before the seals. Any that starts
    // from now on finds them.
    if !grants.is_empty() {
        nodes.ask_all_again().await;
    }
    let activations = nodes.decide(|partition, copies| {
        let Some((term, granted)) = grants.get(&partition) else {
            return Ok(None);
        };
        let open = Vec::from_iter(copies.iter().filter(|it| it.report.is_open).copied());
        let is_sealed = |Copy { node, report, .. }: &Copy<'_>| {
            granted.contains(node) && report.state.term == *term && report.state.is_sealed()
        };
        require(open.iter().all(is_sealed), RoleError::Changed)?;
        activation(&open, accepts_loss).map(Some)
    })?;
    nodes.apply(flatten(activations)).await?;

    nodes.refresh().await;
    let mut commits = Vec::new();
    let enlistments = nodes.decide(|partition, copies| {
        let active = copies
            .iter()
            .find(|copy| copy.is_named && copy.report.is_active());
        let active = active.ok_or(RoleError::Changed)?;
        if active.report.has_stranded_prepares() {
            commits.push((partition, active.plan(Step::CommitInherited)));
        }
        // A replica that has a stream keeps it, since it may have been told to follow another.
        let unfed = copies.iter().filter(|copy| copy.report.stream.is_none());
        Ok(Vec::from_iter(
            unfed.filter_map(|copy| enlistment(copy, active)),
        ))
    })?;
    nodes.apply(commits).await?;
    // A node that misses this finds the active copy by itself.
    let _ = nodes.apply(flatten(enlistments)).await;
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
    if partitions.is_empty() {
        return Ok(Vec::new());
    }
    in_rounds(|| confirm_once(transport, partitions)).await
}

async fn confirm_once(
    transport: &impl Transport,
    partitions: &[PartitionId],
) -> Result<Vec<PartitionId>, Refused> {
    let mut nodes = Nodes::own(transport, partitions).await?;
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
        confirmation(&own, copies)
    })?;
    nodes.apply(flatten(steps)).await?;
    Ok(confirmed)
}
