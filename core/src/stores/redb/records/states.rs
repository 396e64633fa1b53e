//! The engine's saved state for each partition.

use redb::ReadableTable;

use super::schema::STATES;
use crate::change::PartitionId;
use crate::stores::adapter::codec::{sealed, unseal};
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
