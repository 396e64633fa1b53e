//! The cases about purging, saved state, clearing, reopening and crashing.

use super::harness::Harness;
use super::picture::Picture;
use super::trial::{Outcome, ROUNDS, Trial, churn, delete, key, put};
use crate::change::Seqno;
use crate::store_api::Store;

/// A state is under 20 KiB.
const LONGEST_STATE_BYTES: usize = (20 << 10) - 1;

pub(super) fn a_purge_keeps_to_its_boundary<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|number| key(0, number));
    trial.commit(1, &churn(1, 7, 1..=10))?;
    trial.commit(0, &[put(&a, 1), put(&b, 2), delete(&b, 3), delete(&e, 4)])?;
    trial.commit(0, &[delete(&c, 5), put(&e, 6), delete(&d, 7)])?;
    // Just below a tombstone, at one, back again, and at the high seqno, which is one too.
    for through in [0, 2, 3, 4, 5, 1, 7] {
        trial.purge(0, through)?;
    }
    trial.commit(0, &[put(&b, 8), delete(&a, 9)])?;
    trial.check("after purges of partition 0 and a commit")
}

pub(super) fn a_view_has_no_part_of_a_purge<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let tombstones = (1..=ROUNDS).map(|seqno| delete(&key(0, seqno as u32), seqno));
    trial.commit(0, &Vec::from_iter(tombstones))?;
    let before = trial.model[0].clone();
    let seen = trial.pictures_during(|trial, round| trial.purge(0, round + 1))?;
    let what = "a view that was opened during the purges";
    (seen.iter()).try_for_each(|seen| seen.must_be_purged_from(&before, Seqno(ROUNDS), what))
}

pub(super) fn a_view_ignores_a_later_purge<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    trial.commit(0, &churn(0, 17, 1..=20))?;
    let store = trial.store.clone();
    let (mut view, expected) = (store.view(0)?, trial.model[0].clone());
    trial.purge(0, 20)?;
    Picture::read(&mut *view)?.must_be(&expected, "after a purge, an earlier view")
}

pub(super) fn the_newest_states_are_loaded<H: Harness>(trial: Trial<'_, H>) -> Outcome {
    trial.check_states(&[], "in a new store")?;
    let mut states = vec![(0, vec![0, 0xff, 0]), (1, vec![1; 90]), (3, vec![3; 40])];
    trial.store.save_state(&states)?;
    trial.check_states(&states, "after a save")?;

    states[1].1 = b"shorter".to_vec();
    states[2].1 = vec![7; LONGEST_STATE_BYTES];
    trial.store.save_state(&states[1..])?;
    trial.store.save_state(&[])?;
    trial.check_states(&states, "after a save of two, and then of none")?;
    trial.check("after saves")
}

pub(super) fn a_cleared_partition_starts_again<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let states = [(1, b"state".to_vec())];
    trial.store.save_state(&states)?;
    for partition in 0..3 {
        trial.commit(partition, &churn(partition, 11, 1..=20))?;
    }
    trial.purge(1, 15)?;
    // The engine clears again after a crash, and may clear what was never written to.
    for partition in [1, 1, 3] {
        trial.clear(partition)?;
        trial.check(&format!("after a clear of partition {partition}"))?;
    }
    trial.check_states(&states, "after a clear")?;
    // Other keys take the old seqnos, and then the old keys come back.
    trial.commit(
        1,
        &Vec::from_iter((1..=20).map(|n| put(&key(1, 100 + n), n.into()))),
    )?;
    trial.commit(1, &churn(1, 11, 21..=32))?;
    trial.check("after a clear and new commits")
}

pub(super) fn a_reopened_store_is_the_same<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    let states = [(0, b"first".to_vec()), (2, b"second".to_vec())];
    trial.store.save_state(&states)?;
    for partition in 0..3 {
        trial.commit(partition, &churn(partition, 11, 1..=20))?;
    }
    // This takes the change at the high seqno, which must be known all the same.
    trial.purge(1, 20)?;
    trial.clear(2)?;
    let mut trial = trial.reopen()?;
    trial.check("after a reopen")?;
    trial.check_states(&states, "after a reopen")?;
    trial.commit(0, &churn(0, 11, 21..=26))?;
    trial.check("after a reopen and a commit")
}

pub(super) fn a_crash_keeps_what_was_synced<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    trial.commit(0, &churn(0, 11, 1..=20))?;
    trial.commit(1, &churn(1, 11, 1..=5))?;
    trial.store.sync()?;
    let mut allowed = vec![trial.model[0].clone()];
    for start in [21, 41, 61] {
        trial.commit(0, &churn(0, 11, start..start + 20))?;
        allowed.push(trial.model[0].clone());
    }
    let trial = trial.crash()?;
    let what = "after a crash, the partition";
    trial.picture(1)?.must_be(&trial.model[1], what)?;
    trial.picture(0)?.must_be_among(&allowed, what)
}

pub(super) fn a_crash_keeps_a_saved_state<H: Harness>(trial: Trial<'_, H>) -> Outcome {
    let states = [(0, b"first".to_vec()), (2, b"second".to_vec())];
    trial.store.save_state(&states)?;
    trial.crash()?.check_states(&states, "after a crash")
}

pub(super) fn a_crash_does_not_undo_a_clear<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    trial.commit(0, &churn(0, 11, 1..=20))?;
    trial.store.sync()?;
    trial.clear(0)?;
    trial.crash()?.check("after a clear and a crash")
}

pub(super) fn a_crash_leaves_no_purge_unreported<H: Harness>(mut trial: Trial<'_, H>) -> Outcome {
    trial.commit(0, &churn(0, 41, 1..=40))?;
    for (through, is_synced) in [(20, false), (40, true)] {
        let before = trial.model[0].clone();
        trial.purge(0, through)?;
        if is_synced {
            trial.store.sync()?;
        }
        trial = trial.crash()?;
        trial.model[0] = trial.picture(0)?;
        let what = "after a purge and a crash, the partition";
        trial.model[0].must_be_purged_from(&before, Seqno(through), what)?;
    }
    Ok(())
}
