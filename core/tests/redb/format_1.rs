//! Writes the tables of format 1, and cuts their migration short.

use redb::TableDefinition;
use seqfeed::stores::redb::RedbFeed;

use crate::adapters::migration::{OldFeed, OldRows};
use crate::disk::Disk;
use crate::support::*;

pub const OLD_TABLE: Definition = TableDefinition::new("seqfeed.blocks");

fn old<K: redb::Key + 'static>(name: &str) -> TableDefinition<'_, K, &'static [u8]> {
    TableDefinition::new(name)
}

pub fn write_format_1(db: &Database, rows: &OldRows) {
    plain_write(db, |txn| {
        txn.open_table(META)
            .unwrap()
            .insert("catalog", &*rows.catalog)
            .unwrap();
        for (name, row) in [
            ("seqfeed.states", &rows.state),
            ("seqfeed.heads", &rows.seqnos),
        ] {
            txn.open_table(old::<u16>(name))
                .unwrap()
                .insert(0, &**row)
                .unwrap();
        }
        let [mut blocks, mut marks, _] = ["seqfeed.blocks", "seqfeed.marks", "seqfeed.ledger"]
            .map(|name| txn.open_table(old::<(u16, u64)>(name)).unwrap());
        let mut last = 0;
        for entries in rows.entries.chunks(15) {
            last += entries.len() as u64;
            blocks
                .insert((0, last), &*with_crc(&entries.concat()))
                .unwrap();
            marks.insert((0, last), &*with_crc(&[0; 9])).unwrap();
        }
        txn.open_table(old::<u16>("seqfeed.tips")).unwrap();
        txn.open_table(old::<u64>("seqfeed.journal")).unwrap();
        txn.open_table(old::<(u32, u8, u16)>("seqfeed.members"))
            .unwrap();
    });
}

#[test]
fn a_migration_of_many_batches_survives_a_disk_that_fails_at_any_stage() {
    let original = Disk::default();
    let old = OldFeed::write(&share(original.open()), 2400);
    let attach = |db| RedbFeed::attach(db, options(1).verify(true));
    let mut failures = 0;
    for writes in (0..).step_by(5) {
        let disk = original.after_crash();
        let db = disk.open();
        disk.fail_after_writes(writes);
        if attach(db).is_ok() {
            break;
        }
        failures += 1;
        for left in [disk.after_crash(), Disk::with_bytes(disk.bytes())] {
            old.check(&attach(left.open()).unwrap());
        }
    }
    assert!(failures > 5, "{failures} failures");
}
