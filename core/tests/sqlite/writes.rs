//! Each kind of statement, on each kind of key and unique index.

use std::time::Duration;

use rusqlite::config::DbConfig;
use seqfeed::Config;
use seqfeed::stores::sqlite::Options;

use crate::support::{App, fill, stepped, until};

#[test]
fn statements_become_puts_and_deletes_in_their_order() {
    let mut app = App::new(
        "CREATE TABLE users (id INTEGER PRIMARY KEY, name);
         CREATE TABLE posts (id INTEGER PRIMARY KEY, user REFERENCES users ON DELETE CASCADE)",
    );
    let cases: [(&str, &[&str]); 8] = [
        (
            "INSERT INTO users VALUES (2, 'b'), (1, 'a'); INSERT INTO posts VALUES (7, 1)",
            &["put users 2", "put users 1", "put posts 7"],
        ),
        (
            "INSERT INTO users VALUES (1, 'c') ON CONFLICT DO UPDATE SET name = 'c'",
            &["put users 1"],
        ),
        ("UPDATE users SET name = name", &[]),
        ("BEGIN; DELETE FROM users; ROLLBACK", &[]),
        (
            "INSERT INTO users VALUES (9, 0); DELETE FROM users WHERE id = 9",
            &[],
        ),
        (
            "UPDATE users SET oid = 3 WHERE id = 2",
            &["delete users 2", "put users 3"],
        ),
        (
            "REPLACE INTO users VALUES (1, 'd')",
            &["delete posts 7", "put users 1"],
        ),
        ("DELETE FROM users", &["delete users 1", "delete users 3"]),
    ];
    for (sql, events) in cases {
        assert_eq!(app.write(sql), events, "{sql}");
    }
}

#[test]
fn a_row_that_replace_displaces_is_deleted() {
    // Each case has the table's columns, an index, two values that conflict, and whether a trigger
    // names the row. Otherwise the feed has to count.
    let nested = |depth| format!("({}v{})", "replace(".repeat(depth), ", 1, 2)".repeat(depth));
    let cases = [
        ("v UNIQUE", "", "1", "1.0", true),
        ("v TEXT UNIQUE", "", "'1'", "1", true),
        ("v COLLATE NOCASE UNIQUE", "", "'a'", "'A'", true),
        ("v", "(v COLLATE RTRIM DESC)", "'a'", "'a  '", true),
        ("v", "(lower([V]) /* ) */ ASC, w)", "'a'", "'A'", true),
        (
            "v REAL",
            "(v || ',)') WHERE w IN (5, 6.5)",
            "1",
            "'1'",
            true,
        ),
        ("v", "(v) WHERE w = '5' -- end", "1", "1", true),
        ("v", "(v) WHERE t.w > 0", "1", "1", false),
        ("v", "(v ->> 'n')", r#"'{"n":1}'"#, r#"'{"n": 1}'"#, false),
        ("v", &nested(10), "1", "1", true),
        ("v", &nested(11), "1", "1", false),
        ("v", &format!("({}v)", "- ".repeat(60)), "1", "1", false),
        ("v, g AS (v % 10) UNIQUE", "", "1", "11", false),
        ("v NOT NULL DEFAULT 4 UNIQUE", "", "4", "NULL", false),
    ];
    for (columns, index, first, second, is_logged) in cases {
        let index = (!index.is_empty()).then(|| format!("CREATE UNIQUE INDEX \"i(\" ON t {index}"));
        let mut app = App::new(&format!(
            "CREATE TABLE t (id INTEGER PRIMARY KEY, w INT DEFAULT 5, {columns});
             INSERT INTO t (id, v) VALUES (1, {first}); {}\n",
            index.unwrap_or_default()
        ));
        // The row that displaces it is itself gone by the time that the feed looks.
        let sql =
            format!("REPLACE INTO t (id, v) VALUES (2, {second}); DELETE FROM t WHERE id = 2");
        assert_eq!(app.write(&sql), ["delete t 1"], "{columns}");
        let logged = app.number(r#"SELECT count(*) FROM "seqfeed.log" WHERE key1 = 1"#);
        assert_eq!(logged, i64::from(is_logged), "{columns}, {first}");
        app.write(&format!(
            "INSERT INTO t (id, v) VALUES (1, {first}), (2, 77)"
        ));
        let sql = format!("UPDATE OR REPLACE t SET v = {second} WHERE id = 2");
        assert!(
            app.write(&sql).contains(&"delete t 1".to_owned()),
            "{columns}"
        );
    }
}

#[test]
fn a_row_is_displaced_through_its_rowid_its_keys_collation_or_a_partial_index() {
    let mut app = App::new(
        "CREATE TABLE new (k TEXT, v, live, PRIMARY KEY (k COLLATE NOCASE));
         CREATE UNIQUE INDEX live ON new (v) WHERE live;
         INSERT INTO new VALUES ('a', 1, 1), ('b', 1, 0), ('c', 3, 0), ('d', 4, 0)",
    );
    for (sql, displaced) in [
        ("UPDATE OR REPLACE new SET live = 1 WHERE k = 'b'", "a"),
        ("REPLACE INTO new (rowid, k) VALUES (2, 'x')", "b"),
        ("UPDATE OR REPLACE new SET _rowid_ = 3 WHERE k = 'x'", "c"),
        ("REPLACE INTO new (k) VALUES ('D')", "d"),
    ] {
        assert_eq!(app.write(sql)[0], format!("delete new \"{displaced}\""));
    }
}

#[test]
fn an_index_whose_expression_can_fail_makes_no_statement_fail() {
    let mut app = App::new(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v CHECK (json_valid(v)));
         CREATE UNIQUE INDEX i ON t (json_extract(v, '$.n')); INSERT INTO t VALUES (1, '{}')",
    );
    assert!(
        app.write("INSERT OR IGNORE INTO t VALUES (2, 'not JSON')")
            .is_empty()
    );
}

#[test]
fn a_table_that_is_counted_has_no_trigger_that_runs_before_a_write() {
    let mut app = App::new(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n INT NOT NULL, u INT UNIQUE, w INT) STRICT;
         CREATE UNIQUE INDEX i ON t (w);
         CREATE UNIQUE INDEX counted ON t (typeof(0)) WHERE 0",
    );
    // A trigger that ran before the write would have each of these fail.
    for sql in [
        "INSERT OR IGNORE INTO t VALUES (1, NULL, 'text', 0)",
        "BEGIN; DROP INDEX i; ALTER TABLE t RENAME w TO x; ALTER TABLE t DROP x; COMMIT",
        "PRAGMA legacy_alter_table = ON; ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (1, 0, 5)",
    ] {
        app.write(sql);
    }
    let events = app.write("REPLACE INTO u VALUES (2, 0, 5)");
    assert_eq!(events, ["put u 2", "delete u 1"]);
}

#[test]
fn runs_of_rowids_are_fed_with_their_gaps_and_in_order() {
    let mut app = App::without_feed("WAL", "CREATE TABLE t (id INTEGER PRIMARY KEY, v)");
    let options = Options::new(Config::new()).poll_interval(Duration::from_secs(3600));
    app.attach(options.clone());
    assert_eq!(app.write(&fill("t", "i, 0", 300)).len(), 300);
    // The highest key is remembered, so a row below it is not taken for new.
    app.attach(options);
    let events = app.write(
        "UPDATE t SET v = id <> 299 WHERE id > 295; DELETE FROM t WHERE id IN (296, 298, 300);
         INSERT INTO t VALUES (9223372036854775806, 0), (9223372036854775807, 0), (0, 0)",
    );
    let first = ["delete t 296", "put t 297", "delete t 298", "delete t 300"];
    assert!(events[..4] == first && events.len() == 7, "{events:?}");
}

#[test]
fn the_background_comparison_repeats() {
    let mut app = App::new("CREATE TABLE t (v); INSERT INTO t VALUES (0)");
    let options = stepped().least_rest(Duration::ZERO);
    app.attach(options.poll_interval(Duration::ZERO));
    let triggers = DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER;
    app.connection.set_db_config(triggers, false).unwrap();
    for _ in 0..3 {
        app.run("UPDATE t SET v = v + 1");
        until(|| app.read() == ["put t 1"]);
    }
}

#[test]
fn a_later_trigger_that_skips_the_others_hides_nothing() {
    let mut app = App::new("CREATE TABLE t (id INTEGER PRIMARY KEY)");
    app.write("CREATE TRIGGER quit AFTER INSERT ON T BEGIN SELECT RAISE(IGNORE); END");
    assert_eq!(app.write("INSERT INTO t VALUES (1)"), ["put t 1"]);
}

#[test]
fn names_that_need_quoting_are_fed() {
    let table = r#""a ""b"" 'c'; --é""#;
    let mut app = App::new(&format!(
        r#"CREATE TABLE {table} ("the ""key""" PRIMARY KEY, "rowid", "select" UNIQUE);
           CREATE UNIQUE INDEX "it's" ON {table} (upper(`rowid`))"#
    ));
    let events = app.write(&format!(
        "REPLACE INTO {table} VALUES (1, 'x', 3), (2, 'y', 3)"
    ));
    assert_eq!(events, [r#"put a "b" 'c'; --é 2"#]);
    assert_eq!(
        app.write(&format!("REPLACE INTO {table} VALUES (3, 'Y', 4)"))
            .len(),
        2
    );
}

#[test]
fn writes_that_fire_no_trigger_are_found_by_the_next_attach() {
    let mut app = App::new(&format!(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v); {}",
        fill("t", "i, 0", 20)
    ));
    let triggers = DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER;
    app.connection.set_db_config(triggers, false).unwrap();
    app.run("UPDATE t SET v = 1 WHERE id = 19; DELETE FROM t WHERE id = 20");
    app.attach(stepped().verify(true));
    assert_eq!(app.read(), ["put t 19", "delete t 20"]);

    app.run("UPDATE t SET id = 21 WHERE id = 18");
    app.attach(stepped().poll_interval(Duration::ZERO));
    let mut events = Vec::new();
    until(|| {
        events.extend(app.read());
        events.len() >= 2
    });
    assert_eq!(events, ["put t 21", "delete t 18"]);
}
