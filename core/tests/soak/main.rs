//! A soak test on real threads under a small memory budget: several writers, subscribers that join,
//! stall and leave, and a DCP replica.
//!
//! The work comes in rounds. When a round's writers have stopped, every reader must reach its end
//! with no later write to wake it, and must then equal the store. `SEQFEED_SOAK_SECONDS` keeps the
//! rounds going for that long.

#![cfg(feature = "memory")]

#[allow(unused_imports, reason = "the soak injects no fault")]
#[path = "../support/mod.rs"]
mod support;

mod data;
mod held;
mod host;
mod paths;
mod progress;
mod reader;
mod replica;
mod subscriber;
mod watchdog;

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Engine, Role};

use data::{BUDGET_BYTES, PARTITIONS};
use held::HeldBatch;
use host::Host;
use paths::{Paths, RarePath};
use progress::Progress;
use replica::Replica;
use subscriber::Subscriber;
use watchdog::Watchdog;

const WRITERS: usize = 3;
const SUBSCRIBERS: usize = 12;
const ROUNDS_PER_OPEN: u32 = 4;
const MIN_ROUNDS: u32 = 8;
/// Which rare paths a round takes is up to the OS, so rounds are added until all have been taken.
const MAX_ROUNDS_FOR_COVERAGE: u32 = 400;

/// What the threads of one round share.
struct Round<'a> {
    /// Rounds are numbered from one.
    number: u32,
    engine: &'a Engine,
    store: &'a MemoryStore,
    paths: &'a Paths,
    progress: Progress,
}

#[test]
fn every_reader_ends_every_round_equal_to_the_store() {
    let seconds = env::var("SEQFEED_SOAK_SECONDS").map_or(0, |seconds| {
        seconds.parse().expect("SEQFEED_SOAK_SECONDS is a number")
    });
    Watchdog::guard(move |watchdog| soak(watchdog, Duration::from_secs(seconds)));
}

fn soak(watchdog: &Watchdog, duration: Duration) {
    let (began, paths, mut rng) = (Instant::now(), Paths::default(), Rng::with_seed(1));
    let (store, replica_store, host) = (MemoryStore::new(), MemoryStore::new(), Host::default());
    let mut subscribers = Vec::from_iter((0..SUBSCRIBERS).map(Subscriber::new));
    let mut rounds = 0;
    while rounds < MIN_ROUNDS
        || began.elapsed() < duration
        || (!paths.missed().is_empty() && rounds < MAX_ROUNDS_FOR_COVERAGE)
    {
        let engine = open(&store, Role::Active, &mut rng);
        engine.create_collection(data::COLLECTION, "c").unwrap();
        let replica_engine = open(&replica_store, Role::Replica, &mut rng);
        let mut replica = Replica::new(&replica_engine, &replica_store);
        for _ in 0..ROUNDS_PER_OPEN {
            rounds += 1;
            let round = Round {
                number: rounds,
                engine: &engine,
                store: &store,
                paths: &paths,
                progress: Progress::new(WRITERS),
            };
            run_round(&round, &host, &mut subscribers, &mut replica, watchdog);
        }
        paths.add(RarePath::Hole, engine.stats().holes);
        if rounds.is_multiple_of(2 * ROUNDS_PER_OPEN) {
            // The subscribers, and the batches that they hold, outlive their engine.
            drop(engine);
            subscribers.iter_mut().for_each(Subscriber::leave);
        } else {
            subscribers.iter_mut().for_each(Subscriber::leave);
            drop(replica);
            let stats = engine.stats();
            assert_eq!((stats.subscriptions, stats.pinned_bytes), (0, 0));
        }
    }
    println!("{rounds} rounds in {:.0?}\n{paths}", began.elapsed());
    assert_eq!(paths.missed(), []);
}

fn open(store: &MemoryStore, role: Role, rng: &mut Rng) -> Engine {
    let config = Config::new()
        .partitions(PARTITIONS)
        .memory_budget_bytes(BUDGET_BYTES)
        .role(role)
        .look_interval(Duration::from_micros(rng.choice([0, 20]).unwrap()))
        .view_timeout(Duration::from_millis(rng.choice([1, 3_600_000]).unwrap()));
    Engine::open(store.clone(), config).unwrap()
}

fn run_round(
    round: &Round<'_>,
    host: &Host,
    subscribers: &mut [Subscriber],
    replica: &mut Replica<'_>,
    watchdog: &Watchdog,
) {
    let (to_auditor, batches) = mpsc::sync_channel::<HeldBatch>(16);
    let mut rng = Rng::with_seed(round.number.into());
    watchdog.begin_round(round.number);
    thread::scope(|scope| {
        for subscriber in subscribers {
            let (rng, to_auditor) = (rng.fork(), to_auditor.clone());
            watchdog.spawn(scope, subscriber.to_string(), move |status| {
                subscriber.follow(round, rng, &to_auditor, status);
            });
        }
        drop(to_auditor);
        watchdog.spawn(scope, "auditor".into(), |status| {
            status.set("waiting for the subscribers' batches");
            held::audit(batches, round);
        });
        if round.number.is_multiple_of(3) {
            watchdog.spawn(scope, "pinner".into(), |status| {
                status.set("pinning the log while the writers go on");
                held::pin_log(round);
            });
        }
        let replica_rng = rng.fork();
        watchdog.spawn(scope, "replica".into(), move |status| {
            replica.follow(round, replica_rng, status);
        });
        for writer in 0..WRITERS {
            let rng = rng.fork();
            watchdog.spawn(scope, format!("writer {writer}"), move |status| {
                host.write(round, rng, status);
            });
        }
    });
}
