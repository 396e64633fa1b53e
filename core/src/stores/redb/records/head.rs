//! A partition's figures, as of the last fold.

use redb::ReadableTable;

use super::schema::Bytes;
use crate::change::PartitionId;
use crate::stores::adapter::figures::Head;
use crate::stores::redb::error::{Damage, FileError};

pub(crate) fn read(
    heads: &impl ReadableTable<PartitionId, Bytes>,
    partition: PartitionId,
) -> Result<Head, FileError> {
    let Some(row) = heads.get(partition)? else {
        return Ok(Head::default());
    };
    Ok(Head::decode(row.value()).ok_or(Damage::Head(partition))?)
}

pub(super) fn write(
    heads: &mut redb::Table<'_, PartitionId, Bytes>,
    partition: PartitionId,
    head: &Head,
) -> Result<(), FileError> {
    heads.insert(partition, head.encode().as_slice())?;
    Ok(())
}
