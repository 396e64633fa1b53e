//! Random SQL: from a second process that is killed, and against a twin that has no feed.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use fastrand::Rng;

use crate::random_sql::{self, SCHEMA};
use crate::support::{App, JOURNAL_MODES, Running, connect, rows_of, stepped};

const DATABASE_VARIABLE: &str = "SEQFEED_TEST_DATABASE";

/// How many rounds each test has. `SEQFEED_KILLS` raises it.
pub fn rounds(least: u64) -> u64 {
    std::env::var("SEQFEED_KILLS").map_or(least, |count| count.parse().unwrap())
}

/// Runs each line of its input, and says how that went.
#[test]
#[ignore = "the other tests start this as a child"]
fn application() {
    let Some(path) = std::env::var_os(DATABASE_VARIABLE) else {
        return;
    };
    let connection = connect(path.as_ref());
    for line in std::io::stdin().lines() {
        eprintln!("{}", connection.execute_batch(&line.unwrap()).is_ok());
    }
}

/// Has another process run random SQL, and kills it part way. Returns how many lines succeeded.
pub fn run_and_kill(path: &Path, random: &mut Rng, migrates: bool) -> usize {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "kills::application", "--ignored", "--nocapture"]);
    command.env(DATABASE_VARIABLE, path).stdout(Stdio::null());
    let command = command.stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = Running(command.spawn().unwrap());
    for _ in 0..100 {
        let line = match migrates && random.u8(..16) == 0 {
            true => random_sql::migration(random),
            false => random_sql::write(random),
        };
        writeln!(child.0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }
    let outcomes = BufReader::new(child.0.stderr.as_mut().unwrap()).lines();
    let outcomes = outcomes.take(random.usize(40..90));
    outcomes
        .filter(|line| line.as_ref().unwrap() == "true")
        .count()
}

#[test]
fn a_subscriber_equals_the_tables_after_each_kill_of_a_second_process() {
    for (seed, mode) in (0..).zip(JOURNAL_MODES) {
        let (mut app, mut random) = (App::without_feed(mode, SCHEMA), Rng::with_seed(seed));
        let (mut succeeded, mut events) = (0, 0);
        // This feed races the writer, and keeps its larger backlogs in a file.
        let options = stepped().small_steps(2 << 10).poll_interval(Duration::ZERO);
        app.attach(options.clone());
        for round in 0..rounds(12) {
            if round % 6 == 5 {
                app.feed = None;
            }
            succeeded += run_and_kill(&app.path, &mut random, round % 4 == 3);
            if app.feed.is_none() {
                app.attach(options.clone());
            }
            events += app.check(&format!("round {round} in {mode} mode")).len();
        }
        assert!(succeeded > 200 && events > 100, "{succeeded}, {events}");
    }
}

#[test]
fn the_triggers_log_every_change_and_alter_no_outcome() {
    let (mut fed, plain) = (App::new(SCHEMA), App::without_feed("WAL", SCHEMA));
    let (mut random, mut failures) = (Rng::with_seed(2), 0);
    for _ in 0..rounds(12) * 60 {
        let sql = random_sql::write(&mut random);
        let last_rowids = || [&fed, &plain].map(|app| app.connection.last_insert_rowid());
        let before = last_rowids();
        let [with, without] = [&fed, &plain].map(|App { connection, .. }| {
            let outcome = connection
                .execute_batch(&sql)
                .map_err(|error| error.to_string());
            (
                outcome,
                connection.changes(),
                connection.is_autocommit(),
                rows_of(connection),
            )
        });
        assert_eq!(with, without, "{sql}");
        // With any trigger, a statement that breaks a foreign key fails after its insert, not before.
        let after = last_rowids();
        assert!(
            with.0.is_err() || after == before || after[0] == after[1],
            "{sql}"
        );
        failures += u32::from(with.0.is_err());
        if fed.connection.is_autocommit() {
            fed.check(&sql);
        }
    }
    assert!(failures > 50, "{failures}");
}
