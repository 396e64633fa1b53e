//! A test subscriber that applies batches to a map, and checks the order of their seqnos.

use std::collections::BTreeMap;

use seqfeed::{
    Batch, Change, CollectionChange, EndReason, Event, Position, Positions, Seqno, Stepper,
    Subscription,
};

use super::{DEADLINE, next};

/// Values by partition, collection and key.
pub type KeyValues = BTreeMap<(u16, u32, Vec<u8>), Vec<u8>>;

pub fn key_of(partition: u16, change: &Change<'_>) -> (u16, u32, Vec<u8>) {
    (partition, change.metadata().collection, change.key().into())
}

#[derive(Clone, Debug, Default)]
pub struct Checker {
    pub state: KeyValues,
    pub positions: Positions,
    pub changes: usize,
    pub rollbacks: Vec<(u16, u64)>,
    pub ends: Vec<(u16, EndReason)>,
}

impl Checker {
    pub fn seqno(&self, partition: u16) -> u64 {
        self.positions
            .get(partition)
            .map_or(0, |position| position.seqno().0)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let value = self.state.get(&(0, 0, key.into()))?;
        Some(str::from_utf8(value).unwrap())
    }

    pub fn apply(&mut self, batch: &Batch) {
        let partition = batch.partition();
        let (start, end) = (Seqno(self.seqno(partition)), batch.position().seqno());
        assert!(start < end, "a batch moves the position");
        let mut last = start;
        for change in batch {
            assert!(
                last < change.seqno() && change.seqno() <= end,
                "{change:?} after {last}"
            );
            last = change.seqno();
            let key = key_of(partition, &change);
            match change.op().is_tombstone() {
                true => self.state.remove(&key),
                false => self.state.insert(key, change.value().to_vec()),
            };
            self.changes += 1;
        }
        for change in batch.collection_changes() {
            if let CollectionChange::Dropped { id } = change {
                self.state
                    .retain(|key, _| (key.0, key.1) != (partition, id));
            }
        }
        let saved = Position::from_bytes(&batch.position().to_bytes()).unwrap();
        assert_eq!(&saved, batch.position());
        self.positions.set(saved);
    }

    /// Applies any event. It answers a rollback by starting over.
    pub fn handle(&mut self, feed: &mut Subscription, event: Event) {
        match event {
            Event::Batch(batch) => self.apply(&batch),
            Event::Rollback(rollback) => {
                self.rollbacks
                    .push((rollback.partition(), rollback.bound().0));
                self.forget(rollback.partition());
                feed.resume(rollback.start_over()).unwrap();
            }
            Event::End(end) => {
                self.ends.push((end.partition(), end.reason()));
                if end.reason() == EndReason::Deleted {
                    self.forget(end.partition());
                }
            }
            other => panic!("{other:?}"),
        }
    }

    fn forget(&mut self, partition: u16) {
        self.state.retain(|key, _| key.0 != partition);
        self.positions.set(Position::start(partition));
    }

    /// Handles events until a stepped engine has no more.
    pub fn drain(&mut self, feed: &mut Subscription, stepper: &mut Stepper<'_>) {
        while let Some(event) = next(feed, stepper) {
            self.handle(feed, event);
        }
    }

    /// Handles events, and blocks for them, until `done` returns true or the feed ends.
    pub fn follow(&mut self, feed: &mut Subscription, done: impl Fn(&Self) -> bool) {
        while !done(self)
            && let Some(event) = feed.recv_timeout(DEADLINE).unwrap()
        {
            self.handle(feed, event);
        }
    }
}
