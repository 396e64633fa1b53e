//! What connections and the engine tell each other through a partition's board.

use super::board::Book;
use super::epoch::{Epoch, Status};
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::{Membership, ReplicaStream, Role};
use crate::durability::Quorum;
use crate::ledger::Ledger;
use crate::log::Seized;
use crate::ready::ReadySet;
use crate::sync::Arc;

/// Why a consumer cannot have a stream.
pub(crate) enum FeedRefused {
    NotAReplica,
    Taken,
}

impl PartitionTable {
    /// Starts the book and the board afresh. Waiting writers and the consumer hear of it.
    pub(super) fn start_books(
        &self,
        books: &mut [Book],
        lease: &mut Seized<'_>,
        ledger: Ledger,
        membership: Membership,
        stored_high: Seqno,
    ) {
        let partition = lease.partition();
        let mut quorum = Quorum::default();
        quorum.set_topology(membership.topology.clone());
        quorum.set_progress(ledger.progress);
        ledger
            .prepares()
            .for_each(|prepare| quorum.open(Arc::clone(prepare), None));
        let book = &mut books[usize::from(partition)];
        let mut board = self.board(partition);
        let old = std::mem::replace(&mut board.quorum, quorum);
        (board.membership, board.opened_at) = (membership, stored_high);
        board.witness_at.take_if(|_| !book.rewinding);
        drop((board, old));
        lease.set_locked_keys(ledger.prepared_keys().clone());
        self.set_manifest(partition, ledger.manifest());
        (book.ledger, book.stored_high) = (ledger, stored_high);
        if !std::mem::take(&mut book.rewinding) {
            // WAKE: the consumer, whose replica has changed under it. Models: `delete_vs_consumer`.
            self.dismiss_feeder(book, partition);
        }
    }

    pub(crate) fn is_consistent(&self, partition: PartitionId) -> bool {
        self.board(partition).quorum.progress().partial.is_none()
    }

    /// Runs `change` on the quorum, if the partition is still active on the history of `epoch`.
    pub(crate) fn with_quorum(
        &self,
        partition: PartitionId,
        epoch: &Epoch,
        change: impl FnOnce(&mut Quorum),
    ) {
        let mut board = self.board(partition);
        // Under the lock: a change of role replaces the epoch before it clears the acks.
        let current = self.epoch(partition);
        if current.role() != Some(Role::Active) || !current.has_the_history_of(epoch) {
            return;
        }
        change(&mut board.quorum);
        let may_resolve = board.quorum.open_prepares() > 0;
        drop(board);
        if may_resolve {
            // WAKE: the engine's thread, to commit. Models: `ack_vs_idle_thread`.
            self.attention.notify(partition);
        }
    }

    pub(crate) fn claim_feed(
        &self,
        partition: PartitionId,
        feeder: &Arc<ReadySet>,
    ) -> Result<(), FeedRefused> {
        self.check(partition)
            .map_err(|_| FeedRefused::NotAReplica)?;
        let mut board = self.board(partition);
        // One that is going back will be a replica again by the time that the stream begins.
        let epoch = self.epoch(partition);
        if !epoch.state.role.follows() || matches!(epoch.status, Status::Fenced(_)) {
            return Err(FeedRefused::NotAReplica);
        }
        if board.feeder.is_some() {
            return Err(FeedRefused::Taken);
        }
        board.feeder = Some(Arc::clone(feeder));
        Ok(())
    }

    pub(crate) fn release_feed(&self, partition: PartitionId, feeder: &Arc<ReadySet>) {
        let mut board = self.board(partition);
        if (board.feeder.take_if(|holder| Arc::ptr_eq(holder, feeder))).is_some() {
            board.source = None;
        }
    }

    /// Notes that the replica `name` has a stream. [`Self::replica_left`] must follow.
    pub(crate) fn replica_joined(&self, partition: PartitionId, name: &str) {
        let replicas = &mut self.board(partition).replicas;
        match replicas.iter_mut().find(|replica| replica.name == name) {
            Some(replica) => replica.streams += 1,
            None => replicas.push(ReplicaStream {
                name: name.to_owned(),
                streams: 1,
                sent: Seqno::ZERO,
            }),
        }
    }

    /// Only a member of the chain is remembered, for its lag.
    pub(crate) fn replica_left(&self, partition: PartitionId, name: &str, sent: Seqno) {
        let board = &mut *self.board(partition);
        board.replicas.retain_mut(|replica| {
            if replica.name == name {
                (replica.streams, replica.sent) = (replica.streams.saturating_sub(1), sent);
            }
            replica.streams > 0 || board.membership.is_in_chain(&replica.name)
        });
    }

    /// The seqno for a consumer to acknowledge. `None` if it has been dismissed.
    pub(crate) fn ack_for(&self, partition: PartitionId, feeder: &Arc<ReadySet>) -> Option<Seqno> {
        let (_, durable) = self.watermark(partition);
        let board = self.board(partition);
        let is_feeder = board
            .feeder
            .as_ref()
            .is_some_and(|holder| Arc::ptr_eq(holder, feeder));
        is_feeder.then(|| board.quorum.high_prepared(durable, false))
    }

    /// Has the consumer look at what it can acknowledge.
    pub(super) fn notify_feeder(&self, partition: PartitionId) {
        let feeder = self.board(partition).feeder.clone();
        // WAKE: the consumer may be asleep. Models: `seqno_ack_vs_sync`.
        feeder.inspect(|feeder| feeder.notify(partition));
    }

    /// Nothing more that the consumer has sent, or will send, is applied.
    pub(super) fn dismiss_feeder(&self, book: &mut Book, partition: PartitionId) {
        book.generation += 1;
        let mut board = self.board(partition);
        let feeder = board.feeder.take();
        board.source = None;
        drop(board);
        // WAKE: the consumer, to end its stream. Models: `promotion_vs_consumer`.
        feeder.inspect(|feeder| feeder.notify(partition));
    }

    /// Tells waiting writers and the consumer that the engine has closed.
    pub(super) fn close_board(&self, partition: PartitionId) {
        let waiters = self.board(partition).quorum.disown();
        drop(waiters);
        // WAKE: the consumer, to disconnect. Models: `close_vs_consumer`.
        self.notify_feeder(partition);
    }
}
