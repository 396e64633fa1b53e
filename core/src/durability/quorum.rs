//! One partition's open prepares, and the replicas' acknowledgements of them.
//!
//! A `Quorum` is part of the partition's replication state, and does no I/O. Producers record
//! acknowledgements in it, and the writer thread asks it which prepares to commit or abort.
//! Prepares complete in seqno order, and those of one transaction get one decision. `durable` is
//! always the seqno that the store has synced up to.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::delivery::{Delivery, PrepareKinds};
use super::{Ambiguous, SyncWriteResult, Topology};
use crate::change::{DurabilityLevel, EntryKind, OwnedEntry, Part, Seqno};
use crate::engine_records::PartitionProgress;
use crate::ready::OneshotSender;
use crate::sync::Arc;

/// With more deliveries than this, a node outside the topology is forgotten when its stream ends.
const MAX_DELIVERIES: usize = 64;

/// The caller that waits for a prepare. A prepare inherited through a restart or a promotion has no
/// waiter, and so never times out: another copy may have committed it already.
#[derive(Debug)]
pub(crate) struct PrepareWaiter {
    pub(crate) sender: OneshotSender<SyncWriteResult>,
    pub(crate) timeout: Option<Duration>,
}

#[derive(Debug)]
struct OpenPrepare {
    prepare: Arc<OwnedEntry>,
    waiter: Option<PrepareWaiter>,
    /// When the writer thread first saw the prepare. The timeout runs from then.
    seen: Option<Instant>,
}

/// A node's acknowledgement, which counts only for the kinds of prepare that the node is sent.
#[derive(Debug)]
pub(crate) struct NodeAck {
    pub(crate) through: Seqno,
    pub(crate) kinds: PrepareKinds,
}

impl NodeAck {
    fn covers(&self, prepare: &OwnedEntry) -> bool {
        self.through >= prepare.seqno() && self.kinds.include(prepare)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Quorum {
    topology: Option<Topology>,
    /// Each node's highest acknowledged prepare. A node outside the topology is kept for as long
    /// as its stream lasts, in case it is about to join.
    acks: BTreeMap<String, NodeAck>,
    /// What each node has been sent since this copy became active.
    deliveries: BTreeMap<String, Delivery>,
    /// The open prepares, in seqno order. Inherited ones come first.
    open: VecDeque<OpenPrepare>,
    progress: PartitionProgress,
    /// The high prepared seqno from before a snapshot from disk, and that snapshot's end. The
    /// former applies until the end is durable, because the snapshot may have left out prepares of
    /// any level.
    held_back: Option<(Seqno, Seqno)>,
}

/// What to do with the prepares of each of the oldest transactions, in order: `Ok` to commit them,
/// `Err` to abort them.
pub(crate) type PrepareDecisions = Vec<(Vec<Arc<OwnedEntry>>, Result<(), Ambiguous>)>;

impl OpenPrepare {
    fn needs(&self, at_least: DurabilityLevel) -> bool {
        matches!(self.prepare.kind(), EntryKind::Prepare(level, _) if level >= at_least)
    }

    fn timeout(&self) -> Option<Duration> {
        self.waiter.as_ref()?.timeout
    }

    fn deadline(&self) -> Option<Instant> {
        self.seen?.checked_add(self.timeout()?)
    }
}

impl Quorum {
    pub(crate) fn topology(&self) -> Option<&Topology> {
        self.topology.as_ref()
    }

    pub(crate) fn set_topology(&mut self, topology: Option<Topology>) {
        self.topology = topology;
    }

    pub(crate) fn allows_a_majority(&self) -> bool {
        self.topology
            .as_ref()
            .is_some_and(Topology::allows_a_majority)
    }

    pub(crate) fn progress(&self) -> PartitionProgress {
        self.progress
    }

    pub(crate) fn set_progress(&mut self, progress: PartitionProgress) {
        self.progress = progress;
    }

    /// Keeps the high prepared seqno where it is until the snapshot from disk that ends at `end` is
    /// durable. Call this before [`Self::set_progress`].
    pub(crate) fn hold_back_until_durable(&mut self, end: Seqno, durable: Seqno) {
        self.held_back = Some((self.high_prepared(durable, false), end));
    }

    pub(crate) fn open_prepares(&self) -> usize {
        self.open.len()
    }

    pub(crate) fn has_open_transaction(&self) -> bool {
        (self.open.iter()).any(|open| open.prepare.kind().part() != Part::Only)
    }

    /// Returns the seqno of the last open prepare at or below `seqno`, or zero.
    pub(crate) fn last_open_through(&self, seqno: Seqno) -> Seqno {
        let count = (self.open).partition_point(|open| open.prepare.seqno() <= seqno);
        (count.checked_sub(1)).map_or(Seqno::ZERO, |last| self.open[last].prepare.seqno())
    }

    pub(crate) fn open(&mut self, prepare: Arc<OwnedEntry>, waiter: Option<PrepareWaiter>) {
        self.open.push_back(OpenPrepare {
            prepare,
            waiter,
            seen: None,
        });
    }

    pub(crate) fn close(&mut self, prepared: Seqno) -> Option<PrepareWaiter> {
        let is_prepare = |open: &OpenPrepare| open.prepare.seqno() == prepared;
        let index = self.open.iter().position(is_prepare)?;
        self.open.remove(index)?.waiter
    }

    /// Forgets the acknowledgements and takes the waiters, once the partition is no longer active.
    /// Dropping a waiter ends its write with [`Ambiguous::Interrupted`].
    #[must_use]
    pub(crate) fn step_down(&mut self) -> Vec<PrepareWaiter> {
        self.acks.clear();
        self.deliveries.clear();
        self.open
            .iter_mut()
            .filter_map(|open| open.waiter.take())
            .collect()
    }

    /// Whether the key has an open prepare from before a restart or a promotion.
    pub(crate) fn is_inherited(&self, collection: u32, key: &[u8]) -> bool {
        let inherited = self.open.iter().take_while(|open| open.waiter.is_none());
        inherited
            .map(|open| open.prepare.entry())
            .any(|entry| entry.collection() == collection && entry.key() == key)
    }

    pub(crate) fn acknowledge(&mut self, node: &str, ack: NodeAck) {
        match self.acks.get_mut(node) {
            Some(known) if known.through >= ack.through => {}
            Some(known) => *known = ack,
            None => _ = self.acks.insert(node.to_owned(), ack),
        }
    }

    /// Records a stream that starts after `start`. It lowers the node's acknowledgement to `whole`,
    /// since the node has no whole snapshot above that.
    pub(crate) fn stream_started(
        &mut self,
        node: &str,
        (whole, start): (Seqno, Seqno),
        kinds: PrepareKinds,
    ) {
        if let Some(acked) = self.acks.get_mut(node) {
            acked.through = whole.min(acked.through);
        }
        let delivery = self.resumed(node, start, kinds);
        self.deliveries.insert(node.to_owned(), delivery);
    }

    fn resumed(&self, node: &str, start: Seqno, kinds: PrepareKinds) -> Delivery {
        let before = self.deliveries.get(node).unwrap_or(&Delivery::NONE);
        before.resumed(start, kinds)
    }

    /// Whether a stream that starts after `start` may leave the node without an open prepare.
    pub(crate) fn may_lack_prepares(&self, node: &str, start: Seqno, kinds: PrepareKinds) -> bool {
        let delivery = self.resumed(node, start, kinds);
        let mut passed = (self.open.iter()).take_while(|open| open.prepare.seqno() <= start);
        passed.any(|open| !delivery.includes(&open.prepare))
    }

    /// A node outside the topology is remembered only while a prepare that it has passed is open.
    pub(crate) fn stream_ended(&mut self, node: &str, sent: Seqno) {
        let is_member = |node: &str| {
            let mut members = self.topology.iter().flat_map(Topology::nodes);
            members.any(|member| member == node)
        };
        if !is_member(node) {
            self.acks.remove(node);
        }
        if let Some(delivery) = self.deliveries.get_mut(node) {
            // A connection that has died unnoticed can end after the one that replaced it.
            delivery.ended_at = delivery.ended_at.max(Some(sent));
        }
        let first_open = (self.open.front()).map_or(Seqno::MAX, |open| open.prepare.seqno());
        let has_room = self.deliveries.len() <= MAX_DELIVERIES;
        self.deliveries.retain(|name, delivery| {
            let is_needed = |sent| first_open <= sent && (has_room || name != node);
            is_member(name) || delivery.ended_at.is_none_or(is_needed)
        });
    }

    /// Returns the highest seqno through which this copy holds every prepare as its level requires:
    /// in memory, or persisted.
    pub(crate) fn high_prepared(&self, durable: Seqno, is_active: bool) -> Seqno {
        let persists = match is_active {
            true => DurabilityLevel::MajorityAndPersistOnActive,
            false => DurabilityLevel::PersistOnMajority,
        };
        let high = match self.held_back {
            Some((before, end)) if durable < end => before,
            _ => self.progress.high_prepared,
        };
        let mut satisfied = self.progress.high_completed;
        for open in &self.open {
            if open.needs(persists) && open.prepare.seqno() > durable {
                return high.min(satisfied);
            }
            satisfied = open.prepare.seqno();
        }
        high
    }

    /// Decides the oldest transactions, and stops at the first that must keep waiting. Also returns
    /// when that one times out.
    pub(crate) fn decide(
        &mut self,
        durable: Seqno,
        now: Instant,
    ) -> (PrepareDecisions, Option<Instant>) {
        let newest_first = self.open.iter_mut().rev();
        for open in newest_first.take_while(|open| open.seen.is_none()) {
            open.seen = Some(now);
        }
        let (mut decisions, possible) = (PrepareDecisions::new(), self.allows_a_majority());
        let satisfied_here = self.high_prepared(durable, true);
        let all = &*self.open.make_contiguous();
        for transaction in all.chunk_by(|earlier, next| next.prepare.continues(&earlier.prepare)) {
            // They share a level and a timeout, and a copy that has the last has them all.
            let open = &transaction[transaction.len() - 1];
            let seqno = open.prepare.seqno();
            // Nothing shows who was sent an inherited prepare, and no host is told of its commit.
            let was_sent = |node: &str| {
                let includes = |delivery: &Delivery| delivery.includes(&transaction[0].prepare);
                open.waiter.is_none() || self.deliveries.get(node).is_none_or(includes)
            };
            let has_acked = |node: &str| {
                (self.acks.get(node)).is_some_and(|ack| ack.covers(&open.prepare)) && was_sent(node)
            };
            let is_satisfied =
                |topology: &Topology| topology.is_satisfied(seqno <= satisfied_here, has_acked);
            let decision = if self.topology.as_ref().is_some_and(is_satisfied) {
                Ok(())
            } else if !possible && open.timeout().is_some() {
                Err(Ambiguous::Impossible)
            } else if open.deadline().is_some_and(|deadline| deadline <= now) {
                Err(Ambiguous::Timeout)
            } else {
                return (decisions, open.deadline());
            };
            let prepares = transaction.iter().map(|open| Arc::clone(&open.prepare));
            decisions.push((prepares.collect(), decision));
        }
        (decisions, None)
    }
}
