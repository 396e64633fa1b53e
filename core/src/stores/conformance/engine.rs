//! The conformance cases that run an engine on the store: as a change feed, and as a replica.

use std::error::Error;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Instant;

use super::changes::{OwnedChange, churn, key};
use super::contents::{Contents, mismatch, same_changes};
use super::failure::Finding;
use super::fixture::{CaseResult, Fixture, STUCK_TIMEOUT};
use super::harness::{Harness, PARTITIONS};
use crate::change::{DurabilityLevel, Edit, PartitionId, Seqno};
use crate::cluster::codec::SavedState;
use crate::cluster::{Membership, PartitionState, Role};
use crate::dcp::{Consumer, ConsumerConfig, ConsumerEvent, Producer, ProducerConfig};
use crate::durability::Topology;
use crate::engine::{Config, Engine};
use crate::event::Event;
use crate::history::{Branch, FailoverLog, Positions};
use crate::partition::Durability;
use crate::ready::block_on;
use crate::store_api::{BoxError, Store, View};
use crate::subscription::Request;

fn failed(error: impl Error + Send + Sync + 'static) -> Finding {
    BoxError::from(error).into()
}

/// Opens an engine whose memory budget is too small for a case's writes, so readers need the store.
fn open(store: impl Store, role: Role) -> Result<Engine, Finding> {
    let config = Config::new()
        .partitions(PARTITIONS)
        .role(role)
        .add_partitions(true);
    Engine::open(store, config.memory_budget_bytes(32 << 10)).map_err(failed)
}

/// Publishes and commits `changes` to partition 0, and makes them durable.
fn write<H: Harness>(
    fixture: &mut Fixture<'_, H>,
    engine: &Engine,
    changes: &[OwnedChange],
) -> CaseResult {
    let partition = engine.partition(0).map_err(failed)?;
    for changes in changes.chunks(50) {
        let mut transaction = partition.begin().map_err(failed)?;
        for change in changes {
            let staged = transaction.stage_at(change.seqno, change.borrowed().edit());
            staged.map_err(failed)?;
        }
        fixture.commit(0, changes)?;
        transaction.publish(Durability::Buffered);
    }
    let point = partition.sync_point();
    fixture.store.sync()?;
    point.mark_durable();
    Ok(())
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
            Event::End(_) => {}
        }
    }
    Ok(subscription.positions())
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

/// The store of a source that takes no writes and is opened once. Only partition 0 has changes.
struct SourceStore {
    contents: Contents,
    /// The uuids of the source's branches, newest first. Each starts at zero.
    uuids: &'static [u64],
}

impl Store for SourceStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        let start = Seqno::ZERO;
        let branches = self.uuids.iter().map(|&uuid| Branch { uuid, start });
        let state = PartitionState {
            failover: FailoverLog::from_branches(branches).ok_or("the source has no branch")?,
            ..PartitionState::new(Role::Active)
        };
        let saved = SavedState::Present(state, Membership::default());
        Ok(vec![(0, saved.to_bytes())])
    }

    fn save_state(&self, _: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        let contents = (partition == 0).then(|| self.contents.clone());
        Ok(Box::new(contents.unwrap_or_default()))
    }

    fn purge(&self, _: PartitionId, _: Seqno) -> Result<Seqno, BoxError> {
        Err("the source takes no writes".into())
    }

    fn clear(&self, _: PartitionId) -> Result<(), BoxError> {
        Err("the source takes no writes".into())
    }
}

/// Replicates from an engine on `source` to `replica`, until the replica has caught up.
fn replicate(source: SourceStore, replica: &Engine) -> Result<(), BoxError> {
    let high = source.contents.high;
    let source = open(source, Role::Active).map_err(Box::new)?;
    let (theirs, ours) = (source.partition(0)?, replica.partition(0)?);
    let mut producer = Producer::new(&source, ProducerConfig::new())?;
    // The batches are small, so that the store gets a snapshot in parts.
    let config = ConsumerConfig::new("replica").batch_bytes(4 << 10);
    let mut consumer = Consumer::connect(replica, config)?;
    consumer.add_stream(0)?;

    let mut exchange = |context: &mut Context<'_>| loop {
        let (now, mut down, mut up) = (Instant::now(), Vec::new(), Vec::new());
        let went_down = producer.poll_transmit(context, now, &mut down)?.is_ready();
        consumer.receive(&down, now)?;
        let went_up = consumer.poll_transmit(context, now, &mut up)?.is_ready();
        producer.receive(&up, now)?;
        while let Some(event) = consumer.next_event() {
            if let ConsumerEvent::StreamFailed { cause, .. } = event {
                return Poll::Ready(Err(cause.into()));
            }
        }
        if (ours.info().failover_log, ours.high_seqno()) == (theirs.info().failover_log, high) {
            return Poll::Ready(Ok(()));
        }
        if !went_down && !went_up {
            return Poll::Pending;
        }
    };
    let deadline = Instant::now() + STUCK_TIMEOUT;
    let outcome = block_on(Some(deadline), |waker| {
        exchange(&mut Context::from_waker(waker))
    });
    outcome.unwrap_or_else(|| Err("the replica never caught up".into()))
}

pub(super) fn a_replica_follows_rolls_back_and_is_promoted<H: Harness>(
    fixture: Fixture<'_, H>,
) -> CaseResult {
    let engine = open(fixture.store.clone(), Role::Replica)?;
    let mut expected = Contents::default();
    // The two histories diverge at zero. A replica would refuse a source with no branch in common.
    for (uuids, keys, high, what) in [
        (&[1][..], 301, 600, "a replica"),
        (&[2, 1], 97, 400, "a second source's replica"),
    ] {
        expected = Contents::default();
        expected.apply(&churn(0, keys, 1..=high));
        let contents = expected.clone();
        replicate(SourceStore { contents, uuids }, &engine)?;
        same_changes(&fixture.contents(0)?.changes, &expected.changes, what)?;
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
    expected.apply(&[OwnedChange::of(edit.at(committed.map_err(failed)?))]);
    drop(engine);

    let fixture = fixture.reopen()?;
    let engine = open(fixture.store.clone(), Role::Replica)?;
    let mut held = Contents::default();
    let info = engine.partition(0).map_err(failed)?.info();
    let has_collection = info.collections == [(8, "eight".to_owned())];
    if info.role != Some(Role::Active) || info.open_prepares != 0 || !has_collection {
        return mismatch(format!("a promoted replica reopened as {info:?}"));
    }
    follow(&engine, Positions::new(), &mut held)?;
    let what = "a subscriber of a promoted replica";
    same_changes(&held.changes, &expected.changes, what)
}
