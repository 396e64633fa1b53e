//! One partition's open prepares, and the acknowledgements that they have. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{Ambiguous, Outcome, Topology};
use crate::change::{DurabilityLevel, Kind, OwnedEntry, Seqno};
use crate::engine_records::Progress;
use crate::ready::OneshotSender;
use crate::sync::Arc;

/// The writer of a prepare. One that was inherited, by a restart or a promotion, has none, and so
/// never times out: another copy may have committed it already.
#[derive(Debug)]
pub(crate) struct Waiter {
    pub(crate) sender: OneshotSender<Outcome>,
    pub(crate) timeout: Option<Duration>,
}

#[derive(Debug)]
struct Open {
    prepare: Arc<OwnedEntry>,
    waiter: Option<Waiter>,
    /// The timeout runs from when the engine's thread first sees the prepare.
    seen: Option<Instant>,
}

#[derive(Debug, Default)]
struct Ack {
    through: Seqno,
    /// A node without collections is sent only the default one's prepares, and vouches for no other.
    all_collections: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Quorum {
    topology: Option<Topology>,
    /// Each node's highest acknowledged prepare. A node outside the topology is kept for as long
    /// as its stream lasts, in case it is about to join.
    acks: BTreeMap<String, Ack>,
    open: VecDeque<Open>,
    progress: Progress,
    /// The high prepared seqno to go by until this snapshot from disk is durable. It may have left
    /// out prepares of any level.
    held_back: Option<(Seqno, Seqno)>,
}

/// What to do with the oldest open prepares, in order: `Ok` to commit, `Err` to abort.
pub(crate) type Verdicts = Vec<(Arc<OwnedEntry>, Result<(), Ambiguous>)>;

impl Open {
    fn needs(&self, at_least: DurabilityLevel) -> bool {
        matches!(self.prepare.kind(), Kind::Prepare(level) if level >= at_least)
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

    pub(crate) fn progress(&self) -> Progress {
        self.progress
    }

    pub(crate) fn set_progress(&mut self, progress: Progress) {
        self.progress = progress;
    }

    /// Call before [`Self::set_progress`], for a snapshot from disk that ends at `end`.
    pub(crate) fn hold_back_until_durable(&mut self, end: Seqno, durable: Seqno) {
        self.held_back = Some((self.high_prepared(durable, false), end));
    }

    pub(crate) fn open_prepares(&self) -> usize {
        self.open.len()
    }

    /// The last open prepare at or below `seqno`, or zero.
    pub(crate) fn last_open_through(&self, seqno: Seqno) -> Seqno {
        let count = (self.open).partition_point(|open| open.prepare.seqno() <= seqno);
        (count.checked_sub(1)).map_or(Seqno::ZERO, |last| self.open[last].prepare.seqno())
    }

    pub(crate) fn open(&mut self, prepare: Arc<OwnedEntry>, waiter: Option<Waiter>) {
        self.open.push_back(Open {
            prepare,
            waiter,
            seen: None,
        });
    }

    pub(crate) fn close(&mut self, prepared: Seqno) -> Option<Waiter> {
        let index = self
            .open
            .iter()
            .position(|open| open.prepare.seqno() == prepared)?;
        self.open.remove(index)?.waiter
    }

    /// The partition is no longer active. Dropping the result tells the writers so.
    #[must_use]
    pub(crate) fn disown(&mut self) -> Vec<Waiter> {
        self.acks.clear();
        self.open
            .iter_mut()
            .filter_map(|open| open.waiter.take())
            .collect()
    }

    pub(crate) fn is_inherited(&self, collection: u32, key: &[u8]) -> bool {
        let inherited = self.open.iter().take_while(|open| open.waiter.is_none());
        inherited
            .map(|open| open.prepare.entry())
            .any(|e| e.collection() == collection && e.key() == key)
    }

    pub(crate) fn acknowledge(&mut self, node: &str, through: Seqno, all_collections: bool) {
        match self.acks.get_mut(node) {
            Some(ack) if ack.through >= through => {}
            Some(ack) => {
                *ack = Ack {
                    through,
                    all_collections,
                }
            }
            None => drop(self.acks.insert(
                node.to_owned(),
                Ack {
                    through,
                    all_collections,
                },
            )),
        }
    }

    /// A node that starts a stream at `start` has nothing above it, whatever it said before.
    pub(crate) fn stream_started(&mut self, node: &str, start: Seqno) {
        if let Some(acked) = self.acks.get_mut(node) {
            acked.through = start.min(acked.through);
        }
    }

    pub(crate) fn stream_ended(&mut self, node: &str) {
        if !self
            .topology
            .iter()
            .flat_map(Topology::nodes)
            .any(|member| member == node)
        {
            self.acks.remove(node);
        }
    }

    /// The highest prepare that this copy has as its level asks, with none lacking below it.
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

    /// Prepares complete in order, so this stops at the first that must go on waiting.
    /// Also returns when that one times out.
    pub(crate) fn verdicts(&mut self, durable: Seqno, now: Instant) -> (Verdicts, Option<Instant>) {
        for open in self
            .open
            .iter_mut()
            .rev()
            .take_while(|open| open.seen.is_none())
        {
            open.seen = Some(now);
        }
        let (mut verdicts, possible) = (Verdicts::new(), self.allows_a_majority());
        let satisfied_here = self.high_prepared(durable, true);
        for open in &self.open {
            let (seqno, is_default) =
                (open.prepare.seqno(), open.prepare.entry().collection() == 0);
            let has_acked = |node: &str| {
                self.acks
                    .get(node)
                    .is_some_and(|ack| ack.through >= seqno && (ack.all_collections || is_default))
            };
            let is_satisfied =
                |topology: &Topology| topology.is_satisfied(seqno <= satisfied_here, has_acked);
            let verdict = if self.topology.as_ref().is_some_and(is_satisfied) {
                Ok(())
            } else if !possible && open.timeout().is_some() {
                Err(Ambiguous::Impossible)
            } else if open.deadline().is_some_and(|deadline| deadline <= now) {
                Err(Ambiguous::Timeout)
            } else {
                return (verdicts, open.deadline());
            };
            verdicts.push((Arc::clone(&open.prepare), verdict));
        }
        (verdicts, None)
    }
}
