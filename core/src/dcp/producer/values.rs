//! A value in the form that one peer has asked for. Only the producer's own copy is ever changed.

use super::settings::Settings;
use crate::change::{Edit, SupersededChanges};
use crate::dcp::wire::{Compressor, Datatype, MAX_INFLATED_BYTES, OpenFlags, value_parts};

#[derive(Default)]
pub(super) struct Scratch {
    pub(super) superseded: SupersededChanges,
    inflated: Vec<u8>,
    deflated: Vec<u8>,
    /// Made on first use: it has a table of its own.
    compressor: Option<Box<Compressor>>,
}

impl Scratch {
    #[inline]
    pub(super) fn value_for<'a>(
        &'a mut self,
        edit: &Edit<'a>,
        settings: &Settings,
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
        settings: &Settings,
    ) -> (Datatype, &'a [u8]) {
        // A value that is not what its host said goes as raw bytes. The peer would refuse it else,
        // and the stream could never get past it.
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
