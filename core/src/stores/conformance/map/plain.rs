//! The cases that call a map's own methods, with no feed, and compare it with a model.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::panic::resume_unwind;
use std::sync::mpsc;
use std::time::Duration;

use super::folder::{MapFolder, MapHost, NamedRow, apply, rows_of};
use crate::store_api::BoxError;
use crate::stores::conformance::changes::{Excerpt, filled};
use crate::stores::conformance::contents::{mismatch, same_rows};
use crate::stores::conformance::failure::Finding;
use crate::stores::conformance::fixture::{CaseResult, ROUNDS};
use crate::stores::map::{HISTORY_TABLE, Map, MapSnapshot, WriteBatch};
use crate::sync::thread;

/// One name starts with another, which a map that puts the name before each key can get wrong.
const TABLES: [&str; 4] = ["one", "one-2", "other", HISTORY_TABLE];

/// A row of the history has a checksum of 4 bytes after this.
const LONGEST_HISTORY_BODY_BYTES: usize = (21 << 20) - 4;

/// How long a write of one row may take before it is taken to be waiting for a snapshot.
const WRITE_TIMEOUT: Duration = Duration::from_secs(20);

/// What each key that has ever been written should hold.
#[derive(Clone, Default)]
struct ExpectedRows(BTreeMap<(String, Vec<u8>), Option<Vec<u8>>>);

impl ExpectedRows {
    fn add(&mut self, batch: &WriteBatch) {
        for (table, writes) in batch.tables() {
            let row = |(key, value): (&[u8], Option<&[u8]>)| {
                ((table.to_owned(), key.to_vec()), value.map(<[u8]>::to_vec))
            };
            self.0.extend(writes.map(row));
        }
    }

    fn rows(&self) -> Vec<NamedRow> {
        let rows = self.0.clone().into_iter();
        rows.filter_map(|((table, key), value)| Some((table, key, value?)))
            .collect()
    }

    /// Reads `snapshot` with `scan` and with `get`.
    fn check(&self, snapshot: &dyn MapSnapshot, when: &str) -> CaseResult {
        same_rows(rows_of(snapshot, TABLES)?, self.rows(), |table| {
            format!("{when}, a `scan` of {table:?}")
        })?;
        let mut seen = Vec::new();
        for (table, key) in self.0.keys() {
            snapshot.get(table, key, &mut |value| {
                seen.push((table.clone(), key.clone(), value.to_vec()));
            })?;
        }
        same_rows(seen, self.rows(), |table| {
            format!("{when}, `get` finds that {table:?}")
        })
    }
}

struct MapFixture {
    folder: MapFolder,
    expected: ExpectedRows,
}

impl MapFixture {
    fn new(host: &mut MapHost<'_>) -> Result<Self, BoxError> {
        let (folder, expected) = (host.create()?, ExpectedRows::default());
        Ok(Self { folder, expected })
    }

    fn apply(&mut self, batch: &WriteBatch) -> Result<(), BoxError> {
        self.expected.add(batch);
        apply(&self.folder.map, batch)
    }

    fn check(&self, when: &str) -> CaseResult {
        self.expected.check(&*self.folder.map.snapshot()?, when)
    }
}

/// Returns a batch that changes every table. It puts one key, replaces one, and deletes the key
/// that an earlier round has put, so the rows tell which round was the last.
fn round(number: u64) -> WriteBatch {
    let mut batch = WriteBatch::of_history(number.to_string().into());
    for table in &TABLES[..3] {
        let value = format!("{table}, round {number}");
        batch.set_row(table, b"-2key", Some(value.as_bytes()));
        batch.set_row(table, &[b'k', number as u8 + 2], Some(value.as_bytes()));
        batch.set_row(table, &[b'k', number as u8], None);
    }
    batch
}

/// Fails unless `snapshot` has exactly the rounds up to some number, which is at least `first`.
fn check_some_round(snapshot: &dyn MapSnapshot, first: u64, when: &str) -> CaseResult {
    let mut newest = first;
    for (_, key, _) in rows_of(snapshot, ["one"])? {
        if let [b'k', number] = key[..] {
            newest = newest.max(u64::from(number).saturating_sub(2).min(ROUNDS));
        }
    }
    let mut expected = ExpectedRows::default();
    (0..=newest).for_each(|number| expected.add(&round(number)));
    expected.check(snapshot, &format!("{when}, with round {newest} due"))
}

pub(super) fn rows_are_put_replaced_and_deleted(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    fixture
        .expected
        .0
        .insert(("missing".into(), b"key".into()), None);
    fixture.check("before any table exists")?;
    fixture.apply(&WriteBatch::of_tables(&["one"], &[]))?;
    fixture.check("after a batch that only creates a table")?;
    for number in 0..4 {
        fixture.apply(&round(number))?;
        fixture.check("after a batch of puts and deletes")?;
    }
    Ok(())
}

pub(super) fn ranges_keep_to_their_bounds(host: &mut MapHost<'_>) -> CaseResult {
    // These are in order. They sort differently as signed bytes, by length, and as C strings.
    let bounds: [&[u8]; 12] = [
        b"",
        b"\0",
        b"a",
        b"a\0",
        b"a\0\x01",
        b"ab",
        b"b",
        b"c",
        b"\x7f",
        b"\x80",
        b"\xff\xff",
        b"\xff\xff\xff",
    ];
    let keys = [9, 3, 10, 2, 6, 4, 8, 5].map(|index| bounds[index]);
    let (mut fixture, mut batch) = (MapFixture::new(host)?, WriteBatch::default());
    for key in keys {
        for table in &TABLES[..3] {
            batch.set_row(table, key, Some(&[table.as_bytes(), key].concat()));
        }
    }
    fixture.apply(&batch)?;
    let snapshot = fixture.folder.map.snapshot()?;
    for table in ["one", "one-2", "missing"] {
        let rows = fixture
            .expected
            .rows()
            .into_iter()
            .filter(|row| row.0 == table);
        let rows = Vec::from_iter(rows.map(|(_, key, value)| (key, value)));
        for (index, start) in bounds.into_iter().enumerate() {
            let ends = bounds[index.max(1)..].iter().copied().map(Some);
            for end in ends.chain([None]) {
                let is_inside = |key: &[u8]| start <= key && end.is_none_or(|end| key < end);
                let inside = Vec::from_iter(rows.iter().filter(|row| is_inside(&row.0)).cloned());
                check_range(&*snapshot, table, (start, end), &inside)?;
            }
        }
    }
    Ok(())
}

fn check_range(
    snapshot: &dyn MapSnapshot,
    table: &str,
    (start, end): (&[u8], Option<&[u8]>),
    inside: &[(Vec<u8>, Vec<u8>)],
) -> CaseResult {
    let compare = |call: &str, read: Result<(), BoxError>, seen: &[_], wanted: &[_]| {
        let show = |rows: &[(Vec<u8>, Vec<u8>)]| {
            let rows = rows
                .iter()
                .map(|(key, value)| format!("{} = {}", Excerpt(key), Excerpt(value)));
            Vec::from_iter(rows).join(", ")
        };
        let outcome = match read {
            Ok(()) if seen == wanted => return Ok(()),
            Ok(()) => format!("shows [{}], not [{}]", show(seen), show(wanted)),
            Err(cause) => format!("fails: {cause}"),
        };
        let (start, end) = (
            Excerpt(start),
            end.map_or("the end".into(), |end| Excerpt(end).to_string()),
        );
        mismatch(format!(
            "in {table:?} from {start} up to {end}, {call} {outcome}"
        ))
    };
    for (call, most) in [
        ("`scan`", usize::MAX),
        ("a `scan` that is stopped at once", 1),
    ] {
        let mut seen = Vec::new();
        let read = snapshot.scan(table, start, end, &mut |key, value| {
            seen.push((key.to_vec(), value.to_vec()));
            match seen.len() < most {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        });
        compare(call, read, &seen, &inside[..inside.len().min(most)])?;
    }
    let (Some(end), mut seen) = (end, Vec::new()) else {
        return Ok(());
    };
    let read = snapshot.last(table, start, end, &mut |key, value| {
        seen.push((key.to_vec(), value.to_vec()));
    });
    compare(
        "`last`",
        read,
        &seen,
        &inside[inside.len().saturating_sub(1)..],
    )
}

pub(super) fn keys_and_values_reach_their_limits(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    let limits = fixture.folder.map.limits();
    let (longest_key, longest_value) = (filled(limits.key_bytes), filled(limits.value_bytes));
    let rows: [(&[u8], &[u8], _); 4] = [
        (b"key", b"", "an empty value"),
        (
            b"",
            b"value",
            "the empty key, which `Limits::no_empty_key` would rule out",
        ),
        (
            &longest_key,
            b"value",
            "the longest key that `limits` allows",
        ),
        (
            b"key",
            &longest_value,
            "the longest value that `limits` allows",
        ),
    ];
    let mut check = |batch: &WriteBatch, what: &str| {
        let applied = fixture.apply(batch);
        applied.or_else(|cause| mismatch(format!("with {what}, the map fails at {cause}")))?;
        fixture.check(&format!("with {what}"))
    };
    for (key, value, what) in rows.into_iter().filter(|row| limits.allows_key(row.0)) {
        for value in [Some(value), None] {
            let mut batch = WriteBatch::default();
            batch.set_row("one", key, value);
            check(&batch, what)?;
        }
    }
    let history = WriteBatch::of_history(filled(LONGEST_HISTORY_BODY_BYTES));
    check(&history, "a value of 21 MiB in the history's table")?;
    // A scan goes on after a key by adding a byte to it.
    let after_longest = [&longest_key[..], &[0]].concat();
    check_range(
        &*fixture.folder.map.snapshot()?,
        "one",
        (&after_longest, None),
        &[],
    )
}

/// This comes before the cases that write under a snapshot on one thread, which would never end.
pub(super) fn a_write_does_not_wait_for_a_snapshot(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    fixture.apply(&round(0))?;
    let (map, (writing, has_written)) = (&fixture.folder.map, mpsc::channel::<()>());
    thread::scope(|scope| {
        let snapshot = map.snapshot()?;
        let writer = spawn(scope, move || {
            let _writing = writing;
            Ok(apply(map, &round(1))?)
        })?;
        let waited = has_written.recv_timeout(WRITE_TIMEOUT);
        drop(snapshot);
        join(writer)?;
        match waited {
            Err(mpsc::RecvTimeoutError::Timeout) => mismatch("`apply` waits for an open snapshot"),
            _ => Ok(()),
        }
    })
}

pub(super) fn snapshots_ignore_later_batches(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    let (map, mut snapshots) = (fixture.folder.map.clone(), Vec::new());
    // The first snapshot is older than the tables. None is read before the last batch.
    for number in 0..4 {
        let opened = map.snapshot();
        let opened = opened.or_else(|cause| {
            mismatch(format!(
                "with {number} open on this thread, `snapshot` fails: {cause}"
            ))
        })?;
        snapshots.push((opened, fixture.expected.clone()));
        fixture.apply(&round(number))?;
    }
    map.sync()?;
    fixture.check("while older snapshots are open")?;
    for (snapshot, mut expected) in snapshots {
        for row in fixture.expected.0.keys() {
            expected.0.entry(row.clone()).or_default();
        }
        expected.check(&*snapshot, "in a snapshot from before some batches")?;
    }
    Ok(())
}

pub(super) fn a_visitor_may_read(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    fixture.apply(&round(0))?;
    let (snapshot, mut seen, mut results) =
        (fixture.folder.map.snapshot()?, Vec::new(), Vec::new());
    let mut read = |when| results.push(fixture.expected.check(&*snapshot, when));
    snapshot.get("one", b"-2key", &mut |_| {
        read("inside the visitor of `get`")
    })?;
    snapshot.last("one", b"-", b"z", &mut |_, _| {
        read("inside the visitor of `last`")
    })?;
    snapshot.scan("one", &[], None, &mut |key, value| {
        read("inside the visitor of `scan`");
        seen.push(("one".to_owned(), key.to_vec(), value.to_vec()));
        // A map whose scans share a cursor might otherwise go round for ever.
        match seen.len() < 10 {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        }
    })?;
    results.into_iter().collect::<CaseResult>()?;
    let mut expected = fixture.expected.rows();
    expected.retain(|row| row.0 == "one");
    same_rows(seen, expected, |_| "a `scan` whose visitor reads".into())
}

type CaseThread<'scope> = std::thread::ScopedJoinHandle<'scope, CaseResult>;

fn spawn<'scope>(
    scope: &'scope std::thread::Scope<'scope, '_>,
    work: impl FnOnce() -> CaseResult + Send + 'scope,
) -> Result<CaseThread<'scope>, Finding> {
    Ok(thread::Builder::new()
        .spawn_scoped(scope, work)
        .map_err(BoxError::from)?)
}

fn join(thread: CaseThread<'_>) -> CaseResult {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

pub(super) fn other_threads_see_whole_batches(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    fixture.apply(&round(0))?;
    let (map, (writing, is_over)) = (fixture.folder.map.clone(), mpsc::channel::<()>());
    let map = &map;
    thread::scope(|scope| {
        let reader = spawn(scope, move || {
            loop {
                let is_last = is_over.try_recv() == Err(mpsc::TryRecvError::Disconnected);
                let first = if is_last { ROUNDS } else { 0 };
                check_some_round(&*map.snapshot()?, first, "on another thread")?;
                if is_last {
                    return Ok(());
                }
            }
        })?;
        // A feed saves its state, and syncs, while another thread commits.
        let second_writer = spawn(scope, || {
            for number in 0..4 {
                let mut batch = WriteBatch::default();
                batch.set_row("second", &[number], Some(b""));
                apply(map, &batch)?;
                map.sync()?;
            }
            Ok(())
        })?;
        let written = (1..=ROUNDS).try_for_each(|number| fixture.apply(&round(number)));
        drop(writing);
        let (read, written_too) = (join(reader), join(second_writer));
        written.map_err(Finding::from).and(written_too).and(read)
    })?;
    let second = (0..4).map(|number| ("second".to_owned(), vec![number], vec![]));
    same_rows(
        rows_of(&*map.snapshot()?, ["second"])?,
        second.collect(),
        |table| format!("after two threads wrote at once, {table:?}"),
    )
}

/// A replica's source may send any of these, so each must work or be refused.
pub(super) fn odd_names_are_kept_apart_or_refused(host: &mut MapHost<'_>) -> CaseResult {
    let (fixture, longest) = (MapFixture::new(host)?, "a".repeat(251));
    let (map, mut batch) = (&fixture.folder.map, WriteBatch::default());
    let mut names = vec!["A", "a", "a\0b", "a b", "a/b", "a:b", &longest, "é"];
    names.retain(|name| map.check_table(name).is_ok());
    let row = |name: &&str| (name.to_string(), b"b".to_vec(), name.as_bytes().to_vec());
    let rows = Vec::from_iter(names.iter().map(row));
    (rows.iter()).for_each(|(table, key, value)| batch.set_row(table, key, Some(value)));
    apply(map, &batch).map_err(|cause| {
        BoxError::from(format!(
            "`check_table` has allowed these names, but {cause}"
        ))
    })?;
    same_rows(rows_of(&*map.snapshot()?, names)?, rows, |table| {
        format!("with a name that `check_table` allows, a `scan` of {table:?}")
    })
}

pub(super) fn an_emptied_table_is_deleted_and_free(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    let map = fixture.folder.map.clone();
    let check_free = |wanted: bool, what| match map.is_free("one")? == wanted {
        true => Ok(()),
        false => mismatch(format!("`is_free` is {} for a table that {what}", !wanted)),
    };
    check_free(true, "does not exist")?;
    fixture.apply(&round(0))?;
    check_free(false, "has rows")?;
    let (earlier, expected) = (map.snapshot()?, fixture.expected.clone());
    let mut batch = WriteBatch::default();
    for (_, key, _) in rows_of(&*earlier, ["one"])? {
        batch.set_row("one", &key, None);
    }
    fixture.apply(&batch)?;
    // A drop that has been cut short deletes the table again.
    for _ in 0..2 {
        map.delete_table("one")?;
        fixture.check("after `delete_table`")?;
    }
    check_free(true, "has been deleted")?;
    expected.check(&*earlier, "in a snapshot from before `delete_table`")?;
    fixture.apply(&round(1))?;
    fixture.check("after a deleted table was written to again")
}

pub(super) fn a_table_is_renamed_if_the_map_offers_it(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    let map = fixture.folder.map.clone();
    if !map.can_rename_tables() {
        return Ok(());
    }
    let mut batch = WriteBatch::of_tables(&["other"], &[]);
    batch.set_row("one", b"kept", Some(b"old"));
    batch.set_row("one", b"replaced", Some(b"old"));
    fixture.apply(&batch)?;
    let (earlier, expected) = (map.snapshot()?, fixture.expected.clone());
    // The first new name has an empty table, and the second has none.
    for (old, new) in [("one", "other"), ("other", "one-2")] {
        for (_, key, value) in fixture.expected.rows() {
            fixture.expected.0.insert((old.into(), key.clone()), None);
            fixture.expected.0.insert((new.into(), key), Some(value));
        }
        let mut batch = WriteBatch::of_tables(&[], &[(old, new)]);
        batch.set_row(new, b"replaced", Some(new.as_bytes()));
        fixture.apply(&batch)?;
        fixture.check(&format!("after {old:?} was renamed to {new:?}"))?;
    }
    expected.check(&*earlier, "in a snapshot from before a rename")
}

pub(super) fn a_reopened_map_is_the_same(host: &mut MapHost<'_>) -> CaseResult {
    let mut fixture = MapFixture::new(host)?;
    for number in 0..3 {
        fixture.apply(&round(number))?;
        fixture.folder.map.sync()?;
        fixture.folder = host.restart(fixture.folder, false)?;
        fixture.check("after a sync and a reopen")?;
    }
    Ok(())
}

pub(super) fn a_crash_keeps_what_was_synced(host: &mut MapHost<'_>) -> CaseResult {
    let folder = host.create()?;
    for number in 0..10 {
        apply(&folder.map, &round(number))?;
        if number == 4 {
            folder.map.sync()?;
        }
    }
    let folder = host.restart(folder, true)?;
    check_some_round(
        &*folder.map.snapshot()?,
        4,
        "after a sync in round 4 and a crash",
    )
}
