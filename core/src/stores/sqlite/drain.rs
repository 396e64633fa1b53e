//! The drain, which keeps the copy equal to the application's tables, in short steps.
//!
//! It reads the log, and copies each logged row as it is now. Once it reaches the log's end, the copy
//! equals that snapshot, and is committed. The log is trusted only from the entry that was read last,
//! and under an unchanged schema. Otherwise every table is compared before anything is released. That
//! one rule covers a first attach, a trimmed log, a restore, `VACUUM`, and every kind of migration.
//! The one exception keeps a comparison from being restarted for ever: see [`FREE_RESTARTS`].
//!
//! In WAL mode one snapshot lasts until the drain has caught up. In any other it would keep writers
//! out, so each step has its own.

use std::collections::{BTreeSet, HashMap};
use std::ops::{ControlFlow, RangeInclusive};
use std::time::{Duration, Instant};

use rusqlite::types::ValueRef;

use super::compare::{Comparison, SnapshotReader};
use super::copy::{Cursor, DatabaseCopy};
use super::database::Database;
use super::error::Error;
use super::folder::FolderFiles;
use super::log;
use super::options::Options;
use super::schema::{self, FedTable, Schema, Selection};
use crate::stores::map::Feed;

/// The background comparison rests for at least this many times as long as it worked.
const REST_PER_WORK: u32 = 100;
/// Steps grow up to this while the application writes faster than the drain can compare.
const MAX_STEP_TIME: Duration = Duration::from_millis(640);
/// A comparison starts over for each of this many changes of the schema. After that, it repeats
/// only the tables that a change has visibly affected, and counts the rows of the others. That
/// cannot see a migration which leaves a table's definition as it was, so the background comparison
/// follows at once.
const FREE_RESTARTS: u32 = 2;
/// One scan reads up to this many rows that the log names in the order of their rowids.
const MAX_RUN_ROWS: i64 = 128;
/// Nothing depends on the log's limit but speed, so a change to it waits no longer for the lock.
const LIMIT_WAIT: Duration = Duration::from_millis(5);

/// A schema, joined to the places of the tables' copies.
struct FollowedSchema {
    schema: Schema,
    /// For each place, the table's index in the schema.
    tables: HashMap<usize, usize>,
    /// For each source of the log, the place.
    places: HashMap<i64, usize>,
}

impl FollowedSchema {
    fn at(&self, place: usize) -> Option<&FedTable> {
        Some(&self.schema.tables[*self.tables.get(&place)?])
    }
}

/// The search for writes that fire no trigger.
struct Verifier {
    running: Option<Comparison>,
    worked: Duration,
    least_rest: Duration,
    due: Instant,
    /// The `data_version` at which the last one began. Until that changes, there is nothing to find.
    version: Option<i64>,
}

impl Verifier {
    fn has_work(&self, version: i64) -> bool {
        self.running.is_some() || (self.version != Some(version) && self.due <= Instant::now())
    }

    fn rest(&mut self) {
        let rest = self
            .least_rest
            .max(std::mem::take(&mut self.worked) * REST_PER_WORK);
        (self.running, self.due) = (None, Instant::now() + rest);
    }
}

pub(super) struct Drain {
    pub(super) database: Database,
    files: FolderFiles,
    copy: DatabaseCopy,
    selection: Selection,
    followed: Option<FollowedSchema>,
    /// The tables and triggers that have been created, until the attach takes them.
    pub(super) added: Vec<String>,
    cursor: Option<Cursor>,
    /// What must be compared before the next commit is released.
    comparison: Option<Comparison>,
    /// How often a changed schema or a trimmed log has restarted the comparison, since the drain
    /// last caught up.
    restarts: u32,
    /// The tables that the schema's changes since the cursor have visibly affected.
    migrated: BTreeSet<usize>,
    /// The log's limit in the last snapshot.
    log_limit: Option<u64>,
    /// The tables that may have lost rows which the log does not name.
    to_count: BTreeSet<usize>,
    verifier: Verifier,
    /// The `data_version` of the snapshot that is open, and of the last one that the copy equalled.
    version: i64,
    caught_up_at: Option<i64>,
    step_time: Duration,
    least_step_time: Duration,
}

impl Drain {
    /// Fails if the options name a table that neither the database nor the copy has.
    pub(super) fn new(
        database: Database,
        files: FolderFiles,
        copy: DatabaseCopy,
        options: &Options,
    ) -> Result<Self, Error> {
        let new = (options.tables.iter()).filter(|name| copy.place_of(name).is_none());
        database.begin_read(options.busy_timeout)?;
        schema::check_tables(&database.connection, new)?;
        database.end()?;
        let kept = copy.tables.iter().filter(|table| table.is_kept);
        let names = kept.map(|table| &table.name).chain(&options.tables);
        Ok(Self {
            selection: Selection {
                is_all: options.tables.is_empty(),
                names: names.map(|name| name.to_ascii_lowercase()).collect(),
            },
            cursor: copy.saved_cursor,
            database,
            files,
            copy,
            followed: None,
            added: Vec::new(),
            comparison: None,
            restarts: 0,
            migrated: BTreeSet::new(),
            log_limit: None,
            to_count: BTreeSet::new(),
            verifier: Verifier {
                running: None,
                worked: Duration::ZERO,
                least_rest: options.least_rest,
                due: Instant::now(),
                version: None,
            },
            version: 0,
            caught_up_at: None,
            step_time: options.step_time,
            least_step_time: options.step_time,
        })
    }

    /// The names of the collections that stand for tables, dropped ones included.
    pub(super) fn table_names(&self) -> impl Iterator<Item = &str> {
        self.copy.tables.iter().map(|table| table.name.as_str())
    }

    /// A table's name as it was first spelled, if it has a collection. ASCII case is ignored.
    pub(super) fn spelling_of(&self, table: &str) -> Option<&str> {
        Some(&self.copy.tables[self.copy.place_of(table)?].name)
    }

    fn skipped(&self) -> &[String] {
        (self.followed.as_ref()).map_or(&[], |followed| &followed.schema.skipped)
    }

    pub(super) fn is_verifying(&self) -> bool {
        self.verifier.running.is_some()
    }

    /// Returns whether the subscribers now have all that the database had when the snapshot began.
    /// It waits up to `wait` for a lock, and may be called again after [`Error::Busy`].
    pub(super) fn step(&mut self, feed: &Feed, wait: Duration) -> Result<bool, Error> {
        if !self.database.is_reading() {
            self.database.check_in_place()?;
            self.files.check_in_place()?;
            self.adjust_log_limit()?;
            self.version = self.database.begin_read(wait)?;
            if self.caught_up_at == Some(self.version) && !self.verifier.has_work(self.version) {
                return self.database.end().map(|()| true);
            }
            if !self.find_cursor()? {
                self.follow_schema(feed, wait)?;
                return Ok(false);
            }
        }
        let is_caught_up = self.read(feed)?.is_continue();
        if is_caught_up || self.database.blocks_writers()? {
            self.database.end()?;
        }
        if let Some(cursor) = self.cursor.filter(|_| is_caught_up) {
            let places = self.followed.iter().flat_map(|each| each.tables.keys());
            places.for_each(|&place| self.copy.keep(place));
            self.copy.commit(feed, cursor)?;
            self.restarts = 0;
            (self.caught_up_at, self.step_time) = (Some(self.version), self.least_step_time);
        }
        Ok(is_caught_up)
    }

    /// Starts a comparison unless the log goes on from the cursor. Returns false if the schema must
    /// be followed first.
    fn find_cursor(&mut self) -> Result<bool, Error> {
        let connection = &self.database.connection;
        self.caught_up_at = None;
        let version = schema::version(connection)?;
        let Some(followed) = (self.followed.as_ref()).filter(|each| each.schema.version == version)
        else {
            return Ok(false);
        };
        let schema = (version, followed.schema.checksum);
        self.log_limit = Some(log::limit(connection)?);
        let migrated = std::mem::take(&mut self.migrated);
        if let Some(cursor) = &mut self.cursor
            && log::has(connection, cursor.mark)?
        {
            if cursor.schema == schema {
                return Ok(true);
            }
            if let Some(comparison) = &mut self.comparison
                && self.restarts >= FREE_RESTARTS
            {
                cursor.schema = schema;
                (migrated.into_iter()).for_each(|place| comparison.repeat(place));
                self.to_count.extend(followed.tables.keys());
                (self.verifier.version, self.verifier.due) = (None, Instant::now());
                self.verifier.running = None;
                self.note_restart();
                return Ok(true);
            }
        }
        let Some(mark) = log::last(connection)? else {
            return Ok(false);
        };
        tracing::info!("the log does not go on from the feed's copy, so the tables are compared");
        if self.comparison.is_some() {
            self.step_time = (self.step_time * 2).min(MAX_STEP_TIME);
            self.note_restart();
        }
        self.cursor = Some(Cursor { schema, mark });
        self.comparison = Some(Comparison::new(0..self.copy.tables.len()));
        self.to_count.clear();
        self.verifier.version = Some(self.version);
        self.verifier.rest();
        Ok(true)
    }

    fn note_restart(&mut self) {
        self.restarts = self.restarts.saturating_add(1);
        if self.restarts > FREE_RESTARTS && self.restarts.is_power_of_two() {
            tracing::warn!(
                times = self.restarts,
                "changes are held back, since the schema or the rows change faster than the feed \
                 can compare the tables; use WAL mode, and TEMP for tables that come and go"
            );
        }
    }

    fn follow_schema(&mut self, feed: &Feed, wait: Duration) -> Result<(), Error> {
        let schema = Schema::follow(&self.database, &self.selection, wait);
        self.database.end()?;
        let (mut schema, mut tables, mut places) = (schema?, HashMap::new(), HashMap::new());
        if self.followed.is_none() {
            self.added = std::mem::take(&mut schema.added);
        }
        for table in (schema.skipped.iter()).filter(|name| !self.skipped().contains(name)) {
            tracing::warn!(
                ?table,
                "a virtual table is not fed, and nor is its shadow table unless that is named"
            );
        }
        for (index, fed) in schema.tables.iter().enumerate() {
            let place = self.copy.add_table(feed, &fed.table.name)?;
            tables.insert(place, index);
            places.insert(fed.source, place);
            // It stays fed even if SQLite comes to take it for a shadow table.
            (self.selection.names).insert(fed.table.name.to_ascii_lowercase());
        }
        let before = |place| Some(&self.followed.as_ref()?.at(place)?.definition);
        self.migrated
            .extend((0..self.copy.tables.len()).filter(|place| {
                let fed = tables.get(place).map(|&index| &schema.tables[index]);
                fed.is_some_and(|fed| fed.has_unlogged_changes)
                    || fed.map(|fed| &fed.definition) != before(*place)
            }));
        self.followed = Some(FollowedSchema {
            schema,
            tables,
            places,
        });
        Ok(())
    }

    /// Works in the open snapshot for one step. Returns `Break` unless the copy then equals it.
    fn read(&mut self, feed: &Feed) -> Result<ControlFlow<()>, Error> {
        let (Some(followed), Some(cursor)) = (&self.followed, &mut self.cursor) else {
            unreachable!("a snapshot stays open only once its cursor has been found");
        };
        let (connection, places) = (&self.database.connection, 0..self.copy.tables.len());
        let stored = feed.snapshot().map_err(Error::history)?;
        let mut reader = SnapshotReader {
            connection,
            version: self.version,
            is_utf16: followed.schema.is_utf16,
            stored: &*stored,
            copy: &mut self.copy,
            deadline: Instant::now() + self.step_time,
            row: Default::default(),
        };
        if read_log(&mut reader, followed, cursor, &mut self.to_count)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        let table_at = |place| followed.at(place).map(|fed| &fed.table);
        loop {
            if let Some(comparison) = &mut self.comparison
                && comparison.step(&mut reader, table_at)?.is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
            self.comparison = None;
            let Some(place) = self.to_count.pop_first() else {
                break;
            };
            let rows = table_at(place).map(|table| table.count(connection));
            if rows.transpose()? != Some(reader.copy.tables[place].rows) {
                self.comparison = Some(Comparison::new(place..=place));
            }
        }
        if self.verifier.has_work(self.version) {
            let (verifier, start) = (&mut self.verifier, Instant::now());
            let comparison = verifier.running.get_or_insert_with(|| {
                verifier.version = Some(self.version);
                Comparison::new(places)
            });
            let flow = comparison.step(&mut reader, table_at)?;
            verifier.worked += start.elapsed();
            if flow.is_continue() {
                verifier.rest();
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Keeps the log's limit in proportion to the tables. No snapshot may be open.
    fn adjust_log_limit(&mut self) -> Result<(), Error> {
        let (Some(FollowedSchema { schema, .. }), Some(limit)) = (&self.followed, self.log_limit)
        else {
            return Ok(());
        };
        // The limit falls later than it rises, so that tables of a steady size cause no writes.
        let wanted = log::limit_for(self.copy.rows());
        if (wanted..wanted.saturating_mul(4)).contains(&limit) {
            return Ok(());
        }
        let written = self.database.write(LIMIT_WAIT, |connection| {
            if schema::version(connection)? == schema.version {
                log::set_limit(connection, wanted)?;
            }
            Ok(())
        });
        match written {
            Ok(()) => self.log_limit = Some(wanted),
            Err(Error::Busy) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Copies the rows that the log names, and notes the tables that may have lost others.
fn read_log(
    reader: &mut SnapshotReader<'_>,
    followed: &FollowedSchema,
    cursor: &mut Cursor,
    to_count: &mut BTreeSet<usize>,
) -> Result<ControlFlow<()>, Error> {
    let (mut key, mut run) = (Vec::new(), None::<(usize, &FedTable, RangeInclusive<i64>)>);
    let read_run = |reader: &mut SnapshotReader<'_>, run: Option<(usize, &FedTable, _)>| {
        run.map_or(Ok(()), |(place, fed, rowids)| {
            reader.refresh_run((place, &fed.table), rowids)
        })
    };
    let flow = log::read(reader.connection, &mut cursor.mark, |source, values| {
        let place = followed.places.get(&source);
        let fed = place.and_then(|&place| Some((place, followed.at(place)?)));
        let Some((place, fed)) = fed else {
            return Ok(ControlFlow::Continue(()));
        };
        let locator = values.get(..fed.table.locator.len()).unwrap_or_default();
        if let (&[ValueRef::Integer(rowid)], true) = (locator, fed.table.is_keyed_by_rowid()) {
            to_count.extend(fed.must_count.then_some(place));
            if let Some((run_place, _, rowids)) = &mut run
                && (*run_place, rowids.end().checked_add(1)) == (place, Some(rowid))
                && rowid - rowids.start() < MAX_RUN_ROWS
            {
                *rowids = *rowids.start()..=rowid;
                return Ok(ControlFlow::Continue(()));
            }
            read_run(reader, run.replace((place, fed, rowid..=rowid)))?;
            return Ok(reader.flow());
        }
        read_run(reader, run.take())?;
        let mut is_in_doubt = locator.iter().all(|value| *value == ValueRef::Null);
        if !is_in_doubt {
            fed.table.write_key(locator, &mut key);
            let has_row = reader.refresh((place, &fed.table), (&key, locator))?;
            is_in_doubt = !has_row && reader.may_be_garbled(&key);
        }
        to_count.extend((is_in_doubt || fed.must_count).then_some(place));
        Ok(reader.flow())
    })?;
    read_run(reader, run).map(|()| flow)
}
