//! The cases about the engine's own writes.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::failure::Finding;
use super::harness::Harness;
use super::picture::{Picture, Version, mismatch};
use super::trial::{Outcome, PATIENCE, Trial, churn, delete, key, put, update};
use crate::change::{CollectionChange, Seqno};
use crate::store_api::{BoxError, Store, StoreError, Update, guard};
use crate::sync::{Arc, thread};

const LONGEST_RECORD_BYTES: usize = 21 << 20;
/// How long a second writer is given to get in wrongly. A right store passes whatever it is.
const INTRUSION_WINDOW: Duration = Duration::from_millis(200);

/// Applies ten changes to partition 0, with two records that tell the round from every other.
fn apply_round<H: Harness>(trial: &mut Trial<'_, H>, round: u64, consistent: bool) -> Outcome {
    let versions = churn(0, 13, round * 20 + 1..=round * 20 + 10);
    let record = Some(round.to_string().into_bytes());
    trial.apply(&[Update {
        records: vec![(0, record.clone()), (round + 1, None), (round + 2, record)],
        high_seqno: Seqno(round * 20 + 20),
        consistent,
        ..update(0, &versions)
    }])
}

type Answer = Receiver<Result<(), StoreError>>;

/// Runs `work` on a thread that is left behind if the store never lets it go.
fn detach<S: Store>(
    store: &Arc<S>,
    work: impl FnOnce(&S) -> Result<(), BoxError> + Send + 'static,
) -> Result<(thread::JoinHandle<()>, Answer), BoxError> {
    let (store, (sender, answer)) = (Arc::clone(store), mpsc::sync_channel(1));
    let thread = thread::Builder::new().spawn(move || _ = sender.send(guard(|| work(&store))))?;
    Ok((thread, answer))
}

fn finish((thread, answer): (thread::JoinHandle<()>, Answer), if_stuck: &str) -> Outcome {
    let answer = answer.recv_timeout(PATIENCE).or(mismatch(if_stuck))?;
    // So that it has let go of the store. Its work was guarded.
    let _ = thread.join();
    answer.map_err(Finding::from)
}

pub(super) fn updates_are_stored_as_commits_are<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let (first, second) = (churn(0, 7, 1..=20), churn(2, 7, 3..=9));
    trial.apply(&[update(0, &first), update(2, &second)])?;
    trial.check("after a commit of two updates")?;

    let later = churn(0, 7, 21..=23);
    let ending_at = |high, update| Update {
        high_seqno: Seqno(high),
        ..update
    };
    trial.apply(&[
        ending_at(30, update(0, &later)),
        ending_at(4, update(1, &[])),
    ])?;
    trial.check("after updates that end above their changes")?;

    // As on a replica that has been promoted, and then demoted.
    trial.commit(0, &churn(0, 7, 31..=33))?;
    trial.check("after the host's commit on top of an update")?;
    let last = churn(0, 7, 34..=36);
    trial.apply(&[Update {
        consistent: false,
        ..update(0, &last)
    }])?;
    trial.check("after part of a snapshot")
}

pub(super) fn a_writer_shuts_out_another<H: Harness>(trial: Trial<'_, H>) -> Outcome {
    let first = trial.store.writer()?;
    let second = detach(&trial.store, |store| store.writer().map(drop))?;
    if let Ok(answer) = second.1.recv_timeout(INTRUSION_WINDOW) {
        answer?;
        return mismatch("a second writer was given out while the first was held");
    }
    drop(first);
    finish(
        second,
        "a second writer still waits after the first has gone",
    )
}

pub(super) fn a_writers_thread_can_sync_save_and_view<H: Harness>(trial: Trial<'_, H>) -> Outcome {
    let holder = detach(&trial.store, |store| {
        let mut writer = store.writer()?;
        writer.commit(&[update(0, &churn(0, 7, 1..=3))])?;
        store.sync()?;
        store.save_state(&[(0, b"state".to_vec())])?;
        store.view(0)?.records()?;
        writer.commit(&[update(0, &churn(0, 7, 4..=6))])
    })?;
    finish(
        holder,
        "a thread that holds the writer is stuck in the store",
    )
}

pub(super) fn records_are_set_and_removed<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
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
    trial.apply(&[of_records(0, 1 << 40, records), other])?;
    trial.check("after records were set")?;

    let store = trial.store.clone();
    let (mut view, expected) = (store.view(0)?, trial.model[0].clone());
    let records = vec![
        set(0, b"replaced"),
        (256, None),
        (77, None),
        set(5, b"set, and then removed"),
        (5, None),
        (2, None),
        set(2, b"removed, and then set"),
    ];
    trial.apply(&[of_records(0, (1 << 40) + 1, records)])?;
    trial.check("after records were replaced and removed")?;
    Picture::read(&mut *view)?.must_be(&expected, "after an update, an earlier view")?;

    trial.apply(&[of_records(
        1,
        3,
        vec![(3, Some(vec![9; LONGEST_RECORD_BYTES]))],
    )])?;
    trial.check("after the longest record was set")
}

pub(super) fn a_drop_removes_one_partitions_keys<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let created = |id, name| CollectionChange::Created { id, name };
    for partition in [0, 1] {
        let spread = |version: Version| {
            let collection = [0, 8, 9][version.seqno.0 as usize % 3];
            version.in_collection(collection)
        };
        let versions = Vec::from_iter(churn(partition, 7, 3..=30).into_iter().map(spread));
        trial.apply(&[Update {
            collection_changes: vec![created(8, "eight"), created(9, "nine")],
            ..update(partition, &versions)
        }])?;
    }
    trial.check("after two collections were created")?;

    let store = trial.store.clone();
    let (mut view, expected) = (store.view(0)?, trial.model[0].clone());
    // The drop takes the update's own change too, and the name comes back under a new id.
    let versions = [
        put(&key(0, 50), 31).in_collection(8),
        put(&key(0, 0), 34).in_collection(10),
        delete(&key(0, 1), 35).in_collection(9),
    ];
    trial.apply(&[Update {
        collection_changes: vec![CollectionChange::Dropped { id: 8 }, created(10, "eight")],
        ..update(0, &versions)
    }])?;
    trial.check("after collection 8 was dropped from partition 0")?;
    Picture::read(&mut *view)?.must_be(&expected, "after a drop, an earlier view")
}

pub(super) fn a_view_has_no_part_of_an_update<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    trial.watch(|trial, round| apply_round(trial, round, true))
}

pub(super) fn a_rewind_ends_at_a_consistent_point<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let states = [(0, b"state".to_vec())];
    trial.store.save_state(&states)?;
    trial.apply(&[update(1, &churn(1, 7, 1..=99))])?;
    let mut allowed = vec![Picture::default()];
    for round in 0..2 {
        apply_round(&mut trial, round, true)?;
        allowed.push(trial.model[0].clone());
    }
    // Part of a snapshot ends at 60, and the whole of it at 80.
    apply_round(&mut trial, 2, false)?;
    apply_round(&mut trial, 3, true)?;

    let store = trial.store.clone();
    let (mut view, expected) = (store.view(0)?, trial.model[0].clone());
    store.writer()?.rewind(0, Seqno(79))?;
    trial.model[0] = trial.picture(0)?;
    trial.model[0].must_be_among(&allowed, "after a rewind to 79, the partition")?;
    trial.check("after a rewind of partition 0")?;
    trial.check_states(&states, "after a rewind")?;
    Picture::read(&mut *view)?.must_be(&expected, "after a rewind, an earlier view")?;

    let high = trial.model[0].high.0;
    trial.apply(&[update(0, &churn(0, 29, high + 1..=90))])?;
    trial.check("after a rewind, and other changes at the same seqnos")
}

pub(super) fn a_rewind_to_zero_leaves_nothing<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    apply_round(&mut trial, 0, true)?;
    trial.purge(0, 20)?;
    trial.store.writer()?.rewind(0, Seqno::ZERO)?;
    trial.model[0] = Picture::default();
    trial.check("after a rewind to zero")?;
    trial.reopen()?.check("after a rewind and a reopen")
}

/// Applies consistent updates that end at 20, 40 and 60, and returns the points below the last.
fn rewind_points<H: Harness>(trial: &mut Trial<'_, H>) -> Result<Vec<Picture>, Finding> {
    let mut points = Vec::new();
    for round in 0..3 {
        points.push(trial.model[0].clone());
        apply_round(trial, round, true)?;
    }
    Ok(points)
}

pub(super) fn a_rewind_leaves_no_purge_unreported<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let points = rewind_points(&mut trial)?;
    trial.purge(0, 60)?;
    trial.store.writer()?.rewind(0, Seqno(59))?;
    let (seen, what) = (
        trial.picture(0)?,
        "after a purge and a rewind, the partition",
    );
    seen.must_be_purged_from(seen.counterpart(&points, what)?, Seqno(60), what)
}

/// Syncs three updates and rewinds the last. Returns the partition from before and from after.
fn sync_and_rewind<H: Harness>(trial: &mut Trial<'_, H>) -> Result<Vec<Picture>, Finding> {
    let points = rewind_points(trial)?;
    trial.store.sync()?;
    trial.store.writer()?.rewind(0, Seqno(59))?;
    let after = trial.picture(0)?;
    after.must_be_among(&points, "after a rewind to 59, the partition")?;
    let before = std::mem::replace(&mut trial.model[0], after.clone());
    Ok(vec![before, after])
}

pub(super) fn a_crash_leaves_no_part_of_a_rewind<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let mut allowed = sync_and_rewind(&mut trial)?;
    // These must not outlast the rewind that freed their seqnos.
    let high = trial.model[0].high.0;
    trial.apply(&[update(0, &churn(0, 29, high + 1..=70))])?;
    allowed.push(trial.model[0].clone());
    let seen = trial.crash()?.picture(0)?;
    seen.must_be_among(&allowed, "after a rewind and a crash, the partition")
}

pub(super) fn a_crash_keeps_a_synced_rewind<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    sync_and_rewind(&mut trial)?;
    trial.store.sync()?;
    trial.crash()?.check("after a rewind, a sync and a crash")
}

pub(super) fn a_clear_removes_the_records<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    apply_round(&mut trial, 0, false)?;
    trial.clear(0)?;
    trial.check("after a clear")
}

pub(super) fn updates_survive_a_reopen<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    apply_round(&mut trial, 0, true)?;
    apply_round(&mut trial, 1, false)?;
    trial.reopen()?.check("after a reopen")
}

pub(super) fn a_crash_leaves_whole_updates<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    apply_round(&mut trial, 0, true)?;
    trial.store.sync()?;
    let mut allowed = vec![trial.model[0].clone()];
    for round in 1..30 {
        apply_round(&mut trial, round, round % 2 == 0)?;
        allowed.push(trial.model[0].clone());
    }
    let seen = trial.crash()?.picture(0)?;
    seen.must_be_among(&allowed, "after a crash, the partition")
}
