//! The fed tables: the collection id of each, and the partitions that hold it or have dropped it.
//!
//! A table's id comes from its name, so nodes agree on it in whatever order they meet their tables.
//! Until some partition holds the table, a source may still give it another id. Partitions hear of a
//! drop at different times, so a table that was dropped and created again may have two ids for a
//! while, but never in one partition.

use std::collections::{BTreeMap, BTreeSet};

use super::batch::WriteBatch;
use super::error::{FileError, TableError, WriteError};
use super::interface::{Map, declared_types};
use super::rows::{GO_ON, RowKey, RowKind, RowReader};
use crate::change::{MAX_PARTITIONS, PartitionId};
use crate::encoding::{Fields, put_varint};
use crate::engine_records::MAX_COLLECTIONS;
use crate::sync::Arc;

/// Every table of a feed's own, now or in a later format, has a name that starts with this.
pub(crate) const RESERVED_PREFIX: &str = "seqfeed.";
pub(super) const DEFAULT_COLLECTION: u32 = 0;
/// This bounds the tables that a peer can make.
pub(super) const MAX_TABLES: usize = MAX_COLLECTIONS + 1;
/// Ids that come from names are above those that format 1 and Couchbase give out in sequence, and
/// are positive for clients that have only signed numbers.
const NAMED_IDS: std::ops::Range<u32> = 1 << 16..1 << 31;

const SET_BYTES: usize = MAX_PARTITIONS as usize / 8;

// The flags of a table's row.
const ADOPTED: u8 = 1;
const NUMBERED_HERE: u8 = 2;
const RETIRED: u8 = 4;
const TYPED: u8 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PartitionSet([u8; SET_BYTES]);

impl PartitionSet {
    const EMPTY: Self = Self([0; SET_BYTES]);

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::EMPTY
    }

    pub(super) fn contains(&self, partition: PartitionId) -> bool {
        self.0[usize::from(partition / 8)] & 1 << (partition % 8) != 0
    }

    pub(super) fn set(&mut self, partition: PartitionId, is_member: bool) {
        let (byte, bit) = (&mut self.0[usize::from(partition / 8)], partition % 8);
        *byte = *byte & !(1 << bit) | u8::from(is_member) << bit;
    }
}

#[derive(Clone)]
pub(super) struct FedTable {
    /// Empty for a dropped collection whose table is gone.
    pub(super) name: Arc<str>,
    /// The names of its key type and its value type, unless it holds bytes.
    pub(super) types: Option<Arc<str>>,
    /// Whether the rows that it had before it was fed have been recorded.
    pub(super) is_adopted: bool,
    /// Whether format 1 gave it the next free id on this node, and no source has confirmed that id.
    /// Other nodes may have given the same id to another table.
    pub(super) is_numbered_here: bool,
    /// Whether no partition needs it any more. Its name goes once its rows have been removed.
    pub(super) is_retired: bool,
    pub(super) holders: PartitionSet,
    pub(super) droppers: PartitionSet,
}

impl FedTable {
    pub(super) fn new(name: &str, is_adopted: bool) -> Self {
        Self {
            name: name.into(),
            types: None,
            is_adopted,
            is_numbered_here: false,
            is_retired: false,
            holders: PartitionSet::EMPTY,
            droppers: PartitionSet::EMPTY,
        }
    }

    /// A table with the types that the host has declared for its name.
    pub(super) fn declared(map: &dyn Map, name: &str, is_adopted: bool) -> Self {
        Self {
            types: declared_types(map, name).map(Into::into),
            ..Self::new(name, is_adopted)
        }
    }

    pub(super) fn is_dropped(&self) -> bool {
        self.is_retired || !self.droppers.is_empty()
    }

    fn key(id: u32) -> RowKey {
        RowKind::Table.key().and(id.to_be_bytes())
    }

    /// A row is `flags:u8 holders droppers [len:var types] name`.
    fn decode(row: &[u8]) -> Option<Self> {
        let mut fields = Fields::new(row);
        let flags = fields.u8().ok()?;
        let mut set = || Some(PartitionSet(fields.take(SET_BYTES).ok()?.try_into().ok()?));
        let (holders, droppers, mut types) = (set()?, set()?, None);
        if flags & TYPED != 0 {
            let len = fields.varint()?;
            types = Some(str::from_utf8(fields.take(len).ok()?).ok()?.into());
        }
        Some(Self {
            types,
            holders,
            droppers,
            is_numbered_here: flags & NUMBERED_HERE != 0,
            is_retired: flags & RETIRED != 0,
            ..Self::new(str::from_utf8(fields.rest).ok()?, flags & ADOPTED != 0)
        })
        .filter(|table| table.is_retired || !table.name.is_empty())
    }

    fn encode(&self) -> Vec<u8> {
        let flags = (u8::from(self.is_adopted) * ADOPTED)
            | (u8::from(self.is_numbered_here) * NUMBERED_HERE)
            | (u8::from(self.is_retired) * RETIRED)
            | (u8::from(self.types.is_some()) * TYPED);
        let mut row = [&[flags][..], &self.holders.0, &self.droppers.0].concat();
        if let Some(types) = &self.types {
            put_varint(&mut row, types.len() as u64);
            row.extend(types.as_bytes());
        }
        row.extend(self.name.as_bytes());
        row
    }

    /// The table of a collection as a snapshot has it, which may be older than the catalog in memory.
    pub(super) fn read(reader: RowReader<'_>, id: u32) -> Result<Option<Self>, FileError> {
        reader.decode(Self::key(id), Self::decode)
    }
}

#[derive(Clone, Default)]
pub(super) struct Catalog {
    tables: BTreeMap<u32, Arc<FedTable>>,
    /// The ids of the tables that are not retired, by name.
    ids: BTreeMap<Arc<str>, BTreeSet<u32>>,
    /// The ids of the tables that are not adopted. Every transaction asks whether there are any.
    unadopted: BTreeSet<u32>,
}

impl Catalog {
    pub(super) fn read(reader: RowReader<'_>) -> Result<Self, FileError> {
        let mut catalog = Self::default();
        let _ = reader.scan(RowKind::Table.all(), |key, row| {
            catalog.insert(
                key.collection(),
                FedTable::decode(row).ok_or_else(|| key.damaged())?,
            );
            GO_ON
        })?;
        Ok(catalog)
    }

    /// Writes the tables that differ from those of `before`, of which this is a changed copy.
    pub(super) fn write_changes(&self, before: &Self, batch: &mut WriteBatch) {
        for (&id, table) in &self.tables {
            if !before
                .tables
                .get(&id)
                .is_some_and(|old| Arc::ptr_eq(old, table))
            {
                batch.put(FedTable::key(id), table.encode());
            }
        }
        let removed = before
            .tables
            .keys()
            .filter(|id| !self.tables.contains_key(id));
        removed.for_each(|&id| batch.delete(FedTable::key(id)));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &FedTable)> {
        self.tables.iter().map(|(&id, table)| (id, &**table))
    }

    pub(super) fn len(&self) -> usize {
        self.tables.len()
    }

    pub(super) fn get(&self, id: u32) -> Option<&FedTable> {
        self.tables.get(&id).map(|table| &**table)
    }

    /// The table must be there. Its name, `is_adopted` and `is_retired` change only by [`insert`](Self::insert).
    pub(super) fn get_mut(&mut self, id: u32) -> &mut FedTable {
        Arc::make_mut(
            self.tables
                .get_mut(&id)
                .expect("the caller has looked it up"),
        )
    }

    pub(super) fn insert(&mut self, id: u32, table: FedTable) {
        self.remove(id);
        if !table.is_retired {
            self.ids
                .entry(Arc::clone(&table.name))
                .or_default()
                .insert(id);
        }
        self.unadopted.extend((!table.is_adopted).then_some(id));
        self.tables.insert(id, Arc::new(table));
    }

    pub(super) fn remove(&mut self, id: u32) -> Option<FedTable> {
        let table = self.tables.remove(&id)?;
        self.unadopted.remove(&id);
        if let Some(ids) = self.ids.get_mut(&table.name)
            && ids.remove(&id)
            && ids.is_empty()
        {
            self.ids.remove(&table.name);
        }
        Some(Arc::unwrap_or_clone(table))
    }

    /// Every collection whose rows are in the table `name`, dropped ones included.
    pub(super) fn named(&self, name: &str) -> impl Iterator<Item = (u32, &FedTable)> {
        self.ids
            .get(name)
            .into_iter()
            .flatten()
            .map(|id| (*id, &*self.tables[id]))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.ids.contains_key(name)
    }

    /// The collection of the table `name` that has not been dropped.
    pub(super) fn by_name(&self, name: &str) -> Option<(u32, &FedTable)> {
        self.named(name).find(|(_, table)| !table.is_dropped())
    }

    /// Whether the id is settled, because some partition holds the collection.
    pub(super) fn is_announced(&self, id: u32) -> bool {
        self.get(id)
            .is_some_and(|table| id == DEFAULT_COLLECTION || !table.holders.is_empty())
    }

    /// The tables whose adoption is unfinished.
    pub(super) fn unadopted(&self) -> impl Iterator<Item = (u32, &FedTable)> {
        let tables = self.unadopted.iter().map(|id| (*id, &*self.tables[id]));
        tables.filter(|(_, table)| !table.is_dropped())
    }

    /// The id for a new table. Each time that a name is dropped, it moves on to its next id.
    pub(super) fn id_for(&self, name: &str) -> Result<u32, TableError> {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(name.as_bytes());
        loop {
            let id = NAMED_IDS.start + hasher.clone().finalize() % NAMED_IDS.len() as u32;
            match self.get(id) {
                None => return Ok(id),
                Some(table) if table.is_dropped() => hasher.update(&[0]),
                Some(other) => {
                    let (table, other) = (name.to_owned(), other.name.to_string());
                    return Err(TableError::SameId { table, other });
                }
            }
        }
    }

    /// The collection of a table that a transaction may write to.
    pub(super) fn check_fed(&self, name: &str) -> Result<u32, WriteError> {
        match self.by_name(name) {
            Some((id, table)) if table.is_adopted && self.is_announced(id) => Ok(id),
            Some((_, table)) if table.is_adopted => Err(WriteError::Unannounced(name.to_owned())),
            _ => Err(WriteError::NotFed(name.to_owned())),
        }
    }

    pub(super) fn check_unfed(&self, name: &str) -> Result<(), WriteError> {
        if name.is_empty() {
            return Err(WriteError::Table(TableError::NameLength(0).into()));
        }
        match name.starts_with(RESERVED_PREFIX) || self.has(name) {
            true => Err(WriteError::Fed(name.to_owned())),
            false => Ok(()),
        }
    }
}
