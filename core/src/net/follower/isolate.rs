//! Turns replicas into copies that know of no other node, as those of a backup must be.
//!
//! A copy that kept its source would follow it at its next start, and so lose the very data that it
//! was made to save. One that kept its peers would seal their copies when it is promoted.

use super::Follower;
use crate::change::PartitionId;
use crate::cluster::{BranchOrigin, Report, RoleError};
use crate::net::error::Error;
use crate::net::local_engine::{check_manual, checked_partitions, on_writer_thread};
use crate::partition::{AdminError, ConsumerAction, StateChange, roles};

impl Follower {
    /// Has each of `partitions` that is a [whole](crate::PartitionInfo::is_whole) replica stop following,
    /// and forget its source and its peers. Returns those, once they are durable. The others go on
    /// as they were.
    ///
    /// This is how to end a backup. The copy keeps its history, its named subscribers and its
    /// topology, but does not count towards a promotion until it has followed an active copy again.
    ///
    /// # Errors
    ///
    /// If a partition is not valid, the node is on etcd, or the store fails.
    pub async fn isolate(
        &self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionId>, Error> {
        let partitions = checked_partitions(&self.0.table, partitions)?;
        check_manual(&self.0.table, &partitions)?;
        let _guard = self.0.source_lock.lock().await;
        // The streams end first, or one could start again between the change and its own end.
        let mut idle_tasks = {
            let links = &mut *self.0.links.lock();
            (links.by_address).retain(|_, link| link.release(&partitions));
            (links.by_address.is_empty()).then(|| std::mem::take(&mut links.tasks))
        };
        if let Some(tasks) = &mut idle_tasks {
            tasks.shutdown().await;
        }
        let change = |&id| {
            (
                id,
                Box::new(|copy: &mut _, _: &dyn Fn() -> u64| isolate(copy)) as _,
            )
        };
        let changes: Vec<(_, StateChange)> = partitions.iter().map(change).collect();
        let outcomes = on_writer_thread(&self.0.table, |table, store| {
            let consumer = ConsumerAction::Dismiss;
            Ok(roles::change_states(table, store, changes, consumer))
        });
        let outcomes = outcomes.await;
        self.follow_saved(partitions.iter().copied());
        let mut isolated = Vec::new();
        for (partition, outcome) in partitions.into_iter().zip(outcomes?) {
            match outcome {
                Ok(()) => isolated.push(partition),
                // A replica is unavailable for a moment while it rolls back.
                Err(AdminError::Refused { .. } | AdminError::Unavailable(_)) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(isolated)
    }
}

fn isolate(copy: &mut Report) -> Result<(), RoleError> {
    if !copy.follows() || !copy.is_whole() {
        return Err(RoleError::Incomplete);
    }
    (copy.membership.source, copy.membership.peers) = (None, Vec::new());
    // It may be restored under the name of a node that has acknowledged later writes.
    if copy.state.origin == BranchOrigin::Adopted {
        copy.state.origin = BranchOrigin::AdoptedFromReplicas;
    }
    Ok(())
}
