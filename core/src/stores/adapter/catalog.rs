//! What a database says about its feed: the partition count and the fed tables.

use super::codec::{seal, unseal};
use super::error::Damage;
use crate::encoding::Fields;
use crate::engine_records::MAX_COLLECTIONS;

/// Every table of a feed's own, now or in a later format, has a name that starts with this.
pub(crate) const RESERVED_PREFIX: &str = "seqfeed.";
pub(crate) const FORMAT_KEY: &str = "format";
pub(crate) const CATALOG_KEY: &str = "catalog";

pub(crate) const DEFAULT_COLLECTION: u32 = 0;
/// Bounds the tables that a peer can make.
pub(crate) const MAX_TABLES: usize = MAX_COLLECTIONS + 1;

// Flags.
const NUMBERED: u8 = 1;
const NUMBERED_HERE: u8 = 2;
const ADOPTED: u8 = 4;
const DROPPED: u8 = 8;

#[derive(Clone, Debug)]
pub(crate) struct FedTable {
    pub(crate) name: String,
    /// `None` until some partition has heard of the table.
    pub(crate) collection: Option<u32>,
    /// This engine chose the id, and no source has confirmed it.
    pub(crate) is_numbered_here: bool,
    /// The rows that it had before it was fed have been recorded.
    pub(crate) is_adopted: bool,
    /// Some partition has dropped it. It stays listed until all have.
    pub(crate) is_dropped: bool,
}

impl FedTable {
    pub(crate) fn new(name: &str, is_adopted: bool) -> Self {
        Self {
            name: name.to_owned(),
            collection: None,
            is_numbered_here: false,
            is_adopted,
            is_dropped: false,
        }
    }

    fn flags(&self) -> u8 {
        (u8::from(self.collection.is_some()) * NUMBERED)
            | (u8::from(self.is_numbered_here) * NUMBERED_HERE)
            | (u8::from(self.is_adopted) * ADOPTED)
            | (u8::from(self.is_dropped) * DROPPED)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Catalog {
    pub(crate) partitions: u16,
    /// In the order in which they were added.
    pub(crate) tables: Vec<FedTable>,
}

impl Catalog {
    pub(crate) fn new(partitions: u16) -> Self {
        let tables = Vec::new();
        Self { partitions, tables }
    }

    /// Every entry for one table, dropped ones included.
    pub(crate) fn named(&self, name: &str) -> impl Iterator<Item = &FedTable> {
        self.tables.iter().filter(move |fed| fed.name == name)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.named(name).next().is_some()
    }

    /// The entry for a table that has not been dropped.
    pub(crate) fn by_name(&self, name: &str) -> Option<&FedTable> {
        self.named(name).find(|fed| !fed.is_dropped)
    }

    pub(crate) fn by_collection(&self, id: u32) -> Option<&FedTable> {
        self.tables.iter().find(|fed| fed.collection == Some(id))
    }

    pub(crate) fn numbered(&self) -> impl Iterator<Item = (u32, &FedTable)> {
        (self.tables.iter()).filter_map(|fed| Some((fed.collection?, fed)))
    }

    /// The names of the tables whose adoption is unfinished.
    pub(crate) fn unadopted(&self) -> impl Iterator<Item = &str> {
        let waiting = (self.tables.iter()).filter(|fed| !fed.is_adopted && !fed.is_dropped);
        waiting.map(|fed| fed.name.as_str())
    }

    /// Has every table that has not been dropped wait to be adopted again.
    pub(crate) fn forget_rows(&mut self) {
        self.tables.retain(|fed| !fed.is_dropped);
        (self.tables.iter_mut()).for_each(|fed| fed.is_adopted = false);
    }

    pub(crate) fn mark_adopted(&mut self, name: &str) {
        let named = self.tables.iter_mut().filter(|fed| fed.name == name);
        named.for_each(|fed| fed.is_adopted = true);
    }

    pub(crate) fn from_row(row: Option<&[u8]>) -> Result<Self, Damage> {
        row.and_then(Self::decode).ok_or(Damage::Catalog)
    }

    fn decode(row: &[u8]) -> Option<Self> {
        let mut fields = Fields::new(unseal(row)?);
        let mut catalog = Self::new(fields.u16_le()?);
        while !fields.rest.is_empty() {
            let (flags, id) = (fields.u8().ok()?, fields.u32_le()?);
            // Both libraries panic on an empty name.
            let len = fields.u32_le().filter(|&len| len > 0)?;
            let name = str::from_utf8(fields.take(len as usize).ok()?).ok()?;
            catalog.tables.push(FedTable {
                collection: (flags & NUMBERED != 0).then_some(id),
                is_numbered_here: flags & NUMBERED_HERE != 0,
                is_dropped: flags & DROPPED != 0,
                ..FedTable::new(name, flags & ADOPTED != 0)
            });
        }
        Some(catalog)
    }

    pub(crate) fn to_row(&self) -> Vec<u8> {
        let mut row = self.partitions.to_le_bytes().to_vec();
        for table in &self.tables {
            row.push(table.flags());
            row.extend(table.collection.unwrap_or(0).to_le_bytes());
            row.extend((table.name.len() as u32).to_le_bytes());
            row.extend_from_slice(table.name.as_bytes());
        }
        seal(&mut row);
        row
    }
}
