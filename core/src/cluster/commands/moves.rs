//! The `take_over` command, which moves partitions to the local node. `cluster::moves` decides.

use super::nodes::{KnownNodes, OWN, copy_on, flatten};
use super::transport::{Refused, Transport};
use super::with_retries;
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::cluster::moves::{MoveAction, is_unused, next_action, plan_finish};
use crate::cluster::step::require;

/// Moves `partitions` here from the node at `source`, which then follows `own_address`, if there is
/// one. `all` lists every partition.
///
/// # Errors
///
/// If a partition cannot move, which is found before any does, or if a takeover is interrupted. The
/// moves of the partitions that were taken over are still finished.
pub async fn take_over(
    transport: &impl Transport,
    source: &str,
    (partitions, all): (&[PartitionId], &[PartitionId]),
    own_address: Option<&str>,
) -> Result<(), Refused> {
    let attempt = || take_over_once(transport, source, (partitions, all), own_address);
    with_retries(partitions, attempt).await
}

async fn take_over_once(
    transport: &impl Transport,
    source: &str,
    (partitions, all): (&[PartitionId], &[PartitionId]),
    own_address: Option<&str>,
) -> Result<(), Refused> {
    let (mut nodes, remote) = ask_both_ends(transport, source, partitions).await?;
    nodes.find_peers(|_, _| true).await;
    // A restarted source is confirmed only on reports that the others have sent since.
    nodes.refresh_where(|index| index == OWN).await;
    let decide = |nodes: &KnownNodes<'_, _>| {
        nodes.decide(|_, copies| {
            let (from, own) = (copy_on(copies, remote)?, copy_on(copies, OWN)?);
            next_action(&from, &own, copies)
        })
    };

    // An earlier move may have handed a partition over since the source reported, so that both ends
    // seem active. A refusal stands only on reports that are later than this node's own.
    if decide(&nodes).is_err() {
        nodes.refresh_where(|index| index != OWN).await;
    }

    // A demotion and a confirmation may each be needed before the takeover.
    let mut plan = decide(&nodes)?;
    for _ in 0..2 {
        let must_demote = |(_, action): &(_, _)| matches!(action, MoveAction::DemoteUnused);
        if plan.iter().any(must_demote) {
            demote_unused(transport, source, all).await?;
            nodes.refresh().await;
            plan = decide(&nodes)?;
        }
        let steps = Vec::from_iter(plan.iter().filter_map(|(partition, action)| match action {
            MoveAction::Apply(planned) => Some((*partition, planned.clone())),
            _ => None,
        }));
        if !steps.is_empty() {
            nodes.apply(flatten(steps)).await?;
            nodes.refresh().await;
            plan = decide(&nodes)?;
        }
    }

    let is_taken = |partition| {
        let found = plan.binary_search_by_key(&partition, |(id, _)| *id);
        found.is_ok_and(|index| matches!(plan[index].1, MoveAction::TakeOver))
    };
    let taken = Vec::from_iter(partitions.iter().copied().filter(|&id| is_taken(id)));
    let sources = nodes.decide(|partition, copies| {
        let own = copy_on(copies, OWN)?;
        Ok(is_taken(partition).then(|| own.plan_to_follow(Some(source))))
    })?;
    nodes.apply(flatten(sources)).await?;
    let mut failure = transport.take_over(&taken).await;

    // The roles show whether the takeover worked, and the error of its stream best explains why
    // not.
    nodes.refresh().await;
    let (mut steps, mut outcomes) = (Vec::new(), Vec::new());
    for (partition, copies) in nodes.by_partition() {
        let finished = copy_on(&copies, remote).and_then(|from| {
            let to = copy_on(&copies, OWN)?;
            // An interrupted earlier attempt may have stopped the source during this stream.
            let is_handed_over = from.report.state.moving_to.as_deref() == Some(to.name);
            require(!(is_handed_over && to.report.follows()), RoleError::Changed)?;
            plan_finish(&from, &to, own_address, &copies)
        });
        let outcome = finished.map(|planned| steps.push((partition, planned)));
        outcomes.push((partition, outcome));
    }
    // The source's own step goes last.
    let (last, others): (Vec<_>, _) =
        (flatten(steps).into_iter()).partition(|(_, planned)| planned.node == remote);
    // The other replicas look for the active copy too, so a step may find them changed already.
    let _ = nodes.apply(others).await;
    nodes.apply(last).await?;
    Refused::gather(outcomes).map(drop).map_err(|mut refused| {
        if let Some(failure) = failure.take_if(|_| refused.cause != RoleError::Changed) {
            refused.cause = RoleError::Node(failure);
        }
        refused
    })
}

/// Reads the reports of this node and the source. Also returns the index of the source.
async fn ask_both_ends<'a, T: Transport>(
    transport: &'a T,
    source: &str,
    partitions: &[PartitionId],
) -> Result<(KnownNodes<'a, T>, usize), Refused> {
    let refused = |cause| Refused::new(partitions, cause);
    let mut nodes = KnownNodes::ask_own(transport, partitions).await?;
    let remote = nodes.ask_source(source).await.map_err(refused)?;
    // A source that would refuse the last step should do so before the first.
    let allowed = transport.apply(Some(source), Vec::new()).await;
    allowed.map_err(|failure| refused(failure.into()))?;
    Ok((nodes, remote))
}

/// Makes every unused copy here a replica, whether it is to move or not. Clients learn of this node
/// with the first partition that moves, and would write to any other that is active on it.
async fn demote_unused(
    transport: &impl Transport,
    source: &str,
    all: &[PartitionId],
) -> Result<(), Refused> {
    let (mut nodes, remote) = ask_both_ends(transport, source, all).await?;
    let steps = nodes.decide(|_, copies| {
        let (from, own) = (copy_on(copies, remote)?, copy_on(copies, OWN)?);
        if is_unused(&own, &from) {
            return Ok(Some(own.plan_to_follow(Some(source))));
        }
        let is_rival = own.report.is_active() && from.report.is_active();
        require(!is_rival, RoleError::ActiveElsewhere(own.name.to_owned())).map(|()| None)
    })?;
    nodes.apply(flatten(steps)).await
}
