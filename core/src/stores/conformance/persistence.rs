//! The conformance cases for what a store keeps: through purges, clears, reopens and crashes.

use super::changes::{churn, delete, key, put};
use super::contents::{Contents, mismatch};
use super::fixture::{CaseResult, Fixture, ROUNDS};
use super::harness::Harness;
use crate::change::Seqno;
use crate::store_api::{KeepsNoSubscribers, Store};

/// A state is under 20 KiB.
const LONGEST_STATE_BYTES: usize = (20 << 10) - 1;

pub(super) fn a_purge_keeps_to_its_boundary<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|number| key(0, number));
    fixture.commit(1, &churn(1, 7, 1..=10))?;
    fixture.commit(0, &[put(&a, 1), put(&b, 2), delete(&b, 3), delete(&e, 4)])?;
    fixture.commit(0, &[delete(&c, 5), put(&e, 6), delete(&d, 7)])?;
    // Purge just below a tombstone, at one, lower again, and at the high seqno, also a tombstone.
    for through in [0, 2, 3, 4, 5, 1, 7] {
        fixture.purge(0, through)?;
    }
    fixture.commit(0, &[put(&b, 8), delete(&a, 9)])?;
    fixture.check("after purges of partition 0 and a commit")
}

pub(super) fn a_view_has_no_part_of_a_purge<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let tombstones = (1..=ROUNDS).map(|seqno| delete(&key(0, seqno as u32), seqno));
    fixture.commit(0, &Vec::from_iter(tombstones))?;
    let before = fixture.model[0].clone();
    let seen = fixture.contents_during(|fixture, round| fixture.purge(0, round + 1))?;
    let what = "a view that was opened during the purges";
    (seen.iter()).try_for_each(|seen| seen.must_be_purged_from(&before, Seqno(ROUNDS), what))
}

pub(super) fn a_view_ignores_a_later_purge<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    fixture.commit(0, &churn(0, 17, 1..=20))?;
    let store = fixture.store.clone();
    let (mut view, expected) = (store.view(0)?, fixture.model[0].clone());
    fixture.purge(0, 20)?;
    Contents::read(&mut *view)?.must_be(&expected, "after a purge, an earlier view")
}

pub(super) fn the_newest_states_are_loaded<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    fixture.check_states(&[], "in a new store")?;
    let mut states = vec![(0, vec![0, 0xff, 0]), (1, vec![1; 90]), (3, vec![3; 40])];
    fixture.store.save_state(&states)?;
    fixture.check_states(&states, "after a save")?;

    states[1].1 = b"shorter".to_vec();
    states[2].1 = vec![7; LONGEST_STATE_BYTES];
    fixture.store.save_state(&states[1..])?;
    fixture.store.save_state(&[])?;
    fixture.check_states(&states, "after a save of two, and then of none")?;
    fixture.check("after saves")
}

pub(super) fn a_cleared_partition_starts_again<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let states = [(1, b"state".to_vec())];
    fixture.store.save_state(&states)?;
    for partition in 0..3 {
        fixture.commit(partition, &churn(partition, 11, 1..=20))?;
    }
    fixture.purge(1, 15)?;
    // The engine clears again after a crash, and may clear what was never written to.
    for partition in [1, 1, 3] {
        fixture.clear(partition)?;
        fixture.check(&format!("after a clear of partition {partition}"))?;
    }
    fixture.check_states(&states, "after a clear")?;
    // Other keys take the old seqnos, and then the old keys come back.
    let others = (1..=20).map(|n| put(&key(1, 100 + n), n.into()));
    fixture.commit(1, &Vec::from_iter(others))?;
    fixture.commit(1, &churn(1, 11, 21..=32))?;
    fixture.check("after a clear and new commits")
}

pub(super) fn a_reopened_store_is_the_same<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let states = [(0, b"first".to_vec()), (2, b"second".to_vec())];
    fixture.store.save_state(&states)?;
    for partition in 0..3 {
        fixture.commit(partition, &churn(partition, 11, 1..=20))?;
    }
    // This purge removes the change at the high seqno, which the store must still report.
    fixture.purge(1, 20)?;
    fixture.clear(2)?;
    let mut fixture = fixture.reopen()?;
    fixture.check("after a reopen")?;
    fixture.check_states(&states, "after a reopen")?;
    fixture.commit(0, &churn(0, 11, 21..=26))?;
    fixture.check("after a reopen and a commit")
}

pub(super) fn a_crash_keeps_what_was_synced<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    fixture.commit(0, &churn(0, 11, 1..=20))?;
    fixture.commit(1, &churn(1, 11, 1..=5))?;
    fixture.store.sync()?;
    let mut allowed = vec![fixture.model[0].clone()];
    for start in [21, 41, 61] {
        fixture.commit(0, &churn(0, 11, start..start + 20))?;
        allowed.push(fixture.model[0].clone());
    }
    fixture.crash()?.check_among(&allowed, "after a crash")
}

pub(super) fn a_crash_keeps_a_saved_state<H: Harness>(fixture: Fixture<'_, H>) -> CaseResult {
    let states = [(0, b"first".to_vec()), (2, b"second".to_vec())];
    fixture.store.save_state(&states)?;
    fixture.crash()?.check_states(&states, "after a crash")
}

/// A store need not keep named subscribers.
pub(super) fn a_crash_keeps_the_saved_subscribers<H: Harness>(
    fixture: Fixture<'_, H>,
) -> CaseResult {
    let first = [0, 1, 1023].map(|number| (number, Some(b"first".to_vec())));
    match fixture.store.save_subscribers(&first) {
        Err(error) if error.is::<KeepsNoSubscribers>() => return Ok(()),
        saved => saved?,
    }
    let long = vec![7; 50 << 10];
    (fixture.store).save_subscribers(&[(0, None), (1, Some(long.clone())), (2, None)])?;
    let mut loaded = fixture.crash()?.store.load_subscribers()?;
    loaded.sort();
    match loaded == [(1, long), (1023, b"first".to_vec())] {
        true => Ok(()),
        false => mismatch("after a crash, the subscribers' records are not those last saved"),
    }
}

pub(super) fn a_crash_does_not_undo_a_clear<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    fixture.commit(0, &churn(0, 11, 1..=20))?;
    fixture.store.sync()?;
    fixture.clear(0)?;
    fixture.crash()?.check("after a clear and a crash")
}

pub(super) fn a_crash_leaves_no_purge_unreported<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    fixture.commit(0, &churn(0, 41, 1..=40))?;
    for (through, is_synced) in [(20, false), (40, true)] {
        let before = fixture.model[0].clone();
        fixture.purge(0, through)?;
        if is_synced {
            fixture.store.sync()?;
        }
        fixture = fixture.crash()?;
        fixture.model[0] = fixture.contents(0)?;
        let what = "after a purge and a crash, the partition";
        fixture.model[0].must_be_purged_from(&before, Seqno(through), what)?;
        fixture.check_rows("after a purge and a crash")?;
    }
    Ok(())
}
