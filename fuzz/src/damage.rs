//! Damages the rows of a table, for the `history` and `migration` targets. A fuzzer would never
//! match a checksum, so each target says how to compute its format's again.

use std::collections::BTreeMap;

use crate::Choices;

pub type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

const EXTREMES: [u64; 10] = [
    0,
    1,
    1023,
    1024,
    u16::MAX as u64,
    u32::MAX as u64,
    1 << 40,
    1 << 63,
    u64::MAX - 1,
    u64::MAX,
];

/// Changes, removes, moves or copies the row at `key`. `repair` is given the row that it has
/// written, to make the checksums right.
pub fn row(
    choices: &mut Choices<'_>,
    rows: &mut Rows,
    mut key: Vec<u8>,
    repair: impl FnOnce(&mut Vec<u8>, &mut Vec<u8>),
) {
    let mut value = rows[&key].clone();
    match choices.below(16) {
        ..11 => {
            // The last four bytes of nearly every row are its checksum.
            let checksum = value.split_off(value.len().saturating_sub(4));
            bytes(choices, &mut value);
            value.extend(checksum);
        }
        11 => return drop(rows.remove(&key)),
        12 => {
            value = rows
                .values()
                .nth(choices.below(rows.len()))
                .unwrap()
                .clone()
        }
        choice => {
            if choice > 13 {
                rows.remove(&key);
            }
            big_endian_key(choices, &mut key);
        }
    }
    if !choices.one_in(32) {
        repair(&mut key, &mut value);
    }
    rows.insert(key, value);
}

/// Picks a kind of row, and then a row of that kind, so that a kind with one row gets its share.
pub fn pick_key(choices: &mut Choices<'_>, rows: &Rows) -> Option<Vec<u8>> {
    let keys = Vec::from_iter(rows.keys());
    let kinds = Vec::from_iter(keys.chunk_by(|a, b| a.first() == b.first()));
    let kind = kinds.get(choices.below(kinds.len()))?;
    Some(choices.pick(kind).clone())
}

fn bytes(choices: &mut Choices<'_>, bytes: &mut Vec<u8>) {
    // Most of a row's fields are near its start, and a long value is of no interest.
    let reach = bytes.len().min(choices.pick(&[8, 32, 256, usize::MAX]));
    let (at, len) = (choices.below(reach), bytes.len());
    let span = |count: usize| at..len.min(at + count);
    let (span, new) = match choices.below(16) {
        ..3 => (span(1), vec![choices.any()]),
        3..7 => {
            let change = choices.pick(&[1, 255, 2, 4, 8, 16, 128]);
            let new = bytes.get(at).map(|byte| byte.wrapping_add(change));
            (span(1), Vec::from_iter(new))
        }
        7..11 => {
            let more = bytes[at..].iter().take_while(|&&byte| byte >= 0x80).count();
            (span(more + 1), varint(choices.pick(&EXTREMES)))
        }
        11 | 12 => {
            let width = choices.pick(&[2, 4, 8]);
            let number = choices.pick(&EXTREMES).to_le_bytes();
            (span(width), number[..width].to_vec())
        }
        13 => (span(choices.pick(&[len, 1, 8])), Vec::new()),
        14 => (len..len, bytes[at..len.min(at + 64)].to_vec()),
        _ => (span(0), choices.bytes(16).to_vec()),
    };
    bytes.splice(span, new);
}

fn big_endian_key(choices: &mut Choices<'_>, key: &mut Vec<u8>) {
    let at = choices.below(key.len());
    match (choices.below(8), key.get_mut(at)) {
        (..3, Some(byte)) => *byte = byte.wrapping_add(choices.pick(&[1, 255, 4, 128])),
        (3..6, _) => {
            let number = choices.pick(&EXTREMES).to_be_bytes();
            let start = choices.pick(&[1, 3]);
            let places = key.iter_mut().skip(start);
            places.zip(number).for_each(|(byte, new)| *byte = new);
        }
        (6, _) => key.truncate(at + 1),
        _ => key.push(choices.any()),
    }
}

/// Seven bits at a time, lowest first, as the history's rows have their numbers.
pub fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// Makes the last four bytes of `row` the CRC-32 of `prefix` and the bytes before them.
pub fn set_checksum(prefix: &[u8], row: &mut [u8]) {
    if let Some((body, checksum)) = row.split_last_chunk_mut() {
        *checksum = crc32fast::hash(&[prefix, body].concat()).to_le_bytes();
    }
}
