//! An ordinary redb program: notes in one file, and a word index in another. To bring the index up
//! to date, it reads every note again. `notes_fed.rs` is the same program with a feed.

use std::path::Path;

use redb::{Database, MultimapTableDefinition, TableDefinition, WriteTransaction};
use redb::{ReadableDatabase, ReadableMultimapTable, ReadableTable};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const NOTES: TableDefinition<u64, &str> = TableDefinition::new("notes");

const TEXTS: TableDefinition<u64, &str> = TableDefinition::new("texts");
const WORDS: MultimapTableDefinition<&str, u64> = MultimapTableDefinition::new("words");

struct Notebook {
    notes: Database,
    index: Database,
}

impl Notebook {
    fn open(folder: &Path) -> Result<Self> {
        let notes = Database::create(folder.join("notes.redb"))?;
        let index = Database::create(folder.join("index.redb"))?;
        Ok(Self { notes, index })
    }

    fn add(&self, text: &str) -> Result {
        let txn = self.notes.begin_write()?;
        {
            let mut notes = txn.open_table(NOTES)?;
            let last = notes.last()?.map_or(0, |(id, _)| id.value());
            notes.insert(last + 1, text)?;
        }
        Ok(txn.commit()?)
    }

    fn remove_those_with(&self, word: &str) -> Result {
        let txn = self.notes.begin_write()?;
        (txn.open_table(NOTES)?).retain(|_, text| !text.contains(word))?;
        Ok(txn.commit()?)
    }

    /// Returns how many notes it has read.
    fn update_index(&self) -> Result<usize> {
        let (txn, mut count) = (self.index.begin_write()?, 0);
        txn.delete_table(TEXTS)?;
        txn.delete_multimap_table(WORDS)?;
        for row in self.notes.begin_read()?.open_table(NOTES)?.iter()? {
            let (id, text) = row?;
            index_note(&txn, (id.value(), Some(text.value())))?;
            count += 1;
        }
        txn.commit()?;
        Ok(count)
    }

    fn search(&self, word: &str) -> Result<Vec<u64>> {
        let words = self.index.begin_read()?.open_multimap_table(WORDS)?;
        words.get(word)?.map(|id| Ok(id?.value())).collect()
    }
}

/// Replaces what the index has of a note.
fn index_note(txn: &WriteTransaction, (id, text): (u64, Option<&str>)) -> Result {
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

/// Returns how many notes the index has read after the restart.
fn run(folder: &Path) -> Result<usize> {
    let notebook = Notebook::open(folder)?;
    for text in ["blue sea", "blue sky", "red sky", "green sea", "blue moon"] {
        notebook.add(text)?;
    }
    notebook.update_index()?;
    assert_eq!(notebook.search("blue")?, [1, 2, 5]);

    notebook.add("blue whale")?;
    notebook.remove_those_with("moon")?;
    drop(notebook);
    let notebook = Notebook::open(folder)?;
    let count = notebook.update_index()?;
    assert_eq!(notebook.search("blue")?, [1, 2, 6]);
    Ok(count)
}

fn main() -> Result {
    let count = run(tempfile::tempdir()?.path())?;
    println!("after the restart, the index has read {count} notes");
    Ok(())
}

#[test]
fn the_index_reads_every_note_again() {
    assert_eq!(run(tempfile::tempdir().unwrap().path()).unwrap(), 5);
}
