//! How a key or a value appears in a line: as JSON, as a string, or in base64.

use std::borrow::Cow;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::Serialize;
use serde_json::value::RawValue;

/// `serde_json` refuses a line that nests 128 deep, and `jq` one that nests 256 deep.
const MAX_DEPTH: usize = 100;

#[derive(Serialize)]
#[serde(untagged)]
pub enum JsonBytes<'a> {
    Json(Cow<'a, RawValue>),
    Text(&'a str),
    Binary { base64: String },
}

impl<'a> JsonBytes<'a> {
    /// With `allows_json`, JSON is passed on as it was written, so no number is rounded.
    pub fn new(bytes: &'a [u8], allows_json: bool) -> Self {
        let Ok(text) = str::from_utf8(bytes) else {
            let base64 = BASE64.encode(bytes);
            return Self::Binary { base64 };
        };
        let json = allows_json.then(|| on_one_line(text)).flatten();
        json.map_or(Self::Text(text), Self::Json)
    }

    pub fn is_json(&self) -> bool {
        matches!(self, Self::Json(_))
    }
}

/// Whether common parsers take `json`. The grammar allows any depth, and half of a surrogate pair.
fn is_widely_readable(json: &str) -> bool {
    let (mut bytes, mut depth, mut string_start) = (json.bytes().enumerate(), 0, None);
    let mut has_escaped_code = false;
    while let Some((index, byte)) = bytes.next() {
        match (string_start, byte) {
            (None, b'[' | b'{') if depth == MAX_DEPTH => return false,
            (None, b'[' | b'{') => depth += 1,
            (None, b']' | b'}') => depth -= 1,
            (None, b'"') => (string_start, has_escaped_code) = (Some(index), false),
            (Some(_), b'\\') => has_escaped_code |= matches!(bytes.next(), Some((_, b'u'))),
            (Some(start), b'"') => {
                if has_escaped_code && serde_json::from_str::<String>(&json[start..=index]).is_err()
                {
                    return false;
                }
                string_start = None;
            }
            _ => {}
        }
    }
    true
}

/// Returns `text` with no control character, or `None` if it is not JSON that common parsers take.
fn on_one_line(text: &str) -> Option<Cow<'_, RawValue>> {
    let json: &RawValue = serde_json::from_str(text).ok()?;
    if !is_widely_readable(json.get()) {
        return None;
    }
    if !json.get().contains(char::is_control) {
        return Some(Cow::Borrowed(json));
    }
    let (mut line, mut is_in_string, mut is_escaped) = (String::new(), false, false);
    for c in json.get().chars() {
        match c {
            _ if !is_in_string && c.is_ascii_whitespace() => {}
            // JSON allows DEL and the C1 controls in a string, and some terminals act on them.
            _ if c.is_control() => line.push_str(&format!("\\u{:04x}", u32::from(c))),
            _ => line.push(c),
        }
        is_in_string ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
    }
    RawValue::from_string(line).ok().map(Cow::Owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_that_would_stop_a_reader_is_a_string() {
        let is_json = |text: &str| JsonBytes::new(text.as_bytes(), true).is_json();
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(is_json(&nested(100)) && !is_json(&nested(101)));
        assert!(is_json(&format!(
            "[{0},{0},\"{1}\"]",
            nested(99),
            nested(200)
        )));
        assert!(is_json(r#"["\ud83d\ude00", "\\ud800", "\"\u0041"]"#));
        for text in [
            r#""\ud800""#,
            r#"{"\udc00":1}"#,
            r#"["\"", "\ud800\u0041"]"#,
        ] {
            assert!(!is_json(text), "{text}");
        }
    }

    #[test]
    fn json_keeps_its_numbers_and_strings_and_loses_its_line_breaks() {
        let cases: [(&[u8], &str, bool); 7] = [
            (b"{\"n\": 1.10e400}\n", r#"{"n": 1.10e400}"#, true),
            (
                b"[\r\n\t\"a \\\" b\\\\\" , \"\x7f \xc2\x9b\"\n]",
                r#"["a \" b\\","\u007f \u009b"]"#,
                true,
            ),
            (b"\"text\"", r#""text""#, true),
            (b"text", r#""text""#, false),
            (b"1 2", r#""1 2""#, false),
            (b"", r#""""#, false),
            (b"\"\xff\"", r#"{"base64":"Iv8i"}"#, false),
        ];
        for (value, printed, is_json) in cases {
            let value = JsonBytes::new(value, true);
            assert_eq!(serde_json::to_string(&value).unwrap(), printed);
            assert_eq!(value.is_json(), is_json, "{printed}");
        }
    }
}
