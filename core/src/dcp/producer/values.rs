//! Converts a stored value to the form that the peer has asked for: compressed or not, and with or
//! without its xattrs and body. `snapshots` calls it for each document. The log's bytes are shared
//! with other readers, so they are never changed in place.

use super::settings::PeerSettings;
use crate::change::{Edit, SupersededChanges};
use crate::dcp::wire::{Compressor, Datatype, MAX_INFLATED_BYTES, OpenFlags, value_parts};

/// The buffers that a producer reuses from batch to batch.
#[derive(Default)]
pub(super) struct EncodeBuffers {
    pub(super) superseded: SupersededChanges,
    inflated: Vec<u8>,
    deflated: Vec<u8>,
    /// The compressor is created on first use, because it allocates a table.
    compressor: Option<Box<Compressor>>,
}

impl EncodeBuffers {
    #[inline]
    pub(super) fn value_for<'a>(
        &'a mut self,
        edit: &Edit<'a>,
        settings: &PeerSettings,
    ) -> (Datatype, &'a [u8]) {
        let datatype = Datatype::from_bits_truncate(edit.metadata.datatype);
        let is_plain = !datatype.intersects(Datatype::SNAPPY | Datatype::XATTR);
        if is_plain && !settings.compress && !settings.omits_values() {
            return (datatype, edit.value);
        }
        self.transform(datatype, edit.value, settings)
    }

    fn transform<'a>(
        &'a mut self,
        stored: Datatype,
        value: &'a [u8],
        settings: &PeerSettings,
    ) -> (Datatype, &'a [u8]) {
        // A value that does not match its datatype is sent as raw bytes. Otherwise the peer would
        // refuse it, and the stream could never get past it.
        let (stored, (whole, body)) =
            match value_parts(stored, value, MAX_INFLATED_BYTES, &mut self.inflated) {
                Ok(parts) => (stored, parts),
                Err(_) => (Datatype::empty(), (value, value)),
            };
        let with_xattrs = settings.flags.contains(OpenFlags::INCLUDE_XATTRS);
        let xattr_bytes = whole.len() - body.len();
        let start = if with_xattrs { 0 } else { xattr_bytes };
        let end = if settings.omits_values() {
            xattr_bytes
        } else {
            whole.len()
        };
        if end - start == whole.len()
            && stored.contains(Datatype::SNAPPY)
            && settings.features.snappy
        {
            return (stored, value);
        }

        let mut datatype = stored - Datatype::SNAPPY;
        if !with_xattrs {
            datatype -= Datatype::XATTR;
        }
        if settings.flags.contains(OpenFlags::NO_VALUE) {
            datatype -= Datatype::JSON;
        }
        let plain = &whole[start..end];
        if settings.compress
            && let Ok(smaller) = self
                .compressor
                .get_or_insert_default()
                .compress(plain, &mut self.deflated)
            && smaller.len() < plain.len()
        {
            return (datatype | Datatype::SNAPPY, smaller);
        }
        (datatype, plain)
    }
}
