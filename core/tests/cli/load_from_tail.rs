//! `seqfeed load --from-tail`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Output;

use seqfeed::dcp::wire::Opcode;
use serde_json::{Value, json};

use crate::support::*;

const PUT_A: &str = r#"{"partition":0,"seqno":1,"op":"put","key":"a","value":"1"}"#;
const PUT_Z: &str = r#"{"partition":0,"seqno":3,"op":"put","key":"z","value":"2"}"#;

fn load(node: &Node, lines: &str) -> Output {
    with_input(
        &["load", &node.address, "-", "--from-tail"],
        lines.as_bytes(),
    )
}

fn tail(node: &Node) -> String {
    ok(&["tail", &node.address, "--to-now"])
}

/// Returns the value of each collection and key, as `tail` prints them.
fn contents(node: &Node) -> BTreeMap<String, Value> {
    let mut contents = BTreeMap::new();
    for line in json_lines(&tail(node)) {
        let name = format!("{} {}", line["collection"], line["key"]);
        contents.insert(name, line["value"].clone());
    }
    contents.retain(|_, value| !value.is_null());
    contents
}

#[test]
fn the_tail_of_one_node_gives_another_the_same_documents() {
    let [from, to] =
        ["4", "1"].map(|count| Node::with(&["--partitions", count, "--collection", "orders"]));
    let at = &*from.address;
    for (key, value) in [
        ("json", "{\"n\": 1}"),
        ("text", "café\r\n"),
        ("empty", ""),
        ("gone", "v"),
    ] {
        from.put(key, value);
    }
    ok(&["delete", at, "gone"]);
    ok(&["put", at, "json", "other", "--collection", "orders"]);
    printed(with_input(&["put", at, "bytes", "-"], b"\xff\0"));
    // Once escaped, this value makes a line that is longer than any value may be.
    printed(with_input(&["put", at, "zeros", "-"], &vec![0; 4 << 20]));
    let mut put = command(&["put", at]);
    printed(Running::start(put.arg(OsStr::from_bytes(b"\xfe\x01")).arg("v")).finish());
    to.put("gone", "v");

    printed(load(&to, &tail(&from)));
    let loaded = contents(&to);
    assert!(loaded == contents(&from) && loaded.len() == 7);
    assert_eq!(loaded[r#"null {"base64":"/gE="}"#], "v");
    assert_eq!(loaded[r#"null "bytes""#], json!({"base64": "/wA="}));
    let get = ["get", &to.address, "json", "--collection", "orders"];
    assert_eq!(ok(&get), "other");
    let mut client = Raw::connect(&to.address);
    let flags = ["json", "bytes", "text"]
        .map(|key| client.ask(request(Opcode::GET, key.as_bytes(), b"")).extras);
    assert_eq!(flags, [[2, 0, 0, 0], [3, 0, 0, 0], [4, 0, 0, 0]]);
}

#[test]
fn each_key_ends_as_its_last_line_leaves_it_with_a_topology_or_without() {
    let lines = r#"
        {"op":"delete","key":"missing"}
        {"op":"put","key":"expired","value":"v"}
        {"op":"put","key":"back","value":"first"}
        {"op":"delete","key":"back","value":null}
        {"op":"expire","key":"expired","value":null}
        {"op":"put","key":"back","value":"second","added_later":true}
        {"op":"delete","key":"old"}"#;
    let (single, (a, _b)) = (Node::single(), Node::pair("2"));
    for node in [&single, &a] {
        node.put("old", "v");
        for _ in 0..2 {
            assert_eq!(printed(load(node, lines)), "Loaded 7 changes.\n");
            assert_eq!(node.documents(), [("back".into(), "second".into())].into());
        }
    }
}

#[test]
fn nothing_is_applied_from_a_line_that_cannot_be() {
    let node = Node::single();
    for (line, cause) in [
        (
            r#"{"partition":0,"seqno":0,"op":"rollback","key":null,"value":null}"#,
            "it is a rollback",
        ),
        (
            r#"{"op":"drop_collection","key":null,"collection":8}"#,
            "it drops a collection",
        ),
        (
            r#"{"op":"delete","key":"k","collection":8}"#,
            "the node has no collection with the id 8",
        ),
        (
            r#"{"op":"put","key":"k","val"#,
            "it ends before its object does",
        ),
        (
            r#"{"id":1}"#,
            "it has no field \"op\", so it is not a line of `seqfeed tail`",
        ),
    ] {
        let message = error_message(load(&node, &format!("{PUT_A}\n\n{line}\n{PUT_Z}\n")));
        assert!(message.contains(&format!("line 3: {cause}")), "{message}");
        assert!(
            message.ends_with("Loaded 1 change before that\n"),
            "{message}"
        );
        assert_eq!(Vec::from_iter(node.documents().into_keys()), ["a"]);
    }
}

#[test]
fn a_tail_that_is_given_with_a_key_is_named() {
    let node = Node::single();
    let with_key = |key| {
        with_input(
            &["load", &node.address, "-", "--key", key],
            PUT_A.as_bytes(),
        )
    };
    assert!(error_message(with_key("id")).contains("`seqfeed load --from-tail` applies"));
    let stored_whole = with_key("key");
    assert!(String::from_utf8_lossy(&stored_whole.stderr).contains("give --from-tail"));
    assert_eq!(node.documents()["a"], PUT_A);
    for option in ["--key", "--collection"] {
        fails(
            &["load", &node.address, "-", "--from-tail", option, "x"],
            "cannot be used with",
        );
    }
    fails(&["load", &node.address, "-"], "--key");
}

#[test]
fn json_values_are_printed_as_json_and_none_is_loaded_as_another() {
    let [from, to] = [(); 2].map(|()| Node::single());
    let values: [(&[u8], &str); 8] = [
        (
            b"{\"n\": 12345678901234567890.10}",
            r#"{"n": 12345678901234567890.10},"json":true"#,
        ),
        (b"\"a\"", r#""a","json":true"#),
        (b"a", r#""a""#),
        (b"null", r#"null,"json":true"#),
        (b"{\"base64\":\"/w==\"}", r#"{"base64":"/w=="},"json":true"#),
        (b"\xff", r#"{"base64":"/w=="}"#),
        (b"{\"cut\":", r#""{\"cut\":""#),
        (b"", r#""""#),
    ];
    let mut expected = String::new();
    for ((value, field), seqno) in values.into_iter().zip(1..) {
        printed(with_input(
            &["put", &from.address, &seqno.to_string(), "-"],
            value,
        ));
        let start = format!(r#""partition":0,"seqno":{seqno},"op":"put","key":"{seqno}""#);
        expected += &format!("{{{start},\"value\":{field}}}\n");
    }
    let lines = ok(&["tail", &from.address, "--to-now", "--json-values"]);
    assert_eq!(lines, expected);
    printed(load(&to, &lines));
    assert_eq!(contents(&to), contents(&from));
}
