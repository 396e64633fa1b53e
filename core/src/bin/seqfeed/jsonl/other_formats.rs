//! Names the format of a file that is not JSON, so that its refusal can say what to do.
//!
//! Nothing is ever read by this guess. It is made only for a file that does not start as JSON does.

use std::path::Path;

#[derive(Debug, thiserror::Error)]
pub enum OtherFormat {
    #[error("it looks like {0}, and only JSON is read; convert it to JSON Lines or a JSON array")]
    Data(&'static str),
    #[error("it is compressed with {0}; decompress it, or pipe it in and give - as the file")]
    Compressed(&'static str),
}

use OtherFormat::{Compressed, Data};

const SPREADSHEET: OtherFormat = Data("a spreadsheet");

/// `start` is the start of the file's first line that is not blank.
pub fn recognize(start: &[u8], path: &Path) -> Option<OtherFormat> {
    let text = String::from_utf8_lossy(start);
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    if text.is_empty() || text.starts_with(['{', '[']) {
        return None;
    }
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let named = by_extension(extension.to_str().unwrap_or_default());
    match start {
        [0x1f, 0x8b, ..] => Some(Compressed("gzip")),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Compressed("zstd")),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Some(Compressed("xz")),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Compressed("bzip2")),
        [b'P', b'K', 3, 4, ..] => named.or(Some(Data("a spreadsheet or a zip archive"))),
        [0xd0, 0xcf, 0x11, 0xe0, ..] => Some(SPREADSHEET),
        _ if start.starts_with(b"PAR1") => Some(Data("Parquet")),
        _ if start.starts_with(b"ARROW1") => Some(Data("Arrow")),
        _ if start.starts_with(b"Obj\x01") => Some(Data("Avro")),
        _ if start.starts_with(b"SQLite format 3") => Some(Data("a SQLite database")),
        // The text's reader names what is wrong with its encoding.
        _ if start.contains(&0) => named,
        _ => named.or_else(|| by_first_line(text)),
    }
}

fn by_extension(extension: &str) -> Option<OtherFormat> {
    Some(match extension {
        "csv" => Data("CSV"),
        "tsv" | "tab" => Data("TSV"),
        "xml" => Data("XML"),
        "yaml" | "yml" => Data("YAML"),
        "xls" | "xlsx" | "xlsm" | "ods" | "numbers" => SPREADSHEET,
        "zip" => Compressed("zip"),
        _ => return None,
    })
}

fn by_first_line(line: &str) -> Option<OtherFormat> {
    Some(Data(match line {
        _ if line.starts_with('<') => "XML or HTML",
        _ if line.starts_with("---") => "YAML",
        // This is more likely JSON with something before it, such as a comment or a log's prefix.
        _ if line.contains("{\"") || line.starts_with(['#', '/']) => return None,
        _ if line.trim_end().contains('\t') => "TSV",
        _ if line.contains([',', ';']) => "CSV",
        _ => return None,
    }))
}
