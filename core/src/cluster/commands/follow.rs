//! Giving a node's copies a source.

use super::in_rounds;
use super::nodes::{Nodes, OWN, copy_on, flatten};
use super::transport::{Refused, Transport};
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::cluster::follow::{self, Follow};

/// Has this node's copies of `partitions` follow the node at `source`. Returns those that now do.
///
/// # Errors
///
/// If `mode` refuses any of them. Then none has changed.
pub async fn follow(
    transport: &impl Transport,
    source: &str,
    partitions: &[PartitionId],
    mode: Follow,
) -> Result<Vec<PartitionId>, Refused> {
    if partitions.is_empty() {
        return Ok(Vec::new());
    }
    in_rounds(|| follow_once(transport, source, partitions, mode)).await
}

async fn follow_once(
    transport: &impl Transport,
    source: &str,
    partitions: &[PartitionId],
    mode: Follow,
) -> Result<Vec<PartitionId>, Refused> {
    let mut nodes = Nodes::own(transport, partitions).await?;
    let all_follow = (nodes.by_partition()).all(|(_, copies)| copies[OWN].report.follows());
    let place = match mode {
        Follow::Replicas => Err(RoleError::NotAReplica),
        Follow::ByDefault if all_follow => Err(RoleError::NotAReplica),
        _ => nodes.name_source(source).await,
    };
    if let Err(cause @ RoleError::SameName(_)) = place {
        return Err(Refused::new(partitions, cause));
    }
    let planned = flatten(nodes.decide(|_, copies| {
        let there = (place.clone()).and_then(|place| copy_on(copies, place));
        let there = there.as_ref().map(|copy| copy.report);
        follow::follow(&copy_on(copies, OWN)?, source, there, mode)
    })?);
    let followers = planned.iter().map(|(partition, _)| *partition).collect();
    nodes.apply(planned).await?;
    Ok(followers)
}
