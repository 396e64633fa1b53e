//! The log of changed keys in the application's database: the SQL that keeps it, and how it is read.
//!
//! Triggers append to it, and trim it to its latest entries. So the feed reads it without writing,
//! and it stays bounded while no feed runs. Each entry has a random nonce. If the entry that the
//! drain read last is still there, then nothing after it has been trimmed, and the database has not
//! been restored to an earlier state.
//!
//! A trigger must not change what the application's statement does. Its inserts meet no constraint,
//! so the statement's conflict clause has nothing to override, and it is in the oldest syntax.

use std::ops::ControlFlow;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension};

use super::conflicts::ConflictSearch;
use super::error::Error;
use super::sql::{joined, literal, number, quoted};
use super::table::{ROWID_NAMES, Table};

/// The name of everything that is added to the application's database starts with this.
pub(super) const PREFIX: &str = "seqfeed.";
pub(super) const LOG: &str = "seqfeed.log";
pub(super) const LIMIT: &str = "seqfeed.limit";

const MIN_ENTRIES: u64 = 1024;
const TRIM_EVERY: u64 = 256;
/// Gives a limit whatever the application has done to its table, which it may have emptied.
const LIMIT_SQL: &str =
    r#"SELECT max(1024, ifnull(min(CAST(entries AS INTEGER)), 0)) FROM "seqfeed.limit""#;

/// A table or a trigger of ours, as `sqlite_master` would have it.
pub(super) struct Definition {
    pub(super) name: String,
    pub(super) sql: String,
}

fn definition(kind: &str, name: &str, rest: &str) -> Definition {
    let sql = format!("CREATE {kind} {} {rest}", quoted(name));
    let name = name.to_owned();
    Definition { name, sql }
}

fn key_columns(width: usize) -> String {
    joined((1..=width).map(|number| format!("key{number}")), ", ")
}

/// The log, for locators of up to `width` values, and what trims it.
pub(super) fn definitions(width: usize) -> [Definition; 3] {
    let (log, keys) = (quoted(LOG), key_columns(width));
    let columns = format!("(id INTEGER PRIMARY KEY, nonce, source, {keys})");
    let trim = format!(
        "AFTER INSERT ON {log} WHEN NEW.id % {TRIM_EVERY} = 0 BEGIN \
         DELETE FROM {log} WHERE id <= NEW.id - ({LIMIT_SQL}); END"
    );
    [
        definition("TABLE", LOG, &columns),
        definition("TABLE", LIMIT, "(entries)"),
        definition("TRIGGER", &format!("{PREFIX}trim"), &trim),
    ]
}

/// The triggers of one table.
pub(super) struct Triggers<'a> {
    table: &'a Table,
    /// What the table's entries have as their `source`.
    source: i64,
    pub(super) definitions: Vec<Definition>,
}

impl<'a> Triggers<'a> {
    pub(super) fn new(table: &'a Table, source: i64) -> Self {
        let mut triggers = Self {
            table,
            source,
            definitions: Vec::new(),
        };
        let of_key = triggers.update_of(table.locator.iter().copied());
        for (suffix, event, row) in [
            ("insert", "INSERT", "NEW"),
            ("update", "UPDATE", "NEW"),
            ("rekey", &*of_key, "OLD"),
            ("delete", "DELETE", "OLD"),
        ] {
            let event = format!("AFTER {event}");
            triggers.add(suffix, &event, "", |column| format!("{row}.{column}"));
        }
        triggers
    }

    fn update_of(&self, ordinals: impl Iterator<Item = usize> + Clone) -> String {
        let has_rowid = ordinals.clone().any(|at| Some(at) == self.table.rowid);
        let aliases = ROWID_NAMES.iter().filter(|_| has_rowid);
        let names = ordinals.map(|ordinal| self.table.selected[ordinal].clone());
        let names = names.chain(aliases.map(ToString::to_string));
        format!("UPDATE OF {}", joined(names, ", "))
    }

    /// `value` gives the SQL for a column of the row to be logged.
    fn add(&mut self, suffix: &str, event: &str, when: &str, value: impl Fn(&str) -> String) {
        let (table, source, log) = (self.table, self.source, quoted(LOG));
        let values = table.locator.iter().map(|&at| value(&table.selected[at]));
        let (keys, values) = (key_columns(table.locator.len()), joined(values, ", "));
        let rest = format!(
            "{event} ON {}{when} BEGIN \
             INSERT INTO {log} (nonce, source, {keys}) VALUES (random(), {source}, {values}); END",
            quoted(&table.name)
        );
        let name = format!("{PREFIX}{}.{suffix}", table.name);
        self.definitions.push(definition("TRIGGER", &name, &rest));
    }

    /// Logs the row that a write would displace, or a locator of NULLs if that is in doubt.
    ///
    /// `droppable` is the index's name and its rowid in `sqlite_master`, if `DROP INDEX` can remove it.
    pub(super) fn add_conflict(
        &mut self,
        conflict: &ConflictSearch,
        droppable: Option<(&str, i64)>,
    ) {
        let table = self.table;
        let (name, condition) = (quoted(&table.name), &conflict.condition);
        let search =
            |what: &str| format!("(SELECT {what} FROM {name} AS stored WHERE {condition})");
        let columns = conflict.columns.iter().map(|&at| &table.selected[at]);
        let nulls = joined(columns.map(|name| format!("NULL AS {name}")), ", ");
        // SQLite refuses to drop a column if a trigger would then name one that does not exist. It
        // looks in an outer query last, so these columns are found only once the real ones are gone.
        let survive_drops = |sql: String| match droppable {
            Some(_) if !nulls.is_empty() => format!("(SELECT {sql} FROM (SELECT {nulls}) AS NEW)"),
            _ => format!("({sql})"),
        };
        let found = format!("EXISTS {}", search("1"));
        let when = joined(conflict.doubts.iter().cloned().chain([found]), " OR ");
        // Without its index, the search would read the whole table at every write. Whatever moves the
        // index's row also changes the schema, after which the drain compares the tables.
        let guard = droppable.map_or(String::new(), |(index, rowid)| {
            let index = literal(index);
            format!(
                "EXISTS (SELECT 1 FROM sqlite_master WHERE rowid = {rowid} AND name = {index}) AND "
            )
        });
        let when = format!(" WHEN {guard}{}", survive_drops(when));
        let mut events = vec!["INSERT".to_owned()];
        if !conflict.columns.is_empty() {
            events.push(self.update_of(conflict.columns.iter().copied()));
        } else {
            events.push("UPDATE".to_owned());
        }
        for event in events {
            let suffix = format!("replace{}", self.definitions.len() - 3);
            self.add(&suffix, &format!("BEFORE {event}"), &when, |column| {
                survive_drops(search(column))
            });
        }
    }
}

/// One entry, which no other state of the database has under the same id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark {
    pub(super) id: i64,
    pub(super) nonce: i64,
}

/// The log's last entry. It has none only if somebody has emptied it.
pub(super) fn last(connection: &Connection) -> rusqlite::Result<Option<Mark>> {
    let sql = r#"SELECT id, nonce FROM "seqfeed.log" ORDER BY id DESC LIMIT 1"#;
    let mark = |row: &rusqlite::Row<'_>| {
        let (id, nonce) = (row.get(0)?, row.get(1)?);
        Ok(Mark { id, nonce })
    };
    (connection.prepare_cached(sql)?.query_row([], mark)).optional()
}

pub(super) fn has(connection: &Connection, mark: Mark) -> rusqlite::Result<bool> {
    let sql = r#"SELECT 1 FROM "seqfeed.log" WHERE id = ? AND nonce = ?"#;
    (connection.prepare_cached(sql)?).exists([mark.id, mark.nonce])
}

/// Shows `visit` the source and the values of each entry after `mark`, and moves `mark` past it.
pub(super) fn read(
    connection: &Connection,
    mark: &mut Mark,
    mut visit: impl FnMut(i64, &[ValueRef<'_>]) -> Result<ControlFlow<()>, Error>,
) -> Result<ControlFlow<()>, Error> {
    let sql = r#"SELECT * FROM "seqfeed.log" WHERE id > ? ORDER BY id"#;
    let mut statement = connection.prepare_cached(sql)?;
    let mut rows = statement.query([mark.id])?;
    while let Some(row) = rows.next()? {
        let values = (3..row.as_ref().column_count()).map(|ordinal| row.get_ref(ordinal));
        let flow = visit(row.get(2)?, &values.collect::<Result<Vec<_>, _>>()?)?;
        (mark.id, mark.nonce) = (row.get(0)?, row.get(1)?);
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// How many entries the log keeps.
pub(super) fn limit(connection: &Connection) -> rusqlite::Result<u64> {
    Ok(number(connection, LIMIT_SQL)? as u64)
}

/// Whether `VACUUM` may have renumbered rowids since [`set_limit`]. That writes its row at rowid 2,
/// which renumbering would change to 1.
pub(super) fn may_be_vacuumed(connection: &Connection) -> rusqlite::Result<bool> {
    let sql = r#"SELECT count(*) FROM "seqfeed.limit" WHERE rowid = 2"#;
    Ok(number(connection, sql)? == 0)
}

/// Sets the limit, and appends an entry of no table, so that the log is not empty.
pub(super) fn set_limit(connection: &Connection, entries: u64) -> rusqlite::Result<()> {
    connection.execute_batch(&format!(
        r#"DELETE FROM "seqfeed.limit";
           INSERT INTO "seqfeed.limit" (rowid, entries) VALUES (2, {entries});
           INSERT INTO "seqfeed.log" (nonce, source) VALUES (random(), 0);"#
    ))
}

/// The limit for tables with this many rows in all. A feed that falls further behind reads every
/// row, so the limit is a share of them: that work is then in proportion to the changes it missed.
pub(super) fn limit_for(rows: u64) -> u64 {
    let power_of_two = 1 << rows.max(MIN_ENTRIES).ilog2();
    (power_of_two / 8).max(power_of_two.min(1 << 20))
}
