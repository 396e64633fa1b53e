//! `kill -9` of the forwarder and of the broker under load, with rollbacks between.
//!
//! The moments depend on the scheduler too, so the seed repeats the plan and not the timing.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use async_nats::jetstream::stream::Config;
use seqfeed::net::{Client, ClientConfig, Content, Write};

use super::Forwarder;
use super::broker::{Broker, Replay, block_on, stream_config};
use crate::support::*;

const KILLS: usize = 50;
const KILLS_BETWEEN_ROLLBACKS: usize = 5;

/// Ends the load, even if the test fails.
struct EndOfLoad<'a>(&'a AtomicBool);

impl Drop for EndOfLoad<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Runs `action` while keys are written. Each is changed a few times and then never again, so no later
/// write can hide a change that was lost or came out of order.
fn under_load(node: &Node, mut random: fastrand::Rng, action: impl FnOnce()) {
    let (is_over, series, address) = (AtomicBool::new(false), random.u32(..), &node.address);
    let write = async {
        let mut client = Client::connect(address, &ClientConfig::new())
            .await
            .unwrap();
        for first in (0..).step_by(25).take_while(|_| !is_over.load(SeqCst)) {
            let writes = Vec::from_iter((0..50).map(|_| {
                let key = format!("{series}-{}", random.u64(first..first + 100));
                match random.u8(..5) {
                    0 => Write::delete(key),
                    _ => Write::set(key, Content::new(random.u32(..).to_string())),
                }
            }));
            client.write(&writes).await.unwrap();
            // A faster load would only make the stream longer to read.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| block_on(write));
        let _end = EndOfLoad(&is_over);
        action();
    });
}

fn kill_both_again_and_again(mut broker: Broker, is_named: bool) {
    let mut random = fastrand::Rng::with_seed(is_named.into());
    let mut node = Node::with(&["--partitions", "8", "--memory-mib", "2"]);
    let forwarder = Forwarder::new(&node.address, &broker.address, is_named);
    node.load_plainly(0..300);
    node.until_synced();
    let (backup, mut replay) = (node.backup(), Replay::default());
    let mut running = forwarder.start(&["--retry"]);
    let until_more = |running: &mut Running, broker: &Broker, count: u64| {
        let goal = broker.messages() + count;
        forwarder.runs_until(running, || broker.messages() >= goal);
    };
    for round in 0..KILLS / KILLS_BETWEEN_ROLLBACKS {
        under_load(&node, random.fork(), || {
            for _ in 0..KILLS_BETWEEN_ROLLBACKS {
                until_more(&mut running, &broker, random.u64(1..200));
                match random.u8(..3) {
                    0 => {
                        broker.kill();
                        broker.start("");
                        until_more(&mut running, &broker, random.u64(1..200));
                        running.0.kill().unwrap();
                    }
                    1 => {
                        running.0.kill().unwrap();
                        broker.kill();
                        broker.start("");
                    }
                    _ => {
                        broker.kill();
                        running.0.kill().unwrap();
                        broker.start("");
                    }
                }
                let status = running.0.wait().unwrap();
                assert_eq!(status.code(), None, "{}", forwarder.log());
                running = forwarder.start(&["--retry"]);
            }
        });
        // The check comes before the rollback, which would repair any loss.
        drop(running);
        forwarder.catch_up(&["--retry"]);
        replay.catch_up(&broker).assert_equals(&node);
        // The rollback meets a forwarder that is running, or one that starts.
        let early = (round % 2 == 0).then(|| forwarder.start(&["--retry"]));
        let before = broker.messages();
        node.kill();
        node.restore(&backup);
        node.start(&["--memory-mib", "2"]);
        running = early.unwrap_or_else(|| forwarder.start(&["--retry"]));
        forwarder.runs_until(&mut running, || broker.messages() > before);
    }
    drop(running);
    forwarder.catch_up(&["--retry"]);
    replay.catch_up(&broker).assert_equals(&node);
    assert!(replay.rollbacks >= 8 * KILLS / KILLS_BETWEEN_ROLLBACKS);
    println!(
        "{} messages, {} rollbacks",
        replay.lines.len(),
        replay.rollbacks
    );
}

#[test]
#[ignore = "it needs nats-server"]
fn after_fifty_kills_of_each_the_stream_replays_to_the_store() {
    kill_both_again_and_again(Broker::with(""), false);
}

#[test]
#[ignore = "it needs nats-server"]
fn after_fifty_kills_it_replays_with_a_name_and_a_broker_that_soon_forgets_each_id() {
    let broker = Broker::with("");
    broker.create(Config {
        duplicate_window: Duration::from_millis(100),
        ..stream_config()
    });
    kill_both_again_and_again(broker, true);
}
