//! The keys of the history table, and checked reads of its rows. `docs/history.md` gives the layout.
//!
//! Every value ends with a CRC-32 of its key and the rest of it, which each read here verifies.

use std::ops::{ControlFlow, Range};

use super::error::{Damage, FileError};
use super::interface::{HISTORY_TABLE, MapSnapshot};
use crate::change::PartitionId;

const MAX_KEY_BYTES: usize = 13;
pub(super) const CHECKSUM_BYTES: usize = 4;

/// The first byte of a key. Each comment gives the rest of the key, in big-endian numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum RowKind {
    /// Nothing. This row has the format and the partition count.
    Header = b'a',
    /// A collection.
    Table = b'c',
    /// An index run, and a number.
    Directory = b'd',
    /// A partition, and the key of one of the engine's records.
    EngineRecord = b'e',
    /// A partition.
    Summary = b'h',
    /// An index run, and the number of a block.
    IndexBlock = b'i',
    /// A partition, and the last seqno of a block of its retained versions.
    Versions = b'k',
    /// As the segment that it is for.
    DeadList = b'm',
    /// A partition.
    State = b'p',
    /// The first journal row of a flush whose versions are retained.
    Retained = b'r',
    /// A partition, and the last seqno of the segment.
    Segment = b's',
    /// The number of a named subscriber's record, as a `u16`.
    Subscriber = b'u',
    /// Nothing.
    Manifest = b'v',
    /// The row's number, and the feed that wrote it. These come last, so a commit appends.
    Journal = b'z',
}

impl RowKind {
    pub(super) fn key(self) -> RowKey {
        RowKey::default().and([self as u8])
    }

    pub(super) fn of(self, partition: PartitionId) -> RowKey {
        self.key().and(partition.to_be_bytes())
    }

    pub(super) fn at(self, partition: PartitionId, number: u64) -> RowKey {
        self.of(partition).and(number.to_be_bytes())
    }

    pub(super) fn numbered(self, number: u64) -> RowKey {
        self.key().and(number.to_be_bytes())
    }

    /// The keys of this kind that `partition` has, from `number` on.
    pub(super) fn starting_at(self, partition: PartitionId, number: u64) -> Range<RowKey> {
        self.at(partition, number)..self.of(partition + 1)
    }

    pub(super) fn all(self) -> Range<RowKey> {
        self.key()..RowKey::default().and([self as u8 + 1])
    }
}

/// A key of the history table. The unused bytes are zero, so keys sort as their bytes do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RowKey {
    bytes: [u8; MAX_KEY_BYTES],
    len: u8,
}

impl RowKey {
    #[inline]
    pub(super) fn and(mut self, field: impl AsRef<[u8]>) -> Self {
        let field = field.as_ref();
        self.bytes[self.len.into()..][..field.len()].copy_from_slice(field);
        self.len += field.len() as u8;
        self
    }

    pub(super) fn parse(key: &[u8]) -> Option<Self> {
        (key.len() <= MAX_KEY_BYTES).then(|| Self::default().and(key))
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[offset + index])
    }

    pub(super) fn partition(&self) -> PartitionId {
        PartitionId::from_be_bytes(self.field(1))
    }

    /// The number after the partition.
    pub(super) fn number_in_partition(&self) -> u64 {
        u64::from_be_bytes(self.field(3))
    }

    pub(super) fn collection(&self) -> u32 {
        u32::from_be_bytes(self.field(1))
    }

    /// The number of a journal row or of an index run.
    pub(super) fn number(&self) -> u64 {
        u64::from_be_bytes(self.field(1))
    }

    /// The feed that wrote a journal row.
    pub(super) fn owner(&self) -> u32 {
        u32::from_be_bytes(self.field(9))
    }

    /// The error for a row with this key that is missing or cannot be read.
    #[cold]
    pub(super) fn damaged(&self) -> FileError {
        FileError::Damaged(match self.bytes[0] {
            b'a' | b'c' => Damage::Catalog,
            b'e' => Damage::EngineRecords(self.partition()),
            b'h' => Damage::Seqnos(self.partition()),
            b'm' | b's' => Damage::Segment(self.partition()),
            b'p' => Damage::State(self.partition()),
            b'k' | b'r' => Damage::Versions,
            b'u' => Damage::Subscribers,
            b'z' => Damage::Journal,
            _ => Damage::Index,
        })
    }

    fn checksum(&self, body: &[u8]) -> [u8; CHECKSUM_BYTES] {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(self.as_bytes());
        hasher.update(body);
        hasher.finalize().to_le_bytes()
    }

    /// Makes `body` the value of this key's row.
    pub(super) fn with_checksum(&self, mut body: Vec<u8>) -> Vec<u8> {
        body.extend(self.checksum(&body));
        body
    }

    fn verify<'a>(&self, value: &'a [u8]) -> Result<&'a [u8], FileError> {
        match value.split_last_chunk() {
            Some((body, checksum)) if *checksum == self.checksum(body) => Ok(body),
            _ => Err(self.damaged()),
        }
    }
}

pub(crate) type Visited = Result<ControlFlow<()>, FileError>;
pub(crate) const GO_ON: Visited = Ok(ControlFlow::Continue(()));
pub(crate) const STOP: Visited = Ok(ControlFlow::Break(()));

/// Reads a snapshot, with visitors that can fail.
#[derive(Clone, Copy)]
pub(super) struct RowReader<'a>(pub(super) &'a dyn MapSnapshot);

impl RowReader<'_> {
    /// Returns what `read` makes of a row of any table, or `None` if there is no such row.
    #[inline]
    pub(super) fn get_in<T>(
        self,
        table: &str,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, FileError> {
        let (mut read, mut found) = (Some(read), None);
        let mut visit = |value: &[u8]| found = read.take().map(|read| read(value));
        self.0
            .get(table, key, &mut visit)
            .map_err(FileError::database)?;
        Ok(found)
    }

    /// Visits the rows of any table. Returns `Break` if `visit` has stopped the scan.
    pub(super) fn scan_in<E: From<FileError>>(
        self,
        table: &str,
        (start, end): (&[u8], Option<&[u8]>),
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>, E>,
    ) -> Result<ControlFlow<()>, E> {
        let mut visited = Ok(ControlFlow::Continue(()));
        let scanned = self.0.scan(table, start, end, &mut |key, value| {
            visited = visit(key, value);
            *visited.as_ref().unwrap_or(&ControlFlow::Break(()))
        });
        scanned.map_err(FileError::database)?;
        visited
    }

    pub(super) fn get<T>(
        self,
        key: RowKey,
        read: impl FnOnce(&[u8]) -> Result<T, FileError>,
    ) -> Result<Option<T>, FileError> {
        let read = |value: &[u8]| read(key.verify(value)?);
        self.get_in(HISTORY_TABLE, key.as_bytes(), read)?
            .transpose()
    }

    /// As [`get`](Self::get), for a row that is damaged if `decode` returns `None`.
    pub(super) fn decode<T>(
        self,
        key: RowKey,
        decode: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<Option<T>, FileError> {
        self.get(key, |body| decode(body).ok_or_else(|| key.damaged()))
    }

    pub(super) fn scan(
        self,
        Range { start, end }: Range<RowKey>,
        mut visit: impl FnMut(RowKey, &[u8]) -> Visited,
    ) -> Visited {
        let range = (start.as_bytes(), Some(end.as_bytes()));
        self.scan_in(HISTORY_TABLE, range, |key, value| {
            let key = RowKey::parse(key).ok_or_else(|| start.damaged())?;
            visit(key, key.verify(value)?)
        })
    }

    /// Returns the first `limit` keys in the range. It does not verify their rows.
    pub(super) fn keys(self, range: Range<RowKey>, limit: usize) -> Result<Vec<RowKey>, FileError> {
        let (mut keys, bounds) = (
            Vec::new(),
            (range.start.as_bytes(), Some(range.end.as_bytes())),
        );
        let _ = self.scan_in(HISTORY_TABLE, bounds, |key, _| {
            keys.push(RowKey::parse(key).ok_or_else(|| range.start.damaged())?);
            if keys.len() < limit { GO_ON } else { STOP }
        })?;
        Ok(keys)
    }

    pub(super) fn last_key(self, range: Range<RowKey>) -> Result<Option<RowKey>, FileError> {
        let (start, end, mut last) = (range.start.as_bytes(), range.end.as_bytes(), None);
        let mut visit = |key: &[u8], _: &[u8]| last = Some(RowKey::parse(key));
        self.0
            .last(HISTORY_TABLE, start, end, &mut visit)
            .map_err(FileError::database)?;
        last.map(|key| key.ok_or_else(|| range.start.damaged()))
            .transpose()
    }
}
