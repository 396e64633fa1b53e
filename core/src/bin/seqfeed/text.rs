//! Reads text, mostly by lines, for `jsonl` and for `--password-file`.
//!
//! The input is UTF-8, or UTF-16 with a byte-order mark, and its lines end with LF or CRLF. Other
//! input is refused with its likely cause: no encoding is guessed, and no character is replaced.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "it has a zero byte, so the file may be UTF-16 with no byte-order mark, UTF-32 or compressed; save it as plain UTF-8"
    )]
    ZeroByte,
    #[error("it is not valid UTF-8, so the file may be Latin-1 or compressed; save it as UTF-8")]
    NotUtf8,
    #[error("it is not valid UTF-16, or has U+FFFD, which marks damage; save the file as UTF-8")]
    NotUtf16,
    #[error("it has a CR with no LF after it; save the file with LF or CRLF line endings")]
    LoneCarriageReturn,
    #[error("it is longer than {0} bytes")]
    TooLong(usize),
}

pub struct LineReader<R> {
    input: BufReader<DecodeReaderBytes<BufReader<R>, Vec<u8>>>,
    /// The limit on a line's length as UTF-8, without its ending.
    limit_bytes: usize,
    /// The decoder replaces bad UTF-16 with U+FFFD and does not report that, so the character is
    /// refused. UTF-8 is passed through, so there it is the user's own, and `tail` may print it.
    refuses_replacement: bool,
    /// The start of the next line, if it has been looked at.
    peeked: Vec<u8>,
}

impl<R: Read> LineReader<R> {
    pub fn new(input: R, limit_bytes: usize) -> io::Result<Self> {
        let mut input = BufReader::new(input);
        // These two bytes never occur in UTF-8.
        let refuses_replacement = matches!(input.fill_buf()?, [0xfe | 0xff, ..]);
        let decoded = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(input);
        Ok(Self {
            input: BufReader::with_capacity(256 << 10, decoded),
            limit_bytes,
            refuses_replacement,
            peeked: Vec::new(),
        })
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// Returns the input as UTF-8 that has not been [checked](Self::check). No line may have been
    /// [peeked](Self::peek_line) at.
    pub fn unchecked(&mut self) -> &mut impl BufRead {
        &mut self.input
    }

    /// Returns the first bytes of the next line, unchecked. [`next_line`](Self::next_line) still returns all of it.
    pub fn peek_line(&mut self) -> io::Result<&[u8]> {
        if self.peeked.is_empty() {
            let mut bounded = (&mut self.input).take(self.limit_bytes.min(4096) as u64);
            bounded.read_until(b'\n', &mut self.peeked)?;
        }
        Ok(&self.peeked)
    }

    /// Returns the next line without its ending, or `None` at the end of the input.
    pub fn next_line(&mut self) -> Result<Option<String>, TextError> {
        let mut bytes = std::mem::take(&mut self.peeked);
        if !bytes.ends_with(b"\n") {
            let room = self.limit_bytes + "\r\n".len() - bytes.len();
            ((&mut self.input).take(room as u64)).read_until(b'\n', &mut bytes)?;
        }
        if bytes.is_empty() {
            return Ok(None);
        }
        while bytes.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
        match self.check(&bytes) {
            Ok(_) | Err(TextError::TooLong(_)) if bytes.contains(&b'\r') => {
                Err(TextError::LoneCarriageReturn)
            }
            // Any line may start with a byte-order mark, since files may have been concatenated.
            line => Ok(Some(line?.trim_start_matches('\u{feff}').to_owned())),
        }
    }

    /// Returns `bytes` as text, unless they could be misread or are over the limit.
    pub fn check<'a>(&self, bytes: &'a [u8]) -> Result<&'a str, TextError> {
        match str::from_utf8(bytes) {
            _ if bytes.contains(&0) => Err(TextError::ZeroByte),
            // The bound may have cut the last character, which is not the file's fault.
            Err(error) if error.error_len().is_some() => Err(TextError::NotUtf8),
            _ if bytes.len() > self.limit_bytes => Err(TextError::TooLong(self.limit_bytes)),
            Err(_) => Err(TextError::NotUtf8),
            Ok(text) if self.refuses_replacement && text.contains('\u{fffd}') => {
                Err(TextError::NotUtf16)
            }
            Ok(text) => Ok(text),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Result<Vec<String>, TextError> {
        let mut lines = LineReader::new(bytes, 8)?;
        std::iter::from_fn(|| lines.next_line().transpose()).collect()
    }

    /// Returns `text` as UTF-8, and with a byte-order mark as UTF-8, UTF-16LE and UTF-16BE.
    fn encodings(text: &str) -> [Vec<u8>; 4] {
        let marked = format!("\u{feff}{text}");
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
        let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
        [text.into(), marked.into(), little, big]
    }

    #[test]
    fn every_way_of_saving_gives_the_same_lines() {
        // U+010A has a line feed for one of its bytes. The first line is as long as the limit.
        let expected = ["{23456é", "", "\u{10a}😀", "z"];
        for (ending, last) in [("\n", ""), ("\n", "\n"), ("\r\n", ""), ("\r\n", "\r\n")] {
            for bytes in encodings(&(expected.join(ending) + last)) {
                assert_eq!(lines(&bytes).unwrap(), expected, "{bytes:?}");
            }
        }
        for bytes in encodings("") {
            assert_eq!(lines(&bytes).unwrap(), [""; 0]);
        }
        let concatenated = "\u{feff}a\n\u{feff}\u{fffd}".as_bytes();
        assert_eq!(lines(concatenated).unwrap(), ["a", "\u{fffd}"]);
    }

    #[test]
    fn text_that_could_be_misread_is_refused_with_its_cause() {
        let cases: [(&[u8], &str); 14] = [
            (b"{\0}\0\n\0", "UTF-16 with no byte-order mark"),
            (b"\0{\0}\0\n", "UTF-16 with no byte-order mark"),
            (b"\xff\xfe\0\0{\0\0\0", "UTF-32"),
            (b"\0\0\xfe\xff\0\0\0{", "UTF-32"),
            (b"{caf\xe9}", "Latin-1"),
            (b"caf\xe9\n", "Latin-1"),
            (b"\xef\xbb\xbf{caf\xe9}", "not valid UTF-8"),
            (b"\x1f\x8b\x08\0", "compressed"),
            (b"\x1f\x8b\x08\x08\n", "compressed"),
            (b"{1}\r{2}\r{3}\r", "LF or CRLF"),
            // These have a lone surrogate, a cut pair of surrogates and a cut last byte.
            (b"\xff\xfe{\0\0\xd8}\0", "not valid UTF-16"),
            (b"\xfe\xff\0{\xdc\0\0}", "not valid UTF-16"),
            (b"\xff\xfe{\0}\0\0\xd8", "not valid UTF-16"),
            (b"\xff\xfe{\0}\0\n", "not valid UTF-16"),
        ];
        for (bytes, cause) in cases {
            let message = lines(bytes).unwrap_err().to_string();
            assert!(message.contains(cause), "{bytes:?}: {message}");
        }
    }

    #[test]
    fn the_limit_is_on_a_lines_utf8() {
        for bytes in ["{234567é\n", "{23456789é"].map(encodings).concat() {
            assert!(matches!(lines(&bytes), Err(TextError::TooLong(8))));
        }
    }
}
