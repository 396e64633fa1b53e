//! Where a reader stands in one partition.

use super::{Filter, ReaderState};
use crate::change::{MAX_PARTITIONS, PartitionId, Seqno};
use crate::encoding::envelope::{self, Kind};
use crate::encoding::{DecodeError, Fields};
use crate::sync::Arc;

/// A place to resume from. Save it together with the effects of the changes that led to it.
///
/// A position inside a snapshot is as good to resume from as any other. The reader's state equals
/// a past state of the partition only at a position that [is consistent](Self::is_consistent).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    partition: PartitionId,
    uuid: u64,
    seqno: Seqno,
    /// The last consistent point. Equal to `seqno` if this is one, and below it otherwise.
    snapshot_start: Seqno,
    /// The next consistent point. Equal to `seqno` if this is one, and above it otherwise.
    snapshot_end: Seqno,
    /// During a first copy, the high seqno of its first view. Whatever was deleted at or below
    /// that never reached the reader, so those tombstones may be purged without a restart.
    first_view_high: Seqno,
    /// What did not pass this, the reader never got.
    filter: Option<Arc<Filter>>,
}

impl Position {
    /// The place before the first change of `partition`. It is valid in every history.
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

    /// Where a peer says that it is. `claim` must have its seqno within its snapshot.
    pub(crate) fn claimed(partition: PartitionId, claim: &ReaderState) -> Self {
        let mut position = Self::consistent(partition, claim.uuid, claim.seqno);
        if claim.snapshot_start < claim.seqno && claim.seqno < claim.snapshot_end {
            (position.snapshot_start, position.snapshot_end) =
                (claim.snapshot_start, claim.snapshot_end);
        }
        position.first_view_high = claim.purge_waived_through;
        position
    }

    pub(crate) fn filter(&self) -> Option<&Arc<Filter>> {
        self.filter.as_ref()
    }

    /// Whether a reader here has all that it needs to go on under `filter`.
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

    /// The partition that it belongs to.
    pub fn partition(&self) -> PartitionId {
        self.partition
    }

    /// The uuid of its [`Branch`](super::Branch). Zero only at the start.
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

    /// The position as versioned, checksummed bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        envelope::wrap(Kind::Position, |bytes| self.encode(bytes))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged, or of a newer format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        envelope::unwrap(Kind::Position, bytes, Self::decode)
    }

    /// Moves to the consistent point `seqno`.
    pub(crate) fn complete(&mut self, seqno: Seqno) {
        (self.seqno, self.snapshot_start, self.snapshot_end) = (seqno, seqno, seqno);
        self.first_view_high = Seqno::ZERO;
    }

    /// Moves to `seqno` in a view that ends at `view_high`. An unfinished snapshot keeps its
    /// start: a key that it had yet to give may have moved up into this view.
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

    /// Names the same place by a newer branch that shares it.
    pub(crate) fn move_to_branch(&mut self, uuid: u64) {
        self.uuid = uuid;
    }

    pub(crate) fn claim(&self) -> ReaderState {
        ReaderState {
            uuid: self.uuid,
            seqno: self.seqno,
            snapshot_start: self.snapshot_start,
            snapshot_end: self.snapshot_end,
            purge_waived_through: self.first_view_high,
            ..ReaderState::default()
        }
    }

    /// Version 1 of our own requests carries these bytes too, so they cannot change with a format.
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
            seqno: Seqno(fields.u64()?),
            snapshot_start: Seqno(fields.u64()?),
            snapshot_end: Seqno(fields.u64()?),
            first_view_high: Seqno(fields.u64()?),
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
        self.partition < MAX_PARTITIONS
            && (self.uuid != 0 || self.seqno == Seqno::ZERO)
            && (inside_a_snapshot
                || *self
                    == Self::consistent(self.partition, self.uuid, self.seqno)
                        .with_filter(self.filter()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inside_a_first_copy() -> Position {
        let mut position = Position::consistent(3, 0xabcd, Seqno::ZERO);
        position.advance_in_view(Seqno(40), Seqno(100));
        position.advance_in_view(Seqno(70), Seqno(150));
        position
    }

    #[test]
    fn a_later_view_extends_the_snapshot_and_keeps_its_start() {
        let claim = inside_a_first_copy().claim();
        assert_eq!(claim.snapshot_start, Seqno::ZERO);
        assert_eq!(claim.snapshot_end, Seqno(150));
        assert_eq!(claim.purge_waived_through, Seqno(100));
    }

    #[test]
    fn the_layout_is_as_documented() {
        let mut expected = vec![b'P', 2, 0, 3];
        for field in [0xabcd_u64, 70, 0, 150, 100] {
            expected.extend(field.to_be_bytes());
        }
        expected.push(0);
        expected.extend(crc32fast::hash(&expected).to_be_bytes());
        assert_eq!(inside_a_first_copy().to_bytes(), expected);
        assert_eq!(Position::from_bytes(&expected), Ok(inside_a_first_copy()));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_damage() {
        let bytes = inside_a_first_copy().to_bytes();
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
        assert_eq!(
            Position::from_bytes(&bytes),
            Err(DecodeError::NewerFormat(3))
        );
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
            let mut position = inside_a_first_copy();
            spoil(&mut position);
            let refusal = DecodeError::Damaged("no stream has such a position");
            assert_eq!(Position::from_bytes(&position.to_bytes()), Err(refusal));
        }
    }
}
