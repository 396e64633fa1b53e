//! Synchronous writes, which commit only once a majority of a partition's copies has them.
//!
//! A [`Topology`] names the nodes that count. A [`Quorum`] tracks their acknowledgements, and
//! decides which prepares to commit or abort; `partition` then writes those entries. The host waits
//! for the result through a [`SyncWrite`]. Named subscribers wait for the same majority, and `names` has
//! what a copy saves for them.

mod delivery;
mod names;
mod quorum;
mod topology;

pub(crate) use delivery::PrepareKinds;
pub(crate) use names::{NamesState, NamesVersion};
pub(crate) use quorum::{NodeAck, PrepareWaiter, Quorum};
pub(crate) use topology::MAX_NODE_NAME_BYTES;
pub use topology::{Topology, TopologyError};

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::change::{DurabilityLevel, Seqno};
use crate::debug::debug_fields;
use crate::ready::{OneshotReceiver, block_on, oneshot};

/// What a synchronous write waits for, and for how long. A bare level waits for 30 seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Requirement {
    pub(crate) level: DurabilityLevel,
    pub(crate) timeout: Option<Duration>,
}

impl Requirement {
    /// Makes a requirement. With no timeout, the write stays open until it can commit.
    pub fn new(level: DurabilityLevel, timeout: Option<Duration>) -> Self {
        Self { level, timeout }
    }
}

impl From<DurabilityLevel> for Requirement {
    fn from(level: DurabilityLevel) -> Self {
        Self::new(level, Some(Duration::from_secs(30)))
    }
}

/// A synchronous write was not confirmed. It may still take effect: a replica that holds its
/// prepare will commit it if it is promoted. Read the key, or write it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Ambiguous {
    /// Too few copies had the write in time, so this copy aborted it.
    #[error("the write may or may not take effect: it timed out")]
    Timeout,
    /// A new topology has too few nodes for a majority, so this copy aborted the write.
    #[error("the write may or may not take effect: a majority is no longer possible")]
    Impossible,
    /// The partition stopped being active, or the engine closed. The prepare may still be open.
    #[error("the write may or may not take effect: the partition is no longer active here")]
    Interrupted,
}

/// The seqno of the commit, or why the write was not confirmed.
pub(crate) type SyncWriteResult = Result<Seqno, Ambiguous>;

/// A prepared write or transaction. Block on it or await it, for the seqno of its last commit.
///
/// Dropping the handle changes nothing: the write is committed or aborted all the same.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use std::time::Duration;
///
/// use seqfeed::{Ambiguous, DurabilityLevel, Edit, Requirement, Topology};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// // A topology of one node is its own majority.
/// engine.set_topology(0, Topology::new(["a"])?)?;
/// engine.prepare(0, Edit::put(b"balance", b"100"), DurabilityLevel::PersistOnMajority)?.wait()?;
/// assert_eq!(store.get(0, b"balance").unwrap(), b"100");
///
/// // With two nodes a write needs both, and b is not connected.
/// engine.set_topology(0, Topology::new(["a", "b"])?)?;
/// let briefly = Requirement::new(DurabilityLevel::Majority, Some(Duration::from_millis(10)));
/// let write = engine.prepare(0, Edit::put(b"balance", b"50"), briefly)?;
/// assert_eq!(write.wait(), Err(Ambiguous::Timeout));
/// assert_eq!(store.get(0, b"balance").unwrap(), b"100");
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[must_use = "the write is not durable until this says so"]
pub struct SyncWrite {
    prepared: Seqno,
    receiver: OneshotReceiver<SyncWriteResult>,
    outcome: Option<SyncWriteResult>,
}

impl SyncWrite {
    pub(crate) fn new(prepared: Seqno, receiver: OneshotReceiver<SyncWriteResult>) -> Self {
        Self {
            prepared,
            receiver,
            outcome: None,
        }
    }

    /// Returns the handle of a transaction with no edits, which has committed at seqno zero.
    pub(crate) fn empty() -> Self {
        let (sender, receiver) = oneshot();
        sender.send(Ok(Seqno::ZERO));
        Self::new(Seqno::ZERO, receiver)
    }

    /// The seqno of the prepare, or of a transaction's last.
    pub fn prepared_seqno(&self) -> Seqno {
        self.prepared
    }

    /// Blocks until the write has committed. Do not hold the host's write lock meanwhile.
    ///
    /// # Errors
    ///
    /// If the write cannot be confirmed.
    pub fn wait(mut self) -> Result<Seqno, Ambiguous> {
        block_on(None, |waker| self.poll_outcome(waker)).expect("only a deadline ends the wait")
    }

    /// Returns the outcome, if there is one yet. Takes a lock that is only ever held briefly.
    pub fn outcome(&mut self) -> Option<Result<Seqno, Ambiguous>> {
        let _ = self.poll_outcome(Waker::noop());
        self.outcome
    }

    fn poll_outcome(&mut self, waker: &Waker) -> Poll<SyncWriteResult> {
        if self.outcome.is_none()
            && let Poll::Ready(outcome) = self.receiver.poll(waker)
        {
            self.outcome = Some(outcome.unwrap_or(Err(Ambiguous::Interrupted)));
        }
        self.outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Future for SyncWrite {
    type Output = Result<Seqno, Ambiguous>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_outcome(context.waker())
    }
}

debug_fields!(SyncWrite { prepared, outcome });
