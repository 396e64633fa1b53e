//! A SQLite database, and its feed's folder.

use std::fs;

use seqfeed::stores::sqlite::SqliteFeed;
use seqfeed::{Positions, Request};
use tempfile::TempDir;

use crate::feeds::read;
use crate::workload::sqlite::{POSITION, attach, execute};

/// The last two were in the log, and not yet in the history.
const CHANGES: [&str; 6] = [
    r#"3 items Put [1,"desk"] {"user":1,"line":"desk","price":{"integer":"9007199254740993"}}"#,
    r#"4 items Put [1,"lamp"] {"user":1,"line":"lamp","price":2.5}"#,
    r#"5 users Put 1 {"id":1,"name":"Ada","photo":{"base64":"/wA="}}"#,
    "8 users Delete 3 ",
    "9 users Delete 2 ",
    r#"10 users Put 4 {"id":4,"name":"Grace","photo":null}"#,
];

fn lines(feed: &SqliteFeed, request: Request) -> (Vec<String>, Positions) {
    let (seen, positions) = read(feed.engine(), request);
    let lines = seen.into_iter().map(|it| {
        let table = feed.table_name(it.metadata.collection).unwrap();
        let [key, value] = [it.key, it.value].map(|bytes| String::from_utf8(bytes).unwrap());
        format!("{} {table} {:?} {key} {value}", it.seqno, it.op)
    });
    (lines.collect(), positions)
}

pub fn check(folder: TempDir) {
    let saved = Positions::from_bytes(&fs::read(folder.path().join(POSITION)).unwrap()).unwrap();
    // The folder remembers that the items are fed too.
    let attach = || attach(&folder, |options| options.table("users"));
    let feed = attach();
    assert_eq!(lines(&feed, saved.into()).0, CHANGES[4..]);
    feed.close().unwrap();

    let feed = attach();
    let (all, positions) = lines(&feed, Request::from_start());
    assert_eq!(all, CHANGES);
    execute(&folder, "DELETE FROM items WHERE line = 'lamp'");
    let (later, _) = lines(&feed, positions.into());
    assert_eq!(later, [r#"11 items Delete [1,"lamp"] "#]);
}
