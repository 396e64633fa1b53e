//! `tail --subscriber`, and listing and dropping names.

use serde_json::{Value, json};

use crate::support::*;

/// A quote, a backslash and a brace must stay text in JSON and in metrics.
const NAME: &str = r#"a"b\}é"#;

fn catch_up(node: &Node) -> Vec<String> {
    let arguments = ["tail", &node.address, "--subscriber", NAME, "--to-now"];
    let lines = json_lines(&ok(&arguments));
    let mut keys = Vec::from_iter(
        lines
            .iter()
            .map(|line| line["key"].as_str().unwrap().into()),
    );
    keys.sort();
    keys
}

fn listed(node: &Node) -> Vec<Value> {
    json_lines(&ok(&["subscribers", &node.address, "--json"]))
}

#[test]
fn a_name_resumes_after_a_kill_and_a_failover_and_shows_its_lag() {
    let (mut a, b) = Node::pair("4");
    a.put("one", "1");
    assert_eq!(catch_up(&a), ["one"]);
    a.put("two", "2");
    a.kill();
    a.start(&[]);
    ok(&["confirm", &a.address]);
    assert_eq!(catch_up(&a), ["two"]);

    // A durable write takes two seqnos.
    a.put("three", "3");
    let expected = json!({
        "name": NAME, "in_use": false, "partitions": 4, "lag_seqnos": 2, "lost_partitions": [],
    });
    until(|| listed(&b) == [expected.clone()]);
    let status = json_lines(&ok(&["status", &a.address, "--json"]));
    assert_eq!(status[0]["subscribers"], json!([expected]));
    assert!(ok(&["status", &a.address]).contains("has 2 seqnos to acknowledge in 4 partitions"));
    let (_, metrics) = a.http_get("/metrics");
    assert!(metrics.contains(r#"seqfeed_subscriber_lag_seqnos{name="a\"b\\}é"} 2"#));
    fails(&["tail", &b.address, "--subscriber", NAME], "active");

    a.kill();
    ok(&["promote", &b.address]);
    assert_eq!(catch_up(&b), ["three"]);
    ok(&["drop-subscriber", &b.address, NAME]);
    a.start(&["--replica-of", &b.address]);
    until(|| listed(&a).is_empty());
    fails(&["drop-subscriber", &b.address, NAME], "no subscriber");
}

#[test]
fn tail_acknowledges_only_what_has_left_its_pipe_and_a_kill_frees_the_name() {
    let node = Node::single();
    node.put("unread", "1");
    let arguments = ["tail", &node.address, "--subscriber", NAME];
    for signal in ["TERM", "KILL"] {
        let mut tail = Running::start(&mut command(&arguments));
        let pipe = tail.0.stdout.take().unwrap();
        until(|| rustix::io::ioctl_fionread(&pipe).unwrap() > 0);
        fails(&arguments, "another reader holds");
        fails(&["drop-subscriber", &node.address, NAME], "another reader");
        tail.signal(signal);
        until(|| listed(&node)[0]["in_use"] == false);
        assert_eq!(listed(&node)[0]["lag_seqnos"], 1);
    }

    let mut tail = Running::start(&mut command(&arguments));
    let mut pipe = std::io::BufReader::new(tail.0.stdout.take().unwrap());
    std::io::BufRead::read_line(&mut pipe, &mut String::new()).unwrap();
    until(|| listed(&node)[0]["lag_seqnos"] == 0);
    fails(
        &["tail", &node.address, "--subscriber", "a\x1bb"],
        "control",
    );
}

#[test]
fn after_a_failover_a_name_warns_once_and_a_name_with_a_position_file_rolls_back() {
    let (mut a, mut b) = Node::pair("1");
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("position");
    let tail = |node: &Node, more: &[&str]| {
        let arguments = [&["tail", &node.address, "--to-now", "--subscriber"], more].concat();
        let output = Running::start(&mut command(&arguments)).finish();
        assert!(output.status.success(), "{output:?}");
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    };
    let (alone, with_file) = (["alone"], ["both", "--position", text(&file)]);
    a.put("kept", "1");
    tail(&a, &alone);
    tail(&a, &with_file);
    until(|| listed(&b).len() == 2 && listed(&b) == listed(&a));
    b.kill();
    a.put_plainly("lost", "2");
    assert!(tail(&a, &alone)[0].contains("lost") && tail(&a, &with_file)[0].contains("lost"));
    a.kill();
    b.start(&[]);
    ok(&["promote", &b.address]);

    assert!(tail(&b, &alone)[1].contains("may be gone"));
    assert_eq!(tail(&b, &alone), ["", ""]);
    assert!(tail(&b, &with_file)[0].contains("rollback"));
}
