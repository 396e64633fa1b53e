//! Random statements over a schema with every kind of key and unique index. Values are few, so that
//! many statements conflict, and many fail.

use fastrand::Rng;

pub const SCHEMA: &str = r#"
    CREATE TABLE users (a INTEGER PRIMARY KEY, b UNIQUE, c TEXT);
    CREATE UNIQUE INDEX users_c ON users (lower(c) DESC) WHERE b IS NOT NULL;
    CREATE TABLE posts (a TEXT COLLATE NOCASE PRIMARY KEY, b, c REFERENCES users ON DELETE CASCADE ON UPDATE SET NULL);
    CREATE TABLE pairs (a, b REAL, c NOT NULL DEFAULT 1 UNIQUE, PRIMARY KEY (b DESC, a)) WITHOUT ROWID;
    CREATE TABLE nullable (a, b, c, PRIMARY KEY (a, b) ON CONFLICT REPLACE);
    CREATE TABLE "no ""key""" (a, b UNIQUE ON CONFLICT REPLACE, c);
    CREATE TABLE counted (a INTEGER PRIMARY KEY AUTOINCREMENT, b, c);
    CREATE UNIQUE INDEX counted_b ON counted (typeof(b), b > 2);
"#;

const TABLES: [&str; 6] = [
    "users",
    "posts",
    "pairs",
    "nullable",
    r#""no ""key""""#,
    "counted",
];
const VALUES: [&str; 18] = [
    "1",
    "2",
    "3",
    "4",
    "1",
    "2",
    "1.0",
    "2.5",
    "NULL",
    "'1'",
    "'a'",
    "'A'",
    "'b'",
    "x'00'",
    "9e999",
    "9007199254740993",
    "CAST(x'ff' AS TEXT)",
    "'a' || char(0)",
];
const CLAUSES: [&str; 7] = [
    "",
    "OR REPLACE",
    "OR REPLACE",
    "OR REPLACE",
    "OR IGNORE",
    "OR FAIL",
    "OR ROLLBACK",
];

/// One line, which changes rows.
pub fn write(random: &mut Rng) -> String {
    let mut pick = |options: &[&'static str]| options[random.usize(..options.len())];
    let (table, clause) = (pick(&TABLES), pick(&CLAUSES));
    let [x, y] = [(); 2].map(|()| pick(&["a", "b", "c", "a", "b", "c", "rowid"]));
    let [a, b, c, d] = [(); 4].map(|()| pick(&VALUES));
    let into = format!("INSERT {clause} INTO {table}");
    match random.u8(..40) {
        0..16 => format!("{into} (a, b, c) VALUES ({a}, {b}, {c}), ({b}, {d}, {a})"),
        16..18 => format!("{into} (rowid, a, b) VALUES ({}, {a}, {b})", random.u8(..6)),
        18..21 => format!(
            "{into} (a, b, c) VALUES ({a}, {b}, {c}) ON CONFLICT DO UPDATE SET {x} = excluded.b"
        ),
        21..29 => format!("UPDATE {clause} {table} SET {x} = {a} WHERE {y} >= {b}"),
        29..31 => format!("{into} (a, b, c) SELECT b, a, c FROM {table} ORDER BY 1, 2, 3 LIMIT 3"),
        31..34 => format!("DELETE FROM {table} WHERE {x} = {a}"),
        34 => format!("DELETE FROM {table}"),
        35 => format!("PRAGMA recursive_triggers = {}", random.u8(..4) == 0),
        36 => "BEGIN IMMEDIATE".to_owned(),
        37 => "ROLLBACK".to_owned(),
        _ => "COMMIT".to_owned(),
    }
}

/// One line, which changes the schema or rebuilds the file.
pub fn migration(random: &mut Rng) -> String {
    let table = TABLES[random.usize(1..TABLES.len())];
    match random.u8(..10) {
        0 => format!("ALTER TABLE {table} ADD COLUMN d DEFAULT 7"),
        1 => format!("ALTER TABLE {table} DROP COLUMN d"),
        2 => format!("DELETE FROM {table}; CREATE UNIQUE INDEX later ON {table} (c COLLATE RTRIM)"),
        3 => "DROP INDEX later".to_owned(),
        4 => "VACUUM".to_owned(),
        5 => format!("CREATE TABLE extra AS SELECT * FROM {table}"),
        6 => "DROP TABLE extra".to_owned(),
        7 => format!(
            "ALTER TABLE {table} RENAME TO away; DELETE FROM away WHERE a = 1; \
             ALTER TABLE away RENAME TO {table}"
        ),
        _ => format!(
            "SAVEPOINT s; CREATE TABLE rebuilt (a, b, c, PRIMARY KEY ({})); \
             INSERT OR IGNORE INTO rebuilt SELECT a, b, c FROM {table}; DROP TABLE {table}; \
             ALTER TABLE rebuilt RENAME TO {table}; RELEASE s",
            ["a", "c, a"][random.usize(..2)]
        ),
    }
}
