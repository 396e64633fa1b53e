//! Lines of text, however they were saved: UTF-8 or UTF-16, with or without a byte-order mark,
//! ended by LF, CRLF or CR. Nothing is guessed at or replaced.

use std::io::{self, BufRead, Chain, Cursor, Read};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Encoding {
    Utf8,
    Utf16(Endian),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Endian {
    Little,
    Big,
}

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    #[error("{0}")]
    Io(io::Error),
    #[error("it is not valid {0}; save the file as UTF-8")]
    Invalid(&'static str),
    #[error("the file is {0}; save it as plain UTF-8")]
    Unsupported(&'static str),
    #[error("it is longer than {0} bytes")]
    TooLong(usize),
}

impl From<io::Error> for TextError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub struct Lines<R> {
    input: Chain<Cursor<Vec<u8>>, R>,
    encoding: Encoding,
    limit_bytes: usize,
    /// The last line ended with CR, so an LF that comes next ends nothing.
    after_cr: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(mut input: R, limit_bytes: usize) -> Result<Self, TextError> {
        let mut start = Vec::new();
        input.by_ref().take(4).read_to_end(&mut start)?;
        // JSON starts with an ASCII character, so its zero bytes tell the encodings apart.
        let encoding = match start[..] {
            [0xff, 0xfe, 0, 0] | [0, 0, 0xfe, 0xff] | [_, 0, 0, 0] | [0, 0, 0, _] => {
                return Err(TextError::Unsupported("UTF-32, or not text"));
            }
            [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4] => {
                return Err(TextError::Unsupported("compressed"));
            }
            [0xff, 0xfe, ..] | [_, 0, ..] => Encoding::Utf16(Endian::Little),
            [0xfe, 0xff, ..] | [0, ..] => Encoding::Utf16(Endian::Big),
            _ => Encoding::Utf8,
        };
        Ok(Self {
            input: Cursor::new(start).chain(input),
            encoding,
            limit_bytes,
            after_cr: false,
        })
    }

    /// The next line, without its ending or a leading byte-order mark.
    pub fn next_line(&mut self) -> Result<Option<String>, TextError> {
        loop {
            let (mut line, ending) = match self.encoding {
                Encoding::Utf8 => self.utf8_line()?,
                Encoding::Utf16(endian) => self.utf16_line(endian)?,
            };
            let after_cr = std::mem::replace(&mut self.after_cr, ending == Some(b'\r'));
            match ending {
                None if line.is_empty() => return Ok(None),
                Some(b'\n') if line.is_empty() && after_cr => continue,
                _ => {}
            }
            // On any line, since files that each had one may have been joined.
            if line.starts_with('\u{feff}') {
                line.remove(0);
            }
            return Ok(Some(line));
        }
    }

    fn utf8_line(&mut self) -> Result<(String, Option<u8>), TextError> {
        let mut bytes = Vec::new();
        let ending = loop {
            let available = self.input.fill_buf()?;
            let end = available
                .iter()
                .position(|byte| matches!(byte, b'\n' | b'\r'));
            let (taken, ending) = (end.unwrap_or(available.len()), end.map(|at| available[at]));
            if bytes.len() + taken > self.limit_bytes {
                return Err(TextError::TooLong(self.limit_bytes));
            }
            bytes.extend_from_slice(&available[..taken]);
            self.input.consume(taken + usize::from(ending.is_some()));
            if ending.is_some() || taken == 0 {
                break ending;
            }
        };
        let line = String::from_utf8(bytes).map_err(|_| TextError::Invalid("UTF-8"))?;
        Ok((line, ending))
    }

    fn utf16_line(&mut self, endian: Endian) -> Result<(String, Option<u8>), TextError> {
        let mut units = Vec::new();
        let ending = loop {
            if self.input.fill_buf()?.is_empty() {
                break None;
            }
            let mut pair = [0; 2];
            self.input
                .read_exact(&mut pair)
                .map_err(|error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => TextError::Invalid("UTF-16"),
                    _ => error.into(),
                })?;
            let unit = match endian {
                Endian::Little => u16::from_le_bytes(pair),
                Endian::Big => u16::from_be_bytes(pair),
            };
            match u8::try_from(unit) {
                Ok(ending @ (b'\n' | b'\r')) => break Some(ending),
                _ if units.len() == self.limit_bytes => {
                    return Err(TextError::TooLong(self.limit_bytes));
                }
                _ => units.push(unit),
            }
        };
        let line = String::from_utf16(&units).map_err(|_| TextError::Invalid("UTF-16"))?;
        if line.len() > self.limit_bytes {
            return Err(TextError::TooLong(self.limit_bytes));
        }
        Ok((line, ending))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A buffer of one byte splits every character and every line ending.
    fn lines(bytes: &[u8]) -> Result<Vec<String>, TextError> {
        let mut lines = Lines::new(io::BufReader::with_capacity(1, bytes), 8)?;
        std::iter::from_fn(|| lines.next_line().transpose()).collect()
    }

    fn encodings(text: &str) -> [Vec<u8>; 3] {
        let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
        [
            text.into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ]
    }

    #[test]
    fn every_way_of_saving_gives_the_same_lines() {
        // U+010A has a line feed for one of its bytes.
        let expected = ["{é}", "", "\u{10a}😀", "z"];
        for ending in ["\n", "\r\n", "\r"] {
            for (mark, last) in [
                ("", ""),
                ("\u{feff}", ""),
                ("", ending),
                ("\u{feff}", ending),
            ] {
                for bytes in encodings(&format!("{mark}{}{last}", expected.join(ending))) {
                    assert_eq!(lines(&bytes).unwrap(), expected, "{bytes:?}");
                }
            }
        }
        assert_eq!(lines(b"").unwrap(), [""; 0]);
    }

    #[test]
    fn text_that_would_have_to_be_guessed_at_is_refused() {
        assert!(matches!(
            lines(b"{caf\xe9}"),
            Err(TextError::Invalid("UTF-8"))
        ));
        assert!(matches!(
            lines(b"{\0\0\xd8}\0"),
            Err(TextError::Invalid("UTF-16"))
        ));
        assert!(matches!(
            lines(b"{\0}\0x"),
            Err(TextError::Invalid("UTF-16"))
        ));
        assert!(matches!(
            lines(b"\xff\xfe\0\0{\0\0\0"),
            Err(TextError::Unsupported(_))
        ));
    }

    #[test]
    fn the_limit_is_on_a_lines_utf8() {
        for bytes in encodings("{23456é") {
            assert!(lines(&bytes).is_ok());
        }
        for bytes in [encodings("{234567é"), encodings("{23456789")].concat() {
            assert!(matches!(lines(&bytes), Err(TextError::TooLong(8))));
        }
    }
}
