//! Leaves a SQLite database with a feed's triggers and log, the feed's folder, and a position.
//!
//! The last writes come while no feed runs, so they are only in the log.

use std::fs;

use rusqlite::Connection;
use seqfeed::stores::sqlite::{Options, SqliteFeed};
use seqfeed::{Config, Request};
use tempfile::TempDir;

use crate::feeds::read;

const DATABASE: &str = "app.db";
pub const POSITION: &str = "position";

pub fn execute(folder: &TempDir, sql: &str) {
    let connection = Connection::open(folder.path().join(DATABASE)).unwrap();
    connection.execute_batch(sql).unwrap();
}

pub fn attach(folder: &TempDir, options: impl FnOnce(Options) -> Options) -> SqliteFeed {
    let options = options(Options::new(Config::new()).verify(true));
    SqliteFeed::attach(folder.path().join(DATABASE), options).unwrap()
}

pub fn run() -> TempDir {
    let folder = TempDir::new().unwrap();
    execute(
        &folder,
        "CREATE TABLE users (id INTEGER PRIMARY KEY, name UNIQUE, photo);
         CREATE TABLE items (user, line, price, PRIMARY KEY (user, line)) WITHOUT ROWID;
         CREATE TABLE unfed (note);
         INSERT INTO users VALUES (1, 'Ada', x'ff00'), (2, 'Grace', NULL), (3, 'Vera', NULL);
         INSERT INTO items VALUES (1, 'lamp', 2.5), (1, 'desk', 9007199254740993);
         INSERT INTO unfed VALUES ('secret');",
    );
    let feed = attach(&folder, |options| options.table("users").table("items"));
    execute(&folder, "DELETE FROM users WHERE id = 3");
    feed.catch_up().unwrap();
    feed.compact().unwrap();
    let (_, positions) = read(feed.engine(), Request::from_start());
    fs::write(folder.path().join(POSITION), positions.to_bytes()).unwrap();
    feed.close().unwrap();
    execute(&folder, "REPLACE INTO users VALUES (4, 'Grace', NULL)");
    folder
}
