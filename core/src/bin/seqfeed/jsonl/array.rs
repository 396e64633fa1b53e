//! Splits a JSON array into its elements while it is read, so that only one is in memory at a time.
//!
//! This only finds where an element ends. Whether it is valid JSON is for the caller to find out.

use std::io::{self, BufRead, Read};

use super::{JsonLineError, Place, not_an_object};
use crate::text::{LineReader, TextError};

/// What the next byte that is not white space may be.
#[derive(Clone, Copy)]
enum Expected {
    /// Another array may follow the first, as from a tool that prints one for each page.
    ArrayOrEnd,
    ElementOrClose,
    Element,
    CommaOrClose,
}

pub struct ArraySplitter {
    expected: Expected,
    /// The line of the next byte.
    line: u64,
    /// How many elements have been returned.
    count: u64,
    /// Where the last element, or the last error, starts.
    pub place: Place,
}

impl ArraySplitter {
    /// The input's next byte is on `line`.
    pub fn new(line: u64) -> Self {
        Self {
            expected: Expected::ArrayOrEnd,
            line,
            count: 0,
            place: Place::default(),
        }
    }

    /// Returns the next element as it was written, or `None` at the end of the input.
    pub fn next(
        &mut self,
        text: &mut LineReader<impl Read>,
    ) -> Result<Option<String>, JsonLineError> {
        use Expected::{ArrayOrEnd, CommaOrClose, Element, ElementOrClose};
        loop {
            let byte = skip_white_space(text.unchecked(), &mut self.line);
            let is_inside = !matches!(self.expected, ArrayOrEnd);
            self.place = Place {
                line: self.line,
                element: is_inside.then_some(self.count + 1),
            };
            self.expected = match (self.expected, byte.map_err(TextError::Io)?) {
                (ArrayOrEnd, None) => return Ok(None),
                (_, None) => return Err(JsonLineError::UnfinishedArray),
                (_, Some(0)) => return Err(TextError::ZeroByte.into()),
                (ArrayOrEnd, Some(b'[')) => ElementOrClose,
                (ElementOrClose | CommaOrClose, Some(b']')) => ArrayOrEnd,
                (CommaOrClose, Some(b',')) => Element,
                (ElementOrClose | Element, Some(b'{')) => return self.read_object(text).map(Some),
                (Element, Some(b']')) => return Err(JsonLineError::TrailingComma),
                (ElementOrClose | Element, first) => return Err(not_an_object(first)),
                (CommaOrClose, _) => return Err(JsonLineError::MissingComma),
                (ArrayOrEnd, _) => return Err(JsonLineError::AfterArray),
            };
            text.unchecked().consume(1);
        }
    }

    /// Reads up to the bracket that closes the object. It stops sooner at the end of the input, past
    /// the limit, or in a string that runs over a line's end.
    fn read_object(&mut self, text: &mut LineReader<impl Read>) -> Result<String, JsonLineError> {
        let (mut bytes, mut strings, mut depth) = (Vec::new(), Strings::default(), 0_usize);
        let mut is_last = |byte: u8| {
            match (strings.contains(byte), byte) {
                (true, _) => return byte == b'\n',
                (false, b'{' | b'[') => depth += 1,
                (false, b'}' | b']') => depth -= 1,
                _ => {}
            }
            depth == 0
        };
        while bytes.len() <= text.limit_bytes() {
            let input = text.unchecked();
            let buffer = input.fill_buf().map_err(TextError::Io)?;
            let last = buffer.iter().position(|&byte| is_last(byte));
            let length = last.map_or(buffer.len(), |last| last + 1);
            bytes.extend_from_slice(&buffer[..length]);
            input.consume(length);
            if last.is_some() || length == 0 {
                break;
            }
        }
        self.line += count_lines(&bytes);
        (self.count, self.expected) = (self.count + 1, Expected::CommaOrClose);
        Ok(text.check(&bytes)?.to_owned())
    }
}

/// Follows JSON byte by byte, to tell its strings from the rest.
#[derive(Default)]
struct Strings {
    is_inside: bool,
    is_escaped: bool,
}

impl Strings {
    /// Whether `byte`, which is the next one, belongs to a string.
    fn contains(&mut self, byte: u8) -> bool {
        let was_inside = self.is_inside;
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' => self.is_escaped = was_inside,
            b'"' => self.is_inside = !was_inside,
            _ => {}
        }
        was_inside || self.is_inside
    }
}

fn is_white_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

/// Returns the next byte that is not white space, and leaves it unread. Adds the lines passed to `line`.
pub fn skip_white_space(input: &mut impl BufRead, line: &mut u64) -> io::Result<Option<u8>> {
    loop {
        let buffer = input.fill_buf()?;
        let length = (buffer.iter().take_while(|&&byte| is_white_space(byte))).count();
        let next = buffer.get(length).copied();
        *line += count_lines(&buffer[..length]);
        input.consume(length);
        if next.is_some() || length == 0 {
            return Ok(next);
        }
    }
}

/// Returns valid JSON without the white space between its tokens.
pub fn minify(json: &str) -> String {
    let (mut strings, mut minified) = (Strings::default(), json.to_owned());
    // A character beyond ASCII can only be in a string, where it changes nothing.
    minified.retain(|c| {
        let byte = u8::try_from(c).unwrap_or(u8::MAX);
        strings.contains(byte) || !is_white_space(byte)
    });
    minified
}
