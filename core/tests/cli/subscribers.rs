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

/// Returns the lines that `tail` prints for a name. The first of `more` is the name.
fn tail(node: &Node, more: &[&str]) -> String {
    ok(&[&["tail", &node.address, "--to-now", "--subscriber"], more].concat())
}

#[test]
fn a_name_is_given_no_write_that_a_failover_can_lose_and_resumes_with_no_rollback() {
    let (mut a, mut b) = Node::pair("1");
    a.put_plainly("kept", "1");
    assert!(tail(&a, &["alone"]).contains("kept"));
    b.kill();
    a.put_plainly("lost", "2");
    let arguments = ["tail", &a.address, "--subscriber", "alone"];
    let waiting = Running::start(&mut command(&arguments));
    until(|| listed(&a)[0]["in_use"] == true);
    a.kill();
    assert_eq!(waiting.finish().stdout, b"");
    b.start(&[]);
    ok(&["promote", &b.address]);

    b.put_plainly("later", "3");
    let resumed = tail(&b, &["alone"]);
    assert!(
        resumed.contains("later") && !resumed.contains("rollback"),
        "{resumed}"
    );
}

#[test]
fn after_a_promotion_that_accepts_a_loss_only_a_name_with_no_position_file_rolls_back() {
    let (mut a, b) = Node::pair("1");
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("position");
    let (alone, with_file) = (["alone"], ["both", "--position", text(&file)]);
    a.put("kept", "1");
    assert!(tail(&a, &alone).contains("kept") && tail(&a, &with_file).contains("kept"));
    a.kill();
    ok(&["promote", &b.address, "--accept-loss"]);
    b.put_plainly("later", "2");

    let restarted = tail(&b, &alone);
    assert!(
        restarted.contains("rollback") && restarted.contains("kept"),
        "{restarted}"
    );
    assert_eq!(tail(&b, &alone), "");
    let resumed = json_lines(&tail(&b, &with_file));
    assert!(resumed.len() == 1 && resumed[0]["key"] == "later");
}

#[test]
fn a_rollback_is_acknowledged_even_if_the_reader_ends_where_it_started() {
    let (mut a, b) = Node::pair("1");
    a.put("kept", "1");
    assert!(tail(&a, &["index"]).contains("kept"));
    until(|| listed(&b)[0]["lag_seqnos"] == 0);
    a.kill();
    ok(&["promote", &b.address, "--accept-loss"]);
    assert!(tail(&b, &["index"]).contains("rollback"));
    assert_eq!(tail(&b, &["index"]), "");
}
