//! The lines that `tail` prints.

use std::io::{self, Write};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use seqfeed::{Batch, Change, CollectionChange, Op, PartitionId};
use serde::Serialize;

use crate::output::json_line;

#[derive(Serialize)]
#[serde(untagged)]
enum Bytes<'a> {
    Text(&'a str),
    Binary { base64: String },
}

impl<'a> Bytes<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes).map_or_else(
            |_| Self::Binary {
                base64: BASE64.encode(bytes),
            },
            Self::Text,
        )
    }
}

#[derive(Serialize)]
struct Line<'a> {
    partition: PartitionId,
    seqno: u64,
    op: &'static str,
    key: Option<Bytes<'a>>,
    value: Option<Bytes<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    collection: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    collection_name: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    compacted: bool,
}

impl Line<'_> {
    fn notice(partition: PartitionId, seqno: u64, op: &'static str) -> Self {
        Self {
            partition,
            seqno,
            op,
            key: None,
            value: None,
            collection: None,
            collection_name: None,
            compacted: false,
        }
    }
}

/// Lines that have been printed cannot be taken back, so the only place to go is the start.
pub fn print_rollback(partition: PartitionId, out: &mut impl Write) -> io::Result<()> {
    json_line(&Line::notice(partition, 0, "rollback"), out)
}

/// Writes the line that `load --from-tail` reads back.
pub fn print_change(
    partition: PartitionId,
    change: Change<'_>,
    collection_name: Option<&str>,
    out: &mut impl Write,
) -> io::Result<()> {
    let line = line_of(partition, change);
    json_line(
        &Line {
            collection_name,
            ..line
        },
        out,
    )
}

fn line_of(partition: PartitionId, change: Change<'_>) -> Line<'_> {
    let op = change.op();
    Line {
        partition,
        seqno: change.seqno().0,
        op: match op {
            Op::Put => "put",
            Op::Expire => "expire",
            _ => "delete",
        },
        key: Some(Bytes::new(change.key())),
        value: (!op.is_tombstone() || !change.value().is_empty())
            .then(|| Bytes::new(change.value())),
        collection: Some(change.metadata().collection).filter(|&id| id != 0),
        collection_name: None,
        compacted: false,
    }
}

pub fn print_batch(batch: &Batch, out: &mut impl Write) -> io::Result<()> {
    let partition = batch.partition();
    for change in batch {
        let mut line = line_of(partition, change);
        line.compacted = batch.is_compacted();
        json_line(&line, out)?;
    }
    for change in batch.collection_changes() {
        if let CollectionChange::Dropped { id } = change {
            let line = Line::notice(partition, batch.position().seqno().0, "drop_collection");
            json_line(
                &Line {
                    collection: Some(id),
                    ..line
                },
                out,
            )?;
        }
    }
    Ok(())
}
