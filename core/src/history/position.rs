//! A reader's place in one partition.
//!
//! A stream moves its position with each batch, and a subscriber saves it as bytes. A position is
//! either consistent, or strictly between the start and the end of a snapshot.

use super::{Filter, ReaderState};
use crate::change::{MAX_PARTITIONS, PartitionId, Seqno};
use crate::encoding::envelope::{self, EnvelopeKind};
use crate::encoding::{DecodeError, Fields};
use crate::sync::Arc;

/// A place to resume from. Save it together with the effects of the changes that led to it.
///
/// A position inside a snapshot is as good to resume from as any other. The reader's state equals
/// a past state of the partition only at a position that [is consistent](Self::is_consistent).
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::{Durability, Edit, Position, Request};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # let partition = engine.partition(0)?;
/// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
/// let batch = engine.subscribe(Request::from_start())?.batches().next().unwrap()?;
/// let saved = batch.position().to_bytes();
///
/// store.write(&partition, [Edit::put(b"milk", b"1")], Durability::Synced)?;
/// let batch = engine.subscribe(Position::from_bytes(&saved)?)?.batches().next().unwrap()?;
/// assert_eq!(batch.changes().next().unwrap().key(), b"milk");
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    partition: PartitionId,
    uuid: u64,
    seqno: Seqno,
    /// The last consistent point: `seqno` if the position is consistent, and otherwise below it.
    snapshot_start: Seqno,
    /// The next consistent point: `seqno` if the position is consistent, and otherwise above it.
    snapshot_end: Seqno,
    /// In a backfill from zero, the high seqno of its first view. Keys deleted at or below that
    /// never reached the reader, so their tombstones may be purged without a rollback.
    first_view_high: Seqno,
    /// The reader has received only the entries that passed this filter.
    filter: Option<Arc<Filter>>,
}

impl Position {
    /// Returns the place before the first change of `partition`, which is valid in every history.
    pub fn start(partition: PartitionId) -> Self {
        Self::consistent(partition, 0, Seqno::ZERO)
    }

    pub(crate) fn consistent(partition: PartitionId, uuid: u64, seqno: Seqno) -> Self {
        Self {
            partition,
            uuid,
            seqno,
            snapshot_start: seqno,
            snapshot_end: seqno,
            first_view_high: Seqno::ZERO,
            filter: None,
        }
    }

    /// Returns the position that a peer reports. `reader` must have its seqno within its snapshot.
    pub(crate) fn from_reader_state(partition: PartitionId, reader: &ReaderState) -> Self {
        let mut position = Self::consistent(partition, reader.uuid, reader.seqno);
        if reader.snapshot_start < reader.seqno && reader.seqno < reader.snapshot_end {
            position.snapshot_start = reader.snapshot_start;
            position.snapshot_end = reader.snapshot_end;
        }
        position.first_view_high = reader.purge_waived_through;
        position
    }

    pub(crate) fn filter(&self) -> Option<&Arc<Filter>> {
        self.filter.as_ref()
    }

    /// Whether a reader here can resume under `filter` without lacking an earlier change.
    pub(crate) fn covers(&self, filter: Option<&Arc<Filter>>) -> bool {
        let is_narrow_enough =
            |ours: &Arc<Filter>| filter.is_some_and(|filter| filter.is_within(ours));
        self.seqno == Seqno::ZERO || self.filter.as_ref().is_none_or(is_narrow_enough)
    }

    pub(crate) fn with_filter(self, filter: Option<&Arc<Filter>>) -> Self {
        Self {
            filter: filter.cloned(),
            ..self
        }
    }

    /// The partition that the position belongs to.
    pub fn partition(&self) -> PartitionId {
        self.partition
    }

    /// The uuid of the position's [`Branch`](super::Branch). It is zero only at the start.
    pub fn uuid(&self) -> u64 {
        self.uuid
    }

    /// Nothing at or below this seqno will be delivered again.
    pub fn seqno(&self) -> Seqno {
        self.seqno
    }

    /// Whether a reader here holds exactly the partition's state at [`seqno`](Self::seqno).
    pub fn is_consistent(&self) -> bool {
        self.seqno == self.snapshot_end
    }

    /// The next seqno at which a reader here can be consistent. It is [`seqno`](Self::seqno) if the
    /// reader is consistent now.
    pub fn snapshot_end(&self) -> Seqno {
        self.snapshot_end
    }

    /// Whether a reader here has got only part of a compacted copy from the start. It resumes without
    /// the purged tombstones of keys that the copy leaves out. So if it has applied changes past this
    /// position, and they were not part of that copy, it must start over.
    pub fn is_in_first_copy(&self) -> bool {
        self.first_view_high != Seqno::ZERO
    }

    /// Returns the position as versioned, checksummed bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        envelope::wrap(EnvelopeKind::Position, |bytes| self.encode(bytes))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged, or of a newer format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        envelope::unwrap(EnvelopeKind::Position, bytes, Self::decode)
    }

    /// Moves to the consistent point `seqno`.
    pub(crate) fn complete(&mut self, seqno: Seqno) {
        (self.seqno, self.snapshot_start, self.snapshot_end) = (seqno, seqno, seqno);
        self.first_view_high = Seqno::ZERO;
    }

    /// Moves to `seqno` in a view that ends at `view_high`. An unfinished snapshot keeps its start,
    /// because a key that it had yet to deliver may have moved up into this view.
    pub(crate) fn advance_in_view(&mut self, seqno: Seqno, view_high: Seqno) {
        debug_assert!(self.seqno < seqno && seqno <= view_high);
        if seqno == view_high {
            return self.complete(seqno);
        }
        if self.seqno == Seqno::ZERO {
            self.first_view_high = view_high;
        }
        self.seqno = seqno;
        self.snapshot_end = view_high;
    }

    /// Moves to `seqno` among retained versions. The reader is consistent at `consistent_at`. It may
    /// now hold a key that is deleted later, so it needs every later tombstone.
    pub(crate) fn advance_in_versions(&mut self, seqno: Seqno, consistent_at: Seqno) {
        self.advance_in_view(seqno, consistent_at);
        self.first_view_high = Seqno::ZERO;
    }

    /// Names the same place by a newer branch that shares it.
    pub(crate) fn move_to_branch(&mut self, uuid: u64) {
        self.uuid = uuid;
    }

    pub(crate) fn reader_state(&self) -> ReaderState {
        ReaderState {
            uuid: self.uuid,
            seqno: self.seqno,
            snapshot_start: self.snapshot_start,
            snapshot_end: self.snapshot_end,
            purge_waived_through: self.first_view_high,
            ..ReaderState::default()
        }
    }

    /// Appends the fields, with no envelope. Version 1 of seqfeed's own network requests carries
    /// these bytes too, so they cannot change with the saved format.
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.partition.to_be_bytes());
        bytes.extend(self.uuid.to_be_bytes());
        let seqnos = [
            self.seqno,
            self.snapshot_start,
            self.snapshot_end,
            self.first_view_high,
        ];
        bytes.extend(seqnos.iter().flat_map(|seqno| seqno.0.to_be_bytes()));
        Filter::encode(self.filter.as_deref(), bytes);
    }

    pub(crate) fn decode(fields: &mut Fields<'_>) -> Result<Self, DecodeError> {
        let position = Self {
            partition: fields.u16()?,
            uuid: fields.u64()?,
            seqno: fields.seqno()?,
            snapshot_start: fields.seqno()?,
            snapshot_end: fields.seqno()?,
            first_view_high: fields.seqno()?,
            filter: Filter::decode(fields)?,
        };
        if !position.is_possible() {
            return Err(DecodeError::Damaged("no stream has such a position"));
        }
        Ok(position)
    }

    fn is_possible(&self) -> bool {
        let inside_a_snapshot = self.snapshot_start < self.seqno
            && self.seqno < self.snapshot_end
            && self.first_view_high <= self.snapshot_end;
        let at_a_consistent_point = self.snapshot_start == self.seqno
            && self.seqno == self.snapshot_end
            && self.first_view_high == Seqno::ZERO;
        self.partition < MAX_PARTITIONS
            && (self.uuid != 0 || self.seqno == Seqno::ZERO)
            && (inside_a_snapshot || at_a_consistent_point)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inside_a_first_backfill() -> Position {
        let mut position = Position::consistent(3, 0xabcd, Seqno::ZERO);
        position.advance_in_view(Seqno(40), Seqno(100));
        position.advance_in_view(Seqno(70), Seqno(150));
        position
    }

    #[test]
    fn a_later_view_extends_the_snapshot_and_keeps_its_start() {
        let reader = inside_a_first_backfill().reader_state();
        assert_eq!(reader.snapshot_start, Seqno::ZERO);
        assert_eq!(reader.snapshot_end, Seqno(150));
        assert_eq!(reader.purge_waived_through, Seqno(100));
    }

    #[test]
    fn the_layout_is_as_documented() {
        let mut expected = vec![b'P', 2, 0, 3];
        for field in [0xabcd_u64, 70, 0, 150, 100] {
            expected.extend(field.to_be_bytes());
        }
        expected.push(0);
        expected.extend(crc32fast::hash(&expected).to_be_bytes());
        assert_eq!(inside_a_first_backfill().to_bytes(), expected);
        assert_eq!(
            Position::from_bytes(&expected),
            Ok(inside_a_first_backfill())
        );
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_damage() {
        let bytes = inside_a_first_backfill().to_bytes();
        let damaged = |b: &[u8]| matches!(Position::from_bytes(b), Err(DecodeError::Damaged(_)));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(damaged(&flipped), "bit {bit}");
            assert!(damaged(&bytes[..bit / 8]), "cut at {}", bit / 8);
        }
    }

    #[test]
    fn a_newer_format_is_named() {
        let mut bytes = vec![b'P', 3, 9, 9, 9];
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        let read = Position::from_bytes(&bytes);
        assert_eq!(read, Err(DecodeError::NewerFormat(3)));
    }

    #[test]
    fn an_impossible_position_is_refused_despite_its_checksum() {
        let spoil: [fn(&mut Position); 5] = [
            |p| p.seqno = Seqno(151),
            |p| p.snapshot_start = Seqno(70),
            |p| p.first_view_high = Seqno(151),
            |p| p.uuid = 0,
            |p| p.partition = 1024,
        ];
        for spoil in spoil {
            let mut position = inside_a_first_backfill();
            spoil(&mut position);
            let refusal = DecodeError::Damaged("no stream has such a position");
            assert_eq!(Position::from_bytes(&position.to_bytes()), Err(refusal));
        }
    }
}
