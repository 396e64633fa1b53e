//! An application with a feed and a subscriber, and a reading of its tables that shares no code
//! with the feed's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use rusqlite::Connection;
use rusqlite::types::ValueRef;
use seqfeed::stores::sqlite::{Options, SqliteFeed};
use seqfeed::{Config, Event, Op, Positions, Request};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub use crate::process::*;

pub const DEADLINE: Duration = Duration::from_secs(120);
pub const JOURNAL_MODES: [&str; 2] = ["WAL", "DELETE"];

/// The feed works only in `catch_up`, and its background comparison reads one row a call. So that
/// cannot make up for a change that the triggers have missed.
pub fn stepped() -> Options {
    let options = Options::new(Config::new()).small_steps(usize::MAX);
    options.poll_interval(Duration::from_secs(3600))
}

pub fn connect(path: &Path) -> Connection {
    let connection = Connection::open(path).unwrap();
    connection.busy_timeout(DEADLINE).unwrap();
    let pragmas = "PRAGMA synchronous = OFF; PRAGMA foreign_keys = ON";
    connection.execute_batch(pragmas).unwrap();
    connection
}

/// A subscriber's rows, by table and key.
#[derive(Default)]
pub struct Rows(pub BTreeMap<(String, String), String>);

impl Rows {
    pub fn apply(&mut self, table: &str, key: &str, value: Option<&str>) {
        let key = (table.to_owned(), key.to_owned());
        match value {
            Some(value) => self.0.insert(key, value.to_owned()),
            None => self.0.remove(&key),
        };
    }

    /// In the form of [`rows_of`].
    pub fn sorted(&self) -> Vec<[String; 3]> {
        let parsed = |json: &str| serde_json::from_str::<Value>(json).unwrap().to_string();
        let row = |((table, key), value): (&(String, String), &String)| {
            [table.clone(), parsed(key), parsed(value)]
        };
        let mut rows = Vec::from_iter(self.0.iter().map(row));
        rows.sort();
        rows
    }
}

/// The table, the key and the value of each of the application's rows, sorted.
pub fn rows_of(connection: &Connection) -> Vec<[String; 3]> {
    let sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*' \
               AND name NOT GLOB 'seqfeed.*'";
    let mut all = Vec::new();
    for table in texts(connection, sql) {
        let name = format!("'{}'", table.replace('\'', "''"));
        let sql = format!("SELECT name FROM pragma_table_info({name}) WHERE pk ORDER BY pk");
        let key_columns = texts(connection, &sql);
        let select = |rowid| connection.prepare(&format!("SELECT {rowid}, * FROM {name}"));
        let mut statement = select("_rowid_").or_else(|_| select("NULL")).unwrap();
        let mut rows = statement.query([]).unwrap();
        while let Some(row) = rows.next().unwrap() {
            let names = row.as_ref().column_names().enumerate().skip(1);
            let fields = names.map(|(at, name)| (name, row.get_ref(at).unwrap()));
            let fields = Vec::from_iter(fields);
            let part = |name: &String| fields.iter().find(|field| field.0 == name).unwrap().1;
            let parts = Vec::from_iter(key_columns.iter().map(part).map(key_form));
            let rowid = form(row.get_ref(0).unwrap());
            let key = match &parts[..] {
                [] => rowid,
                parts if parts.contains(&Value::Null) => json!({"rowid": rowid}),
                [only] => only.clone(),
                parts => parts.into(),
            };
            let fields = fields
                .iter()
                .map(|&(name, value)| (name.to_owned(), form(value)));
            let value = Value::from(Map::from_iter(fields));
            all.push([table.clone(), key.to_string(), value.to_string()]);
        }
    }
    all.sort();
    all
}

fn key_form(value: ValueRef<'_>) -> Value {
    form(match value {
        ValueRef::Real(real) if real as i64 as f64 == real && real < 2f64.powi(63) => {
            ValueRef::Integer(real as i64)
        }
        value => value,
    })
}

fn form(value: ValueRef<'_>) -> Value {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(n) if n.unsigned_abs() >= 1 << 53 => json!({"integer": n.to_string()}),
        ValueRef::Integer(n) => n.into(),
        ValueRef::Real(f64::INFINITY) => json!({"real": "Infinity"}),
        ValueRef::Real(f64::NEG_INFINITY) => json!({"real": "-Infinity"}),
        ValueRef::Real(real) => real.into(),
        ValueRef::Text(text) => str::from_utf8(text)
            .map_or_else(|_| json!({"text_base64": BASE64.encode(text)}), Value::from),
        ValueRef::Blob(blob) => json!({"base64": BASE64.encode(blob)}),
    }
}

pub fn texts(connection: &Connection, sql: &str) -> Vec<String> {
    let mut statement = connection.prepare(sql).unwrap();
    let rows = statement.query_map([], |row| row.get(0)).unwrap();
    rows.collect::<Result<_, _>>().unwrap()
}

/// A statement that inserts `columns`, in terms of `i`, for each `i` from 1 to `count`.
pub fn fill(table: &str, columns: &str, count: u32) -> String {
    format!(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}) \
         INSERT OR REPLACE INTO {table} SELECT {columns} FROM n;"
    )
}

pub struct App {
    pub feed: Option<SqliteFeed>,
    pub connection: Connection,
    pub rows: Rows,
    pub positions: Positions,
    pub path: PathBuf,
    pub folder: TempDir,
}

impl App {
    pub fn without_feed(journal_mode: &str, schema: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("app.db");
        let connection = connect(&path);
        let sql = format!("{schema}; PRAGMA journal_mode = {journal_mode}");
        connection.execute_batch(&sql).unwrap();
        Self {
            feed: None,
            connection,
            rows: Rows::default(),
            positions: Positions::new(),
            path,
            folder,
        }
    }

    pub fn in_mode(journal_mode: &str, schema: &str) -> Self {
        let mut app = Self::without_feed(journal_mode, schema);
        app.attach(stepped());
        app.check("the first attach");
        app
    }

    pub fn new(schema: &str) -> Self {
        Self::in_mode("WAL", schema)
    }

    pub fn attach(&mut self, options: Options) {
        self.feed = None;
        self.feed = Some(SqliteFeed::attach(&self.path, options).unwrap());
    }

    pub fn feed(&self) -> &SqliteFeed {
        self.feed.as_ref().unwrap()
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.connection.execute_batch(sql).expect(sql);
    }

    pub fn number(&self, sql: &str) -> i64 {
        self.connection
            .query_row(sql, [], |row| row.get(0))
            .unwrap()
    }

    /// Reads what the feed has now, and returns a line for each event, such as `put users 1`.
    pub fn read(&mut self) -> Vec<String> {
        let (feed, mut lines) = (self.feed.as_ref().unwrap(), Vec::new());
        // `until_now` would have the feed catch up first.
        let high = feed.engine().partition(0).unwrap().high_seqno();
        let request = Request::from_positions(self.positions.clone()).until(0, high);
        let mut subscription = feed.engine().subscribe(request).unwrap();
        while let Some(event) = subscription.recv().unwrap() {
            match event {
                Event::Batch(batch) => {
                    for change in &batch {
                        let table = feed.table_name(change.metadata().collection).unwrap();
                        let [key, value] = [change.key(), change.value()]
                            .map(|each| str::from_utf8(each).unwrap());
                        let value = (change.op() == Op::Put).then_some(value);
                        self.rows.apply(&table, key, value);
                        lines.push(format!(
                            "{} {table} {key}",
                            value.map_or("delete", |_| "put")
                        ));
                    }
                }
                Event::Rollback(rollback) => {
                    self.rows.0.clear();
                    lines.push("rollback".to_owned());
                    subscription.resume(rollback.start_over()).unwrap();
                }
                _ => {}
            }
        }
        self.positions = subscription.positions();
        lines
    }

    /// Checks that the subscriber comes to equal the tables, and returns its events.
    #[track_caller]
    pub fn check(&mut self, after: &str) -> Vec<String> {
        self.feed().catch_up().expect(after);
        let lines = self.read();
        assert_eq!(
            self.rows.sorted(),
            rows_of(&self.connection),
            "after {after}"
        );
        lines
    }

    #[track_caller]
    pub fn write(&mut self, sql: &str) -> Vec<String> {
        self.run(sql);
        self.check(sql)
    }

    /// Closes every connection, does `work` on the files, and connects the application again.
    pub fn while_closed(&mut self, work: impl FnOnce(&Path)) {
        (self.feed, self.connection) = (None, Connection::open_in_memory().unwrap());
        work(&self.path);
        self.connection = connect(&self.path);
    }

    pub fn files(&self) -> Vec<String> {
        let entries = self.folder.path().read_dir().unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names = Vec::from_iter(names);
        names.sort();
        names
    }
}
