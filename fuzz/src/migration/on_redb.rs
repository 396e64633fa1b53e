//! Format 1 on redb, for the `migration` target. Its tables have typed keys, which are kept here as
//! redb encodes them.

use std::sync::LazyLock;

use redb::backends::InMemoryBackend;
use redb::{
    Database, Key, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition,
    WriteTransaction,
};
use seqfeed::stores::map::MemoryTables;
use seqfeed::stores::redb::{AttachError, Options, RedbFeed};

use crate::Choices;
use crate::damage::{self, Rows, set_checksum};

type Bytes = &'static [u8];

/// The functions that read and write a table with one type of key.
struct TypedTable {
    name: &'static str,
    read: fn(&ReadTransaction, &str) -> Rows,
    write: fn(&WriteTransaction, &str, &Rows),
}

const fn table<K: Key + 'static>(name: &'static str) -> TypedTable {
    let (read, write) = (read::<K>, write::<K>);
    TypedTable { name, read, write }
}

pub const META: &str = "seqfeed.meta";
const JOURNAL: &str = "seqfeed.journal";

/// The migration never reads `seqfeed.index`, so that is left out.
const TYPED_TABLES: [TypedTable; 12] = [
    table::<(u16, u64)>("seqfeed.blocks"),
    table::<u64>(JOURNAL),
    table::<&str>(META),
    table::<(u16, u64)>("seqfeed.marks"),
    table::<u16>("seqfeed.heads"),
    table::<u16>("seqfeed.tips"),
    table::<u16>("seqfeed.states"),
    table::<(u16, u64)>("seqfeed.ledger"),
    table::<(u32, u8, u16)>("seqfeed.members"),
    table::<Bytes>("users"),
    table::<Bytes>("orders"),
    table::<Bytes>("notes"),
];

pub static FIXTURE: LazyLock<MemoryTables> = LazyLock::new(|| {
    let (folder, mut tables) = (super::unpack("redb.sz"), MemoryTables::default());
    let database = Database::open(folder.path().join("feed.redb")).unwrap();
    let txn = database.begin_read().unwrap();
    for TypedTable { name, read, .. } in TYPED_TABLES {
        *tables.rows_mut(name) = read(&txn, name);
    }
    tables
});

fn read<K: Key + 'static>(txn: &ReadTransaction, name: &str) -> Rows {
    let table = txn.open_table(TableDefinition::<K, Bytes>::new(name));
    let mut rows = Rows::new();
    for row in table.unwrap().iter().unwrap() {
        let (key, value) = row.unwrap();
        let key = K::as_bytes(&key.value()).as_ref().to_vec();
        rows.insert(key, value.value().to_vec());
    }
    rows
}

fn write<K: Key + 'static>(txn: &WriteTransaction, name: &str, rows: &Rows) {
    let table = txn.open_table(TableDefinition::<K, Bytes>::new(name));
    let mut table = table.unwrap();
    for (key, value) in rows {
        // Damage may leave a key that its type cannot have.
        let is_valid = match K::fixed_width() {
            Some(width) => key.len() == width,
            None => name != META || key.is_ascii(),
        };
        if is_valid {
            table.insert(K::from_bytes(key), value.as_slice()).unwrap();
        }
    }
}

pub(super) fn damaged(choices: &mut Choices<'_>, damages: usize) -> MemoryTables {
    let mut tables = FIXTURE.clone();
    for _ in 0..damages {
        // The blocks and the journal have the entries, and so get more than their share.
        let most = choices.pick(&[2, TYPED_TABLES.len()]);
        let name = TYPED_TABLES[choices.below(most)].name;
        let rows = tables.rows_mut(name);
        if let Some(key) = damage::pick_key(choices, rows) {
            damage::row(choices, rows, key, |_, row| match name {
                JOURNAL => _ = repair_journal_row(row),
                _ => set_checksum(&[], row),
            });
        }
        if name == JOURNAL && !choices.one_in(16) {
            set_journal_keys(rows);
        }
    }
    tables
}

/// A row is `words:u8 bitmap:u64* crc:u32 (end:u32 crc:u32)* part*`. The last part takes up any
/// change in the row's length.
fn repair_journal_row(row: &mut [u8]) -> Option<()> {
    let (header, body) = row.split_at_mut_checked(1 + usize::from(*row.first()?) * 8 + 4)?;
    set_checksum(&[], header);
    let bitmap = &header[1..header.len() - 4];
    let count = bitmap.iter().map(|byte| byte.count_ones()).sum::<u32>() as usize;
    let (listings, parts) = body.split_at_mut_checked(count * 8)?;
    let (listings, mut start) = (listings.as_chunks_mut::<4>().0, 0);
    listings[count.checked_sub(1)? * 2] = (parts.len() as u32).to_le_bytes();
    for [end, crc] in listings.as_chunks_mut().0 {
        let end = u32::from_le_bytes(*end) as usize;
        *crc = crc32fast::hash(parts.get(start..end)?).to_le_bytes();
        start = end;
    }
    Some(())
}

/// A row's key is the journal's size with it.
fn set_journal_keys(rows: &mut Rows) {
    let mut in_order = Vec::from_iter(std::mem::take(rows));
    in_order.sort_by(|a, b| a.0.iter().rev().cmp(b.0.iter().rev()));
    let mut size = 0_u64;
    for (_, row) in in_order {
        size += row.len() as u64;
        rows.insert(size.to_le_bytes().to_vec(), row);
    }
}

/// Returns the tables after the migration.
pub fn migrate(tables: &MemoryTables) -> Result<MemoryTables, AttachError> {
    let database = Database::builder().create_with_backend(InMemoryBackend::new());
    let database = database.unwrap();
    let txn = database.begin_write().unwrap();
    for TypedTable { name, write, .. } in TYPED_TABLES {
        write(&txn, name, tables.rows(name));
    }
    txn.commit().unwrap();
    let map = RedbFeed::migrate(database, &Options::new(super::config()))?;
    Ok(super::copy(&*map))
}
