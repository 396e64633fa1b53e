//! The engine's saved state for each partition.

use redb::ReadableTable;

use super::schema::STATES;
use crate::change::{PartitionId, Seqno};
use crate::stores::adapter::codec::{sealed, unseal};
use crate::stores::adapter::whole;
use crate::stores::redb::error::{Damage, FileError};

pub(crate) fn load(txn: &redb::ReadTransaction) -> Result<Vec<(PartitionId, Vec<u8>)>, FileError> {
    let mut states = Vec::new();
    for row in txn.open_table(STATES)?.iter()? {
        let (partition, row) = row?;
        let state = unseal(row.value()).ok_or(Damage::State(partition.value()))?;
        states.push((partition.value(), state.to_vec()));
    }
    Ok(states)
}

/// The seqno below which the partition lacks changes that it knows of.
pub(crate) fn whole_at(
    txn: &redb::ReadTransaction,
    partition: PartitionId,
) -> Result<Seqno, FileError> {
    let table = txn.open_table(STATES)?;
    let row = table.get(partition)?;
    let row = row.as_ref().map(|row| row.value());
    Ok(whole::whole_at(row, partition)?)
}

pub(crate) fn save(
    txn: &redb::WriteTransaction,
    states: &[(PartitionId, Vec<u8>)],
) -> Result<(), FileError> {
    let mut table = txn.open_table(STATES)?;
    for (partition, state) in states {
        table.insert(partition, sealed(state).as_slice())?;
    }
    Ok(())
}
