//! Choosing tables, what an attach refuses, and what a detach removes.

use std::fs;

use seqfeed::stores::map::AttachError;
use seqfeed::stores::sqlite::{Error, Options, SqliteFeed};
use seqfeed::{Config, Request, SubscribeError};

use crate::support::{App, connect, fill, stepped, texts};

const SCHEMA: &str = "
    CREATE TABLE a (v UNIQUE); INSERT INTO a VALUES (1);
    CREATE TABLE b (v); INSERT INTO b VALUES (1);
    CREATE VIEW seen AS SELECT * FROM a;
    CREATE TRIGGER own AFTER DELETE ON a BEGIN DELETE FROM b; END";
const OBJECTS: &str = "SELECT name FROM sqlite_master ORDER BY 1";

#[test]
fn only_named_tables_are_fed_and_they_stay_so() {
    let mut app = App::without_feed("WAL", SCHEMA);
    app.attach(stepped().table("A"));
    app.run("CREATE TABLE c (v); INSERT INTO c VALUES (1)");
    app.feed().catch_up().unwrap();
    assert_eq!(app.read(), ["put a 1"]);
    assert_eq!(app.feed().collection("b"), None);

    app.attach(stepped().table("b"));
    app.run("DROP TABLE c; INSERT INTO a VALUES (2)");
    assert_eq!(app.check("a second table"), ["put b 1", "put a 2"]);

    // A table that has been fed may be missing, and keeps its collection.
    let collection = app.feed().collection("B").unwrap();
    app.run("DROP TRIGGER own; DROP TABLE b");
    app.attach(stepped().table("b"));
    assert_eq!(app.read(), ["delete b 1"]);
    assert_eq!(app.write("CREATE TABLE b AS SELECT 1 AS v"), ["put b 1"]);
    assert_eq!(app.feed().collection("b"), Some(collection));
}

#[test]
fn a_file_that_is_no_database_is_refused_and_nothing_is_created() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("app.db");
    assert!(matches!(
        SqliteFeed::attach(&path, stepped()),
        Err(Error::Open(_))
    ));
    assert!(matches!(SqliteFeed::detach(&path), Err(Error::Open(_))));
    for contents in ["", "\n", "id,name\n", &"id,name\n".repeat(1000)] {
        fs::write(&path, contents).unwrap();
        assert!(matches!(
            SqliteFeed::attach(&path, stepped()),
            Err(Error::NotADatabase)
        ));
        assert_eq!(fs::read_to_string(&path).unwrap(), contents);
    }
    assert!(matches!(
        SqliteFeed::attach(&folder, stepped()),
        Err(Error::NotADatabase)
    ));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_table_that_cannot_be_fed_is_named_and_a_first_attach_leaves_nothing() {
    // This stands for a collation or a function that only the application has.
    let edit = "PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = replace(replace(sql, 'RTRIM', 'own'), 'abs', 'own')";
    for (table, name, expected) in [
        ("", "missing", "has no table \"missing\""),
        ("", "seen", "it is a view"),
        ("", "seqfeed.log", "has no table"),
        ("CREATE TABLE [seqfeed.x] (v)", "seqfeed.x", "is reserved"),
        (
            "CREATE TABLE x (rowid, oid, _rowid_)",
            "x",
            "hide its rowid",
        ),
        (
            "CREATE TABLE x (k COLLATE RTRIM PRIMARY KEY)",
            "x",
            "collation \"own\"",
        ),
        ("CREATE TABLE x (v, g AS (abs(v)))", "x", "unknown function"),
        (
            "CREATE TABLE x (k PRIMARY KEY); INSERT INTO x VALUES (zeroblob(20000))",
            "x",
            "too large",
        ),
    ] {
        let mut app = App::without_feed("DELETE", &format!("{SCHEMA}; {table}; {edit}"));
        let before = texts(&app.connection, OBJECTS);
        let error = SqliteFeed::attach(&app.path, stepped().table(name)).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(
            (texts(&app.connection, OBJECTS), app.files()),
            (before, vec!["app.db".into()])
        );

        // Nor does it get in the way of a feed that has other tables.
        app.attach(stepped().table("a"));
        app.feed = None;
        SqliteFeed::attach(&app.path, stepped().table(name)).unwrap_err();
        app.attach(stepped().table("a"));
        assert_eq!(app.read(), ["put a 1"]);
    }
}

#[test]
fn virtual_tables_are_left_out_or_refused() {
    let search = "CREATE VIRTUAL TABLE search USING fts5(text, content='', columnsize=0)";
    let mut app = App::without_feed("WAL", &format!("{SCHEMA}; {search}"));
    app.attach(stepped());
    // Neither `search` nor its three shadow tables are fed.
    assert_eq!(app.feed.take().unwrap().tables(), ["a", "b"]);
    let refused = SqliteFeed::attach(&app.path, stepped().table("search"));
    assert!(matches!(refused, Err(Error::Unsupported { .. })));
}

#[test]
fn a_table_that_sqlite_takes_for_a_shadow_stays_fed_and_can_be_named() {
    let mut app =
        App::new("CREATE TABLE notes_content (body); INSERT INTO notes_content VALUES (1)");
    app.run("CREATE VIRTUAL TABLE notes USING fts5(body, content='notes_content')");
    let insert = |app: &mut App| {
        app.run("INSERT INTO notes_content VALUES ('new')");
        app.feed().catch_up().unwrap();
        app.read()
    };
    assert_eq!(insert(&mut app), ["put notes_content 2"]);
    app.attach(stepped());
    assert_eq!(insert(&mut app), ["put notes_content 3"]);

    app.feed = None;
    SqliteFeed::detach(&app.path).unwrap();
    app.attach(stepped().table("notes_content"));
    assert_eq!(insert(&mut app).last().unwrap(), "put notes_content 4");
}

#[cfg(unix)]
#[test]
fn a_folder_that_exists_is_made_private() {
    use std::os::unix::fs::PermissionsExt;
    let mut app = App::without_feed("WAL", SCHEMA);
    let folder = app.folder.path().join("app.db-seqfeed");
    fs::create_dir(&folder).unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    app.attach(stepped());
    for name in ["", "history.db", "history.db-wal"] {
        let mode = folder.join(name).metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0, "{name}");
    }
}

#[cfg(unix)]
#[test]
fn a_feed_whose_folder_is_removed_stops_and_does_the_next_no_harm() {
    let mut app = App::new(SCHEMA);
    let first = app.feed.take().unwrap();
    fs::remove_dir_all(first.folder()).unwrap();
    app.attach(stepped());
    first.catch_up().unwrap_err();
    assert!(matches!(first.failure(), Some(Error::Folder { .. })));
    drop(first);
    app.write("INSERT INTO a VALUES (2)");
    app.attach(stepped());
    assert!(app.check("another attach").is_empty());
}

#[test]
fn a_second_feed_is_refused_and_a_detach_removes_all_that_was_added() {
    let mut app = App::without_feed("DELETE", SCHEMA);
    let before = texts(&app.connection, OBJECTS);
    app.attach(stepped());
    let mut added = app.feed().added().to_vec();
    assert!(matches!(
        SqliteFeed::attach(&app.path, stepped()),
        Err(Error::AlreadyAttached)
    ));
    assert!(matches!(
        SqliteFeed::detach(&app.path),
        Err(Error::AlreadyAttached)
    ));
    app.write("INSERT INTO a VALUES (2)");
    let folder = app.feed().folder().to_owned();
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(
            folder.metadata().unwrap().permissions().mode() & 0o777,
            0o700
        );
    }

    app.feed.take().unwrap().close().unwrap();
    let (mut removed, removed_folder) = SqliteFeed::detach(&app.path).unwrap();
    added.sort();
    removed.sort();
    assert_eq!((removed, removed_folder), (added, Some(folder)));
    assert_eq!(SqliteFeed::detach(&app.path).unwrap(), (vec![], None));
    assert_eq!(
        (texts(&app.connection, OBJECTS), app.files()),
        (before, vec!["app.db".into()])
    );
}

#[test]
fn a_newer_history_is_refused_untouched() {
    let mut app = App::new(SCHEMA);
    let history = app.feed.take().unwrap().folder().join("history.db");
    connect(&history)
        .execute_batch("PRAGMA user_version = 3")
        .unwrap();
    let bytes = fs::read(&history).unwrap();
    let refused = SqliteFeed::attach(&app.path, stepped());
    assert!(matches!(
        refused,
        Err(Error::Attach(AttachError::NewerFormat { found: 3, .. }))
    ));
    assert!(fs::read(&history).unwrap() == bytes);
}

#[test]
fn fewer_partitions_are_refused_and_not_taken_for_damage() {
    let mut app = App::without_feed("WAL", &format!("{SCHEMA}; {}", fill("b", "i", 20)));
    app.attach(Options::new(Config::new().partitions(4)));
    app.feed = None;
    let refused = SqliteFeed::attach(&app.path, stepped());
    assert!(matches!(
        refused,
        Err(Error::Attach(AttachError::PartitionCount { stored: 4, .. }))
    ));
}

#[test]
fn a_request_for_every_version_is_refused() {
    let app = App::new(SCHEMA);
    let subscribe = |request: Request| app.feed().engine().subscribe(request);
    let refused = subscribe(Request::from_start().every_version());
    assert!(matches!(refused, Err(SubscribeError::NoHistory)));
    assert!(subscribe(Request::from_start().old_values()).is_err());
}
