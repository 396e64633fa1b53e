//! The log's bound, writes while no feed runs, and restored backups.

use std::fs;

use seqfeed::stores::sqlite::{Error, SqliteFeed};

use crate::support::{App, JOURNAL_MODES, fill, stepped};

const SCHEMA: &str = "
    CREATE TABLE t (id INTEGER PRIMARY KEY, v);
    INSERT INTO t VALUES (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0)";
const ENTRIES: &str = r#"SELECT count(*) FROM "seqfeed.log""#;

#[test]
fn writes_made_while_no_feed_runs_are_fed_and_the_log_stays_bounded() {
    for mode in JOURNAL_MODES {
        let mut app = App::in_mode(mode, SCHEMA);
        app.feed = None;
        app.run("DELETE FROM t WHERE id = 6");
        app.attach(stepped());
        assert!(app.feed().added().is_empty());
        assert_eq!(app.read(), ["delete t 6"]);

        app.feed = None;
        app.run("DELETE FROM t WHERE id = 5");
        app.run(&fill("t", "1 + i % 2, i", 10_000));
        assert!(app.number(ENTRIES) <= 1024 + 256);
        app.attach(stepped());
        assert_eq!(app.read(), ["put t 1", "put t 2", "delete t 5"]);
    }
}

#[test]
fn the_logs_limit_follows_the_number_of_rows() {
    let mut app = App::without_feed("WAL", SCHEMA);
    app.attach(seqfeed::stores::sqlite::Options::new(seqfeed::Config::new()));
    for (sql, limit) in [(&*fill("t", "i, 0", 4100), 4096), ("DELETE FROM t", 1024)] {
        app.write(sql);
        app.feed().catch_up().unwrap();
        assert_eq!(app.number(r#"SELECT entries FROM "seqfeed.limit""#), limit);
    }
}

#[test]
fn the_log_stays_bounded_whatever_becomes_of_its_limit() {
    let mut app = App::new(SCHEMA);
    for sql in [
        r#"UPDATE "seqfeed.limit" SET entries = 'text'"#,
        r#"DELETE FROM "seqfeed.limit""#,
    ] {
        app.run(&format!("{sql}; {}", fill("t", "1, i", 1500)));
        assert!((1024..=1024 + 256).contains(&app.number(ENTRIES)), "{sql}");
        app.check(sql);
    }
}

#[test]
fn a_log_that_has_been_emptied_hides_nothing() {
    let mut app = App::new(SCHEMA);
    let events = app.write(r#"DELETE FROM t WHERE id = 6; DELETE FROM "seqfeed.log""#);
    assert_eq!(events, ["delete t 6"]);
}

#[test]
fn a_subscriber_that_is_ahead_of_a_restored_backup_gets_the_differences() {
    for mode in JOURNAL_MODES {
        let mut app = App::in_mode(mode, SCHEMA);
        let backup = app.folder.path().join("backup");
        app.while_closed(|path| _ = fs::copy(path, &backup).unwrap());
        app.attach(stepped());
        app.write("DELETE FROM t WHERE id = 6; INSERT INTO t VALUES (7, 0)");
        app.while_closed(|path| _ = fs::copy(&backup, path).unwrap());
        // The log grows past the entry that the feed read last, with other entries.
        app.run("UPDATE t SET v = 1 WHERE id < 4");
        app.attach(stepped());
        let events = ["put t 1", "put t 2", "put t 3", "put t 6", "delete t 7"];
        assert_eq!(app.read(), events);
        app.check("a restore");
    }
}

#[test]
fn a_subscriber_that_is_ahead_of_a_restored_history_rolls_back() {
    let mut app = App::new(SCHEMA);
    let history = app.feed().folder().join("history.db");
    let backup = app.folder.path().join("backup");
    app.while_closed(|_| _ = fs::copy(&history, &backup).unwrap());
    app.attach(stepped());
    app.write("DELETE FROM t WHERE id = 6");
    app.while_closed(|_| _ = fs::copy(&backup, &history).unwrap());
    app.attach(stepped());
    assert_eq!(app.check("a restore of the history")[0], "rollback");

    app.feed = None;
    SqliteFeed::detach(&app.path).unwrap();
    app.attach(stepped());
    assert_eq!(app.check("a detach")[0], "rollback");
}

#[cfg(unix)]
#[test]
fn a_file_that_is_replaced_under_the_feed_stops_it() {
    let mut app = App::in_mode("DELETE", SCHEMA);
    let other = App::without_feed("DELETE", "CREATE TABLE t (v); INSERT INTO t VALUES (1)");
    fs::rename(&other.path, &app.path).unwrap();
    app.feed().catch_up().unwrap_err();
    assert!(matches!(app.feed().failure(), Some(Error::Replaced)));
    app.while_closed(|_| ());
    app.attach(stepped());
    assert_eq!(app.check("a new file").len(), 6);
}
