//! Helpers with which the server, the follower and the node change the local engine. A change runs
//! on the writer thread, so the store is never called on the runtime's threads.

use std::future::poll_fn;

use super::error::Error;
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::cluster::commands::Refused;
use crate::dcp::Disconnect;
use crate::partition::{AdminError, PartitionTable, UnknownPartition};
use crate::store_api::Store;

/// Runs `work` on the writer thread. Once polled, the work is done even if the future is dropped.
pub(super) async fn on_writer_thread<T: Send + 'static>(
    table: &PartitionTable,
    work: impl FnOnce(&PartitionTable, &dyn Store) -> Result<T, AdminError> + Send + 'static,
) -> Result<T, Error> {
    let receiver = table.writer_queue.submit(work);
    let outcome = poll_fn(|context| receiver.poll(context.waker())).await;
    Ok(outcome.ok_or(Disconnect::EngineClosed)??)
}

/// Returns `partitions` sorted and without repeats, or fails if one does not exist.
pub(super) fn checked_partitions(
    table: &PartitionTable,
    partitions: impl IntoIterator<Item = PartitionId>,
) -> Result<Vec<PartitionId>, UnknownPartition> {
    let mut is_named = vec![false; table.count().into()];
    for partition in partitions {
        table.check(partition)?;
        is_named[usize::from(partition)] = true;
    }
    Ok((0..table.count())
        .filter(|&id| is_named[usize::from(id)])
        .collect())
}

/// Refuses a manual change of `partitions` if a coordinator decides their roles.
pub(super) fn check_manual(
    table: &PartitionTable,
    partitions: &[PartitionId],
) -> Result<(), Refused> {
    match table.is_coordinated() {
        true => Err(Refused::new(partitions, RoleError::Coordinated)),
        false => Ok(()),
    }
}
