//! The `Destination` of `forward`. It makes a message of each line that the stream lacks, hands those
//! to the publisher's task, and saves the record. A line is taken once the broker has acknowledged it.

use std::collections::BTreeMap;
use std::future::pending;
use std::io;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use seqfeed::PartitionId;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use super::Failure;
use super::message::{Message, MessageId};
use super::publisher::{Acknowledged, Publisher};
use super::record::{Record, Run};
use super::record_store::RecordStore;
use super::stream::Stream;
use crate::output::{note, write_json};
use crate::tail::lines::{LineOp, TailLine};
use crate::tail::{Destination, Progress};

/// How many runs in a row are remembered that ended before any acknowledgement.
const MAX_EARLIER_RUNS: usize = 16;

pub struct StreamOutput {
    store: RecordStore,
    /// `acknowledged` and `runs` stay as they were at the run's start. `save` updates a copy.
    record: Record,
    run: Run,
    /// For each partition, the seqno of the last change that is in the stream or on its way there.
    published: BTreeMap<PartitionId, u64>,
    /// The id and the length of each line of the next write.
    appended: Vec<(MessageId, usize)>,
    /// How many of those lines are rollbacks.
    appended_rollbacks: usize,
    written_bytes: u64,
    messages: mpsc::Sender<Vec<Message>>,
    acknowledged: watch::Receiver<Acknowledged>,
    failure: watch::Receiver<Option<Failure>>,
    publisher: JoinHandle<()>,
}

impl StreamOutput {
    /// `run` is the run's id, and `start_sequence` the stream's last sequence when `published` was read.
    pub fn start(
        stream: Stream,
        store: RecordStore,
        mut record: Record,
        run: u64,
        start_sequence: u64,
        published: BTreeMap<PartitionId, u64>,
    ) -> Self {
        record.runs.retain(|run| run.messages > 0);
        (record.runs).drain(..record.runs.len().saturating_sub(MAX_EARLIER_RUNS));
        let (messages, input) = mpsc::channel(1);
        let (publisher, acknowledged) = Publisher::new(stream, &record, start_sequence, input);
        let (report, failure) = watch::channel(None);
        let publisher = tokio::spawn(async move {
            let Err(cause) = publisher.run().await;
            let other = |cause| Failure::Other(format!("{cause:#}"));
            report.send_replace(Some(cause.downcast().unwrap_or_else(other)));
        });
        Self {
            store,
            record,
            run: Run {
                id: run,
                messages: 0,
            },
            published,
            appended: Vec::new(),
            appended_rollbacks: 0,
            written_bytes: 0,
            messages,
            acknowledged,
            failure,
            publisher,
        }
    }
}

impl Destination for StreamOutput {
    fn keeps_position(&self) -> bool {
        true
    }

    fn append(&mut self, line: &TailLine<'_>, lines: &mut Vec<u8>) -> io::Result<()> {
        let seqno = self.published.entry(line.partition).or_default();
        match line.op {
            LineOp::Rollback => {
                *seqno = 0;
                self.appended_rollbacks += 1;
                *self.record.rollbacks.entry(line.partition).or_default() += 1;
            }
            // The seqno of these depends on where a batch ends, and repeating one does no harm.
            LineOp::DropCollection | LineOp::MissingVersions => {}
            _ if line.seqno <= *seqno => return Ok(()),
            _ => *seqno = line.seqno,
        }
        let id = MessageId {
            partition: line.partition,
            branch: line.branch,
            seqno: *seqno,
            rollbacks: self.record.rollbacks_of(line.partition),
            run: self.run.id,
            number: self.run.messages,
        };
        let start = lines.len();
        write_json(line, lines)?;
        self.appended.push((id, lines.len() - start));
        self.run.messages += 1;
        Ok(())
    }

    fn write(&mut self, lines: Vec<u8>) -> JoinHandle<io::Result<()>> {
        match std::mem::take(&mut self.appended_rollbacks) {
            0 => {}
            1 => note("publishing a rollback of 1 partition"),
            count => note(&format!("publishing a rollback of {count} partitions")),
        }
        self.written_bytes += lines.len() as u64;
        let (mut lines, publisher) = (Bytes::from(lines), self.messages.clone());
        let messages = Vec::from_iter(self.appended.drain(..).map(|(id, length)| Message {
            id,
            body: lines.split_to(length),
        }));
        tokio::spawn(async move {
            match publisher.send(messages).await {
                Ok(()) => Ok(()),
                // The publisher has failed, and `closed` says why.
                Err(_) => pending().await,
            }
        })
    }

    fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    fn taken_bytes(&self) -> io::Result<u64> {
        Ok(self.acknowledged.borrow().bytes)
    }

    /// The broker syncs when it chooses. The next start finds out if it has lost messages.
    fn sync(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    async fn save(&mut self, progress: &Progress) -> Result<()> {
        let mut record = self.record.clone();
        let acknowledged = self.acknowledged.borrow().clone();
        if let Some(mark) = acknowledged.mark() {
            // No message of an earlier run can be stored after one of this run.
            record.runs.clear();
            record.acknowledged = mark;
        }
        if acknowledged.messages >= record.unread_rollbacks.len() {
            record.unread_rollbacks.clear();
        }
        record.runs.push(self.run);
        self.store
            .save(record.to_bytes(&progress.checkpoint())?)
            .await
    }

    fn stop(&mut self) -> u64 {
        self.publisher.abort();
        self.written_bytes
    }

    fn is_mid_line(&self) -> bool {
        false
    }

    fn closed(&self) -> LocalBoxFuture<'static, anyhow::Error> {
        let mut failure = self.failure.clone();
        async move {
            let found = failure.wait_for(Option::is_some).await.ok();
            let cause = found.and_then(|cause| cause.clone());
            cause.map_or_else(|| anyhow!("the publisher has stopped"), Into::into)
        }
        .boxed_local()
    }
}

impl Drop for StreamOutput {
    fn drop(&mut self) {
        self.publisher.abort();
    }
}
