//! The stored form of the engine records, as `Update::records` and `View::records` carry it.
//!
//! The progress is under key zero, and each open prepare and collection event is under its seqno. A
//! fallback commit takes the place of its prepare.

use std::collections::BTreeMap;

use super::{EngineRecords, PartitionProgress, RecordDelta};
use crate::change::{Edit, Entry, EntryKind, Metadata, Op, OwnedEntry, Seqno};
use crate::encoding::envelope::{self, EnvelopeKind};
use crate::encoding::{DecodeError, Fields, put_bytes};
use crate::store_api::{BoxError, View};
use crate::sync::Arc;

const PROGRESS_KEY: u64 = 0;

impl EngineRecords {
    pub(crate) fn read(view: &mut dyn View) -> Result<Self, BoxError> {
        let (mut engine_records, high) = (Self::default(), view.high_seqno());
        for (key, bytes) in view.records()? {
            if key == PROGRESS_KEY {
                engine_records.progress =
                    envelope::unwrap_versioned(EnvelopeKind::Progress, &bytes, decode_progress)?;
            } else {
                let entry =
                    envelope::unwrap(EnvelopeKind::Entry, &bytes, |f| decode_entry(Seqno(key), f))?;
                engine_records.add(Arc::new(entry));
            }
            if key > high.0 {
                return Err(DecodeError::Damaged("a record is above the high seqno").into());
            }
        }
        if let Some((start, end)) = engine_records.progress.partial
            && !(start..end).contains(&high)
        {
            return Err(DecodeError::Damaged("the high seqno is outside its snapshot").into());
        }
        engine_records.deltas.clear();
        Ok(engine_records)
    }

    /// The prepare that a record has, if it is one.
    pub(crate) fn prepare_in(key: u64, record: &[u8]) -> Option<OwnedEntry> {
        let entry = envelope::unwrap(EnvelopeKind::Entry, record, |f| decode_entry(Seqno(key), f));
        (entry.ok()).filter(|entry| matches!(entry.kind(), EntryKind::Prepare(..)))
    }

    /// Returns the records to set or remove for `deltas`, and the progress if it is not `before`.
    pub(crate) fn records(
        &self,
        deltas: &[RecordDelta],
        before: PartitionProgress,
    ) -> Vec<(u64, Option<Vec<u8>>)> {
        // Only a key's last delta counts, so a store may apply the records in any order.
        let entries = BTreeMap::from_iter(deltas.iter().map(|delta| match delta {
            RecordDelta::Added(entry) => (entry.seqno().0, Some(encode_entry(&entry.entry()))),
            RecordDelta::Removed(entry) => (entry.seqno().0, None),
        }));
        let progress = (self.progress != before)
            .then(|| (PROGRESS_KEY, Some(encode_progress(&self.progress))));
        entries.into_iter().chain(progress).collect()
    }
}

fn encode_progress(progress: &PartitionProgress) -> Vec<u8> {
    let (start, end) = progress.partial.unwrap_or_default();
    let seqnos = [
        start,
        end,
        progress.high_prepared,
        progress.high_completed,
        progress.purged,
        progress.high_committed,
    ];
    envelope::wrap(EnvelopeKind::Progress, |bytes| {
        bytes.extend(seqnos.iter().flat_map(|seqno| seqno.0.to_be_bytes()));
    })
}

fn decode_progress(format: u8, fields: &mut Fields<'_>) -> Result<PartitionProgress, DecodeError> {
    let mut seqno = || fields.seqno();
    let partial = Some((seqno()?, seqno()?)).filter(|&(_, end)| end > Seqno::ZERO);
    let (high_prepared, high_completed, purged) = (seqno()?, seqno()?, seqno()?);
    Ok(PartitionProgress {
        partial,
        high_prepared,
        high_completed,
        // Format 1 does not tell commits from aborts.
        high_committed: if format == 1 {
            high_completed
        } else {
            seqno()?
        },
        purged,
    })
}

fn encode_entry(entry: &Entry<'_>) -> Vec<u8> {
    let (edit, metadata) = (entry.change.edit, entry.change.metadata());
    let (tag, number) = entry.kind.to_code();
    envelope::wrap(EnvelopeKind::Entry, |bytes| {
        bytes.extend([tag, edit.op.is_tombstone().into(), metadata.datatype]);
        for field in [number, metadata.cas, metadata.revision] {
            bytes.extend(field.to_be_bytes());
        }
        for field in [metadata.collection, metadata.flags, metadata.expiry] {
            bytes.extend(field.to_be_bytes());
        }
        put_bytes(bytes, edit.key);
        put_bytes(bytes, edit.value);
    })
}

fn decode_entry(seqno: Seqno, fields: &mut Fields<'_>) -> Result<OwnedEntry, DecodeError> {
    let (tag, deleted, datatype) = (fields.u8()?, fields.u8()? != 0, fields.u8()?);
    let kind = EntryKind::from_code(tag, fields.u64()?);
    let metadata = Metadata {
        cas: fields.u64()?,
        revision: fields.u64()?,
        collection: fields.u32()?,
        flags: fields.u32()?,
        expiry: fields.u32()?,
        datatype,
    };
    let op = if deleted { Op::Delete } else { Op::Put };
    let edit = Edit::new(op, fields.bytes()?, fields.bytes()?).with_metadata(metadata);
    match (kind, edit.check_size()) {
        (
            Some(
                kind @ (EntryKind::Prepare(..)
                | EntryKind::Commit(..)
                | EntryKind::Created(_)
                | EntryKind::Dropped(_)),
            ),
            Ok(()),
        ) => Ok(OwnedEntry::new(&Entry::new(edit.at(seqno), kind))),
        _ => Err(DecodeError::Damaged("the engine keeps no such entry")),
    }
}
