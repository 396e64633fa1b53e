//! Changes to the local engine, made on its own thread and awaited.

use std::future::poll_fn;

use super::error::Error;
use crate::change::PartitionId;
use crate::dcp::Disconnect;
use crate::partition::{AdminError, PartitionTable, UnknownPartition};
use crate::store_api::Store;

/// Once polled, the change is made even if the future is dropped.
pub(super) async fn change<T: Send + 'static>(
    table: &PartitionTable,
    work: impl FnOnce(&PartitionTable, &dyn Store) -> Result<T, AdminError> + Send + 'static,
) -> Result<T, Error> {
    let receiver = table.writer_queue.submit(work);
    let outcome = poll_fn(|context| receiver.poll(context.waker())).await;
    Ok(outcome.ok_or(Disconnect::EngineClosed)??)
}

/// The partitions in order, each once.
pub(super) fn checked(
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
