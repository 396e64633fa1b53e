//! The rows that a table has before it is fed.

use redb::ReadableTable;

use super::catalog::definition;
use super::error::{FileError, TableError};
use super::records::Bytes;
use crate::change::Edit;
use crate::stores::adapter::catalog::RESERVED_PREFIX;

/// Opens a table that is to be fed. That creates it, so readers can open it before any write.
pub(super) fn open<'t>(
    txn: &'t redb::WriteTransaction,
    name: &str,
) -> Result<redb::Table<'t, Bytes, Bytes>, TableError> {
    if name.starts_with(RESERVED_PREFIX) {
        return Err(TableError::ReservedName(name.to_owned()));
    }
    txn.open_table(definition(name))
        .map_err(|error| match error {
            redb::TableError::Storage(error) => FileError::from(error).into(),
            cause => {
                let table = name.to_owned();
                TableError::Type { table, cause }
            }
        })
}

/// Visits each row as a put, and fails at one that is too large to be a change.
pub(super) fn for_each(
    txn: &redb::WriteTransaction,
    name: &str,
    mut visit: impl FnMut(Edit<'_>) -> Result<(), TableError>,
) -> Result<(), TableError> {
    let table = open(txn, name)?;
    for row in table.iter().map_err(FileError::from)? {
        let (key, value) = row.map_err(FileError::from)?;
        let edit = Edit::put(key.value(), value.value());
        TableError::check_row(name, edit)?;
        visit(edit)?;
    }
    Ok(())
}
