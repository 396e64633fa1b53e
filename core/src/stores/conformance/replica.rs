//! The conformance cases for a store's `Writer`: updates, records, dropped collections and rewinds.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::changes::{OwnedChange, churn, delete, key, put, update};
use super::contents::{Contents, mismatch};
use super::failure::Finding;
use super::fixture::{CaseResult, Fixture};
use super::harness::Harness;
use super::source::{STUCK_TIMEOUT, partition_at};
use crate::change::{CollectionChange, Seqno};
use crate::store_api::{BoxError, Store, StoreError, Update, call_host};
use crate::sync::{Arc, thread};

/// The record of a prepare has its key, its value, and less than this.
const RECORD_OVERHEAD_BYTES: usize = 64;
/// How long a second writer has to get past the lock. A correct store passes with any duration.
const SECOND_WRITER_WAIT: Duration = Duration::from_millis(200);

/// Applies ten changes to partition 0, with two records that are unique to the round.
fn apply_round<H: Harness>(
    fixture: &mut Fixture<'_, H>,
    round: u64,
    consistent: bool,
) -> CaseResult {
    let changes = churn(0, 13, round * 20 + 1..=round * 20 + 10);
    let record = Some(round.to_string().into_bytes());
    fixture.apply(&[Update {
        records: vec![(0, record.clone()), (round + 1, None), (round + 2, record)],
        high_seqno: Seqno(round * 20 + 20),
        consistent,
        ..update(0, &changes)
    }])
}

type ThreadResult = Receiver<Result<(), StoreError>>;

/// Runs `work` on its own thread, which is abandoned if the store blocks it for ever.
fn spawn_on_store<S: Store>(
    store: &Arc<S>,
    work: impl FnOnce(&S) -> Result<(), BoxError> + Send + 'static,
) -> Result<(thread::JoinHandle<()>, ThreadResult), BoxError> {
    let (store, (sender, result)) = (Arc::clone(store), mpsc::sync_channel(1));
    let thread =
        thread::Builder::new().spawn(move || _ = sender.send(call_host(|| work(&store))))?;
    Ok((thread, result))
}

fn join((thread, result): (thread::JoinHandle<()>, ThreadResult), if_stuck: &str) -> CaseResult {
    let result = result.recv_timeout(STUCK_TIMEOUT).or(mismatch(if_stuck))?;
    // Joining makes sure that the thread has dropped the store. Any panic was already caught.
    let _ = thread.join();
    result.map_err(Finding::from)
}

pub(super) fn updates_are_stored_as_commits_are<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let (first, second) = (churn(0, 7, 1..=20), churn(2, 7, 3..=9));
    fixture.apply(&[update(0, &first), update(2, &second)])?;
    fixture.check("after a commit of two updates")?;

    let later = churn(0, 7, 21..=23);
    let ending_at = |high, update| Update {
        high_seqno: Seqno(high),
        ..update
    };
    fixture.apply(&[
        ending_at(30, update(0, &later)),
        ending_at(4, update(1, &[])),
    ])?;
    fixture.check("after updates that end above their changes")?;

    // This is what happens on a replica that is promoted, and then demoted.
    fixture.commit(0, &churn(0, 7, 31..=33))?;
    fixture.check("after the host's commit on top of an update")?;
    let last = churn(0, 7, 34..=36);
    fixture.apply(&[Update {
        consistent: false,
        ..update(0, &last)
    }])?;
    fixture.check("after part of a snapshot")
}

pub(super) fn a_writer_shuts_out_another<H: Harness>(fixture: Fixture<'_, H>) -> CaseResult {
    let first = fixture.store.writer()?;
    let second = spawn_on_store(&fixture.store, |store| store.writer().map(drop))?;
    if let Ok(result) = second.1.recv_timeout(SECOND_WRITER_WAIT) {
        result?;
        return mismatch("a second writer was given out while the first was held");
    }
    drop(first);
    let if_stuck = "a second writer still waits after the first has gone";
    join(second, if_stuck)
}

pub(super) fn a_writer_shuts_out_the_host<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let (_engine, partition) = partition_at(0, Seqno::ZERO)?;
    let (locked, is_locked) = mpsc::sync_channel(1);
    let (committing, progress) = mpsc::sync_channel::<()>(1);
    let (verdict, was_shut_out) = mpsc::sync_channel(1);
    let watched = partition.clone();
    let holder = spawn_on_store(&fixture.store, move |store| {
        let _writer = store.writer()?;
        locked.send(())?;
        // The wait starts only once the host is about to commit.
        progress.recv()?;
        let _ = progress.recv_timeout(SECOND_WRITER_WAIT);
        Ok(verdict.send(watched.begin().is_ok() && watched.high_seqno() == Seqno::ZERO)?)
    })?;
    let committed = match is_locked.recv_timeout(STUCK_TIMEOUT) {
        Ok(()) => {
            let _ = committing.send(());
            fixture.commit_on(&partition, &churn(0, 7, 1..=3))
        }
        Err(_) => Ok(()),
    };
    drop(committing);
    join(holder, "another thread cannot get the writer")?;
    match was_shut_out.recv() {
        Ok(true) => committed,
        _ => mismatch("the host began a transaction while another thread held the writer"),
    }
}

pub(super) fn a_writers_thread_can_sync_save_and_view<H: Harness>(
    fixture: Fixture<'_, H>,
) -> CaseResult {
    let holder = spawn_on_store(&fixture.store, |store| {
        let mut writer = store.writer()?;
        writer.commit(&[update(0, &churn(0, 7, 1..=3))])?;
        store.sync()?;
        store.save_state(&[(0, b"state".to_vec())])?;
        store.view(0)?.records()?;
        writer.commit(&[update(0, &churn(0, 7, 4..=6))])
    })?;
    let if_stuck = "a thread that holds the writer is stuck in the store";
    join(holder, if_stuck)
}

pub(super) fn records_are_set_and_removed<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let set = |key, record: &[u8]| (key, Some(record.to_vec()));
    let of_records = |partition, high, records| Update {
        records,
        high_seqno: Seqno(high),
        ..update(partition, &[])
    };
    let records = vec![
        set(256, b"c"),
        set(0, b"a"),
        set(1 << 40, b"d"),
        set(2, b""),
    ];
    let other = of_records(1, 2, vec![set(2, b"other")]);
    fixture.apply(&[of_records(0, 1 << 40, records), other])?;
    fixture.check("after records were set")?;

    let store = fixture.store.clone();
    let (mut view, expected) = (store.view(0)?, fixture.model[0].clone());
    let records = vec![
        set(0, b"replaced"),
        (256, None),
        (77, None),
        set(5, b"set, and then removed"),
        (5, None),
        (2, None),
        set(2, b"removed, and then set"),
    ];
    fixture.apply(&[of_records(0, (1 << 40) + 1, records)])?;
    fixture.check("after records were replaced and removed")?;
    Contents::read(&mut *view)?.must_be(&expected, "after an update, an earlier view")?;

    let limits = store.limits();
    let bytes = limits.key_bytes + limits.value_bytes + RECORD_OVERHEAD_BYTES;
    let longest = vec![(3, Some(vec![9; bytes]))];
    fixture.apply(&[of_records(1, 3, longest)])?;
    fixture.check("after the longest record was set")
}

pub(super) fn a_drop_removes_one_partitions_keys<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let created = |id, name| CollectionChange::Created { id, name };
    for partition in [0, 1] {
        let spread = |change: OwnedChange| {
            let collection = [0, 8, 9][change.seqno.0 as usize % 3];
            change.in_collection(collection)
        };
        let changes = Vec::from_iter(churn(partition, 7, 3..=30).into_iter().map(spread));
        fixture.apply(&[Update {
            collection_changes: vec![created(8, "eight"), created(9, "nine")],
            ..update(partition, &changes)
        }])?;
    }
    fixture.check("after two collections were created")?;

    let store = fixture.store.clone();
    let (mut view, expected) = (store.view(0)?, fixture.model[0].clone());
    // The drop removes the update's own change too, and the name is reused under a new id.
    let changes = [
        put(&key(0, 50), 31).in_collection(8),
        put(&key(0, 0), 34).in_collection(10),
        delete(&key(0, 1), 35).in_collection(9),
    ];
    fixture.apply(&[Update {
        collection_changes: vec![CollectionChange::Dropped { id: 8 }, created(10, "eight")],
        ..update(0, &changes)
    }])?;
    fixture.check("after collection 8 was dropped from partition 0")?;
    Contents::read(&mut *view)?.must_be(&expected, "after a drop, an earlier view")
}

pub(super) fn a_view_has_no_part_of_an_update<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    fixture.watch(|fixture, round| apply_round(fixture, round, true))
}

pub(super) fn a_rewind_ends_at_a_consistent_point<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let states = [(0, b"state".to_vec())];
    fixture.store.save_state(&states)?;
    fixture.apply(&[update(1, &churn(1, 7, 1..=99))])?;
    let mut allowed = vec![Contents::default()];
    for round in 0..2 {
        apply_round(&mut fixture, round, true)?;
        allowed.push(fixture.model[0].clone());
    }
    // Part of a snapshot ends at 60, and the whole of it at 80.
    apply_round(&mut fixture, 2, false)?;
    apply_round(&mut fixture, 3, true)?;

    let store = fixture.store.clone();
    let (mut view, expected) = (store.view(0)?, fixture.model[0].clone());
    store.writer()?.rewind(0, Seqno(79))?;
    fixture.check_among(&allowed, "after a rewind to 79")?;
    fixture.check_states(&states, "after a rewind")?;
    Contents::read(&mut *view)?.must_be(&expected, "after a rewind, an earlier view")?;

    let high = fixture.model[0].high.0;
    fixture.apply(&[update(0, &churn(0, 29, high + 1..=90))])?;
    fixture.check("after a rewind, and other changes at the same seqnos")
}

pub(super) fn a_rewind_to_zero_leaves_nothing<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    apply_round(&mut fixture, 0, true)?;
    fixture.purge(0, 20)?;
    fixture.store.writer()?.rewind(0, Seqno::ZERO)?;
    fixture.model[0] = Contents::default();
    fixture.check("after a rewind to zero")?;
    fixture.reopen()?.check("after a rewind and a reopen")
}

/// Applies consistent updates that end at 20, 40 and 60, and returns the points below the last.
fn rewind_points<H: Harness>(fixture: &mut Fixture<'_, H>) -> Result<Vec<Contents>, Finding> {
    let mut points = Vec::new();
    for round in 0..3 {
        points.push(fixture.model[0].clone());
        apply_round(fixture, round, true)?;
    }
    Ok(points)
}

pub(super) fn a_rewind_leaves_no_purge_unreported<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let points = rewind_points(&mut fixture)?;
    fixture.purge(0, 60)?;
    fixture.store.writer()?.rewind(0, Seqno(59))?;
    let seen = fixture.contents(0)?;
    let what = "after a purge and a rewind, the partition";
    seen.must_be_purged_from(seen.with_same_high(&points, what)?, Seqno(60), what)?;
    fixture.model[0] = seen;
    fixture.check_rows("after a purge and a rewind")
}

/// Syncs three updates and rewinds the last. Returns the partition from before and from after.
fn sync_and_rewind<H: Harness>(fixture: &mut Fixture<'_, H>) -> Result<Vec<Contents>, Finding> {
    let points = rewind_points(fixture)?;
    fixture.store.sync()?;
    fixture.store.writer()?.rewind(0, Seqno(59))?;
    let before = fixture.model[0].clone();
    fixture.check_among(&points, "after a rewind to 59")?;
    Ok(vec![before, fixture.model[0].clone()])
}

pub(super) fn a_crash_leaves_no_part_of_a_rewind<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let mut allowed = sync_and_rewind(&mut fixture)?;
    // These changes must not survive a crash that undoes the rewind, since they reuse its seqnos.
    let high = fixture.model[0].high.0;
    fixture.apply(&[update(0, &churn(0, 29, high + 1..=70))])?;
    allowed.push(fixture.model[0].clone());
    fixture
        .crash()?
        .check_among(&allowed, "after a rewind and a crash")
}

pub(super) fn a_crash_keeps_a_synced_rewind<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    sync_and_rewind(&mut fixture)?;
    fixture.store.sync()?;
    fixture.crash()?.check("after a rewind, a sync and a crash")
}

pub(super) fn a_clear_removes_the_records<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    apply_round(&mut fixture, 0, false)?;
    fixture.clear(0)?;
    fixture.check("after a clear")
}

pub(super) fn updates_survive_a_reopen<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    apply_round(&mut fixture, 0, true)?;
    apply_round(&mut fixture, 1, false)?;
    fixture.reopen()?.check("after a reopen")
}

pub(super) fn a_crash_leaves_whole_updates<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    apply_round(&mut fixture, 0, true)?;
    fixture.store.sync()?;
    let mut allowed = vec![fixture.model[0].clone()];
    for round in 1..30 {
        apply_round(&mut fixture, round, round % 2 == 0)?;
        allowed.push(fixture.model[0].clone());
    }
    fixture.crash()?.check_among(&allowed, "after a crash")
}
