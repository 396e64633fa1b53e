//! What the workload of every host leaves in format 2, where that differs from format 1.

use seqfeed::Op;

use crate::format_1::check_described_as;
use crate::format_1::contents::{PARTITIONS, change, prepared_at, stamped};
use crate::hosts::{Host, ORDERS, USERS};
use crate::workload::SavedElsewhere;

/// `host` has just been opened.
pub fn check_whole(host: impl Host, elsewhere: &SavedElsewhere) {
    // Format 1 has no transactions, no terms, and no chain on a replica.
    let mut partitions = PARTITIONS;
    partitions[1] = "dead at 11, purged 0, prepared 11, branches from [3, 0], +orders -9, \
                     unconfirmed, 4 open, nodes [a b ?] [a c]";
    partitions[3] = "replica at 5, purged 2, prepared 5, branches from [3, 0], +orders, 1 open, \
                     nodes [source away]";
    partitions[5] = "dead at 4, purged 0, prepared 0, branches from [3, 0], +orders -9, term 1, \
                     moving to b";
    let prepared = |seqno| prepared_at(USERS, seqno);
    let commits = [
        change((1, 12), Op::Put, "edgar", "prepared", stamped(ORDERS)),
        change((1, 13), Op::Delete, "barbara", "", prepared(9)),
        change((1, 14), Op::Put, "emmy", "with anita", prepared(10)),
        change((1, 15), Op::Delete, "anita", "", prepared(11)),
    ];
    check_described_as(host, elsewhere, partitions, &commits);
}
