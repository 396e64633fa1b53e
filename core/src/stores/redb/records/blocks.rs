//! Each partition's folded entries, in seqno order, cut into rows of about one large page.

use std::ops::{Bound, ControlFlow};

use redb::ReadableTable;

use super::marks::Marks;
use super::schema::{BLOCKS, BlockKey, Bytes, MARKS};
use crate::change::{PartitionId, Seqno};
use crate::stores::adapter::codec::seal;
use crate::stores::adapter::entry::Entry;
use crate::stores::adapter::figures::Slot;
use crate::stores::redb::error::{Damage, FileError};

/// redb rounds a page up to a power of two. This leaves room for its header, the key and the
/// seal, and still does when a rewrite has halved it. Only a lone entry makes a larger block.
const BLOCK_BYTES: usize = (16 << 10) - 128;

/// The keys of the blocks that have entries above `seqno`.
fn above(partition: PartitionId, seqno: Seqno) -> (Bound<BlockKey>, Bound<BlockKey>) {
    let last = (partition, Seqno::MAX.0);
    (Bound::Excluded((partition, seqno.0)), Bound::Included(last))
}

/// Visits the live entries above `after`, in order, until `visit` breaks.
#[inline]
pub(crate) fn walk<T: ReadableTable<BlockKey, Bytes>>(
    (blocks, marks): (&T, &T),
    partition: PartitionId,
    after: Seqno,
    mut visit: impl FnMut(&Entry<'_>) -> Result<ControlFlow<()>, FileError>,
) -> Result<ControlFlow<()>, FileError> {
    let mut blocks = blocks.range(above(partition, after))?;
    let mut marks = marks.range(above(partition, after))?;
    loop {
        let (block, marks) = match (blocks.next().transpose()?, marks.next().transpose()?) {
            (None, None) => return Ok(ControlFlow::Continue(())),
            (Some(block), Some(marks)) if block.0.value() == marks.0.value() => (block.1, marks.1),
            _ => return Err(Damage::Block(partition).into()),
        };
        for entry in Marks::decode(marks.value(), partition)?.live(block.value(), partition)? {
            let entry = entry?;
            if entry.seqno > after && visit(&entry)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
    }
}

/// A block that is being filled.
#[derive(Default)]
struct Draft {
    entries: Vec<u8>,
    marks: Marks,
    last: Seqno,
}

impl Draft {
    fn push(&mut self, entry: &Entry<'_>) {
        self.entries.extend_from_slice(entry.bytes);
        self.marks.add(Slot::of(entry));
        self.last = entry.seqno;
    }
}

/// The blocks and their marks, open for writing.
pub(super) struct Blocks<'t> {
    blocks: redb::Table<'t, BlockKey, Bytes>,
    marks: redb::Table<'t, BlockKey, Bytes>,
    draft: Draft,
    marks_row: Vec<u8>,
}

impl<'t> Blocks<'t> {
    pub(super) fn open(txn: &'t redb::WriteTransaction) -> Result<Self, FileError> {
        Ok(Self {
            blocks: txn.open_table(BLOCKS)?,
            marks: txn.open_table(MARKS)?,
            draft: Draft::default(),
            marks_row: Vec::new(),
        })
    }

    /// Adds entries that come after all that `partition` has, filling its last block first.
    pub(super) fn append<'e>(
        &mut self,
        partition: PartitionId,
        entries: impl Iterator<Item = Entry<'e>>,
    ) -> Result<(), FileError> {
        let mut entries = entries.peekable();
        if let Some(first) = entries.peek()
            && let Some((key, marks)) = self.before((partition, Seqno::MAX.0))?
            && marks.live_bytes as usize + first.bytes.len() <= BLOCK_BYTES
        {
            self.move_to_draft(key, &marks)?;
        }
        for entry in entries {
            if self.draft.entries.len() + entry.bytes.len() > BLOCK_BYTES {
                self.write_draft(partition)?;
            }
            self.draft.push(&entry);
        }
        self.write_draft(partition)
    }

    /// Marks the entries in `slots`, which are in seqno order, as dead.
    pub(super) fn kill(
        &mut self,
        partition: PartitionId,
        mut slots: &[Slot],
    ) -> Result<(), FileError> {
        while let Some(first) = slots.first() {
            let holder = self.after((partition, first.seqno.0.saturating_sub(1)))?;
            let (key, mut marks) = holder.ok_or(Damage::Index(partition))?;
            let (inside, later) = slots.split_at(slots.partition_point(|s| s.seqno.0 <= key.1));
            for &slot in inside {
                marks.kill(slot).ok_or(Damage::Index(partition))?;
            }
            if marks.is_worn() {
                self.rewrite(key, &marks)?;
            } else {
                self.write_marks(key, &marks)?;
            }
            slots = later;
        }
        Ok(())
    }

    /// Drops the dead entries of a block, and merges it with the neighbours that then fit.
    fn rewrite(&mut self, key: BlockKey, marks: &Marks) -> Result<(), FileError> {
        if marks.live_bytes == 0 {
            self.blocks.remove(key)?;
            self.marks.remove(key)?;
            return Ok(());
        }
        let mut room = BLOCK_BYTES.saturating_sub(marks.live_bytes as usize);
        let mut fits = |(_, marks): &(BlockKey, Marks)| {
            let left = room.checked_sub(marks.live_bytes as usize);
            left.inspect(|&left| room = left).is_some()
        };
        let previous = self.before(key)?.filter(&mut fits);
        let next = self.after(key)?.filter(&mut fits);
        if let Some((key, marks)) = previous {
            self.move_to_draft(key, &marks)?;
        }
        self.move_to_draft(key, marks)?;
        if let Some((key, marks)) = next {
            self.move_to_draft(key, &marks)?;
        }
        self.write_draft(key.0)
    }

    /// Finds the first block above `after` that may have tombstones, and visits those that it has
    /// above `after`. Returns the block's last seqno.
    pub(super) fn next_tombstones(
        &self,
        partition: PartitionId,
        after: Seqno,
        mut visit: impl FnMut(&Entry<'_>) -> Result<(), FileError>,
    ) -> Result<Option<Seqno>, FileError> {
        for row in self.marks.range(above(partition, after))? {
            let (key, marks) = row?;
            let marks = Marks::decode(marks.value(), partition)?;
            if !marks.has_tombstones {
                continue;
            }
            let block = self.blocks.get(key.value())?;
            let block = block.ok_or(Damage::Block(partition))?;
            for entry in marks.live(block.value(), partition)? {
                let entry = entry?;
                if entry.op.is_tombstone() && entry.seqno > after {
                    visit(&entry)?;
                }
            }
            return Ok(Some(Seqno(key.value().1)));
        }
        Ok(None)
    }

    pub(super) fn clear(&mut self, partition: PartitionId) -> Result<(), FileError> {
        let all = above(partition, Seqno::ZERO);
        self.blocks.retain_in(all, |_, _| false)?;
        Ok(self.marks.retain_in(all, |_, _| false)?)
    }

    fn before(&self, key: BlockKey) -> Result<Option<(BlockKey, Marks)>, FileError> {
        let row = self.marks.range((key.0, 0)..key)?.next_back();
        row.map(decode_marks).transpose()
    }

    fn after(&self, key: BlockKey) -> Result<Option<(BlockKey, Marks)>, FileError> {
        let row = self.marks.range(above(key.0, Seqno(key.1)))?.next();
        row.map(decode_marks).transpose()
    }

    /// Removes a block, and keeps its live entries in the draft.
    fn move_to_draft(&mut self, key: BlockKey, marks: &Marks) -> Result<(), FileError> {
        self.marks.remove(key)?;
        let block = self.blocks.remove(key)?.ok_or(Damage::Block(key.0))?;
        for entry in marks.live(block.value(), key.0)? {
            self.draft.push(&entry?);
        }
        Ok(())
    }

    fn write_draft(&mut self, partition: PartitionId) -> Result<(), FileError> {
        if self.draft.entries.is_empty() {
            return Ok(());
        }
        let key = (partition, self.draft.last.0);
        seal(&mut self.draft.entries);
        self.blocks.insert(key, self.draft.entries.as_slice())?;
        self.draft.entries.clear();
        let marks = std::mem::take(&mut self.draft.marks);
        self.write_marks(key, &marks)
    }

    fn write_marks(&mut self, key: BlockKey, marks: &Marks) -> Result<(), FileError> {
        marks.encode(&mut self.marks_row);
        self.marks.insert(key, self.marks_row.as_slice())?;
        Ok(())
    }
}

fn decode_marks(
    row: redb::Result<(
        redb::AccessGuard<'_, BlockKey>,
        redb::AccessGuard<'_, Bytes>,
    )>,
) -> Result<(BlockKey, Marks), FileError> {
    let (key, marks) = row?;
    Ok((key.value(), Marks::decode(marks.value(), key.value().0)?))
}
