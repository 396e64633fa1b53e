//! Reads JSON Lines, which has one object on each line, for `load`, `demo` and `check`.
//!
//! Values are kept as they were written. Every error names its line, and blank lines are skipped.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use seqfeed::{MAX_KEY_BYTES, MAX_VALUE_BYTES, TooLarge};
use serde_json::value::RawValue;

use crate::text::{LineReader, TextError};

const TAIL_FIELDS: [&str; 5] = ["partition", "seqno", "op", "key", "value"];

#[derive(Debug, PartialEq, Eq)]
pub struct JsonDocument {
    pub line: u64,
    /// The key field's text if it is a string, or its digits as written if it is a number.
    pub key: String,
    /// The line, without the white space around it.
    pub json: String,
    /// Whether the object has every field that a line of `tail` has.
    pub is_from_tail: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct BadLine<C = JsonLineError> {
    line: u64,
    cause: C,
}

#[derive(Debug, thiserror::Error)]
pub enum JsonLineError {
    #[error(transparent)]
    Text(#[from] TextError),
    #[error("it is not a JSON object; JSON Lines has one whole object on each line")]
    NotAnObject,
    #[error("it ends before its object does; JSON Lines has one whole object on each line")]
    Unfinished,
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
    pub line: u64,
    /// The line, without the white space around it.
    pub json: &'a str,
    pub fields: JsonFields<'a>,
}

/// Reads one object from each line that is not blank.
pub struct ObjectReader<R> {
    lines: LineReader<R>,
    line: u64,
}

impl<R: Read> ObjectReader<R> {
    pub fn new(input: R, max_line_bytes: usize) -> io::Result<Self> {
        Ok(Self {
            lines: LineReader::new(input, max_line_bytes)?,
            line: 0,
        })
    }

    /// Calls `parse` on the next object. Returns `None` at the end of the input.
    pub fn next_with<T, C: From<JsonLineError>>(
        &mut self,
        parse: impl FnOnce(JsonObject<'_>) -> Result<T, C>,
    ) -> Option<Result<T, BadLine<C>>> {
        let text = self.next_line().transpose()?;
        let line = self.line;
        let parsed = text.map_err(C::from).and_then(|text| {
            let json = text.trim();
            parse(JsonObject {
                line,
                json,
                fields: fields_of(json)?,
            })
        });
        Some(parsed.map_err(|cause| BadLine { line, cause }))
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
    pub fn new(input: R, key_field: &str) -> io::Result<Self> {
        Ok(Self {
            objects: ObjectReader::new(input, MAX_VALUE_BYTES)?,
            key_field: key_field.to_owned(),
        })
    }
}

impl<R: Read> Iterator for DocumentReader<R> {
    type Item = Result<JsonDocument, BadLine>;

    fn next(&mut self) -> Option<Self::Item> {
        self.objects.next_with(|JsonObject { line, json, fields }| {
            let is_from_tail = TAIL_FIELDS.iter().all(|&name| fields.contains_key(name));
            let key = key_of(&fields, &self.key_field).map_err(|cause| match is_from_tail {
                true => JsonLineError::FromTail(Box::new(cause)),
                false => cause,
            })?;
            Ok(JsonDocument {
                line,
                key,
                json: json.to_owned(),
                is_from_tail,
            })
        })
    }
}

fn fields_of(json: &str) -> Result<JsonFields<'_>, JsonLineError> {
    if !json.starts_with('{') {
        return Err(JsonLineError::NotAnObject);
    }
    serde_json::from_str(json).map_err(syntax_error)
}

fn key_of(fields: &JsonFields<'_>, field: &str) -> Result<String, JsonLineError> {
    let Some(raw) = fields.get(field).map(|raw| raw.get()) else {
        let shorten = |name: &String| name.chars().take(40).collect();
        let others = fields.keys().take(8).map(shorten).collect();
        return Err(JsonLineError::NoKey {
            field: field.to_owned(),
            others,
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

fn syntax_error(error: serde_json::Error) -> JsonLineError {
    if error.is_eof() {
        return JsonLineError::Unfinished;
    }
    // serde's own "at line 1" would contradict the file's line number.
    let message = error.to_string();
    let reason = message
        .rsplit_once(" at line ")
        .map_or(&*message, |(reason, _)| reason);
    JsonLineError::Syntax {
        column: error.column(),
        reason: reason.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<JsonDocument>, BadLine> {
        DocumentReader::new(text.as_bytes(), "id")
            .unwrap()
            .collect()
    }

    #[test]
    fn a_key_is_a_strings_text_or_a_number_as_written() {
        let text =
            "{\"id\":\"caf\\u00e9\"}\n\n \t\n {\"id\" : 12345678901234567890123 } \n{\"id\":-1.50}";
        let documents = read(text).unwrap();
        let keys = Vec::from_iter(documents.iter().map(|document| &document.key));
        assert_eq!(keys, ["café", "12345678901234567890123", "-1.50"]);
        assert_eq!(documents[1].json, r#"{"id" : 12345678901234567890123 }"#);
    }

    #[test]
    fn a_bad_line_is_named_by_number_and_cause() {
        let long_key = format!(r#"{{"id":"{}"}}"#, "k".repeat(MAX_KEY_BYTES + 1));
        let cases = [
            (r#"[{"id":1}]"#, "it is not a JSON object"),
            ("{", "it ends before its object does"),
            (
                r#"{"id":1,}"#,
                "it is not valid JSON at column 9: trailing comma",
            ),
            (
                r#"{"id":1} {"id":2}"#,
                "it is not valid JSON at column 10: trailing characters",
            ),
            (
                r#"{"ID":1}"#,
                r#"it has no field "id"; its fields include ["ID"]"#,
            ),
            (r#"{"id":null}"#, r#"its field "id" must be"#),
            (r#"{"id":""}"#, r#"its field "id" must be"#),
            (r#"{"id":"\ud800"}"#, r#"its field "id" must be"#),
            (&long_key, "the key has 16385 bytes"),
        ];
        for (line, cause) in cases {
            let message = read(&format!("{{\"id\":0}}\r\n\r\n{line}\r\n"))
                .unwrap_err()
                .to_string();
            assert!(
                message.starts_with(&format!("line 3: {cause}")),
                "{message}"
            );
        }
    }
}
