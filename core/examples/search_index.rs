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

/// A document's partition, collection and key. In this order, the documents of a deleted partition
/// or a dropped collection are adjacent.
type DocumentId<'a> = (PartitionId, u32, &'a [u8]);

const TEXTS: TableDefinition<DocumentId, &str> = TableDefinition::new("texts");
const WORDS: MultimapTableDefinition<&str, DocumentId> = MultimapTableDefinition::new("words");
const POSITIONS: TableDefinition<PartitionId, &[u8]> = TableDefinition::new("positions");

struct Index(Database);

#[derive(Debug, Default, PartialEq)]
struct Applied {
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

    /// Applies all that the index has missed. Without `until_now`, this would follow the engine
    /// until it closes.
    fn catch_up(&self, engine: &Engine) -> Result<Applied> {
        let mut feed = engine.subscribe(Request::from_positions(self.positions()?).until_now())?;
        let mut applied = Applied::default();
        while let Some(event) = feed.recv()? {
            match event {
                Event::Batch(batch) => applied.changes += self.apply(&batch)?,
                // The index keeps no older state, so it can only roll back to the start.
                // Removing just what is above the bound would lose the versions that it replaced.
                Event::Rollback(rollback) => {
                    self.forget(rollback.partition())?;
                    feed.resume(rollback.start_over())?;
                    applied.rollbacks += 1;
                }
                Event::End(end) if end.reason() == EndReason::Deleted => {
                    self.forget(end.partition())?;
                }
                _ => {}
            }
        }
        Ok(applied)
    }

    fn positions(&self) -> Result<Positions> {
        let table = self.0.begin_read()?.open_table(POSITIONS)?;
        let rows = table.iter()?;
        rows.map(|row| Ok(Position::from_bytes(row?.1.value())?))
            .collect()
    }

    /// Applies a batch and saves its position. Returns how many changes there were.
    fn apply(&self, batch: &Batch) -> Result<usize> {
        let (txn, partition) = (self.0.begin_write()?, batch.partition());
        for change in batch {
            let id = (partition, change.metadata().collection, change.key());
            let text = String::from_utf8_lossy(change.value());
            set_text(&txn, id, (!change.op().is_tombstone()).then_some(&text))?;
        }
        // A dropped collection's keys get no tombstones. The drop is applied last, because some of
        // the batch's changes may be in that collection.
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

    /// Returns the keys of the documents that contain `word`, in order.
    fn search(&self, word: &str) -> Result<Vec<String>> {
        let mut keys = BTreeSet::new();
        for id in self.0.begin_read()?.open_multimap_table(WORDS)?.get(word)? {
            keys.insert(id?.value().2.escape_ascii().to_string());
        }
        Ok(Vec::from_iter(keys))
    }
}

/// A change does not carry the old value, so the index keeps each text to know what to take out.
fn set_text(txn: &WriteTransaction, id: DocumentId<'_>, text: Option<&str>) -> Result {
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
    let is_removed = |id: DocumentId<'_>, _: &str| collection.is_none_or(|dropped| id.1 == dropped);
    for row in texts.extract_if(partition_rows, is_removed)? {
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
    let (key, mut table) = (key.as_bytes(), txn.open_table(table)?);
    match text {
        Some(text) => _ = table.insert(key, text.as_bytes())?,
        None => _ = table.remove(key)?,
    }
    drop(table);
    Ok(txn.commit()?)
}

fn main() -> Result {
    let folder = tempfile::tempdir()?;
    let [source, backup, words] =
        ["source", "backup", "words"].map(|name| folder.path().join(name));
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
    // Both partitions roll back, because their positions name branches that began after the backup.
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
    assert_eq!(index.catch_up(feed.engine())?, Applied::default());
    Ok(())
}

#[test]
fn runs() -> Result {
    main()
}
