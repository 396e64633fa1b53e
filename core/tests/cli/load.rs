//! `seqfeed load`.

use std::collections::BTreeMap;

use crate::support::*;

const CLEAN: &str = "{\"id\":\"café\",\"n\":1}\n{\"id\":7,\"n\":2}\n{\"id\":\"café\",\"n\":3}\n";

fn load(node: &Node, contents: &[u8]) -> std::process::Output {
    let file = node.path("my documents.jsonl");
    std::fs::write(&file, contents).unwrap();
    with_input(&["load", &node.address, text(&file), "--key", "id"], b"")
}

#[test]
fn a_file_gives_the_same_documents_however_it_was_saved() {
    let untidy = format!("\u{feff}\r\n{}", CLEAN.trim_end().replace('\n', "\r\n\r\n"));
    let utf16 = Vec::from_iter(untidy.encode_utf16().flat_map(u16::to_le_bytes));
    let expected = [
        ("7", r#"{"id":7,"n":2}"#),
        ("café", r#"{"id":"café","n":3}"#),
    ];
    for contents in [CLEAN.as_bytes(), untidy.as_bytes(), &utf16] {
        let node = Node::with(&["--partitions", "4"]);
        assert_eq!(
            printed(load(&node, contents)),
            "Loaded 3 documents; 1 of them replaced an earlier one with the same key.\n"
        );
        assert_eq!(
            node.documents(),
            BTreeMap::from(expected.map(|(key, value)| (key.into(), value.into())))
        );
    }
}

#[test]
fn a_file_that_could_be_misread_is_refused_with_its_cause() {
    let node = Node::single();
    let unmarked = Vec::from_iter(CLEAN.encode_utf16().flat_map(u16::to_le_bytes));
    let mut lone_surrogate = [b"\xff\xfe", &unmarked[..]].concat();
    lone_surrogate[17] = 0xd8;
    for (contents, cause) in [
        (unmarked, "UTF-16 with no byte-order mark"),
        (lone_surrogate, "not valid UTF-16"),
        (b"{\"id\":\"caf\xe9\"}".into(), "Latin-1"),
        (CLEAN.replace('\n', "\r").into(), "LF or CRLF"),
    ] {
        let message = error_message(load(&node, &contents));
        assert!(message.contains(cause), "{message}");
    }
    assert!(node.documents().is_empty());
}

#[test]
fn a_bad_line_is_named_with_what_had_been_loaded() {
    let node = Node::single();
    let message = error_message(load(
        &node,
        format!("{CLEAN}\n{{\"id\":}}\n{{\"id\":9}}\n").as_bytes(),
    ));
    assert!(
        message.contains("my documents.jsonl: line 5: it is not valid JSON at column 7"),
        "{message}"
    );
    assert!(
        message.ends_with(
            "Loaded 3 documents before that; 1 of them replaced an earlier one with the same key\n"
        ),
        "{message}"
    );
    assert_eq!(node.documents().len(), 2);
    assert_eq!(printed(load(&node, b"")), "Loaded 0 documents.\n");
    let missing = node.path("missing");
    let arguments = ["load", &node.address, text(&missing), "--key", "id"];
    fails(&arguments, "cannot read");
}

#[test]
fn a_durable_load_ends_with_each_keys_last_value_on_both_nodes_and_a_replica_refuses_one() {
    let (a, b) = Node::pair("4");
    let lines = String::from_iter((0..300).map(|n| format!("{{\"id\":{},\"n\":{n}}}\n", n % 100)));
    let load = |node: &Node| {
        let arguments = ["load", &node.address, "-", "--key", "id"];
        let arguments = [&arguments[..], &["--durability", "majority"]].concat();
        with_input(&arguments, lines.as_bytes())
    };
    assert!(error_message(load(&b)).contains("no partition is active"));
    assert_eq!(
        printed(load(&a)),
        "Loaded 300 documents; 200 of them replaced an earlier one with the same key.\n"
    );
    b.until_caught_up_with(&a);
    let last = |id: u32| format!("{{\"id\":{id},\"n\":{}}}", id + 200);
    let expected = BTreeMap::from_iter((0..100).map(|id| (id.to_string(), last(id))));
    assert_eq!([a.documents(), b.documents()], [expected.clone(), expected]);
}

#[test]
fn load_says_how_many_documents_replaced_another() {
    let node = Node::single();
    let line = |n: u32| match n % 2 {
        0 => format!("{{\"id\":{}}}\n", n % 37),
        _ => format!("{{\"id\":\"{}\"}}\n", n % 37),
    };
    let lines = |count: u32| String::from_iter((0..count).map(line)).into_bytes();
    assert_eq!(
        printed(load(&node, &lines(500))),
        "Loaded 500 documents; 463 of them replaced an earlier one with the same key.\n"
    );
    assert_eq!(node.documents().len(), 37);
    assert_eq!(printed(load(&node, &lines(37))), "Loaded 37 documents.\n");
}

#[test]
fn an_array_is_loaded_by_a_nested_key_and_another_format_is_named() {
    let node = Node::single();
    let load = |input: &str| {
        let arguments = ["load", &node.address, "-", "--key", "user.id"];
        with_input(&arguments, input.as_bytes())
    };
    let pretty = "[\r\n  {\r\n    \"user\": { \"id\": \"a b\" }\r\n  },\r\n  {\"user.id\": 2}\r\n]";
    assert_eq!(printed(load(pretty)), "Loaded 2 documents.\n");
    let expected = [
        ("2", r#"{"user.id":2}"#),
        ("a b", r#"{"user":{"id":"a b"}}"#),
    ];
    let expected = BTreeMap::from(expected.map(|(key, value)| (key.into(), value.into())));
    assert_eq!(node.documents(), expected);

    let message = error_message(load(r#"[{"user.id":2},{"user":{}}]"#));
    let parts = ["element 2 (line 1): it has no field", "Loaded 1 document "];
    assert!(parts.iter().all(|it| message.contains(it)), "{message}");
    assert!(error_message(load("user.id,name\n3,c\n")).contains("looks like CSV"));
    assert_eq!(node.documents(), expected);
}
