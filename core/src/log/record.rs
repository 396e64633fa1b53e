//! The layout of an entry in memory, in segments and backfill chunks alike. It is never stored,
//! but remote subscriptions send it, so a change here needs a conversion in `net::remote::codec`.
//!
//! ```text
//! seqno:u64  value_len:u32  key_len:u16  op:u8  flags:u8  [metadata]  [kind]  key  value
//! ```
//!
//! Numbers are little-endian. A part in brackets is present only if `flags` has its bit.

use std::iter::FusedIterator;

use super::prefetch::{self, CACHE_LINE_BYTES};
use crate::change::{Edit, Entry, EntryKind, Metadata, Op, Seqno};

const HEADER_BYTES: usize = 16;
const METADATA_BYTES: usize = 29;
const KIND_BYTES: usize = 9;
pub(super) const FLAGS_OFFSET: usize = 15;

/// A record within these limits takes no more cache lines than a writer always prefetches.
const SHORT_KEY_BYTES: usize = 48;
const SHORT_VALUE_BYTES: usize = 128;

/// How far ahead of itself a reader prefetches.
const READ_DISTANCE_BYTES: usize = 2048;

const HAS_METADATA: u8 = 1;
const HAS_KIND: u8 = 2;
pub(super) const ENDS_TRANSACTION: u8 = 4;

#[inline(always)]
fn has_metadata(entry: &Entry<'_>) -> bool {
    entry.change.edit.metadata != Metadata::default()
}

#[inline(always)]
fn has_kind(entry: &Entry<'_>) -> bool {
    !matches!(entry.kind, EntryKind::Plain)
}

/// Whether a change with no metadata is written by a few moves, with no call of another function.
#[inline(always)]
pub(super) fn is_short(key: &[u8], value: &[u8]) -> bool {
    (1..=SHORT_KEY_BYTES).contains(&key.len()) && value.len() <= SHORT_VALUE_BYTES
}

#[inline(always)]
fn flags_of(entry: &Entry<'_>) -> u8 {
    u8::from(has_metadata(entry)) * HAS_METADATA
        + u8::from(has_kind(entry)) * HAS_KIND
        + u8::from(entry.ends_transaction) * ENDS_TRANSACTION
}

#[inline(always)]
pub(crate) fn encoded_len(entry: &Entry<'_>) -> usize {
    let optional = usize::from(has_metadata(entry)) * METADATA_BYTES
        + usize::from(has_kind(entry)) * KIND_BYTES;
    HEADER_BYTES + optional + entry.key().len() + entry.change.value().len()
}

/// Passes the record to `write` in parts. The edit must have passed its size check.
#[inline(always)]
fn encode(entry: &Entry<'_>, mut write: impl FnMut(&[u8])) {
    let edit = &entry.change.edit;
    let op: u64 = match edit.op {
        Op::Put => 0,
        Op::Delete => 1,
        Op::Expire => 2,
    };
    let flags = flags_of(entry);
    let lengths = edit.value.len() as u64 | (edit.key.len() as u64) << 32;
    write(&entry.seqno().0.to_le_bytes());
    write(&(lengths | op << 48 | u64::from(flags) << 56).to_le_bytes());
    if has_metadata(entry) {
        let metadata = &edit.metadata;
        write(&metadata.cas.to_le_bytes());
        write(&metadata.revision.to_le_bytes());
        write(&metadata.collection.to_le_bytes());
        write(&metadata.flags.to_le_bytes());
        write(&metadata.expiry.to_le_bytes());
        write(&[metadata.datatype]);
    }
    if has_kind(entry) {
        let (tag, number) = entry.kind.to_code();
        write(&[tag]);
        write(&number.to_le_bytes());
    }
    write(edit.key);
    write(edit.value);
}

/// `record` must be [`encoded_len`] long.
#[inline(always)]
pub(super) fn encode_into(entry: &Entry<'_>, mut record: &mut [u8]) {
    encode(
        entry,
        #[inline(always)]
        |part| {
            let (target, rest) = std::mem::take(&mut record).split_at_mut(part.len());
            copy(part, target);
            record = rest;
        },
    );
}

/// Copies short parts with a few moves of fixed size, which may overlap. A call of `memcpy` would
/// cost more than the copy, and would make the caller save its registers.
#[inline(always)]
fn copy(from: &[u8], to: &mut [u8]) {
    #[inline(always)]
    fn ends<const N: usize>(from: &[u8], to: &mut [u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    let len = from.len();
    if len <= 32 {
        if len >= 16 {
            ends::<16>(from, to)
        } else if len >= 8 {
            ends::<8>(from, to)
        } else if len >= 4 {
            ends::<4>(from, to)
        } else if len >= 2 {
            ends::<2>(from, to)
        } else if len == 1 {
            to[0] = from[0]
        }
    } else if len <= 64 {
        ends::<32>(from, to)
    } else if len <= SHORT_VALUE_BYTES {
        ends::<64>(from, to)
    } else {
        to.copy_from_slice(from)
    }
}

#[inline]
pub(crate) fn append(entry: &Entry<'_>, bytes: &mut Vec<u8>) {
    encode(entry, |part| bytes.extend_from_slice(part));
}

#[inline]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}

pub(super) fn seqno_of(mut record: &[u8]) -> Seqno {
    Seqno(take(&mut record).map_or(0, u64::from_le_bytes))
}

/// Reads whole records from a run of bytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct RecordReader<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for RecordReader<'a> {
    type Item = Entry<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Entry<'a>> {
        let mut bytes = self.0;
        // Where a record starts depends on the one before, so the processor cannot prefetch by
        // itself. The prefetch stops at the end of the bytes, because the writer may be there.
        if let Some(ahead) =
            bytes.get(READ_DISTANCE_BYTES..READ_DISTANCE_BYTES + 2 * CACHE_LINE_BYTES)
        {
            prefetch::for_reading(ahead);
        }
        let header = u128::from_le_bytes(take(&mut bytes)?);
        let (seqno, fields) = (Seqno(header as u64), (header >> 64) as u64);
        let flags = (fields >> 56) as u8;
        let metadata = match flags & HAS_METADATA {
            0 => Metadata::default(),
            _ => Metadata {
                cas: u64::from_le_bytes(take(&mut bytes)?),
                revision: u64::from_le_bytes(take(&mut bytes)?),
                collection: u32::from_le_bytes(take(&mut bytes)?),
                flags: u32::from_le_bytes(take(&mut bytes)?),
                expiry: u32::from_le_bytes(take(&mut bytes)?),
                datatype: u8::from_le_bytes(take(&mut bytes)?),
            },
        };
        let kind = match flags & HAS_KIND {
            0 => EntryKind::Plain,
            _ => EntryKind::from_code(
                u8::from_le_bytes(take(&mut bytes)?),
                u64::from_le_bytes(take(&mut bytes)?),
            )?,
        };
        let op = match (fields >> 48) as u8 {
            0 => Op::Put,
            1 => Op::Delete,
            _ => Op::Expire,
        };
        let (key, bytes) = bytes.split_at_checked(usize::from((fields >> 32) as u16))?;
        let (value, bytes) = bytes.split_at_checked(fields as u32 as usize)?;
        self.0 = bytes;
        Some(Entry {
            change: Edit::new(op, key, value).with_metadata(metadata).at(seqno),
            kind,
            ends_transaction: flags & ENDS_TRANSACTION != 0,
        })
    }
}

impl FusedIterator for RecordReader<'_> {}

#[cfg(test)]
#[test]
fn a_part_of_any_length_is_copied_whole() {
    let from = Vec::from_iter(1..=200_u8);
    for len in 0..=from.len() {
        let mut to = vec![0; len];
        copy(&from[..len], &mut to);
        assert_eq!(to, from[..len]);
    }
}
