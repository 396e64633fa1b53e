//! Saved bytes in the documented layouts, with fields that are usually plausible.

use crate::Choices;
use crate::node::{COLLECTIONS, KEYS};

pub const KEY_PREFIX: &[u8] = b"a";
/// The partition's high seqno is this.
const HIGH: usize = KEYS.len();

struct Saved(Vec<u8>);

impl Saved {
    fn new(kind: u8) -> Self {
        Self(vec![kind, 1])
    }

    fn seqno(&mut self, choices: &mut Choices<'_>, usual: usize) {
        self.0.extend(choices.near(usual as u64).0.to_be_bytes());
    }

    fn field(&mut self, bytes: &[u8]) {
        self.0.extend((bytes.len() as u32).to_be_bytes());
        self.0.extend(bytes);
    }

    /// Damage comes before the checksum, which a fuzzer would never get past by itself.
    fn seal(mut self, choices: &mut Choices<'_>) -> Vec<u8> {
        choices.damage(&mut self.0);
        if choices.one_in(16) {
            self.0.truncate(choices.below(self.0.len()));
            self.0.extend(choices.bytes(255));
        }
        if !choices.one_in(64) {
            self.0.extend(crc32fast::hash(&self.0).to_be_bytes());
        }
        self.0
    }
}

pub fn positions(choices: &mut Choices<'_>, uuid: u64) -> Vec<u8> {
    let (kind, count) = choices.pick(&[(b'P', 1), (b'S', 2)]);
    let mut saved = Saved::new(kind);
    for partition in 0..count {
        saved
            .0
            .extend(choices.mostly::<u16>(partition).to_be_bytes());
        saved.0.extend(choices.mostly(uuid).to_be_bytes());
        let seqno = 1 + choices.below(HIGH + 1);
        let inside = [seqno, seqno - 1, seqno + 1, seqno];
        for usual in choices.pick(&[[seqno, seqno, seqno, 0], inside]) {
            saved.seqno(choices, usual);
        }
        let filter = choices.below(3);
        saved.0.push(filter as u8);
        if filter > 0 {
            saved.field(choices.mostly(KEY_PREFIX));
        }
        if filter > 1 {
            saved.field(choices.mostly(&[0, 0, 0, 0, 0, 0, 0, 8]));
        }
    }
    saved.seal(choices)
}

pub fn state(choices: &mut Choices<'_>, uuid: u64) -> Vec<u8> {
    let (mut saved, role) = (Saved::new(b'E'), choices.pick(&[2, 3, 3, 4, 5, 0, 1]));
    saved.0.push(role);
    if role < 2 {
        return saved.seal(choices);
    }
    let lost_through = choices.below(HIGH + 2);
    saved.seqno(choices, lost_through);
    let moving_to = choices.pick(&["", "b"]);
    saved.field(choices.mostly(moving_to.as_bytes()));
    let chains = choices.below(3);
    saved.0.push(chains as u8);
    for _ in 0..chains {
        let names = choices.pick::<&[&str]>(&[&["a"], &["a", "b"], &["b", "", "c", "d"]]);
        saved.0.push(names.len() as u8);
        for name in names {
            saved.field(choices.mostly(name.as_bytes()));
        }
    }
    for age in (0..=choices.below(3)).rev() {
        let uuid = choices.mostly(uuid.wrapping_add(age as u64));
        saved.0.extend(uuid.to_be_bytes());
        saved.seqno(choices, 3 * age);
    }
    saved.seal(choices)
}

/// With its key.
pub fn record(choices: &mut Choices<'_>) -> (u64, Vec<u8>) {
    let key = choices.below(HIGH + 1);
    let mut saved = Saved::new(if key == 0 { b'G' } else { b'N' });
    if key == 0 {
        let (start, end) = choices.pick(&[(0, 0), (2, HIGH + 2)]);
        let [prepared, completed, purged] = [(); 3].map(|()| choices.below(HIGH + 1));
        for usual in [start, end, prepared, completed, purged] {
            saved.seqno(choices, usual);
        }
    } else {
        let kind = choices.pick(&[2, 2, 4, 5]);
        saved.0.extend([kind, choices.mostly(0), choices.mostly(0)]);
        for level_cas_or_revision in [1 + choices.below(3), 1, 0] {
            saved.seqno(choices, level_cas_or_revision);
        }
        let collection = if kind == 2 {
            choices.pick(&COLLECTIONS)
        } else {
            8
        };
        for field in [collection, 0, 0] {
            saved.0.extend(choices.mostly(field).to_be_bytes());
        }
        for _ in ["key", "value"] {
            let usual = choices.pick(&KEYS);
            saved.field(choices.mostly(usual));
        }
    }
    (choices.near(key as u64).0, saved.seal(choices))
}
