//! A process that is killed while it writes.
//!
//! Each test runs itself again as the child. fjall is told to keep commits in its own buffer, so
//! the kill loses some of those that were not synced.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::{env, thread};

use fjall::Database;
use seqfeed::stores::fjall::FjallFeed;
use seqfeed::{Durability, Positions, Request};

use crate::support::*;

const FOLDER_VARIABLE: &str = "SEQFEED_TEST_CHILD_FOLDER";
const SIGKILL: i32 = 9;
/// A synced round. With no later write to push it out of fjall's buffer, only its sync saves it.
const IDLE_AFTER_ROUND: u32 = 10;

/// The database, if this process is the child. It exits by itself if its parent has gone.
fn childs_database() -> Option<Database> {
    let builder = Database::builder(env::var_os(FOLDER_VARIABLE)?);
    thread::spawn(|| {
        let _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(1);
    });
    Some(builder.manual_journal_persist(true).open().unwrap())
}

fn report(text: impl std::fmt::Display) {
    println!("\nreport {text}");
}

fn await_the_kill() -> ! {
    loop {
        thread::park();
    }
}

/// Runs `test` as a child, kills it after `count` reports, and returns all that it made.
fn kill_after(count: usize, test: &str, folder: &Folder) -> Vec<String> {
    let mut child = Command::new(env::current_exe().unwrap())
        .args([&format!("crashes::{test}"), "--exact", "--nocapture"])
        .env(FOLDER_VARIABLE, folder.0.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let report =
        |line: std::io::Result<String>| Some(line.ok()?.strip_prefix("report ")?.to_owned());
    let mut reports = lines.filter_map(report);
    let mut made = Vec::from_iter(reports.by_ref().take(count));
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(SIGKILL));
    made.extend(reports);
    made
}

/// What transaction `round` does to a table: it sets ten of fifty keys, and removes one.
fn edits(round: u32) -> impl Iterator<Item = (Vec<u8>, Option<Vec<u8>>)> {
    let value = move |n: u32| round.to_le_bytes().repeat(1 + 40 * n as usize);
    (0..11).map(move |n| (key((round * 7 + n) % 50), (n < 10).then(|| value(n))))
}

fn rounds_done(db: &Database) -> u32 {
    let row = keyspace(db, NOTES).get("rounds").unwrap();
    row.map_or(0, |row| u32::from_le_bytes(row[..].try_into().unwrap()))
}

fn write_for_ever(feed: &FjallFeed) {
    for round in rounds_done(feed.database()).. {
        let mut txn = feed.begin_write().unwrap();
        for name in [USERS, ORDERS] {
            let mut table = txn.open_table(name).unwrap();
            for (key, value) in edits(round) {
                match value {
                    Some(value) => table.insert(&key, &value).map(Some).unwrap(),
                    None => table.remove(&key).unwrap(),
                };
            }
        }
        let mut notes = txn.open_unfed_table(NOTES).unwrap();
        notes.insert(b"rounds", &(round + 1).to_le_bytes()).unwrap();
        if round % 5 > 0 {
            txn.set_durability(Durability::Buffered);
        }
        txn.commit().unwrap();
        // Where a reader of durable changes could be by now, and how many rounds are synced.
        let positions = feed
            .engine()
            .subscribe(Request::from_now())
            .unwrap()
            .positions();
        let bytes = positions
            .to_bytes()
            .into_iter()
            .map(|byte| format!(" {byte}"));
        report(format_args!(
            "{}{}",
            round / 5 * 5 + 1,
            String::from_iter(bytes)
        ));
        if round == IDLE_AFTER_ROUND {
            await_the_kill();
        }
    }
}

#[test]
fn a_kill_keeps_whole_transactions_and_every_synced_one() {
    let options = || options(4).table(ORDERS);
    if let Some(db) = childs_database() {
        return write_for_ever(&FjallFeed::attach(db, options()).unwrap());
    }
    let folder = Folder::default();
    for count in [IDLE_AFTER_ROUND as usize + 1, 3, 27] {
        let test = "a_kill_keeps_whole_transactions_and_every_synced_one";
        let last = kill_after(count, test, &folder).pop().unwrap();
        let mut numbers = last.split(' ').map(|number| number.parse::<u32>().unwrap());
        let synced = numbers.next().unwrap();
        let positions = Positions::from_bytes(&Vec::from_iter(numbers.map(|byte| byte as u8)));

        let feed = folder.attach(options().verify(true));
        let rounds = rounds_done(feed.database());
        assert!(rounds >= synced, "{rounds} rounds are left of {synced}");
        let mut expected = Rows::new();
        for (key, value) in (0..rounds).flat_map(edits) {
            match value {
                Some(value) => expected.insert(key, value),
                None => expected.remove(&key),
            };
        }
        let seen = read_all(&feed);
        for (table, collection) in [(USERS, 0), (ORDERS, 8)] {
            assert!(plain_rows(feed.database(), table) == expected);
            assert!(applied(&seen, collection) == expected);
        }

        let positions = positions.unwrap();
        let is_new = |seen: &&Seen| seen.seqno > positions.get(seen.partition).unwrap().seqno();
        let (resumed, _) = read(&feed, positions.clone().into());
        assert_eq!(resumed.len(), seen.iter().filter(is_new).count());
    }
}

#[test]
fn an_adoption_that_is_killed_goes_on_at_the_next_attach() {
    const ROWS: u32 = 12_000;
    if let Some(db) = childs_database() {
        plain_put(&db, ORDERS, &numbered(0..ROWS, b"v"));
        let feed = FjallFeed::attach(db, options(1)).unwrap();
        while_locked(&feed, &key(ROWS / 2), || feed.create_table(ORDERS)).unwrap_err();
        // With no replica, the partition reopens active.
        set_all_nodes(&feed, &["a"]);
        feed.sync().unwrap();
        report("under way");
        await_the_kill();
    }
    let folder = Folder::default();
    kill_after(
        1,
        "an_adoption_that_is_killed_goes_on_at_the_next_attach",
        &folder,
    );
    let recorded = keyspace(&folder.open(), "seqfeed.records")
        .prefix("c")
        .count();
    assert!((1000..ROWS as usize).contains(&recorded), "{recorded} rows");

    let feed = folder.attach(options(1));
    assert!(applied(&read_all(&feed), 8) == numbered(0..ROWS, b"v"));
    // The table's announcement, the prepare, and each row once.
    assert_eq!(
        feed.engine().partition(0).unwrap().high_seqno().0,
        u64::from(ROWS) + 2
    );
}
