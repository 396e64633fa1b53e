//! A former active node that comes back, and the changes that it gives up.

use serde_json::json;

use crate::link::Link;
use crate::operator::*;
use crate::support::*;

/// Returns "a", its replica "b" with 20 documents, and the link between them, which is cut.
fn cut_pair(topology: &[&str]) -> (Node, Node, Link) {
    let a = Node::active();
    let link = Link::to(&a);
    let b = Node::replica("b", &link.address);
    if !topology.is_empty() {
        a.set_topology(topology, &[&b]);
    }
    a.load_plainly(0..20);
    b.until_caught_up_with(&a);
    link.cut();
    (a, b, link)
}

#[test]
fn a_load_with_no_option_is_not_acknowledged_without_the_replica_and_its_writes_are_saved() {
    let (mut a, b, _link) = cut_pair(&["a", "b"]);
    let load = a.start_loading(&numbered(20..70), &[]);
    until(|| a.sum("open_prepares") > 0);
    let prepared = a.sum("open_prepares");
    a.until_synced();
    a.kill();
    assert!(error_message(load.finish()).contains("Loaded 0 documents before"));

    ok(&["promote", &b.address]);
    a.start(&["--replica-of", &b.address]);
    a.until_caught_up_with(&b);
    a.assert_holds(0..20);
    // The load sends its lines in order, and may not have sent them all.
    let saved = a.rolled_back();
    assert!(saved.len() as u64 >= prepared);
    assert_eq!(saved, numbered((20..70).take(saved.len())));
}

#[test]
fn the_rollback_files_of_a_former_active_node_restore_its_plain_writes() {
    let (mut a, b, _link) = cut_pair(&["a", "b"]);
    a.load_plainly(20..70);
    ok(&["delete", &a.address, "0", "--durability", "none"]);
    a.kill();
    ok(&["promote", &b.address]);
    a.start(&["--replica-of", &b.address]);
    a.until_caught_up_with(&b);
    a.assert_holds(0..20);

    let files = a.rollback_files();
    assert_eq!(files.len(), 4);
    assert_eq!(json_lines(&a.http_get("/health").1)[0]["rollback_files"], 4);
    for file in &files {
        assert!(a.log().contains(text(file)));
        ok(&["load", &b.address, text(file), "--from-tail"]);
        std::fs::remove_file(file).unwrap();
    }
    a.until_caught_up_with(&b);
    a.assert_holds(1..70);
    b.assert_holds(1..70);
    assert_eq!(
        json_lines(&a.http_get("/health").1),
        [json!({"status": "ok", "problems": []})]
    );
}

#[test]
fn a_former_active_node_that_cannot_save_its_writes_keeps_them() {
    let (mut a, b, _link) = cut_pair(&[]);
    a.load_plainly(20..70);
    a.kill();
    ok(&["promote", &b.address]);
    std::fs::write(a.path("data/rollback"), "in the way").unwrap();
    a.start(&["--replica-of", &b.address]);
    a.until_health("degraded", "cannot be saved");
    fails(&["tail", &a.address, "--to-now"], "has been replaced");
    std::fs::remove_file(a.path("data/rollback")).unwrap();
    a.until_caught_up_with(&b);
    assert_eq!(a.rolled_back(), numbered(20..70));
}

#[test]
fn a_former_active_node_with_its_old_command_line_follows_its_successor_if_it_loses_nothing() {
    let (mut a, b, _link) = cut_pair(&[]);
    a.kill();
    ok(&["promote", &b.address]);
    b.load_plainly(20..40);
    a.start(&["--name", "a", "--partitions", "4"]);
    a.assert_takes_no_write();
    a.until_caught_up_with(&b);
    a.assert_holds(0..40);
    assert!(a.rollback_files().is_empty());
}

#[test]
fn a_former_active_node_with_its_old_command_line_keeps_what_its_successor_lacks_until_told() {
    let (mut a, b, _link) = cut_pair(&[]);
    a.load_plainly(20..70);
    a.kill();
    ok(&["promote", &b.address]);
    a.start(&["--name", "a", "--partitions", "4"]);
    a.assert_takes_no_write();
    a.until_health("failing", "replaced by \"b\"");
    fails(&["confirm", &a.address], "seqfeed follow");
    assert_eq!(a.sum("high_seqno"), 70);

    ok(&["follow", &a.address, &b.address]);
    a.until_caught_up_with(&b);
    a.assert_holds(0..20);
    assert_eq!(a.rolled_back(), numbered(20..70));
}

#[test]
fn a_rollback_file_is_loaded_into_the_collection_of_the_same_name() {
    let (mut a, mut b, _link) = cut_pair(&[]);
    a.kill();
    a.start(&["--collection", "x"]);
    ok(&["put", &a.address, "k", "v", "--collection", "x"]);
    a.kill();
    ok(&["promote", &b.address]);
    b.kill();
    b.start(&["--collection", "y"]);
    a.start(&[]);
    until(|| a.all_are("role", "dead"));
    fails(&["tail", &a.address, "--to-now"], "has been replaced");

    // Nothing can be saved while a file has the folder's name.
    let (follow, folder) = (
        ["follow", &a.address, &b.address, "--demote"],
        a.path("data/rollback"),
    );
    std::fs::write(&folder, "").unwrap();
    fails(&follow, "no stream");
    std::fs::remove_file(folder).unwrap();
    ok(&follow);

    let [file] = &a.rollback_files()[..] else {
        panic!("one partition had a write");
    };
    let address = b.address.clone();
    let load = ["load", &address, text(file), "--from-tail"];
    fails(&load, "no collection \"x\"");
    b.kill();
    b.start(&["--collection", "x"]);
    ok(&load);
    assert_eq!(ok(&["get", &b.address, "k", "--collection", "x"]), "v");
}
