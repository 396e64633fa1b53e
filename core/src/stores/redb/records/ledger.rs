//! The engine's own [records](crate::Update::records), which are opaque here.

use std::ops::RangeInclusive;

use redb::ReadableTable;

use super::schema::LEDGER;
use crate::change::PartitionId;
use crate::stores::adapter::codec::{sealed, unseal};
use crate::stores::redb::error::{Damage, FileError};

fn all_of(partition: PartitionId) -> RangeInclusive<(PartitionId, u64)> {
    (partition, 0)..=(partition, u64::MAX)
}

pub(crate) fn read(
    txn: &redb::ReadTransaction,
    partition: PartitionId,
) -> Result<Vec<(u64, Vec<u8>)>, FileError> {
    let mut records = Vec::new();
    for row in txn.open_table(LEDGER)?.range(all_of(partition))? {
        let (key, row) = row?;
        let record = unseal(row.value()).ok_or(Damage::Ledger(partition))?;
        records.push((key.value().1, record.to_vec()));
    }
    Ok(records)
}

pub(crate) fn update(
    txn: &redb::WriteTransaction,
    partition: PartitionId,
    records: &[(u64, Option<Vec<u8>>)],
) -> Result<(), FileError> {
    let mut table = txn.open_table(LEDGER)?;
    for (key, record) in records {
        match record {
            Some(record) => table.insert((partition, *key), sealed(record).as_slice())?,
            None => table.remove((partition, *key))?,
        };
    }
    Ok(())
}

pub(crate) fn clear(txn: &redb::WriteTransaction, partition: PartitionId) -> Result<(), FileError> {
    let mut table = txn.open_table(LEDGER)?;
    Ok(table.retain_in(all_of(partition), |_, _| false)?)
}
