//! Moving partitions to the node that runs the command.

use super::in_rounds;
use super::nodes::{Nodes, OWN, copy_on, flatten};
use super::transport::{Refused, Transport};
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::cluster::moves::{Next, finish, is_unused, next};
use crate::cluster::step::require;

/// Moves `partitions` here from the node at `source`, which then follows `own_address`, if there is
/// one. `all` lists every partition.
///
/// # Errors
///
/// If a partition cannot move, which is found before any does, or if a takeover is cut. Those that
/// have moved are finished all the same.
pub async fn take_over(
    transport: &impl Transport,
    source: &str,
    (partitions, all): (&[PartitionId], &[PartitionId]),
    own_address: Option<&str>,
) -> Result<(), Refused> {
    if partitions.is_empty() {
        return Ok(());
    }
    in_rounds(|| take_over_once(transport, source, (partitions, all), own_address)).await
}

async fn take_over_once(
    transport: &impl Transport,
    source: &str,
    (partitions, all): (&[PartitionId], &[PartitionId]),
    own_address: Option<&str>,
) -> Result<(), Refused> {
    let (mut nodes, there) = both(transport, source, partitions).await?;
    nodes.find_peers(|_, _| true).await;
    // A source that has just restarted is confirmed only on what the others have said since.
    nodes.refresh_where(|place| place == OWN).await;
    let decide = |nodes: &Nodes<'_, _>| {
        nodes.decide(|_, copies| next(&copy_on(copies, there)?, &copy_on(copies, OWN)?, copies))
    };

    // A step down and a confirmation may each be needed before the takeover.
    let mut plan = decide(&nodes)?;
    for _ in 0..2 {
        if plan.iter().any(|(_, next)| matches!(next, Next::StepDown)) {
            step_down(transport, source, all).await?;
            nodes.refresh().await;
            plan = decide(&nodes)?;
        }
        let steps = Vec::from_iter(plan.iter().filter_map(|(partition, next)| match next {
            Next::Prepare(planned) => Some((*partition, planned.clone())),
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
        found.is_ok_and(|index| matches!(plan[index].1, Next::TakeOver))
    };
    let taken = Vec::from_iter(partitions.iter().copied().filter(|&id| is_taken(id)));
    let sources = nodes.decide(|partition, copies| {
        let own = copy_on(copies, OWN)?;
        Ok(is_taken(partition).then(|| own.plan_to_follow(Some(source))))
    })?;
    nodes.apply(flatten(sources)).await?;
    let mut failure = transport.take_over(&taken).await;

    // The roles say whether it has worked, and a stream's failure says best why not.
    nodes.refresh().await;
    let (mut steps, mut outcomes) = (Vec::new(), Vec::new());
    for (partition, copies) in nodes.by_partition() {
        let finished = copy_on(&copies, there).and_then(|from| {
            let to = copy_on(&copies, OWN)?;
            // An earlier attempt that was cut may have fenced the source under this one's stream.
            let is_fenced = from.report.state.moving_to.as_deref() == Some(to.name);
            require(!(is_fenced && to.report.follows()), RoleError::Changed)?;
            finish(&from, &to, own_address, &copies)
        });
        outcomes.push((
            partition,
            finished.map(|planned| steps.push((partition, planned))),
        ));
    }
    let (last, others): (Vec<_>, _) =
        (flatten(steps).into_iter()).partition(|(_, planned)| planned.node == there);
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

/// This node and the source, with the source's place.
async fn both<'a, T: Transport>(
    transport: &'a T,
    source: &str,
    partitions: &'a [PartitionId],
) -> Result<(Nodes<'a, T>, usize), Refused> {
    let refused = |cause| Refused::new(partitions, cause);
    let mut nodes = Nodes::own(transport, partitions).await?;
    let there = nodes.name_source(source).await.map_err(refused)?;
    // A source that would refuse the last step should do so before the first.
    let allowed = transport.apply(Some(source), Vec::new()).await;
    allowed.map_err(|failure| refused(failure.into()))?;
    Ok((nodes, there))
}

/// Clients hear of this node with the first partition that moves, and would write to any other
/// that it claims. So all that are unused step down, whether they are to move or not.
async fn step_down(
    transport: &impl Transport,
    source: &str,
    all: &[PartitionId],
) -> Result<(), Refused> {
    let (mut nodes, there) = both(transport, source, all).await?;
    let steps = nodes.decide(|_, copies| {
        let (from, own) = (copy_on(copies, there)?, copy_on(copies, OWN)?);
        if is_unused(&own, &from) {
            return Ok(Some(own.plan_to_follow(Some(source))));
        }
        let is_rival = own.report.is_active() && from.report.is_active();
        require(!is_rival, RoleError::ActiveElsewhere(own.name.to_owned())).map(|()| None)
    })?;
    nodes.apply(flatten(steps)).await
}
