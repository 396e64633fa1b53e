//! The envelope around every value that the engine saves: positions, states, records and reports.
//!
//! An envelope has a byte for the kind, a byte for the format version, big-endian fields, and a
//! CRC-32 of all those. No version changes this, so damage can be told from a newer format.

use super::{DecodeError, FieldError, Fields, VERSION};

#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum EnvelopeKind {
    Position = b'P',
    Positions = b'S',
    PartitionState = b'E',
    Progress = b'G',
    Entry = b'N',
    Report = b'R',
    Subscriber = b'U',
    #[cfg(any(feature = "internals", feature = "net"))]
    ClusterMap = b'M',
}

/// Returns an envelope around the fields that `fill` appends.
pub(crate) fn wrap(kind: EnvelopeKind, fill: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    bytes.extend([kind as u8, VERSION]);
    fill(&mut bytes);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

/// As [`unwrap_versioned`], for a kind that has the same fields in every format.
pub(crate) fn unwrap<T>(
    kind: EnvelopeKind,
    bytes: &[u8],
    parse: impl FnOnce(&mut Fields<'_>) -> Result<T, DecodeError>,
) -> Result<T, DecodeError> {
    unwrap_versioned(kind, bytes, |_, fields| parse(fields))
}

/// Checks the envelope, and calls `parse` with its format version. `parse` must read every field.
pub(crate) fn unwrap_versioned<T>(
    kind: EnvelopeKind,
    bytes: &[u8],
    parse: impl FnOnce(u8, &mut Fields<'_>) -> Result<T, DecodeError>,
) -> Result<T, DecodeError> {
    let (body, checksum) = bytes.split_last_chunk().ok_or(DecodeError::TOO_SHORT)?;
    if crc32fast::hash(body) != u32::from_be_bytes(*checksum) {
        return Err(DecodeError::Damaged("the checksum does not match"));
    }
    let mut fields = Fields::new(body);
    if fields.u8()? != kind as u8 {
        return Err(DecodeError::Damaged("they hold another kind of value"));
    }
    let version = match fields.u8()? {
        known @ 1..=VERSION => known,
        0 => return Err(DecodeError::Damaged("there is no format 0")),
        newer => return Err(DecodeError::NewerFormat(newer)),
    };
    let value = parse(version, &mut fields)?;
    if !fields.is_empty() {
        return Err(DecodeError::TOO_LONG);
    }
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parser_is_told_the_format_that_was_read() {
        let read = |version: u8| {
            let mut bytes = vec![EnvelopeKind::Progress as u8, version, 7];
            bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
            unwrap_versioned(EnvelopeKind::Progress, &bytes, |version, fields| {
                Ok((version, fields.u8()?))
            })
        };
        assert_eq!(read(0), Err(DecodeError::Damaged("there is no format 0")));
        assert_eq!([read(1), read(2)], [Ok((1, 7)), Ok((2, 7))]);
        assert_eq!(read(3), Err(DecodeError::NewerFormat(3)));
    }
}
