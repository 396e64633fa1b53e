//! A stream that no longer matches the saved position, and two forwarders on one stream.

use std::fs;
use std::path::Path;
use std::process::Command;

use async_nats::jetstream::stream::Config;

use super::Forwarder;
use super::broker::{Broker, STREAM, SUBJECT, stream_config};
use crate::support::*;

fn copy(from: &Path, to: &Path) {
    let _ = fs::remove_dir_all(to);
    let status = Command::new("cp").arg("-r").args([from, to]).status();
    assert!(status.unwrap().success());
}

#[test]
#[ignore = "it needs nats-server"]
fn a_stream_that_has_gone_back_is_an_error_until_the_forwarder_starts_over() {
    for is_named in [false, true] {
        let (node, mut broker) = (Node::active(), Broker::with(""));
        let forwarder = Forwarder::new(&node.address, &broker.address, is_named);
        let files = broker.path(&format!("store/jetstream/$G/streams/{STREAM}"));
        node.load_plainly(0..10);
        forwarder.catch_up(&[]);
        copy(&files, &broker.path("older"));
        ok(&["delete", &node.address, "1"]);
        let mut running = forwarder.start(&[]);
        forwarder.runs_until(&mut running, || broker.messages() == 11);
        running.signal("TERM");
        forwarder.assert_exits(running, 0);
        // A power cut loses what the broker has acknowledged and not yet synced.
        broker.kill();
        copy(&broker.path("older"), &files);
        broker.start("");
        forwarder.fails(&[], "had acknowledged sequence 11, and ends at 10");
        for _ in 0..2 {
            forwarder.catch_up(&["--start-over"]);
            let replay = broker.replay();
            replay.assert_equals(&node);
            assert_eq!(replay.rollbacks, 4);
        }
    }
}

#[test]
#[ignore = "it needs nats-server"]
fn a_stream_that_is_deleted_or_replaced_is_an_error() {
    let (node, broker) = (Node::single(), Broker::with(""));
    let forwarder = Forwarder::between(&node, &broker);
    node.put("a", "1");
    let mut running = forwarder.start(&[]);
    forwarder.runs_until(&mut running, || broker.messages() == 1);
    node.put("b", "2");
    forwarder.runs_until(&mut running, || broker.messages() == 2);
    broker.delete();
    node.put("c", "3");
    forwarder.assert_exits(running, 1);
    assert!(forwarder.log().contains("has been deleted"));
    forwarder.fails(&[], "no stream takes db.changes.*");
    broker.create(stream_config());
    forwarder.fails(&[], "has lost messages, or has been replaced");
    Forwarder::between(&node, &broker).catch_up(&[]);
    forwarder.fails(&[], "it has another message at sequence");
}

#[test]
#[ignore = "it needs nats-server"]
fn a_name_does_not_resume_on_a_broker_that_has_lost_everything() {
    let node = Node::single();
    node.put("k", "v");
    let brokers = [Broker::with(""), Broker::with("")];
    let [first, second] =
        (brokers.each_ref()).map(|it| Forwarder::new(&node.address, &it.address, true));
    first.catch_up(&[]);
    second.fails(&[], "the broker has no position for it");
    second.catch_up(&["--start-over"]);
    brokers[1].replay().assert_equals(&node);
}

#[test]
#[ignore = "it needs nats-server"]
fn another_node_needs_a_new_start_which_rolls_back_the_partitions_that_it_lacks() {
    for is_named in [false, true] {
        let (first, second, broker) = (Node::active(), Node::single(), Broker::with(""));
        first.load_plainly(0..30);
        second.put("k", "v");
        let mut forwarder = Forwarder::new(&first.address, &broker.address, is_named);
        forwarder.catch_up(&[]);
        forwarder.arguments[1] = second.address.clone();
        forwarder.fails(&[], "shares no history with the position");
        assert_eq!(broker.messages(), 30);
        for options in [&["--start-over"][..], &[]] {
            forwarder.catch_up(options);
            let replay = broker.replay();
            replay.assert_equals(&second);
            assert_eq!(replay.rollbacks, 4);
        }
    }
}

#[test]
#[ignore = "it needs nats-server"]
fn a_new_start_with_no_position_rolls_back_the_partitions_that_it_does_not_read() {
    let (node, broker) = (Node::active(), Broker::with(""));
    node.load_plainly(0..30);
    Forwarder::between(&node, &broker).catch_up(&[]);
    let forwarder = Forwarder::between(&node, &broker);
    forwarder.catch_up(&["--start-over", "--partition", "0"]);
    assert_eq!(broker.replay().rollbacks, 4);
    forwarder.catch_up(&[]);
    broker.replay().assert_equals(&node);
}

#[test]
#[ignore = "it needs nats-server"]
fn another_filter_needs_a_new_start() {
    for is_named in [false, true] {
        let (node, broker) = (Node::active(), Broker::with(""));
        let forwarder = Forwarder::new(&node.address, &broker.address, is_named);
        node.load_plainly(0..30);
        forwarder.catch_up(&["--prefix", "1"]);
        assert_eq!(broker.messages(), 11);
        forwarder.fails(&[], "was saved with another --prefix, \"1\"");
        forwarder.catch_up(&["--start-over"]);
        broker.replay().assert_equals(&node);
    }
}

#[test]
#[ignore = "it needs nats-server"]
fn a_stream_whose_messages_have_been_purged_is_resumed() {
    let (node, broker) = (Node::single(), Broker::with(""));
    let forwarder = Forwarder::between(&node, &broker);
    node.load_plainly(0..5);
    forwarder.catch_up(&[]);
    broker.ask(async |it| it.get_stream(STREAM).await.unwrap().purge().await.unwrap());
    node.put("k", "v");
    forwarder.catch_up(&[]);
    assert_eq!(broker.messages(), 1);
}

#[test]
#[ignore = "it needs nats-server"]
fn a_run_that_is_killed_in_mid_batch_is_not_repeated_by_a_feed_that_is_compacted_differently() {
    let (mut node, broker) = (Node::single(), Broker::with(""));
    let forwarder = Forwarder::between(&node, &broker);
    node.put("first", "v");
    forwarder.catch_up(&[]);
    for _ in 0..3 {
        node.load_plainly(0..10);
    }
    broker.update(Config {
        max_messages: 26,
        ..stream_config()
    });
    let mut running = forwarder.start(&[]);
    forwarder.until_it_says(&mut running, "maximum messages exceeded");
    drop(running);
    // The node now has only each key's last version.
    node.stop();
    node.start(&[]);
    broker.update(stream_config());
    forwarder.catch_up(&[]);
    let replay = broker.replay();
    replay.assert_equals(&node);
    assert_eq!((replay.lines.len(), replay.rollbacks), (31, 0));
}

#[test]
#[ignore = "it needs nats-server"]
fn a_collection_that_is_dropped_after_half_of_the_first_copy_is_taken_back() {
    let (mut node, broker) = (Node::single(), Broker::with(""));
    ok(&["create-collection", &node.address, "orders"]);
    for key in ["a", "b"] {
        ok(&["put", &node.address, key, "v", "--collection", "orders"]);
    }
    node.put("kept", "v");
    broker.create(Config {
        max_messages: 1,
        ..stream_config()
    });
    let forwarder = Forwarder::between(&node, &broker);
    let mut running = forwarder.start(&[]);
    forwarder.until_it_says(&mut running, "maximum messages exceeded");
    drop(running);
    ok(&["drop-collection", &node.address, "orders", "--yes"]);
    node.stop();
    node.start(&[]);
    broker.update(stream_config());
    forwarder.catch_up(&[]);
    let mut keys = Vec::new();
    for sequence in 1..=broker.messages() {
        let line = broker.line_at(sequence);
        match line["op"].as_str().unwrap() {
            "rollback" => keys.clear(),
            "drop_collection" => keys.retain(|key| key == "kept"),
            _ => keys.push(line["key"].clone()),
        }
    }
    assert_eq!(keys, ["kept"]);
}

#[test]
#[ignore = "it needs nats-server"]
fn of_two_forwarders_only_one_goes_on() {
    let (node, broker) = (Node::active(), Broker::with(""));
    let forwarders = [(); 2].map(|()| Forwarder::between(&node, &broker));
    node.load_plainly(0..10);
    forwarders[0].catch_up(&[]);
    forwarders[1].fails(&[], "there is no saved position");
    let [file, other_file] = (forwarders.each_ref()).map(|it| it.folder.path().join("position"));
    fs::copy(file, other_file).unwrap();
    let mut runs = forwarders.each_ref().map(|it| it.start(&[]));
    node.load_plainly(10..2000);
    let mut loser = None;
    until(|| {
        loser = runs
            .iter_mut()
            .position(|it| it.0.try_wait().unwrap().is_some());
        loser.is_some()
    });
    let (loser, winner) = (loser.unwrap(), 1 - loser.unwrap());
    forwarders[winner].runs_until(&mut runs[winner], || broker.messages() >= 2000);
    forwarders[winner].fails(&[], "is using it");
    forwarders[loser].fails(&[], "the position does not account for");
    broker.replay().assert_equals(&node);

    broker.ask(async |it| {
        let published = it.publish(format!("{SUBJECT}.0"), "other".into()).await;
        published.unwrap().await.unwrap()
    });
    node.put("k", "v");
    until(|| runs[winner].0.try_wait().unwrap().is_some());
    assert!(
        forwarders[winner]
            .log()
            .contains("another program is publishing")
    );
}
