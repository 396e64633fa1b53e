//! `serve --keep-history`, and `tail --every-version --old-values`.

use serde_json::{Value, json};

use crate::support::*;

const KEEP: [&str; 3] = ["--keep-history", "64MiB", "--keep-old-values"];

#[test]
fn tail_prints_every_version_and_old_value_across_a_kill_and_names_those_that_are_missing() {
    let mut node = Node::single();
    let (address, file) = (node.address.clone(), node.path("position"));
    let history = ["--every-version", "--old-values", "--position", text(&file)];
    let tail = [&["tail", &address, "--to-now"][..], &history].concat();
    node.put("early", "0");
    fails(&tail, "--keep-history and --keep-old-values");
    node.stop();

    node.start(&KEEP);
    node.put("k", "1");
    node.put("k", "2");
    node.kill();
    node.start(&["--keep-history", "24h", "--keep-old-values"]);
    let version = |seqno: u64, op: &str, value: Value, old_value: Value| {
        json!({
            "partition": 0, "seqno": seqno, "op": op, "key": "k", "value": value,
            "old_value": old_value, "ends_transaction": true,
        })
    };
    let lines = ok(&tail);
    assert_eq!(
        json_lines(&lines),
        [
            json!({"partition": 0, "seqno": 1, "op": "missing_versions", "key": null, "value": null, "after": 0}),
            json!({"partition": 0, "seqno": 1, "op": "put", "key": "early", "value": "0", "compacted": true}),
            version(2, "put", json!("1"), json!(null)),
            version(3, "put", json!("2"), json!("1")),
        ]
    );
    let copy = Node::single();
    let load = ["load", &copy.address, "-", "--from-tail"];
    printed(with_input(&load, lines.as_bytes()));
    assert_eq!(copy.documents(), node.documents());

    ok(&["delete", &address, "k"]);
    assert_eq!(
        json_lines(&ok(&tail)),
        [version(4, "delete", json!(null), json!("2"))]
    );
}

#[test]
fn a_node_that_kept_history_starts_without_it_only_if_told_to() {
    let mut node = Node::with(&[&["--partitions", "1"][..], &KEEP].concat());
    node.kill();
    assert!(node.refuses_to_start(&[]).contains("kept history"));
    assert!(
        node.refuses_to_start(&KEEP[..2])
            .contains("kept old values")
    );
    node.start(&["--drop-history"]);
    node.stop();
    node.start(&[]);
    fails(
        &["tail", &node.address, "--every-version"],
        "--keep-history",
    );
}

#[test]
fn a_retention_that_is_unclear_is_refused() {
    let node = Node::new();
    for (options, cause) in [
        (&["--keep-history", "64M"][..], "a size or a time"),
        (&["--keep-history", "30m"], "a size or a time"),
        (&["--keep-history", "64"], "such as 64MiB"),
        (&["--keep-history", "0B"], "above zero"),
        (&["--keep-history", "0s"], "above zero"),
        (&["--keep-history", "soon"], "such as 24h"),
        (&["--keep-old-values"], "--keep-history"),
    ] {
        let output = Running::start(&mut node.serve_command(options)).finish();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_old_value_that_is_json_is_marked_by_itself() {
    let node = Node::with(&[&KEEP[..], &["--partitions", "1"]].concat());
    for value in ["null", "text", "[\n1\n]"] {
        node.put("k", value);
    }
    let lines = ok(&[
        "tail",
        &node.address,
        "--to-now",
        "--old-values",
        "--json-values",
    ]);
    let fields = |line: Value| {
        json!([
            line["value"],
            line["json"],
            line["old_value"],
            line["old_json"]
        ])
    };
    assert_eq!(
        Vec::from_iter(json_lines(&lines).into_iter().map(fields)),
        [
            json!([null, true, null, null]),
            json!(["text", null, null, true]),
            json!([[1], true, "text", null]),
        ]
    );
}
