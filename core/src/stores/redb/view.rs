//! One partition in one read transaction: its blocks, and then its part of the journal.

use std::collections::hash_map;
use std::ops::ControlFlow;

use foldhash::{HashMap, HashSet, HashSetExt};
use redb::{ReadOnlyTable, ReadableTable};

use super::catalog::{self, definition};
use super::error::{Damage, FileError};
use super::records::{
    BLOCKS, Bytes, HEADS, JOURNAL, MARKS, META, TIPS, Tip, blocks, head, journal, ledger, states,
};
use crate::change::{PartitionId, Seqno};
use crate::store_api::{BoxError, Chunk, Scanned, View};
use crate::stores::adapter::entry::{Entries, Entry, Malformed, Value};

pub(super) fn is_consistent(
    txn: &redb::ReadTransaction,
    partition: PartitionId,
) -> Result<bool, FileError> {
    let tip = Tip::read(&txn.open_table(TIPS)?, partition)?;
    let whole_at = states::whole_at(txn, partition)?;
    // The tip is short of the high seqno only where the host has written since the engine did.
    Ok(!tip.is_partial && (tip.high >= whole_at || seqnos(txn, partition)?.0 >= whole_at))
}

/// The high seqno and the purge seqno.
fn seqnos(
    txn: &redb::ReadTransaction,
    partition: PartitionId,
) -> Result<(Seqno, Seqno), FileError> {
    let head = head::read(&txn.open_table(HEADS)?, partition)?;
    let last = journal::last_seqno(&txn.open_table(JOURNAL)?, partition)?;
    let tip = Tip::read(&txn.open_table(TIPS)?, partition)?;
    Ok((last.unwrap_or(head.high).max(tip.high), head.purged))
}

pub(super) struct PartitionView {
    source: Source,
    partition: PartitionId,
    high: Seqno,
    purged: Seqno,
    /// Read by the first scan: the engine opens many views only for their seqnos.
    unfolded: Option<Unfolded>,
}

impl PartitionView {
    pub(super) fn open(
        txn: redb::ReadTransaction,
        partition: PartitionId,
    ) -> Result<Self, FileError> {
        let (high, purged) = seqnos(&txn, partition)?;
        Ok(Self {
            source: Source {
                txn,
                tables: HashMap::default(),
            },
            partition,
            high,
            purged,
            unfolded: None,
        })
    }

    fn fill(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, FileError> {
        let (source, partition) = (&mut self.source, self.partition);
        self.unfolded.take_if(|unfolded| after < unfolded.after);
        let unfolded = match &mut self.unfolded {
            Some(unfolded) => unfolded,
            empty => empty.insert(Unfolded::read(&source.txn, partition, after)?),
        };

        let tables = (
            &source.txn.open_table(BLOCKS)?,
            &source.txn.open_table(MARKS)?,
        );
        let walked = blocks::walk(tables, partition, after, |entry| {
            if unfolded.names.contains(entry.name) {
                return Ok(ControlFlow::Continue(()));
            }
            source.offer(entry, chunk)
        })?;
        if walked.is_break() {
            return Ok(Scanned::Part);
        }

        for entry in unfolded.above(after) {
            if source.offer(&entry?, chunk)?.is_break() {
                return Ok(Scanned::Part);
            }
        }
        Ok(Scanned::All)
    }
}

impl View for PartitionView {
    fn high_seqno(&self) -> Seqno {
        self.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        Ok(self.fill(after, chunk)?)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        Ok(ledger::read(&self.source.txn, self.partition)?)
    }
}

/// What a partition has in the journal, whose size bounds it.
struct Unfolded {
    after: Seqno,
    entries: Vec<u8>,
    /// The seqno and offset of each key's last entry, in order.
    newest: Vec<(Seqno, usize)>,
    /// The keys whose version in the blocks is out of date.
    names: HashSet<Box<[u8]>>,
}

impl Unfolded {
    /// Entries up to `after` can be ignored: they supersede only what is older still.
    fn read(
        txn: &redb::ReadTransaction,
        partition: PartitionId,
        after: Seqno,
    ) -> Result<Self, FileError> {
        let entries = journal::read(&txn.open_table(JOURNAL)?, partition)?;
        let mut wanted = Vec::new();
        let mut offset = 0;
        for entry in Entries::new(&entries) {
            let entry = entry?;
            if entry.seqno > after {
                wanted.push((entry.name, (entry.seqno, offset)));
            }
            offset += entry.bytes.len();
        }
        let mut names = HashSet::with_capacity(wanted.len());
        let mut newest: Vec<_> = (wanted.into_iter().rev())
            .filter_map(|(name, place)| names.insert(name.into()).then_some(place))
            .collect();
        newest.reverse();
        Ok(Self {
            after,
            entries,
            newest,
            names,
        })
    }

    fn above(&self, after: Seqno) -> impl Iterator<Item = Result<Entry<'_>, Malformed>> {
        let start = self.newest.partition_point(|&(seqno, _)| seqno <= after);
        let entry_at = |&(_, offset): &(_, usize)| Entries::new(&self.entries[offset..]).next();
        self.newest[start..].iter().filter_map(entry_at)
    }
}

/// The read transaction, and the user's tables that large values have been fetched from.
struct Source {
    txn: redb::ReadTransaction,
    tables: HashMap<u32, (String, ReadOnlyTable<Bytes, Bytes>)>,
}

impl Source {
    /// Pushes `entry`, or breaks if `chunk` is full.
    #[inline(always)]
    fn offer(
        &mut self,
        entry: &Entry<'_>,
        chunk: &mut Chunk,
    ) -> Result<ControlFlow<()>, FileError> {
        if chunk.is_full() {
            return Ok(ControlFlow::Break(()));
        }
        match entry.value {
            Value::Inline(value) => chunk.push(entry.with_value(value)),
            Value::InTable { .. } => self.push_from_table(entry, chunk)?,
        }
        Ok(ControlFlow::Continue(()))
    }

    #[inline(never)]
    fn push_from_table(&mut self, entry: &Entry<'_>, chunk: &mut Chunk) -> Result<(), FileError> {
        let (name, table) = match self.tables.entry(entry.collection) {
            hash_map::Entry::Occupied(open) => open.into_mut(),
            hash_map::Entry::Vacant(new) => {
                // The table may have been dropped or renamed since the view was opened.
                let catalog = catalog::read(&self.txn.open_table(META)?)?;
                let fed = catalog
                    .by_collection(entry.collection)
                    .ok_or(Damage::Entry)?;
                new.insert((
                    fed.name.clone(),
                    self.txn.open_table(definition(&fed.name))?,
                ))
            }
        };
        let row = table.get(entry.key())?;
        let row = row.filter(|row| entry.value.matches(row.value()));
        let row = row.ok_or_else(|| Damage::Bypassed(name.clone()))?;
        chunk.push(entry.with_value(row.value()));
        Ok(())
    }
}
