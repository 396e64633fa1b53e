//! What the history retains of a host's transactions, and how much space the history takes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::failing_map::FailingMap;
use crate::engine::{Background, Config, Stepper};
use crate::stores::map::manifest::HistoryManifest;
use crate::stores::map::rows::{RowKind, RowReader};
use crate::stores::map::{AttachError, Feed, HISTORY_TABLE, Map, Options, Retention};
use crate::{Event, OldValue, Request, Seqno, Subscription, TryRecvError};

const PARTITIONS: u16 = 2;
const KEYS_PER_COMMIT: u8 = 10;
const VALUE_BYTES: usize = 300;

/// A key, its new value, and the one that this replaced.
type Version = (Vec<u8>, Vec<u8>, Option<Vec<u8>>);

/// What a subscriber of one partition has got. Each seqno must be delivered, or reported missing.
#[derive(Default)]
struct Received {
    reached: Seqno,
    /// Each range starts after its first seqno.
    missing: Vec<(Seqno, Seqno)>,
    transactions: Vec<Vec<Version>>,
    unfinished: Vec<Version>,
    newest: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Received {
    /// Returns false if there is no next event.
    fn add_next(
        &mut self,
        feed: &mut Subscription,
        stepper: &mut Stepper<'_>,
        now: Instant,
    ) -> bool {
        loop {
            match feed.try_recv() {
                Ok(Some(event)) => break self.add(event),
                Err(TryRecvError::Empty) if stepper.step(now) => {}
                Ok(None) | Err(TryRecvError::Empty) => return false,
                Err(error) => panic!("{error}"),
            }
        }
        feed.accept_missing_versions();
        true
    }

    fn add(&mut self, event: Event) {
        let batch = match event {
            Event::Batch(batch) => batch,
            Event::MissingVersions(missing) => {
                assert_eq!(missing.after(), self.reached);
                self.missing.push((missing.after(), missing.through()));
                self.reached = missing.through();
                return self.unfinished.clear();
            }
            Event::End(_) => return,
            other => panic!("unexpected {other:?}"),
        };
        for version in batch.versions() {
            let change = version.change();
            let (key, value) = (change.key().to_vec(), change.value().to_vec());
            self.newest.insert(key.clone(), value.clone());
            if batch.is_compacted() {
                assert!(change.seqno() <= self.reached);
                continue;
            }
            self.reached.0 += 1;
            assert_eq!(change.seqno(), self.reached);
            let old_value = match version.old_value() {
                OldValue::Value(value) => Some(value.to_vec()),
                OldValue::Absent | OldValue::Unknown => None,
            };
            self.unfinished.push((key, value, old_value));
            if version.ends_transaction() {
                self.transactions.push(std::mem::take(&mut self.unfinished));
            }
        }
    }
}

struct Host {
    map: FailingMap,
    options: Options,
    feed: Feed,
    background: Background,
}

impl Host {
    /// The sizes are so small that each commit takes several journal rows.
    fn open(map: FailingMap, change: impl FnOnce(Options) -> Options) -> Self {
        let options = Options::new(Config::new().partitions(PARTITIONS))
            .table("rows")
            .divide_sizes(256);
        let options = change(options);
        let (feed, background) = Feed::attach_unthreaded(map.clone(), options.clone()).unwrap();
        Self {
            map,
            options,
            feed,
            background,
        }
    }

    fn work_until_idle(&mut self, now: Instant) {
        let mut stepper = self.background.stepper();
        while stepper.step(now) {}
    }

    fn block_bytes(&self) -> usize {
        let tables = self.map.tables();
        let is_block = |key: &[u8]| key[0] == RowKind::Versions as u8;
        let blocks = tables[HISTORY_TABLE].iter().filter(|row| is_block(row.0));
        blocks.map(|(_, row)| row.len()).sum()
    }

    /// Whether a flush has begun to write its versions, and has not taken effect.
    fn has_unfinished_flush(&self) -> bool {
        let manifest = HistoryManifest::read(RowReader(&*self.map.snapshot().unwrap())).unwrap();
        let key = RowKind::Retained.numbered(manifest.first_unflushed);
        self.map.tables()[HISTORY_TABLE].contains_key(key.as_bytes())
    }

    /// Returns the transactions that a subscriber gets of one partition, oldest first.
    fn read(&mut self, partition: u16) -> Vec<Vec<Version>> {
        let request = Request::from_start().partitions([partition]).until_now();
        let (engine, mut stepper) = (self.feed.engine(), self.background.stepper());
        let mut feed = (engine.subscribe(request.clone().old_values()))
            .unwrap_or_else(|_| engine.subscribe(request.every_version()).unwrap());
        // The time stands still, so that all is read from one view.
        let (mut received, now) = (Received::default(), Instant::now());
        while received.add_next(&mut feed, &mut stepper, now) {}
        let high = engine.partition(partition).unwrap().high_seqno();
        assert_eq!((received.reached, received.unfinished), (high, Vec::new()));
        assert!(matches!(received.missing[..], [] | [(Seqno::ZERO, _)]));
        received.transactions
    }

    /// Returns the transactions that the store has, over both partitions. It attaches again first, so
    /// that none comes from memory.
    fn retained(&mut self) -> Vec<Vec<Version>> {
        self.feed.engine().close();
        (self.feed, self.background) =
            Feed::attach_unthreaded(self.map.clone(), self.options.clone()).unwrap();
        let (mut transactions, others) = (self.read(0), self.read(1));
        assert_eq!(transactions.len(), others.len());
        for (versions, others) in transactions.iter_mut().zip(others) {
            versions.extend(others);
            versions.sort();
        }
        transactions
    }
}

/// Writes every key, or in every fifth round removes them.
fn commit(feed: &Feed, round: u8) {
    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table("rows").unwrap();
    for (key, value, _) in versions(round, false) {
        match value.is_empty() {
            true => table.remove(&key).map(drop).unwrap(),
            false => table.insert(&key, &value).map(drop).unwrap(),
        }
    }
    txn.commit().unwrap();
}

fn versions(round: u8, has_old_values: bool) -> Vec<Version> {
    let value = |round| (round % 5 != 0).then(|| vec![round; VALUE_BYTES]);
    let old_value = value(round - 1).filter(|_| has_old_values);
    let version = |key| {
        (
            vec![key],
            value(round).unwrap_or_default(),
            old_value.clone(),
        )
    };
    (0..KEYS_PER_COMMIT).map(version).collect()
}

/// One partition's share of a round, with old values.
fn versions_in(partition: u16, round: u8) -> Vec<Version> {
    let mut versions = versions(round, true);
    versions.retain(|(key, ..)| crate::partition_of(key, PARTITIONS) == partition);
    versions
}

fn after_rounds(rounds: u8, change: impl FnOnce(Options) -> Options) -> Host {
    let host = Host::open(FailingMap::new(0), change);
    for round in 1..=rounds {
        commit(&host.feed, round);
        host.feed.compact().unwrap();
    }
    host
}

#[test]
fn by_default_only_the_newest_versions_take_space() {
    let host = after_rounds(99, |options| options.inline_value_bytes(VALUE_BYTES));
    assert_eq!(host.block_bytes(), 0);
    assert!(host.map.history_bytes() < 2 * usize::from(KEYS_PER_COMMIT) * VALUE_BYTES);
}

#[test]
fn every_version_is_kept_in_its_transaction_with_or_without_the_old_value() {
    for has_old_values in [false, true] {
        let mut host = after_rounds(30, |options| {
            options
                .keep_history(Retention::Bytes(u64::MAX))
                .keep_old_values(has_old_values)
        });
        assert_eq!(
            host.retained(),
            Vec::from_iter((1..=30).map(|round| versions(round, has_old_values)))
        );
    }
}

#[test]
fn an_attach_that_leaves_out_the_history_is_refused_unless_it_asks_to_drop_it() {
    let keep = |options: Options| options.keep_history(Retention::Bytes(u64::MAX));
    let mut host = after_rounds(3, |options| keep(options).keep_old_values(true));
    let plain = Options::new(Config::new().partitions(PARTITIONS));
    let refusal = |options| Feed::attach_unthreaded(host.map.clone(), options).err();
    assert!(matches!(
        refusal(plain.clone()),
        Some(AttachError::KeepsHistory)
    ));
    assert!(matches!(
        refusal(keep(plain)),
        Some(AttachError::KeepsOldValues)
    ));
    assert_eq!(host.retained().len(), 3);

    let Host { map, feed, .. } = host;
    drop(feed);
    drop(Host::open(map.clone(), |options| {
        options.drop_history(true)
    }));
    let mut host = Host::open(map, |options| options);
    host.work_until_idle(Instant::now());
    assert_eq!(host.block_bytes(), 0);
}

#[test]
fn a_limit_in_bytes_keeps_the_latest_whole_transactions() {
    // A round of puts has a little over 3,000 bytes, so the limit falls inside round 96.
    let mut host = after_rounds(99, |options| options.keep_history(Retention::Bytes(10_500)));
    assert_eq!(
        host.retained(),
        Vec::from_iter((96..=99).map(|round| versions(round, false)))
    );
}

#[test]
fn a_limit_in_time_frees_old_versions_with_no_further_write() {
    let hour = Duration::from_secs(3600);
    let mut host = after_rounds(9, |options| options.keep_history(Retention::Time(hour)));
    host.work_until_idle(Instant::now());
    assert_eq!(host.retained().len(), 9);

    let Host { map, feed, .. } = host;
    drop(feed);
    let mut host = Host::open(map, |options| {
        options.keep_history(Retention::Time(Duration::ZERO))
    });
    host.work_until_idle(Instant::now());
    assert_eq!((host.retained().len(), host.block_bytes()), (0, 0));
}

#[test]
fn no_commit_waits_for_all_that_has_expired_to_be_deleted() {
    let host = after_rounds(150, |options| {
        options.keep_history(Retention::Bytes(u64::MAX))
    });
    let (expired_bytes, Host { map, feed, .. }) = (host.block_bytes(), host);
    drop(feed);
    let mut host = Host::open(map, |options| options.keep_history(Retention::Bytes(1)));
    // Only the commits do the compactor's work here, and they get far ahead of it.
    for round in 151..=250 {
        let before = host.block_bytes();
        commit(&host.feed, round);
        let deleted = before.saturating_sub(host.block_bytes());
        assert!(deleted < expired_bytes / 8, "{deleted} of {expired_bytes}");
    }
    host.work_until_idle(Instant::now());
    assert!(host.block_bytes() < expired_bytes / 8);
}

#[test]
fn a_transaction_that_spans_flushes_is_retained_whole_or_not_at_all() {
    for bytes in [1, 2000, 5000, 9000] {
        // A flush now takes only two or three changes.
        let mut host = after_rounds(9, |options| {
            (options.divide_sizes(48)).keep_history(Retention::Bytes(bytes))
        });
        let first = 10 - bytes.div_ceil(3200) as u8;
        let expected = Vec::from_iter((first..=9).map(|round| versions(round, false)));
        assert_eq!(host.retained(), expected, "{bytes} bytes");
        assert!(host.block_bytes() < bytes as usize + 5000);
    }
}

#[test]
fn a_crash_at_any_point_of_compaction_leaves_the_latest_whole_transactions() {
    let mut unfinished_flushes = 0;
    for seed in 0..40 {
        let keep = |options: Options| {
            (options.divide_sizes(4).keep_old_values(true)).keep_history(Retention::Bytes(15_000))
        };
        let host = Host::open(FailingMap::new(seed), keep);
        (1..=9).for_each(|round| commit(&host.feed, round));
        host.feed.compact().unwrap();
        let Host { map, feed, .. } = host;
        drop(feed);
        map.crash();

        let mut host = Host::open(map, keep);
        unfinished_flushes += usize::from(host.has_unfinished_flush());
        let partition = seed as u16 % PARTITIONS;
        let own = Vec::from_iter((1..=9).map(|round| versions_in(partition, round)));
        let read = host.read(partition);
        assert!(read.len() >= 3 && own.ends_with(&read), "seed {seed}");

        let all = Vec::from_iter((1..=9).map(|round| versions(round, true)));
        host.work_until_idle(Instant::now());
        host.feed.compact().unwrap();
        let retained = host.retained();
        assert!(
            retained.len() >= 3 && all.ends_with(&retained),
            "seed {seed}"
        );
        assert!(host.block_bytes() < 30_000, "seed {seed}");
    }
    assert!(unfinished_flushes > 0);
}

#[test]
fn a_reader_that_retention_passes_between_two_chunks_is_told_and_catches_up() {
    // A chunk then has one change, so the reader stops inside a transaction.
    let config = Config::new()
        .partitions(PARTITIONS)
        .memory_budget_bytes(4096);
    let options = (Options::new(config).table("rows").divide_sizes(256))
        .keep_history(Retention::Bytes(20_000))
        .keep_old_values(true);
    let mut host = after_rounds(3, |_| options);
    let request = Request::from_start().partitions([0]).old_values();
    let mut feed = host.feed.engine().subscribe(request).unwrap();
    let (mut received, now) = (Received::default(), Instant::now());
    let mut stepper = host.background.stepper();
    assert!(received.add_next(&mut feed, &mut stepper, now));
    assert!(received.reached > Seqno::ZERO && received.missing.is_empty());
    for round in 4..=14 {
        commit(&host.feed, round);
        host.feed.compact().unwrap();
    }

    // The scan's view has expired by then.
    while received.add_next(&mut feed, &mut stepper, now + Duration::from_secs(3600)) {}
    assert!(matches!(received.missing[..], [(Seqno(1..), _)]));
    let last = versions_in(0, 14);
    assert_eq!(received.transactions.last(), Some(&last));
    let newest = last.into_iter().map(|(key, value, _)| (key, value));
    assert_eq!(received.newest, BTreeMap::from_iter(newest));
    assert!(feed.position(0).unwrap().is_consistent());
}

#[test]
fn reading_one_partition_of_many_reads_only_its_share() {
    let options = Options::new(Config::new().partitions(64))
        .table("rows")
        .keep_history(Retention::Bytes(u64::MAX))
        .keep_old_values(true);
    let mut host = Host::open(FailingMap::new(0), |_| options);
    for round in 0..10 {
        let txn = host.feed.begin_write().unwrap();
        let mut table = txn.open_table("rows").unwrap();
        for key in 0..640_u32 {
            table.insert(&key.to_le_bytes(), &[round; 200]).unwrap();
        }
        txn.commit().unwrap();
    }
    host.feed.compact().unwrap();
    host.work_until_idle(Instant::now());
    let before = host.map.scanned_bytes();
    assert_eq!(host.read(7).len(), 10);
    let scanned = host.map.scanned_bytes() - before;
    assert!(scanned < host.block_bytes() / 32, "{scanned} bytes");
}
