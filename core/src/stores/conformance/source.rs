//! Engines that do not use the store under test, and replication from one engine to another. The
//! conformance cases and the benchmarks share them.

use std::cell::Cell;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::changes::OwnedChange;
use super::contents::Contents;
use super::harness::PARTITIONS;
use crate::change::{Change, Edit, PartitionId, Seqno};
use crate::cluster::codec::SavedState;
use crate::cluster::{Membership, PartitionState, Role};
use crate::dcp::{Consumer, ConsumerConfig, ConsumerEvent, Producer, ProducerConfig};
use crate::engine::{Config, Engine};
use crate::history::{Branch, FailoverLog};
use crate::partition::{Durability, Partition};
use crate::ready::block_on;
use crate::store_api::{BoxError, Chunk, Scanned, Store, View};

/// How long to wait for another thread before the store is taken to be stuck.
pub(crate) const STUCK_TIMEOUT: Duration = Duration::from_secs(60);

/// The memory budget is too small for a case's writes, so readers need the store.
pub(super) fn config(role: Role) -> Config {
    let config = Config::new().partitions(PARTITIONS).role(role);
    config.add_partitions(true).memory_budget_bytes(32 << 10)
}

/// A store that takes no writes and is opened once. Only partition 0 has changes.
struct FixedStore {
    /// The contents of partition 0, and of the others.
    contents: [Contents; 2],
    /// The uuids of partition 0's branches, newest first. Each starts at zero.
    uuids: &'static [u64],
}

impl Store for FixedStore {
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
        Ok(Box::new(&self.contents[usize::from(partition != 0)]))
    }

    fn purge(&self, _: PartitionId, _: Seqno) -> Result<Seqno, BoxError> {
        Err("the source takes no writes".into())
    }

    fn clear(&self, _: PartitionId) -> Result<(), BoxError> {
        Err("the source takes no writes".into())
    }
}

impl View for &Contents {
    fn high_seqno(&self) -> Seqno {
        self.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        for change in self.above(after) {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(change.borrowed());
        }
        Ok(Scanned::All)
    }
}

/// Opens a source whose partition 0 has `changes`, each of its own key, and the branches `uuids`.
pub(crate) fn fixed_source<'a>(
    changes: impl Iterator<Item = Change<'a>>,
    uuids: &'static [u64],
) -> Result<Engine, BoxError> {
    let mut contents = <[Contents; 2]>::default();
    contents[0].changes = changes.map(OwnedChange::of).collect();
    contents[0].high = (contents[0].changes.last()).map_or(Seqno::ZERO, |last| last.seqno);
    let config = Config::new().partitions(PARTITIONS).add_partitions(true);
    Ok(Engine::open(FixedStore { contents, uuids }, config)?)
}

/// Returns a partition whose high seqno is `high`, and its engine, which has no thread.
pub(super) fn partition_at(id: PartitionId, high: Seqno) -> Result<(Engine, Partition), BoxError> {
    let (contents, uuids) = (Default::default(), &[1]);
    let (engine, _) =
        Engine::open_unthreaded(FixedStore { contents, uuids }, config(Role::Active))?;
    let partition = engine.partition(id)?;
    if high != Seqno::ZERO {
        let mut transaction = partition.begin()?;
        transaction.stage_at(high, Edit::delete(b""))?;
        transaction.publish(Durability::Synced);
    }
    Ok((engine, partition))
}

/// Replicates the first `partitions` partitions of `source`, until `replica` has caught up.
pub(crate) fn replicate(
    source: &Engine,
    replica: &Engine,
    partitions: u16,
    batch_bytes: Option<u32>,
) -> Result<(), BoxError> {
    let mut producer = Producer::new(source, ProducerConfig::new())?;
    let config = ConsumerConfig::new("replica");
    let config = batch_bytes
        .into_iter()
        .fold(config, ConsumerConfig::batch_bytes);
    let mut consumer = Consumer::connect(replica, config)?;
    let mut pairs = Vec::new();
    for id in 0..partitions {
        consumer.add_stream(id)?;
        pairs.push([source.partition(id)?, replica.partition(id)?]);
    }
    let has_caught_up = |[theirs, ours]: &[Partition; 2]| {
        ours.high_seqno() == theirs.high_seqno()
            && ours.info().failover_log == theirs.info().failover_log
    };

    let (mut down, mut up, sent_bytes) = (Vec::new(), Vec::new(), Cell::new(0));
    let mut exchange = |context: &mut Context<'_>| loop {
        let now = Instant::now();
        let went_down = producer.poll_transmit(context, now, &mut down)?.is_ready();
        consumer.receive(&down, now)?;
        sent_bytes.set(sent_bytes.get() + down.len());
        let went_up = consumer.poll_transmit(context, now, &mut up)?.is_ready();
        producer.receive(&up, now)?;
        down.clear();
        up.clear();
        while let Some(event) = consumer.next_event() {
            if let ConsumerEvent::StreamFailed { cause, .. } = event {
                return Poll::Ready(Err(cause.into()));
            }
        }
        if pairs.iter().all(has_caught_up) {
            return Poll::Ready(Ok(()));
        }
        if !went_down && !went_up {
            return Poll::Pending;
        }
    };
    loop {
        let deadline = Some(Instant::now() + STUCK_TIMEOUT);
        match block_on(deadline, |waker| exchange(&mut Context::from_waker(waker))) {
            Some(outcome) => return outcome,
            // A slow replica still takes more than the few bytes that keep a connection alive.
            None if sent_bytes.take() > 1024 => {}
            None => return Err("the replica never caught up".into()),
        }
    }
}
