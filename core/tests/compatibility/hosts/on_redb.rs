//! A host on the redb adapter.

use redb::{Database, ReadableTable, TableDefinition};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Edit, Engine};
use tempfile::TempDir;

use super::host::{Host, Table, USERS, table_of};
use crate::feeds::{Feed, Rows};

pub struct OnRedb {
    pub feed: RedbFeed,
    folder: TempDir,
}

fn definition(name: &str) -> TableDefinition<'_, &'static [u8], &'static [u8]> {
    TableDefinition::new(name)
}

impl OnRedb {
    pub const FILE: &str = "feed.redb";

    pub fn database(folder: &TempDir) -> Database {
        Database::create(folder.path().join(Self::FILE)).unwrap()
    }

    pub fn options(config: Config) -> Options {
        Options::new(config).table(definition(USERS.0)).verify(true)
    }

    pub fn open(folder: TempDir, config: Config) -> Self {
        let feed = RedbFeed::attach(Self::database(&folder), Self::options(config)).unwrap();
        Self { feed, folder }
    }

    pub fn close(self) -> TempDir {
        self.feed.close().unwrap();
        self.folder
    }
}

impl Feed for OnRedb {
    fn engine(&self) -> &Engine {
        self.feed.engine()
    }
}

impl Host for OnRedb {
    fn create(config: Config) -> Self {
        Self::open(TempDir::new().unwrap(), config)
    }

    fn reopen(self, config: Config) -> Self {
        Self::open(self.close(), config)
    }

    fn write(&self, edits: &[Edit<'_>]) {
        let txn = self.feed.begin_write().unwrap();
        for &edit in edits {
            let mut table = txn.open_table(definition(table_of(edit))).unwrap();
            table.apply(edit).unwrap().unwrap();
        }
        txn.commit().unwrap();
    }

    fn create_table(&self, (name, id): Table) {
        self.engine().create_collection(id, name).unwrap();
    }

    fn drop_table(&self, (name, _): Table) {
        self.feed.drop_table(definition(name)).unwrap();
    }

    fn rows(&self, (name, _): Table) -> Rows {
        let txn = self.feed.database().begin_read().unwrap();
        let table = txn.open_table(definition(name)).unwrap();
        let rows = table.iter().unwrap().map(Result::unwrap);
        rows.map(|(key, value)| (key.value().into(), value.value().into()))
            .collect()
    }
}
