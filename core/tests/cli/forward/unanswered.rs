//! Messages that are in the stream, though the forwarder has had no answer to them.

use std::time::Duration;

use async_nats::HeaderMap;
use async_nats::header::{NATS_EXPECTED_LAST_MESSAGE_ID, NATS_MESSAGE_ID};
use async_nats::jetstream::stream::Config;

use super::Forwarder;
use super::broker::{Broker, STREAM, SUBJECT, stream_config};
use super::limits::node_with_a_large_value;
use crate::support::*;

/// A forwarder whose first two messages are stored, and whose third is too large for the stream.
struct Stalled {
    running: Running,
    forwarder: Forwarder,
    node: Node,
    broker: Broker,
}

fn config(max_bytes: i64) -> Config {
    Config {
        max_bytes,
        duplicate_window: Duration::from_millis(100),
        ..stream_config()
    }
}

impl Stalled {
    fn new() -> Self {
        let (node, broker) = (node_with_a_large_value(), Broker::with(""));
        broker.create(config(100_000));
        let forwarder = Forwarder::between(&node, &broker);
        let mut running = forwarder.start(&["--to-now", "--allow-discard"]);
        forwarder.until_it_says(&mut running, "maximum bytes exceeded");
        Self {
            running,
            forwarder,
            node,
            broker,
        }
    }
}

/// Returns the ids of the forwarder's second and third messages.
fn ids(broker: &Broker) -> [String; 2] {
    let headers = broker.message_at(2).headers;
    let second = headers.get(NATS_MESSAGE_ID).unwrap().to_string();
    let parts = Vec::from_iter(second.split('-'));
    let third = [parts[0], parts[1], "3", parts[3], parts[4], "2"].join("-");
    [second, third]
}

/// Publishes an empty message that must follow `previous_id`. Returns whether it is acknowledged.
fn publish(broker: &Broker, id: &str, previous_id: &str) -> bool {
    let mut headers = HeaderMap::new();
    headers.insert(NATS_MESSAGE_ID, id);
    headers.insert(NATS_EXPECTED_LAST_MESSAGE_ID, previous_id);
    broker.ask(async |it| {
        let sent = it.publish_with_headers(format!("{SUBJECT}.0"), headers, "".into());
        sent.await.unwrap().await.is_ok()
    })
}

/// The broker acknowledges a duplicate, whatever it must follow.
fn is_forgotten(broker: &Broker, id: &str) -> bool {
    !publish(broker, id, "no such id")
}

fn remove(broker: &Broker, sequence: u64) {
    broker.ask(async |it| {
        let stream = it.get_stream(STREAM).await.unwrap();
        assert!(stream.delete_message(sequence).await.unwrap());
    });
}

/// A full account leaves the stream in this state only for an instant, so the test builds it: the third
/// message is at sequence 3, but the last id that the broker has accepted is the second's.
#[test]
#[ignore = "it needs nats-server"]
fn a_message_that_the_broker_has_refused_and_not_yet_removed_is_sent_again() {
    for is_killed in [true, false] {
        let Stalled {
            mut running,
            forwarder,
            node,
            broker,
        } = Stalled::new();
        running.signal("STOP");
        let [second, third] = ids(&broker);
        assert!(publish(&broker, &third, &second));
        // The broker never notes the id of a message that it refuses.
        until(|| is_forgotten(&broker, &second) && is_forgotten(&broker, &third));
        assert!(publish(&broker, &second, &third));
        remove(&broker, 4);
        broker.update(config(-1));
        match is_killed {
            true => {
                drop(running);
                running = forwarder.start(&["--to-now"]);
            }
            false => running.signal("CONT"),
        }
        forwarder.assert_exits(running, 0);
        remove(&broker, 3);
        broker.replay().assert_equals(&node);
    }
}

#[test]
#[ignore = "it needs nats-server"]
fn an_accepted_message_is_not_sent_again_even_if_the_broker_has_forgotten_the_id() {
    for restarts in [false, true] {
        let Stalled {
            running,
            forwarder,
            mut broker,
            node: _node,
        } = Stalled::new();
        drop(running);
        let [second, third] = ids(&broker);
        assert!(publish(&broker, &third, &second));
        until(|| is_forgotten(&broker, &third));
        if restarts {
            broker.kill();
            broker.start("");
        }
        broker.update(config(-1));
        forwarder.catch_up(&[]);
        assert_eq!(broker.messages(), 11);
    }
}
