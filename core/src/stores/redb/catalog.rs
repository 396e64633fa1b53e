//! What a file says about its feed: the format, the partition count and the fed tables.

use redb::{ReadableTable, TableDefinition};

use super::error::{AttachError, Damage, FileError};
use super::records::codec::{Fields, seal, unseal};
use super::records::{Bytes, META};

const FORMAT: u32 = 1;
/// Its row is a bare `u32` in every format, so that any version can tell what it has met.
const FORMAT_KEY: &str = "format";
const CATALOG_KEY: &str = "catalog";

/// DCP reserves the collections from 1 to 7.
const SECOND_COLLECTION: u32 = 8;

#[derive(Clone, Debug)]
pub(super) struct FedTable {
    pub(super) collection: u32,
    pub(super) name: String,
}

impl FedTable {
    pub(super) fn definition(&self) -> TableDefinition<'_, Bytes, Bytes> {
        TableDefinition::new(&self.name)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Catalog {
    pub(super) partitions: u16,
    /// In the order in which they were added.
    pub(super) tables: Vec<FedTable>,
}

impl Catalog {
    pub(super) fn new(partitions: u16) -> Self {
        let tables = Vec::new();
        Self { partitions, tables }
    }

    pub(super) fn by_name(&self, name: &str) -> Option<&FedTable> {
        self.tables.iter().find(|table| table.name == name)
    }

    pub(super) fn by_collection(&self, collection: u32) -> Result<&FedTable, Damage> {
        let mut tables = self.tables.iter();
        (tables.find(|table| table.collection == collection)).ok_or(Damage::Entry)
    }

    /// Gives `name` the next collection, unless it has one.
    pub(super) fn add(&mut self, name: &str) -> Result<(), FileError> {
        if self.by_name(name).is_none() {
            let collection = match self.tables.last() {
                Some(last) => last.collection.max(SECOND_COLLECTION - 1).checked_add(1),
                None => Some(0),
            };
            self.tables.push(FedTable {
                collection: collection.ok_or(Damage::Catalog)?,
                name: name.to_owned(),
            });
        }
        Ok(())
    }

    pub(super) fn read(meta: &redb::Table<'_, &'static str, Bytes>) -> Result<Self, AttachError> {
        let row = |key| Ok::<_, FileError>(meta.get(key)?.ok_or(Damage::Catalog)?);
        let catalog = match row(FORMAT_KEY)?.value().try_into().map(u32::from_le_bytes) {
            Ok(FORMAT) => Self::decode(row(CATALOG_KEY)?.value()),
            Ok(found) if found > FORMAT => {
                let supported = FORMAT;
                return Err(AttachError::NewerFormat { found, supported });
            }
            _ => None,
        };
        Ok(catalog.ok_or(FileError::Damaged(Damage::Catalog))?)
    }

    fn decode(row: &[u8]) -> Option<Self> {
        let mut fields = Fields(unseal(row)?);
        let mut catalog = Self::new(fields.u16()?);
        while !fields.0.is_empty() {
            let collection = fields.u32()?;
            // redb panics on an empty name.
            let len = fields.u32().filter(|&len| len > 0)?;
            let name = str::from_utf8(fields.bytes(len as usize)?).ok()?.to_owned();
            catalog.tables.push(FedTable { collection, name });
        }
        Some(catalog)
    }

    pub(super) fn write(&self, txn: &redb::WriteTransaction) -> Result<(), FileError> {
        let mut row = self.partitions.to_le_bytes().to_vec();
        for table in &self.tables {
            row.extend(table.collection.to_le_bytes());
            row.extend((table.name.len() as u32).to_le_bytes());
            row.extend_from_slice(table.name.as_bytes());
        }
        seal(&mut row);
        let mut meta = txn.open_table(META)?;
        meta.insert(FORMAT_KEY, FORMAT.to_le_bytes().as_slice())?;
        meta.insert(CATALOG_KEY, row.as_slice())?;
        Ok(())
    }
}
