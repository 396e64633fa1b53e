//! A broker that is down, silent or full, a value that is too large, and a stream that discards.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, StorageType};

use super::Forwarder;
use super::broker::{Broker, STREAM, SUBJECT, stream_config};
use crate::support::*;

#[test]
#[ignore = "it needs nats-server"]
fn it_waits_for_a_broker_that_is_down_or_silent_and_says_so() {
    let (node, mut broker) = (Node::active(), Broker::new());
    let forwarder = Forwarder::between(&node, &broker);
    node.load_plainly(0..100);
    let mut running = forwarder.start(&[]);
    forwarder.until_it_says(&mut running, "waiting for the broker: cannot connect");
    broker.start("");
    forwarder.runs_until(&mut running, || broker.messages() == 100);
    broker.signal("STOP");
    node.load_plainly(100..6000);
    forwarder.until_it_says(&mut running, "it does not answer");
    broker.signal("CONT");
    forwarder.runs_until(&mut running, || broker.messages() >= 6000);
    broker.replay().assert_equals(&node);
    broker.kill();
    node.put("unsent", "v");
    running.signal("TERM");
    forwarder.assert_exits(running, 0);
    broker.start("");
    forwarder.catch_up(&[]);
    broker.replay().assert_equals(&node);
}

/// Writes two small values, one of 300 kB, and then small ones again.
pub fn node_with_a_large_value() -> Node {
    let node = Node::single();
    node.load_plainly(0..2);
    printed(with_input(
        &["put", &node.address, "large", "-"],
        &vec![b'.'; 300_000],
    ));
    node.load_plainly(2..10);
    node
}

#[test]
#[ignore = "it needs nats-server"]
fn a_full_stream_stores_no_small_message_after_the_large_one_that_it_has_refused() {
    let (node, broker) = (node_with_a_large_value(), Broker::with(""));
    broker.create(Config {
        max_bytes: 100_000,
        ..stream_config()
    });
    let forwarder = Forwarder::between(&node, &broker);
    let mut running = forwarder.start(&["--to-now", "--allow-discard"]);
    forwarder.until_it_says(&mut running, "maximum bytes exceeded");
    assert_eq!(broker.messages(), 2);
    broker.update(stream_config());
    forwarder.assert_exits(running, 0);
    broker.replay().assert_equals(&node);
}

#[test]
#[ignore = "it needs nats-server"]
fn a_limit_in_bytes_is_refused_if_the_broker_discards_old_messages_to_keep_it() {
    let (node, broker) = (Node::single(), Broker::with(""));
    broker.create(Config {
        max_bytes: 1000,
        ..stream_config()
    });
    // The second body fits after the first, but not with what the broker adds to it.
    let discards = broker.ask(async |it| {
        for length in [500, 450] {
            let published = it.publish(format!("{SUBJECT}.0"), vec![0; length].into());
            let _ = published.await.unwrap().await;
        }
        let stream = it.get_stream(STREAM).await.unwrap();
        stream.cached_info().state.first_sequence > 1
    });
    let cause = if discards {
        "has max_bytes"
    } else {
        "there is no saved position"
    };
    Forwarder::between(&node, &broker).fails(&[], cause);
}

#[test]
#[ignore = "it needs nats-server"]
fn a_sequence_that_a_full_account_has_used_up_does_not_count_as_a_stored_message() {
    let account = |limit| {
        format!(
            "accounts {{ A {{ jetstream {{ max_file: {limit} }}, users [{{ user: a, password: a }}] }} }}\nno_auth_user: a"
        )
    };
    let (node, mut broker) = (node_with_a_large_value(), Broker::with(&account("100KB")));
    let forwarder = Forwarder::new(&node.address, &broker.address, true);
    for _ in 0..2 {
        let mut running = forwarder.start(&["--retry"]);
        forwarder.until_it_says(&mut running, "resource limits exceeded");
        assert_eq!(broker.messages(), 2);
    }
    let mut running = forwarder.start(&["--retry", "--to-now"]);
    forwarder.until_it_says(&mut running, "resource limits exceeded");
    broker.signal("TERM");
    forwarder.until_it_says(&mut running, "the connection is lost");
    broker.wait();
    broker.start(&account("10MB"));
    forwarder.assert_exits(running, 0);
    broker.replay().assert_equals(&node);
}

#[test]
#[ignore = "it needs nats-server"]
fn a_value_over_a_limit_of_the_broker_is_an_error_until_the_limit_is_raised() {
    let (node, mut broker) = (
        node_with_a_large_value(),
        Broker::with("max_payload: 100KB"),
    );
    broker.create(Config {
        max_message_size: 200_000,
        ..stream_config()
    });
    let forwarder = Forwarder::between(&node, &broker);
    for limit in ["max_payload of 102400 bytes", "max_msg_size of the stream"] {
        let message = forwarder.fails(&[], limit);
        assert!(message.contains("the key \"large\""), "{message}");
        assert_eq!(broker.messages(), 2);
        broker.kill();
        broker.start("");
    }
    broker.update(stream_config());
    forwarder.catch_up(&[]);
    broker.replay().assert_equals(&node);
}

#[test]
#[ignore = "it needs nats-server"]
fn a_stream_that_can_lose_unread_messages_is_refused_unless_that_is_allowed() {
    let (node, broker) = (Node::single(), Broker::with(""));
    node.put("k", "v");
    type Change = fn(&mut Config);
    let cases: [(Change, &str); 5] = [
        (|it| it.storage = StorageType::Memory, "is kept in memory"),
        (|it| it.retention = RetentionPolicy::Interest, "no consumer"),
        (|it| it.max_age = Duration::from_secs(3600), "age"),
        (|it| it.max_messages_per_subject = 9, "a subject's old"),
        (
            |it| (it.max_messages, it.discard) = (9, DiscardPolicy::Old),
            "when it is full",
        ),
    ];
    for (change, cause) in cases {
        let (mut config, forwarder) = (stream_config(), Forwarder::between(&node, &broker));
        change(&mut config);
        broker.create(config);
        forwarder.fails(&[], cause);
        forwarder.catch_up(&["--allow-discard"]);
        broker.delete();
    }
    broker.create(Config {
        subjects: vec!["db.>".to_owned()],
        ..stream_config()
    });
    Forwarder::between(&node, &broker).fails(&[], "needs a stream of db.changes.* alone");
}
