//! Changes of role and of topology.

use super::epoch::Epoch;
use super::error::{AdminError, Unavailable};
use super::lifecycle::save;
use super::session::Session;
use super::standing::{Role, Saved, Standing};
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::durability::Topology;
use crate::ledger::{Ending, Progress};
use crate::store::{Store, guard};
use crate::sync::Arc;

/// A role that the host asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Appointment<'a> {
    To(Role),
    ActiveAcceptingLoss,
    /// Fences the destination of a takeover, unless it is too late for that.
    ReplicaUnlessActive,
    /// Starts a branch even if it is active, which also stops a takeover that was about to fence it.
    /// Only a move to the node named is undone.
    ActiveAfresh(&'a str),
}

impl PartitionTable {
    pub(crate) fn appoint(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        to: Appointment<'_>,
    ) -> Result<(), AdminError> {
        self.check(partition)?;
        let mut session = self.session(store)?;
        let epoch = self.open_epoch(partition)?;
        let role = match to {
            Appointment::To(role) => role,
            Appointment::ActiveAfresh(node) if !epoch.can_move_to(node) => {
                return Err(epoch.not_active(partition).into());
            }
            Appointment::ActiveAcceptingLoss | Appointment::ActiveAfresh(_) => Role::Active,
            Appointment::ReplicaUnlessActive if epoch.standing.role == Role::Active => {
                return Err(AdminError::Active(partition));
            }
            Appointment::ReplicaUnlessActive => Role::Replica,
        };
        let mut next = Standing {
            role,
            moving_to: None,
            unconfirmed: false,
            ..epoch.standing.clone()
        };
        let undoes_a_move = matches!(
            to,
            Appointment::ReplicaUnlessActive | Appointment::ActiveAfresh(_)
        );
        if next == epoch.standing && !undoes_a_move {
            return Ok(());
        }
        if role == Role::Active {
            let high = self.head(partition).high();
            let partial = session.book(partition).ledger.progress.partial.is_some();
            if (partial || high < next.lost_through) && to != Appointment::ActiveAcceptingLoss {
                return Err(AdminError::WouldLose(partition));
            }
            next.failover = next.failover.branch(high, || self.random());
            next.lost_through = Seqno::ZERO;
            if partial {
                self.close_snapshot(&mut session, store, partition, &next)?;
            }
        }
        self.restate(&mut session, store, partition, next)?;
        // WAKE: the consumer, whose stream was for the old role. Models: `promotion_vs_consumer`.
        self.dismiss_feeder(session.book(partition), partition);
        Ok(())
    }

    /// Makes the part of a snapshot that a replica has into the start of the branch of `next`.
    /// The branch is saved first, so that no crash can leave it passing for the old history.
    fn close_snapshot(
        &self,
        session: &mut Session<'_>,
        store: &dyn Store,
        partition: PartitionId,
        next: &Standing,
    ) -> Result<(), AdminError> {
        let meanwhile = Standing {
            role: Role::Dead,
            lost_through: Seqno::MAX,
            ..next.clone()
        };
        self.restate(session, store, partition, meanwhile)?;
        self.dismiss_feeder(session.book(partition), partition);
        let mut draft = session.draft(partition)?;
        draft.ending = Ending::Summarised(Progress::default());
        // What the source had purged beyond this part is no longer of this history.
        let progress = &mut session.book(partition).ledger.progress;
        progress.purged = progress.purged.min(draft.high);
        Ok(session.commit(vec![draft]).map(drop)?)
    }

    /// Fences the source of a takeover by `node`, whose stream began in `origin`.
    pub(crate) fn retire(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        origin: &Epoch,
        node: &str,
    ) -> Result<Arc<Epoch>, AdminError> {
        let mut session = self.session(store)?;
        let epoch = self.open_epoch(partition)?;
        // Of two takeovers that began while it was active, the second loses, whatever its name.
        if !epoch.can_move_to(node)
            || !epoch.has_the_history_of(origin)
            || epoch.role() != origin.role()
        {
            return Err(epoch.not_active(partition).into());
        }
        if epoch.standing.role == Role::Active {
            let next = Standing {
                role: Role::Dead,
                moving_to: Some(node.to_owned()),
                ..epoch.standing.clone()
            };
            self.restate(&mut session, store, partition, next)?;
        }
        Ok(self.epoch(partition))
    }

    /// The new standing is saved after the data is durable, and before anyone can act on it.
    pub(super) fn restate(
        &self,
        session: &mut Session<'_>,
        store: &dyn Store,
        partition: PartitionId,
        next: Standing,
    ) -> Result<(), AdminError> {
        let mut lease = self.seize(partition)?;
        lease.fence();
        // A dead copy keeps its topology, for its successor or in case the move is undone.
        let topology = self
            .board(partition)
            .quorum
            .topology()
            .filter(|_| !next.role.follows())
            .cloned();
        let saved = Saved::Present(next.clone(), topology.clone());
        if let Err(cause) = guard(|| store.sync()).and_then(|()| save(store, partition, &saved)) {
            return Ok(self.settle(&mut session.books, lease, Err(cause))?);
        }
        tracing::info!(partition, role = %next.role, "a new role or history has been saved");
        lease.mark_synced();
        let mut epoch = self.epoch(partition).with_standing(next);
        if epoch.standing.role == Role::Active {
            epoch.cap_purge(self.head(partition).high());
        }
        // Locked first, so that no ack to the new epoch is cleared with those to the old.
        let mut board = self.board(partition);
        self.open(lease, epoch);
        let waiters = board.quorum.disown();
        board.quorum.set_topology(topology);
        drop((board, waiters));
        // WAKE: streams, which may have to end. Models: `role_change_vs_stream`.
        self.wake_all(partition);
        // WAKE: the engine's thread, to commit inherited prepares.
        // Models: `promotion_vs_idle_thread`.
        self.attention.notify(partition);
        Ok(())
    }

    pub(crate) fn set_topology(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        topology: Option<Topology>,
    ) -> Result<(), AdminError> {
        self.check(partition)?;
        let _books = self.books.lock();
        let epoch = self.open_epoch(partition)?;
        if epoch.standing.role != Role::Active {
            return Err(epoch.not_active(partition).into());
        }
        save(
            store,
            partition,
            &Saved::Present(epoch.standing.clone(), topology.clone()),
        )?;
        self.board(partition).quorum.set_topology(topology);
        // WAKE: the engine's thread, to judge open prepares afresh.
        // Models: `topology_vs_idle_thread`.
        self.attention.notify(partition);
        Ok(())
    }

    /// The current epoch, if the partition is active.
    pub(super) fn active_epoch(&self, partition: PartitionId) -> Result<Arc<Epoch>, Unavailable> {
        let epoch = self.open_epoch(partition)?;
        match epoch.role() {
            Some(Role::Active) => Ok(epoch),
            _ => Err(epoch.not_active(partition)),
        }
    }
}
