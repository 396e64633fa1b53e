//! The node's implementation of `Documents`, through which the library's server reads and writes.
//!
//! Requests take effect in the order of the calls. Each write is queued for the one thread in
//! `commit`, and so is a read of a key in `unsynced`. Any other read is made during the call, and
//! waits for no write. Only its own connection can wait for the disk meanwhile.

#[cfg(test)]
mod tests;

use std::future::ready;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use redb::TableDefinition;
use seqfeed::net::{Answer, Document, Documents, Key, Refusal, Write, Written};
use seqfeed::stores::redb::{RedbFeed, TableError};
use seqfeed::{CollectionError, Role};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio::task;

use super::commit::{Committer, DocumentRequest, ReplySender};
use super::failure::NodeFailure;
use super::read;
use super::unsynced::UnsyncedKeys;
use crate::collections::parse_collection;

/// Past this, requests are refused as busy. The server bounds each connection's bytes.
const MAX_QUEUED_REQUESTS: usize = 65_536;

#[derive(Clone)]
pub struct Host {
    feed: Arc<RedbFeed>,
    requests: mpsc::Sender<DocumentRequest>,
    unsynced: Arc<UnsyncedKeys>,
    failure: NodeFailure,
}

impl Host {
    /// Starts the commit thread, which ends once every clone of the host has been dropped.
    pub fn start(
        feed: Arc<RedbFeed>,
        failure: NodeFailure,
    ) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (requests, queue) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let unsynced = Arc::<UnsyncedKeys>::default();
        let committer = Committer::new(Arc::clone(&feed), failure.clone(), Arc::clone(&unsynced));
        let thread = thread::Builder::new()
            .name("seqfeed-commit".to_owned())
            .spawn(|| committer.run(queue))?;
        let host = Self {
            feed,
            requests,
            unsynced,
            failure,
        };
        Ok((host, thread))
    }

    /// Returns why the node has failed, if it has.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get()
    }

    /// Returns how many syncs of the store have started.
    pub fn syncs(&self) -> u64 {
        self.feed.sync_stats().syncs
    }

    /// Runs `change` on a thread that may block, since it waits for the store's write lock.
    fn change_collections(
        &self,
        change: impl FnOnce(&RedbFeed) -> Result<(), Refusal> + Send + 'static,
    ) -> Answer<()> {
        let (feed, failure) = (Arc::clone(&self.feed), self.failure.clone());
        let changed = task::spawn_blocking(move || {
            let outcome = failure.unless_set(|| {
                let outcome = change(&feed);
                feed.sync()?;
                Ok(outcome)
            });
            outcome.unwrap_or_else(|| Err(unanswered(&failure)))
        });
        let failure = self.failure.clone();
        Box::pin(async move { changed.await.unwrap_or_else(|_| Err(unanswered(&failure))) })
    }

    /// Queues a request at once, and returns a future for its reply.
    fn enqueue<T, F: FnOnce(ReplySender<T>) -> DocumentRequest>(
        &self,
        request: F,
    ) -> impl Future<Output = Result<T, Refusal>> + use<T, F> {
        let (reply, receiver) = oneshot::channel();
        let refused = match self.failure() {
            Some(_) => Some(request(reply)),
            None => self
                .requests
                .try_send(request(reply))
                .err()
                .map(TrySendError::into_inner),
        };
        let is_refused = refused.is_some();
        if let Some(DocumentRequest::Write(_, hash, _)) = refused {
            self.unsynced.remove(hash);
        }
        let failure = self.failure.clone();
        async move {
            if is_refused && failure.get().is_none() {
                return Err(Refusal::Busy);
            }
            receiver.await.unwrap_or_else(|_| Err(unanswered(&failure)))
        }
    }
}

fn unanswered(failure: &NodeFailure) -> Refusal {
    Refusal::Failed(failure.get().unwrap_or("the node is stopping").to_owned())
}

fn failed(cause: impl Into<anyhow::Error>) -> Refusal {
    Refusal::Failed(format!("{:#}", cause.into()))
}

impl Documents for Host {
    fn get(&self, key: Key) -> Answer<Document> {
        let begin = || read::begin(&self.feed, &key);
        let Some(begun) = self.unsynced.unless_listed(&key, begin) else {
            return Box::pin(self.enqueue(|reply| DocumentRequest::Get(key, reply)));
        };
        // A key leaves the list after a failed sync too, but by then the failure is set.
        let finish = || (self.failure).unless_set(|| read::finish(&self.feed, &key, begun));
        // On a busy machine, each handover to another thread can wait for a whole time slice. So this
        // thread reads, and the runtime moves its other tasks away in case the read waits for the disk.
        let outcome = task::block_in_place(|| catch_unwind(AssertUnwindSafe(finish)));
        // A panic has failed the node, but the connection still owes its earlier replies.
        let outcome = outcome.ok().flatten();
        Box::pin(ready(
            outcome.unwrap_or_else(|| Err(unanswered(&self.failure))),
        ))
    }

    fn write(&self, write: Write) -> Answer<Written> {
        let Some(requirement) = write.durability else {
            let hash = self.unsynced.add(&write.key);
            return Box::pin(self.enqueue(move |reply| DocumentRequest::Write(write, hash, reply)));
        };
        let prepared =
            self.enqueue(move |reply| DocumentRequest::Prepare(write, requirement, reply));
        Box::pin(async move {
            let (written, outcome) = prepared.await?;
            // The engine gives the outcome only once the write is on this disk.
            Ok(Written::new(written.cas, outcome.await?, written.uuid))
        })
    }

    fn create_collection(&self, name: String) -> Answer<()> {
        self.change_collections(move |feed| {
            parse_collection(&name).map_err(|rule| Refusal::Failed(rule.to_owned()))?;
            match feed.create_table(TableDefinition::<&[u8], &[u8]>::new(&name)) {
                Ok(_) => Ok(()),
                Err(TableError::NotActive { cause, .. }) => Err(cause.into()),
                Err(cause) => Err(failed(cause)),
            }
        })
    }

    fn drop_collection(&self, id: u32) -> Answer<()> {
        // An id that this node has yet to hear of is dropped too, so that it never takes it up.
        self.change_collections(move |feed| {
            let engine = feed.engine();
            let mut partitions = (0..engine.partition_count()).flat_map(|id| engine.partition(id));
            if !partitions.any(|partition| partition.info().role == Some(Role::Active)) {
                return Err(Refusal::NotActive);
            }
            engine.drop_collection(id).map_err(|cause| match cause {
                CollectionError::SyncWriteInProgress(_) => Refusal::InProgress,
                CollectionError::Unavailable(cause) => cause.into(),
                cause => failed(cause),
            })
        })
    }
}
