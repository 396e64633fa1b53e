//! Checks random operations against a plain model. Whenever a subscriber is at a consistent point,
//! it must hold exactly what the partition held at that seqno.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use seqfeed::{Config, Durability, Edit, Event, Request, Seqno, Stepper, Store, Subscription};

use crate::support::*;

const PARTITIONS: u16 = 2;

/// Each partition's contents at the end of every transaction.
struct History([BTreeMap<u64, KeyValues>; PARTITIONS as usize]);

impl History {
    fn cut(&mut self, partition: u16, high: u64) {
        self.0[usize::from(partition)].retain(|&seqno, _| seqno <= high);
    }

    fn record(&mut self, partition: u16, edits: &[(Vec<u8>, Option<Vec<u8>>)]) {
        let states = &mut self.0[usize::from(partition)];
        let (high, mut state) = states
            .last_key_value()
            .map(|(&s, state)| (s, state.clone()))
            .unwrap();
        for (key, value) in edits {
            match value {
                Some(value) => state.insert((partition, 0, key.clone()), value.clone()),
                None => state.remove(&(partition, 0, key.clone())),
            };
        }
        states.insert(high + edits.len() as u64, state);
    }
}

struct Subscriber {
    options: fn(Request) -> Request,
    durable_only: bool,
    checker: Checker,
    feed: Option<Subscription>,
    held: Vec<Event>,
}

impl Subscriber {
    /// Returns false if the subscriber had nothing to read.
    fn read(&mut self, host: &TestHost, history: &History) -> bool {
        let request = (self.options)(self.checker.positions.clone().into());
        let feed = self.feed.get_or_insert_with(|| host.subscribe(request));
        let Ok(Some(event)) = feed.try_recv() else {
            return false;
        };
        let Event::Batch(batch) = &event else {
            self.checker.handle(feed, event);
            return true;
        };
        self.checker.apply(batch);
        let (partition, seqno) = (batch.partition(), batch.position().seqno());
        assert!(!self.durable_only || seqno <= host.partition(partition).durable_seqno());
        if batch.is_consistent() {
            let held = self
                .checker
                .state
                .iter()
                .filter(|(key, _)| key.0 == partition);
            assert!(
                held.eq(&history.0[usize::from(partition)][&seqno.0]),
                "at {seqno}"
            );
        }
        self.held.push(event);
        true
    }
}

struct Simulation {
    random: Rng,
    history: History,
    subscribers: Vec<Subscriber>,
    now: Instant,
}

impl Simulation {
    fn write(&mut self, host: &TestHost, id: u16) {
        let random = &mut self.random;
        let edits = Vec::from_iter((0..random.usize(1..5)).map(|_| {
            let len = if random.u8(..20) == 0 {
                random.usize(..3000)
            } else {
                random.usize(..200)
            };
            (
                vec![random.u8(..24)],
                (random.u8(..4) > 0).then(|| vec![random.u8(..); len]),
            )
        }));
        let partition = host.partition(id);
        let Ok(mut transaction) = partition.begin() else {
            return;
        };
        let changes = Vec::from_iter(edits.iter().map(|(key, value)| {
            let edit = value
                .as_ref()
                .map_or(Edit::delete(key), |value| Edit::put(key, value));
            edit.at(transaction.stage(edit).unwrap())
        }));
        let durability = if random.bool() {
            Durability::Synced
        } else {
            Durability::Buffered
        };
        let roll = random.u8(..100);
        if roll >= 6 {
            host.store.data.commit(id, &changes, durability);
            self.history.record(id, &edits);
        }
        match roll {
            0..5 => transaction.abort(),
            5 | 6 => drop(transaction),
            _ => transaction.publish(durability),
        }
    }

    fn act(&mut self, host: &TestHost, stepper: &mut Stepper<'_>) {
        let id = self.random.u16(..PARTITIONS);
        let index = self.random.usize(..self.subscribers.len());
        match self.random.u16(..1000) {
            0..200 => self.write(host, id),
            200..620 => _ = self.subscribers[index].read(host, &self.history),
            620..880 => _ = stepper.step(self.now),
            880..930 => self.subscribers[index].held.clear(),
            930..965 => sync(host),
            965..980 => self.subscribers[index].feed = None,
            980..993 => self.now += Duration::from_secs(61),
            993..999 => {
                _ = host.engine.purge(
                    id,
                    Seqno(self.random.u64(..=host.partition(id).high_seqno().0)),
                )
            }
            _ => {
                if host.engine.delete_partition(id).is_ok() {
                    self.history.cut(id, 0);
                    host.engine.create_partition(id).unwrap();
                }
            }
        }
    }

    fn converge(&mut self, host: &TestHost, stepper: &mut Stepper<'_>) {
        sync(host);
        for subscriber in &mut self.subscribers {
            while subscriber.read(host, &self.history) || stepper.step(self.now) {}
            assert!(subscriber.checker.state == host.state());
        }
    }
}

fn sync(host: &TestHost) {
    host.store.sync().unwrap();
    for partition in (0..PARTITIONS).map(|id| host.partition(id)) {
        partition.sync_point().mark_durable();
    }
}

/// Returns how many backfills, holes and rollbacks there were.
fn run(seed: u64) -> [u64; 3] {
    let subscriber = |options, durable_only| Subscriber {
        options,
        durable_only,
        checker: Checker::default(),
        feed: None,
        held: Vec::new(),
    };
    let mut run = Simulation {
        random: Rng::with_seed(seed),
        history: History([(); 2].map(|()| BTreeMap::from([(0, KeyValues::new())]))),
        subscribers: vec![
            subscriber(|request| request, true),
            subscriber(Request::latest_only, true),
            subscriber(Request::include_buffered, false),
        ],
        now: Instant::now(),
    };
    let (mut store, mut reached) = (SpyStore::default(), [0; 3]);
    for _restart in 0..4 {
        let config = Config::new()
            .partitions(PARTITIONS)
            .seed(run.random.u64(..));
        let config = config.memory_budget_bytes(4096 << run.random.u8(..5));
        let (host, mut background) = TestHost::stepped_on(store, config);
        let mut stepper = background.stepper();
        (0..PARTITIONS).for_each(|id| run.history.cut(id, host.partition(id).high_seqno().0));
        (0..600).for_each(|_| run.act(&host, &mut stepper));
        if run.random.bool() {
            run.converge(&host, &mut stepper);
        }
        run.subscribers
            .iter_mut()
            .for_each(|subscriber| subscriber.feed = None);
        let stats = host.engine.stats();
        reached = [
            reached[0] + stats.backfills,
            reached[1] + stats.holes,
            reached[2] + stats.rollbacks,
        ];
        store = host.store.after_crash();
    }
    reached
}

#[test]
fn subscribers_match_the_model_at_every_consistent_point() {
    let mut reached = [false; 3];
    for seed in 0..150 {
        let counts =
            std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
        reached = std::array::from_fn(|path| reached[path] || counts[path] > 0);
    }
    assert_eq!(
        reached, [true; 3],
        "backfills, holes and rollbacks must all have happened"
    );
}
