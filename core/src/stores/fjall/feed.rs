//! A fjall database with its feed.

use std::fmt;
use std::ops::Deref;

use fjall::Database;

use super::format_1::FjallFiles;
use super::map::{FeedSnapshot, FjallMap};
use crate::engine::Engine;
use crate::stores::map::{AttachError, Feed, Options, WriteError};
use crate::sync::Arc;

/// A change feed over some keyspaces of a fjall database. It has the methods of a [`Feed`] too.
///
/// Share it by reference or in an `Arc`. Dropping it closes the engine and lets go of the
/// database; [`close`](Self::close) syncs first.
///
/// # Examples
///
/// [The module](super) shows a subscriber. Reads go through a snapshot.
///
/// ```
/// use seqfeed::stores::fjall::{FjallFeed, Options};
/// use seqfeed::Config;
///
/// # let folder = tempfile::tempdir()?;
/// let db = fjall::Database::builder(folder.path()).open()?;
/// let feed = FjallFeed::attach(db, Options::new(Config::new()).table("users"))?;
/// let before = feed.snapshot();
///
/// let txn = feed.begin_write()?;
/// txn.open_table("users")?.insert(b"ada", b"1815")?;
/// txn.commit()?;
///
/// assert_eq!(before.get("users", "ada")?, None);
/// assert_eq!(feed.snapshot().get("users", "ada")?.as_deref(), Some(&b"1815"[..]));
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct FjallFeed {
    feed: Feed,
    map: Arc<FjallMap>,
}

impl FjallFeed {
    /// Opens the feed of `db`, or starts one, and adopts the rows of each table that is new to it.
    /// A table that does not exist is created with fjall's default options.
    ///
    /// Blocks on fjall. Adopting, verifying and migrating read every row.
    ///
    /// # Errors
    ///
    /// As [`Feed::attach`]. Also if `db` has a feed already.
    pub fn attach(db: Database, options: Options) -> Result<Self, AttachError> {
        let map = Arc::new(FjallMap::new(db)?);
        let feed = Feed::attach_adapter(map.clone(), &options, Some(&FjallFiles::read(&map)?))?;
        Ok(Self { feed, map })
    }

    /// Migrates `db` as [`attach`](Self::attach) does, but starts no engine or thread.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn migrate(
        db: Database,
        options: &Options,
    ) -> Result<Arc<dyn crate::stores::map::Map>, AttachError> {
        let map = Arc::new(FjallMap::new(db)?);
        crate::stores::map::migrate(map.clone(), options, &FjallFiles::read(&map)?)?;
        Ok(map)
    }

    /// The tables as they are now, for reading. It never waits for a commit. A snapshot from the
    /// database itself can have part of a batch that is being committed.
    pub fn snapshot(&self) -> FeedSnapshot<'_> {
        self.map.open_snapshot()
    }

    /// As [`Feed::close`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn close(self) -> Result<(), WriteError> {
        self.feed.close()
    }
}

impl Deref for FjallFeed {
    type Target = Feed;

    fn deref(&self) -> &Feed {
        &self.feed
    }
}

impl AsRef<Engine> for FjallFeed {
    fn as_ref(&self) -> &Engine {
        self.engine()
    }
}

impl fmt::Debug for FjallFeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FjallFeed").field(&self.feed).finish()
    }
}
