//! Changes of the schema, while a feed runs and while none does.

use crate::support::{App, JOURNAL_MODES, fill, rows_of, stepped};

const SCHEMA: &str = "
    CREATE TABLE t (id INTEGER PRIMARY KEY, email, name);
    CREATE UNIQUE INDEX by_email ON t (lower(email)) WHERE name IS NOT NULL;
    INSERT INTO t VALUES (1, 'a', 'x'), (2, 'b', 'y');
    CREATE TABLE notes (text);
    INSERT INTO notes VALUES ('a'), ('b'), ('c');
    DELETE FROM notes WHERE text = 'a'";

/// Each migration, its events, and a later write that needs the triggers to have followed it.
const MIGRATIONS: [(&str, &[&str], &str); 10] = [
    (
        "ALTER TABLE t ADD COLUMN age DEFAULT 3",
        &["put t 1", "put t 2"],
        "UPDATE t SET age = 4",
    ),
    (
        "ALTER TABLE t RENAME COLUMN email TO mail",
        &["put t 1", "put t 2"],
        "REPLACE INTO t VALUES (3, 'A', 'z')",
    ),
    (
        "DROP INDEX by_email; ALTER TABLE t DROP COLUMN email; ALTER TABLE t DROP COLUMN name;
         INSERT INTO t VALUES (3)",
        &["put t 1", "put t 2", "put t 3"],
        "DELETE FROM t",
    ),
    (
        "CREATE UNIQUE INDEX by_name ON t (name); REPLACE INTO t VALUES (3, 'c', 'x')",
        &["put t 3", "delete t 1"],
        "REPLACE INTO t VALUES (4, 'd', 'y')",
    ),
    (
        "ALTER TABLE t RENAME TO u",
        &["delete t 1", "delete t 2", "put u 1", "put u 2"],
        "DELETE FROM u",
    ),
    (
        "BEGIN; CREATE TABLE rebuilt (id, email PRIMARY KEY); INSERT INTO rebuilt SELECT id, email FROM t;
         DROP TABLE t; ALTER TABLE rebuilt RENAME TO T; COMMIT; DELETE FROM t WHERE id = 2",
        &["put t \"a\"", "delete t 1", "delete t 2"],
        "INSERT INTO t VALUES (5, 'e')",
    ),
    (
        "DROP TABLE t",
        &["delete t 1", "delete t 2"],
        "INSERT INTO notes VALUES ('d')",
    ),
    (
        "CREATE TABLE wide (a, b, c, PRIMARY KEY (a, b, c)); INSERT INTO wide VALUES (1, 2, 3)",
        &["put wide [1,2,3]"],
        "UPDATE wide SET c = 4; DELETE FROM t",
    ),
    (
        "VACUUM",
        &["put notes 1", "put notes 2", "delete notes 3"],
        "REPLACE INTO t VALUES (3, 'A', 'z'); DELETE FROM notes WHERE text = 'b'",
    ),
    (
        r#"DROP TRIGGER "seqfeed.t.delete"; DELETE FROM t WHERE id = 1"#,
        &["delete t 1"],
        "DELETE FROM t",
    ),
];

#[test]
fn each_migration_is_fed_and_so_are_the_writes_after_it() {
    for (number, (migration, events, later)) in MIGRATIONS.into_iter().enumerate() {
        for is_running in [true, false] {
            let mut app = App::in_mode(
                JOURNAL_MODES[(number + usize::from(is_running)) % 2],
                SCHEMA,
            );
            app.feed.take_if(|_| !is_running);
            app.run(migration);
            if !is_running {
                app.attach(stepped());
            }
            // The subscriber knows the table by its first spelling.
            if migration.contains("TO T;") {
                app.feed().catch_up().unwrap();
                app.run("ALTER TABLE T RENAME TO u; ALTER TABLE u RENAME TO t");
            }
            assert_eq!(app.check(migration), events, "{migration}");
            assert!(!app.write(later).is_empty(), "{later}");
        }
    }
}

#[test]
fn a_trigger_whose_index_is_gone_does_not_scan_the_table() {
    let mut app = App::new(&format!("{SCHEMA}; {}", fill("t", "i, i, i", 50)));
    app.feed = None;
    for migration in ["", "DROP INDEX by_email"] {
        app.run(migration);
        let sql = "REPLACE INTO t VALUES (99, 'new', 'z')";
        let mut insert = app.connection.prepare(sql).unwrap();
        insert.execute([]).unwrap();
        assert_eq!(
            insert.get_status(rusqlite::StatementStatus::FullscanStep),
            0
        );
    }
}

#[test]
fn a_table_whose_key_runs_both_ways_is_compared_in_steps() {
    let schema = format!(
        "CREATE TABLE t (a, b, c, PRIMARY KEY (a, b DESC, c COLLATE NOCASE)) WITHOUT ROWID; {}",
        fill("t", "i % 3, i % 5, char(65 + i % 4 + i % 2 * 32)", 60)
    );
    assert_eq!(App::in_mode("DELETE", &schema).rows.0.len(), 60);
}

#[test]
fn a_comparison_ends_though_other_tables_keep_coming_and_going() {
    let rows = fill("notes", "i", 20);
    // The first case finds the comparison's last round. The others then change a table that it has passed.
    let mut last_round = None;
    for migration in [
        "",
        "ALTER TABLE notes ADD COLUMN added",
        "VACUUM",
        r#"DROP TRIGGER "seqfeed.notes.update"; UPDATE notes SET text = 'z' WHERE rowid = 2"#,
        "CREATE UNIQUE INDEX i ON notes (text); REPLACE INTO notes VALUES ('b'); DROP INDEX i",
    ] {
        let mut app = App::in_mode("DELETE", &format!("{SCHEMA}; {rows}"));
        app.run("VACUUM; INSERT INTO notes (rowid) VALUES (-5)");
        app.check("a gap in the rowids");
        let end = (0..100).find(|&round| {
            app.run("CREATE TABLE scratch (v); DROP TABLE scratch");
            app.run(if Some(round) == last_round {
                migration
            } else {
                ""
            });
            (0..4).any(|_| app.feed().step().unwrap())
        });
        assert!(end > Some(6) && end >= last_round, "{end:?}, {migration}");
        last_round = last_round.or(end);
        app.read();
        assert_eq!(app.rows.sorted(), rows_of(&app.connection), "{migration}");
    }
}
