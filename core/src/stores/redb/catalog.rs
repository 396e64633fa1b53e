//! The format and the catalog, in the file.

use redb::{ReadableTable, TableDefinition};

use super::error::{AttachError, FileError};
use super::records::{Bytes, META};
use crate::stores::adapter::catalog::{CATALOG_KEY, Catalog, FORMAT_KEY};

pub(super) const FORMAT: u32 = 2;

/// `name` must not be empty, or redb panics.
pub(super) fn definition(name: &str) -> TableDefinition<'_, Bytes, Bytes> {
    TableDefinition::new(name)
}

pub(super) fn check_format(
    meta: &redb::Table<'_, &'static str, Bytes>,
) -> Result<u32, AttachError> {
    let row = meta.get(FORMAT_KEY).map_err(FileError::from)?;
    AttachError::check_format(row.as_ref().map(|row| row.value()), FORMAT)
}

/// The format must have been checked.
pub(super) fn read(meta: &impl ReadableTable<&'static str, Bytes>) -> Result<Catalog, FileError> {
    let row = meta.get(CATALOG_KEY)?;
    Ok(Catalog::from_row(row.as_ref().map(|row| row.value()))?)
}

pub(super) fn write(txn: &redb::WriteTransaction, catalog: &Catalog) -> Result<(), FileError> {
    let mut meta = txn.open_table(META)?;
    meta.insert(FORMAT_KEY, FORMAT.to_le_bytes().as_slice())?;
    meta.insert(CATALOG_KEY, catalog.to_row().as_slice())?;
    Ok(())
}
