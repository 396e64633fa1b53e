//! Parses the lines that `tail` prints back into writes, for `load --from-tail` and for `check`.
//!
//! Unknown fields are ignored, since a later release may add some.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use seqfeed::net::{Key, Write};
use seqfeed::{MAX_KEY_BYTES, MAX_VALUE_BYTES, TooLarge};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::documents::content_of;
use crate::jsonl::{self, JsonFields};

/// JSON takes up to six bytes for each one of a key, a value or an old value. The rest is for the
/// other fields.
pub const MAX_LINE_BYTES: usize = 6 * (MAX_KEY_BYTES + 2 * MAX_VALUE_BYTES) + (64 << 10);

#[derive(Debug, thiserror::Error)]
pub enum TailLineError {
    #[error(transparent)]
    Json(#[from] jsonl::JsonLineError),
    #[error(
        "it has no field \"op\", so it is not a line of `seqfeed tail`; to load documents, give --key instead"
    )]
    NoOp,
    #[error("its field \"op\" must be \"put\", \"delete\" or \"expire\", and is {0}")]
    UnknownOp(String),
    #[error(
        "it is a rollback, which takes back all that came from its partition, and `load` cannot do that; run `tail` again from the start, and load that"
    )]
    Rollback,
    #[error(
        "it drops a collection, and `load` cannot do that; remove this line and those of that collection"
    )]
    DropCollection,
    #[error("its field {0:?} must be a string or {{\"base64\":...}}")]
    NotBytes(&'static str),
    #[error("its field {0:?} is not valid base64: {1}")]
    Base64(&'static str, String),
    #[error("it has no field \"value\"")]
    NoValue,
    #[error("its field \"json\" must be true or false, and is {0}")]
    BadJsonFlag(String),
    #[error("its key is empty")]
    EmptyKey,
    #[error("its field \"collection\" must be a collection's id, in digits alone, and is {0}")]
    BadCollection(String),
    #[error(transparent)]
    TooLarge(TooLarge),
}

/// Bytes that are not UTF-8. An object with more fields is refused, since they would be lost.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Base64Bytes {
    base64: String,
}

/// Returns `None` if the field is missing, or of another type.
fn field<T: DeserializeOwned>(fields: &JsonFields<'_>, name: &str) -> Option<T> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}

fn bytes(fields: &JsonFields<'_>, name: &'static str) -> Result<Vec<u8>, TailLineError> {
    // serde would also take an array for a struct.
    if !fields
        .get(name)
        .is_some_and(|raw| raw.get().starts_with('{'))
    {
        return field(fields, name)
            .map(String::into_bytes)
            .ok_or(TailLineError::NotBytes(name));
    }
    let Base64Bytes { base64 } = field(fields, name).ok_or(TailLineError::NotBytes(name))?;
    BASE64.decode(base64).map_err(|cause| {
        TailLineError::Base64(name, cause.to_string().trim_end_matches('.').to_owned())
    })
}

/// With `"json":true`, which `--json-values` prints, the field is the value's own text.
fn value(fields: &JsonFields<'_>) -> Result<Vec<u8>, TailLineError> {
    match fields.get("json").map(|raw| raw.get()) {
        None | Some("false" | "null") => bytes(fields, "value"),
        Some("true") => {
            (fields.get("value").map(|raw| raw.get().into())).ok_or(TailLineError::NoValue)
        }
        Some(other) => Err(TailLineError::BadJsonFlag(format!("{other:.40}"))),
    }
}

fn key(fields: &JsonFields<'_>) -> Result<Key, TailLineError> {
    let id = fields.get("collection").map_or("null", |raw| raw.get());
    let collection: Option<u32> =
        serde_json::from_str(id).map_err(|_| TailLineError::BadCollection(format!("{id:.40}")))?;
    let key = bytes(fields, "key")?;
    match key.len() {
        0 => Err(TailLineError::EmptyKey),
        1..=MAX_KEY_BYTES => Ok(Key::new(collection.unwrap_or(0), key)),
        len => Err(TailLineError::TooLarge(TooLarge::Key(len))),
    }
}

/// A rollback file names each collection, since the node's new source may have other ids.
pub fn collection_name(fields: &JsonFields<'_>) -> Option<String> {
    field(fields, "collection_name")
}

/// Whether the line only says that versions are missing. Those after it still have each key's newest.
pub fn is_notice(fields: &JsonFields<'_>) -> bool {
    field::<String>(fields, "op").is_some_and(|op| op == "missing_versions")
}

/// Returns the line's write. Its partition and seqno are ignored, since the node assigns its own.
pub fn write_of(fields: &JsonFields<'_>) -> Result<Write, TailLineError> {
    let op = fields.get("op").ok_or(TailLineError::NoOp)?;
    match field::<String>(fields, "op").as_deref() {
        Some("put") => {
            let (key, value) = (key(fields)?, value(fields)?);
            if value.len() > MAX_VALUE_BYTES {
                return Err(TailLineError::TooLarge(TooLarge::Value(value.len())));
            }
            Ok(Write::set(key, content_of(value)))
        }
        Some("delete" | "expire") => Ok(Write::delete(key(fields)?)),
        Some("rollback") => Err(TailLineError::Rollback),
        Some("drop_collection") => Err(TailLineError::DropCollection),
        _ => Err(TailLineError::UnknownOp(format!("{:.40}", op.get()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Write, TailLineError> {
        write_of(&serde_json::from_str(line).unwrap())
    }

    #[test]
    fn only_the_fields_that_make_the_write_are_needed() {
        let put = r#"{"value":"[1]","new":{},"op":"put","key":{"base64":"/wA="},"collection":8}"#;
        let expected = Write::set(Key::new(8, *b"\xff\0"), content_of(b"[1]".to_vec()));
        assert_eq!(read(put).unwrap(), expected);
        let expire = r#"{"op":"expire","key":"k","value":"left over","collection":null}"#;
        assert_eq!(read(expire).unwrap(), Write::delete("k"));
    }

    #[test]
    fn a_bad_line_names_its_cause() {
        let long = |len: usize| "x".repeat(len + 1);
        let long_key = format!(r#"{{"op":"delete","key":"{}"}}"#, long(MAX_KEY_BYTES));
        let long_value = format!(
            r#"{{"op":"put","key":"k","value":"{}"}}"#,
            long(MAX_VALUE_BYTES)
        );
        let cases = [
            (r#"{"op":"PUT"}"#, r#"and is "PUT""#),
            (r#"{"op":"put","key":"k"}"#, r#""value" must be a string"#),
            (
                r#"{"op":"put","key":"k","value":null}"#,
                r#""value" must be"#,
            ),
            (
                r#"{"op":"put","key":"k","value":{"n":1}}"#,
                r#""value" must be"#,
            ),
            (
                r#"{"op":"put","key":"k","value":{"base64":"","n":1}}"#,
                r#""value" must be"#,
            ),
            (
                r#"{"op":"put","key":"k","value":["AA=="]}"#,
                r#""value" must be"#,
            ),
            (
                r#"{"op":"put","key":"k","json":true}"#,
                r#"no field "value""#,
            ),
            (
                r#"{"op":"put","key":"k","value":"1","json":1}"#,
                "true or false",
            ),
            (r#"{"op":"delete","key":7}"#, r#""key" must be"#),
            (
                r#"{"op":"delete","key":{"base64":"!"}}"#,
                "not valid base64",
            ),
            (r#"{"op":"delete","key":""}"#, "its key is empty"),
            (
                r#"{"op":"delete","key":"k","collection":"orders"}"#,
                "collection's id",
            ),
            (
                r#"{"op":"delete","key":"k","collection":8.0}"#,
                "in digits alone, and is 8.0",
            ),
            (&long_key, "the key has 16385 bytes"),
            (&long_value, "the value has 20971521 bytes"),
        ];
        for (line, cause) in cases {
            let message = read(line).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
