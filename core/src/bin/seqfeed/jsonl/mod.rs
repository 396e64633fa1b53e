//! Reads JSON objects for `load`, `demo` and `check`: JSON Lines, which has one on each line, or an
//! array of them.
//!
//! Values are kept as they were written. Every error names its place, and blank lines are skipped.

mod array;
mod other_formats;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use seqfeed::{MAX_KEY_BYTES, MAX_VALUE_BYTES, TooLarge};
use serde_json::value::RawValue;

use crate::text::{LineReader, TextError};
use array::ArraySplitter;
use other_formats::OtherFormat;

const TAIL_FIELDS: [&str; 5] = ["partition", "seqno", "op", "key", "value"];

/// Where an object starts in its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    line: u64,
    /// Its number in an array, from 1. A whole array may be on one line.
    element: Option<u64>,
}

impl Place {
    pub fn noun(self) -> &'static str {
        self.element.map_or("line", |_| "element")
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.element {
            Some(element) => write!(f, "element {element} (line {})", self.line),
            None => write!(f, "line {}", self.line),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct JsonDocument {
    pub place: Place,
    /// The key field's text if it is a string, or its digits as written if it is a number.
    pub key: String,
    /// A line without the white space around it, or an element without any between its tokens. So an
    /// array gives the same documents however it is laid out.
    pub json: String,
    /// Whether the object has every field that a line of `tail` has.
    pub is_from_tail: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct BadLine<C = JsonLineError> {
    place: Place,
    cause: C,
}

#[derive(Debug, thiserror::Error)]
pub enum JsonLineError {
    #[error(transparent)]
    Text(#[from] TextError),
    #[error("it is not a JSON object; give one whole object on each line, or an array of objects")]
    NotAnObject,
    #[error(
        "it ends before its object does; give one whole object on each line, as `jq -c` prints them, or an array of objects"
    )]
    Unfinished,
    #[error("it is a comment, which JSON does not allow; remove it")]
    Comment,
    #[error("it is a Markdown code fence; remove the lines that start with ```")]
    CodeFence,
    #[error("the file ends before its array does, so it may have been cut short")]
    UnfinishedArray,
    #[error("the array has a comma after its last element")]
    TrailingComma,
    #[error("a comma, or the end of the array, must come before it")]
    MissingComma,
    #[error("something else follows the array")]
    AfterArray,
    #[error("it is not valid JSON on line {line}: {reason}")]
    ElementSyntax { line: u64, reason: String },
    #[error("it is not valid JSON at column {column}: {reason}")]
    Syntax { column: usize, reason: String },
    #[error("it has no field {field:?}; its fields include {others:?}")]
    NoKey { field: String, others: Vec<String> },
    #[error("its field {0:?} must be a number, or a string that is not empty")]
    BadKey(String),
    #[error(transparent)]
    TooLarge(TooLarge),
    #[error("{0}. It is a line of `seqfeed tail`, which `seqfeed load --from-tail` applies")]
    FromTail(Box<JsonLineError>),
}

/// Opens the file, or standard input for `-`. Also returns its length, if it has one.
pub fn open(path: &Path) -> io::Result<(Box<dyn Read + Send>, Option<u64>)> {
    if path == Path::new("-") {
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    Ok((Box::new(file), metadata.is_file().then_some(metadata.len())))
}

/// The fields of one line, as they were written.
pub type JsonFields<'a> = BTreeMap<String, &'a RawValue>;

pub struct JsonObject<'a> {
    pub place: Place,
    /// The object, without the white space around it.
    pub json: &'a str,
    pub fields: JsonFields<'a>,
}

/// Reads the elements of an array, or else one object from each line that is not blank.
pub struct ObjectReader<R> {
    lines: LineReader<R>,
    /// The number of the last line that was read as JSON Lines.
    line: u64,
    array: Option<ArraySplitter>,
}

impl<R: Read> ObjectReader<R> {
    pub fn new(input: R, max_object_bytes: usize) -> io::Result<Self> {
        let (mut lines, mut line) = (LineReader::new(input, max_object_bytes)?, 0);
        let first = array::skip_white_space(lines.unchecked(), &mut line)?;
        let array = (first == Some(b'[')).then(|| ArraySplitter::new(line + 1));
        Ok(Self { lines, line, array })
    }

    /// As [`new`](Self::new), but fails at once, with the format's name, for a file that is not JSON.
    pub fn of_users_file(input: R, path: &Path, max_object_bytes: usize) -> anyhow::Result<Self> {
        let mut reader = Self::new(input, max_object_bytes)?;
        let other: Option<OtherFormat> = match reader.array {
            Some(_) => None,
            None => other_formats::recognize(reader.lines.peek_line()?, path),
        };
        other.map_or(Ok(reader), |other| Err(other.into()))
    }

    /// Calls `parse` on the next object. Returns `None` at the end of the input.
    pub fn next_with<T, C: From<JsonLineError>>(
        &mut self,
        parse: impl FnOnce(JsonObject<'_>) -> Result<T, C>,
    ) -> Option<Result<T, BadLine<C>>> {
        let (text, place) = match &mut self.array {
            Some(array) => (array.next(&mut self.lines), array.place),
            None => {
                let (text, line, element) = (self.next_line(), self.line, None);
                (text, Place { line, element })
            }
        };
        let parsed = text.transpose()?.map_err(C::from).and_then(|text| {
            let json = text.trim();
            parse(JsonObject {
                place,
                json,
                fields: fields_of(json, place)?,
            })
        });
        Some(parsed.map_err(|cause| BadLine { place, cause }))
    }

    fn next_line(&mut self) -> Result<Option<String>, JsonLineError> {
        loop {
            self.line += 1;
            match self.lines.next_line()? {
                Some(line) if line.trim().is_empty() => {}
                line => return Ok(line),
            }
        }
    }
}

/// Reads each object as a document, whose key is in the field `key_field`.
pub struct DocumentReader<R> {
    objects: ObjectReader<R>,
    key_field: String,
}

impl<R: Read> DocumentReader<R> {
    pub fn new(input: R, path: &Path, key_field: &str) -> anyhow::Result<Self> {
        Ok(Self {
            objects: ObjectReader::of_users_file(input, path, MAX_VALUE_BYTES)?,
            key_field: key_field.to_owned(),
        })
    }
}

impl<R: Read> Iterator for DocumentReader<R> {
    type Item = Result<JsonDocument, BadLine>;

    fn next(&mut self) -> Option<Self::Item> {
        self.objects.next_with(|object| {
            let JsonObject {
                place,
                json,
                fields,
            } = object;
            let is_from_tail = TAIL_FIELDS.iter().all(|&name| fields.contains_key(name));
            let key = key_of(&fields, &self.key_field).map_err(|cause| match is_from_tail {
                true => JsonLineError::FromTail(Box::new(cause)),
                false => cause,
            })?;
            Ok(JsonDocument {
                place,
                key,
                json: (place.element).map_or_else(|| json.to_owned(), |_| array::minify(json)),
                is_from_tail,
            })
        })
    }
}

fn fields_of(json: &str, place: Place) -> Result<JsonFields<'_>, JsonLineError> {
    if !json.starts_with('{') {
        return Err(not_an_object(json.bytes().next()));
    }
    serde_json::from_str(json).map_err(|error| syntax_error(&error, json, place))
}

/// Returns the error for text that starts with `first`, where an object was due.
fn not_an_object(first: Option<u8>) -> JsonLineError {
    match first {
        Some(b'#' | b'/') => JsonLineError::Comment,
        Some(b'`') => JsonLineError::CodeFence,
        _ => JsonLineError::NotAnObject,
    }
}

/// Returns the fields of an object. Those of an array are its elements, named by their index.
fn members(value: &RawValue) -> Option<JsonFields<'_>> {
    if !value.get().starts_with('[') {
        return serde_json::from_str(value.get()).ok();
    }
    let elements: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
    let indices = (0_usize..).map(|index| index.to_string());
    Some(indices.zip(elements).collect())
}

/// Returns each way to split `path` at a dot into one of `fields` and the rest, longest name first.
fn splits<'a, 'p>(
    fields: &JsonFields<'a>,
    path: &'p str,
) -> impl Iterator<Item = (&'p str, JsonFields<'a>, &'p str)> {
    path.rmatch_indices('.').filter_map(move |(dot, _)| {
        let (name, rest) = (&path[..dot], &path[dot + 1..]);
        Some((name, members(fields.get(name)?)?, rest))
    })
}

/// Finds the value at a path such as `user.id`. A field whose own name has the dot comes first.
fn find<'a>(fields: &JsonFields<'a>, path: &str) -> Option<&'a RawValue> {
    let nested = || splits(fields, path).find_map(|(_, inner, rest)| find(&inner, rest));
    fields.get(path).copied().or_else(nested)
}

/// Returns the paths of some fields, as far down `path` as the object goes.
fn paths_near(fields: &JsonFields<'_>, path: &str) -> Vec<String> {
    let Some((name, inner, rest)) = splits(fields, path).find(|(_, inner, _)| !inner.is_empty())
    else {
        let shorten = |name: &String| name.chars().take(40).collect();
        return fields.keys().take(8).map(shorten).collect();
    };
    let paths = paths_near(&inner, rest).into_iter();
    paths.map(|path| format!("{name}.{path}")).collect()
}

fn key_of(fields: &JsonFields<'_>, field: &str) -> Result<String, JsonLineError> {
    let Some(raw) = find(fields, field).map(RawValue::get) else {
        return Err(JsonLineError::NoKey {
            field: field.to_owned(),
            others: paths_near(fields, field),
        });
    };
    let key = match raw.as_bytes() {
        [b'"', ..] => serde_json::from_str(raw).ok(),
        // A number is kept as written, since a float would merge long ids that differ at the end.
        [b'-' | b'0'..=b'9', ..] => Some(raw.to_owned()),
        _ => None,
    };
    match key.filter(|key: &String| !key.is_empty()) {
        Some(key) if key.len() > MAX_KEY_BYTES => {
            Err(JsonLineError::TooLarge(TooLarge::Key(key.len())))
        }
        Some(key) => Ok(key),
        None => Err(JsonLineError::BadKey(field.to_owned())),
    }
}

fn syntax_error(error: &serde_json::Error, json: &str, place: Place) -> JsonLineError {
    let line = json.lines().nth(error.line().saturating_sub(1));
    let rest = line.and_then(|line| line.get(error.column().saturating_sub(1)..));
    let message = error.to_string();
    let reason = match rest.unwrap_or_default() {
        // Python writes these unless it is told not to.
        rest if rest.starts_with("NaN") || rest.starts_with("Infinity") => {
            "JSON has no NaN or Infinity; write null in their place"
        }
        // serde counts lines from the start of the object, which would contradict the file's numbers.
        _ => (message.rsplit_once(" at line ")).map_or(&*message, |(reason, _)| reason),
    };
    let reason = reason.to_owned();
    match place.element {
        None if error.is_eof() => JsonLineError::Unfinished,
        None => JsonLineError::Syntax {
            column: error.column(),
            reason,
        },
        Some(_) => JsonLineError::ElementSyntax {
            line: place.line + error.line().saturating_sub(1) as u64,
            reason,
        },
    }
}

#[cfg(test)]
mod tests;
