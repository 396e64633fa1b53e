//! A message and its id.
//!
//! The id names the run that sent it, so that no two runs ever use the same one. Otherwise the broker's
//! removal of duplicates could corrupt the stream: a resumed feed may be compacted differently, and an
//! old version of a key would then be stored, and the newer one after it dropped. `resume` finds what
//! the last run has published instead.

use std::fmt;

use bytes::Bytes;
use seqfeed::PartitionId;

pub struct Message {
    pub id: MessageId,
    pub body: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageId {
    pub partition: PartitionId,
    pub branch: u64,
    /// The seqno of the change. A message that is no change repeats that of the partition's last
    /// change, or has zero.
    pub seqno: u64,
    /// The partition's count of rollbacks, which includes this message if it is one.
    pub rollbacks: u64,
    /// A random number for each run.
    pub run: u64,
    /// The count of the run's earlier messages.
    pub number: u64,
}

impl MessageId {
    /// Returns `None` for the id of another program's message.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mut next = |radix| u64::from_str_radix(parts.next()?, radix).ok();
        let id = Self {
            partition: next(10)?.try_into().ok()?,
            branch: next(16)?,
            seqno: next(10)?,
            rollbacks: next(10)?,
            run: next(16)?,
            number: next(10)?,
        };
        parts.next().is_none().then_some(id)
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            partition,
            branch,
            seqno,
            rollbacks,
            run,
            number,
        } = self;
        write!(
            f,
            "{partition}-{branch:x}-{seqno}-{rollbacks}-{run:x}-{number}"
        )
    }
}
