//! All that the tests know of the history table's rows.

use crate::support::*;

// The first byte of a row's key.
pub const HEADER: u8 = b'a';
pub const TABLE: u8 = b'c';
pub const DIRECTORY: u8 = b'd';
pub const SUMMARY: u8 = b'h';
pub const INDEX_BLOCK: u8 = b'i';
pub const DEAD_LIST: u8 = b'm';
pub const STATE: u8 = b'p';
pub const SEGMENT: u8 = b's';
pub const MANIFEST: u8 = b'v';
pub const JOURNAL: u8 = b'z';

pub fn rows_of_kind(
    history: &Rows,
    kind: u8,
) -> impl DoubleEndedIterator<Item = (&Vec<u8>, &Vec<u8>)> {
    history.range(vec![kind]..vec![kind + 1])
}

pub fn set_history_row(db: &Database, key: &[u8], value: &[u8]) {
    plain_put(db, HISTORY, &Rows::from([(key.to_vec(), value.to_vec())]));
}

pub fn bytes_of(rows: &Rows) -> usize {
    rows.iter()
        .map(|(key, value)| key.len() + value.len())
        .sum()
}

/// Leaves a table as a crash does that comes between its announcement and its adoption.
pub fn mark_unadopted(db: &Database, collection: u32) {
    let key = [&[TABLE][..], &collection.to_be_bytes()].concat();
    let mut row = plain_rows(db, HISTORY).remove(&key).unwrap();
    row.truncate(row.len() - 4);
    row[0] &= !1;
    set_history_row(db, &key, &with_crc(&[&key[..], &row].concat())[key.len()..]);
}

/// Whether a flush has begun and not ended. The manifest starts with two varints: the first journal
/// row that has not been flushed, and the end of the latest flush.
pub fn is_in_compaction(history: &Rows) -> bool {
    let mut varints = history[&vec![MANIFEST]].split_inclusive(|&byte| byte < 0x80);
    let mut next = || {
        varints
            .next()
            .unwrap()
            .iter()
            .rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f))
    };
    let (first_unflushed, flush_end) = (next(), next());
    first_unflushed < flush_end
}
