//! The format of a fjall database, and reading the keyspace that format 1 kept in it.
//!
//! A key there is one letter for the kind of row, and then big-endian numbers.

use fjall::{Keyspace, KvPair, Slice};

use super::map::{FjallMap, META};
use crate::change::{MAX_PARTITIONS, PartitionId, Seqno};
use crate::store_api::BoxError;
use crate::stores::map::format_1::{Format1, OldEntries, OldPartition, decode_seqnos, strip_crc};
use crate::stores::map::{
    AdapterFiles, AttachError, Damage, FORMAT, FileError, GO_ON, Map, RESERVED_PREFIX, STOP,
    Visited, WriteBatch, check_format,
};

const RECORDS: &str = "seqfeed.records";
/// How many rows one batch of a removal deletes.
const BATCH_ROWS: usize = 1024;

// The kinds of row. Each comment gives the rest of the key.
/// A partition and a seqno.
const ENTRY: u8 = b'c';
/// A partition.
const SEQNOS: u8 = b'h';
/// A partition, a collection and a key.
const INDEX: u8 = b'i';
/// A partition, and the key of one of the engine's records.
const ENGINE_RECORD: u8 = b'l';
/// A collection. The value has a bitmap of its holders, and one of those that have dropped it.
const MEMBERS: u8 = b'm';
/// The name of a dropped table, which is to be deleted unless it is fed again or has rows.
const DROPPED_TABLE: u8 = b'o';
/// A partition that has only part of a snapshot.
const PARTIAL: u8 = b'p';
/// A partition.
const STATE: u8 = b's';
/// A partition, and a collection whose keys are gone, but whose rows are yet to be removed.
const REMOVAL: u8 = b'w';

fn key(kind: u8, partition: PartitionId, rest: &[u8]) -> Vec<u8> {
    [&[kind][..], &partition.to_be_bytes(), rest].concat()
}

pub(super) struct FjallFiles<'a> {
    map: &'a FjallMap,
    has_feed: bool,
    records: Option<Keyspace>,
}

impl<'a> FjallFiles<'a> {
    /// Fails if the database has a newer format. That is checked first, since it may have other keyspaces.
    pub(super) fn read(map: &'a FjallMap) -> Result<Self, AttachError> {
        let mut files = Self {
            map,
            has_feed: false,
            records: None,
        };
        // A crash in the first attach may leave keyspaces of ours that are empty.
        for name in map
            .database
            .list_keyspace_names()
            .iter()
            .filter(|name| name.starts_with(RESERVED_PREFIX))
        {
            files.has_feed |= !map.is_free(name).map_err(FileError::database)?;
        }
        if files.has_feed {
            check_format(files.meta("format")?.as_deref())?;
            files.records = map.existing(RECORDS).map_err(FileError::database)?;
        }
        Ok(files)
    }

    fn meta(&self, key: &str) -> Result<Option<Slice>, FileError> {
        self.map
            .open_snapshot()
            .get(META, key)
            .map_err(FileError::database)
    }

    fn get(&self, key: &[u8]) -> Result<Option<Slice>, FileError> {
        self.records.as_ref().map_or(Ok(None), |records| {
            records.get(key).map_err(FileError::database)
        })
    }

    fn with_prefix(&self, prefix: Vec<u8>) -> impl Iterator<Item = Result<KvPair, FileError>> {
        let rows = self.records.as_ref().map(|records| records.prefix(prefix));
        rows.into_iter()
            .flatten()
            .map(|row| row.into_inner().map_err(FileError::database))
    }

    fn collections_in(&self, kind: u8, partition: PartitionId) -> Result<Vec<u32>, FileError> {
        let id = |row: Result<KvPair, FileError>| {
            Ok(u32::from_be_bytes(
                *row?.0.last_chunk().ok_or(Damage::Catalog)?,
            ))
        };
        self.with_prefix(key(kind, partition, &[]))
            .map(id)
            .collect()
    }
}

impl AdapterFiles for FjallFiles<'_> {
    fn has_history(&self) -> bool {
        self.has_feed
    }

    fn format_1(&self) -> Option<&dyn Format1> {
        self.records.as_ref().map(|_| self as _)
    }

    fn mark_format(&self, batch: &mut WriteBatch) {
        batch.set_row(META, b"format", Some(&FORMAT.to_le_bytes()));
    }
}

impl Format1 for FjallFiles<'_> {
    fn catalog_row(&self) -> Result<Option<Vec<u8>>, FileError> {
        Ok(self.meta("catalog")?.map(|row| row.to_vec()))
    }

    fn members(&self) -> Result<Vec<(u32, PartitionId, bool)>, FileError> {
        let mut members = Vec::new();
        for row in self.with_prefix(vec![MEMBERS]) {
            let (key, row) = row?;
            let bitmaps =
                strip_crc(&row).filter(|bitmaps| bitmaps.len() == usize::from(MAX_PARTITIONS) / 4);
            let (id, bitmaps) = key.last_chunk().zip(bitmaps).ok_or(Damage::Catalog)?;
            let bits = (0..2 * MAX_PARTITIONS)
                .filter(|bit| bitmaps[usize::from(bit / 8)] & 1 << (bit % 8) != 0);
            members.extend(bits.map(|bit| {
                (
                    u32::from_be_bytes(*id),
                    bit % MAX_PARTITIONS,
                    bit >= MAX_PARTITIONS,
                )
            }));
        }
        Ok(members)
    }

    fn is_void(&self) -> Result<bool, FileError> {
        Ok(self.meta("resetting")?.is_some())
    }

    fn finish_removals(&self, ids_of: &dyn Fn(&str) -> Vec<u32>) -> Result<(), FileError> {
        for removal in self.with_prefix(vec![REMOVAL]) {
            let (removal, table) = removal?;
            let table = strip_crc(&table).and_then(|name| str::from_utf8(name).ok());
            let (&[_, high, low, ref id @ ..], Some(table)) = (&*removal, table) else {
                return Err(Damage::Catalog.into());
            };
            if self
                .map
                .existing(table)
                .map_err(FileError::database)?
                .is_none()
            {
                continue;
            }
            // The update that dropped the table may have created it again, and written to it.
            let (partition, other_ids) = (PartitionId::from_be_bytes([high, low]), ids_of(table));
            let other_ids = other_ids
                .iter()
                .map(|other| other.to_be_bytes())
                .filter(|other| other != id);
            let (prefix, mut batch) = (key(INDEX, partition, id), WriteBatch::default());
            for (count, row) in self.with_prefix(prefix.clone()).enumerate() {
                let (index_key, mut is_rewritten) = (row?.0, false);
                let row_key = &index_key[prefix.len()..];
                for other in other_ids.clone() {
                    is_rewritten |= self
                        .get(&key(INDEX, partition, &[&other[..], row_key].concat()))?
                        .is_some();
                }
                if !is_rewritten {
                    batch.set_row(table, row_key, None);
                }
                if count % BATCH_ROWS == 0 {
                    self.map.apply(&std::mem::take(&mut batch))?;
                }
            }
            self.map.apply(&batch)?;
        }
        for row in self.with_prefix(vec![DROPPED_TABLE]) {
            let key = row?.0;
            let table = str::from_utf8(&key[1..]).map_err(|_| Damage::Catalog)?;
            if ids_of(table).is_empty() && self.map.is_free(table).map_err(FileError::database)? {
                self.map.delete_table(table).map_err(FileError::database)?;
            }
        }
        Ok(())
    }

    fn entries(&self, partition: PartitionId, after: Seqno, visit: &mut OldEntries<'_>) -> Visited {
        let high = decode_seqnos(
            self.get(&key(SEQNOS, partition, &[]))?.as_deref(),
            partition,
        )?
        .high;
        let (removed, Some(records)) = (
            self.collections_in(REMOVAL, partition)?,
            self.records.as_ref().filter(|_| after < high),
        ) else {
            return GO_ON;
        };
        let [start, end] =
            [after.0 + 1, high.0].map(|seqno| key(ENTRY, partition, &seqno.to_be_bytes()));
        for row in records.range(start..=end) {
            let row = row.value().map_err(FileError::database)?;
            let entry = strip_crc(&row).ok_or(Damage::Segment(partition))?;
            if visit(entry, &|_, collection| removed.contains(&collection))?.is_break() {
                return STOP;
            }
        }
        GO_ON
    }

    fn partition(&self, partition: PartitionId) -> Result<OldPartition, FileError> {
        let row = |kind| self.get(&key(kind, partition, &[]));
        let mut old = OldPartition {
            seqnos: decode_seqnos(row(SEQNOS)?.as_deref(), partition)?,
            ..OldPartition::default()
        };
        old.seqnos.is_partial = row(PARTIAL)?.is_some();
        if let Some(state) = row(STATE)? {
            old.state = Some(strip_crc(&state).ok_or(Damage::State(partition))?.to_vec());
        }
        for row in self.with_prefix(key(ENGINE_RECORD, partition, &[])) {
            let (key, row) = row?;
            let (number, record) = key
                .last_chunk()
                .zip(strip_crc(&row))
                .ok_or(Damage::EngineRecords(partition))?;
            old.engine_records
                .push((u64::from_be_bytes(*number), record.to_vec()));
        }
        Ok(old)
    }

    fn delete(&self) -> Result<(), BoxError> {
        let mut batch = WriteBatch::default();
        ["catalog", "resetting"]
            .iter()
            .for_each(|key| batch.set_row(META, key.as_bytes(), None));
        self.map.apply(&batch).map_err(FileError::from)?;
        self.map.delete_table(RECORDS)
    }
}
