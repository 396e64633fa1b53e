//! The compactor's writes, which wait here in small pieces until a commit carries them.
//!
//! A job is an async function only so that it can stop between steps. No runtime is involved: each
//! `await` returns to the compactor, which polls the job again once [`PieceQueue::is_blocking`] is
//! false. Pieces are committed in order, and the history is valid after each.

use std::collections::VecDeque;
use std::task::Poll;

use crate::stores::map::batch::WriteBatch;
use crate::stores::map::history::History;
use crate::stores::map::manifest::HistoryManifest;
use crate::sync::{Arc, Mutex};

/// A job pauses while this many pieces are queued.
const MAX_PIECES: usize = 8;

#[derive(Default)]
pub(in crate::stores::map) struct PieceQueue {
    pieces: VecDeque<WriteBatch>,
    /// Whether a commit that is under way has taken some.
    is_committing: bool,
    /// Whether the job is about to read what it has written.
    must_drain: bool,
    /// Whether a job or a commit has failed, so that a piece may be missing from the map. No later
    /// piece may then be committed.
    pub(super) has_failed: bool,
}

impl PieceQueue {
    pub(super) fn has_pieces(&self) -> bool {
        !self.pieces.is_empty()
    }

    fn drain_after(&mut self, piece: Option<WriteBatch>) {
        self.pieces.extend(piece);
        self.must_drain = true;
    }

    pub(super) fn is_blocking(&mut self) -> bool {
        self.must_drain &= self.has_pieces() || self.is_committing;
        self.has_failed || self.must_drain || self.pieces.len() >= MAX_PIECES
    }

    /// Moves pieces into `batch` until they come to `bytes`. If this returns true, the caller must
    /// report the commit's outcome.
    pub(in crate::stores::map) fn take(&mut self, bytes: usize, batch: &mut WriteBatch) -> bool {
        let limit = batch.bytes().saturating_add(bytes);
        while !self.has_failed
            && batch.bytes() < limit
            && let Some(piece) = self.pieces.pop_front()
        {
            batch.absorb(piece);
            self.is_committing = true;
        }
        self.is_committing
    }

    pub(in crate::stores::map) fn report(&mut self, is_committed: bool) {
        self.is_committing = false;
        self.has_failed |= !is_committed;
    }
}

/// What the jobs share.
pub(in crate::stores::map) struct JobContext {
    pub(in crate::stores::map) history: Arc<History>,
    pub(in crate::stores::map) queue: Mutex<PieceQueue>,
    /// As it will be once every piece has been committed.
    pub(in crate::stores::map) manifest: Mutex<HistoryManifest>,
}

impl JobContext {
    pub(super) fn is_full(&self, batch: &WriteBatch) -> bool {
        batch.bytes() >= self.history.options.sizes.piece_bytes
    }

    /// Changes the manifest, and writes it to `batch`, which must be sent next.
    pub(in crate::stores::map) fn change_manifest(
        &self,
        batch: &mut WriteBatch,
        change: impl FnOnce(&mut HistoryManifest),
    ) {
        let mut manifest = self.manifest.lock();
        change(&mut manifest);
        manifest.write(batch);
    }

    /// Queues what `batch` has, and ends the job's step.
    pub(super) async fn send(&self, batch: &mut WriteBatch) {
        if batch.bytes() > 0 {
            self.queue.lock().pieces.push_back(std::mem::take(batch));
        }
        end_step().await;
    }

    /// As [`send`](Self::send), but only if `batch` has a whole piece.
    pub(super) async fn send_if_full(&self, batch: &mut WriteBatch) {
        if self.is_full(batch) {
            self.send(batch).await;
        }
    }

    /// Queues what `batch` has, and returns once every piece has been committed.
    pub(super) async fn send_and_drain(&self, batch: &mut WriteBatch) {
        let piece = (batch.bytes() > 0).then(|| std::mem::take(batch));
        self.queue.lock().drain_after(piece);
        end_step().await;
    }
}

/// Returns to the compactor, so that no step is long.
pub(super) fn end_step() -> impl Future<Output = ()> {
    let mut is_resumed = false;
    std::future::poll_fn(move |_| match std::mem::replace(&mut is_resumed, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
}
