//! The JSON of keys and values, as the manual gives it, and rows that can have none.

use seqfeed::stores::sqlite::{Error, SqliteFeed};
use seqfeed::{MAX_KEY_BYTES, MAX_VALUE_BYTES, RecvError, Request};

use crate::support::{App, stepped};

/// Each value in SQL, and its form.
const FORMS: [(&str, &str); 12] = [
    ("-9007199254740991", "-9007199254740991"),
    ("9007199254740992", r#"{"integer":"9007199254740992"}"#),
    (
        "-9223372036854775808",
        r#"{"integer":"-9223372036854775808"}"#,
    ),
    ("0.1 + 0.2", "0.30000000000000004"),
    ("-2.5e-300", "-2.5e-300"),
    ("9e999", r#"{"real":"Infinity"}"#),
    ("-9e999", r#"{"real":"-Infinity"}"#),
    ("'é\"' || char(0, 10)", r#""é\"\u0000\n""#),
    ("''", r#""""#),
    ("CAST(x'ff00' AS TEXT)", r#"{"text_base64":"/wA="}"#),
    ("x'ff00'", r#"{"base64":"/wA="}"#),
    ("x''", r#"{"base64":""}"#),
];

#[test]
fn each_value_has_its_form_as_a_key_and_in_a_row() {
    let mut app = App::new("CREATE TABLE t (z PRIMARY KEY, n, r REAL)");
    for (sql, json) in FORMS {
        app.write(&format!("INSERT INTO t VALUES ({sql}, NULL, 1)"));
        let value = &app.rows.0[&("t".to_owned(), json.to_owned())];
        assert_eq!(*value, format!(r#"{{"z":{json},"n":null,"r":1.0}}"#));
    }
    // Looking for the row that has gone, the feed must find each of the others by its key's JSON.
    app.write("INSERT INTO t (z) VALUES (0)");
    assert_eq!(
        app.write("DELETE FROM t WHERE z = 0; VACUUM"),
        ["delete t 0"]
    );
}

#[test]
fn each_kind_of_key_has_its_form() {
    for (definition, rows, keys) in [
        ("(a, b)", "(5, 5), (5, 5)", ["1", "2"]),
        (
            "(a, b, PRIMARY KEY (b, a))",
            "(1, 'x'), (1, NULL)",
            [r#"["x",1]"#, r#"{"rowid":2}"#],
        ),
        (
            "(a PRIMARY KEY, b)",
            "(NULL, 1), (NULL, 1)",
            [r#"{"rowid":1}"#, r#"{"rowid":2}"#],
        ),
        (
            "(a REAL PRIMARY KEY, b) WITHOUT ROWID",
            "(1, 0), (1.5, 0)",
            ["1", "1.5"],
        ),
        (
            "(a INTEGER PRIMARY KEY DESC, b)",
            "(7, 0), ('x', 0)",
            ["7", r#""x""#],
        ),
        (
            "(a INT PRIMARY KEY, b ANY) STRICT",
            "(7, 0), ('8', 0)",
            ["7", "8"],
        ),
    ] {
        let mut app = App::new(&format!("CREATE TABLE t {definition}"));
        let events = app.write(&format!("INSERT INTO t VALUES {rows}"));
        assert_eq!(events, keys.map(|key| format!("put t {key}")));
        assert_eq!(
            app.write("DELETE FROM t"),
            keys.map(|key| format!("delete t {key}"))
        );
    }
}

#[test]
fn a_utf16_database_is_fed_unless_a_key_is_broken() {
    let mut app = App::new("PRAGMA encoding = 'UTF-16le'; CREATE TABLE t (k TEXT PRIMARY KEY)");
    assert_eq!(app.write("INSERT INTO t VALUES ('é😀')"), ["put t \"é😀\""]);
    app.run("INSERT INTO t VALUES (CAST(x'00d8' AS TEXT))");
    app.feed().catch_up().unwrap_err();
    assert!(matches!(
        app.feed().failure(),
        Some(Error::Unsupported { .. })
    ));
}

#[test]
fn a_row_over_the_limits_stops_the_feed_with_its_cause_until_it_is_gone() {
    let long = |bytes: usize| format!("CAST(zeroblob({}) AS TEXT)", bytes / 6 + 1);
    for row in [
        format!("{}, 0", long(MAX_KEY_BYTES)),
        format!("'big', zeroblob({})", MAX_VALUE_BYTES / 4 * 3),
    ] {
        let mut app = App::new("CREATE TABLE t (k PRIMARY KEY, v)");
        let request = Request::from_positions(app.positions.clone());
        let mut subscription = app.feed().engine().subscribe(request).unwrap();
        app.run(&format!("INSERT INTO t VALUES (1, 1), ({row})"));
        assert!(matches!(app.feed().catch_up(), Err(Error::Stopped(_))));
        let Err(RecvError::Store { cause, .. }) = subscription.recv() else {
            panic!("the stream must end with the cause");
        };
        let cause = std::error::Error::source(&cause).unwrap().to_string();
        assert!(cause.contains("of table \"t\" is too large"), "{cause}");
        assert!(app.feed.take().unwrap().close().is_err());
        if row.starts_with("CAST") {
            let refused = SqliteFeed::attach(&app.path, stepped());
            assert!(matches!(refused, Err(Error::RowTooLarge { .. })));
        }
        app.run("DELETE FROM t WHERE k <> 1");
        app.attach(stepped());
        assert_eq!(app.check("the row was removed"), ["put t 1"]);
    }
}
