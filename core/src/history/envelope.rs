//! The wrapping of all that the engine hands out for safe keeping.
//!
//! One byte for the kind, one for the format version, big-endian fields, and a CRC-32 of all that.
//! Every version keeps this wrapping, so damage can be told from a newer format.

/// The format that is written. Every earlier one is still read.
const VERSION: u8 = 2;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Kind {
    Position = b'P',
    Positions = b'S',
    PartitionState = b'E',
    Progress = b'G',
    Entry = b'N',
    Report = b'R',
}

/// Saved bytes could not be read back.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The bytes are not as seqfeed wrote them.
    #[error("the saved bytes are damaged: {0}")]
    Damaged(&'static str),
    /// A later release wrote them, in the format version given.
    #[error(
        "the saved bytes have format {0}, and this release reads up to {VERSION}; upgrade seqfeed"
    )]
    NewerFormat(u8),
}

pub(crate) fn seal(kind: Kind, fill: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    bytes.extend([kind as u8, VERSION]);
    fill(&mut bytes);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

/// Appends a field of any length up to 4 GiB, after that length.
pub(crate) fn put_bytes(bytes: &mut Vec<u8>, field: &[u8]) {
    bytes.extend((field.len() as u32).to_be_bytes());
    bytes.extend_from_slice(field);
}

/// As [`open_versioned`], for a kind that has the same fields in every format.
pub(crate) fn open<T>(
    kind: Kind,
    bytes: &[u8],
    parse: impl FnOnce(&mut Fields<'_>) -> Result<T, DecodeError>,
) -> Result<T, DecodeError> {
    open_versioned(kind, bytes, |_, fields| parse(fields))
}

/// Checks the wrapping, and that `parse` uses up the fields. It is told which format they have.
pub(crate) fn open_versioned<T>(
    kind: Kind,
    bytes: &[u8],
    parse: impl FnOnce(u8, &mut Fields<'_>) -> Result<T, DecodeError>,
) -> Result<T, DecodeError> {
    let (body, checksum) = bytes.split_last_chunk().ok_or(TOO_SHORT)?;
    if crc32fast::hash(body) != u32::from_be_bytes(*checksum) {
        return Err(DecodeError::Damaged("the checksum does not match"));
    }
    let mut fields = Fields(body);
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
        return Err(DecodeError::Damaged("they are too long"));
    }
    Ok(value)
}

const TOO_SHORT: DecodeError = DecodeError::Damaged("they are too short");

pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl<'a> Fields<'a> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn u8(&mut self) -> Result<u8, DecodeError> {
        self.take().map(u8::from_be_bytes)
    }

    pub(crate) fn u16(&mut self) -> Result<u16, DecodeError> {
        self.take().map(u16::from_be_bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, DecodeError> {
        self.take().map(u32::from_be_bytes)
    }

    /// What [`put_bytes`] wrote.
    pub(crate) fn bytes(&mut self) -> Result<&'a [u8], DecodeError> {
        let len = self.u32()? as usize;
        self.0.split_off(..len).ok_or(TOO_SHORT)
    }

    /// Text written with [`put_bytes`]. `None` if it is empty.
    pub(crate) fn name(&mut self) -> Result<Option<&'a str>, DecodeError> {
        let name = str::from_utf8(self.bytes()?)
            .map_err(|_| DecodeError::Damaged("a name is not UTF-8"))?;
        Ok(Some(name).filter(|name| !name.is_empty()))
    }

    pub(crate) fn u64(&mut self) -> Result<u64, DecodeError> {
        self.take().map(u64::from_be_bytes)
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (field, rest) = self.0.split_first_chunk().ok_or(TOO_SHORT)?;
        self.0 = rest;
        Ok(*field)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parser_is_told_the_format_that_was_read() {
        let read = |version: u8| {
            let mut bytes = vec![Kind::Progress as u8, version, 7];
            bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
            open_versioned(Kind::Progress, &bytes, |version, fields| {
                Ok((version, fields.u8()?))
            })
        };
        assert_eq!(read(0), Err(DecodeError::Damaged("there is no format 0")));
        assert_eq!([read(1), read(2)], [Ok((1, 7)), Ok((2, 7))]);
        assert_eq!(read(3), Err(DecodeError::NewerFormat(3)));
    }
}
