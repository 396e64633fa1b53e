//! Hosts under `stores::loom`, through its public API alone: a right one of each kind, and mistakes
//! that the check must catch and name.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use seqfeed_loom::stores::loom::{
    CommitRule, MapHost, RaceCheck, RaceFailure, StoreHost, step, sync,
};
use seqfeed_loom::stores::map::{ApplyError, Map, MapSnapshot, RowVisitor, WriteBatch};
use seqfeed_loom::{
    BoxError, Chunk, Durability, Edit, Partition, PartitionId, Scanned, Seqno, Store, Update, View,
    Writer,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mistake {
    PublishesBeforeCommit,
    UnlocksBeforePublish,
    TakesSyncPointAfterSync,
    PublishesBeforeSync,
    NeverMarksDurable,
    StoresAnotherValue,
    WriterTakesAnotherLock,
    LocksInTwoOrders,
    HoldsStdLock,
    Panics,
}

/// Each key and value, by seqno.
#[derive(Clone, Default)]
struct Rows(BTreeMap<Seqno, (Vec<u8>, Vec<u8>)>);

impl View for Rows {
    fn high_seqno(&self) -> Seqno {
        self.0.keys().last().copied().unwrap_or_default()
    }

    fn purge_seqno(&self) -> Seqno {
        Seqno::ZERO
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        for (&seqno, (key, value)) in self.0.range((Excluded(after), Unbounded)) {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(Edit::put(key, value).at(seqno));
        }
        Ok(Scanned::All)
    }
}

/// Only the locks of the commit path are loom's. The rest stands for a database that loom cannot see.
#[derive(Default)]
struct Database {
    write_lock: sync::Mutex<()>,
    second_lock: sync::Mutex<()>,
    std_lock: Mutex<()>,
    rows: Mutex<Rows>,
    synced: Mutex<Seqno>,
    mistake: Option<Mistake>,
}

impl Database {
    fn makes(&self, mistake: Mistake) -> bool {
        self.mistake == Some(mistake)
    }

    /// It calls no `step`, since the check must catch a publish before this without that help.
    fn write_row(&self, seqno: Seqno, key: &[u8], value: &[u8]) {
        let value = &value[usize::from(self.makes(Mistake::StoresAnotherValue))..];
        let rows = &mut self.rows.lock().unwrap().0;
        rows.retain(|_, (old, _)| old != key);
        rows.insert(seqno, (key.to_vec(), value.to_vec()));
    }
}

impl Store for Database {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(Vec::new())
    }

    fn save_state(&self, _: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        step("syncs the files");
        *self.synced.lock().unwrap() = self.rows.lock().unwrap().high_seqno();
        Ok(())
    }

    fn view(&self, _: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(self.rows.lock().unwrap().clone()))
    }

    fn purge(&self, _: PartitionId, _: Seqno) -> Result<Seqno, BoxError> {
        Ok(Seqno::ZERO)
    }

    fn clear(&self, _: PartitionId) -> Result<(), BoxError> {
        *self.rows.lock().unwrap() = Rows::default();
        Ok(())
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        let locks = match self.mistake {
            Some(Mistake::WriterTakesAnotherLock) => vec![&self.second_lock],
            Some(Mistake::LocksInTwoOrders) => vec![&self.second_lock, &self.write_lock],
            _ => vec![&self.write_lock],
        };
        let _held = locks.into_iter().map(|lock| lock.lock().unwrap()).collect();
        Ok(Box::new(LockOnly { _held }))
    }
}

/// The check takes the writer for its lock, and writes nothing through it.
struct LockOnly<'a> {
    _held: Vec<sync::MutexGuard<'a, ()>>,
}

impl Writer for LockOnly<'_> {
    fn commit(&mut self, _: &[Update<'_>]) -> Result<(), BoxError> {
        Err("this store has no replicas".into())
    }

    fn rewind(&mut self, _: PartitionId, _: Seqno) -> Result<(), BoxError> {
        Err("this store has no replicas".into())
    }
}

struct OwnStore(Arc<Database>);

impl StoreHost for OwnStore {
    fn store(&self) -> Arc<dyn Store> {
        self.0.clone()
    }

    fn commit(
        &self,
        partition: &Partition,
        key: &[u8],
        value: &[u8],
        durability: Durability,
    ) -> Result<(), BoxError> {
        let database = &*self.0;
        let _std = (database.makes(Mistake::HoldsStdLock)).then(|| database.std_lock.lock());
        let mut lock = Some(database.write_lock.lock().unwrap());
        let mut transaction = partition.begin()?;
        let seqno = transaction.put(key, value)?;
        // This deadlocks inside a transaction, whose drop calls loom.
        let _second =
            (database.makes(Mistake::LocksInTwoOrders)).then(|| database.second_lock.lock());
        if database.makes(Mistake::PublishesBeforeCommit) {
            transaction.publish(Durability::Buffered);
            database.write_row(seqno, key, value);
            return Ok(());
        }
        database.write_row(seqno, key, value);
        assert!(
            !database.makes(Mistake::Panics) || seqno < Seqno(2),
            "no room"
        );
        if database.makes(Mistake::PublishesBeforeSync) {
            transaction.publish(Durability::Synced);
            return database.sync();
        }
        if durability == Durability::Synced {
            database.sync()?;
        }
        lock.take_if(|_| database.makes(Mistake::UnlocksBeforePublish));
        transaction.publish(durability);
        Ok(())
    }

    fn sync(&self, partition: &Partition) -> Result<(), BoxError> {
        let is_late = self.0.makes(Mistake::TakesSyncPointAfterSync);
        let point = (!is_late).then(|| partition.sync_point());
        self.0.sync()?;
        if !self.0.makes(Mistake::NeverMarksDurable) {
            (point.unwrap_or_else(|| partition.sync_point())).mark_durable();
        }
        Ok(())
    }

    fn synced_seqno(&self) -> Seqno {
        *self.0.synced.lock().unwrap()
    }
}

fn check_store(check: RaceCheck, mistake: Option<Mistake>) -> Result<u64, RaceFailure> {
    check.store(move || {
        Ok(OwnStore(Arc::new(Database {
            mistake,
            ..Database::default()
        })))
    })
}

/// Returns the text of the failure.
fn assert_breaks(outcome: Result<u64, RaceFailure>, rule: CommitRule) -> String {
    let failure = outcome.expect_err("the mistake went unnoticed");
    println!("{failure}");
    assert_eq!(failure.rule, rule);
    failure.to_string()
}

/// Asserts the rule that `mistake` breaks, and that the failure has `phrases` in this order.
fn assert_caught(mistake: Mistake, rule: CommitRule, phrases: &[&str]) {
    let text = assert_breaks(check_store(quick(), Some(mistake)), rule);
    let rest = (phrases.iter()).try_fold(&*text, |rest, phrase| Some(rest.split_once(phrase)?.1));
    assert!(rest.is_some(), "the failure lacks {phrases:?}");
}

/// Every mistake here shows with one preemption. The timeout leaves room for a busy machine.
fn quick() -> RaceCheck {
    (RaceCheck::new().preemptions(1)).schedule_timeout(Duration::from_secs(600))
}

#[test]
fn a_right_store_host_passes() {
    println!("{} schedules", check_store(quick(), None).unwrap());
}

#[test]
fn publishing_before_the_commit_is_caught() {
    let phrases = [
        "`publish` for seqno 3",
        "opens a view, which ends at seqno 2",
    ];
    let rule = CommitRule::CommitBeforePublish;
    assert_caught(Mistake::PublishesBeforeCommit, rule, &phrases);
}

#[test]
fn unlocking_before_publish_is_caught() {
    let phrases = ["two commits", "calls `begin`", "calls `begin`"];
    assert_caught(
        Mistake::UnlocksBeforePublish,
        CommitRule::HoldTheLock,
        &phrases,
    );
}

#[test]
fn taking_the_sync_point_after_the_sync_is_caught() {
    let phrases = [
        "syncs the files",
        "`publish` for seqno 2",
        "sync point at seqno 2",
    ];
    let rule = CommitRule::SyncBeforeDurable;
    assert_caught(Mistake::TakesSyncPointAfterSync, rule, &phrases);
}

#[test]
fn publishing_as_synced_before_the_sync_is_caught() {
    let phrases = ["`publish` for seqno 3 as Synced", "gets seqno 3"];
    let rule = CommitRule::SyncBeforeDurable;
    assert_caught(Mistake::PublishesBeforeSync, rule, &phrases);
}

#[test]
fn a_sync_that_is_not_reported_is_caught() {
    let rule = CommitRule::ReportEverything;
    assert_caught(Mistake::NeverMarksDurable, rule, &["never got"]);
}

#[test]
fn a_store_that_differs_from_its_feed_is_caught() {
    let rule = CommitRule::FixedView;
    assert_caught(Mistake::StoresAnotherValue, rule, &["but the store has"]);
}

#[test]
fn a_writer_with_another_lock_is_caught() {
    let rule = CommitRule::HoldTheLock;
    assert_caught(Mistake::WriterTakesAnotherLock, rule, &["`Store::writer`"]);
}

#[test]
fn a_deadlock_is_reported() {
    let phrases = ["the engine's own write"];
    assert_caught(Mistake::LocksInTwoOrders, CommitRule::NoDeadlock, &phrases);
}

#[test]
fn a_panic_is_reported() {
    let phrases = ["no room", "host.rs"];
    assert_caught(Mistake::Panics, CommitRule::NoFailure, &phrases);
}

#[test]
fn a_lock_that_loom_does_not_know_is_reported() {
    let check = quick().schedule_timeout(Duration::from_millis(500));
    let outcome = check_store(check, Some(Mistake::HoldsStdLock));
    assert_breaks(outcome, CommitRule::LoomLocks);
}

type Tables = BTreeMap<(String, Vec<u8>), Vec<u8>>;

/// Like a real database, it is opened once, knows nothing of loom, needs more stack than loom gives,
/// and holds its lock while it calls a visitor.
#[derive(Default)]
struct SharedMap {
    tables: Mutex<Tables>,
    has_no_snapshots: bool,
}

struct Snapshot<'a> {
    map: &'a SharedMap,
    copy: Option<Tables>,
}

impl Map for SharedMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        let copy = (!self.has_no_snapshots).then(|| self.tables.lock().unwrap().clone());
        Ok(Box::new(Snapshot { map: self, copy }))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        std::hint::black_box(&mut [const { std::mem::MaybeUninit::<u8>::uninit() }; 40 << 10]);
        let mut tables = self.tables.lock().unwrap();
        for (table, writes) in batch.tables() {
            for (key, value) in writes {
                let key = (table.to_owned(), key.to_vec());
                match value {
                    Some(value) => tables.insert(key, value.to_vec()),
                    None => tables.remove(&key),
                };
            }
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Err("the check must not wait for a disk".into())
    }
}

impl MapSnapshot for Snapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        self.last(table, key, &[key, &[0]].concat(), &mut |_, value| {
            visit(value)
        })
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let live = self.map.tables.lock().unwrap();
        let from = (Included((table.to_owned(), start.to_vec())), Unbounded);
        let _ = (self.copy.as_ref().unwrap_or(&live).range(from))
            .take_while(|((name, key), _)| name == table && end.is_none_or(|end| **key < *end))
            .try_for_each(|((_, key), value)| visit(key, value));
        Ok(())
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        let mut last = None;
        self.scan(table, start, Some(end), &mut |key, value| {
            last = Some((key.to_vec(), value.to_vec()));
            ControlFlow::Continue(())
        })?;
        last.inspect(|(key, value)| visit(key, value));
        Ok(())
    }
}

struct OwnMap(Arc<SharedMap>);

impl MapHost for OwnMap {
    const TABLE: &str = "rows";

    fn map(&self) -> Arc<dyn Map> {
        self.0.clone()
    }
}

fn check_map(map: &Arc<SharedMap>) -> Result<u64, RaceFailure> {
    let map = Arc::clone(map);
    quick().map(move || Ok(OwnMap(Arc::clone(&map))))
}

#[test]
fn a_right_map_host_passes_and_is_left_empty() {
    let map = Arc::default();
    println!("{} schedules", check_map(&map).unwrap());
    assert_eq!(
        Arc::into_inner(map).unwrap().tables.into_inner().unwrap(),
        Tables::new()
    );
}

#[test]
fn a_map_without_snapshots_is_caught() {
    let map = Arc::new(SharedMap {
        has_no_snapshots: true,
        ..SharedMap::default()
    });
    assert_breaks(check_map(&map), CommitRule::FixedView);
}

#[test]
fn a_map_with_rows_is_refused_and_keeps_them() {
    let rows = Tables::from([(("rows".to_owned(), b"a".to_vec()), b"mine".to_vec())]);
    let map = Arc::new(SharedMap::default());
    map.tables.lock().unwrap().clone_from(&rows);
    assert!(assert_breaks(check_map(&map), CommitRule::NoFailure).contains("must be empty"));
    assert_eq!(*map.tables.lock().unwrap(), rows);
}
