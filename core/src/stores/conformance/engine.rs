//! The conformance cases that run an engine on the store: under the host's commit path, as a
//! change feed, and as a replica.

use std::pin::pin;
use std::task::Context;
use std::time::Instant;

use super::changes::{OwnedChange, churn, delete, filled, key, put};
use super::contents::{Contents, mismatch, same_changes};
use super::failure::{Finding, failed};
use super::fixture::{CaseResult, Fixture};
use super::harness::{CommitFault, Harness};
use super::source::{STUCK_TIMEOUT, config, fixed_source, partition_at, replicate};
use crate::change::{DurabilityLevel, Edit, Seqno};
use crate::cluster::Role;
use crate::durability::Topology;
use crate::engine::Engine;
use crate::event::Event;
use crate::history::Positions;
use crate::partition::{Partition, Unavailable};
use crate::ready::block_on;
use crate::store_api::Store;
use crate::subscription::Request;

fn open(store: impl Store, role: Role) -> Result<Engine, Finding> {
    Engine::open(store, config(role)).map_err(failed)
}

/// Commits `changes` to partition 0, makes them durable, and returns the partition.
fn write<H: Harness>(
    fixture: &mut Fixture<'_, H>,
    engine: &Engine,
    changes: &[OwnedChange],
) -> Result<Partition, Finding> {
    let partition = engine.partition(0).map_err(failed)?;
    for changes in changes.chunks(50) {
        fixture.commit_on(&partition, changes)?;
    }
    let point = partition.sync_point();
    fixture.store.sync()?;
    point.mark_durable();
    Ok(partition)
}

/// Brings `held` up to date as a subscriber would, and returns the subscriber's positions.
fn follow(engine: &Engine, from: Positions, held: &mut Contents) -> Result<Positions, Finding> {
    let request = Request::from_positions(from).partitions([0]).until_now();
    let mut subscription = engine.subscribe(request).map_err(failed)?;
    while let Some(event) = subscription.recv_timeout(STUCK_TIMEOUT).map_err(failed)? {
        match event {
            Event::Batch(batch) => {
                held.apply(&Vec::from_iter(batch.changes().map(OwnedChange::of)))
            }
            Event::Rollback(rollback) => {
                let bound = rollback.bound();
                return mismatch(format!("a subscriber had to roll back to {bound}"));
            }
            Event::MissingVersions(_) | Event::End(_) => {}
        }
    }
    Ok(subscription.positions())
}

/// Fails unless the engine has published exactly as far as the model goes.
fn check_published(partition: &Partition, model: &Contents, when: &str) -> CaseResult {
    let (published, high) = (partition.high_seqno(), model.high);
    match published == high {
        true => Ok(()),
        false => mismatch(format!(
            "{when}, seqno {published} is the last published, but {high} the last committed"
        )),
    }
}

pub(super) fn a_commit_is_published<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let engine = open(fixture.store.clone(), Role::Active)?;
    let [a, b] = [0, 1].map(|number| key(0, number));
    let partition = write(
        &mut fixture,
        &engine,
        &[put(&a, 1), put(&b, 2), delete(&a, 3)],
    )?;
    check_published(&partition, &fixture.model[0], "after a commit")?;
    let mut held = Contents::default();
    follow(&engine, Positions::new(), &mut held)?;
    same_changes(&held.changes, &fixture.model[0].changes, "a subscriber")
}

pub(super) fn what_the_engine_refuses_is_not_committed<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let engine = open(fixture.store.clone(), Role::Active)?;
    let partition = write(&mut fixture, &engine, &churn(0, 7, 1..=9))?;
    let too_long = filled(fixture.store.limits().key_bytes + 1);
    let changes = [put(&key(0, 1), 10), put(&too_long, 11)];
    if fixture.commit_on(&partition, &changes).is_ok() {
        return mismatch("a commit succeeded, though its second key was too long to stage");
    }
    partition.wait_for_recovery(STUCK_TIMEOUT).map_err(failed)?;
    let when = "after a key was too long to stage";
    check_published(&partition, &fixture.model[0], when)?;
    fixture.check(when)?;

    engine.close();
    if fixture.commit_on(&partition, &changes[..1]).is_ok() {
        return mismatch("a commit succeeded, though the engine was closed");
    }
    fixture.check("after a closed engine refused to begin")
}

pub(super) fn a_commit_that_fails_is_settled<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    for fault in [CommitFault::BeforeCommit, CommitFault::AfterCommit] {
        let engine = open(fixture.store.clone(), Role::Active)?;
        let high = fixture.model[0].high.0;
        let partition = write(&mut fixture, &engine, &churn(0, 7, high + 1..=high + 9))?;
        let (before, changes) = (fixture.model[0].clone(), churn(0, 7, high + 10..=high + 14));
        let when = format!("after the fault `{fault:?}`");
        fixture.harness.fail_next_commit(&fixture.store, fault)?;
        // A host may find out that the commit has happened after all, and succeed.
        match (fixture.commit_on(&partition, &changes), fault) {
            (Ok(()), CommitFault::BeforeCommit) => {
                return mismatch(format!("{when}, the commit succeeded"));
            }
            (Err(_), CommitFault::AfterCommit) => fixture.model[0].apply(&changes),
            _ => {}
        }
        match partition.wait_for_recovery(STUCK_TIMEOUT) {
            Ok(()) => {
                check_published(&partition, &fixture.model[0], &when)?;
                fixture.check(&when)?;
            }
            // The store may refuse to say what it holds until it has been opened again.
            Err(Unavailable::Fenced { .. }) => {}
            Err(other) => return Err(failed(other)),
        }
        drop(engine);
        let allowed = [before, fixture.model[0].clone()];
        fixture = fixture.crash()?;
        fixture.check_among(&allowed, &format!("{when} and a crash"))?;
    }
    Ok(())
}

pub(super) fn a_crash_keeps_what_was_published_as_synced<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let (_engine, partition) = partition_at(0, Seqno::ZERO)?;
    let mut allowed = vec![Contents::default()];
    fixture.commit_on(&partition, &churn(0, 7, 1..=9))?;
    allowed.push(fixture.model[0].clone());
    allowed.retain(|contents| contents.high >= partition.durable_seqno());
    let when = format!(
        "after a crash with the watermark at {}",
        partition.durable_seqno()
    );
    fixture.crash()?.check_among(&allowed, &when)
}

pub(super) fn a_subscriber_catches_up_and_resumes<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let engine = open(fixture.store.clone(), Role::Active)?;
    let mut held = Contents::default();
    write(&mut fixture, &engine, &churn(0, 301, 1..=900))?;
    let positions = follow(&engine, Positions::new(), &mut held)?;
    let what = "a late subscriber";
    same_changes(&held.changes, &fixture.model[0].changes, what)?;
    write(&mut fixture, &engine, &churn(0, 301, 901..=1000))?;
    drop(engine);

    let mut fixture = fixture.reopen()?;
    let engine = open(fixture.store.clone(), Role::Active)?;
    write(&mut fixture, &engine, &churn(0, 301, 1001..=1020))?;
    follow(&engine, positions, &mut held)?;
    let what = "a subscriber that resumed after a restart";
    same_changes(&held.changes, &fixture.model[0].changes, what)
}

pub(super) fn a_replica_follows_rolls_back_and_is_promoted<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let engine = open(fixture.store.clone(), Role::Replica)?;
    // The two histories diverge at zero. A replica would refuse a source with no branch in common.
    for (uuids, keys, high, when) in [
        (&[1][..], 301, 600, "on a replica"),
        (&[2, 1], 97, 400, "after a rollback"),
    ] {
        fixture.model[0] = Contents::default();
        fixture.model[0].apply(&churn(0, keys, 1..=high));
        let expected = &fixture.model[0].changes;
        let source = fixed_source(expected.iter().map(OwnedChange::borrowed), uuids)?;
        // The batches are small, so that the store gets a snapshot in parts.
        replicate(&source, &engine, 1, Some(4 << 10))?;
        same_changes(
            &fixture.contents(0)?.changes,
            expected,
            format_args!("{when}, a view"),
        )?;
        fixture.check_rows(when)?;
    }
    engine.set_role(0, Role::Active).map_err(failed)?;
    engine.create_collection(8, "eight").map_err(failed)?;
    let alone = Topology::new(["replica"]).map_err(failed)?;
    engine.set_topology(0, alone).map_err(failed)?;

    let key = key(0, 1);
    let mut edit = Edit::put(&key, b"synchronous");
    (edit.metadata.collection, edit.metadata.cas) = (8, 1);
    let write = engine.prepare(0, edit, DurabilityLevel::PersistOnMajority);
    let mut write = pin!(write.map_err(failed)?);
    let committed = block_on(Some(Instant::now() + STUCK_TIMEOUT), |waker| {
        write.as_mut().poll(&mut Context::from_waker(waker))
    });
    let Some(committed) = committed else {
        return mismatch("a synchronous write never ended");
    };
    fixture.model[0].apply(&[OwnedChange::of(edit.at(committed.map_err(failed)?))]);
    drop(engine);

    let mut fixture = fixture.reopen()?;
    fixture.check_rows("after a synchronous write and a reopen")?;
    let engine = open(fixture.store.clone(), Role::Replica)?;
    let mut held = Contents::default();
    let info = engine.partition(0).map_err(failed)?.info();
    let has_collection = info.collections == [(8, "eight".to_owned())];
    if info.role != Some(Role::Active) || info.open_prepares != 0 || !has_collection {
        return mismatch(format!("a promoted replica reopened as {info:?}"));
    }
    follow(&engine, Positions::new(), &mut held)?;
    let what = "a subscriber of a promoted replica";
    same_changes(&held.changes, &fixture.model[0].changes, what)
}
