//! The invariants that a replica must keep, whatever its consumer is sent. Its high seqno falls
//! only after a rollback, it stores only what it was sent, and a subscriber ends up equal to its
//! store.

use std::collections::BTreeSet;
use std::time::Instant;

use seqfeed::dcp::wire::{Body, DcpRequest, Frame, ManifestChange, Opcode, VbucketState};
use seqfeed::dcp::{ConsumerEvent, Features, StreamFailure};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    AdminError, Batch, Engine, Event, Partition, PartitionId, Positions, Role, RoleError, Seqno,
    Stepper, Subscription, TryRecvError,
};

use crate::Milestones;
use crate::node::{self, Keys, PARTITIONS};

#[derive(Default)]
pub struct Replica {
    pub reached: Milestones,
    store: MemoryStore,
    partitions: Vec<Partition>,
    copies: [ExpectedCopy; PARTITIONS as usize],
    feed: Option<Subscription>,
}

/// What the checker expects of one partition of the replica.
#[derive(Default)]
struct ExpectedCopy {
    high: Seqno,
    /// After a crash the high seqno may fall, but not below this.
    durable: Seqno,
    /// The replica has been sent a rollback, or has found that it must roll back.
    may_fall: bool,
    /// The seqno, collection and key of each mutation and commit that was sent.
    sent: BTreeSet<(Seqno, u32, Vec<u8>)>,
    /// The collection and key of each prepare that was sent.
    prepared: BTreeSet<(u32, Vec<u8>)>,
    /// The replica may commit prepares by itself: it was told to take over, which brings a chain, or it
    /// was promoted with part of a snapshot that had completed them.
    may_commit: bool,
    /// The dropped collections. No real producer writes to one, so their keys are not checked.
    dropped: BTreeSet<u32>,
    subscriber: Keys,
}

impl Replica {
    /// Starts checking a newly opened engine.
    pub fn attach(&mut self, engine: &Engine, store: &MemoryStore) {
        self.store = store.clone();
        self.partitions = Vec::from_iter((0..PARTITIONS).map(|id| engine.partition(id).unwrap()));
        self.subscribe(engine);
        for copy in &mut self.copies {
            copy.high = copy.durable;
        }
        self.check_seqnos();
    }

    fn subscribe(&mut self, engine: &Engine) {
        self.feed = Some(engine.subscribe(Positions::new()).unwrap());
        for copy in &mut self.copies {
            copy.subscriber.clear();
        }
    }

    pub fn note_sent(&mut self, frame: &Frame<'_>, features: Features) {
        if let Ok(request) = DcpRequest::parse(frame, features.collections)
            && let Some(copy) = self.copies.get_mut(usize::from(request.vbucket))
        {
            match request.body {
                Body::Mutation(at) => {
                    _ = copy.sent.insert((at.seqno, at.collection, at.key.into()))
                }
                Body::Commit(at) => _ = copy.sent.insert((at.seqno, at.collection, at.key.into())),
                Body::Prepare { document: at, .. } => {
                    _ = copy.prepared.insert((at.collection, at.key.into()))
                }
                Body::SetVbucketState(VbucketState::Active) => copy.may_commit = true,
                Body::SystemEvent(event) => {
                    if let ManifestChange::EndCollection { collection, .. } = event.change {
                        copy.dropped.insert(collection);
                    }
                }
                _ => {}
            }
        }
    }

    /// Records a rollback as it is sent, since the consumer's event comes only after the rewind.
    pub fn note_rollback_sent(&mut self, id: PartitionId) {
        self.copies[usize::from(id)].may_fall = true;
    }

    pub fn note_event(&mut self, event: &ConsumerEvent) {
        self.reached.insert(match *event {
            ConsumerEvent::StreamStarted { .. } => "stream",
            ConsumerEvent::StreamEnded { .. } => "stream end",
            ConsumerEvent::RoleChanged {
                partition,
                role: Role::Active,
                ..
            } => match self.partitions[usize::from(partition)].info().topology {
                Some(_) => "takeover with a chain",
                None => "takeover",
            },
            ConsumerEvent::RoleChanged { .. } => "takeover begun",
            ConsumerEvent::RollingBack { .. } => "rollback",
            ConsumerEvent::StreamFailed {
                cause: StreamFailure::Guard(_),
                ..
            } => "guard",
            ConsumerEvent::StreamFailed {
                partition,
                cause: StreamFailure::BadMessage { opcode, .. },
                ..
            } => {
                // The replica rolls back to before a prepare that it lacks.
                self.copies[usize::from(partition)].may_fall |=
                    matches!(opcode, Opcode::COMMIT | Opcode::ABORT);
                "refusal"
            }
            ConsumerEvent::StreamFailed {
                cause: StreamFailure::Store(ref cause),
                ..
            } => panic!("a sound store was blamed: {cause}"),
            _ => "other event",
        });
    }

    pub fn check_ack(&mut self, id: PartitionId, seqno: Seqno) {
        let high = self.partitions[usize::from(id)].high_seqno();
        assert!(seqno <= high, "it acknowledged {seqno}, but is at {high}");
        self.reached.insert("seqno ack");
    }

    pub fn change_role(&mut self, engine: &Engine, id: PartitionId, role: Role) {
        let is_partial = !self.partitions[usize::from(id)].info().consistent;
        self.copies[usize::from(id)].may_commit |= is_partial && role == Role::Active;
        match engine.set_role(id, role) {
            Err(
                AdminError::WouldLose(_)
                | AdminError::Refused {
                    cause: RoleError::Superseded,
                    ..
                },
            ) => engine.promote_accepting_loss(id).unwrap(),
            changed => changed.unwrap(),
        }
        self.check_seqnos();
    }

    pub fn step(&mut self, stepper: &mut Stepper<'_>, now: Instant) -> bool {
        let stepped = stepper.step(now);
        self.check_seqnos();
        stepped
    }

    /// Runs the engine until it is idle, and checks the invariants. Call this once the consumer has
    /// passed all that it has received to the engine.
    pub fn settle(&mut self, engine: &Engine, stepper: &mut Stepper<'_>, now: Instant) {
        while self.read() || self.step(stepper, now) {}
        if self.copies.iter().any(|copy| copy.may_fall) {
            // The fake producer may reuse seqnos on the same branch, which no subscriber can
            // detect.
            self.subscribe(engine);
            while self.read() || self.step(stepper, now) {}
        }
        let positions = self.feed.as_ref().unwrap().positions();
        for (partition, copy) in self.partitions.iter().zip(&mut self.copies) {
            let (id, info) = (partition.id(), partition.info());
            assert!(info.role.is_some(), "it is out of service");
            assert_eq!(info.durable_seqno, info.high_seqno, "it has not synced");
            copy.may_fall = false;

            let mut stored = node::keys_in(&self.store, id);
            for ((collection, key), &seqno) in &stored {
                let was_sent = copy.sent.contains(&(seqno, *collection, key.clone()));
                let is_own = copy.may_commit && copy.prepared.contains(&(*collection, key.clone()));
                assert!(was_sent || is_own, "{key:?} at {seqno} was never sent");
            }
            if !info.consistent {
                self.reached.insert("partial snapshot");
                continue;
            }
            assert_eq!(positions.get(id).unwrap().seqno(), info.high_seqno);
            for keys in [&mut stored, &mut copy.subscriber] {
                keys.retain(|key, _| !copy.dropped.contains(&key.0));
            }
            assert_eq!(copy.subscriber, stored, "its subscriber differs");
            let milestones = [
                (!stored.is_empty()).then_some("whole snapshot"),
                info.topology.is_some().then_some("chain"),
                (info.open_prepares > 0).then_some("open prepare"),
                (!info.collections.is_empty()).then_some("collection"),
            ];
            self.reached.extend(milestones.into_iter().flatten());
        }
    }

    fn check_seqnos(&mut self) {
        for (partition, copy) in self.partitions.iter().zip(&mut self.copies) {
            let (before, high) = (copy.high, partition.high_seqno());
            assert!(
                high >= before || copy.may_fall,
                "it fell from {before} to {high}"
            );
            self.reached.extend((high < before).then_some("rewind"));
            (copy.high, copy.durable) = (high, partition.durable_seqno());
        }
    }

    /// Returns whether the subscriber had an event.
    fn read(&mut self) -> bool {
        let feed = self.feed.as_mut().unwrap();
        match feed.try_recv() {
            Ok(Some(Event::Batch(batch))) => {
                // A drop must be read, or the next call fails.
                batch.collection_changes().for_each(drop);
                self.copies[usize::from(batch.partition())].apply(&batch)
            }
            Ok(Some(Event::Rollback(rollback))) => {
                (self.copies[usize::from(rollback.partition())].subscriber).clear();
                feed.resume(rollback.start_over()).unwrap();
            }
            Err(TryRecvError::Empty) => return false,
            other => panic!("its subscriber got {other:?}"),
        }
        true
    }
}

impl ExpectedCopy {
    fn apply(&mut self, batch: &Batch) {
        for change in batch {
            let key = (change.metadata().collection, change.key().to_vec());
            match change.op().is_tombstone() {
                true => self.subscriber.remove(&key),
                false => self.subscriber.insert(key, change.seqno()),
            };
        }
    }
}
