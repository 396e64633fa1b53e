//! Tells the caller when a node is lost and regained, once for each outage.

use std::collections::BTreeSet;
use std::fmt;

use super::Address;
use crate::change::PartitionId;
use crate::net::error::{Error, list};
use crate::store_api::with_causes;
use crate::sync::{Arc, Mutex};

/// Something that a client of a cluster deals with by itself, and a person may want to know. Its
/// text may quote a peer's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Notice<'a> {
    /// A node does not answer, or keeps refusing.
    #[non_exhaustive]
    Lost {
        /// The node's address.
        address: &'a str,
        /// The first failure of this outage.
        cause: &'a Error,
    },
    /// A node that was lost works again.
    #[non_exhaustive]
    Regained {
        /// The node's address.
        address: &'a str,
    },
    /// A subscription waits for these partitions, since no node that it knows has them active.
    NoActiveCopy(&'a [PartitionId]),
}

impl fmt::Display for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Lost { address, cause } => write!(f, "lost {address}: {}", with_causes(cause)),
            Self::Regained { address } => write!(f, "regained {address}"),
            Self::NoActiveCopy(ids) => write!(f, "waiting for an active copy of {}", list(ids)),
        }
    }
}

pub(super) type NoticeHandler = Arc<dyn Fn(Notice<'_>) + Send + Sync>;

/// Which of the two connections to a node has failed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    Survey,
    Feed,
}

/// A node is lost while either of its connections fails.
#[derive(Clone)]
pub(super) struct Outages {
    handler: Option<NoticeHandler>,
    failing: Arc<Mutex<BTreeSet<(Address, Purpose)>>>,
}

impl Outages {
    pub(super) fn new(handler: Option<NoticeHandler>) -> Self {
        Self {
            handler,
            failing: Arc::new(Mutex::new(BTreeSet::new())),
        }
    }

    pub(super) fn notify(&self, notice: Notice<'_>) {
        if let Some(handler) = &self.handler {
            handler(notice);
        }
    }

    /// Records that a connection has failed, or with `None` that it works.
    pub(super) fn record(&self, address: &Address, purpose: Purpose, failure: Option<&Error>) {
        let mut failing = self.failing.lock();
        let is_lost = |failing: &BTreeSet<(Address, _)>| failing.iter().any(|it| it.0 == *address);
        let (was_lost, entry) = (is_lost(&failing), (Arc::clone(address), purpose));
        match failure {
            Some(_) => failing.insert(entry),
            None => failing.remove(&entry),
        };
        // The handler is called under the lock, so that a node's notices keep their order.
        match failure {
            _ if is_lost(&failing) == was_lost => {}
            Some(cause) => self.notify(Notice::Lost { address, cause }),
            None => self.notify(Notice::Regained { address }),
        }
    }

    /// Forgets a node that has left the cluster.
    pub(super) fn forget(&self, address: &Address) {
        self.failing.lock().retain(|(other, _)| other != address);
    }
}
