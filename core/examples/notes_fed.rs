//! `notes_plain.rs` with a feed. The index saves its positions with its rows, so after any restart it
//! reads only the notes that have changed.
//!
//! If the notes are restored from a backup, `update_index` fails until the index's file is deleted.
//! `search_index.rs` answers such a rollback itself.

use std::path::Path;

use redb::{Database, MultimapTableDefinition, TableDefinition, WriteTransaction};
use redb::{ReadableDatabase, ReadableMultimapTable, ReadableTable};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Positions, Request};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const NOTES: TableDefinition<u64, &str> = TableDefinition::new("notes");

const TEXTS: TableDefinition<u64, &str> = TableDefinition::new("texts");
const WORDS: MultimapTableDefinition<&str, u64> = MultimapTableDefinition::new("words");
const SAVED: TableDefinition<(), Vec<u8>> = TableDefinition::new("positions");

struct Notebook {
    notes: RedbFeed,
    index: Database,
}

impl Notebook {
    fn open(folder: &Path) -> Result<Self> {
        let notes = Database::create(folder.join("notes.redb"))?;
        let notes = RedbFeed::attach(notes, Options::new(Config::new()).table(NOTES))?;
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
        let saved = txn.open_table(SAVED)?.get(())?.map(|row| row.value());
        let saved = saved.map_or(Ok(Positions::new()), |bytes| Positions::from_bytes(&bytes))?;
        let request = Request::from_positions(saved).until_now();
        let mut feed = self.notes.engine().subscribe(request)?;
        for batch in feed.batches() {
            for change in self.notes.decoder(NOTES)?.changes(&batch?) {
                index_note(&txn, change?)?;
                count += 1;
            }
        }
        (txn.open_table(SAVED)?).insert((), feed.positions().to_bytes())?;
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
fn the_index_reads_only_what_has_changed() {
    assert_eq!(run(tempfile::tempdir().unwrap().path()).unwrap(), 2);
}

/// Each line of the program that is added, removed or replaced counts as one.
#[test]
fn under_15_lines_differ_from_the_plain_program() {
    let [plain, fed] = [include_str!("notes_plain.rs"), include_str!("notes_fed.rs")].map(|text| {
        let lines = text.lines().skip_while(|line| line.starts_with("//!"));
        Vec::from_iter(lines.take_while(|line| *line != "#[test]").map(str::trim))
    });
    // This is the edit distance. Each row is that from a start of `plain` to every start of `fed`.
    let mut row = Vec::from_iter(0..=fed.len());
    for old in plain {
        let mut next = vec![row[0] + 1];
        for (at, new) in fed.iter().enumerate() {
            let replaced = row[at] + usize::from(old != *new);
            next.push(replaced.min(row[at + 1] + 1).min(next[at] + 1));
        }
        row = next;
    }
    let changed = row[fed.len()];
    assert!((1..15).contains(&changed), "{changed} lines differ");
}
