//! Which tables are fed, and keeping the log and the triggers in step with their definitions.
//!
//! The drain calls this at each attach and after any change of the schema. It works out all that the
//! database should have of ours, and takes the write lock only if that differs from what it has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rusqlite::Connection;

use super::conflicts::ConflictSearch;
use super::database::Database;
use super::error::Error;
use super::log::{self, Definition, LIMIT, LOG, PREFIX, Triggers};
use super::sql::{number, query, quoted};
use super::table::Table;
use crate::engine_records::MAX_COLLECTION_NAME_BYTES;

/// The tables to feed. Names are in lower case.
#[derive(Default)]
pub(super) struct Selection {
    pub(super) is_all: bool,
    pub(super) names: BTreeSet<String>,
}

pub(super) struct FedTable {
    pub(super) table: Table,
    /// What its entries in the log have as their source: its rowid in `sqlite_master`.
    pub(super) source: i64,
    /// Whether `REPLACE` can delete a row that no trigger logs.
    pub(super) must_count: bool,
    /// The rows of `sqlite_master` for it, its indexes and the application's triggers on it.
    pub(super) definition: Vec<(i64, Option<String>)>,
    /// Whether it lacked a trigger, or `VACUUM` may have renumbered its rows.
    pub(super) has_unlogged_changes: bool,
}

/// The database's schema at one version.
pub(super) struct Schema {
    pub(super) version: i64,
    /// This tells apart two schemas that reached one version from the same backup.
    pub(super) checksum: u32,
    pub(super) tables: Vec<FedTable>,
    /// The virtual tables, and their shadow tables, that the selection would otherwise include.
    pub(super) skipped: Vec<String>,
    /// The tables and triggers that had to be created.
    pub(super) added: Vec<String>,
    pub(super) is_utf16: bool,
}

/// A row of `sqlite_master`.
struct Object {
    rowid: i64,
    kind: String,
    name: String,
    table: String,
    sql: Option<String>,
}

impl Object {
    /// Reading these also makes the connection load a schema that has changed.
    fn read_all(connection: &Connection) -> rusqlite::Result<Vec<Self>> {
        let sql = "SELECT rowid, type, name, tbl_name, sql FROM sqlite_master ORDER BY rowid";
        query(connection, sql, |row| {
            Ok(Self {
                rowid: row.get(0)?,
                kind: row.get(1)?,
                name: text(row, 2)?.unwrap_or_default(),
                table: text(row, 3)?.unwrap_or_default().to_ascii_lowercase(),
                sql: text(row, 4)?,
            })
        })
    }

    fn is_ours(&self) -> bool {
        match self.kind.as_str() {
            "trigger" => self.name.starts_with(PREFIX),
            kind => kind == "table" && [LOG, LIMIT].contains(&self.name.as_str()),
        }
    }

    fn drop_sql(&self) -> String {
        format!("DROP {} IF EXISTS {}", self.kind, quoted(&self.name))
    }
}

/// A name that is not UTF-8 must not keep the other tables from being fed.
fn text(row: &rusqlite::Row<'_>, ordinal: usize) -> rusqlite::Result<Option<String>> {
    let bytes = row.get_ref(ordinal)?.as_bytes().ok();
    Ok(bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned()))
}

pub(super) fn version(connection: &Connection) -> rusqlite::Result<i64> {
    number(connection, "PRAGMA schema_version")
}

impl Schema {
    /// Reads the schema, and makes the database log the changes of the selected tables. The caller
    /// has a snapshot open, which this may end.
    pub(super) fn follow(
        database: &Database,
        selection: &Selection,
        wait: Duration,
    ) -> Result<Self, Error> {
        let connection = &database.connection;
        let (schema, statements) = Self::plan(connection, selection)?;
        if statements.is_empty()
            && log::last(connection)?.is_some()
            && !log::may_be_vacuumed(connection)?
        {
            return Ok(schema);
        }
        database.end()?;
        database.write(wait, |connection| {
            let (mut schema, statements) = Self::plan(connection, selection)?;
            for statement in statements {
                connection.execute(&statement, [])?;
            }
            let may_be_vacuumed = log::may_be_vacuumed(connection)?;
            for fed in &mut schema.tables {
                fed.has_unlogged_changes |= may_be_vacuumed;
            }
            log::set_limit(connection, log::limit(connection)?)?;
            schema.version = version(connection)?;
            Ok(schema)
        })
    }

    /// Reads the schema, and returns it with the statements that would bring the log and the
    /// triggers up to date.
    fn plan(connection: &Connection, selection: &Selection) -> Result<(Self, Vec<String>), Error> {
        let objects = Object::read_all(connection)?;
        let others = objects.iter().filter(|object| object.kind != "trigger");
        let by_name = BTreeMap::from_iter(others.map(|object| (object.name.as_str(), object)));
        let mut definitions = BTreeMap::<_, Vec<_>>::new();
        for object in objects.iter().filter(|object| !object.is_ours()) {
            let definition = definitions.entry(&object.table).or_default();
            definition.push((object.rowid, object.sql.clone()));
        }
        let (mut tables, mut skipped, mut triggers) = (Vec::new(), Vec::new(), Vec::new());
        for (name, kind, has_rowid) in list_tables(connection)? {
            let lower_case = name.to_ascii_lowercase();
            let is_named = selection.names.contains(&lower_case);
            // SQLite goes by a table's name alone, so it may take one of the application's for a shadow.
            let is_wanted = is_named || (selection.is_all && kind == "table");
            let object = by_name.get(name.as_str()).filter(|each| !each.is_ours());
            match (kind.as_str(), object) {
                ("table" | "shadow", Some(object)) if is_wanted => {
                    check_name(&name)?;
                    let table = Table::read(connection, &name, has_rowid)?;
                    let (own, must_count) = triggers_of(&table, object.rowid, &by_name);
                    triggers.extend(own);
                    tables.push(FedTable {
                        table,
                        source: object.rowid,
                        must_count,
                        definition: definitions.remove(&lower_case).unwrap_or_default(),
                        has_unlogged_changes: false,
                    });
                }
                ("virtual" | "shadow", _) if is_named || selection.is_all => skipped.push(name),
                _ => {}
            }
        }
        let width = tables.iter().map(|fed| fed.table.locator.len()).max();
        let wanted = log::definitions(width.unwrap_or(1)).into_iter();
        let (statements, added) = difference(&objects, wanted.chain(triggers).collect());
        // A trigger's name is the prefix, its table's name, a dot, and a word.
        let lacked = added
            .iter()
            .filter_map(|name| name.strip_prefix(PREFIX)?.rsplit_once('.'));
        let lacked = BTreeSet::from_iter(lacked.map(|(table, _)| table));
        for fed in &mut tables {
            fed.has_unlogged_changes = lacked.contains(&*fed.table.name);
        }
        let mut checksum = crc32fast::Hasher::new();
        for object in objects.iter().filter(|object| !object.is_ours()) {
            checksum.update(object.sql.as_deref().unwrap_or_default().as_bytes());
        }
        let encoding: String = connection.query_row("PRAGMA encoding", [], |row| row.get(0))?;
        let schema = Self {
            version: version(connection)?,
            checksum: checksum.finalize(),
            tables,
            skipped,
            added,
            is_utf16: encoding != "UTF-8",
        };
        Ok((schema, statements))
    }
}

/// Each table and view but SQLite's own, by name: its kind, and whether it has a rowid.
fn list_tables(connection: &Connection) -> rusqlite::Result<Vec<(String, String, bool)>> {
    let mut tables = query(connection, "PRAGMA main.table_list", |row| {
        let name = text(row, 1)?.unwrap_or_default();
        Ok((name, row.get("type")?, !row.get::<_, bool>("wr")?))
    })?;
    tables.retain(|(name, ..)| !name.to_ascii_lowercase().starts_with("sqlite_"));
    tables.sort();
    Ok(tables)
}

/// Fails unless each of `names` is a table that can have triggers. The caller has a snapshot open.
pub(super) fn check_tables<'a>(
    connection: &Connection,
    names: impl IntoIterator<Item = &'a String>,
) -> Result<(), Error> {
    Object::read_all(connection)?;
    let tables = list_tables(connection)?;
    for name in names {
        let found = (tables.iter()).find(|(other, ..)| other.eq_ignore_ascii_case(name));
        let reason = match found.map(|(_, kind, _)| kind.as_str()) {
            None => return Err(Error::NoSuchTable(name.clone())),
            Some("table" | "shadow") => None,
            Some("view") => Some("it is a view"),
            Some(_) => Some("it is a virtual table"),
        };
        reason.map_or_else(
            || check_name(name),
            |why| Err(Error::unsupported(name, why)),
        )?;
    }
    Ok(())
}

fn check_name(name: &str) -> Result<(), Error> {
    let reason = match name.len() {
        _ if name.to_ascii_lowercase().starts_with(PREFIX) => format!("{PREFIX:?} is reserved"),
        1..=MAX_COLLECTION_NAME_BYTES => return Ok(()),
        _ => format!("a name must have 1 to {MAX_COLLECTION_NAME_BYTES} bytes"),
    };
    Err(Error::unsupported(name, reason))
}

/// Returns a table's triggers, and whether its rows must be counted. Such a table gets no trigger
/// that runs before a write, since the count finds every row that is displaced, and such a trigger
/// has side effects.
fn triggers_of(
    table: &Table,
    source: i64,
    by_name: &BTreeMap<&str, &Object>,
) -> (Vec<Definition>, bool) {
    let mut conflicts = Vec::from_iter(ConflictSearch::of_rowid(table).map(|each| (each, None)));
    for index in &table.unique_indexes {
        if !ConflictSearch::is_possible(table, index) {
            continue;
        }
        let object = (by_name.get(index.name.as_str())).filter(|object| object.sql.is_some());
        let droppable = object.map(|object| (object.name.as_str(), object.rowid));
        match ConflictSearch::of_index(table, index, object.and_then(|each| each.sql.as_deref())) {
            Some(conflict) => conflicts.push((conflict, droppable)),
            None => return (Triggers::new(table, source).definitions, true),
        }
    }
    let mut triggers = Triggers::new(table, source);
    for (conflict, droppable) in conflicts {
        triggers.add_conflict(&conflict, droppable);
    }
    (triggers.definitions, false)
}

/// Returns the statements that leave exactly `wanted` of ours, and the names that they create.
fn difference(objects: &[Object], wanted: Vec<Definition>) -> (Vec<String>, Vec<String>) {
    let (ours, others): (Vec<_>, Vec<_>) = objects.iter().partition(|object| object.is_ours());
    // The newest trigger fires first. Ours must, since `RAISE(IGNORE)` in another skips the rest.
    let others = others.iter().filter(|object| object.kind == "trigger");
    let newest = BTreeMap::from_iter(others.map(|object| (&object.table, object.rowid)));
    let wanted_sql = BTreeSet::from_iter(wanted.iter().map(|each| each.sql.as_str()));
    let is_right = |object: &Object| {
        wanted_sql.contains(object.sql.as_deref().unwrap_or_default())
            && (object.kind == "table" || newest.get(&object.table) < Some(&object.rowid))
    };
    // If the log is created again, so must be the trigger that trims it.
    let has_log = (ours.iter()).any(|object| object.name == LOG && is_right(object));
    let (kept, stale): (Vec<_>, Vec<_>) =
        (ours.into_iter()).partition(|object| is_right(object) && (has_log || object.table != LOG));
    let kept = BTreeSet::from_iter(kept.iter().map(|object| &object.name));
    let missing = wanted.into_iter().filter(|each| !kept.contains(&each.name));
    let (created, added): (Vec<_>, _) = missing.map(|each| (each.sql, each.name)).unzip();
    let dropped = stale.into_iter().map(Object::drop_sql);
    (dropped.chain(created).collect(), added)
}

/// The names of our tables and triggers in the database.
pub(super) fn ours(connection: &Connection) -> rusqlite::Result<Vec<String>> {
    let ours = Object::read_all(connection)?.into_iter();
    Ok(ours.filter(Object::is_ours).map(|each| each.name).collect())
}

/// Drops them all. The caller holds the write lock.
pub(super) fn remove_ours(connection: &Connection) -> rusqlite::Result<()> {
    let objects = Object::read_all(connection)?;
    for object in objects.iter().filter(|object| object.is_ours()) {
        connection.execute(&object.drop_sql(), [])?;
    }
    Ok(())
}
