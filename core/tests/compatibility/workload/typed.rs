//! Leaves a redb replica with typed tables, a partition rule, and a row that another shadows.

use std::cmp::Ordering;

use redb::{Key, TableDefinition, TypeName, Value};
use seqfeed::stores::redb::{Options, PartitionRule, RedbFeed};
use seqfeed::{Config, Role};
use tempfile::TempDir;

use crate::hosts::OnRedb;
use crate::link::Link;

pub const NAMES: TableDefinition<u64, &str> = TableDefinition::new("names");
pub const ITEMS: TableDefinition<(u64, u32), Option<Vec<u16>>> = TableDefinition::new("items");
pub const WORDS: TableDefinition<Word, &str> = TableDefinition::new("words");

/// A key that ignores case.
#[derive(Debug)]
pub struct Word;

impl Value for Word {
    type SelfType<'a> = &'a str;
    type AsBytes<'a> = &'a str;

    fn fixed_width() -> Option<usize> {
        None
    }

    fn from_bytes<'a>(data: &'a [u8]) -> &'a str
    where
        Self: 'a,
    {
        str::from_utf8(data).unwrap()
    }

    fn as_bytes<'a, 'b: 'a>(value: &'a &'b str) -> &'a str {
        value
    }

    fn type_name() -> TypeName {
        TypeName::new("Word")
    }
}

impl Key for Word {
    fn compare(left: &[u8], right: &[u8]) -> Ordering {
        left.to_ascii_lowercase().cmp(&right.to_ascii_lowercase())
    }
}

/// The options but for the table of items.
pub fn partial_options(role: Role) -> Options {
    let options = Options::new(Config::new().partitions(2).role(role)).verify(true);
    (options.partition_by(PartitionRule::Prefix(8)).table(NAMES)).table(WORDS)
}

pub fn attach(folder: &TempDir, role: Role) -> RedbFeed {
    RedbFeed::attach(OnRedb::database(folder), partial_options(role).table(ITEMS)).unwrap()
}

pub fn run() -> TempDir {
    let [sources, folder] = [(); 2].map(|()| TempDir::new().unwrap());
    let (source, replica) = (
        attach(&sources, Role::Active),
        attach(&folder, Role::Replica),
    );
    let txn = source.begin_write().unwrap();
    txn.open_table(NAMES).unwrap().insert(7, "ada").unwrap();
    (txn.open_table(ITEMS)
        .unwrap()
        .insert((7, 1), Some(vec![18, 15])))
    .unwrap();
    txn.open_table(WORDS).unwrap().insert("ada", "old").unwrap();
    txn.commit().unwrap();
    Link::new(source.engine(), replica.engine()).converge();

    // The replica gets the new key, in partition 1, and not the removal of the old one, in 0.
    let txn = source.begin_write().unwrap();
    let mut words = txn.open_table(WORDS).unwrap();
    words.remove("ada").unwrap();
    words.insert("Ada", "shadowed, and not inline").unwrap();
    drop(words);
    txn.commit().unwrap();
    Link::of([1], source.engine(), replica.engine()).converge();
    replica.shrink().unwrap();
    replica.close().unwrap();
    folder
}
