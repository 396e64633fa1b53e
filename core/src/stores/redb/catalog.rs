//! What a file says about its feed: the format, the partition count and the fed tables.

use redb::{ReadableTable, TableDefinition};

use super::error::{AttachError, Damage, FileError};
use super::records::codec::{Fields, seal, unseal};
use super::records::{Bytes, META};
use crate::ledger::MAX_COLLECTIONS;

const FORMAT: u32 = 1;
/// Its row is a bare `u32` in every format, so that any version can tell what it has met.
const FORMAT_KEY: &str = "format";
const CATALOG_KEY: &str = "catalog";

pub(super) const DEFAULT_COLLECTION: u32 = 0;
/// Bounds the tables that a peer can make.
pub(super) const MAX_TABLES: usize = MAX_COLLECTIONS + 1;

// Flags.
const NUMBERED: u8 = 1;
const NUMBERED_HERE: u8 = 2;
const ADOPTED: u8 = 4;
const DROPPED: u8 = 8;

/// `name` must not be empty, or redb panics.
pub(super) fn definition(name: &str) -> TableDefinition<'_, Bytes, Bytes> {
    TableDefinition::new(name)
}

#[derive(Clone, Debug)]
pub(super) struct FedTable {
    pub(super) name: String,
    /// `None` until some partition has heard of the table.
    pub(super) collection: Option<u32>,
    /// This engine chose the id, and no source has confirmed it.
    pub(super) is_numbered_here: bool,
    /// The rows that it had before it was fed have been recorded.
    pub(super) is_adopted: bool,
    /// Some partition has dropped it. It stays listed until all have.
    pub(super) is_dropped: bool,
}

impl FedTable {
    pub(super) fn new(name: &str, is_adopted: bool) -> Self {
        Self {
            name: name.to_owned(),
            collection: None,
            is_numbered_here: false,
            is_adopted,
            is_dropped: false,
        }
    }

    pub(super) fn definition(&self) -> TableDefinition<'_, Bytes, Bytes> {
        definition(&self.name)
    }

    fn flags(&self) -> u8 {
        (u8::from(self.collection.is_some()) * NUMBERED)
            | (u8::from(self.is_numbered_here) * NUMBERED_HERE)
            | (u8::from(self.is_adopted) * ADOPTED)
            | (u8::from(self.is_dropped) * DROPPED)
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

    /// Every entry for one table, dropped ones included.
    pub(super) fn named(&self, name: &str) -> impl Iterator<Item = &FedTable> {
        self.tables.iter().filter(move |fed| fed.name == name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.named(name).next().is_some()
    }

    /// The entry for a table that has not been dropped.
    pub(super) fn by_name(&self, name: &str) -> Option<&FedTable> {
        self.named(name).find(|fed| !fed.is_dropped)
    }

    pub(super) fn by_collection(&self, id: u32) -> Option<&FedTable> {
        self.tables.iter().find(|fed| fed.collection == Some(id))
    }

    pub(super) fn numbered(&self) -> impl Iterator<Item = (u32, &FedTable)> {
        (self.tables.iter()).filter_map(|fed| Some((fed.collection?, fed)))
    }

    /// The catalog as `txn` sees it. The format has been checked at attach.
    pub(super) fn as_of(txn: &redb::ReadTransaction) -> Result<Self, FileError> {
        let meta = txn.open_table(META)?;
        let row = meta.get(CATALOG_KEY)?.ok_or(Damage::Catalog)?;
        Ok(Self::decode(row.value()).ok_or(Damage::Catalog)?)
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
            let (flags, id) = (fields.u8()?, fields.u32()?);
            // redb panics on an empty name.
            let len = fields.u32().filter(|&len| len > 0)?;
            let name = str::from_utf8(fields.bytes(len as usize)?).ok()?;
            catalog.tables.push(FedTable {
                collection: (flags & NUMBERED != 0).then_some(id),
                is_numbered_here: flags & NUMBERED_HERE != 0,
                is_dropped: flags & DROPPED != 0,
                ..FedTable::new(name, flags & ADOPTED != 0)
            });
        }
        Some(catalog)
    }

    pub(super) fn write(&self, txn: &redb::WriteTransaction) -> Result<(), FileError> {
        let mut row = self.partitions.to_le_bytes().to_vec();
        for table in &self.tables {
            row.push(table.flags());
            row.extend(table.collection.unwrap_or(0).to_le_bytes());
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
