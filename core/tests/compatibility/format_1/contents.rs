//! What the fixtures of format 1 hold. None of it may change.

use seqfeed::{Metadata, Op, PartitionId, Seqno};

use crate::feeds::Seen;
use crate::hosts::{NOTES, ORDERS, Table, USERS, only};

/// Each partition's description just after the fixtures are opened. Only 0 starts a branch then.
pub const PARTITIONS: [&str; 8] = [
    "active at 17, purged 6, prepared 0, branches from [17, 12, 0], +orders -9",
    "dead at 9, purged 0, prepared 9, branches from [3, 0], +orders -9, unconfirmed, 2 open, \
     nodes [a b ?] [a c]",
    "replica at 0, purged 0, prepared 0, branches from [3, 0], partial, behind",
    "replica at 5, purged 2, prepared 5, branches from [3, 0], +orders, 1 open",
    "pending at 3, purged 0, prepared 0, branches from [3, 0], +orders +notes",
    "dead at 4, purged 0, prepared 0, branches from [3, 0], +orders -9, moving to b",
    "absent",
    "absent",
];

/// The UUIDs of each partition's saved branches, newest first.
pub const UUIDS: [[u64; 2]; 6] = [
    [0xa25a_19b3_45f3_00d7, 0xbcc4_1c82_6f0d_3a07],
    [0xf00b_89f4_894b_c6c6, 0xd2b5_8cc7_9085_fd56],
    [0x78b7_cdb2_6db3_3975, 0xab1e_146d_5a80_112e],
    [0xa2a0_92c6_b088_2cb1, 0x74d8_a30c_6a09_6f55],
    [0xfcf3_cb39_8748_3431, 0xedd2_f3dd_f072_073e],
    [0x12a1_bb72_c8c0_ea4d, 0x0380_6317_35ca_c62e],
];

/// Each partition's high seqno in the store.
pub const HIGH_SEQNOS: [(PartitionId, u64); 8] = [
    (0, 17),
    (1, 9),
    (2, 2),
    (3, 5),
    (4, 3),
    (5, 4),
    (6, 0),
    (7, 3),
];

pub fn stamped(table: Table) -> Metadata {
    let mut metadata = only(table);
    metadata.cas = 0x0102_0304_0506_0708;
    metadata.revision = 0x1112_1314_1516_1718;
    metadata.flags = 0x2122_2324;
    metadata.expiry = 0x3132_3334;
    metadata.datatype = 1;
    metadata
}

/// A synchronous write with no CAS gets the seqno of its prepare as one.
pub fn prepared_at(table: Table, seqno: u64) -> Metadata {
    let mut metadata = only(table);
    metadata.cas = seqno;
    metadata
}

pub fn change(at: (PartitionId, u64), op: Op, key: &str, value: &str, metadata: Metadata) -> Seen {
    Seen {
        partition: at.0,
        seqno: Seqno(at.1),
        op,
        key: key.into(),
        value: value.into(),
        metadata,
    }
}

pub fn put(at: (PartitionId, u64), key: &str, value: &str) -> Seen {
    change(at, Op::Put, key, value, only(USERS))
}

/// Returns what a subscriber gets from the start.
pub fn feed() -> Vec<Seen> {
    vec![
        put((0, 3), "ada", &"a".repeat(1500)),
        change((0, 8), Op::Put, "margaret", "1969", stamped(ORDERS)),
        put((0, 11), "eve", &"e".repeat(900)),
        put((0, 12), "", "the empty key"),
        put((0, 13), "margaret", "second"),
        change((0, 15), Op::Delete, "vera", "", only(USERS)),
        change((0, 16), Op::Expire, "adele", "", stamped(USERS)),
        put((0, 17), "joan", ""),
        put((1, 3), "barbara", "in 1"),
        put((1, 5), "emmy", "in two partitions"),
        change((1, 7), Op::Put, "anita", "committed", prepared_at(USERS, 6)),
        change((3, 3), Op::Put, "grace", "replicated", stamped(USERS)),
        change((4, 3), Op::Put, "brian", "in 4", only(NOTES)),
        put((5, 3), "niklaus", "in 5"),
    ]
}

/// Returns what partition 2 has of its source's snapshot.
pub fn partial() -> Vec<Seen> {
    vec![
        put((2, 1), "edsger", "arrived"),
        put((2, 2), "hedy", &"h".repeat(40_000)),
    ]
}

pub fn rest_of_the_snapshot() -> Seen {
    put((2, 3), "ivan", &"i".repeat(50_000))
}
