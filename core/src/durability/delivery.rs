//! Which prepares a node has been sent, over all its streams of one partition.
//!
//! An acknowledgement covers all lower seqnos, but a stream may leave out the prepares of
//! transactions and of collections, and the next stream resumes above them. A `Quorum` keeps a
//! [`Delivery`] for each node, so that it does not count the node for those.

use crate::change::{OwnedEntry, Part, Seqno};

/// The prepares that a connection is sent, besides those of one key in the default collection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PrepareKinds {
    pub(crate) all_collections: bool,
    pub(crate) transactions: bool,
}

impl PrepareKinds {
    pub(super) fn include(self, prepare: &OwnedEntry) -> bool {
        (self.all_collections || prepare.entry().collection() == 0)
            && (self.transactions || prepare.kind().part() == Part::Only)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Delivery {
    /// The node may lack the prepares of transactions through this seqno.
    lacks_transactions_through: Seqno,
    /// The same, for the prepares outside the default collection.
    lacks_collections_through: Seqno,
    /// How far its last stream got, once that has ended.
    pub(super) ended_at: Option<Seqno>,
}

impl Delivery {
    /// The delivery to a node that has had no stream from this copy while it was active.
    pub(super) const NONE: Self = Self {
        lacks_transactions_through: Seqno::ZERO,
        lacks_collections_through: Seqno::ZERO,
        ended_at: Some(Seqno::ZERO),
    };

    /// Returns the delivery once a stream of `kinds` has started after `start`.
    ///
    /// What the node got from another source is not trusted to include transactions. It is trusted
    /// for collections, since a copy that had followed without them would lack their rows too.
    pub(super) fn resumed(self, start: Seqno, kinds: PrepareKinds) -> Self {
        let lacks_through = |is_sent, before: Seqno| match is_sent {
            true => before.min(start),
            false => Seqno::MAX,
        };
        let transactions = match self.ended_at.is_some_and(|end| end < start) {
            true => start,
            false => self.lacks_transactions_through,
        };
        let collections = self.lacks_collections_through;
        Self {
            lacks_transactions_through: lacks_through(kinds.transactions, transactions),
            lacks_collections_through: lacks_through(kinds.all_collections, collections),
            ended_at: None,
        }
    }

    /// Whether the node has `prepare`, if it has come so far.
    pub(super) fn includes(self, prepare: &OwnedEntry) -> bool {
        let kinds = PrepareKinds {
            all_collections: prepare.seqno() > self.lacks_collections_through,
            transactions: prepare.seqno() > self.lacks_transactions_through,
        };
        kinds.include(prepare)
    }
}
