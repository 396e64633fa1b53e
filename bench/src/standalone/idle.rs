//! The `idle_cpu` row: the CPU time of an engine that has subscribers and no writes.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use cpu_time::{ProcessTime, ThreadTime};
use seqfeed::Event;

use super::Measurement;
use crate::feed::{Feed, count, next_batch};
use crate::workload::{Size, Tally, Workload};

const PARTITIONS: u16 = 1024;
const SUBSCRIBERS: usize = 100;

/// Each subscriber has read from every partition, and is blocked in `recv` on a thread of its own.
pub fn idle_cpu(seconds: u32) -> Result<Vec<Measurement>> {
    let (feed, mut work) = (Feed::open(PARTITIONS)?, Workload::new(Size::Small));
    work.changes = PARTITIONS.into();
    let mut subscriptions = (0..SUBSCRIBERS)
        .map(|_| feed.subscribe())
        .collect::<Result<Vec<_>>>()?;
    feed.write(&work)?;
    for subscription in &mut subscriptions {
        let mut tally = Tally::default();
        while tally.changes < work.changes {
            count(&next_batch(subscription)?, &mut tally);
        }
    }
    let started = &Barrier::new(SUBSCRIBERS + 1);
    thread::scope(|scope| {
        let readers = Vec::from_iter(subscriptions.iter_mut().map(|subscription| {
            scope.spawn(move || {
                started.wait();
                subscription.recv()
            })
        }));
        started.wait();
        // The readers check each partition once more before they park.
        thread::sleep(Duration::from_millis(500));
        let (own, all) = (ThreadTime::now(), ProcessTime::now());
        thread::sleep(Duration::from_secs(seconds.into()));
        let used = all.elapsed().saturating_sub(own.elapsed());
        feed.engine.close();
        for reader in readers {
            let event = reader.join().map_err(|_| anyhow!("a reader panicked"))??;
            ensure!(
                matches!(event, Some(Event::End(_))),
                "a reader got {event:?}"
            );
        }
        Ok(vec![Measurement::micros("cpu_us", used)])
    })
}
