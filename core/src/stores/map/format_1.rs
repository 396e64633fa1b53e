//! Migrating the history that format 1 kept. Each adapter reads its own tables, and this does the rest.
//!
//! The old entries are appended to the journal in bounded batches, at their own seqnos, and compacted
//! as any others are. The old tables are only read until the new history is whole, which its header
//! says. So after a kill the next attach goes on from each partition's high seqno.
//!
//! ```text
//! entry: seqno:u64 kind:u8 flags:u8 key_len:u16 value_len:u32 [metadata] collection:u32be key (value | crc:u32)
//! ```

use std::time::{Duration, Instant};

use super::attach::write_header;
use super::batch::WriteBatch;
use super::catalog::{Catalog, FedTable};
use super::commit::WriteLock;
use super::entry::{METADATA_BYTES, StoredValue, decode_metadata};
use super::error::{AttachError, Damage, FileError};
use super::journal::PartitionSeqnos;
use super::rows::{GO_ON, RowKind, STOP, Visited};
use super::view::PartitionView;
use crate::change::{Change, Edit, MAX_PARTITIONS, Op, PartitionId, Seqno};
use crate::encoding::Fields;
use crate::store_api::BoxError;
use crate::sync::Arc;

const BATCH_BYTES: usize = 1 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// A visitor. It is given encoded entries, and a function that tells from a seqno and a collection
/// whether an entry is gone.
pub(crate) type OldEntries<'a> = dyn FnMut(&[u8], &dyn Fn(Seqno, u32) -> bool) -> Visited + 'a;

/// The tables of format 1, as one adapter kept them.
pub(crate) trait Format1 {
    fn catalog_row(&self) -> Result<Option<Vec<u8>>, FileError>;

    /// Each collection with a partition that has heard of it, and whether that one has dropped it.
    fn members(&self) -> Result<Vec<(u32, PartitionId, bool)>, FileError>;

    /// Whether the old release was cut short as it discarded its records, which are then void.
    fn is_void(&self) -> Result<bool, FileError> {
        Ok(false)
    }

    /// Removes the rows that a drop or a rollback of the old release had yet to remove. `ids_of` gives
    /// the collections of a table.
    fn finish_removals(&self, _ids_of: &dyn Fn(&str) -> Vec<u32>) -> Result<(), FileError> {
        Ok(())
    }

    /// Visits the encoded entries in seqno order, some at a time. It may include some at or below
    /// `after`. A key may come twice.
    fn entries(&self, partition: PartitionId, after: Seqno, visit: &mut OldEntries<'_>) -> Visited;

    fn partition(&self, partition: PartitionId) -> Result<OldPartition, FileError>;

    /// Deletes the old tables. It may be cut short, and is then called again.
    fn delete(&self) -> Result<(), BoxError>;
}

/// What format 1 kept of a partition besides its entries.
#[derive(Default)]
pub(crate) struct OldPartition {
    /// The high seqno here may be below the last entry's.
    pub(crate) seqnos: PartitionSeqnos,
    pub(crate) state: Option<Vec<u8>>,
    pub(crate) engine_records: Vec<(u64, Vec<u8>)>,
}

/// Returns the row without its final CRC-32, or `None` if that does not match.
pub(crate) fn strip_crc(row: &[u8]) -> Option<&[u8]> {
    let (body, crc) = row.split_last_chunk()?;
    (crc32fast::hash(body) == u32::from_le_bytes(*crc)).then_some(body)
}

/// Reads the high and purge seqnos from a partition's row, which may be missing.
pub(crate) fn decode_seqnos(
    row: Option<&[u8]>,
    partition: PartitionId,
) -> Result<PartitionSeqnos, Damage> {
    let decode = |row| {
        let mut fields = Fields::new(strip_crc(row)?);
        let (high, purged) = (Seqno(fields.u64_le()?), Seqno(fields.u64_le()?));
        (high != Seqno::MAX).then_some(PartitionSeqnos {
            high,
            purged,
            is_partial: false,
        })
    };
    row.map_or(Some(PartitionSeqnos::default()), decode)
        .ok_or(Damage::Seqnos(partition))
}

/// Returns format 1's partition count and catalog.
pub(super) fn read_catalog(old: &dyn Format1) -> Result<(u16, Catalog), AttachError> {
    const HAS_ID: u8 = 1;
    const NUMBERED_HERE: u8 = 2;
    const ADOPTED: u8 = 4;
    const DROPPED: u8 = 8;
    let (row, is_void) = (old.catalog_row()?, old.is_void()?);
    let decode = |row| {
        let (mut fields, mut tables) = (Fields::new(strip_crc(row)?), Vec::new());
        let partitions = fields.u16_le().filter(|&count| count <= MAX_PARTITIONS)?;
        while !fields.is_empty() {
            let (flags, id, len) = (fields.u8().ok()?, fields.u32_le()?, fields.u32_le()?);
            let name = str::from_utf8(fields.take(len as usize).ok()?)
                .ok()
                .filter(|name| !name.is_empty())?;
            let table = FedTable {
                is_numbered_here: flags & NUMBERED_HERE != 0,
                ..FedTable::new(name, flags & ADOPTED != 0)
            };
            tables.extend(
                (!is_void || flags & DROPPED == 0)
                    .then_some(((flags & HAS_ID != 0).then_some(id), table)),
            );
        }
        Some((partitions, tables))
    };
    let (partitions, tables) = row
        .as_deref()
        .and_then(decode)
        .ok_or(FileError::Damaged(Damage::Catalog))?;
    let mut catalog = Catalog::default();
    for (id, table) in tables {
        catalog.insert(id.map_or_else(|| catalog.id_for(&table.name), Ok)?, table);
    }
    let members = if is_void { Vec::new() } else { old.members()? };
    for (id, partition, has_dropped) in members.into_iter().filter(|member| member.1 < partitions) {
        if catalog.get(id).is_none() {
            catalog.insert(
                id,
                FedTable {
                    is_retired: true,
                    ..FedTable::new("", true)
                },
            );
        }
        let table = catalog.get_mut(id);
        (if has_dropped {
            &mut table.droppers
        } else {
            &mut table.holders
        })
        .set(partition, true);
    }
    Ok((partitions, catalog))
}

fn decode_entry<'a>(fields: &mut Fields<'a>) -> Option<(Change<'a>, StoredValue<'a>)> {
    const HAS_METADATA: u8 = 1;
    const VALUE_IN_TABLE: u8 = 2;
    let seqno = Seqno(fields.u64_le().filter(|&seqno| seqno != Seqno::MAX.0)?);
    let op =
        *[Op::Put, Op::Delete, Op::Expire].get(usize::from(fields.u8().ok()?.checked_sub(1)?))?;
    let (flags, key_len, len) = (
        fields.u8().ok()?,
        fields.u16_le()?,
        fields.u32_le()? as usize,
    );
    let metadata = fields
        .take(usize::from(flags & HAS_METADATA) * METADATA_BYTES)
        .ok()?;
    let (collection, key) = (fields.u32().ok()?, fields.take(key_len.into()).ok()?);
    let value = match flags & !HAS_METADATA {
        0 => StoredValue::Inline(fields.take(len).ok()?),
        VALUE_IN_TABLE => fields
            .u32_le()
            .map(|crc| StoredValue::InTable { len, crc })?,
        _ => return None,
    };
    let edit = Edit::new(op, key, &[]).with_metadata(decode_metadata(collection, metadata));
    edit.check_size().ok().map(|()| (edit.at(seqno), value))
}

pub(super) fn migrate(
    lock: &mut WriteLock<'_>,
    old: &dyn Format1,
    catalog: Catalog,
) -> Result<(), FileError> {
    let (history, mut reported_at) = (lock.history(), Instant::now());
    let partitions = if old.is_void()? {
        0
    } else {
        history.partitions
    };
    tracing::info!("the feed's history is being migrated from format 1");
    if partitions > 0 {
        old.finish_removals(&|name| catalog.named(name).map(|(id, _)| id).collect())?;
    }
    for partition in 0..partitions {
        let OldPartition {
            seqnos,
            state,
            engine_records,
        } = old.partition(partition)?;
        let mut high = history
            .read(|reader| PartitionView::open(history, reader, partition))?
            .seqnos
            .high;
        while copy_entries(lock, old, partition, &mut high)? {
            if reported_at.elapsed() >= PROGRESS_INTERVAL {
                reported_at = Instant::now();
                let (seqno, of_seqnos) = (high.0, seqnos.high.max(high).0);
                tracing::info!(
                    partition,
                    partitions,
                    seqno,
                    of_seqnos,
                    "the migration goes on"
                );
            }
        }
        let (mut batch, mut rows) = (WriteBatch::default(), lock.begin_rows());
        rows.push_seqnos(
            partition,
            PartitionSeqnos {
                high: high.max(seqnos.high),
                ..seqnos
            },
            true,
        );
        state
            .into_iter()
            .for_each(|state| batch.put(RowKind::State.of(partition), state));
        for (number, record) in engine_records {
            batch.put(RowKind::EngineRecord.at(partition, number), record);
        }
        lock.commit(batch, rows, None)?;
    }
    let mut batch = WriteBatch::default();
    write_header(history, &mut batch);
    catalog
        .iter()
        .filter(|(_, table)| !table.is_retired)
        .for_each(|(_, table)| batch.create_table(&table.name));
    lock.commit(batch, lock.begin_rows(), Some(Arc::new(catalog)))
}

/// Commits some of the entries above `high`, and moves that on. Returns whether more may follow.
fn copy_entries(
    lock: &mut WriteLock<'_>,
    old: &dyn Format1,
    partition: PartitionId,
    high: &mut Seqno,
) -> Result<bool, FileError> {
    let (mut batch, mut rows, after) = (WriteBatch::default(), lock.begin_rows(), *high);
    let visited = old.entries(partition, after, &mut |entries, is_gone| {
        let mut fields = Fields::new(entries);
        while !fields.is_empty() {
            let (change, value) = decode_entry(&mut fields).ok_or(Damage::Segment(partition))?;
            if change.seqno() <= after || is_gone(change.seqno(), change.metadata().collection) {
                continue;
            }
            if std::mem::replace(high, change.seqno()) >= change.seqno() {
                return Err(Damage::Segment(partition).into());
            }
            rows.push_stored(partition, &change, value);
            rows.cut_if_full(&mut batch);
        }
        if batch.bytes() < BATCH_BYTES {
            GO_ON
        } else {
            STOP
        }
    })?;
    lock.commit(batch, rows, None)?;
    lock.help_compactor();
    if visited.is_break() {
        // A map may keep in memory all that has not been synced, and a kill would lose the progress.
        lock.history().map.sync().map_err(FileError::database)?;
    }
    Ok(visited.is_break())
}
