//! A redb or a fjall database, with a feed or without, behind one interface.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use redb::{ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::stores::fjall::FjallFeed;
use seqfeed::stores::map::{Feed, FeedOptions};
use seqfeed::stores::redb::RedbFeed;
use seqfeed::{Config, Durability};

use crate::workload::Tally;

const TABLE_NAME: &str = "rows";
pub const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new(TABLE_NAME);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatabaseKind {
    Redb,
    Fjall,
}

/// How a feed differs from one with the default options.
#[derive(Clone, Copy, Debug)]
pub struct FeedSettings {
    pub partitions: u16,
    pub has_inline_values: bool,
    /// Only redb has this.
    pub has_quick_repair: bool,
}

impl FeedSettings {
    pub const DEFAULT: Self = Self {
        partitions: 1,
        has_inline_values: false,
        has_quick_repair: false,
    };
    pub const INLINE: Self = Self {
        has_inline_values: true,
        ..Self::DEFAULT
    };

    fn options<A: Default>(self) -> FeedOptions<A> {
        let options = FeedOptions::new(Config::new().partitions(self.partitions));
        if self.has_inline_values {
            options.inline_value_bytes(usize::MAX)
        } else {
            options
        }
    }
}

#[allow(missing_debug_implementations, reason = "fjall's types have none")]
pub enum Database {
    PlainRedb(redb::Database),
    FedRedb(RedbFeed),
    PlainFjall(fjall::Database, fjall::Keyspace),
    FedFjall(FjallFeed),
}

impl Database {
    /// Opens the database in `folder`, with the store's default settings.
    pub fn open(folder: &Path, kind: DatabaseKind, feed: Option<FeedSettings>) -> Result<Self> {
        let redb = || redb::Database::create(folder.join("bench.redb"));
        let fjall = || fjall::Database::builder(folder).open();
        Ok(match (kind, feed) {
            (DatabaseKind::Redb, None) => Self::PlainRedb(redb()?),
            (DatabaseKind::Redb, Some(feed)) => {
                let options: seqfeed::stores::redb::Options = feed.options();
                Self::FedRedb(RedbFeed::attach(
                    redb()?,
                    options.table(TABLE).quick_repair(feed.has_quick_repair),
                )?)
            }
            (DatabaseKind::Fjall, None) => {
                let database = fjall()?;
                let keyspace = database.keyspace(TABLE_NAME, Default::default)?;
                Self::PlainFjall(database, keyspace)
            }
            (DatabaseKind::Fjall, Some(feed)) => Self::FedFjall(FjallFeed::attach(
                fjall()?,
                feed.options::<()>().table(TABLE_NAME),
            )?),
        })
    }

    pub fn feed(&self) -> Option<&Feed> {
        match self {
            Self::FedRedb(feed) => Some(feed),
            Self::FedFjall(feed) => Some(feed),
            Self::PlainRedb(_) | Self::PlainFjall(..) => None,
        }
    }

    pub fn commit<'a>(
        &self,
        rows: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        durability: Durability,
    ) -> Result<()> {
        let is_synced = durability == Durability::Synced;
        match self {
            Self::PlainRedb(database) => {
                let mut transaction = database.begin_write()?;
                if !is_synced {
                    transaction.set_durability(redb::Durability::None)?;
                }
                let mut table = transaction.open_table(TABLE)?;
                for (key, value) in rows {
                    table.insert(key, value)?;
                }
                drop(table);
                transaction.commit()?;
            }
            Self::FedRedb(feed) => commit_with_feed(feed, rows, durability)?,
            Self::PlainFjall(database, keyspace) => {
                let mut batch = database.batch();
                if is_synced {
                    batch = batch.durability(Some(fjall::PersistMode::SyncData));
                }
                rows.for_each(|(key, value)| batch.insert(keyspace, key, value));
                batch.commit()?;
            }
            Self::FedFjall(feed) => {
                let mut transaction = feed.begin_write()?;
                transaction.set_durability(durability);
                let mut table = transaction.open_table(TABLE_NAME)?;
                for (key, value) in rows {
                    table.insert(key, value)?;
                }
                transaction.commit()?;
            }
        }
        Ok(())
    }

    /// Reads every row of the user's table.
    pub fn scan(&self) -> Result<Tally> {
        let mut tally = Tally::default();
        let mut scan_redb = |transaction: redb::ReadTransaction| {
            transaction.open_table(TABLE)?.iter()?.try_for_each(|row| {
                let (key, value) = row?;
                tally.add(key.value(), value.value());
                anyhow::Ok(())
            })
        };
        match self {
            Self::PlainRedb(database) => scan_redb(database.begin_read()?)?,
            Self::FedRedb(feed) => scan_redb(feed.database().begin_read()?)?,
            Self::PlainFjall(_, keyspace) => (keyspace.iter())
                .try_for_each(|row| row.into_inner().map(|(key, value)| tally.add(&key, &value)))?,
            Self::FedFjall(feed) => (feed.snapshot().range(TABLE_NAME, ..)?)
                .try_for_each(|row| row.map(|(key, value)| tally.add(&key, &value)))?,
        }
        Ok(tally)
    }
}

pub fn commit_with_feed<'a>(
    feed: &RedbFeed,
    rows: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    durability: Durability,
) -> Result<()> {
    let mut transaction = feed.begin_write()?;
    transaction.set_durability(durability);
    let mut table = transaction.open_table(TABLE)?;
    for (key, value) in rows {
        table.insert(key, value)?;
    }
    drop(table);
    Ok(transaction.commit()?)
}

/// The disk that the files under `path` take. Space that a sparse file only reserves is left out.
pub fn disk_bytes(path: &Path) -> Result<u64> {
    match path.is_dir() {
        true => path
            .read_dir()?
            .map(|entry| disk_bytes(&entry?.path()))
            .sum(),
        false => Ok(path.metadata()?.blocks() * 512),
    }
}
