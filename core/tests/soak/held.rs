//! Batches that are kept while the log is overwritten, and must not change. Subscribers, the
//! auditor thread and the pinner thread all hold them, and verify a checksum on release.

use std::collections::VecDeque;
use std::iter;
use std::sync::mpsc::Receiver;

use seqfeed::{Batch, Event, Request};

use crate::Round;
use crate::data::{BUDGET_BYTES, SEGMENT_BYTES};
use crate::paths::RarePath;

const AUDITED_BATCHES: usize = 8;
/// This is twice the number of subscriptions whose pin limits add up to the engine's.
const PINNING_SUBSCRIPTIONS: usize = 16;

/// A batch, with the checksum that it had on arrival.
pub struct HeldBatch {
    pub batch: Batch,
    fingerprint: u32,
    /// The batch has a key twice, so it must be from memory. Other batches may be too.
    pub is_from_memory: bool,
}

impl HeldBatch {
    pub fn new(batch: Batch) -> Self {
        let mut keys = Vec::from_iter(batch.changes().map(|change| change.key()));
        keys.sort_unstable();
        Self {
            is_from_memory: keys.windows(2).any(|pair| pair[0] == pair[1]),
            fingerprint: fingerprint(&batch),
            batch,
        }
    }

    pub fn release(self) {
        let batch = &self.batch;
        assert_eq!(fingerprint(batch), self.fingerprint, "{batch:?} changed");
    }
}

fn fingerprint(batch: &Batch) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for change in batch {
        hasher.update(&change.seqno().0.to_be_bytes());
        hasher.update(change.key());
        hasher.update(change.value());
    }
    hasher.finalize()
}

pub fn release_all_but(held: &mut VecDeque<HeldBatch>, newest: usize) {
    let surplus = held.len().saturating_sub(newest);
    held.drain(..surplus).for_each(HeldBatch::release);
}

/// Keeps other threads' batches for a while, reads them, and drops them.
pub fn audit(batches: Receiver<HeldBatch>, round: &Round<'_>) {
    let mut kept = VecDeque::new();
    for held in batches {
        round.paths.hit(RarePath::BatchOnAnotherThread);
        kept.push_back(held);
        release_all_but(&mut kept, AUDITED_BATCHES);
    }
    release_all_but(&mut kept, 0);
}

/// Pins as much of the log as it can, through one subscription after another.
pub fn pin_log(round: &Round<'_>) {
    let mut kept = Vec::new();
    for _ in 0..PINNING_SUBSCRIPTIONS {
        let request = Request::from_now().include_buffered();
        let mut feed = round.engine.subscribe(request).unwrap();
        round.progress.stall(1);
        let batches = iter::from_fn(|| match feed.try_recv() {
            Ok(Some(Event::Batch(batch))) => Some(HeldBatch::new(batch)),
            _ => None,
        });
        kept.extend(batches.take(8));
        let pinned_bytes = round.engine.stats().pinned_bytes as usize;
        if pinned_bytes + SEGMENT_BYTES > BUDGET_BYTES / 2 {
            round.paths.hit(RarePath::EnginePinLimit);
        }
    }
    round.progress.stall(8);
    kept.into_iter().for_each(HeldBatch::release);
}
