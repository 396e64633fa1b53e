//! A host on the fjall adapter.

use fjall::{Database, Keyspace, KeyspaceCreateOptions};
use seqfeed::stores::fjall::{FjallFeed, Options};
use seqfeed::{Config, Edit, Engine};
use tempfile::TempDir;

use super::host::{Host, Table, USERS, table_of};
use crate::feeds::{Feed, Rows};

pub struct OnFjall {
    pub feed: FjallFeed,
    pub database: Database,
    folder: TempDir,
}

impl OnFjall {
    pub fn database(folder: &TempDir) -> Database {
        Database::builder(folder).open().unwrap()
    }

    pub fn keyspace(db: &Database, name: &str) -> Keyspace {
        assert!(db.keyspace_exists(name), "there is no keyspace {name}");
        db.keyspace(name, KeyspaceCreateOptions::default).unwrap()
    }

    pub fn plain_rows(db: &Database, name: &str) -> Rows {
        let rows = Self::keyspace(db, name).iter();
        let rows = rows.map(|row| row.into_inner().unwrap());
        rows.map(|(key, value)| (key.to_vec(), value.to_vec()))
            .collect()
    }

    pub fn options(config: Config) -> Options {
        Options::new(config).table(USERS.0).verify(true)
    }

    pub fn open(folder: TempDir, config: Config) -> Self {
        let database = Self::database(&folder);
        let feed = FjallFeed::attach(database.clone(), Self::options(config)).unwrap();
        Self {
            feed,
            database,
            folder,
        }
    }

    pub fn close(self) -> TempDir {
        self.feed.close().unwrap();
        self.folder
    }
}

impl Feed for OnFjall {
    fn engine(&self) -> &Engine {
        self.feed.engine()
    }
}

impl Host for OnFjall {
    fn create(config: Config) -> Self {
        Self::open(TempDir::new().unwrap(), config)
    }

    /// The host flushes first, so that some rows are in fjall's tables, and later ones in its
    /// journal.
    fn reopen(self, config: Config) -> Self {
        let db = &self.database;
        for name in db.list_keyspace_names() {
            Self::keyspace(db, &name)
                .rotate_memtable_and_wait()
                .unwrap();
        }
        Self::open(self.close(), config)
    }

    fn write(&self, edits: &[Edit<'_>]) {
        let txn = self.feed.begin_write().unwrap();
        for &edit in edits {
            let mut table = txn.open_table(table_of(edit)).unwrap();
            table.apply(edit).unwrap().unwrap();
        }
        txn.commit().unwrap();
    }

    fn create_table(&self, (name, id): Table) {
        self.engine().create_collection(id, name).unwrap();
    }

    fn drop_table(&self, (name, _): Table) {
        self.feed.drop_table(name).unwrap();
    }

    /// No keyspace holds the empty key, so the feed has that row.
    fn rows(&self, (name, _): Table) -> Rows {
        let mut rows = Self::plain_rows(&self.database, name);
        let meta = Self::keyspace(&self.database, "seqfeed.meta");
        let empty = meta.get(format!("empty-key:{name}")).unwrap();
        rows.extend(empty.map(|value| (Vec::new(), value.to_vec())));
        rows
    }
}
