//! The format of a redb file, and reading the tables that format 1 kept in it.
//!
//! A partition's entries are in blocks, each with a row that lists its dead seqnos, and then in a
//! journal of at most 4 MiB, whose rows have a part for each partition in a bitmap.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use redb::{ReadOnlyTable, ReadableTable, TableDefinition, TableHandle};

use super::codec::Bytes;
use super::map::{DatabaseReader, META};
use super::shadowed::SHADOWED;
use crate::change::{PartitionId, Seqno};
use crate::encoding::Fields;
use crate::partition::Durability;
use crate::store_api::BoxError;
use crate::stores::map::format_1::{Format1, OldEntries, OldPartition, decode_seqnos, strip_crc};
use crate::stores::map::{
    AdapterFiles, AttachError, Damage, FORMAT, FileError, HISTORY_TABLE, RESERVED_PREFIX, STOP,
    Visited, WriteBatch, check_format,
};

const STATES: TableDefinition<PartitionId, Bytes> = TableDefinition::new("seqfeed.states");
/// Each partition's high and purge seqnos.
const HEADS: TableDefinition<PartitionId, Bytes> = TableDefinition::new("seqfeed.heads");
/// A high seqno that may be above the one in `HEADS`, and whether the snapshot is partial.
const TIPS: TableDefinition<PartitionId, Bytes> = TableDefinition::new("seqfeed.tips");
const JOURNAL: TableDefinition<u64, Bytes> = TableDefinition::new("seqfeed.journal");
const BLOCKS: TableDefinition<(PartitionId, u64), Bytes> = TableDefinition::new("seqfeed.blocks");
/// The dead seqnos of each block.
const MARKS: TableDefinition<(PartitionId, u64), Bytes> = TableDefinition::new("seqfeed.marks");
/// The engine's records.
const LEDGER: TableDefinition<(PartitionId, u64), Bytes> = TableDefinition::new("seqfeed.ledger");
/// Each key is a collection, whether it has been dropped, and a partition that has heard of it.
const MEMBERS: TableDefinition<(u32, u8, PartitionId), Bytes> =
    TableDefinition::new("seqfeed.members");

pub(super) struct RedbFiles<'a> {
    database: &'a DatabaseReader,
    /// The tables that are the feed's own.
    names: Vec<String>,
    /// Each partition's entries in the old journal.
    journal: OnceCell<BTreeMap<PartitionId, Vec<u8>>>,
}

impl<'a> RedbFiles<'a> {
    /// Fails if the file has a newer format. That is checked first, since it may have other tables.
    pub(super) fn read(database: &'a DatabaseReader) -> Result<Self, AttachError> {
        let txn = database.begin_read().map_err(FileError::database)?;
        let names = txn
            .list_tables()
            .map_err(FileError::database)?
            .map(|table| table.name().to_owned());
        let names = Vec::from_iter(names.filter(|name| name.starts_with(RESERVED_PREFIX)));
        let files = Self {
            database,
            names,
            journal: OnceCell::new(),
        };
        if !files.names.is_empty() {
            check_format(files.row(META, "format")?.as_deref())?;
        }
        Ok(files)
    }

    fn open<K: redb::Key>(
        &self,
        table: TableDefinition<K, Bytes>,
    ) -> Result<ReadOnlyTable<K, Bytes>, FileError> {
        self.database
            .begin_read()
            .map_err(FileError::database)?
            .open_table(table)
            .map_err(|error| match error {
                redb::TableError::Storage(cause) => FileError::database(cause),
                _ => Damage::Table(table.name().to_owned()).into(),
            })
    }

    fn row<K: redb::Key>(
        &self,
        table: TableDefinition<K, Bytes>,
        key: K::SelfType<'_>,
    ) -> Result<Option<Vec<u8>>, FileError> {
        Ok(self
            .open(table)?
            .get(key)
            .map_err(FileError::database)?
            .map(|row| row.value().to_vec()))
    }

    fn old_names(&self) -> impl Iterator<Item = &String> {
        self.names
            .iter()
            .filter(|name| ![META.name(), HISTORY_TABLE, SHADOWED.name()].contains(&name.as_str()))
    }

    fn read_journal(&self) -> Result<BTreeMap<PartitionId, Vec<u8>>, FileError> {
        let (mut parts, mut size, table) = (BTreeMap::new(), 0, self.open(JOURNAL)?);
        for row in table.iter().map_err(FileError::database)? {
            let (key, row) = row.map_err(FileError::database)?;
            // A row's key is the journal's size with it, so a lost row shows.
            size += row.value().len() as u64;
            split_journal_row(row.value(), &mut parts)
                .filter(|()| key.value() == size)
                .ok_or(Damage::Journal)?;
        }
        Ok(parts)
    }
}

/// A row is `words:u8 bitmap:u64* crc:u32 (end:u32 crc:u32)* part*`.
fn split_journal_row(row: &[u8], parts: &mut BTreeMap<PartitionId, Vec<u8>>) -> Option<()> {
    let (header, body) = row.split_at_checked(1 + usize::from(*row.first()?) * 8 + 4)?;
    let bitmap = &strip_crc(header)?[1..];
    let is_set = |bit: &usize| bitmap[bit / 8] & 1 << (bit % 8) != 0;
    let partitions = Vec::from_iter((0..bitmap.len() * 8).filter(is_set));
    let (listings, bytes) = body.split_at_checked(partitions.len() * 8)?;
    let (mut listings, mut start) = (Fields::new(listings), 0);
    for partition in partitions {
        let (end, crc) = (listings.u32_le()? as usize, listings.u32_le()?);
        let part = bytes
            .get(start..end)
            .filter(|part| !part.is_empty() && crc32fast::hash(part) == crc)?;
        parts
            .entry(partition as PartitionId)
            .or_default()
            .extend_from_slice(part);
        start = end;
    }
    Some(())
}

impl AdapterFiles for RedbFiles<'_> {
    fn has_history(&self) -> bool {
        !self.names.is_empty()
    }

    fn format_1(&self) -> Option<&dyn Format1> {
        self.old_names().next().map(|_| self as _)
    }

    fn mark_format(&self, batch: &mut WriteBatch) {
        batch.set_row(META.name(), b"format", Some(&FORMAT.to_le_bytes()));
    }

    fn can_retype(&self, table: &str) -> Result<bool, BoxError> {
        Ok(self.database.row_count(table)?.unwrap_or(0) == 0)
    }
}

impl Format1 for RedbFiles<'_> {
    fn catalog_row(&self) -> Result<Option<Vec<u8>>, FileError> {
        self.row(META, "catalog")
    }

    fn members(&self) -> Result<Vec<(u32, PartitionId, bool)>, FileError> {
        let table = self.open(MEMBERS)?;
        let keys = table
            .iter()
            .map_err(FileError::database)?
            .map(|row| row.map(|(key, _)| key.value()).map_err(FileError::database));
        keys.map(|key| key.map(|(id, has_dropped, partition)| (id, partition, has_dropped != 0)))
            .collect()
    }

    fn entries(&self, partition: PartitionId, after: Seqno, visit: &mut OldEntries<'_>) -> Visited {
        let (blocks, marks) = (self.open(BLOCKS)?, self.open(MARKS)?);
        let keys = (partition, after.0 + 1)..=(partition, u64::MAX);
        let (mut blocks, mut marks) = (
            blocks.range(keys.clone()).map_err(FileError::database)?,
            marks.range(keys).map_err(FileError::database)?,
        );
        loop {
            let (block, marks) = match (
                blocks.next().transpose().map_err(FileError::database)?,
                marks.next().transpose().map_err(FileError::database)?,
            ) {
                (None, None) => break,
                (Some(block), Some(marks)) if block.0.value() == marks.0.value() => {
                    (block.1, marks.1)
                }
                _ => return Err(Damage::Segment(partition).into()),
            };
            // The dead seqnos, in order, follow two counts of bytes and a flag.
            let rows = strip_crc(block.value())
                .zip(strip_crc(marks.value()).and_then(|marks| marks.get(9..)));
            let (entries, dead) = rows.ok_or(Damage::Segment(partition))?;
            let is_dead = |seqno: Seqno, _| {
                dead.as_chunks()
                    .0
                    .binary_search_by_key(&seqno.0, |&dead| u64::from_le_bytes(dead))
                    .is_ok()
            };
            if visit(entries, &is_dead)?.is_break() {
                return STOP;
            }
        }
        if self.journal.get().is_none() {
            let _ = self.journal.set(self.read_journal()?);
        }
        let part = self.journal.get().and_then(|parts| parts.get(&partition));
        visit(part.map_or(&[], Vec::as_slice), &|_, _| false)
    }

    fn partition(&self, partition: PartitionId) -> Result<OldPartition, FileError> {
        let mut old = OldPartition {
            seqnos: decode_seqnos(self.row(HEADS, partition)?.as_deref(), partition)?,
            ..OldPartition::default()
        };
        if let Some(tip) = self.row(TIPS, partition)? {
            let Some(&[high @ .., is_partial]) = strip_crc(&tip).and_then(<[u8]>::first_chunk::<9>)
            else {
                return Err(Damage::Seqnos(partition).into());
            };
            old.seqnos.high = old.seqnos.high.max(Seqno(u64::from_le_bytes(high)));
            old.seqnos.is_partial = is_partial != 0;
        }
        if let Some(state) = self.row(STATES, partition)? {
            old.state = Some(strip_crc(&state).ok_or(Damage::State(partition))?.to_vec());
        }
        for row in self
            .open(LEDGER)?
            .range((partition, 0)..=(partition, u64::MAX))
            .map_err(FileError::database)?
        {
            let (key, row) = row.map_err(FileError::database)?;
            let record = strip_crc(row.value()).ok_or(Damage::EngineRecords(partition))?;
            old.engine_records.push((key.value().1, record.to_vec()));
        }
        Ok(old)
    }

    fn delete(&self) -> Result<(), BoxError> {
        let txn = self.database.begin_write()?;
        txn.open_table(META)?.remove("catalog")?;
        for name in self.old_names() {
            txn.delete_table(super::map::definition(name))?;
        }
        Ok(self
            .database
            .commit(txn, Durability::Synced)
            .map_err(FileError::from)?)
    }
}
