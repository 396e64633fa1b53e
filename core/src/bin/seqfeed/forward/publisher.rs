//! Publishes messages in order, many at a time, and sends again what the broker has not stored.
//!
//! Each message names the id of the one before it in `Nats-Expected-Last-Msg-Id`. So once one is
//! refused or lost, the broker refuses all that follow. The publisher then asks what the stream ends
//! with, and starts a new attempt from there.
//!
//! A broker that restarts may forget the last id. So an attempt's first message names the stream's last
//! sequence instead. It is sent alone, so that a refusal is known to be its own.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::pending;

use anyhow::{Result, bail, ensure};
use async_nats::client::PublishErrorKind;
use async_nats::header::{
    NATS_EXPECTED_LAST_MESSAGE_ID, NATS_EXPECTED_LAST_SEQUENCE, NATS_MESSAGE_ID,
};
use async_nats::jetstream::ErrorCode;
use async_nats::{HeaderMap, Subject};
use futures_util::{FutureExt, StreamExt};
use seqfeed::PartitionId;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::Failure;
use super::answer::{Refusal, acknowledged_sequence};
use super::broker::{ANSWER_TIME, NO_ANSWER};
use super::message::{Message, MessageId};
use super::record::{Record, Run};
use super::stream::{Mark, StoredMessage, Stream};
use super::unanswered::newest_accepted;
use crate::jsonl::JsonFields;

/// At most this many messages await their acknowledgement.
const WINDOW_MESSAGES: usize = 4096;
/// No more messages are taken while this much is not acknowledged.
const WINDOW_BYTES: usize = 4 << 20;

/// What the broker has acknowledged in this run.
#[derive(Clone, Default)]
pub struct Acknowledged {
    /// The length of the messages' bodies.
    pub bytes: u64,
    pub messages: usize,
    /// The last one's sequence and id.
    last: Option<(u64, MessageId)>,
}

impl Acknowledged {
    pub fn mark(&self) -> Option<Mark> {
        let (sequence, id) = self.last?;
        let id = id.to_string();
        Some(Mark { sequence, id })
    }
}

pub struct Publisher {
    stream: Stream,
    prefix: String,
    /// The last message that the broker was known to have accepted at the run's start.
    start: Mark,
    /// The stream's last sequence at the run's start. `resume` has dealt with all up to it.
    start_sequence: u64,
    earlier_runs: Vec<Run>,
    input: mpsc::Receiver<Vec<Message>>,
    /// The messages that are not yet acknowledged.
    queue: VecDeque<Message>,
    queued_bytes: usize,
    acknowledged: Acknowledged,
    report: watch::Sender<Acknowledged>,
}

/// The messages that have been sent since the publisher last looked at the stream.
struct Attempt {
    /// Each attempt has its own, so that no late answer is taken for that of another message.
    inbox: Subject,
    /// What the next message must follow.
    previous: Previous,
    /// How many messages at the front of the queue await their answer.
    sent: usize,
    /// The sequence that was acknowledged last, or `None` while the first message awaits its answer.
    sequence: Option<u64>,
    /// The subject of the last message, which the next one is likely to share.
    subject: Option<(PartitionId, Subject)>,
}

enum AttemptEnd {
    /// It is not known which messages have been stored.
    Unknown,
    /// The broker has not answered in time.
    Silence,
    /// The first message was refused for this reason, so nothing has been stored.
    Refused(String),
}

enum Previous {
    Sequence(u64),
    Id(String),
}

impl Publisher {
    pub fn new(
        stream: Stream,
        record: &Record,
        start_sequence: u64,
        input: mpsc::Receiver<Vec<Message>>,
    ) -> (Self, watch::Receiver<Acknowledged>) {
        let (report, acknowledged) = watch::channel(Acknowledged::default());
        let publisher = Self {
            stream,
            prefix: record.settings.subject.clone(),
            start: record.acknowledged.clone(),
            start_sequence,
            earlier_runs: record.runs.clone(),
            input,
            queue: VecDeque::new(),
            queued_bytes: 0,
            acknowledged: Acknowledged::default(),
            report,
        };
        (publisher, acknowledged)
    }

    /// Publishes until it meets a failure that waiting cannot cure.
    pub async fn run(mut self) -> Result<Infallible> {
        let (health, mut searched) = (self.stream.broker.health.clone(), 0);
        loop {
            let last_sequence = self.find_end(searched).await?;
            let end = tokio::select! {
                end = self.publish_after(last_sequence) => end?,
                () = health.disconnected.notified() => AttemptEnd::Unknown,
            };
            self.report.send_replace(self.acknowledged.clone());
            searched = 0;
            match end {
                AttemptEnd::Unknown => {}
                AttemptEnd::Silence => health.note_stall(NO_ANSWER),
                AttemptEnd::Refused(reason) => {
                    searched = last_sequence;
                    health.pause(&reason).await;
                }
            }
        }
    }

    /// Returns the last message that the broker is known to have accepted.
    fn mark(&self) -> Mark {
        (self.acknowledged.mark()).unwrap_or_else(|| self.start.clone())
    }

    /// Acknowledges the messages that the broker has accepted without an answer. None is at or below
    /// the sequence `searched`. Returns the stream's last sequence.
    async fn find_end(&mut self, searched: u64) -> Result<u64> {
        let mark = self.mark();
        let floor = mark.sequence.max(self.start_sequence).max(searched);
        let end = self.stream.end(floor).await?;
        self.stream.check_reaches(&mark, end.last_sequence).await?;
        let Some(StoredMessage { mark: newest, .. }) = end.newest else {
            return Ok(end.last_sequence);
        };
        self.index_in_queue(&newest)?;
        let accepted = newest_accepted(&self.stream, &self.prefix, floor, newest.sequence).await?;
        if let Some(accepted) = accepted {
            let count = self.index_in_queue(&accepted)? + 1;
            (0..count).for_each(|_| self.acknowledge_first(accepted.sequence));
            self.report.send_replace(self.acknowledged.clone());
            self.stream.broker.health.note_recovery();
        }
        Ok(end.last_sequence)
    }

    /// Fails if `found`, which is past all that has been acknowledged, is not a message of this run.
    fn index_in_queue(&self, found: &Mark) -> Result<usize, Failure> {
        let id = MessageId::parse(&found.id);
        let index = (self.queue.iter()).position(|message| Some(message.id) == id);
        index.ok_or_else(|| {
            let is_late = (self.earlier_runs.iter()).any(|run| run.may_have_sent(&found.id));
            match is_late && self.acknowledged.last.is_none() {
                true => Failure::MustRestart,
                false => Failure::OtherPublisher(self.stream.name.clone()),
            }
        })
    }

    fn acknowledge_first(&mut self, sequence: u64) {
        if let Some(message) = self.queue.pop_front() {
            self.queued_bytes -= message.body.len();
            self.acknowledged.bytes += message.body.len() as u64;
            self.acknowledged.messages += 1;
            self.acknowledged.last = Some((sequence, message.id));
        }
    }

    /// Makes one attempt: publishes until an answer is missing or is a refusal.
    async fn publish_after(&mut self, last_sequence: u64) -> Result<AttemptEnd> {
        let client = &self.stream.broker.client;
        let mut attempt = Attempt {
            inbox: client.new_inbox().into(),
            previous: Previous::Sequence(last_sequence),
            sent: 0,
            sequence: None,
            subject: None,
        };
        let mut answers = client.subscribe(attempt.inbox.clone()).await?;
        let mut deadline = Instant::now();
        loop {
            if attempt.sent == 0 {
                deadline = Instant::now() + ANSWER_TIME;
            }
            tokio::select! {
                biased;
                sent = self.fill_window(&mut attempt) => sent?,
                () = sleep(ANSWER_TIME) => return Ok(AttemptEnd::Silence),
            }
            let has_room = attempt.sent == self.queue.len() && self.queued_bytes < WINDOW_BYTES;
            let mut next = tokio::select! {
                biased;
                messages = self.input.recv(), if has_room => {
                    // The task is aborted when its input closes.
                    let Some(messages) = messages else { return pending().await };
                    self.queued_bytes += messages.iter().map(|it| it.body.len()).sum::<usize>();
                    self.queue.extend(messages);
                    continue;
                }
                answer = answers.next(), if attempt.sent > 0 => answer,
                () = sleep_until(deadline), if attempt.sent > 0 => {
                    return Ok(AttemptEnd::Silence);
                }
            };
            ensure!(
                next.is_some(),
                "the connection to the broker has been closed"
            );
            while let Some(answer) = next {
                match (acknowledged_sequence(&answer), attempt.sequence) {
                    // The broker calls this a duplicate of a message that is not past the last
                    // acknowledged one, so the stream does not end with it. A new run has new ids.
                    (Ok(sequence), None) if sequence <= self.mark().sequence => {
                        bail!(Failure::MustRestart)
                    }
                    (Ok(sequence), None) => {
                        self.stream.broker.health.note_recovery();
                        attempt.sequence = Some(sequence);
                    }
                    (Ok(sequence), Some(last)) if sequence - 1 == last => {
                        attempt.sequence = Some(sequence);
                    }
                    (Err(refusal), None) => return self.end_at_refusal(&refusal),
                    // An answer is missing or is a refusal, so it is not known whose this one is.
                    (_, Some(_)) => return Ok(AttemptEnd::Unknown),
                }
                self.acknowledge_first(attempt.sequence.unwrap_or_default());
                attempt.sent -= 1;
                next = (attempt.sent > 0)
                    .then(|| answers.next().now_or_never()?)
                    .flatten();
            }
            deadline = Instant::now() + ANSWER_TIME;
            self.report.send_replace(self.acknowledged.clone());
        }
    }

    async fn fill_window(&self, attempt: &mut Attempt) -> Result<()> {
        let window = attempt.sequence.map_or(1, |_| WINDOW_MESSAGES);
        for message in self.queue.iter().take(window).skip(attempt.sent) {
            let (id, partition) = (message.id.to_string(), message.id.partition);
            let mut headers = HeaderMap::new();
            headers.insert(NATS_MESSAGE_ID, id.as_str());
            match &attempt.previous {
                Previous::Sequence(last) => {
                    headers.insert(NATS_EXPECTED_LAST_SEQUENCE, last.to_string())
                }
                Previous::Id(last) => headers.insert(NATS_EXPECTED_LAST_MESSAGE_ID, last.as_str()),
            }
            attempt.subject.take_if(|(last, _)| *last != partition);
            let (_, subject) = (attempt.subject)
                .get_or_insert_with(|| (partition, format!("{}.{partition}", self.prefix).into()));
            let (subject, inbox, body) =
                (subject.clone(), attempt.inbox.clone(), message.body.clone());
            let client = &self.stream.broker.client;
            match client
                .publish_with_reply_and_headers(subject, inbox, headers, body)
                .await
            {
                Ok(()) => (attempt.previous, attempt.sent) = (Previous::Id(id), attempt.sent + 1),
                Err(cause) if cause.kind() != PublishErrorKind::MaxPayloadExceeded => bail!(cause),
                // All that comes before the message is delivered first.
                Err(_) if attempt.sent > 0 => break,
                Err(_) => {
                    let limit =
                        format!("the broker's max_payload of {} bytes", client.max_payload());
                    bail!(too_large(message, &limit));
                }
            }
        }
        Ok(())
    }

    /// Decides what follows the refusal of an attempt's first message.
    fn end_at_refusal(&self, refusal: &Refusal) -> Result<AttemptEnd> {
        let name = &self.stream.name;
        match (refusal.code, self.queue.front()) {
            (Some(ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM), Some(message)) => {
                bail!(too_large(
                    message,
                    &format!("the max_msg_size of the stream {name}")
                ))
            }
            (Some(ErrorCode::STREAM_SEALED), _) => bail!("the stream {name} is sealed"),
            _ => Ok(AttemptEnd::Refused(refusal.reason())),
        }
    }
}

fn too_large(message: &Message, limit: &str) -> String {
    let line: serde_json::Result<JsonFields<'_>> = serde_json::from_slice(&message.body);
    let key = line.ok().and_then(|line| line.get("key").copied());
    format!(
        "the change to the key {:.200}, at seqno {} of partition {}, makes a message of {} bytes and its headers, which is over {limit}; raise that, and run `forward` again",
        key.map_or("null", |key| key.get()),
        message.id.seqno,
        message.id.partition,
        message.body.len(),
    )
}
