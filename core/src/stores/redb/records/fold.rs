//! The fold, and the work that needs an empty journal: purging, dropping and clearing.

use std::cmp::Reverse;

use super::blocks::Blocks;
use super::index::Index;
use super::schema::{Bytes, HEADS};
use super::{head, journal};
use crate::change::{PartitionId, Seqno};
use crate::partition::Partition;
use crate::stores::adapter::entry::{Entries, Entry};
use crate::stores::adapter::figures::{Head, Slot};
use crate::stores::redb::error::{Damage, FileError};

/// Bounds the memory that dropping a collection takes.
const DROP_BATCH_KEYS: usize = 1 << 16;

/// Which tombstones a fold purges unasked.
#[derive(Clone, Copy)]
pub(crate) struct Retention<'a> {
    /// How many a partition keeps, even if it has fewer live keys than that.
    pub(crate) tombstones_each: u64,
    /// For their watermarks, which no purge may pass.
    pub(crate) partitions: &'a [Partition],
}

impl Retention<'_> {
    pub(crate) const KEEP_ALL: Self = Self {
        tombstones_each: u64::MAX,
        partitions: &[],
    };
}

/// What a fold needs of an entry, in few enough bytes to sort.
struct Version<'a> {
    /// The first bytes of the name, which settle most comparisons without a look at it.
    start: u128,
    name: &'a [u8],
    slot: Slot,
}

impl<'a> Version<'a> {
    fn of(entry: &Entry<'a>) -> Self {
        let (mut start, name) = ([0; 16], entry.name);
        let len = name.len().min(start.len());
        start[..len].copy_from_slice(&name[..len]);
        Self {
            start: u128::from_be_bytes(start),
            name,
            slot: Slot::of(entry),
        }
    }
}

/// The feed's tables, at a moment when the journal is empty.
pub(crate) struct Folded<'t> {
    heads: redb::Table<'t, PartitionId, Bytes>,
    index: Index<'t>,
    blocks: Blocks<'t>,
}

impl<'t> Folded<'t> {
    /// Moves the journal into the blocks. What a view gives changes only by what is purged.
    pub(crate) fn fold(
        txn: &'t redb::WriteTransaction,
        retention: Retention<'_>,
    ) -> Result<Self, FileError> {
        let mut tables = Self {
            heads: txn.open_table(HEADS)?,
            index: Index::open(txn)?,
            blocks: Blocks::open(txn)?,
        };
        for (partition, entries) in journal::drain(txn)? {
            let mut head = tables.head(partition)?;
            tables.absorb(partition, &mut head, &entries)?;
            let kept = head.tombstones_kept(retention.tombstones_each);
            if head.tombstones > kept
                && let Some(handle) = retention.partitions.get(usize::from(partition))
            {
                tables.purge_oldest(partition, &mut head, handle.durable_seqno(), kept)?;
            }
            head::write(&mut tables.heads, partition, &head)?;
        }
        Ok(tables)
    }

    pub(crate) fn head(&self, partition: PartitionId) -> Result<Head, FileError> {
        head::read(&self.heads, partition)
    }

    fn absorb(
        &mut self,
        partition: PartitionId,
        head: &mut Head,
        entries: &[u8],
    ) -> Result<(), FileError> {
        let mut versions = Vec::with_capacity(Entries::new(entries).count());
        for entry in Entries::new(entries) {
            let entry = entry?;
            if entry.seqno <= head.high {
                return Err(Damage::Journal.into());
            }
            head.high = entry.seqno;
            versions.push(Version::of(&entry));
        }

        // In key order, the updates that share a page of the index copy it only once.
        versions.sort_unstable_by_key(|each| (each.start, each.name, Reverse(each.slot.seqno)));
        let (mut in_blocks, mut in_journal) = (Vec::with_capacity(versions.len()), Vec::new());
        for of_one_key in versions.chunk_by(|a, b| (a.start, a.name) == (b.start, b.name)) {
            let Version { name, slot, .. } = of_one_key[0];
            head.count(slot);
            if let Some(old) = self.index.replace(partition, name, slot)? {
                head.uncount(old);
                in_blocks.push(old);
            }
            in_journal.extend(of_one_key[1..].iter().map(|older| older.slot.seqno));
        }

        in_blocks.sort_unstable_by_key(|slot| slot.seqno);
        self.blocks.kill(partition, &in_blocks)?;
        in_journal.sort_unstable();
        // The first loop has found none malformed.
        let newest = Entries::without(entries, &in_journal).flatten();
        self.blocks.append(partition, newest)
    }

    /// Removes the tombstones at or below `through`, and returns the purge seqno.
    pub(crate) fn purge(
        &mut self,
        partition: PartitionId,
        through: Seqno,
    ) -> Result<Seqno, FileError> {
        let mut head = self.head(partition)?;
        self.purge_oldest(partition, &mut head, through, 0)?;
        head::write(&mut self.heads, partition, &head)?;
        Ok(head.purged)
    }

    /// Removes tombstones at or below `through`, a block at a time, until only `kept` are left.
    fn purge_oldest(
        &mut self,
        partition: PartitionId,
        head: &mut Head,
        through: Seqno,
        kept: u64,
    ) -> Result<(), FileError> {
        let mut after = head.purged;
        while after < through && head.tombstones > kept {
            let mut purged = Vec::new();
            let last = self.blocks.next_tombstones(partition, after, |entry| {
                if entry.seqno <= through && head.tombstones > kept {
                    self.index.remove(partition, entry.name)?;
                    let slot = Slot::of(entry);
                    head.uncount(slot);
                    head.purged = slot.seqno;
                    purged.push(slot);
                }
                Ok(())
            })?;
            self.blocks.kill(partition, &purged)?;
            after = last.unwrap_or(Seqno::MAX);
        }
        Ok(())
    }

    /// Removes from a user's table the rows that the feed has in `partition`.
    pub(crate) fn remove_rows(
        &mut self,
        partition: PartitionId,
        collection: u32,
        table: &mut redb::Table<'_, Bytes, Bytes>,
    ) -> Result<(), FileError> {
        self.index.for_each_key(partition, collection, |key| {
            table.remove(key)?;
            Ok(())
        })
    }

    /// Removes the keys of one collection from `partition`, tombstones too, and their rows from
    /// its table.
    pub(crate) fn remove_collection(
        &mut self,
        partition: PartitionId,
        collection: u32,
        table: &mut redb::Table<'_, Bytes, Bytes>,
    ) -> Result<(), FileError> {
        let mut head = self.head(partition)?;
        loop {
            let mut slots =
                self.index
                    .take_keys(partition, collection, DROP_BATCH_KEYS, |key| {
                        table.remove(key)?;
                        Ok(())
                    })?;
            if slots.is_empty() {
                return head::write(&mut self.heads, partition, &head);
            }
            slots.iter().for_each(|&slot| head.uncount(slot));
            slots.sort_unstable_by_key(|slot| slot.seqno);
            self.blocks.kill(partition, &slots)?;
        }
    }

    /// Forgets every change to `partition`.
    pub(crate) fn clear(&mut self, partition: PartitionId) -> Result<(), FileError> {
        self.heads.remove(partition)?;
        self.index.clear(partition)?;
        self.blocks.clear(partition)
    }
}
