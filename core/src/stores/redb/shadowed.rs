//! Rows that a table cannot hold, because it has an equal key of other bytes. The module `raw`
//! writes them.
//!
//! To a feed such keys differ, and may be in different partitions. So a replica can get a new key
//! before the removal of the old one that equals it. The new row waits here, where reads by its exact
//! bytes find it, and moves into its table when the old one is removed. The outcome is then the
//! same in any order.

use redb::{ReadableTable, TableDefinition};

use super::codec::Bytes;

/// The table's name, the key that it holds, and the shadowed key.
type ShadowedKey = (&'static str, Bytes, Bytes);

pub(super) type ShadowedRows<'t> = redb::Table<'t, ShadowedKey, Bytes>;
pub(super) type ReadOnlyShadowedRows = redb::ReadOnlyTable<ShadowedKey, Bytes>;

pub(super) const SHADOWED: TableDefinition<ShadowedKey, Bytes> =
    TableDefinition::new("seqfeed.shadowed");

/// Whether `table` has any shadowed row.
pub(super) fn has_any(rows: &ShadowedRows<'_>, table: &str) -> redb::Result<bool> {
    let first = rows.range((table, &b""[..], &b""[..])..)?.next();
    Ok(first
        .transpose()?
        .is_some_and(|(key, _)| key.value().0 == table))
}

/// A key and its value.
type Row = (Vec<u8>, Vec<u8>);

/// The rows that the key `held` shadows.
pub(super) fn behind(rows: &ShadowedRows<'_>, table: &str, held: &[u8]) -> redb::Result<Vec<Row>> {
    let mut found = Vec::new();
    for row in rows.range((table, held, &b""[..])..)? {
        let (key, value) = row?;
        let key = key.value();
        if (key.0, key.1) != (table, held) {
            break;
        }
        found.push((key.2.to_vec(), value.value().to_vec()));
    }
    Ok(found)
}

/// Takes the row that replaces the removed key `held`, if any. That row then shadows the others.
pub(super) fn take_next(
    rows: &mut ShadowedRows<'_>,
    table: &str,
    held: &[u8],
) -> redb::Result<Option<Row>> {
    let waiting = behind(rows, table, held)?;
    for (key, value) in &waiting {
        rows.remove((table, held, &key[..]))?;
        if *key != waiting[0].0 {
            rows.insert((table, &waiting[0].0[..], &key[..]), &value[..])?;
        }
    }
    Ok(waiting.into_iter().next())
}
