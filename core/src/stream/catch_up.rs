//! Finds where the streams of an `until_now` subscription end, on a feed that publishes commits
//! some time after they are made, as SQLite's does.
//!
//! `Subscription::new` asks the engine's [`CatchUp`], and its streams take no step until the answer has
//! come. A request that is dropped fails them, so they never end short of what was committed.

use std::fmt::Debug;
use std::io;
use std::sync::Weak;
use std::task::{Poll, Waker};

use crate::change::{PartitionId, Seqno};
use crate::ready::{OneshotReceiver, OneshotSender, oneshot};
use crate::store_api::StoreError;
use crate::sync::Arc;

/// The high seqno of each partition, in order.
pub(crate) type CaughtUp = Result<Arc<[Seqno]>, StoreError>;

/// A feed that publishes commits some time after they are made.
pub(crate) trait CatchUp: Debug + Send + Sync {
    /// Answers once all that was committed before this call is published and durable. It must not block.
    fn request(&self, request: CatchUpRequest);
}

#[derive(Debug)]
#[cfg_attr(not(feature = "sqlite"), allow(dead_code))]
pub(crate) struct CatchUpRequest {
    reply: OneshotSender<CaughtUp>,
    asker: Weak<[PartitionId]>,
}

#[cfg(feature = "sqlite")]
impl CatchUpRequest {
    /// Whether its subscription still exists.
    pub(crate) fn is_awaited(&self) -> bool {
        self.asker.strong_count() > 0
    }

    /// This and a drop call the subscriber's waker.
    pub(crate) fn answer(self, outcome: CaughtUp) {
        self.reply.send(outcome);
    }
}

/// A subscription's side of a request.
#[derive(Debug)]
pub(crate) struct AwaitedEnds {
    /// The partitions whose streams end now.
    pub(crate) partitions: Arc<[PartitionId]>,
    answer: OneshotReceiver<CaughtUp>,
    waker: Waker,
}

impl AwaitedEnds {
    pub(crate) fn request(feed: &dyn CatchUp, partitions: Arc<[PartitionId]>) -> Self {
        let ((reply, answer), asker) = (oneshot(), Arc::downgrade(&partitions));
        feed.request(CatchUpRequest { reply, asker });
        Self {
            partitions,
            answer,
            waker: Waker::noop().clone(),
        }
    }

    /// With no `waker`, the last one is still the one to be called.
    pub(crate) fn poll(&mut self, waker: Option<&Waker>) -> Poll<CaughtUp> {
        waker.into_iter().for_each(|new| self.waker.clone_from(new));
        self.answer.poll(&self.waker).map(|answer| {
            answer.unwrap_or_else(|| {
                let cause = io::Error::other("the feed has stopped, and cannot catch up");
                Err(StoreError::Failed(Arc::new(cause)))
            })
        })
    }
}
