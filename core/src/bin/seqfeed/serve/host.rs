//! The node's documents, as the server sees them. One thread does all the work, in order.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use seqfeed::net::{Answer, Document, Documents, Key, Refusal, Write, Written};
use seqfeed::partition_of;
use seqfeed::stores::redb::RedbFeed;
use tokio::sync::{mpsc, oneshot};

use super::commit::{Committer, Job, Reply};
use super::failure::Failure;

/// Past this, requests are refused as busy. The server bounds the bytes of each connection's.
const MAX_QUEUED_JOBS: usize = 65_536;

#[derive(Clone)]
pub struct Host {
    feed: Arc<RedbFeed>,
    jobs: mpsc::Sender<Job>,
    failure: Failure,
}

impl Host {
    /// The thread ends once every clone has been dropped.
    pub fn start(feed: Arc<RedbFeed>, failure: Failure) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (jobs, queue) = mpsc::channel(MAX_QUEUED_JOBS);
        let committer = Committer::new(Arc::clone(&feed), failure.clone());
        let thread = thread::Builder::new()
            .name("seqfeed-commit".to_owned())
            .spawn(|| committer.run(queue))?;
        Ok((
            Self {
                feed,
                jobs,
                failure,
            },
            thread,
        ))
    }

    /// What the store did, if it has failed.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get()
    }

    fn ask<T, F: FnOnce(Reply<T>) -> Job>(
        &self,
        job: F,
    ) -> impl Future<Output = Result<T, Refusal>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        let queued = match self.failure() {
            Some(failure) => Err(Refusal::Failed(failure.to_owned())),
            None => self.jobs.try_send(job(reply)).map_err(|_| Refusal::Busy),
        };
        let failure = self.failure.clone();
        async move {
            queued?;
            answer.await.unwrap_or_else(|_| {
                let cause = failure.get().unwrap_or("the node is stopping");
                Err(Refusal::Failed(cause.to_owned()))
            })
        }
    }
}

impl Documents for Host {
    fn get(&self, key: Key) -> Answer<Document> {
        Box::pin(self.ask(|reply| Job::Get(key, reply)))
    }

    fn write(&self, write: Write) -> Answer<Written> {
        let Some(requirement) = write.durability else {
            return Box::pin(self.ask(|reply| Job::Write(write, reply)));
        };
        let engine = self.feed.engine();
        let partition = engine.partition(partition_of(&write.key.bytes, engine.partition_count()));
        let (prepared, jobs) = (
            self.ask(move |reply| Job::Prepare(write, requirement, reply)),
            self.jobs.clone(),
        );
        Box::pin(async move {
            let (written, outcome) = prepared.await?;
            let seqno = outcome.await?;
            // The engine's commit is buffered, and nothing is acknowledged before it is on this disk.
            if !partition.is_ok_and(|partition| partition.durable_seqno() >= seqno) {
                let (reply, answer) = oneshot::channel();
                let _ = jobs.send(Job::Sync(reply)).await;
                (answer.await.ok().and_then(Result::ok)).ok_or(Refusal::Ambiguous)?;
            }
            Ok(Written::new(written.cas, seqno, written.uuid))
        })
    }
}
