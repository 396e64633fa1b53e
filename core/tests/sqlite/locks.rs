//! The feed beside the application's transactions: who waits for whom, and what a subscriber sees.

use std::time::Duration;

use seqfeed::stores::sqlite::{Error, Options, SqliteFeed};
use seqfeed::{Config, Event, RecvError, Request};
use serde_json::Value;

use crate::support::{App, DEADLINE, JOURNAL_MODES, connect, fill, stepped, until};

const SCHEMA: &str = "CREATE TABLE t (id INTEGER PRIMARY KEY, v)";

#[test]
fn a_locked_database_delays_the_feed_and_does_not_stop_it() {
    let mut app = App::without_feed("DELETE", SCHEMA);
    let impatient = stepped().busy_timeout(Duration::ZERO);
    for lock in ["BEGIN EXCLUSIVE", "BEGIN; SELECT * FROM t; SELECT 1"] {
        app.run(lock);
        let refused = SqliteFeed::attach(&app.path, impatient.clone());
        assert!(matches!(refused, Err(Error::Busy)), "{refused:?}");
        app.run("COMMIT");
        assert_eq!(app.files(), ["app.db"]);
    }
    app.attach(impatient.poll_interval(Duration::ZERO));
    app.run("BEGIN EXCLUSIVE; INSERT INTO t VALUES (1, 0)");
    assert!(matches!(app.feed().catch_up(), Err(Error::Busy)));
    app.run("COMMIT");
    until(|| app.read() == ["put t 1"]);
}

fn rows_until_now(feed: &SqliteFeed) -> Result<usize, RecvError> {
    let request = Request::from_start().until_now();
    let mut subscription = feed.engine().subscribe(request).unwrap();
    let counts = subscription
        .batches()
        .map(|batch| Ok(batch?.changes().count()));
    counts.sum()
}

#[test]
fn a_read_to_now_has_all_that_was_committed_before_it() {
    for mode in JOURNAL_MODES {
        let mut app = App::without_feed(mode, SCHEMA);
        let options = Options::new(Config::new().partitions(3)).small_steps(usize::MAX);
        app.attach(options.poll_interval(Duration::from_secs(3600)));
        app.run(&fill("t", "i, 0", 10));
        assert_eq!(rows_until_now(app.feed()).unwrap(), 10);

        // In WAL mode, this leaves a snapshot open that is from before the last commit.
        app.run("INSERT INTO t VALUES (11, 0), (12, 0)");
        assert!(!app.feed().step().unwrap());
        app.run("INSERT INTO t VALUES (13, 0)");
        assert_eq!(rows_until_now(app.feed()).unwrap(), 13);
    }
}

#[test]
fn a_read_to_now_fails_if_the_feed_cannot_catch_up() {
    let mut app = App::without_feed("DELETE", SCHEMA);
    app.attach(stepped().busy_timeout(Duration::ZERO));
    app.run("BEGIN EXCLUSIVE");
    let error = rows_until_now(app.feed()).unwrap_err();
    assert!(format!("{error:?}").contains("Busy"), "{error:?}");
    app.run("COMMIT");

    app.attach(stepped());
    app.run("BEGIN EXCLUSIVE");
    let request = Request::from_start().until_now();
    let mut waiting = app.feed().engine().subscribe(request).unwrap();
    assert!(matches!(
        waiting.try_recv(),
        Err(seqfeed::TryRecvError::Empty)
    ));
    app.feed = None;
    waiting.recv().unwrap_err();
    app.run("COMMIT");

    app.attach(stepped());
    app.run("CREATE TABLE big (k PRIMARY KEY); INSERT INTO big VALUES (zeroblob(20000))");
    for _ in 0..2 {
        let error = rows_until_now(app.feed()).unwrap_err();
        assert!(format!("{error:?}").contains("RowTooLarge"), "{error:?}");
    }
}

#[test]
fn in_wal_mode_a_running_feed_takes_no_lock_and_makes_no_commit() {
    let mut app = App::new(SCHEMA);
    let version = app.number("PRAGMA data_version");
    app.run("INSERT INTO t VALUES (1, 0); BEGIN EXCLUSIVE; INSERT INTO t VALUES (2, 0)");
    app.feed().catch_up().unwrap();
    assert_eq!(app.read(), ["put t 1"]);
    assert_eq!(app.write("COMMIT"), ["put t 2"]);
    assert_eq!(app.number("PRAGMA data_version"), version);
}

#[test]
fn without_wal_a_writer_commits_between_the_steps_of_a_comparison() {
    let mut app = App::in_mode("DELETE", &format!("{SCHEMA}; {}", fill("t", "i, 0", 50)));
    app.attach(stepped());
    // The background comparison is now under way, and this writer cannot wait.
    let writer = connect(&app.path);
    writer.busy_timeout(Duration::ZERO).unwrap();
    for id in [50, 1, 25] {
        writer.execute("DELETE FROM t WHERE id = ?", [id]).unwrap();
        assert_eq!(app.check("a step"), [format!("delete t {id}")]);
    }
}

#[test]
fn a_backlog_that_outgrows_its_memory_is_one_transaction_even_if_a_table_is_created() {
    for mode in JOURNAL_MODES {
        let mut app = App::without_feed(mode, &format!("{SCHEMA}; {}", fill("t", "i, 0", 40)));
        app.attach(stepped().small_steps(1000));
        app.read();
        let partition = app.feed().engine().partition(0).unwrap();
        let before = partition.high_seqno();
        let request = Request::from_now().include_buffered();
        let mut subscription = app.feed().engine().subscribe(request).unwrap();
        app.run("BEGIN; UPDATE t SET v = 1; INSERT INTO t VALUES (41, 1), (42, 1); COMMIT");
        (0..30).for_each(|_| assert!(!app.feed().step().unwrap()));
        let file = app.feed().folder().join("backlog.db");
        assert!(file.exists() && partition.high_seqno() == before);

        app.run("CREATE TABLE later (v); DELETE FROM t WHERE id IN (1, 42)");
        assert_eq!(app.check("the backlog").len(), 41);
        let mut changes = 0;
        while changes < 41 {
            let Some(Event::Batch(batch)) = subscription.recv_timeout(DEADLINE).unwrap() else {
                panic!("only batches are due");
            };
            changes += batch.changes().count();
            assert!(!batch.is_consistent() || changes % 41 == 0, "{changes}");
        }
        assert!(!file.exists());
    }
}

#[test]
fn a_consistent_position_is_never_inside_a_transaction() {
    for mode in JOURNAL_MODES {
        let mut app = App::without_feed(mode, &format!("{SCHEMA}; {}", fill("t", "i, 0", 8)));
        app.attach(stepped().poll_interval(Duration::ZERO));
        let mut subscription = app
            .feed()
            .engine()
            .subscribe(Request::from_start())
            .unwrap();
        let (mut balances, mut moved, mut random) = ([0; 9], 0, fastrand::Rng::with_seed(1));
        for round in 0..40 {
            // Account 1 pays the others, so its balance says how far the subscriber has got.
            for _ in 0..5 {
                let (to, migration) = (random.u8(2..9), ["", "ANALYZE;"][usize::from(round == 20)]);
                app.run(&format!(
                    "BEGIN IMMEDIATE; UPDATE t SET v = v + 1 WHERE id = {to}; {migration}
                     UPDATE t SET v = v - 1 WHERE id = 1; COMMIT"
                ));
                moved += 1;
            }
            // It stays a little behind, so that the feed races the next transactions.
            while balances[1] > 3 - moved {
                let Some(Event::Batch(batch)) = subscription.recv_timeout(DEADLINE).unwrap() else {
                    panic!("only batches are due");
                };
                for change in &batch {
                    let row: Value = serde_json::from_slice(change.value()).unwrap();
                    balances[row["id"].as_u64().unwrap() as usize] = row["v"].as_i64().unwrap();
                }
                assert!(!batch.is_consistent() || balances.iter().sum::<i64>() == 0);
            }
        }
    }
}
