//! The settings, keys and values for the targets that open an engine. Those engines have no
//! threads: a target steps their background work itself, so that an input always replays the same
//! way.

use std::collections::BTreeMap;
use std::time::Instant;

use seqfeed::dcp::Features;
use seqfeed::dcp::wire::{Compressor, Datatype};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, DurabilityLevel, PartitionId, Seqno, Stepper};

use crate::Choices;

pub const PARTITIONS: u16 = 2;
/// There are few keys, so that changes often hit the same one.
pub const KEYS: [&[u8]; 5] = [b"a", b"b", b"c", b"d", b""];
pub const COLLECTIONS: [u32; 4] = [0, 0, 8, 9];
pub const LEVELS: [DurabilityLevel; 3] = [
    DurabilityLevel::Majority,
    DurabilityLevel::MajorityAndPersistOnActive,
    DurabilityLevel::PersistOnMajority,
];
/// No input needs this many steps, so reaching the limit means that something loops for ever.
pub const MAX_STEPS: usize = 100_000;

/// The seqno of each live key, by collection.
pub type Keys = BTreeMap<(u32, Vec<u8>), Seqno>;

/// The memory budget is so small that a few changes send a reader to the store.
pub fn config(seed: u64) -> Config {
    Config::new()
        .partitions(PARTITIONS)
        .memory_budget_bytes(4096)
        .seed(seed)
}

pub fn keys_in(store: &MemoryStore, partition: PartitionId) -> Keys {
    let mut keys = Keys::new();
    store.for_each(partition, |change| {
        let key = (change.metadata().collection, change.key().to_vec());
        keys.insert(key, change.seqno());
    });
    keys
}

pub fn run_until_idle(stepper: &mut Stepper<'_>, now: Instant) {
    let is_idle = (0..MAX_STEPS).any(|_| !stepper.step(now));
    assert!(is_idle, "the engine's work never ends");
}

pub fn partition(choices: &mut Choices<'_>) -> PartitionId {
    choices.one_in(8).into()
}

pub fn features(choices: &mut Choices<'_>) -> Features {
    let mut features = Features::NONE;
    features.collections = !choices.one_in(4);
    features.snappy = !choices.one_in(8);
    features.xattrs = !choices.one_in(8);
    features
}

/// Returns a datatype, and a value that usually matches it.
pub fn value(choices: &mut Choices<'_>) -> (Datatype, Vec<u8>) {
    const WITH_XATTRS: &[u8] = b"\0\0\0\x11\0\0\0\x04a\0b\0\0\0\0\x05_s\0t\0body";
    let compressed = |value| {
        let mut scratch = Vec::new();
        Compressor::new().compress(value, &mut scratch).unwrap();
        scratch
    };
    match choices.below(32) {
        ..20 => (Datatype::empty(), vec![choices.any()]),
        20..28 => (Datatype::empty(), vec![7; choices.pick(&[300, 900, 3000])]),
        28 => (Datatype::XATTR, WITH_XATTRS.into()),
        29 => (Datatype::XATTR | Datatype::SNAPPY, compressed(WITH_XATTRS)),
        30 => (Datatype::JSON | Datatype::SNAPPY, compressed(b"[]")),
        _ => (
            Datatype::from_bits_retain(choices.any()),
            choices.bytes(24).into(),
        ),
    }
}
