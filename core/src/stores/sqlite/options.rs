//! What to feed, and how often to look.

use std::time::Duration;

use crate::engine::Config;
use crate::history::Positions;
use crate::stores::map;

/// The default collection cannot be left out, so it is an empty table. SQLite reserves its name.
const DEFAULT_TABLE: &str = "sqlite_default";

/// How to [attach](super::SqliteFeed::attach) a feed to a database. No method blocks.
///
/// There is no retention, since the feed reads each row as it is now, and never sees every version.
///
/// # Examples
///
/// ```
/// use std::time::Duration;
///
/// use seqfeed::stores::sqlite::{Options, SqliteFeed};
/// use seqfeed::Config;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("app.db");
/// let app = rusqlite::Connection::open(&path)?;
/// app.execute_batch("CREATE TABLE users (name TEXT); CREATE TABLE logins (token TEXT)")?;
///
/// let options = Options::new(Config::new())
///     .table("users")
///     .poll_interval(Duration::from_millis(100));
/// assert_eq!(SqliteFeed::attach(&path, options)?.tables(), ["users"]);
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) history: map::Options,
    /// Empty for all of them.
    pub(super) tables: Vec<String>,
    pub(super) verify: bool,
    pub(super) poll_interval: Duration,
    pub(super) busy_timeout: Duration,
    pub(super) step_time: Duration,
    pub(super) backlog_bytes: usize,
    pub(super) least_rest: Duration,
    pub(super) positions: Positions,
}

impl Options {
    /// Feeds every table, also those that are created later, except virtual tables and their shadow
    /// tables. The partition count in `config` must be the same at every attach.
    pub fn new(config: Config) -> Self {
        Self {
            history: map::Options::new(config).table(DEFAULT_TABLE),
            tables: Vec::new(),
            verify: false,
            poll_interval: Duration::from_millis(10),
            busy_timeout: Duration::from_secs(30),
            step_time: Duration::from_millis(20),
            backlog_bytes: 64 << 20,
            least_rest: Duration::from_secs(60),
            positions: Positions::new(),
        }
    }

    /// Feeds the tables that are named so, and adds no others. As in SQL, ASCII case is ignored.
    ///
    /// A table stays fed until the feed is [detached](super::SqliteFeed::detach), even if an attach
    /// leaves it out.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.tables.push(name.into());
        self
    }

    /// Has the attach fail, and leave the feed with the tables that it had, unless a subscriber could
    /// resume from `positions` with the [tables](Self::table) that are named, or with all if none is.
    pub fn check_positions(self, positions: Positions) -> Self {
        Self { positions, ..self }
    }

    /// Whether the attach waits for the comparison of the tables with the feed's copy, which otherwise
    /// runs in the background. It finds the writes that fire no trigger. Off by default.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// How often the feed looks for commits, of which SQLite tells no other process: every 10 ms by
    /// default, and at most every millisecond.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = interval.max(Duration::from_millis(1));
        self
    }

    /// How long `attach`, `catch_up` and a subscription that [ends now](crate::Request::until_now) wait
    /// for a lock on the database: 30 s by default. A running feed logs a warning after this long, and goes on waiting.
    pub fn busy_timeout(mut self, timeout: Duration) -> Self {
        self.busy_timeout = timeout;
        self
    }

    /// As [`map::Options::keep_tombstones`].
    pub fn keep_tombstones(mut self, count: u64) -> Self {
        self.history = self.history.keep_tombstones(count);
        self
    }

    /// Makes each step of the drain as short as it can be, and keeps this much backlog in memory.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn small_steps(mut self, backlog_bytes: usize) -> Self {
        (self.step_time, self.backlog_bytes) = (Duration::ZERO, backlog_bytes);
        self
    }

    /// Has the background comparison rest for at least this long, and not for a minute.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn least_rest(self, least_rest: Duration) -> Self {
        Self { least_rest, ..self }
    }
}
