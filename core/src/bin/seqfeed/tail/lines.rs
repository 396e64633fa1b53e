//! The JSON lines that `tail` and `watch` print, that `forward` publishes, and that rollback files hold.
//!
//! `load::tail_lines` reads them back. Later releases may add fields, but must keep these.

use std::collections::BTreeMap;
use std::io::{self, Write};

use seqfeed::{Batch, Change, CollectionChange, MissingVersions, OldValue, Op, PartitionId};
use serde::Serialize;

use super::value::JsonBytes;
use crate::output::json_line;

/// Each collection's name by its id, or `None` if the node no longer knows it.
pub type CollectionNames = BTreeMap<u32, Option<String>>;

#[derive(Clone, Copy, Default)]
pub struct LineFormat {
    pub json_values: bool,
    pub collection_names: bool,
    pub marks_transactions: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LineOp {
    #[default]
    Put,
    Delete,
    Expire,
    Rollback,
    DropCollection,
    MissingVersions,
}

#[derive(Default, Serialize)]
pub struct TailLine<'a> {
    pub partition: PartitionId,
    /// The uuid of the branch on which the line's batch was read, or zero if it has no batch.
    #[serde(skip)]
    pub branch: u64,
    pub seqno: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<&'a str>,
    pub op: LineOp,
    key: Option<JsonBytes<'a>>,
    value: Option<JsonBytes<'a>>,
    /// Whether `value` is the value's own JSON. That tells a JSON string from other text.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    json: bool,
    /// This is left out if it is not known, and null if there was none.
    #[serde(skip_serializing_if = "Option::is_none")]
    old_value: Option<Option<JsonBytes<'a>>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    old_json: bool,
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

impl<'a> TailLine<'a> {
    fn new(partition: PartitionId, seqno: u64, op: LineOp) -> Self {
        Self {
            partition,
            seqno,
            op,
            ..Self::default()
        }
    }

    /// A rollback is to seqno 0, since a reader of lines cannot undo only some of them.
    pub fn rollback(partition: PartitionId) -> Self {
        Self::new(partition, 0, LineOp::Rollback)
    }

    pub fn missing_versions(missing: MissingVersions) -> Self {
        let (partition, through) = (missing.partition(), missing.through().0);
        Self {
            after: Some(missing.after().0),
            ..Self::new(partition, through, LineOp::MissingVersions)
        }
    }

    fn change(partition: PartitionId, change: Change<'a>, json_values: bool) -> Self {
        let op = match change.op() {
            Op::Put => LineOp::Put,
            Op::Expire => LineOp::Expire,
            _ => LineOp::Delete,
        };
        let value = (!change.op().is_tombstone() || !change.value().is_empty())
            .then(|| JsonBytes::new(change.value(), json_values));
        Self {
            key: Some(JsonBytes::new(change.key(), false)),
            json: value.as_ref().is_some_and(JsonBytes::is_json),
            value,
            collection: Some(change.metadata().collection).filter(|&id| id != 0),
            ..Self::new(partition, change.seqno().0, op)
        }
    }
}

/// Writes one change of a rollback file, with its collection's name, for `load --from-tail` to read back.
pub fn print_change(
    partition: PartitionId,
    change: Change<'_>,
    collection_name: Option<&str>,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut line = TailLine::change(partition, change, false);
    line.collection_name = collection_name;
    json_line(&line, out)
}

impl LineFormat {
    /// Passes each line of `batch` to `take`. `table_name` gives the `table` field of a collection's
    /// changes, if they have one.
    pub fn for_each_line(
        self,
        batch: &Batch,
        table_name: impl Fn(u32) -> Option<String>,
        names: &CollectionNames,
        mut take: impl FnMut(&TailLine<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (partition, end) = (batch.partition(), batch.position());
        let name_of = |id| names.get(&id)?.as_deref();
        for version in batch.versions() {
            let change = version.change();
            let table = table_name(change.metadata().collection);
            let mut line = TailLine::change(partition, change, self.json_values);
            line.branch = end.uuid();
            line.table = table.as_deref();
            line.collection_name = line.collection.and_then(name_of);
            line.old_value = match version.old_value() {
                OldValue::Value(value) => Some(Some(JsonBytes::new(value, self.json_values))),
                OldValue::Absent => Some(None),
                OldValue::Unknown => None,
            };
            line.old_json = matches!(&line.old_value, Some(Some(value)) if value.is_json());
            line.compacted = batch.is_compacted();
            line.ends_transaction = self.marks_transactions && version.ends_transaction();
            take(&line)?;
        }
        for change in batch.collection_changes() {
            if let CollectionChange::Dropped { id } = change {
                take(&TailLine {
                    branch: end.uuid(),
                    collection: Some(id),
                    collection_name: name_of(id),
                    ..TailLine::new(partition, end.seqno().0, LineOp::DropCollection)
                })?;
            }
        }
        Ok(())
    }
}
