//! Printing for all subcommands: lines, warnings, JSON and progress bars.
//!
//! Keys, values and names come from users, so control characters are always escaped, and cannot
//! drive a terminal.

use std::io::{self, Write};
use std::ops::RangeInclusive;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use seqfeed::PartitionId;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// Escapes the control characters in `text`.
pub fn printable(text: &str) -> String {
    let escape = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect()
}

pub fn print_line(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(line))
}

/// Prints aligned columns. Those in `numbers` are aligned on the right.
pub fn print_table<const N: usize>(
    rows: &[[String; N]],
    numbers: RangeInclusive<usize>,
) -> io::Result<()> {
    let rows = Vec::from_iter(
        rows.iter()
            .map(|row| row.each_ref().map(|cell| printable(cell))),
    );
    let widths: [usize; N] = std::array::from_fn(|column| {
        let cells = rows.iter().map(|row| row[column].chars().count().min(200));
        cells.max().unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .enumerate()
            .map(|(column, cell)| match numbers.contains(&column) {
                true => format!("{cell:>0$}", widths[column]),
                false => format!("{cell:<0$}", widths[column]),
            });
        print_line(Vec::from_iter(cells).join("  ").trim_end())
    })
}

pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "seqfeed: {}", printable(line));
}

pub fn warn(line: &str) {
    let _ = writeln!(io::stderr(), "seqfeed: warning: {}", printable(line));
}

/// Escapes DEL and the C1 controls, which JSON allows as they are and some terminals act on.
struct NoControls;

impl Formatter for NoControls {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        // In UTF-8, every C1 control starts with 0xc2.
        if text.bytes().all(|byte| byte != 0x7f && byte != 0xc2) {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match c.is_control() {
            true => write!(out, "\\u{:04x}", u32::from(c)),
            false => write!(out, "{c}"),
        })
    }
}

pub fn write_json(value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    Ok(value.serialize(&mut Serializer::with_formatter(out, NoControls))?)
}

pub fn json_line(value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    write_json(value, out)?;
    out.write_all(b"\n")
}

/// Returns a bar that is drawn on standard error, if that is a terminal.
pub fn progress_bar(length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are ours");
    length
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

/// Returns text such as "1 line" or "2 lines".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Returns text such as `0-3,7`. `partitions` must be in order.
pub fn ranges(partitions: &[PartitionId]) -> String {
    let runs = partitions
        .chunk_by(|a, b| a + 1 == *b)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    Vec::from_iter(runs).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_has_no_control_character_and_reads_back_the_same() {
        let (text, mut line) = ("a\x1b\x7f\u{9b}¢\n", Vec::new());
        json_line(&text, &mut line).unwrap();
        assert_eq!(
            str::from_utf8(&line),
            Ok("\"a\\u001b\\u007f\\u009b¢\\n\"\n")
        );
        assert_eq!(serde_json::from_slice::<String>(&line).unwrap(), text);
    }

    #[test]
    fn runs_of_partitions_become_ranges() {
        assert_eq!(ranges(&[0, 1, 2, 4, 6, 7]), "0-2,4,6-7");
    }
}
