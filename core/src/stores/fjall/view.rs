//! One partition in one snapshot.

use std::ops::Bound::{Excluded, Included};
use std::ops::ControlFlow;

use fjall::{Readable, Slice, Snapshot};

use super::batch::{decode_head, decode_slot};
use super::error::{Damage, FileError};
use super::files::{Files, Listed};
use super::layout::{Key, Kind};
use super::rows::Rows;
use crate::change::{Metadata, PartitionId, Seqno};
use crate::store_api::{BoxError, Chunk, Scanned, View};
use crate::stores::adapter::codec::unseal;
use crate::stores::adapter::entry::{Entries, Entry, Value};
use crate::stores::adapter::figures::Head;
use crate::stores::adapter::whole::whole_at;
use crate::sync::Arc;

fn decode_entry(row: &[u8]) -> Result<Entry<'_>, FileError> {
    let entry = unseal(row).and_then(|body| Entries::new(body).next());
    Ok(entry.ok_or(Damage::Entry)??)
}

/// The seqno and metadata of a key's last change, unless that removed it.
pub(super) fn newest(
    files: &Files,
    snapshot: &Snapshot,
    partition: PartitionId,
    collection: u32,
    key: &[u8],
) -> Result<Option<(Seqno, Metadata)>, FileError> {
    let record = |key: Key| snapshot.get(&files.records, key);
    let is_swept = record(Kind::Sweep.within(partition, collection))?.is_some();
    let slot = record(Kind::Index.within(partition, collection).and(key))?;
    let Some(slot) = slot.filter(|_| !is_swept) else {
        return Ok(None);
    };
    let row = record(Kind::Change.at(partition, decode_slot(&slot, partition)?.seqno))?;
    Ok(decode_entry(&row.ok_or(Damage::Index(partition))?)?.unless_removed())
}

pub(super) fn is_consistent(
    files: &Files,
    snapshot: &Snapshot,
    partition: PartitionId,
) -> Result<bool, FileError> {
    let sweep = (snapshot.prefix(&files.records, Kind::Sweep.of(partition))).next();
    let is_sweeping = sweep.map(|row| row.key()).transpose()?.is_some();
    if is_sweeping || snapshot.contains_key(&files.records, Kind::Partial.of(partition))? {
        return Ok(false);
    }
    let record = |kind: Kind| snapshot.get(&files.records, kind.of(partition));
    let whole_at = whole_at(record(Kind::State)?.as_deref(), partition)?;
    Ok(decode_head(record(Kind::Head)?, partition)?.high >= whole_at)
}

pub(super) struct PartitionView<'a> {
    files: &'a Files,
    snapshot: Snapshot,
    listed: Arc<Listed>,
    partition: PartitionId,
    head: Head,
    /// The collections that are gone, but may still have entries. In order.
    swept: Vec<u32>,
}

impl<'a> PartitionView<'a> {
    pub(super) fn open(files: &'a Files, partition: PartitionId) -> Result<Self, FileError> {
        let (snapshot, listed) = files.snapshot();
        let head = snapshot.get(&files.records, Kind::Head.of(partition))?;
        let (prefix, mut swept) = (Kind::Sweep.of(partition), Vec::new());
        for row in snapshot.prefix(&files.records, &prefix) {
            let id = prefix.last_field(&row.key()?).ok_or(Damage::Collections)?;
            swept.push(u32::from_be_bytes(id));
        }
        Ok(Self {
            files,
            snapshot,
            listed,
            partition,
            head: decode_head(head, partition)?,
            swept,
        })
    }

    /// Shows `visit` each entry above `after`, in order, until it breaks.
    pub(super) fn walk(
        &self,
        after: Seqno,
        mut visit: impl FnMut(&Entry<'_>) -> Result<ControlFlow<()>, FileError>,
    ) -> Result<ControlFlow<()>, FileError> {
        if after >= self.head.high {
            return Ok(ControlFlow::Continue(()));
        }
        let [start, end] = [after, self.head.high].map(|at| Kind::Change.at(self.partition, at));
        let range = (Excluded(start), Included(end));
        for row in self.snapshot.range::<Key, _>(&self.files.records, range) {
            let row = row.value()?;
            let entry = decode_entry(&row)?;
            if self.swept.binary_search(&entry.collection).is_err() && visit(&entry)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The table of `entry`, and its row there if that is the one that was recorded.
    pub(super) fn row_of(&self, entry: &Entry<'_>) -> Result<(Rows, Option<Slice>), FileError> {
        let fed = self.listed.catalog.by_collection(entry.collection);
        let keyspace = fed.and_then(|fed| self.listed.keyspaces.get(&fed.name));
        let rows = self.files.rows(keyspace.ok_or(Damage::Entry)?.clone());
        let row = rows.get(&self.snapshot, entry.key())?;
        Ok((rows, row.filter(|row| entry.value.matches(row))))
    }

    fn ledger(&self) -> Result<Vec<(u64, Vec<u8>)>, FileError> {
        let prefix = Kind::Ledger.of(self.partition);
        let rows = self.snapshot.prefix(&self.files.records, &prefix);
        let decode = |row: fjall::Guard| {
            let (key, row) = row.into_inner()?;
            let fields = prefix.last_field(&key).zip(unseal(&row));
            let (number, record) = fields.ok_or(Damage::Ledger(self.partition))?;
            Ok((u64::from_be_bytes(number), record.to_vec()))
        };
        rows.map(decode).collect()
    }
}

impl View for PartitionView<'_> {
    fn high_seqno(&self) -> Seqno {
        self.head.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.head.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        let walked = self.walk(after, |entry| {
            if chunk.is_full() {
                return Ok(ControlFlow::Break(()));
            }
            match entry.value {
                Value::Inline(value) => chunk.push(entry.with_value(value)),
                Value::InTable { .. } => {
                    let (rows, row) = self.row_of(entry)?;
                    let row = row.ok_or_else(|| Damage::Bypassed(rows.name().to_owned()))?;
                    chunk.push(entry.with_value(&row));
                }
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(match walked {
            ControlFlow::Break(()) => Scanned::Part,
            ControlFlow::Continue(()) => Scanned::All,
        })
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        Ok(self.ledger()?)
    }
}
