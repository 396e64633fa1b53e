//! A process that is killed while it writes, compacts, adopts or migrates.
//!
//! Each test runs itself again as the child.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use seqfeed::{Durability, Positions, Request};

use super::history::{HEADER, bytes_of, is_in_compaction, rows_of_kind};
use super::migration::OldFeed;
use super::unfinished_adoption::{ROWS, cut_short};
use crate::support::adapter::Options;
use crate::support::*;

const FOLDER_VARIABLE: &str = "SEQFEED_TEST_CHILD_FOLDER";
/// A child that reports this is killed at once.
const READY: &str = "ready";
const SIGKILL: i32 = 9;
/// A synced round. With no later write to push it out of a buffer, only its sync saves it.
const IDLE_AFTER_ROUND: u32 = 10;

/// The folder, if this process is the child. It exits by itself if its parent has gone.
fn childs_folder() -> Option<PathBuf> {
    let folder = env::var_os(FOLDER_VARIABLE)?;
    thread::spawn(|| {
        let _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(1);
    });
    Some(folder.into())
}

fn report(text: impl std::fmt::Display) {
    println!("\nreport {text}");
}

fn await_the_kill() -> ! {
    loop {
        thread::park();
    }
}

/// Runs this test as a child, kills it after `count` reports at most, and returns all that it made.
fn kill_after(count: usize, folder: &Path) -> Vec<String> {
    let mut child = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(FOLDER_VARIABLE, folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let report =
        |line: std::io::Result<String>| Some(line.ok()?.strip_prefix("report ")?.to_owned());
    let mut reports = lines.filter_map(report);
    let mut made = Vec::from_iter(
        reports
            .by_ref()
            .take(count)
            .take_while(|text| text != READY),
    );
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

fn rounds_done(feed: &Attached) -> u32 {
    let row =
        has_table(feed.database(), NOTES).then(|| plain_rows(feed.database(), NOTES).pop_first());
    row.flatten().map_or(0, |(_, row)| {
        u32::from_le_bytes(row[..].try_into().unwrap())
    })
}

fn write_for_ever(feed: &Attached, mut after_round: impl FnMut(u32)) {
    for round in rounds_done(feed).. {
        let mut txn = feed.begin_write().unwrap();
        for name in [USERS, ORDERS] {
            let mut table = txn.open_table(name).unwrap();
            for (key, value) in edits(round) {
                match value {
                    Some(value) => table.insert(&key, &value).map(drop).unwrap(),
                    None => table.remove(&key).map(drop).unwrap(),
                }
            }
        }
        txn.open_unfed_table(NOTES)
            .unwrap()
            .insert(&b"rounds"[..], &(round + 1).to_le_bytes()[..])
            .unwrap();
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
        after_round(round);
    }
}

/// Kills the writer after `count` rounds, and checks what is left. Returns the history as it was left.
fn kill_the_writer(count: usize, folder: &Path, options: Options) -> Rows {
    let last = kill_after(count, folder).pop().unwrap();
    let mut numbers = last.split(' ').map(|number| number.parse::<u32>().unwrap());
    let synced = numbers.next().unwrap();
    let positions = Positions::from_bytes(&Vec::from_iter(numbers.map(|byte| byte as u8)));

    let db = open_in(folder);
    let history = plain_rows(&db, HISTORY);
    let feed = Attached::attach(db, options.verify(true)).unwrap();
    let rounds = rounds_done(&feed);
    assert!(rounds >= synced, "{rounds} rounds are left of {synced}");
    let mut expected = Rows::new();
    for (key, value) in (0..rounds).flat_map(edits) {
        match value {
            Some(value) => expected.insert(key, value),
            None => expected.remove(&key),
        };
    }
    let seen = read_all(&feed);
    for (table, collection) in [(USERS, 0), (ORDERS, id_of(&feed, ORDERS))] {
        assert!(plain_rows(feed.database(), table) == expected);
        assert!(applied(&seen, collection) == expected);
    }

    let positions = positions.unwrap();
    let is_new = |seen: &&Seen| seen.seqno > positions.get(seen.partition).unwrap().seqno();
    let (mut resumed, _) = read(&feed, positions.clone().into());
    let mut new = Vec::from_iter(seen.iter().filter(is_new).cloned());
    // The partitions take turns in no fixed order. A stable sort keeps the order within each.
    for changes in [&mut resumed, &mut new] {
        changes.sort_by_key(|seen| seen.partition);
    }
    assert_eq!(resumed, new);
    // The comparison has had nothing to feed: each partition has only its announcement and the edits.
    let mut live = std::collections::BTreeSet::new();
    let is_change = |(key, value): &(Vec<u8>, Option<Vec<u8>>)| match value {
        Some(_) => {
            live.insert(key.clone());
            true
        }
        None => live.remove(key),
    };
    let changes = (0..rounds).flat_map(edits).filter(is_change).count() as u64;
    let highs = (0..4).map(|id| feed.engine().partition(id).unwrap().high_seqno().0);
    assert_eq!(highs.sum::<u64>(), 4 + 2 * changes);
    history
}

#[test]
fn a_kill_keeps_whole_transactions_and_every_synced_one() {
    let options = || options(4).table(ORDERS);
    if let Some(folder) = childs_folder() {
        let feed = Attached::attach(open_in(&folder), options()).unwrap();
        return write_for_ever(&feed, |round| {
            if round == IDLE_AFTER_ROUND {
                await_the_kill()
            }
        });
    }
    let folder = tempfile::tempdir().unwrap();
    for count in [IDLE_AFTER_ROUND as usize + 1, 3, 27] {
        kill_the_writer(count, folder.path(), options());
    }
}

#[test]
fn a_kill_inside_compaction_loses_nothing() {
    let options = || options(4).table(ORDERS).divide_sizes(1024);
    if let Some(folder) = childs_folder() {
        let feed = Attached::attach(open_in(&folder), options()).unwrap();
        let (first, mut sightings) = (rounds_done(&feed), 0);
        return write_for_ever(&feed, |round| {
            assert!(round < first + 200, "no flush was seen");
            // An empty commit takes a step for a compactor that is behind, so no stage is passed unseen.
            for _ in 0..50 {
                // This holds the compactor's commits back, and still lets this thread sync.
                let mut txn = seqfeed::stores::map::Feed::begin_write(&feed).unwrap();
                sightings += u32::from(is_in_compaction(&plain_rows(feed.database(), HISTORY)));
                // Each child stops at another stage.
                if sightings > first % 5 {
                    feed.sync().unwrap();
                    report(READY);
                    await_the_kill();
                }
                txn.set_durability(Durability::Buffered);
                txn.commit().unwrap();
            }
        });
    }
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..5 {
        assert!(is_in_compaction(&kill_the_writer(
            usize::MAX,
            folder.path(),
            options()
        )));
    }
}

#[test]
fn an_adoption_that_is_killed_goes_on_at_the_next_attach() {
    if let Some(folder) = childs_folder() {
        // With no replica, the partition reopens active.
        let _feed = cut_short(|| open_in(&folder), 1, &["a"]);
        report(READY);
        await_the_kill();
    }
    let folder = tempfile::tempdir().unwrap();
    kill_after(1, folder.path());

    let feed = Attached::attach(open_in(folder.path()), options(1)).unwrap();
    assert!(applied(&read_all(&feed), id_of(&feed, ORDERS)) == numbered(0..ROWS, b"v"));
    // The table's announcement, the prepare, and each row once.
    assert_eq!(
        feed.engine().partition(0).unwrap().high_seqno().0,
        u64::from(ROWS) + 2
    );
}

#[test]
fn a_migration_that_is_killed_goes_on_at_the_next_attach() {
    let history = |db: &Database| {
        if has_table(db, HISTORY) {
            plain_rows(db, HISTORY)
        } else {
            Rows::new()
        }
    };
    if let Some(folder) = childs_folder() {
        let db = share(open_in(&folder));
        let (watched, enough) = (db.clone(), bytes_of(&history(&db)) + (3 << 20));
        thread::spawn(move || {
            until(|| bytes_of(&history(&watched)) > enough || has_header(&history(&watched)));
            report(READY);
        });
        // With the values inline, the history's size shows how far the migration has got.
        let options = options(1).inline_value_bytes(1000).divide_sizes(8);
        let _feed = Attached::attach(db, options).unwrap();
        await_the_kill();
    }
    // The migration may win the race with a kill, so this goes on until it has lost two in a row.
    until(|| {
        let folder = tempfile::tempdir().unwrap();
        let old = OldFeed::write(&share(open_in(folder.path())), 12_000);
        let mut bytes = 0;
        let was_inside = [(); 2].map(|()| {
            kill_after(1, folder.path());
            let left = history(&open_in(folder.path()));
            let before = std::mem::replace(&mut bytes, bytes_of(&left));
            bytes > before + (1 << 20) && !has_header(&left)
        });
        old.check(&Attached::attach(open_in(folder.path()), options(1).verify(true)).unwrap());
        was_inside == [true; 2]
    });
}

/// A migration writes the header last.
fn has_header(history: &Rows) -> bool {
    rows_of_kind(history, HEADER).next().is_some()
}
