//! Migrations of the fixtures that fail, and of what a crash of the old release can leave.

use std::fs;

use redb::{ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::stores::fjall::FjallFeed;
use seqfeed::stores::redb::{AttachError, FileError, RedbFeed};
use seqfeed::{Position, Request, Seqno};
use tempfile::TempDir;

use super::checks::check_whole;
use super::fixtures::{FIXTURES, elsewhere};
use crate::disk::Disk;
use crate::feeds::{applied, format_1_entry, read_all, rollback_bound, with_crc};
use crate::hosts::{Host, ORDERS, OnFjall, OnRedb, USERS, config};

const RECORDS: &str = "seqfeed.records";

#[test]
fn a_redb_migration_survives_a_disk_that_fails_at_any_write() {
    let original = fs::read(FIXTURES.unpack("redb.sz").path().join(OnRedb::FILE)).unwrap();
    for writes in 0.. {
        let disk = Disk::with_bytes(original.clone());
        let db = disk.open();
        disk.fail_after_writes(writes);
        // Any other error comes after the migration, from an engine that has begun a branch.
        let Err(AttachError::File(_)) = RedbFeed::attach(db, OnRedb::options(config())) else {
            return assert!(writes > 5, "{writes} writes");
        };
        // A power cut keeps what was synced, and a kill all that was written.
        for left in [disk.after_crash(), disk] {
            let folder = TempDir::new().unwrap();
            fs::write(folder.path().join(OnRedb::FILE), left.bytes()).unwrap();
            check_whole(OnRedb::open(folder, config()), &elsewhere());
        }
    }
}

fn assert_damaged(refused: Option<AttachError>, row: impl std::fmt::Debug) {
    assert!(
        matches!(refused, Some(AttachError::File(FileError::Damaged(_)))),
        "{row:?}: {refused:?}"
    );
}

fn flipped(row: &[u8]) -> Vec<u8> {
    let mut row = row.to_vec();
    *row.last_mut().unwrap() ^= 1;
    row
}

/// Damages each row in turn, in a copy of its own, so that the migration stops at every stage.
fn damage_each_redb_row<K: redb::Key + 'static>(name: &str) {
    let table = TableDefinition::<K, &[u8]>::new(name);
    let rows = {
        let folder = FIXTURES.unpack("redb.sz");
        let db = OnRedb::database(&folder);
        let table = db.begin_read().unwrap().open_table(table).unwrap();
        let rows = table.iter().unwrap().map(Result::unwrap);
        Vec::from_iter(rows.map(|(key, row)| {
            (
                K::as_bytes(&key.value()).as_ref().to_vec(),
                row.value().to_vec(),
            )
        }))
    };
    for (key, sound) in rows.into_iter().filter(|(key, _)| key != b"format") {
        let folder = FIXTURES.unpack("redb.sz");
        let with_row = |row: &[u8]| {
            let db = OnRedb::database(&folder);
            let txn = db.begin_write().unwrap();
            txn.open_table(table)
                .unwrap()
                .insert(K::from_bytes(&key), row)
                .unwrap();
            txn.commit().unwrap();
            db
        };
        assert_damaged(
            RedbFeed::attach(with_row(&flipped(&sound)), OnRedb::options(config())).err(),
            (name, &key),
        );
        drop(with_row(&sound));
        check_whole(OnRedb::open(folder, config()), &elsewhere());
    }
}

#[test]
fn a_damaged_redb_row_stops_the_migration_and_costs_nothing() {
    damage_each_redb_row::<&str>("seqfeed.meta");
    damage_each_redb_row::<u64>("seqfeed.journal");
    for name in ["seqfeed.states", "seqfeed.heads", "seqfeed.tips"] {
        damage_each_redb_row::<u16>(name);
    }
    for name in ["seqfeed.blocks", "seqfeed.marks", "seqfeed.ledger"] {
        damage_each_redb_row::<(u16, u64)>(name);
    }
}

#[test]
fn a_damaged_fjall_row_stops_the_migration_and_costs_nothing() {
    let original = FIXTURES.unpack("fjall.sz");
    let records = OnFjall::plain_rows(&OnFjall::database(&original), RECORDS);
    // The migration needs neither the index nor the list of tombstones, and `p` rows are empty.
    for (key, sound) in records.iter().filter(|(key, _)| !b"ipt".contains(&key[0])) {
        let folder = FIXTURES.unpack("fjall.sz");
        let db = OnFjall::database(&folder);
        let set = |row: &[u8]| OnFjall::keyspace(&db, RECORDS).insert(key, row).unwrap();
        set(&flipped(sound));
        assert_damaged(
            FjallFeed::attach(db.clone(), OnFjall::options(config())).err(),
            key,
        );
        set(sound);
        drop(db);
        check_whole(OnFjall::open(folder, config()), &elsewhere());
    }
}

/// A kill just before the old keyspace is deleted leaves both histories.
#[test]
fn a_fjall_keyspace_that_outlives_its_migration_is_deleted_and_not_read() {
    let folder = FIXTURES.unpack("fjall.sz");
    let records = OnFjall::plain_rows(&OnFjall::database(&folder), RECORDS);
    let host = OnFjall::open(folder, config());
    host.write(&[seqfeed::Edit::put(b"eve", b"after the upgrade")]);
    let (rows, folder) = (host.rows(USERS), host.close());
    {
        let db = OnFjall::database(&folder);
        let old = db.keyspace(RECORDS, Default::default).unwrap();
        records
            .into_iter()
            .for_each(|(key, row)| old.insert(key, row).unwrap());
    }
    let host = OnFjall::open(folder, config());
    assert!(!host.database.keyspace_exists(RECORDS));
    assert_eq!(host.rows(USERS), rows);
    assert_eq!(
        host.feed
            .metadata(&host.feed.snapshot(), 0, b"eve")
            .unwrap()
            .unwrap()
            .0,
        Seqno(18)
    );
}

/// Partition 0 had `lynn` in the notes, at seqno 7, until it dropped them.
#[test]
fn a_fjall_removal_that_was_cut_short_is_finished() {
    let folder = FIXTURES.unpack("fjall.sz");
    {
        let db = OnFjall::database(&folder);
        let left: [(&[u8], Vec<u8>); 4] = [
            (
                b"c\0\0\0\0\0\0\0\0\0\x07",
                with_crc(&format_1_entry(Seqno(7), 9, b"lynn", b"dropped")),
            ),
            (
                b"i\0\0\0\0\0\x09lynn",
                with_crc(b"\x07\0\0\0\0\0\0\0\x1f\0\0\0\0"),
            ),
            (b"w\0\0\0\0\0\x09", with_crc(b"notes")),
            (b"oemptied", Vec::new()),
        ];
        for (key, row) in left {
            OnFjall::keyspace(&db, RECORDS).insert(key, row).unwrap();
        }
        OnFjall::keyspace(&db, "notes")
            .insert("lynn", "dropped")
            .unwrap();
        db.keyspace("emptied", Default::default).unwrap();
        // These were to be deleted too, unless they are fed or have rows.
        db.keyspace("refilled", Default::default)
            .unwrap()
            .insert("key", "")
            .unwrap();
        for key in ["orefilled", "oorders"] {
            OnFjall::keyspace(&db, RECORDS).insert(key, "").unwrap();
        }
    }
    let host = OnFjall::open(folder, config());
    assert_eq!(
        ["emptied", "refilled"].map(|name| host.database.keyspace_exists(name)),
        [false, true]
    );
    check_whole(host, &elsewhere());
}

#[test]
fn a_fjall_reset_that_was_cut_short_adopts_every_row_afresh() {
    for is_cleared in [false, true] {
        let folder = FIXTURES.unpack("fjall.sz");
        let db = OnFjall::database(&folder);
        let meta = OnFjall::keyspace(&db, "seqfeed.meta");
        // Eight partitions, and two tables that have ids and are not adopted.
        let catalog = b"\x08\0\x01\0\0\0\0\x05\0\0\0users\x03\x08\0\0\0\x06\0\0\0orders";
        meta.insert("catalog", with_crc(catalog)).unwrap();
        meta.insert("resetting", "").unwrap();
        if is_cleared {
            OnFjall::keyspace(&db, RECORDS).clear().unwrap();
        }
        let mut rows = [USERS, ORDERS].map(|table| OnFjall::plain_rows(&db, table.0));
        rows[0].insert(Vec::new(), b"the empty key".to_vec());
        drop((meta, db));

        let host = OnFjall::open(folder, config()).reopen(config());
        assert_eq!([USERS, ORDERS].map(|table| host.rows(table)), rows);
        assert_eq!(
            [USERS, ORDERS].map(|table| applied(&read_all(&host), table.1)),
            rows
        );
        let saved = Position::from_bytes(&elsewhere().positions["consistent"]).unwrap();
        assert_eq!(
            rollback_bound(&host, Request::from_positions(saved).partitions([0])),
            Seqno::ZERO
        );
    }
}
