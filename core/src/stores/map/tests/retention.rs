//! What the journal keeps of a host's transactions, and how much space the history takes.

use std::time::{Duration, Instant};

use super::failing_map::FailingMap;
use crate::engine::{Background, Config};
use crate::stores::map::entry::StoredValue;
use crate::stores::map::journal::{self, JournalItem};
use crate::stores::map::manifest::HistoryManifest;
use crate::stores::map::rows::{GO_ON, RowReader};
use crate::stores::map::{Feed, Map, Options, Retention};

const PARTITIONS: u16 = 2;
const KEYS_PER_COMMIT: u8 = 10;
const VALUE_BYTES: usize = 300;

/// A key, its new value, and the one that this replaced.
type Version = (Vec<u8>, Vec<u8>, Option<Vec<u8>>);

struct Host {
    map: FailingMap,
    feed: Feed,
    background: Background,
}

impl Host {
    /// The sizes are so small that each commit takes several journal rows.
    fn open(map: FailingMap, change: impl FnOnce(Options) -> Options) -> Self {
        let options = Options::new(Config::new().partitions(PARTITIONS))
            .table("rows")
            .divide_sizes(256);
        let (feed, background) = Feed::attach_unthreaded(map.clone(), change(options)).unwrap();
        Self {
            map,
            feed,
            background,
        }
    }

    /// Writes every key, or in every fifth round removes them.
    fn commit(&self, round: u8) {
        let txn = self.feed.begin_write().unwrap();
        let mut table = txn.open_table("rows").unwrap();
        for (key, value, _) in versions(round, false) {
            match value.is_empty() {
                true => table.remove(&key).map(drop).unwrap(),
                false => table.insert(&key, &value).map(drop).unwrap(),
            }
        }
        txn.commit().unwrap();
    }

    fn work_until_idle(&mut self, now: Instant) {
        let mut stepper = self.background.stepper();
        while stepper.step(now) {}
    }

    /// The transactions in the journal, oldest first.
    fn retained(&self) -> Vec<Vec<Version>> {
        let snapshot = self.map.snapshot().unwrap();
        let (reader, mut transactions) = (RowReader(&*snapshot), vec![Vec::new()]);
        let rows = HistoryManifest::read(reader).unwrap().first_kept
            ..journal::last_key(reader).unwrap().number() + 1;
        let scanned = journal::scan(reader, rows, |_, row| {
            row.for_each(PARTITIONS, |_, item| {
                if let JournalItem::Change(entry, old_value) = item {
                    let StoredValue::Inline(value) = entry.value else {
                        panic!("a retained version has no value of its own");
                    };
                    let version = (
                        entry.key.to_vec(),
                        value.to_vec(),
                        old_value.map(<[u8]>::to_vec),
                    );
                    transactions.last_mut().unwrap().push(version);
                }
            })?;
            transactions.extend(row.ends_transaction.then(Vec::new));
            GO_ON
        });
        scanned.unwrap();
        transactions.retain(|versions| !versions.is_empty());
        transactions
    }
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

fn after_rounds(rounds: u8, change: impl FnOnce(Options) -> Options) -> Host {
    let host = Host::open(FailingMap::new(0), change);
    (1..=rounds).for_each(|round| host.commit(round));
    host.feed.compact().unwrap();
    host
}

#[test]
fn by_default_only_the_newest_versions_take_space() {
    let host = after_rounds(99, |options| options.inline_value_bytes(VALUE_BYTES));
    assert_eq!(host.retained(), Vec::<Vec<Version>>::new());
    assert!(host.map.history_bytes() < 2 * usize::from(KEYS_PER_COMMIT) * VALUE_BYTES);
}

#[test]
fn every_version_is_kept_in_its_transaction_with_or_without_the_old_value() {
    for has_old_values in [false, true] {
        let host = after_rounds(30, |options| {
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
fn a_limit_in_bytes_keeps_the_latest_whole_transactions() {
    // A round of puts has a little over 3,000 bytes, so the limit falls inside round 96.
    let host = after_rounds(99, |options| options.keep_history(Retention::Bytes(10_500)));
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
    assert_eq!(host.retained().len(), 0);
}
