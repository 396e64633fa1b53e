//! Generates positions, partition states and engine records for the `saved_bytes` target, with
//! fields that are usually plausible. docs/formats.md has the layouts.

use seqfeed::Branch;

use crate::Choices;
use crate::envelope::Envelope;
use crate::node::{COLLECTIONS, KEYS};
use crate::state::{ACTIVE, DEAD, PENDING, REPLICA, StateFields};

pub const KEY_PREFIX: &[u8] = b"a";
/// The partition's high seqno, after the target has written each key once.
const HIGH: usize = KEYS.len();

pub fn positions(choices: &mut Choices<'_>, uuid: u64) -> Vec<u8> {
    let (kind, count) = choices.pick(&[(b'P', 1), (b'S', 2)]);
    let mut saved = Envelope::of_any_format(kind, choices);
    for partition in 0..count {
        saved
            .bytes
            .extend(choices.mostly::<u16>(partition).to_be_bytes());
        saved.bytes.extend(choices.mostly(uuid).to_be_bytes());
        let seqno = 1 + choices.below(HIGH + 1);
        let inside = [seqno, seqno - 1, seqno + 1, seqno];
        for usual in choices.pick(&[[seqno, seqno, seqno, 0], inside]) {
            saved.number(choices, usual as u64);
        }
        let filter = choices.below(3);
        saved.bytes.push(filter as u8);
        if filter > 0 {
            saved.field(choices.mostly(KEY_PREFIX));
        }
        if filter > 1 {
            saved.field(choices.mostly(&[0, 0, 0, 0, 0, 0, 0, 8]));
        }
    }
    saved.finish(choices)
}

pub fn state(choices: &mut Choices<'_>, uuid: u64) -> Vec<u8> {
    let mut saved = Envelope::of_any_format(b'E', choices);
    let role = choices.pick(&[ACTIVE, REPLICA, REPLICA, PENDING, DEAD, 0, 1]);
    if role < ACTIVE {
        saved.bytes.push(role);
        return saved.finish(choices);
    }
    let log = Vec::from_iter((0..=choices.below(3) as u64).rev().map(|age| Branch {
        uuid: choices.mostly(uuid.wrapping_add(age)),
        start: choices.near(3 * age),
    }));
    let history_term = choices.below(3) as u64;
    let state = StateFields {
        role,
        whole_at: choices.below(HIGH + 2) as u64,
        moving_to: choices.pick(&["", "b"]),
        term: history_term + u64::from(choices.one_in(4)),
        history_term,
        log: &log,
    };
    state.write(choices, &mut saved);
    saved.finish(choices)
}

/// Returns an engine record's key and bytes. Record 0 is a replica's progress. Any other is a
/// prepare (kind 2), or a collection's creation (4) or drop (5).
pub fn record(choices: &mut Choices<'_>) -> (u64, Vec<u8>) {
    let key = choices.below(HIGH + 1);
    let mut saved = Envelope::of_any_format(if key == 0 { b'G' } else { b'N' }, choices);
    if key == 0 {
        let (start, end) = choices.pick(&[(0, 0), (2, HIGH + 2)]);
        let [prepared, completed, purged] = [(); 3].map(|()| choices.below(HIGH + 1));
        let committed = (saved.format() > 1).then(|| choices.below(completed + 1));
        for usual in [start, end, prepared, completed, purged]
            .into_iter()
            .chain(committed)
        {
            saved.number(choices, usual as u64);
        }
    } else {
        let kind = choices.pick(&[2, 2, 4, 5]);
        saved
            .bytes
            .extend([kind, choices.mostly(0), choices.mostly(0)]);
        for level_cas_or_revision in [1 + choices.below(3), 1, 0] {
            saved.number(choices, level_cas_or_revision as u64);
        }
        let collection = if kind == 2 {
            choices.pick(&COLLECTIONS)
        } else {
            8
        };
        for field in [collection, 0, 0] {
            saved.bytes.extend(choices.mostly(field).to_be_bytes());
        }
        for _ in ["key", "value"] {
            let usual = choices.pick(&KEYS);
            saved.field(choices.mostly(usual));
        }
    }
    (choices.near(key as u64).0, saved.finish(choices))
}
