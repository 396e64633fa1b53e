//! Formats changes as the JSON lines that `tail` and `watch` print, and that rollback files hold.
//!
//! `load::tail_lines` reads them back. Later releases may add fields, but must keep these.

use std::io::{self, Write};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use seqfeed::{Batch, Change, CollectionChange, MissingVersions, OldValue, Op, PartitionId};
use serde::Serialize;

use crate::output::json_line;

#[derive(Serialize)]
#[serde(untagged)]
enum JsonBytes<'a> {
    Text(&'a str),
    Binary { base64: String },
}

impl<'a> JsonBytes<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text),
            Err(_) => Self::Binary {
                base64: BASE64.encode(bytes),
            },
        }
    }
}

#[derive(Default, Serialize)]
struct TailLine<'a> {
    partition: PartitionId,
    seqno: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<&'a str>,
    op: &'static str,
    key: Option<JsonBytes<'a>>,
    value: Option<JsonBytes<'a>>,
    /// This is left out if it is not known, and null if there was none.
    #[serde(skip_serializing_if = "Option::is_none")]
    old_value: Option<Option<JsonBytes<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    after: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    collection: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    collection_name: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    compacted: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    ends_transaction: bool,
}

impl TailLine<'_> {
    fn notice(partition: PartitionId, seqno: u64, op: &'static str) -> Self {
        Self {
            partition,
            seqno,
            op,
            ..Self::default()
        }
    }
}

/// Writes a rollback to seqno 0, since a reader of lines cannot undo only some of them.
pub fn print_rollback(partition: PartitionId, out: &mut impl Write) -> io::Result<()> {
    json_line(&TailLine::notice(partition, 0, "rollback"), out)
}

pub fn print_missing_versions(missing: MissingVersions, out: &mut impl Write) -> io::Result<()> {
    let mut line = TailLine::notice(missing.partition(), missing.through().0, "missing_versions");
    line.after = Some(missing.after().0);
    json_line(&line, out)
}

/// Writes one change of a rollback file, with its collection's name, for `load --from-tail` to read back.
pub fn print_change(
    partition: PartitionId,
    change: Change<'_>,
    collection_name: Option<&str>,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut line = line_of(partition, change);
    line.collection_name = collection_name;
    json_line(&line, out)
}

fn line_of(partition: PartitionId, change: Change<'_>) -> TailLine<'_> {
    let op = change.op();
    TailLine {
        partition,
        seqno: change.seqno().0,
        op: match op {
            Op::Put => "put",
            Op::Expire => "expire",
            _ => "delete",
        },
        key: Some(JsonBytes::new(change.key())),
        value: (!op.is_tombstone() || !change.value().is_empty())
            .then(|| JsonBytes::new(change.value())),
        collection: Some(change.metadata().collection).filter(|&id| id != 0),
        ..TailLine::default()
    }
}

/// `table_name` gives the `table` field of a collection's changes, if they have one.
pub fn print_batch(
    batch: &Batch,
    table_name: impl Fn(u32) -> Option<String>,
    marks_transactions: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let partition = batch.partition();
    for version in batch.versions() {
        let change = version.change();
        let mut line = line_of(partition, change);
        let table = table_name(change.metadata().collection);
        line.table = table.as_deref();
        line.old_value = match version.old_value() {
            OldValue::Value(value) => Some(Some(JsonBytes::new(value))),
            OldValue::Absent => Some(None),
            OldValue::Unknown => None,
        };
        line.compacted = batch.is_compacted();
        line.ends_transaction = marks_transactions && version.ends_transaction();
        json_line(&line, out)?;
    }
    for change in batch.collection_changes() {
        if let CollectionChange::Dropped { id } = change {
            let mut line =
                TailLine::notice(partition, batch.position().seqno().0, "drop_collection");
            line.collection = Some(id);
            json_line(&line, out)?;
        }
    }
    Ok(())
}
