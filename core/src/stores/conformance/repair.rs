//! The conformance cases for `Writer::repair`. A store that cannot repair passes them all.

use super::changes::{churn, delete, key, put, update};
use super::contents::Contents;
use super::failure::Finding;
use super::fixture::{CaseResult, Fixture};
use super::harness::Harness;
use crate::change::Seqno;
use crate::store_api::{Store, Update};

/// Gives partition 0 a history that diverges above seqno 20, and syncs it.
fn diverge<H: Harness>(fixture: &mut Fixture<'_, H>) -> CaseResult {
    let mut shared = Vec::from_iter((1..=9).map(|n| put(&key(0, n), n.into())));
    shared.push(delete(&key(0, 10), 10));
    let diverged = [
        put(&key(0, 2), 21),
        delete(&key(0, 4), 22),
        put(&key(0, 6), 23),
        put(&key(0, 10), 24),
        put(&key(0, 11), 25),
    ];
    let first = Update {
        records: vec![(0, Some(b"old".to_vec())), (12, Some(b"kept".to_vec()))],
        high_seqno: Seqno(20),
        ..update(0, &shared)
    };
    fixture.apply(&[first, update(1, &churn(1, 7, 1..=30))])?;
    fixture.apply(&[Update {
        records: vec![(26, Some(b"diverged".to_vec()))],
        high_seqno: Seqno(26),
        ..update(0, &diverged)
    }])?;
    Ok(fixture.store.sync()?)
}

/// Repairs that history, unless the store declines. The model follows what the store says it did.
fn repair<H: Harness>(fixture: &mut Fixture<'_, H>, consistent: bool) -> Result<bool, Finding> {
    // Key 6 gets no entry, 7 has not changed above the bound, and 12 was never written.
    let keys = Vec::from_iter([2, 4, 6, 7, 10, 11, 12].map(|number| (0, key(0, number))));
    let changes = [
        put(&key(0, 2), 2),
        put(&key(0, 4), 4),
        put(&key(0, 7), 7).with_value("fetched again"),
        delete(&key(0, 10), 10),
    ];
    let repair = Update {
        records: vec![(26, None), (0, Some(b"new".to_vec()))],
        high_seqno: Seqno(20),
        consistent,
        ..update(0, &changes)
    };
    let mut writer = fixture.store.writer()?;
    if !writer.can_repair() || !writer.repair(&keys, &repair)? {
        return Ok(false);
    }
    let model = &mut fixture.model[0];
    (model.changes).retain(|change| keys.iter().all(|(_, key)| *key != change.key));
    model.changes.extend(changes.iter().cloned());
    model.changes.sort_by_key(|change| change.seqno);
    model.records.remove(&26);
    model.records.insert(0, b"new".to_vec());
    model.high = Seqno(20);
    Ok(true)
}

pub(super) fn a_repair_replaces_its_keys<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    diverge(&mut fixture)?;
    let store = fixture.store.clone();
    let (mut view, expected) = (store.view(0)?, fixture.model[0].clone());
    if !repair(&mut fixture, false)? {
        return fixture.check("after a repair was declined");
    }
    fixture.check("after a repair")?;
    Contents::read(&mut *view)?.must_be(&expected, "after a repair, an earlier view")?;
    drop(view);
    drop(store);

    fixture.apply(&[update(0, &churn(0, 13, 21..=29))])?;
    fixture.check("after a repair, and other changes at the same seqnos")?;
    fixture.reopen()?.check("after a repair and a reopen")
}

pub(super) fn a_crash_leaves_no_part_of_a_repair<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    diverge(&mut fixture)?;
    let before = fixture.model[0].clone();
    if !repair(&mut fixture, true)? {
        return Ok(());
    }
    let allowed = [before, fixture.model[0].clone()];
    fixture
        .crash()?
        .check_among(&allowed, "after a repair and a crash")
}
