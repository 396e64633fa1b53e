//! The JSON forms of SQLite's values, for the keys and the rows that subscribers get.
//!
//! No two values have the same form, so a key can be read back and looked up. Saved copies hold
//! these bytes, so a change to a form is a change of format.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use rusqlite::types::ValueRef;
use serde_json::Value as Json;

/// Readers that hold every number as a double would round an integer beyond this.
const MAX_EXACT_INTEGER: u64 = (1 << 53) - 1;

/// As rusqlite's own, but its text need not be UTF-8.
#[derive(Clone)]
pub(super) enum Value {
    Null,
    Integer(i64),
    Real(f64),
    Text(Vec<u8>),
    Blob(Vec<u8>),
}

impl Value {
    pub(super) fn new(value: ValueRef<'_>) -> Self {
        match value {
            ValueRef::Null => Self::Null,
            ValueRef::Integer(integer) => Self::Integer(integer),
            ValueRef::Real(real) => Self::Real(real),
            ValueRef::Text(text) => Self::Text(text.to_vec()),
            ValueRef::Blob(blob) => Self::Blob(blob.to_vec()),
        }
    }

    pub(super) fn as_sql(&self) -> ValueRef<'_> {
        match self {
            Self::Null => ValueRef::Null,
            Self::Integer(integer) => ValueRef::Integer(*integer),
            Self::Real(real) => ValueRef::Real(*real),
            Self::Text(text) => ValueRef::Text(text),
            Self::Blob(blob) => ValueRef::Blob(blob),
        }
    }

    /// Reads what [`write_value`] has written.
    pub(super) fn from_json(json: &Json) -> Option<Self> {
        Some(match json {
            Json::Number(number) if number.is_f64() => Self::Real(number.as_f64()?),
            Json::Number(number) => Self::Integer(number.as_i64()?),
            Json::String(text) => Self::Text(text.clone().into()),
            Json::Object(tagged) => {
                let (tag, text) = tagged.iter().next()?;
                match (tag.as_str(), text.as_str()?) {
                    ("integer", digits) => Self::Integer(digits.parse().ok()?),
                    ("real", infinity) => Self::Real(infinity.parse().ok()?),
                    ("text_base64", text) => Self::Text(BASE64.decode(text).ok()?),
                    ("base64", blob) => Self::Blob(BASE64.decode(blob).ok()?),
                    _ => return None,
                }
            }
            Json::Null | Json::Bool(_) | Json::Array(_) => return None,
        })
    }
}

pub(super) fn write_value(value: ValueRef<'_>, out: &mut Vec<u8>) {
    let mut tagged = |tag: &str, text: &str| {
        for piece in ["{\"", tag, "\":\"", text, "\"}"] {
            out.extend_from_slice(piece.as_bytes());
        }
    };
    let written = match value {
        ValueRef::Null => serde_json::to_writer(out, &()),
        ValueRef::Integer(integer) if integer.unsigned_abs() > MAX_EXACT_INTEGER => {
            return tagged("integer", &integer.to_string());
        }
        ValueRef::Integer(integer) => serde_json::to_writer(out, &integer),
        // SQLite holds no NaN.
        ValueRef::Real(f64::INFINITY) => return tagged("real", "Infinity"),
        ValueRef::Real(f64::NEG_INFINITY) => return tagged("real", "-Infinity"),
        ValueRef::Real(real) => serde_json::to_writer(out, &real),
        ValueRef::Text(bytes) => match str::from_utf8(bytes) {
            Ok(text) => serde_json::to_writer(out, text),
            Err(_) => return tagged("text_base64", &BASE64.encode(bytes)),
        },
        ValueRef::Blob(blob) => return tagged("base64", &BASE64.encode(blob)),
    };
    written.expect("a vector takes any scalar");
}

/// As [`write_value`], but a whole real is written as an integer, since SQLite takes them for one key.
pub(super) fn write_key_part(value: ValueRef<'_>, out: &mut Vec<u8>) {
    const INTEGERS: std::ops::Range<f64> = i64::MIN as f64..i64::MAX as f64;
    match value {
        ValueRef::Real(real) if real.fract() == 0.0 && INTEGERS.contains(&real) => {
            write_value(ValueRef::Integer(real as i64), out);
        }
        value => write_value(value, out),
    }
}
