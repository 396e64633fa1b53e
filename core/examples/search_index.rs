//! A word index, in a file of its own, kept in step with a redb database.
//!
//! Each batch and its position go in one transaction of the index, so after any restart the index
//! goes on from exactly what it holds.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use redb::{
    Database, MultimapTableDefinition, ReadableDatabase, ReadableMultimapTable, ReadableTable,
    TableDefinition, WriteTransaction,
};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{
    Batch, CollectionChange, Config, EndReason, Engine, Event, PartitionId, Position, Positions,
    Request, partition_of,
};

type Result<T = ()> = std::result::Result<T, seqfeed::BoxError>;

/// A partition, a collection and a key: the order in which the feed can take documents away.
type Id<'a> = (PartitionId, u32, &'a [u8]);

const TEXTS: TableDefinition<Id, &str> = TableDefinition::new("texts");
const WORDS: MultimapTableDefinition<&str, Id> = MultimapTableDefinition::new("words");
const POSITIONS: TableDefinition<PartitionId, &[u8]> = TableDefinition::new("positions");

struct Index(Database);

#[derive(Debug, Default, PartialEq)]
struct Work {
    changes: usize,
    rollbacks: usize,
}

impl Index {
    fn open(path: &Path) -> Result<Self> {
        let database = Database::create(path)?;
        let txn = database.begin_write()?;
        txn.open_table(POSITIONS)?;
        txn.open_multimap_table(WORDS)?;
        txn.commit()?;
        Ok(Self(database))
    }

    /// Without `until_now`, this would follow the engine until it closes.
    fn catch_up(&self, engine: &Engine) -> Result<Work> {
        let mut feed = engine.subscribe(Request::from_positions(self.positions()?).until_now())?;
        let mut work = Work::default();
        while let Some(event) = feed.recv()? {
            match event {
                Event::Batch(batch) => work.changes += self.apply(&batch)?,
                // The index keeps no older state, so the start is the only place to go back to.
                // Removing just what is above the bound would lose the versions that it replaced.
                Event::Rollback(rollback) => {
                    self.forget(rollback.partition())?;
                    feed.resume(rollback.start_over())?;
                    work.rollbacks += 1;
                }
                Event::End(end) if end.reason() == EndReason::Deleted => {
                    self.forget(end.partition())?;
                }
                _ => {}
            }
        }
        Ok(work)
    }

    fn positions(&self) -> Result<Positions> {
        let table = self.0.begin_read()?.open_table(POSITIONS)?;
        let rows = table.iter()?;
        rows.map(|row| Ok(Position::from_bytes(row?.1.value())?))
            .collect()
    }

    /// Returns how many changes there were.
    fn apply(&self, batch: &Batch) -> Result<usize> {
        let (txn, partition) = (self.0.begin_write()?, batch.partition());
        for change in batch {
            let id = (partition, change.metadata().collection, change.key());
            let text = String::from_utf8_lossy(change.value());
            set_text(&txn, id, (!change.op().is_tombstone()).then_some(&text))?;
        }
        // After the changes, some of which may be in it. Its keys get no tombstones.
        for change in batch.collection_changes() {
            if let CollectionChange::Dropped { id } = change {
                remove_all(&txn, partition, Some(id))?;
            }
        }
        txn.open_table(POSITIONS)?
            .insert(partition, &*batch.position().to_bytes())?;
        txn.commit()?;
        Ok(batch.changes().count())
    }

    fn forget(&self, partition: PartitionId) -> Result {
        let txn = self.0.begin_write()?;
        remove_all(&txn, partition, None)?;
        txn.open_table(POSITIONS)?.remove(partition)?;
        Ok(txn.commit()?)
    }

    /// The keys of the documents that have `word`, in order.
    fn search(&self, word: &str) -> Result<Vec<String>> {
        let mut keys = BTreeSet::new();
        for id in self.0.begin_read()?.open_multimap_table(WORDS)?.get(word)? {
            keys.insert(id?.value().2.escape_ascii().to_string());
        }
        Ok(Vec::from_iter(keys))
    }
}

/// A change does not carry the old value, so the index keeps each text to know what to take out.
fn set_text(txn: &WriteTransaction, id: Id<'_>, text: Option<&str>) -> Result {
    let (mut texts, mut words) = (txn.open_table(TEXTS)?, txn.open_multimap_table(WORDS)?);
    if let Some(old) = texts.remove(id)? {
        for word in old.value().split_whitespace() {
            words.remove(word, id)?;
        }
    }
    if let Some(text) = text {
        texts.insert(id, text)?;
        for word in text.split_whitespace() {
            words.insert(word, id)?;
        }
    }
    Ok(())
}

/// Removes a partition's documents, or just those of one collection.
fn remove_all(txn: &WriteTransaction, partition: PartitionId, collection: Option<u32>) -> Result {
    let (mut texts, mut words) = (txn.open_table(TEXTS)?, txn.open_multimap_table(WORDS)?);
    let partition_rows = (partition, 0, &[][..])..(partition + 1, 0, &[][..]);
    let goes = |id: Id<'_>, _: &str| collection.is_none_or(|dropped| id.1 == dropped);
    for row in texts.extract_if(partition_rows, goes)? {
        let (id, text) = row?;
        for word in text.value().split_whitespace() {
            words.remove(word, id.value())?;
        }
    }
    Ok(())
}

type Documents = TableDefinition<'static, &'static [u8], &'static [u8]>;

const PARTITIONS: u16 = 2;
const BOOKS: Documents = TableDefinition::new("books");
const DRAFTS: Documents = TableDefinition::new("drafts");

fn attach(path: &Path) -> Result<RedbFeed> {
    let options = Options::new(Config::new().partitions(PARTITIONS)).table(BOOKS);
    Ok(RedbFeed::attach(Database::create(path)?, options)?)
}

fn write(feed: &RedbFeed, table: Documents, key: &str, text: Option<&str>) -> Result {
    let txn = feed.begin_write()?;
    match text {
        Some(text) => {
            _ = txn
                .open_table(table)?
                .insert(key.as_bytes(), text.as_bytes())?
        }
        None => _ = txn.open_table(table)?.remove(key.as_bytes())?,
    }
    Ok(txn.commit()?)
}

fn main() -> Result {
    let folder = tempfile::tempdir()?;
    let [source, backup, words] = ["source", "backup", "words"].map(|n| folder.path().join(n));
    let (feed, index) = (attach(&source)?, Index::open(&words)?);
    write(&feed, BOOKS, "atlas", Some("blue sea"))?;
    write(&feed, BOOKS, "diary", Some("blue sky"))?;
    write(&feed, BOOKS, "novel", Some("blue moon"))?;
    index.catch_up(feed.engine())?;
    assert_eq!(index.search("blue")?, ["atlas", "diary", "novel"]);

    println!("both restart, and the index gets only what it has missed");
    write(&feed, BOOKS, "novel", None)?;
    drop((feed, index));
    fs::copy(&source, &backup)?;
    let (feed, index) = (attach(&source)?, Index::open(&words)?);
    assert_eq!(index.catch_up(feed.engine())?.changes, 1);
    assert_eq!(index.search("blue")?, ["atlas", "diary"]);

    println!("the source is restored from a backup, and the index rolls back");
    write(&feed, BOOKS, "atlas", Some("red sea"))?;
    index.catch_up(feed.engine())?;
    assert_eq!(index.search("blue")?, ["diary"]);
    drop(feed);
    let feed = attach(&backup)?;
    // In both partitions: their positions name branches that began after the backup.
    assert_eq!(index.catch_up(feed.engine())?.rollbacks, 2);
    assert_eq!(index.search("blue")?, ["atlas", "diary"]);
    assert!(index.search("red")?.is_empty());

    println!("a table is dropped, and an equal key in another stays");
    feed.create_table(DRAFTS)?;
    write(&feed, DRAFTS, "atlas", Some("green sea"))?;
    index.catch_up(feed.engine())?;
    assert_eq!(index.search("green")?, ["atlas"]);
    feed.drop_table(DRAFTS)?;
    index.catch_up(feed.engine())?;
    assert!(index.search("green")?.is_empty());
    assert_eq!(index.search("sea")?, ["atlas"]);

    println!("a partition is deleted, and the other stays");
    let partition = partition_of(b"atlas", PARTITIONS);
    feed.engine().delete_partition(partition)?;
    index.catch_up(feed.engine())?;
    assert_eq!(index.search("blue")?, ["diary"]);
    assert_eq!(index.catch_up(feed.engine())?, Work::default());
    Ok(())
}

#[test]
fn runs() -> Result {
    main()
}
