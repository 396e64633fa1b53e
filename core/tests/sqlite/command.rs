//! `seqfeed watch` and `seqfeed serve --sqlite`, as real processes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::kills::{rounds, run_and_kill};
use crate::random_sql;
use crate::support::{App, JOURNAL_MODES, Rows, Running, rows_of, until};

const SCHEMA: &str = "
    CREATE TABLE users (id INTEGER PRIMARY KEY, name); INSERT INTO users VALUES (1, 'Ada');
    CREATE TABLE notes (text)";

/// Runs in the application's folder.
fn command(app: &App, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_seqfeed"));
    command.args(arguments.split(' ')).current_dir(&app.folder);
    for name in ["SEQFEED_USER", "SEQFEED_PASSWORD", "SEQFEED_TLS_CA"] {
        command.env_remove(name);
    }
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Returns its standard output and its standard error.
#[track_caller]
fn run(app: &App, arguments: &str, code: i32) -> (String, String) {
    let output = command(app, arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (text(output.stdout), text(output.stderr))
}

#[track_caller]
fn fails(app: &App, arguments: &str, expected: &str) {
    let (printed, message) = run(app, arguments, 1);
    assert!(
        printed.is_empty() && message.contains(expected),
        "{message}"
    );
}

/// Applies the whole lines.
fn apply(printed: &str) -> Rows {
    let mut rows = Rows::default();
    for line in printed
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
    {
        let line: Value = serde_json::from_str(line).unwrap();
        let text = |field| line[field].as_str();
        match text("op").unwrap() {
            "rollback" => rows.0.clear(),
            _ => rows.apply(text("table").unwrap(), text("key").unwrap(), text("value")),
        }
    }
    rows
}

/// Returns its exit code and its standard error.
fn finish(running: Running) -> (Option<i32>, String) {
    let output = running.finish();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn terminate(running: Running) -> (Option<i32>, String) {
    running.signal("TERM");
    finish(running)
}

#[test]
fn watch_prints_resumes_and_detaches() {
    let app = App::without_feed("DELETE", SCHEMA);
    let watch = "watch app.db --position p --to-now";
    let (printed, note) = run(&app, watch, 0);
    let line = r#""table":"users","op":"put","key":"1","value":"{\"id\":1,\"name\":\"Ada\"}""#;
    assert!(
        printed.lines().count() == 1 && printed.contains(line),
        "{printed}"
    );
    let added = "added the tables seqfeed.log and seqfeed.limit, and 9 triggers";
    assert!(
        note.contains(added) && note.contains("app.db-seqfeed"),
        "{note}"
    );
    assert_eq!(run(&app, watch, 0), (String::new(), String::new()));

    app.run("INSERT INTO notes VALUES ('x'); UPDATE users SET name = 'Eve'");
    let (later, _) = run(&app, watch, 0);
    assert_eq!(later.lines().count(), 2);
    assert_eq!(
        apply(&(printed + &later)).sorted(),
        rows_of(&app.connection)
    );

    let (notes, _) = run(&app, "watch app.db --table NOTES --position q --to-now", 0);
    assert_eq!(
        Vec::from_iter(apply(&notes).0.into_keys()),
        [("notes".into(), "1".into())]
    );
    fails(
        &app,
        "watch app.db --position q --to-now",
        "a run with other tables",
    );

    assert!(
        run(&app, "watch app.db --detach", 0)
            .1
            .contains("9 triggers")
    );
    assert_eq!(app.files(), ["app.db", "p", "q"]);
    assert_eq!(app.number("SELECT count(*) FROM sqlite_master"), 2);
    assert!(
        run(&app, watch, 0)
            .0
            .starts_with(r#"{"partition":0,"seqno":0,"op":"rollback""#)
    );
}

#[test]
fn watch_says_what_is_wrong_with_its_file_and_creates_nothing() {
    let app = App::without_feed("DELETE", SCHEMA);
    fs::write(app.folder.path().join("text"), "id,name\n").unwrap();
    for command in [
        "watch {} --position p",
        "watch {} --detach",
        "serve --listen 127.0.0.1:0 --drop-user --sqlite {}",
    ] {
        fails(
            &app,
            &command.replace("{}", "missing"),
            "missing: the database cannot be opened",
        );
        fails(
            &app,
            &command.replace("{}", "text"),
            "text: the file is not a SQLite database",
        );
    }
    fails(
        &app,
        "watch app.db --table user --position p",
        "has no table \"user\"",
    );
    run(&app, "serve --sqlite app.db --data folder", 2);
    assert_eq!(app.files(), ["app.db", "text"]);
}

#[test]
fn a_watch_that_is_refused_for_its_position_adds_no_table() {
    let app = App::without_feed("DELETE", SCHEMA);
    run(&app, "watch app.db --table users --position p --to-now", 0);
    let objects = || app.number("SELECT count(*) FROM sqlite_master");
    let before = objects();
    for tables in ["", " --table notes", " --table users --table notes"] {
        let cause = "the position file p is from a run with other tables";
        fails(&app, &format!("watch app.db --position p{tables}"), cause);
        assert_eq!(objects(), before);
    }
    let cause = "app.db: it is not a position file";
    fails(&app, "watch app.db --position app.db", cause);

    fs::remove_file(&app.path).unwrap();
    run(&app, "watch app.db --detach", 0);
    assert_eq!(app.files(), ["p"]);
}

#[test]
fn serve_shows_no_more_than_the_file_or_the_last_run_did() {
    use std::os::unix::fs::PermissionsExt;
    let app = App::without_feed("DELETE", SCHEMA);
    let set_mode = |mode| fs::set_permissions(&app.path, fs::Permissions::from_mode(mode));
    let serve = "serve --sqlite app.db --listen 127.0.0.1:0";
    set_mode(0o600).unwrap();
    fails(&app, serve, "could subscribe to it; give --user");
    assert_eq!(app.files(), ["app.db"]);

    let mut node = command(&app, &format!("{serve} --user ada --table users"));
    let mut node = Running(
        node.env("SEQFEED_PASSWORD", "a long secret")
            .spawn()
            .unwrap(),
    );
    let mut lines = BufReader::new(node.0.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().contains("is listening"));
    drop(node);
    set_mode(0o644).unwrap();
    fails(&app, serve, "was served with a user");
    fails(&app, &format!("{serve} --drop-user"), "only some tables");

    let saved = app.folder.path().join("app.db-seqfeed/serve.json");
    let text = fs::read_to_string(&saved).unwrap();
    fs::write(&saved, text.replace("false", "true")).unwrap();
    fails(&app, &format!("{serve} --drop-user"), "was served with TLS");
    run(&app, "watch app.db --detach", 0);
    assert_eq!(app.files(), ["app.db"]);
}

#[test]
fn a_live_watch_keeps_a_second_out_and_ends_with_the_feeds_cause() {
    let app = App::without_feed("WAL", SCHEMA);
    let mut watch = Running(command(&app, "watch app.db").spawn().unwrap());
    let mut lines = BufReader::new(watch.0.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().contains("Ada"));
    fails(&app, "watch app.db --to-now", "has a feed already");
    app.run("CREATE TABLE later (k PRIMARY KEY); INSERT INTO later VALUES (1)");
    assert!(
        lines
            .next()
            .unwrap()
            .unwrap()
            .contains(r#""table":"later""#)
    );
    app.run("INSERT INTO later VALUES (zeroblob(20000))");
    let (code, message) = finish(watch);
    assert!(
        code == Some(1) && message.contains("of table \"later\" is too large"),
        "{message}"
    );
}

#[test]
fn the_output_of_watch_equals_the_tables_though_both_processes_are_killed() {
    for (seed, mode) in (10..).zip(JOURNAL_MODES) {
        let app = App::without_feed(mode, random_sql::SCHEMA);
        let (output, mut random) = (
            app.folder.path().join("out"),
            fastrand::Rng::with_seed(seed),
        );
        for round in 0..rounds(6) {
            let file = File::options()
                .create(true)
                .append(true)
                .open(&output)
                .unwrap();
            let mut watch = command(&app, "watch app.db --position p");
            let mut watch = Running(watch.stdout(file).spawn().unwrap());
            run_and_kill(&app.path, &mut random, round % 2 == 1);
            // The other rounds kill `watch` wherever it has got to.
            if round % 3 == 2 {
                until(|| {
                    assert!(watch.0.try_wait().unwrap().is_none(), "`watch` has failed");
                    let printed = fs::read(&output).unwrap();
                    apply(&String::from_utf8_lossy(&printed)).sorted() == rows_of(&app.connection)
                });
                run_and_kill(&app.path, &mut random, false);
            }
        }
    }
}

/// Returns the node, its address and its HTTP address.
fn start_node(app: &App, arguments: &str) -> (Running, String, String) {
    let mut node = Running(command(app, arguments).spawn().unwrap());
    let mut lines = BufReader::new(node.0.stdout.as_mut().unwrap()).lines();
    let line = lines.next().unwrap().unwrap().replace(',', "");
    let words = Vec::from_iter(line.split(' '));
    (node, words[5].to_owned(), words[9].to_owned())
}

#[test]
fn serve_keeps_a_name_through_a_restart_and_drops_it_only_if_that_is_allowed() {
    let app = App::without_feed("WAL", SCHEMA);
    let serve = "serve --sqlite app.db --listen 127.0.0.1:0 --drop-user";
    let catch_up = |address: &str| {
        let tail = format!("tail {address} --to-now --subscriber index");
        run(&app, &tail, 0).0
    };
    let (node, address, _) = start_node(&app, serve);
    assert!(catch_up(&address).contains("Ada"));
    let drop_name = format!("drop-subscriber {address} index");
    fails(&app, &drop_name, "needs --allow-subscriber-drops");
    assert_eq!(terminate(node).0, Some(0));

    app.run("INSERT INTO notes VALUES ('meanwhile')");
    let (_node, address, _) = start_node(&app, &format!("{serve} --allow-subscriber-drops"));
    let printed = catch_up(&address);
    assert!(printed.contains("meanwhile") && !printed.contains("Ada"));
    run(&app, &format!("drop-subscriber {address} index"), 0);
    assert!(catch_up(&address).contains("Ada"));
}

#[test]
fn serve_offers_the_feed_and_takes_no_change() {
    let app = App::without_feed("WAL", SCHEMA);
    let serve = "serve --sqlite app.db --listen 127.0.0.1:0 --partitions 4 --drop-user";
    let (node, address, http) = start_node(&app, serve);
    let get = |path: &str| {
        let (mut stream, mut response) = (TcpStream::connect(&http).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    };

    app.run("INSERT INTO notes VALUES ('live')");
    let tail = format!("tail {address} --to-now --position p");
    assert!(run(&app, &tail, 0).0.contains("live"));
    assert!(
        run(&app, &format!("status {address}"), 0)
            .0
            .contains("notes")
    );
    fails(&app, &format!("put {address} k v"), "is read-only");
    fails(&app, &format!("promote {address}"), "is read-only");
    fails(
        &app,
        &format!("topology {address} --clear"),
        "does not allow control",
    );
    assert!(get("/health").contains(r#""ok""#) && get("/metrics").contains("seqfeed_syncs_total"));

    app.run("CREATE TABLE big (k PRIMARY KEY); INSERT INTO big VALUES (zeroblob(20000))");
    until(|| get("/health").contains(r#""failing""#));
    let (code, message) = terminate(node);
    assert!(
        code == Some(1) && message.contains("is too large"),
        "{message}"
    );

    // `watch` takes the count of partitions that the feed has.
    app.run("DROP TABLE big");
    assert_eq!(run(&app, "watch app.db --to-now", 0).0.lines().count(), 2);
    fails(
        &app,
        &format!("{serve} --table notes"),
        "which subscribers could read",
    );
    run(&app, "watch app.db --detach", 0);
    let cause = "the position file p is from a feed with more partitions";
    fails(&app, "watch app.db --position p", cause);
    assert!(!app.files().contains(&"app.db-seqfeed".to_owned()));
}
