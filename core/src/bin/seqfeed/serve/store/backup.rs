//! The store that `seqfeed backup` fills. It is a node's store, but its file has a temporary name
//! until it is whole and verified, so a backup that was interrupted can be neither checked nor
//! served.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use redb::TableDefinition;
use redb::backends::FileBackend;
use seqfeed::net::Client;
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Engine, Role};

use super::{FILE_NAME, builder, verify_untouched};
use crate::access::Access;
use crate::collections::DEFAULT_COLLECTION;
use crate::files::private_options;
use crate::serve::folder;
use crate::serve::settings::{self, Settings};

const UNFINISHED_NAME: &str = "seqfeed.redb.unfinished";
/// After an I/O error on another thread, redb says only that there has been one.
const CANNOT_WRITE: &str = "cannot write the copy; see whether its disk is full";
const CACHE_BYTES: usize = 256 << 20;
/// Nothing reads the feed of a backup, so it needs little memory for recent changes.
const FEED_MEMORY_BYTES: usize = 8 << 20;

pub(super) fn check_finished(folder: &Path) -> Result<()> {
    ensure!(
        fs::symlink_metadata(folder.join(UNFINISHED_NAME)).is_err(),
        "{} holds a backup that has not finished; unless that is still running, delete the folder and take another",
        folder.display()
    );
    Ok(())
}

/// Dropping it before [`finish`](Self::finish) removes what it has created.
pub struct BackupStore {
    feed: RedbFeed,
    file: UnfinishedFile,
}

struct UnfinishedFile {
    folder: PathBuf,
    is_new_folder: bool,
}

impl UnfinishedFile {
    fn path(&self) -> PathBuf {
        self.folder.join(UNFINISHED_NAME)
    }
}

impl Drop for UnfinishedFile {
    fn drop(&mut self) {
        if fs::remove_file(self.path()).is_ok() && self.is_new_folder {
            let _ = fs::remove_dir(&self.folder);
        }
    }
}

impl BackupStore {
    /// Creates empty replicas named `name`, partitioned as `source` is. The folder must be new or empty.
    pub fn create(path: &Path, name: &str, source: &Client, access: &Access) -> Result<Self> {
        let partitions = (source.partition_count(), source.partition_rule());
        let mut settings = Settings::new(name.to_owned(), partitions)?;
        // A restore must not open the data to more people than the node did.
        (settings.has_user, settings.has_tls) = (access.has_user(), access.has_tls());

        let is_new_folder = !path.exists();
        folder::create(path)?;
        ensure!(
            fs::read_dir(path)?.next().is_none(),
            "the folder is not empty; give a new one"
        );
        let opened =
            (private_options().read(true).create_new(true)).open(path.join(UNFINISHED_NAME))?;
        let file = UnfinishedFile {
            folder: path.to_owned(),
            is_new_folder,
        };
        let mut builder = builder(false);
        builder.set_cache_size(CACHE_BYTES);
        let database = builder.create_with_backend(FileBackend::new(opened))?;
        settings::write_before_attach(&database, &settings)?;
        let config = Config::new()
            .partitions(settings.partitions)
            .role(Role::Replica)
            .memory_budget_bytes(FEED_MEMORY_BYTES);
        let options = Options::new(config)
            .table(TableDefinition::<&[u8], &[u8]>::new(DEFAULT_COLLECTION))
            .partition_by(settings.rule());
        let feed = RedbFeed::attach(database, options)?;
        Ok(Self { feed, file })
    }

    pub fn engine(&self) -> &Engine {
        self.feed.engine()
    }

    /// Returns the file's length. Fails if the store can no longer be written, as on a full disk.
    pub fn checked_bytes(&self) -> Result<u64> {
        self.feed.sync().context(CANNOT_WRITE)?;
        Ok(fs::metadata(self.file.path())?.len())
    }

    /// Closes the store, verifies every page, and gives it its name. Returns its length.
    pub fn finish(self) -> Result<u64> {
        let Self { feed, file } = self;
        feed.close().context(CANNOT_WRITE)?;
        ensure!(
            verify_untouched(&file.path())?.is_some(),
            "the copy does not read back as it was written"
        );
        let bytes = fs::metadata(file.path())?.len();
        fs::rename(file.path(), file.folder.join(FILE_NAME))?;
        folder::sync(&file.folder)?;
        Ok(bytes)
    }
}
