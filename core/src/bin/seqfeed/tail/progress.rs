//! Tracks, for `Printer`, which lines the reader of `tail` has taken, and which it may have taken.
//!
//! Printing a line and saving a position cannot be one atomic step. So a line is saved as possibly
//! printed before it is written, and as delivered once the reader has taken it. Wherever a run is
//! killed, the next one knows both what to repeat and what a rollback must undo.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use seqfeed::{DecodeError, PartitionId, Position, Positions};

/// The first byte of a [`Checkpoint`] that holds more than positions.
const KIND: u8 = b'T';
const FORMAT: u8 = 2;

/// The contents of a position file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// The reader has every change up to these.
    pub delivered: Positions,
    /// For each partition in which the reader may have more, the furthest position that it can
    /// have.
    pub printed: BTreeMap<PartitionId, Position>,
    /// The partitions whose `rollback` line the reader may not have got.
    pub owed_rollbacks: BTreeSet<PartitionId>,
}

impl Checkpoint {
    /// The first byte of the position file of `forward`, which wraps a checkpoint.
    pub const FORWARD_KIND: u8 = b'F';

    /// Whether the reader has the changes up to `delivered`, and no others.
    pub fn is_exact(&self) -> bool {
        self.printed.is_empty() && self.owed_rollbacks.is_empty()
    }

    /// Encodes an exact checkpoint as plain `Positions`, so that a program can resume from it. Any
    /// other has the kind, the format, three `Positions` each after its length, and a CRC-32.
    pub fn to_bytes(&self) -> Vec<u8> {
        if self.is_exact() {
            return self.delivered.to_bytes();
        }
        let printed = Positions::from_iter(self.printed.values().cloned());
        let owed = Positions::from_iter(self.owed_rollbacks.iter().copied().map(Position::start));
        let mut bytes = vec![KIND, FORMAT];
        for part in [&self.delivered, &printed, &owed].map(Positions::to_bytes) {
            bytes.extend((part.len() as u32).to_be_bytes());
            bytes.extend(part);
        }
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        const MALFORMED: DecodeError = DecodeError::Damaged("they are not a position of `tail`");
        if bytes.first() == Some(&Self::FORWARD_KIND) {
            return Err(DecodeError::Damaged("it seems to be one of `forward`"));
        }
        let Some((body @ [KIND, format, fields @ ..], checksum)) = bytes.split_last_chunk() else {
            return Ok(Self {
                delivered: Positions::from_bytes(bytes)?,
                ..Self::default()
            });
        };
        if crc32fast::hash(body) != u32::from_be_bytes(*checksum) {
            return Err(DecodeError::Damaged("the checksum does not match"));
        }
        if *format > FORMAT {
            return Err(DecodeError::NewerFormat(*format));
        }
        let mut fields = fields;
        let mut part = || {
            let (length, rest) = fields.split_first_chunk().ok_or(MALFORMED)?;
            fields = rest;
            let length = u32::from_be_bytes(*length) as usize;
            Positions::from_bytes(fields.split_off(..length).ok_or(MALFORMED)?)
        };
        let checkpoint = Self {
            delivered: part()?,
            printed: part()?.into_iter().map(|at| (at.partition(), at)).collect(),
            owed_rollbacks: part()?.iter().map(Position::partition).collect(),
        };
        fields.is_empty().then_some(checkpoint).ok_or(MALFORMED)
    }

    /// Records an update whose lines may or may not reach the reader.
    fn may_print(&mut self, update: &PositionUpdate) {
        match update {
            PositionUpdate::Reach(at) if self.is_behind_printed(at) => {}
            PositionUpdate::Reach(at) => drop(self.printed.insert(at.partition(), at.clone())),
            PositionUpdate::RollBack(partition) => {
                self.owed_rollbacks.insert(*partition);
                self.printed.remove(partition);
                self.delivered.set(Position::start(*partition));
            }
        }
    }

    /// Records an update whose lines the reader has taken.
    fn deliver(&mut self, update: PositionUpdate) {
        match update {
            PositionUpdate::Reach(at) => {
                if !self.is_behind_printed(&at) {
                    self.printed.remove(&at.partition());
                }
                self.delivered.set(at);
            }
            PositionUpdate::RollBack(partition) => {
                self.owed_rollbacks.remove(&partition);
                self.printed.remove(&partition);
                self.delivered.set(Position::start(partition));
            }
        }
    }

    fn is_behind_printed(&self, at: &Position) -> bool {
        (self.printed.get(&at.partition())).is_some_and(|printed| is_behind(at, printed))
    }
}

/// Whether a failover could take back something that `printed` relies on, and leave `at` valid. A
/// position inside a snapshot relies on all of it, since it has passed over older versions of later keys.
pub fn is_behind(at: &Position, printed: &Position) -> bool {
    at.seqno() < printed.seqno() || at.snapshot_end() < printed.snapshot_end()
}

/// How a run of lines changes the reader's position in one partition.
#[derive(Clone, Debug)]
pub enum PositionUpdate {
    Reach(Position),
    RollBack(PartitionId),
}

#[derive(Default)]
pub struct Progress {
    /// The checkpoint before the first of `pending`.
    taken: Checkpoint,
    /// The offset in the output at which the first of `pending` starts.
    start_offset: u64,
    /// The updates that are not yet delivered, each with the output offset at which its lines end.
    pending: VecDeque<(u64, PositionUpdate)>,
}

impl Progress {
    pub fn new(taken: Checkpoint) -> Self {
        Self {
            taken,
            ..Self::default()
        }
    }

    pub fn push(&mut self, end_offset: u64, update: PositionUpdate) {
        self.pending.push_back((end_offset, update));
    }

    /// The reader has taken every line up to these. A partition is left out while a `rollback` line
    /// is on its way, since an acknowledgement would tell the node that the reader has had that.
    pub fn acknowledgeable(&self) -> Positions {
        let owed = self.checkpoint().owed_rollbacks;
        let delivered = self.taken.delivered.iter().cloned();
        Positions::from_iter(delivered.filter(|at| !owed.contains(&at.partition())))
    }

    pub fn pending_updates(&self) -> usize {
        self.pending.len()
    }

    /// Records that the reader has taken the output up to `offset`.
    pub fn deliver(&mut self, offset: u64) {
        let count = self.pending.partition_point(|(end, _)| *end <= offset);
        for (end_offset, update) in self.pending.drain(..count) {
            self.start_offset = end_offset;
            self.taken.deliver(update);
        }
    }

    /// Drops the updates whose lines start at or after `offset`, and will never be written.
    pub fn abandon(&mut self, offset: u64) {
        let whole = self.pending.partition_point(|(end, _)| *end <= offset);
        let next_start =
            (whole.checked_sub(1)).map_or(self.start_offset, |last| self.pending[last].0);
        (self.pending).truncate(whole + usize::from(next_start < offset));
    }

    /// Returns a checkpoint that is safe however many of the pending lines reach the reader.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = self.taken.clone();
        for (_, update) in &self.pending {
            checkpoint.may_print(update);
        }
        checkpoint
    }

    /// Returns the checkpoint as it will be once the reader has taken every line.
    pub fn once_delivered(&self) -> Checkpoint {
        let mut checkpoint = self.taken.clone();
        for (_, update) in &self.pending {
            checkpoint.deliver(update.clone());
        }
        checkpoint
    }

    /// Sets the position of a partition that has none. No line is printed for that.
    pub fn start_at(&mut self, position: Position) {
        if self.taken.delivered.get(position.partition()).is_none() {
            self.taken.delivered.set(position);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollback_is_owed_until_the_last_line_of_it_has_been_taken() {
        let mut progress = Progress::default();
        progress.push(10, PositionUpdate::RollBack(3));
        progress.push(20, PositionUpdate::RollBack(3));
        for (offset, is_owed) in [(0, true), (10, true), (19, true), (20, false)] {
            progress.deliver(offset);
            assert_eq!(progress.checkpoint().owed_rollbacks.contains(&3), is_owed);
            assert_eq!(progress.acknowledgeable().get(3).is_none(), is_owed);
        }
    }

    #[test]
    fn a_checkpoint_reads_back_and_every_flipped_bit_and_every_cut_is_damage() {
        let checkpoint = Checkpoint {
            delivered: Position::start(1).into(),
            printed: [(2, Position::start(2))].into(),
            owed_rollbacks: [3].into(),
        };
        let bytes = checkpoint.to_bytes();
        assert_eq!(Checkpoint::from_bytes(&bytes), Ok(checkpoint));
        let is_damage =
            |bytes: &[u8]| matches!(Checkpoint::from_bytes(bytes), Err(DecodeError::Damaged(_)));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(is_damage(&flipped) && is_damage(&bytes[..bit / 8]), "{bit}");
        }
        let mut newer = vec![KIND, FORMAT + 1];
        newer.extend(crc32fast::hash(&newer).to_be_bytes());
        assert_eq!(
            Checkpoint::from_bytes(&newer),
            Err(DecodeError::NewerFormat(3))
        );
    }
}
