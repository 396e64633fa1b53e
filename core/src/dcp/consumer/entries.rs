//! Converts one DCP message to a log entry, for `snapshot_buffer`. The checks here are those that
//! need no stream state: sizes, datatypes and collection names.

use crate::change::{Edit, Entry, EntryKind, FIRST_COLLECTION, Metadata, Op, Seqno};
use crate::dcp::error::require;
use crate::dcp::features::Features;
use crate::dcp::wire::{
    Datatype, DcpDocument, MAX_INFLATED_BYTES, ManifestChange, Status, SystemEvent, value_parts,
};
use crate::engine_records::MAX_COLLECTION_NAME_BYTES;
use crate::store_api::Limits;

/// Returns an entry that only moves the high seqno.
pub(super) fn advance(seqno: Seqno) -> Entry<'static> {
    Entry::without_value(EntryKind::Advance, seqno, 0, &[])
}

#[inline]
pub(super) fn document_entry<'a>(
    document: DcpDocument<'a>,
    op: Op,
    kind: EntryKind,
    (features, limits): (Features, Limits),
    inflated: &mut Vec<u8>,
) -> Result<Entry<'a>, Status> {
    let DcpDocument {
        cas,
        revision,
        flags,
        expiry,
        collection,
        datatype,
        ..
    } = document;
    let metadata = Metadata {
        collection,
        cas,
        revision,
        flags,
        expiry,
        datatype: datatype.bits(),
    };
    let edit = Edit::new(op, document.key, document.value).with_metadata(metadata);
    limits.check(&edit).map_err(|_| Status::E2BIG)?;
    check_value(datatype, document.value, features, inflated)?;
    Ok(Entry::new(edit.at(document.seqno), kind))
}

/// Fails unless the connection allows `datatype`, and `value` has the form that it claims.
#[inline]
pub(super) fn check_value(
    datatype: Datatype,
    value: &[u8],
    features: Features,
    inflated: &mut Vec<u8>,
) -> Result<(), Status> {
    if datatype.intersects(Datatype::SNAPPY | Datatype::XATTR) {
        require(
            features.snappy || !datatype.contains(Datatype::SNAPPY),
            Status::EINVAL,
        )?;
        require(
            features.xattrs || !datatype.contains(Datatype::XATTR),
            Status::EINVAL,
        )?;
        value_parts(datatype, value, MAX_INFLATED_BYTES, inflated)
            .map_err(|error| error.status())?;
    }
    Ok(())
}

pub(super) fn event_entry<'a>(
    &SystemEvent { seqno, change }: &SystemEvent<'a>,
) -> Result<Entry<'a>, Status> {
    let (kind, collection, name) = match change {
        ManifestChange::BeginCollection {
            manifest_uid,
            collection,
            name,
            ..
        } => {
            let is_a_name = (1..=MAX_COLLECTION_NAME_BYTES).contains(&name.len())
                && str::from_utf8(name).is_ok();
            require(is_a_name, Status::EINVAL)?;
            (EntryKind::Created(manifest_uid), collection, name)
        }
        ManifestChange::EndCollection {
            manifest_uid,
            collection,
            ..
        } => (EntryKind::Dropped(manifest_uid), collection, &[][..]),
        // seqfeed has no scopes, and a scope's collections have events of their own.
        ManifestChange::CreateScope { .. } | ManifestChange::DropScope { .. } => {
            return Ok(advance(seqno));
        }
        ManifestChange::Raw(_) => return Err(Status::NOT_SUPPORTED),
    };
    require(collection >= FIRST_COLLECTION, Status::EINVAL)?;
    Ok(Entry::without_value(kind, seqno, collection, name))
}
