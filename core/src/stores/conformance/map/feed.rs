//! The cases that attach a real feed to the map. After each step, both the map's tables and what
//! a subscriber holds are compared with a model.

use std::collections::BTreeMap;
use std::ops::Range;

use super::faulty::MapFault;
use super::folder::{MapFolder, MapHost, NamedRow, apply};
use crate::change::Op;
use crate::cluster::Role;
use crate::event::{EndReason, Event};
use crate::history::Positions;
use crate::store_api::BoxError;
use crate::stores::conformance::PARTITIONS;
use crate::stores::conformance::changes::filled;
use crate::stores::conformance::contents::{mismatch, same_rows};
use crate::stores::conformance::failure::{Finding, failed};
use crate::stores::conformance::fixture::CaseResult;
use crate::stores::conformance::source::{STUCK_TIMEOUT, config, replicate};
use crate::stores::map::{Feed, Map, Options, WriteBatch, WriteError, WriteTransaction};
use crate::subscription::Request;

/// The one table that is not fed.
const UNFED: &str = "unfed";

type Tables = [&'static str; 2];
type RowsByName = BTreeMap<(String, Vec<u8>), Vec<u8>>;

fn listed(rows: &RowsByName) -> Vec<NamedRow> {
    let rows = rows.clone().into_iter();
    rows.map(|((table, key), value)| (table, key, value))
        .collect()
}

/// Returns the table, key and value of each numbered write. Keys recur, and every fifth deletes.
fn writes(
    tables: Tables,
    numbers: Range<usize>,
) -> impl Iterator<Item = (&'static str, Vec<u8>, Option<Vec<u8>>)> {
    numbers.map(move |number| {
        // Some values are short enough for the history to keep, and some are not.
        let value = (number % 5 != 0).then(|| format!("{number} ").repeat(number % 7));
        (
            tables[number % 2],
            format!("key-{}", number % 53).into(),
            value.map(Vec::from),
        )
    })
}

struct FeedFixture {
    /// This is first, so that it lets go of the map before the folder is removed.
    feed: Feed,
    folder: MapFolder,
    tables: Tables,
    expected: RowsByName,
    /// What a subscriber holds that resumes at each check, and where it has got to.
    held: RowsByName,
    positions: Positions,
}

fn attach(folder: &MapFolder, tables: &[&str], role: Role) -> Result<Feed, Finding> {
    let options = Options::new(config(role));
    let options = tables.iter().copied().fold(options, Options::table);
    Feed::attach(folder.map.clone(), options).map_err(failed)
}

impl FeedFixture {
    fn new(folder: MapFolder, tables: Tables, role: Role) -> Result<Self, Finding> {
        // A replica hears of the second table from its source.
        let feed = attach(
            &folder,
            &tables[..if role == Role::Active { 2 } else { 1 }],
            role,
        )?;
        let (expected, held, positions) = Default::default();
        Ok(Self {
            feed,
            folder,
            tables,
            expected,
            held,
            positions,
        })
    }

    /// Begins a transaction, and makes the numbered writes.
    fn stage(&self, numbers: Range<usize>) -> Result<WriteTransaction<'_>, WriteError> {
        let transaction = self.feed.begin_write()?;
        for (table, key, value) in writes(self.tables, numbers) {
            let mut table = transaction.open_table(table)?;
            match value {
                Some(value) => drop(table.insert(&key, &value)?),
                None => drop(table.remove(&key)?),
            }
        }
        Ok(transaction)
    }

    fn expect(&mut self, numbers: Range<usize>) {
        for (table, key, value) in writes(self.tables, numbers) {
            match value {
                Some(value) => self.expected.insert((table.to_owned(), key), value),
                None => self.expected.remove(&(table.to_owned(), key)),
            };
        }
    }

    fn commit(&mut self, numbers: Range<usize>) -> CaseResult {
        self.expect(numbers.clone());
        self.stage(numbers)
            .and_then(WriteTransaction::commit)
            .map_err(failed)
    }

    fn restart(mut self, host: &mut MapHost<'_>, crashes: bool) -> Result<Self, Finding> {
        drop(self.feed);
        self.folder = host.restart(self.folder, crashes)?;
        self.feed = attach(&self.folder, &self.tables, Role::Active)?;
        Ok(self)
    }

    /// Brings the subscriber up to date. It must never have to roll back.
    fn follow(&mut self) -> Result<(), BoxError> {
        let request = Request::from_positions(self.positions.clone()).until_now();
        let mut subscription = self.feed.engine().subscribe(request)?;
        while let Some(event) = subscription.recv_timeout(STUCK_TIMEOUT)? {
            let batch = match event {
                Event::Batch(batch) => batch,
                Event::End(end) if matches!(end.reason(), EndReason::Reached) => continue,
                other => return Err(format!("a subscriber got {other:?}").into()),
            };
            for change in batch.changes() {
                let table = self.feed.table_name(change.metadata().collection);
                let row = (table.unwrap_or_default(), change.key().to_vec());
                match change.op() {
                    Op::Put => self.held.insert(row, change.value().to_vec()),
                    _ => self.held.remove(&row),
                };
            }
        }
        self.positions = subscription.positions();
        Ok(())
    }

    fn check_rows(&self, when: &str) -> CaseResult {
        same_rows(self.folder.rows()?, listed(&self.expected), |table| {
            format!("{when}, the map's table {table:?}")
        })
    }

    fn check(&mut self, when: &str) -> CaseResult {
        self.check_rows(when)?;
        self.feed.sync().map_err(failed)?;
        self.follow()?;
        let mut fed = listed(&self.expected);
        fed.retain(|row| row.0 != UNFED);
        same_rows(listed(&self.held), fed, |table| {
            format!("{when}, a subscriber's copy of {table:?}")
        })
    }

    /// Checks with a subscriber that starts from nothing.
    fn check_anew(&mut self, when: &str) -> CaseResult {
        (self.held, self.positions) = Default::default();
        self.check(when)
    }
}

pub(super) fn transactions_reach_the_tables_and_the_subscribers(
    host: &mut MapHost<'_>,
) -> CaseResult {
    let mut fixture = FeedFixture::new(host.create()?, ["orders", "users"], Role::Active)?;
    fixture.commit(0..150)?;
    fixture.check("after a commit")?;
    fixture.stage(150..200).map_err(failed)?.abort();
    fixture.check("after an abort")?;

    // A key that is refused leaves the rest of the transaction as it was.
    let (transaction, limits) = (
        fixture.stage(200..250).map_err(failed)?,
        fixture.folder.map.limits(),
    );
    let mut table = transaction.open_table("orders").map_err(failed)?;
    let keys = [vec![], filled(limits.key_bytes + 1)];
    for key in keys.iter().filter(|key| !limits.allows_key(key)) {
        let is_removed = matches!(table.remove(key), Ok(Some(_)));
        if is_removed || table.insert(key, b"").is_ok() || table.get(key).map_err(failed)?.is_some()
        {
            return mismatch(format!("a table took a key of {} bytes", key.len()));
        }
    }
    let unfed = transaction.open_unfed_table(UNFED);
    unfed
        .and_then(|mut table| table.insert(b"key", b"value"))
        .map_err(failed)?;
    transaction.commit().map_err(failed)?;
    fixture.expect(200..250);
    fixture
        .expected
        .insert((UNFED.into(), b"key".into()), b"value".into());
    let mut fixture = fixture.restart(host, true)?;
    fixture.check("after a synced commit and a crash")?;

    fixture.commit(250..300)?;
    fixture.feed.compact().map_err(failed)?;
    fixture.check_anew("after a compaction")?;
    fixture.feed.drop_table("users").map_err(failed)?;
    fixture.expected.retain(|(table, _), _| table != "users");
    fixture.check_anew("after a table was dropped")
}

pub(super) fn existing_rows_are_adopted(host: &mut MapHost<'_>) -> CaseResult {
    let (folder, tables, mut batch) = (host.create()?, ["stock", "prices"], WriteBatch::default());
    for (table, key, value) in writes(tables, 0..150) {
        batch.set_row(table, &key, value.as_deref());
    }
    apply(&folder.map, &batch)?;
    folder.map.sync()?;
    let mut fixture = FeedFixture::new(host.restart(folder, false)?, tables, Role::Active)?;
    fixture.expect(0..150);
    fixture.check("after an attach to tables with rows")?;
    fixture.commit(150..200)?;
    fixture
        .restart(host, false)?
        .check("after a commit to adopted rows, and a reopen")
}

pub(super) fn a_replica_follows_and_rolls_back(host: &mut MapHost<'_>) -> CaseResult {
    let tables = ["accounts", "payments"];
    let mut source = FeedFixture::new(host.create()?, tables, Role::Active)?;
    let mut replica = FeedFixture::new(host.create()?, tables, Role::Replica)?;
    let set_role = |fixture: &FeedFixture, role| {
        let engine = fixture.feed.engine();
        (0..PARTITIONS).try_for_each(|id| engine.set_role(id, role).map_err(failed))
    };
    let catch_up = |source: &FeedFixture, replica: &mut FeedFixture, when| {
        replicate(
            source.feed.engine(),
            replica.feed.engine(),
            PARTITIONS,
            Some(1 << 10),
        )?;
        replica.expected.clone_from(&source.expected);
        replica.check_anew(when)
    };
    source.commit(0..80)?;
    catch_up(&source, &mut replica, "on a replica")?;

    // A failover loses the source's last writes, to old keys and to new ones.
    source.commit(80..130)?;
    set_role(&source, Role::Replica)?;
    set_role(&replica, Role::Active)?;
    replica.commit(130..150)?;
    replica.check("on a promoted replica")?;
    catch_up(&replica, &mut source, "after a rollback")?;
    source
        .restart(host, false)?
        .check_rows("after a rollback and a reopen")
}

pub(super) fn a_feed_outlives_each_failure_of_the_map(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = FeedFixture::new(host.create()?, ["events", "totals"], Role::Active)?;
    fixture.commit(0..100)?;
    let faults = [
        MapFault::Snapshot,
        MapFault::NotCommitted,
        MapFault::InDoubtAndLost,
        MapFault::InDoubtAndCommitted,
        MapFault::Sync,
    ];
    for (start, fault) in (100..).step_by(40).zip(faults) {
        let when = format!("after the injected failure `{fault:?}`");
        // Staging reads the map, so only a snapshot is to fail that early.
        let stage = || fixture.stage(start..start + 20);
        let staged = (fault != MapFault::Snapshot)
            .then(stage)
            .transpose()
            .map_err(failed)?;
        let commit = || staged.map_or_else(stage, Ok)?.commit();
        if fixture.folder.map.failing(fault, commit).is_ok() {
            return mismatch(format!("{when}, the commit succeeded"));
        }
        if matches!(fault, MapFault::InDoubtAndCommitted | MapFault::Sync) {
            fixture.expect(start..start + 20);
        }
        if fault == MapFault::Sync {
            // That has fenced the partitions, so the host starts again.
            fixture.folder.map.sync()?;
            fixture = fixture.restart(host, false)?;
        }
        for id in 0..PARTITIONS {
            let partition = fixture.feed.engine().partition(id).map_err(failed)?;
            partition.wait_for_recovery(STUCK_TIMEOUT).map_err(failed)?;
        }
        fixture.check(&when)?;
        fixture.commit(start + 20..start + 40)?;
        fixture.check(&format!("{when} and another commit"))?;
    }
    fixture.check_anew("after all the failures")
}
