//! The node's implementation of `Documents`, through which the library's server reads and writes.
//!
//! Each request is queued for the one thread in `commit`, so requests take effect in order. Nothing
//! here blocks.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use seqfeed::net::{Answer, Document, Documents, Key, Refusal, Write, Written};
use seqfeed::stores::redb::RedbFeed;
use tokio::sync::{mpsc, oneshot};

use super::commit::{Committer, DocumentRequest, ReplySender};
use super::failure::NodeFailure;

/// Past this, requests are refused as busy. The server bounds each connection's bytes.
const MAX_QUEUED_REQUESTS: usize = 65_536;

#[derive(Clone)]
pub struct Host {
    feed: Arc<RedbFeed>,
    requests: mpsc::Sender<DocumentRequest>,
    failure: NodeFailure,
}

impl Host {
    /// Starts the commit thread, which ends once every clone of the host has been dropped.
    pub fn start(
        feed: Arc<RedbFeed>,
        failure: NodeFailure,
    ) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (requests, queue) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let committer = Committer::new(Arc::clone(&feed), failure.clone());
        let thread = thread::Builder::new()
            .name("seqfeed-commit".to_owned())
            .spawn(|| committer.run(queue))?;
        let host = Self {
            feed,
            requests,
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

    /// Queues a request at once, and returns a future for its reply.
    fn enqueue<T, F: FnOnce(ReplySender<T>) -> DocumentRequest>(
        &self,
        request: F,
    ) -> impl Future<Output = Result<T, Refusal>> + use<T, F> {
        let (reply, receiver) = oneshot::channel();
        let queued = match self.failure() {
            Some(failure) => Err(Refusal::Failed(failure.to_owned())),
            None => self
                .requests
                .try_send(request(reply))
                .map_err(|_| Refusal::Busy),
        };
        let failure = self.failure.clone();
        async move {
            queued?;
            receiver.await.unwrap_or_else(|_| {
                let cause = failure.get().unwrap_or("the node is stopping");
                Err(Refusal::Failed(cause.to_owned()))
            })
        }
    }
}

impl Documents for Host {
    fn get(&self, key: Key) -> Answer<Document> {
        Box::pin(self.enqueue(|reply| DocumentRequest::Get(key, reply)))
    }

    fn write(&self, write: Write) -> Answer<Written> {
        let Some(requirement) = write.durability else {
            return Box::pin(self.enqueue(|reply| DocumentRequest::Write(write, reply)));
        };
        let prepared =
            self.enqueue(move |reply| DocumentRequest::Prepare(write, requirement, reply));
        Box::pin(async move {
            let (written, outcome) = prepared.await?;
            // The engine gives the outcome only once the write is on this disk.
            Ok(Written::new(written.cas, outcome.await?, written.uuid))
        })
    }
}
