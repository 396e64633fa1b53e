//! Rows that have a right checksum and wrong contents. A feed must report them, and not panic.

use seqfeed::stores::map::{
    AttachError, Damage, Feed, FileError, HISTORY_TABLE, MemoryTables, TableError, WriteError,
};
use seqfeed_fuzz::history::{MemoryMap, options, set_checksum, varint};

/// Returns a history of one partition, with one segment and one run.
fn flushed() -> MemoryTables {
    let map = MemoryMap::new(MemoryTables::default());
    let (feed, _background) = Feed::attach_unthreaded(map.clone(), options(1, false)).unwrap();
    write(&feed).unwrap();
    feed.compact().unwrap();
    map.tables()
}

fn write(feed: &Feed) -> Result<(), seqfeed::BoxError> {
    let transaction = feed.begin_write()?;
    transaction.open_table("users")?.insert(b"key", &[7; 20])?;
    Ok(transaction.commit()?)
}

/// Replaces the last row of a kind. `change` is given its key, and its value without the checksum.
fn edit(tables: &mut MemoryTables, kind: u8, change: impl FnOnce(&mut Vec<u8>, &mut Vec<u8>)) {
    let rows = tables.rows_mut(HISTORY_TABLE);
    let mut key = rows.keys().rfind(|key| key[0] == kind).unwrap().clone();
    let mut row = rows.remove(&key).unwrap();
    row.truncate(row.len() - 4);
    change(&mut key, &mut row);
    row.extend([0; 4]);
    set_checksum(&key, &mut row);
    rows.insert(key, row);
}

fn varints(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().copied().flat_map(varint).collect()
}

/// Attaches, verifies, writes and compacts. Returns the damage that one of those reports.
fn damage_in(tables: MemoryTables) -> Option<Damage> {
    let options = options(1, false).verify(true);
    let error = match Feed::attach_unthreaded(MemoryMap::new(tables), options) {
        Ok((feed, _background)) => write(&feed).and_then(|()| Ok(feed.compact()?)).err()?,
        Err(error) => error.into(),
    };
    let file = match error.downcast::<AttachError>().map(|error| *error) {
        Ok(AttachError::File(file)) => file,
        Ok(AttachError::Table(TableError::Write(WriteError::File(file)))) => file,
        Ok(other) => panic!("{other:?}"),
        Err(error) => match *error.downcast().unwrap() {
            WriteError::File(file) => file,
            other => panic!("{other:?}"),
        },
    };
    match file {
        FileError::Damaged(damage) => Some(damage),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_history_is_sound_until_it_is_edited() {
    assert!(damage_in(flushed()).is_none());
}

#[test]
fn a_count_that_would_overflow_is_damage() {
    // These are the bytes kept, the first retained row, the next run, and the id and the records of the one run.
    for index in 3..8 {
        let mut tables = flushed();
        edit(&mut tables, b'v', |_, row| {
            assert_eq!(row.len(), 8);
            row.splice(index..=index, varint(u64::MAX));
        });
        assert!(matches!(damage_in(tables), Some(Damage::Index)));
    }
    let mut tables = flushed();
    edit(&mut tables, b'i', |key, _| {
        key[1..9].copy_from_slice(&(u64::MAX - 1).to_be_bytes());
    });
    assert!(matches!(damage_in(tables), Some(Damage::Index)));
}

#[test]
fn a_manifest_that_is_ahead_of_the_journal_is_damage() {
    let mut tables = flushed();
    edit(&mut tables, b'v', |_, row| row[0] = 100);
    assert!(matches!(damage_in(tables), Some(Damage::Journal)));
}

#[test]
fn a_dead_list_that_would_overflow_is_damage() {
    let mut tables = flushed();
    edit(&mut tables, b'm', |_, row| {
        *row = varints(&[1, u64::MAX, 0])
    });
    assert!(matches!(damage_in(tables), Some(Damage::Segment(0))));

    let mut tables = flushed();
    for kind in [b'm', b's'] {
        edit(&mut tables, kind, |key, _| key[3..].fill(0xff));
    }
    assert!(matches!(damage_in(tables), Some(Damage::Segment(0))));
}

#[test]
fn an_index_record_of_no_partition_is_damage() {
    let mut tables = flushed();
    // The record ends with its partition, its seqno, its size and its value's checksum.
    edit(&mut tables, b'i', |_, row| {
        let partition = row.len() - 7;
        row[partition] = 1;
        row[partition + 3] ^= 1;
    });
    assert!(matches!(damage_in(tables), Some(Damage::Index)));
}

#[test]
fn a_table_with_no_name_is_never_asked_of_the_map() {
    const RETIRED: u8 = 4;
    let unnamed = |flags| {
        let mut tables = flushed();
        edit(&mut tables, b'c', |_, row| {
            row[0] |= flags;
            row.truncate(row.len() - "users".len());
        });
        tables
    };
    assert!(matches!(damage_in(unnamed(0)), Some(Damage::Catalog)));

    // Its entry is still in the segment, and has its value in the table.
    let options = seqfeed::stores::map::Options::new(seqfeed::Config::new().partitions(1));
    let feed = Feed::attach(MemoryMap::new(unnamed(RETIRED)), options).unwrap();
    let mut subscription = feed
        .engine()
        .subscribe(seqfeed::Request::from_start())
        .unwrap();
    let received = subscription.recv_timeout(std::time::Duration::from_secs(60));
    let failure = format!("{:?}", received.unwrap_err());
    assert!(failure.contains("Damaged(Catalog)"), "{failure}");
    feed.engine().delete_partition(0).unwrap();
}

#[test]
fn a_flush_finds_the_key_of_any_entry_that_it_accepts() {
    const PUT: u64 = 1;
    const HAS_METADATA: u64 = 8;
    let with_entry = |flags, metadata: &[u8], key: &[u8]| {
        let (mut tables, value) = (flushed(), [7; 20]);
        tables.rows_mut("users").insert(key.into(), value.into());
        edit(&mut tables, b'z', |_, row| {
            row.extend(varints(&[0, flags, 2, key.len() as u64, 20]));
            row.extend([metadata, key, &value].concat());
        });
        tables
    };
    // The feed itself leaves out metadata that is all zeros.
    assert!(damage_in(with_entry(PUT | HAS_METADATA, &[0; 25], b"key")).is_none());
    let too_long = with_entry(PUT, &[], &[1; 65_535]);
    assert!(matches!(damage_in(too_long), Some(Damage::Journal)));
}

#[test]
fn too_many_partitions_in_format_1_is_damage() {
    use seqfeed_fuzz::migration::on_redb::{FIXTURE, META, migrate};

    let mut tables = FIXTURE.clone();
    let catalog = tables.rows_mut(META).get_mut(&b"catalog"[..]).unwrap();
    catalog[..2].fill(0xff);
    set_checksum(&[], catalog);
    // This says that partition 1,024 holds collection 8.
    (tables.rows_mut("seqfeed.members")).insert(vec![8, 0, 0, 0, 0, 0, 4], Vec::new());
    assert!(matches!(
        migrate(&tables),
        Err(AttachError::File(FileError::Damaged(Damage::Catalog)))
    ));
}
