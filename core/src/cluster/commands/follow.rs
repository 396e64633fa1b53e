//! The `follow` command, which sets the source of a node's copies. `cluster::follow` picks each step.

use super::nodes::{KnownNodes, OWN, copy_on, flatten};
use super::transport::{Refused, Transport};
use super::with_retries;
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::cluster::follow::{self, FollowMode};

/// Makes this node's copies of `partitions` follow the node at `source`. Returns those that now do.
///
/// # Errors
///
/// If `mode` refuses any of them. Then none has changed.
pub async fn follow(
    transport: &impl Transport,
    source: &str,
    partitions: &[PartitionId],
    mode: FollowMode,
) -> Result<Vec<PartitionId>, Refused> {
    with_retries(partitions, || async {
        let mut nodes = KnownNodes::ask_own(transport, partitions).await?;
        let all_follow = (nodes.by_partition()).all(|(_, copies)| copies[OWN].report.follows());
        // The first two cases need no report from the source, so an error stands in for its index.
        let index = match mode {
            FollowMode::Replicas => Err(RoleError::NotAReplica),
            FollowMode::ByDefault if all_follow => Err(RoleError::NotAReplica),
            _ => nodes.ask_source(source).await,
        };
        if let Err(cause @ RoleError::SameName(_)) = index {
            return Err(Refused::new(partitions, cause));
        }
        let planned = flatten(nodes.decide(|_, copies| {
            let remote = (index.clone()).and_then(|index| copy_on(copies, index));
            let remote = remote.as_ref().map(|copy| copy.report);
            follow::follow(&copy_on(copies, OWN)?, source, remote, mode)
        })?);
        let followers = planned.iter().map(|(partition, _)| *partition).collect();
        nodes.apply(planned).await?;
        Ok(followers)
    })
    .await
}
