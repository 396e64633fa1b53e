//! A node whose file is damaged, emptied or replaced.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Output;

use crate::operator::numbered;
use crate::support::*;

const PAGE_BYTES: usize = 4096;
/// This value is too long to have a second copy in the feed's records.
const VALUE_BYTES: usize = 3000;

fn check(node: &Node) -> Output {
    let mut command = command(&["check", text(&node.path("data"))]);
    command.output().unwrap()
}

/// Returns a stopped node, whose one document has a long value.
fn with_one_value() -> Node {
    let mut node = Node::single();
    node.put("the-key", &"v".repeat(VALUE_BYTES));
    node.stop();
    node
}

fn flip_a_bit_of_the_value(node: &Node) {
    let file = File::options().write(true).open(node.path(DATA)).unwrap();
    let bytes = fs::read(node.path(DATA)).unwrap();
    let is_value = |window: &[u8]| window == [b'v'; VALUE_BYTES];
    let offset = bytes.windows(VALUE_BYTES).position(is_value).unwrap();
    file.write_all_at(b"w", offset as u64 + 100).unwrap();
}

#[test]
fn a_store_cut_to_nothing_is_refused() {
    let node = with_one_value();
    File::create(node.path(DATA)).unwrap();
    assert!(node.refuses_to_start(&[]).contains("is empty"));
    assert!(error_message(check(&node)).contains("is empty"));
    assert_eq!(fs::read(node.path(DATA)).unwrap(), b"");
}

#[test]
fn a_store_cut_short_is_refused() {
    let node = with_one_value();
    let whole = fs::read(node.path(DATA)).unwrap();
    for length in [1, 100, PAGE_BYTES, 2 * PAGE_BYTES + 1] {
        fs::write(node.path(DATA), &whole[..length]).unwrap();
        assert!(node.refuses_to_start(&[]).contains("is damaged"));
        assert!(error_message(check(&node)).contains("is damaged"));
    }
}

#[test]
fn a_node_with_no_cache_finds_no_damage_in_what_it_has_written() {
    let node = Node::with(&["--partitions", "2", "--cache-mib", "0", "--memory-mib", "2"]);
    node.load_plainly(0..2000);
    for _ in 0..3 {
        let load = node.start_loading(&numbered(0..2000), &[]);
        node.assert_holds(0..2000);
        printed(load.finish());
    }
    node.until_health("ok", "");
}

#[test]
fn a_node_whose_folder_is_replaced_acknowledges_no_write() {
    let mut node = Node::single();
    let backup = node.backup();
    fs::rename(node.path("data"), node.path("old")).unwrap();
    fs::rename(backup.path("data"), node.path("data")).unwrap();
    fails(&["put", &node.address, "k", "v"], "replaced");
    node.until_health("failing", "replaced");
    node.process().signal("TERM");
    assert_eq!(node.exit_code(), Some(1));
}

#[test]
fn an_idle_node_notices_a_copy_over_its_file() {
    let node = Node::single();
    let backup = node.backup();
    node.put("k", "v");
    node.restore(&backup);
    node.until_health("failing", "overwritten");
    fails(&["get", &node.address, "k"], "overwritten");
}

#[test]
fn a_node_whose_file_is_cut_short_fails_though_its_cache_has_every_page() {
    let node = Node::single();
    node.load_plainly(0..200);
    let file = File::options().write(true).open(node.path(DATA)).unwrap();
    file.set_len(2 * PAGE_BYTES as u64).unwrap();
    fails(&["put", &node.address, "k", "v"], "cut short");
    node.until_health("failing", "cut short");
}

#[test]
fn a_failed_node_ends_its_streams_and_can_be_replaced_while_it_runs() {
    let (a, b) = Node::pair("1");
    a.put("k", "v");
    let tail = Running::start(&mut command(&["tail", &a.address]));
    until(|| ok(&["status", &a.address, "--json"]).contains("subscriber"));
    fs::remove_dir_all(a.path("data")).unwrap();
    assert!(error_message(tail.finish()).contains("has been removed"));
    assert!(a.all_are("role", "unavailable"));
    fails(&["tail", &a.address, "--to-now"], "has been removed");
    b.until_health("degraded", "");
    ok(&["promote", &b.address]);
    assert_eq!(ok(&["get", &b.address, "k"]), "v");
}

#[test]
fn a_folder_that_has_lost_its_store_does_not_start_as_a_new_node() {
    let node = with_one_value();
    fs::rename(node.path(DATA), node.path("data/seqfeed.redb.1")).unwrap();
    assert!(node.refuses_to_start(&[]).contains("lost or renamed"));
    fs::remove_file(node.path("data/seqfeed.redb.1")).unwrap();
    fs::create_dir(node.path("data/rollback")).unwrap();
    assert!(node.refuses_to_start(&[]).contains("lost or renamed"));
}

#[test]
fn check_reads_the_rollback_files() {
    let node = with_one_value();
    let path = node.path("data/rollback/0000-01-1-2.jsonl");
    let line = r#"{"partition":0,"seqno":1,"op":"put","key":"k","value":"v"}"#;
    fs::create_dir(node.path("data/rollback")).unwrap();
    fs::write(&path, format!("{line}\n")).unwrap();
    printed(check(&node));
    fs::write(&path, format!("{line}\n{}\0\0", &line[..9])).unwrap();
    assert!(error_message(check(&node)).contains("1-2.jsonl is damaged: line 2"));
}

#[test]
fn a_replica_whose_folder_is_gone_acknowledges_no_write() {
    let (a, b) = Node::pair("1");
    b.until_caught_up_with(&a);
    fs::remove_dir_all(b.path("data")).unwrap();
    let _put = Running::start(&mut command(&["put", &a.address, "k", "v"]));
    b.until_health("failing", "removed");
    until(|| a.all_are("open_prepares", 1));
    a.until_health("degraded", "\"b\" has no stream");
    assert!(a.all_are("open_prepares", 1));
}

#[test]
fn check_changes_nothing_and_passes_a_file_that_a_crash_has_left() {
    let mut node = Node::single();
    node.put("k", "v");
    assert!(error_message(check(&node)).contains("another process is using"));
    node.kill();
    let before = fs::read(node.path(DATA)).unwrap();
    assert_eq!(printed(check(&node)), "No damage was found.\n");
    assert!(fs::read(node.path(DATA)).unwrap() == before);
    assert_eq!(fs::read_dir(node.path("data")).unwrap().count(), 1);
    assert!(error_message(check(&Node::new())).contains("No such file"));
}

#[test]
fn a_value_damaged_while_the_node_is_stopped_is_refused() {
    let node = with_one_value();
    flip_a_bit_of_the_value(&node);
    assert!(error_message(check(&node)).contains("is damaged"));
    assert!(node.refuses_to_start(&[]).contains("is damaged"));
}

#[test]
fn damage_to_the_last_commit_before_a_crash_is_reported() {
    let mut node = Node::single();
    node.put("the-key", &"v".repeat(VALUE_BYTES));
    node.kill();
    flip_a_bit_of_the_value(&node);
    assert!(error_message(check(&node)).contains("the last commit"));
    node.start(&[]);
    assert!(node.log().contains("the last commit"));
    assert!(node.documents().is_empty());
}

#[test]
fn a_value_damaged_under_a_running_node_is_not_served() {
    let mut node = with_one_value();
    let start_and_damage = |node: &mut Node| {
        // A page in the cache would be served as it was before the damage.
        node.start(&["--cache-mib", "0"]);
        flip_a_bit_of_the_value(node);
    };
    let whole = fs::read(node.path(DATA)).unwrap();
    start_and_damage(&mut node);
    let refused = error_message(with_input(&["get", &node.address, "the-key"], b""));
    assert!(
        refused.contains("the-key: ") && refused.contains("is damaged"),
        "{refused}"
    );
    node.until_health("failing", "is damaged");
    node.kill();

    fs::write(node.path(DATA), whole).unwrap();
    start_and_damage(&mut node);
    let tail = with_input(&["tail", &node.address, "--to-now"], b"");
    assert!(tail.stdout.is_empty() && !tail.status.success());
    node.until_health("failing", "is damaged");
}

/// `SEQFEED_DAMAGE_PLACES` sets how many places are tried.
fn places() -> u64 {
    std::env::var("SEQFEED_DAMAGE_PLACES").map_or(1000, |n| n.parse().unwrap())
}

/// Returns a stopped node whose file has every kind of record, and its documents.
fn with_every_kind_of_record() -> (Node, BTreeMap<String, String>) {
    let mut node = Node::with(&["--partitions", "2"]);
    node.load_plainly(0..300);
    node.stop();
    // The start compacts the journal, which adds the other kinds.
    node.start(&[]);
    node.load_plainly(300..400);
    node.put("long", &"v".repeat(VALUE_BYTES));
    ok(&["delete", &node.address, "7"]);
    let expected = node.documents();
    node.stop();
    (node, expected)
}

/// Flips a bit or zeroes a page. It writes in place, as a failing disk would.
fn damage(node: &Node, seed: u64) {
    let (mut random, bytes) = (
        fastrand::Rng::with_seed(seed),
        fs::read(node.path(DATA)).unwrap(),
    );
    // The header is small, and decides which commit is read.
    let end = if seed.is_multiple_of(10) {
        100
    } else {
        bytes.len()
    };
    // Most of the file is room to grow, and damage there would show nothing.
    let offsets = std::iter::repeat_with(|| random.usize(..end));
    let offset = { offsets }.find(|&offset| bytes[offset] != 0).unwrap();
    println!("seed {seed}, at byte {offset}");
    let file = File::options().write(true).open(node.path(DATA)).unwrap();
    let written = match seed % 3 {
        0 => file.write_all_at(&[0; PAGE_BYTES], (offset - offset % PAGE_BYTES) as u64),
        _ => file.write_all_at(&[bytes[offset] ^ 1 << random.u8(..8)], offset as u64),
    };
    written.unwrap();
}

#[test]
fn a_running_node_serves_the_right_documents_or_fails_wherever_it_is_damaged() {
    let (mut node, expected) = with_every_kind_of_record();
    let (whole, mut failures) = (fs::read(node.path(DATA)).unwrap(), 0);
    for seed in 0..places() / 5 {
        fs::write(node.path(DATA), &whole).unwrap();
        node.start(&["--cache-mib", "0"]);
        damage(&node, seed);
        let tail = with_input(&["tail", &node.address, "--to-now"], b"");
        let given = str::from_utf8(&tail.stdout).unwrap();
        let given = Mirror::default().apply(given).documents();
        if tail.status.success() {
            assert!(given == expected);
        } else {
            failures += 1;
            assert!(given.iter().all(|(key, value)| expected[key] == *value));
            node.until_health("failing", "");
        }
        node.kill();
    }
    assert!(failures > places() / 50, "{failures}");
}

#[test]
fn check_finds_all_damage_that_changes_the_data() {
    let (mut node, expected) = with_every_kind_of_record();
    let (whole, places) = (fs::read(node.path(DATA)).unwrap(), places());
    let mut found = 0;
    for seed in 0..places {
        fs::write(node.path(DATA), &whole).unwrap();
        damage(&node, seed);
        let checked = check(&node);
        if checked.status.success() {
            node.start(&[]);
            assert!(node.documents() == expected);
            assert_eq!(ok(&["get", &node.address, "long"]), expected["long"]);
            node.kill();
        } else {
            found += 1;
            assert!(error_message(checked).contains("is damaged"));
            assert!(node.refuses_to_start(&[]).contains("is damaged"));
        }
    }
    println!("{found} of {places} were found, and the rest changed nothing");
    assert!(found > places / 4);
}
