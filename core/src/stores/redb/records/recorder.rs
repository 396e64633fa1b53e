//! The one way in which changes enter the feed's tables.

use super::fold::{Folded, Retention};
use super::journal::{self, Appended, RowBuilder};
use crate::change::{Change, PartitionId};
use crate::stores::redb::error::FileError;

/// Records changes in one redb transaction, in bounded memory however many they are.
///
/// The caller makes the same changes to the user's tables, and may keep those open meanwhile.
/// After an error, the transaction must not be committed.
pub(crate) struct Recorder<'a> {
    row: RowBuilder,
    retention: Retention<'a>,
}

impl<'a> Recorder<'a> {
    pub(crate) fn new(retention: Retention<'a>) -> Self {
        let row = RowBuilder::default();
        Self { row, retention }
    }

    /// `change` must have passed its size check, and its seqno must rise within `partition`.
    pub(crate) fn record(
        &mut self,
        txn: &redb::WriteTransaction,
        partition: PartitionId,
        change: &Change<'_>,
    ) -> Result<(), FileError> {
        self.row.push(partition, change);
        if self.row.is_full() {
            self.flush(txn)?;
        }
        Ok(())
    }

    /// Writes what is still in memory. Call it before the commit.
    pub(crate) fn flush(&mut self, txn: &redb::WriteTransaction) -> Result<(), FileError> {
        let Some(row) = self.row.take() else {
            return Ok(());
        };
        match journal::append(txn, &row)? {
            Appended::HasRoom => Ok(()),
            Appended::MustFold => Folded::fold(txn, self.retention).map(drop),
        }
    }
}
