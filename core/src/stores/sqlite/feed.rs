//! A SQLite database with its feed, and the thread that steps the drain.
//!
//! Any failure but a busy database stops the drain for good, and fences every partition with its
//! cause. So no subscriber goes on waiting for changes that will not come.

use std::cell::LazyCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::backlog::Backlog;
use super::copy::DatabaseCopy;
use super::database::Database;
use super::drain::Drain;
use super::error::Error;
use super::folder::{self, BACKLOG_FILE, Folder, HISTORY_FILE};
use super::map::SqliteMap;
use super::options::Options;
use super::requests::Requests;
use super::schema;
use crate::engine::{Config, Engine};
use crate::store_api::{StoreError, with_causes};
use crate::stores::map::{Feed, SyncStats};
use crate::stream::CatchUpRequest;
use crate::subscription::{Request, SubscribeError};
use crate::sync::{Arc, Mutex, OnceLock, thread};

/// The thread waits for a lock this long at a time, and then sees whether it is to stop.
const THREAD_WAIT: Duration = Duration::from_millis(50);

/// A change feed over the tables of a SQLite database. It takes no writes: those go to the database,
/// through any connection.
///
/// Share it by reference or in an `Arc`. Dropping it stops its thread, `seqfeed-sqlite`, and closes
/// the engine. The triggers stay, and the next attach feeds what was written meanwhile.
///
/// # Examples
///
/// A subscriber gets a write that was made while no feed was running.
///
/// ```
/// use seqfeed::stores::sqlite::{Options, SqliteFeed};
/// use seqfeed::{Config, Op, Request};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("app.db");
/// let app = rusqlite::Connection::open(&path)?;
/// app.execute_batch("CREATE TABLE users (id INTEGER PRIMARY KEY); INSERT INTO users VALUES (1)")?;
/// let feed = SqliteFeed::attach(&path, Options::new(Config::new()))?;
/// let saved = feed.engine().subscribe(Request::from_now())?.positions();
/// feed.close()?;
///
/// app.execute_batch("DELETE FROM users")?;
///
/// let feed = SqliteFeed::attach(&path, Options::new(Config::new()))?;
/// let mut ops = Vec::new();
/// for batch in feed.engine().subscribe(Request::from_positions(saved).until_now())?.batches() {
///     ops.extend(batch?.changes().map(|change| change.op()));
/// }
/// assert_eq!(ops, [Op::Delete]);
/// feed.close()?;
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct SqliteFeed {
    shared: Arc<Shared>,
    thread: Option<(Arc<Requests>, thread::JoinHandle<()>)>,
    added: Vec<String>,
    /// This is last, so that the next feed finds the history closed.
    folder: Folder,
}

struct Shared {
    drain: Mutex<Drain>,
    feed: Feed,
    failure: OnceLock<Arc<Error>>,
    busy_timeout: Duration,
}

impl SqliteFeed {
    /// Opens the feed of the database at `path`, or starts one. It adds a log and triggers to the
    /// database, and keeps its history in a [folder](Self::folder) beside it.
    ///
    /// Blocks until subscribers can have all that has been committed. That reads every row at the
    /// first attach, and after a change of the schema, a restore, or more writes than the log keeps.
    ///
    /// # Errors
    ///
    /// If the file is missing or is not a database, it has a feed already or stays locked, a table or
    /// a row cannot be fed, or the history cannot be used. A first attach that fails removes what it
    /// has added.
    pub fn attach(path: impl AsRef<Path>, options: Options) -> Result<Self, Error> {
        let database = Database::open(path.as_ref(), options.busy_timeout)?;
        let (path, folder) = (database.path.clone(), Folder::lock(&database.path)?);
        let shared = match Shared::open(database, &folder, &options) {
            Ok(shared) => Arc::new(shared),
            Err(error) if folder.is_new => {
                // Triggers that are left do no harm, and the first error is the one that matters.
                let wait = options.busy_timeout.min(Duration::from_secs(1));
                let _ = Database::open(&path, wait).and_then(|each| remove_objects(&each, wait));
                let _ = folder.remove();
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        let added = std::mem::take(&mut shared.drain.lock().added);
        let (requests, woken) = Requests::new();
        let (requests, polled) = (Arc::new(requests), Arc::clone(&shared));
        let (hook, served) = (
            &shared.feed.engine().internals.catch_up,
            Arc::clone(&requests),
        );
        hook.get_or_init(|| Arc::clone(&requests) as _);
        let thread = thread::Builder::new().name("seqfeed-sqlite".to_owned());
        let thread = thread.spawn(move || {
            polled.poll(options.poll_interval, &served, &woken);
            served.stop();
        });
        let thread = thread.map_err(|cause| folder::failed(&folder.path, cause))?;
        Ok(Self {
            shared,
            thread: Some((requests, thread)),
            added,
            folder,
        })
    }

    /// Removes all that feeds have added: the log and the triggers, and the folder with the history.
    /// Returns the names of those tables and triggers, and the folder if there was one. After another
    /// attach, every subscriber rolls back to the start.
    ///
    /// If the database is gone, it removes the folder alone.
    ///
    /// Blocks on the database, and waits up to 30 s for its lock.
    ///
    /// # Errors
    ///
    /// If the file and the folder are both missing, the file is not a database, a feed is attached to it,
    /// it stays locked, or the folder cannot be removed. Another call finishes the work.
    pub fn detach(path: impl AsRef<Path>) -> Result<(Vec<String>, Option<PathBuf>), Error> {
        let wait = Options::new(Config::new()).busy_timeout;
        let (path, folder) = (path.as_ref(), Folder::path_for(path.as_ref()));
        let database = match Database::open(path, wait) {
            Err(Error::Open(cause))
                if cause.kind() == io::ErrorKind::NotFound && folder.is_dir() =>
            {
                return Folder::lock(path)?
                    .remove()
                    .map(|()| (Vec::new(), Some(folder)));
            }
            opened => opened?,
        };
        let old_folder = Some(Folder::path_for(&database.path)).filter(|path| path.exists());
        let folder = Folder::lock(&database.path)?;
        let removed = remove_objects(&database, wait);
        if removed.is_ok() || old_folder.is_none() {
            folder.remove()?;
        }
        Ok((removed?, old_folder))
    }

    /// Feeds now all that has been committed, which otherwise takes until the next poll. A
    /// subscription that [ends now](crate::Request::until_now) does this itself.
    ///
    /// Blocks on the database and the disk, and never on a subscriber.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`], after which the feed goes on, or [`Error::Stopped`].
    pub fn catch_up(&self) -> Result<(), Error> {
        let (shared, mut drain) = (&self.shared, self.shared.drain.lock());
        // A snapshot that the thread has open may be from before this call.
        shared.guard(&mut drain, |drain| drain.database.end())?;
        let step = |drain: &mut Drain| drain.step(&shared.feed, shared.busy_timeout);
        while !shared.guard(&mut drain, step)? {}
        Ok(())
    }

    /// Takes one step of the thread's work, and returns whether the feed has then caught up.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn step(&self) -> Result<bool, Error> {
        let shared = &self.shared;
        let step = |drain: &mut Drain| drain.step(&shared.feed, shared.busy_timeout);
        shared.guard(&mut shared.drain.lock(), step)
    }

    /// Why the feed has stopped, if it has. Wait-free.
    pub fn failure(&self) -> Option<&Error> {
        self.shared.failure.get().map(|cause| &**cause)
    }

    /// The engine, for subscribing and serving. Make no writes through it. Wait-free.
    pub fn engine(&self) -> &Engine {
        self.shared.feed.engine()
    }

    /// The [collection](crate::Metadata::collection) of a table's changes, if it is fed. ASCII case is
    /// ignored. A table keeps its collection when it is dropped and created again.
    ///
    /// Blocks while the feed is reading the database.
    pub fn collection(&self, table_name: &str) -> Option<u32> {
        let drain = self.shared.drain.lock();
        self.shared.feed.collection(drain.spelling_of(table_name)?)
    }

    /// The name of the table whose changes are in a collection. Lock-free.
    pub fn table_name(&self, collection: u32) -> Option<String> {
        self.shared.feed.table_name(collection)
    }

    /// The tables that are fed, and those that were until they were dropped. Blocks as
    /// [`collection`](Self::collection) does.
    pub fn tables(&self) -> Vec<String> {
        let drain = self.shared.drain.lock();
        drain.table_names().map(str::to_owned).collect()
    }

    /// The tables and triggers that this attach created in the database. Wait-free.
    pub fn added(&self) -> &[String] {
        &self.added
    }

    /// The folder that holds the history: the database's path with `-seqfeed` after it. Wait-free.
    pub fn folder(&self) -> &Path {
        &self.folder.path
    }

    /// As [`Feed::sync_stats`].
    pub fn sync_stats(&self) -> SyncStats {
        self.shared.feed.sync_stats()
    }

    /// As [`Feed::compact`]. The application's writers do not wait for it.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn compact(&self) -> Result<(), Error> {
        Ok(self.shared.feed.compact()?)
    }

    /// Stops the thread, syncs the history, and closes the engine. Blocks on all three.
    ///
    /// # Errors
    ///
    /// If the feed had stopped, or the sync fails. It is closed all the same.
    pub fn close(mut self) -> Result<(), Error> {
        self.stop_thread();
        self.shared.check_running()?;
        Ok(self.shared.feed.sync()?)
    }

    fn stop_thread(&mut self) {
        if let Some((requests, thread)) = self.thread.take() {
            requests.stop();
            let _ = thread.join();
        }
    }
}

fn remove_objects(database: &Database, wait: Duration) -> Result<Vec<String>, Error> {
    database.begin_read(wait)?;
    let names = schema::ours(&database.connection)?;
    database.end()?;
    if !names.is_empty() {
        database.write(wait, |connection| Ok(schema::remove_ours(connection)?))?;
    }
    Ok(names)
}

/// Fails unless a subscriber could resume from the options' positions. A table that has no
/// collection yet is in no position's filter, so only a position with no filter suits it.
fn check_positions(feed: &Feed, drain: &Drain, options: &Options) -> Result<(), Error> {
    let collection = |name: &String| feed.collection(drain.spelling_of(name)?);
    let collections: Option<Vec<_>> = options.tables.iter().map(collection).collect();
    let mut request = Request::from_positions(options.positions.clone());
    if let Some(collections) = collections.filter(|each| !each.is_empty()) {
        request = request.collections(collections);
    }
    match feed.engine().subscribe(request) {
        Err(cause @ (SubscribeError::WiderFilter(_) | SubscribeError::Unknown(_))) => {
            Err(Error::Positions(cause))
        }
        _ => Ok(()),
    }
}

impl Shared {
    fn open(database: Database, folder: &Folder, options: &Options) -> Result<Self, Error> {
        let files = folder.files()?;
        let map = Arc::new(SqliteMap::open(folder.path.join(HISTORY_FILE))?);
        let feed = Feed::attach_adapter(Arc::clone(&map) as _, &options.history, None)?;
        let backlog = Backlog::new(folder.path.join(BACKLOG_FILE), options.backlog_bytes)?;
        let mut drain = Drain::new(
            database,
            files,
            DatabaseCopy::load(&feed, map, backlog)?,
            options,
        )?;
        // A new feed has no collections yet, and is removed whole if the check fails afterwards.
        if !folder.is_new {
            check_positions(&feed, &drain, options)?;
        }
        while !drain.step(&feed, options.busy_timeout)? || (options.verify && drain.is_verifying())
        {
        }
        if folder.is_new {
            check_positions(&feed, &drain, options)?;
        }
        Ok(Self {
            drain: Mutex::new(drain),
            feed,
            failure: OnceLock::new(),
            busy_timeout: options.busy_timeout,
        })
    }

    fn check_running(&self) -> Result<(), Error> {
        (self.failure.get()).map_or(Ok(()), |cause| Err(Error::Stopped(Arc::clone(cause))))
    }

    /// Runs `work` unless the feed has stopped, and stops it if that fails.
    fn guard<T>(
        &self,
        drain: &mut Drain,
        work: impl FnOnce(&mut Drain) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.check_running()?;
        let cause = match catch_unwind(AssertUnwindSafe(|| work(drain))) {
            Ok(outcome @ (Ok(_) | Err(Error::Busy))) => return outcome,
            Ok(Err(cause)) => cause,
            Err(_) => Error::Panicked,
        };
        let _ = drain.database.end();
        tracing::error!(cause = ?with_causes(&cause), "the feed has stopped");
        let (cause, engine) = (
            self.failure.get_or_init(|| cause.into()),
            self.feed.engine(),
        );
        for id in 0..engine.partition_count() {
            let _ = engine.fence_partition(id, Arc::clone(cause));
        }
        Err(Error::Stopped(Arc::clone(cause)))
    }

    fn poll(&self, interval: Duration, requests: &Requests, woken: &Receiver<()>) {
        let (mut pause, mut unlocked_at) = (interval, Instant::now());
        // These were made before the open snapshot began. Each has the time at which it was taken.
        let mut taken: Vec<(CatchUpRequest, Instant)> = Vec::new();
        let mut warned_at = unlocked_at;
        loop {
            let _ = woken.recv_timeout(pause);
            if requests.is_stopped() {
                return;
            }
            taken.retain(|(request, _)| request.is_awaited());
            let mut drain = self.drain.lock();
            if !drain.database.is_reading() {
                taken.extend((requests.take().into_iter()).map(|each| (each, Instant::now())));
            }
            let stepped = self.guard(&mut drain, |drain| drain.step(&self.feed, THREAD_WAIT));
            drop(drain);
            let is_idle = !matches!(stepped, Ok(false));
            match stepped {
                Ok(is_caught_up) => {
                    (unlocked_at, warned_at) = (Instant::now(), Instant::now());
                    if is_caught_up {
                        self.answer(taken.drain(..), Ok(()));
                    }
                }
                Err(Error::Busy) => {
                    let is_late = |(_, since): &mut (_, Instant)| {
                        unlocked_at.max(*since).elapsed() >= self.busy_timeout
                    };
                    self.answer(taken.extract_if(.., is_late), Err(Error::Busy));
                    if warned_at.elapsed() >= self.busy_timeout.max(Duration::from_secs(1)) {
                        tracing::warn!(
                            "the feed is waiting for another connection to unlock the database"
                        );
                        warned_at = Instant::now();
                    }
                }
                Err(stopped) => {
                    taken.extend((requests.take().into_iter()).map(|each| (each, Instant::now())));
                    return self.answer(taken.into_iter(), Err(stopped));
                }
            }
            pause = match is_idle && taken.is_empty() && requests.is_empty() {
                true => interval,
                false => Duration::ZERO,
            };
        }
    }

    fn answer(
        &self,
        requests: impl Iterator<Item = (CatchUpRequest, Instant)>,
        outcome: Result<(), Error>,
    ) {
        let table = &self.feed.engine().internals.table;
        let outcome = outcome.map_err(|cause| StoreError::Failed(Arc::new(cause)));
        let highs = LazyCell::new(|| {
            outcome.map(|()| (0..table.count()).map(|id| table.head(id).high()).collect())
        });
        requests.for_each(|(request, _)| request.answer(Clone::clone(&*highs)));
    }
}

impl Drop for SqliteFeed {
    fn drop(&mut self) {
        self.stop_thread();
    }
}

impl AsRef<Engine> for SqliteFeed {
    fn as_ref(&self) -> &Engine {
        self.engine()
    }
}

impl fmt::Debug for SqliteFeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteFeed")
            .field("folder", &self.folder.path)
            .field("feed", &self.shared.feed)
            .finish_non_exhaustive()
    }
}
