//! The node's documents, as the server sees them. One thread does all the work, in order.

use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use seqfeed::net::{Answer, Document, Documents, Key, Refusal, Write, Written};
use seqfeed::partition_of;
use seqfeed::stores::redb::RedbFeed;
use tokio::sync::{mpsc, oneshot};

use super::commit::{Committer, Job, Reply};

/// Past this, requests are refused as busy. The server bounds the bytes of each connection's.
const MAX_QUEUED_JOBS: usize = 65_536;

#[derive(Clone)]
pub struct Host {
    feed: Arc<RedbFeed>,
    jobs: mpsc::Sender<Job>,
    failure: Arc<OnceLock<String>>,
}

impl Host {
    /// The thread ends once every clone has been dropped.
    pub fn start(feed: Arc<RedbFeed>) -> std::io::Result<(Self, JoinHandle<()>)> {
        let ((jobs, queue), failure) = (mpsc::channel(MAX_QUEUED_JOBS), Arc::default());
        let committer = Committer::new(Arc::clone(&feed), Arc::clone(&failure));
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
        self.failure.get().map(String::as_str)
    }

    fn ask<T, F: FnOnce(Reply<T>) -> Job>(
        &self,
        job: F,
    ) -> impl Future<Output = Result<T, Refusal>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        let queued = self.jobs.try_send(job(reply));
        let queued = queued.map_err(|_| Refusal::Busy);
        async {
            queued?;
            answered(answer).await
        }
    }
}

async fn answered<T>(answer: oneshot::Receiver<Result<T, Refusal>>) -> Result<T, Refusal> {
    answer
        .await
        .unwrap_or_else(|_| Err(Refusal::Failed("the node is stopping".to_owned())))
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
                answered(answer).await.map_err(|_| Refusal::Ambiguous)?;
            }
            Ok(Written::new(written.cas, seqno, written.uuid))
        })
    }
}
