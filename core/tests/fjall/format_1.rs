//! Writes the keyspace of format 1.

use crate::adapters::migration::OldRows;
use crate::support::*;

pub const OLD_TABLE: &str = "seqfeed.records";

pub fn write_format_1(db: &Database, rows: &OldRows) {
    keyspace(db, META).insert("catalog", &rows.catalog).unwrap();
    let entries = (1_u64..).zip(&rows.entries);
    let mut records = Rows::from_iter(entries.map(|(seqno, entry)| {
        (
            [&b"c\0\0"[..], &seqno.to_be_bytes()].concat(),
            with_crc(entry),
        )
    }));
    records.insert(b"s\0\0".to_vec(), rows.state.clone());
    records.insert(b"h\0\0".to_vec(), rows.seqnos.clone());
    plain_put(db, OLD_TABLE, &records);
}
