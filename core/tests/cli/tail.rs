//! `seqfeed tail`.

use std::io::{BufRead, BufReader};

use seqfeed::dcp::wire::{Frame, Opcode};
use serde_json::json;

use crate::support::*;

fn load(node: &Node, count: u32) {
    let lines =
        String::from_iter((0..count).map(|id| format!("{{\"id\":{id},\"text\":\"{id:0100}\"}}\n")));
    printed(with_input(
        &["load", &node.address, "-", "--key", "id"],
        lines.as_bytes(),
    ));
}

#[test]
fn tail_prints_each_change_without_loss_and_resumes_after_the_last() {
    let node = Node::single();
    let file = node.path("position");
    let tail = || {
        json_lines(&ok(&[
            "tail",
            &node.address,
            "--to-now",
            "--position",
            text(&file),
        ]))
    };
    node.put("café", "{\"a\": \"\x1b\"}");
    node.put("empty", "");
    let line = |seqno: u64, op: &str, key, value| json!({"partition": 0, "seqno": seqno, "op": op, "key": key, "value": value});
    assert_eq!(
        tail(),
        [
            line(1, "put", json!("café"), json!("{\"a\": \"\x1b\"}")),
            line(2, "put", json!("empty"), json!(""))
        ]
    );
    assert!(tail().is_empty());
    Raw::connect(&node.address).ask(Frame {
        extras: &[0; 8],
        ..request(Opcode::SET, b"\xff\0", b"\xc3")
    });
    ok(&["delete", &node.address, "empty"]);
    let binary = line(
        3,
        "put",
        json!({"base64": "/wA="}),
        json!({"base64": "ww=="}),
    );
    assert_eq!(
        tail(),
        [binary, line(4, "delete", json!("empty"), json!(null))]
    );
}

#[test]
fn tail_follows_until_it_or_its_node_stops_and_has_then_saved_exactly_what_it_printed() {
    let mut node = Node::single();
    let file = node.path("position");
    for (key, is_interrupted) in [("first", true), ("second", false)] {
        let mut tail = Running::start(&mut command(&[
            "tail",
            &node.address,
            "--position",
            text(&file),
        ]));
        node.put(key, "v");
        let line = BufReader::new(tail.0.stdout.as_mut().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        assert_eq!(json_lines(&line)[0]["key"], key);
        if is_interrupted {
            tail.signal("INT");
            assert_eq!(printed(tail.finish()), "");
        } else {
            node.kill();
            assert!(error_message(tail.finish()).contains("connection"));
        }
    }
    node.start(&[]);
    assert_eq!(
        ok(&["tail", &node.address, "--to-now", "--position", text(&file)]),
        ""
    );
}

#[test]
fn a_closed_pipe_ends_tail_quietly_whether_it_is_busy_or_idle() {
    let node = Node::single();
    for count in [1, 20_000] {
        load(&node, count);
        let mut tail = Running::start(&mut command(&["tail", &node.address]));
        BufReader::new(tail.0.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let output = tail.finish();
        assert_eq!((output.status.code(), &*output.stderr), (Some(0), &b""[..]));
    }
}

#[test]
fn the_position_is_never_ahead_of_its_output() {
    let node = Node::with(&["--partitions", "4"]);
    load(&node, 20_000);
    let file = node.path("position");
    let arguments = ["tail", &node.address, "--to-now", "--position", text(&file)];
    let full =
        Running::start(command(&arguments).stdout(std::fs::File::create("/dev/full").unwrap()))
            .finish();
    assert!(error_message(full).contains("No space left"));

    // Read half, wait for a save that comes after that, and kill it with its pipe full.
    let (mut tail, mut before) = (Running::start(&mut command(&arguments)), String::new());
    let mut lines = BufReader::new(tail.0.stdout.take().unwrap());
    (0..10_000).for_each(|_| drop(lines.read_line(&mut before)));
    until(|| {
        // A copy shows what the next run would print.
        let copy = node.path("copy");
        std::fs::copy(&file, &copy).unwrap();
        let rest = ok(&["tail", &node.address, "--to-now", "--position", text(&copy)]);
        rest.lines().count() < 20_000
    });
    drop(tail);
    std::io::Read::read_to_string(&mut lines, &mut before).unwrap();
    let (before, after) = (&before[..=before.rfind('\n').unwrap()], ok(&arguments));
    assert!((1..20_000).contains(&after.lines().count()));
    assert_eq!(
        Mirror::default()
            .apply(before)
            .apply(&after)
            .documents()
            .len(),
        20_000
    );
}

#[test]
fn a_position_that_cannot_be_used_stops_tail_before_any_output() {
    let node = Node::single();
    node.put("k", "v");
    let file = node.path("notes.txt");
    std::fs::write(&file, "not a position").unwrap();
    for (path, cause) in [
        (&file, "damaged"),
        (&node.path("missing/position"), "cannot save the position"),
    ] {
        let output = with_input(
            &["tail", &node.address, "--to-now", "--position", text(path)],
            b"",
        );
        assert!(output.stdout.is_empty() && error_message(output).contains(cause));
    }
    assert_eq!(std::fs::read_to_string(file).unwrap(), "not a position");
}

#[test]
fn a_position_from_another_history_gets_a_rollback_line_and_then_everything() {
    let (first, second) = (Node::single(), Node::single());
    let file = first.path("position");
    first.put("old", "v");
    second.put("new", "v");
    let [_, lines] = [&first, &second].map(|node| {
        json_lines(&ok(&[
            "tail",
            &node.address,
            "--to-now",
            "--position",
            text(&file),
        ]))
    });
    assert_eq!(
        lines[0],
        json!({"partition": 0, "seqno": 0, "op": "rollback", "key": null, "value": null})
    );
    assert_eq!((lines.len(), &lines[1]["key"]), (2, &json!("new")));
}

#[test]
fn a_dump_that_is_interrupted_does_not_pass_for_complete() {
    let node = Node::single();
    load(&node, 20_000);
    let mut tail = Running::start(&mut command(&["tail", &node.address, "--to-now"]));
    std::io::Read::read_exact(tail.0.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    tail.signal("TERM");
    assert_eq!(tail.finish().status.code(), Some(1));
}

#[test]
fn from_now_passes_over_what_is_there() {
    let node = Node::single();
    node.put("old", "v");
    let file = node.path("position");
    let mut tail = Running::start(&mut command(&[
        "tail",
        &node.address,
        "--from-now",
        "--position",
        text(&file),
    ]));
    until(|| file.exists());
    node.put("new", "v");
    let line = BufReader::new(tail.0.stdout.as_mut().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!(json_lines(&line)[0]["key"], "new");
}

#[test]
fn a_filter_narrows_the_lines_and_its_position_is_not_resumed_under_a_wider_one() {
    let node = Node::with(&["--partitions", "1", "--collection", "orders"]);
    let put = |key| {
        node.put(key, "v");
        ok(&["put", &node.address, key, "v", "--collection", "orders"]);
    };
    let tail = ["tail", &node.address, "--to-now", "--collection-names"];
    let keys = |options: &[&str]| {
        let lines = json_lines(&ok(&[&tail[..], options].concat()));
        Vec::from_iter(lines.iter().map(|line| {
            let name = line["collection_name"].as_str().unwrap_or_default();
            format!("{name}/{}", line["key"].as_str().unwrap())
        }))
    };
    put("a1");
    put("b1");
    assert_eq!(keys(&["--prefix", "b"]), ["/b1", "orders/b1"]);
    assert_eq!(keys(&["--collection", "_default"]), ["/a1", "/b1"]);
    fails(
        &[&tail[..], &["--collection", "none"]].concat(),
        "no such collection",
    );

    let (file, filter) = (
        node.path("position"),
        ["--collection", "orders", "--prefix", "a"],
    );
    let resumes = [["--position", text(&file)], ["--subscriber", "s"]];
    for resume in &resumes {
        assert_eq!(keys(&[&resume[..], &filter].concat()), ["orders/a1"]);
    }
    put("a2");
    for resume in &resumes {
        for wider in [&filter[..2], &filter[2..], &[], &["--retry"]] {
            fails(&[&tail[..], resume, wider].concat(), "filter");
        }
        // The collection's creation is behind the position, so the node is asked for its name.
        assert_eq!(keys(&[&resume[..], &filter].concat()), ["orders/a2"]);
    }
}

#[test]
fn watch_prints_a_row_as_json_too() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("shop.db");
    let rows = "CREATE TABLE t (id INTEGER PRIMARY KEY, n TEXT); INSERT INTO t VALUES (1, 'a')";
    let database = rusqlite::Connection::open(&path).unwrap();
    database.execute_batch(rows).unwrap();
    let lines = json_lines(&ok(&["watch", text(&path), "--to-now", "--json-values"]));
    assert_eq!(lines.len(), 1);
    assert!(
        lines[0]["json"] == true && lines[0]["value"]["n"] == "a",
        "{lines:?}"
    );
}
