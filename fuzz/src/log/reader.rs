//! The subscribers of the `log` target, which compare each batch with what was published.

use std::collections::BTreeMap;

use seqfeed::{
    Batch, Change, Engine, Event, Op, Partition, Position, Request, Seqno, Subscription,
    TryRecvError,
};

use super::{PARTITIONS, Published, SEGMENT_BYTES};

type AllPublished = [Published; PARTITIONS as usize];
/// The seqno of each live key.
type LiveKeys = BTreeMap<&'static [u8], Seqno>;

fn apply(keys: &mut LiveKeys, changes: &[Change<'static>]) {
    for change in changes {
        match change.op() {
            Op::Put => keys.insert(change.key(), change.seqno()),
            _ => keys.remove(change.key()),
        };
    }
}

impl Published {
    fn between(&self, after: Seqno, through: Seqno) -> &[Change<'static>] {
        let count = |seqno| (self.changes).partition_point(|change| change.seqno() <= seqno);
        &self.changes[count(after)..count(through)]
    }

    fn keys_at(&self, seqno: Seqno) -> LiveKeys {
        let mut keys = LiveKeys::new();
        apply(&mut keys, self.between(Seqno::ZERO, seqno));
        keys
    }
}

/// A batch, and the changes that it had when it came.
pub(super) struct HeldBatch {
    batch: Batch,
    expected: Vec<Change<'static>>,
}

impl HeldBatch {
    pub(super) fn check(&self) {
        assert_eq!(Vec::from_iter(self.batch.changes()), self.expected);
    }

    pub(super) fn milestone(&self) -> &'static str {
        let lens = || self.expected.iter().map(|change| change.value().len());
        if self.batch.is_compacted() {
            "batch from the store"
        } else if lens().any(|len| len > SEGMENT_BYTES) {
            "record larger than a segment"
        } else if lens().sum::<usize>() > SEGMENT_BYTES {
            "batch of several segments"
        } else {
            "batch from memory"
        }
    }
}

pub(super) struct Reader {
    subscription: Subscription,
    sees_buffered: bool,
    /// For each partition, how far it has read and what it then holds.
    copies: Vec<(Seqno, LiveKeys)>,
}

impl Reader {
    pub(super) fn new(
        engine: &Engine,
        is_from_now: bool,
        sees_buffered: bool,
        published: &AllPublished,
    ) -> Self {
        let mut request = match is_from_now {
            true => Request::from_now(),
            false => Request::from_start(),
        };
        if sees_buffered {
            request = request.include_buffered();
        }
        let subscription = engine.subscribe(request).unwrap();
        let copies = (0..).zip(published).map(|(id, published)| {
            let start = (subscription.position(id)).map_or(Seqno::ZERO, Position::seqno);
            (start, published.keys_at(start))
        });
        Self {
            copies: copies.collect(),
            subscription,
            sees_buffered,
        }
    }

    pub(super) fn next(
        &mut self,
        partitions: &[Partition],
        published: &AllPublished,
    ) -> Option<HeldBatch> {
        let batch = match self.subscription.try_recv() {
            Ok(Some(Event::Batch(batch))) => batch,
            Err(TryRecvError::Empty) => return None,
            // Nothing is ever lost or purged here, so there is no reason for a rollback.
            other => panic!("{other:?}"),
        };
        let id = usize::from(batch.partition());
        let (published, (seqno, keys)) = (&published[id], &mut self.copies[id]);
        let after = std::mem::replace(seqno, batch.position().seqno());
        let visible = match self.sees_buffered {
            true => partitions[id].high_seqno(),
            false => partitions[id].durable_seqno(),
        };
        assert!(after <= *seqno && *seqno <= visible);

        let mut expected = published.between(after, *seqno).to_vec();
        if batch.is_compacted() {
            let seqnos = Vec::from_iter(batch.changes().map(|change| change.seqno()));
            expected.retain(|change| seqnos.contains(&change.seqno()));
        }
        apply(keys, &expected);
        if batch.is_consistent() {
            assert!(*seqno == Seqno::ZERO || published.ends.contains(seqno));
            assert_eq!(*keys, published.keys_at(*seqno));
        }
        let held = HeldBatch { batch, expected };
        held.check();
        Some(held)
    }

    pub(super) fn assert_caught_up(&self, published: &AllPublished) {
        for ((seqno, keys), published) in self.copies.iter().zip(published) {
            assert_eq!(*seqno, published.ends.last().copied().unwrap_or_default());
            assert_eq!(*keys, published.keys_at(Seqno::MAX));
        }
    }
}
