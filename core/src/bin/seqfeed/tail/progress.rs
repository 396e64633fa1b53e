//! What the reader of `tail` has got, and what it may have got.
//!
//! Printing a line and saving a position cannot be one step. So a line is saved as possibly printed
//! before it is written, and as delivered once the reader has taken it. Wherever a run is killed,
//! the next one knows both what to repeat and what a rollback must take back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use seqfeed::{DecodeError, PartitionId, Position, Positions};

/// The first byte of a [`Saved`] that holds more than positions.
const KIND: u8 = b'T';
const FORMAT: u8 = 2;

/// The contents of a position file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Saved {
    /// The reader has every change up to these.
    pub delivered: Positions,
    /// Where the reader may have more than that, the furthest that it can have got.
    pub printed: BTreeMap<PartitionId, Position>,
    /// The partitions whose `rollback` line the reader may not have got.
    pub owed_rollbacks: BTreeSet<PartitionId>,
}

impl Saved {
    /// Whether the reader has exactly what `delivered` says.
    pub fn is_exact(&self) -> bool {
        self.printed.is_empty() && self.owed_rollbacks.is_empty()
    }

    /// Those of `Positions` if it is exact, so that a program can resume where `tail` stopped.
    /// Otherwise the kind, the format, three `Positions` each after its length, and a CRC-32.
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
        let saved = Self {
            delivered: part()?,
            printed: part()?.into_iter().map(|at| (at.partition(), at)).collect(),
            owed_rollbacks: part()?.iter().map(Position::partition).collect(),
        };
        fields.is_empty().then_some(saved).ok_or(MALFORMED)
    }

    fn may_print(&mut self, step: &Step) {
        match step {
            Step::Reach(at) if self.is_behind_printed(at) => {}
            Step::Reach(at) => drop(self.printed.insert(at.partition(), at.clone())),
            Step::RollBack(partition) => {
                self.owed_rollbacks.insert(*partition);
                self.printed.remove(partition);
                self.delivered.set(Position::start(*partition));
            }
        }
    }

    fn deliver(&mut self, step: Step) {
        match step {
            Step::Reach(at) => {
                if !self.is_behind_printed(&at) {
                    self.printed.remove(&at.partition());
                }
                self.delivered.set(at);
            }
            Step::RollBack(partition) => {
                self.owed_rollbacks.remove(&partition);
                self.printed.remove(&partition);
                self.delivered.set(Position::start(partition));
            }
        }
    }

    fn is_behind_printed(&self, at: &Position) -> bool {
        (self.printed.get(&at.partition())).is_some_and(|printed| at.seqno() < printed.seqno())
    }
}

/// What some lines do to their reader.
#[derive(Clone, Debug)]
pub enum Step {
    Reach(Position),
    RollBack(PartitionId),
}

#[derive(Default)]
pub struct Progress {
    /// As things stand before the first of `under_way`.
    taken: Saved,
    /// The offset in the output at which the first of `under_way` starts.
    start_offset: u64,
    /// Each step, after the offset in the output at which its lines end.
    under_way: VecDeque<(u64, Step)>,
}

impl Progress {
    pub fn new(taken: Saved) -> Self {
        Self {
            taken,
            ..Self::default()
        }
    }

    pub fn push(&mut self, end_offset: u64, step: Step) {
        self.under_way.push_back((end_offset, step));
    }

    pub fn steps_under_way(&self) -> usize {
        self.under_way.len()
    }

    /// The reader has taken the output up to `offset`.
    pub fn deliver(&mut self, offset: u64) {
        let count = self.under_way.partition_point(|(end, _)| *end <= offset);
        for (end_offset, step) in self.under_way.drain(..count) {
            self.start_offset = end_offset;
            self.taken.deliver(step);
        }
    }

    /// Forgets the steps whose lines start at or after `offset`, and will never be written.
    pub fn abandon(&mut self, offset: u64) {
        let whole = self.under_way.partition_point(|(end, _)| *end <= offset);
        let next_start =
            (whole.checked_sub(1)).map_or(self.start_offset, |last| self.under_way[last].0);
        (self.under_way).truncate(whole + usize::from(next_start < offset));
    }

    /// What is safe to resume from, however many of the lines under way reach the reader.
    pub fn to_saved(&self) -> Saved {
        let mut saved = self.taken.clone();
        (self.under_way.iter()).for_each(|(_, step)| saved.may_print(step));
        saved
    }

    /// As things will stand once the reader has taken every line.
    pub fn once_delivered(&self) -> Saved {
        let mut saved = self.taken.clone();
        (self.under_way.iter()).for_each(|(_, step)| saved.deliver(step.clone()));
        saved
    }

    /// Gives a position to a partition that has none. That takes no line.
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
        progress.push(10, Step::RollBack(3));
        progress.push(20, Step::RollBack(3));
        for (offset, is_owed) in [(0, true), (10, true), (19, true), (20, false)] {
            progress.deliver(offset);
            assert_eq!(progress.to_saved().owed_rollbacks.contains(&3), is_owed);
        }
    }

    #[test]
    fn it_reads_back_and_every_flipped_bit_and_every_cut_is_damage() {
        let saved = Saved {
            delivered: Position::start(1).into(),
            printed: [(2, Position::start(2))].into(),
            owed_rollbacks: [3].into(),
        };
        let bytes = saved.to_bytes();
        assert_eq!(Saved::from_bytes(&bytes), Ok(saved));
        let is_damage = |it: &[u8]| matches!(Saved::from_bytes(it), Err(DecodeError::Damaged(_)));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(is_damage(&flipped) && is_damage(&bytes[..bit / 8]), "{bit}");
        }
        let mut newer = vec![KIND, FORMAT + 1];
        newer.extend(crc32fast::hash(&newer).to_be_bytes());
        assert_eq!(Saved::from_bytes(&newer), Err(DecodeError::NewerFormat(3)));
    }
}
