//! The layout of a change in memory, in segments and backfill chunks alike. It is never stored.
//!
//! ```text
//! seqno:u64  value_len:u32  key_len:u16  op:u8  flags:u8  [metadata]  key  value
//! ```

use std::iter::FusedIterator;

use crate::change::{Change, Edit, Metadata, Op, Seqno};

pub(super) const HEADER_BYTES: usize = 16;
const METADATA_BYTES: usize = 29;
pub(super) const FLAGS_OFFSET: usize = 15;

const HAS_METADATA: u8 = 1;
/// Set on the last record of a transaction.
pub(super) const ENDS_TRANSACTION: u8 = 2;

#[inline]
fn has_metadata(edit: &Edit<'_>) -> bool {
    edit.metadata != Metadata::default()
}

#[inline]
pub(crate) fn encoded_len(edit: &Edit<'_>) -> usize {
    let metadata = usize::from(has_metadata(edit)) * METADATA_BYTES;
    HEADER_BYTES + metadata + edit.key.len() + edit.value.len()
}

/// Passes the record to `write` in parts. The edit must have passed its size check.
#[inline(always)]
fn encode(change: &Change<'_>, mut write: impl FnMut(&[u8])) {
    let edit = &change.edit;
    let op: u64 = match edit.op {
        Op::Put => 0,
        Op::Delete => 1,
        Op::Expire => 2,
    };
    let flags = u64::from(has_metadata(edit)) * u64::from(HAS_METADATA);
    let lengths = edit.value.len() as u64 | (edit.key.len() as u64) << 32;
    write(&change.seqno.0.to_le_bytes());
    write(&(lengths | op << 48 | flags << 56).to_le_bytes());
    if has_metadata(edit) {
        let metadata = &edit.metadata;
        write(&metadata.cas.to_le_bytes());
        write(&metadata.revision.to_le_bytes());
        write(&metadata.collection.to_le_bytes());
        write(&metadata.flags.to_le_bytes());
        write(&metadata.expiry.to_le_bytes());
        write(&[metadata.datatype]);
    }
    write(edit.key);
    write(edit.value);
}

/// `record` must be [`encoded_len`] long.
#[inline(always)]
pub(super) fn encode_into(change: &Change<'_>, mut record: &mut [u8]) {
    encode(change, |part| {
        let (target, rest) = std::mem::take(&mut record).split_at_mut(part.len());
        target.copy_from_slice(part);
        record = rest;
    });
}

#[inline]
pub(crate) fn append(change: &Change<'_>, bytes: &mut Vec<u8>) {
    encode(change, |part| bytes.extend_from_slice(part));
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

pub(crate) struct Record<'a> {
    pub(crate) change: Change<'a>,
    pub(super) ends_transaction: bool,
}

/// Reads whole records from a run of bytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Reader<'a> {
    type Item = Record<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Record<'a>> {
        let mut bytes = self.0;
        let header = u128::from_le_bytes(take(&mut bytes)?);
        let (seqno, shape) = (Seqno(header as u64), (header >> 64) as u64);
        let flags = (shape >> 56) as u8;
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
        let op = match (shape >> 48) as u8 {
            0 => Op::Put,
            1 => Op::Delete,
            _ => Op::Expire,
        };
        let (key, bytes) = bytes.split_at_checked(usize::from((shape >> 32) as u16))?;
        let (value, bytes) = bytes.split_at_checked(shape as u32 as usize)?;
        self.0 = bytes;
        Some(Record {
            change: Edit::new(op, key, value).with_metadata(metadata).at(seqno),
            ends_transaction: flags & ENDS_TRANSACTION != 0,
        })
    }
}

impl FusedIterator for Reader<'_> {}
