//! Where the record is kept: in the file of `--position`, or with `--subscriber` in a second stream.
//!
//! A node keeps only positions under a name. Those cannot show that the broker has lost messages.

use std::path::Path;

use anyhow::{Context, Result, bail};
use async_nats::header::{NATS_EXPECTED_LAST_SEQUENCE, NATS_MESSAGE_ID};
use async_nats::jetstream::stream::Config;
use async_nats::{HeaderMap, RequestErrorKind};
use bytes::Bytes;

use super::Failure;
use super::answer::acknowledged_sequence;
use super::record::Record;
use super::stream::{Stream, SubjectPrefix};
use crate::tail::{Checkpoint, PositionFile};

/// When a NATS account's storage is full, the broker removes the oldest record before it refuses a
/// new one. So to keep one is not enough.
const KEPT_RECORDS: i64 = 4;

/// A store, and what the last run has saved in it.
pub type OpenedStore = (RecordStore, Option<(Record, Checkpoint)>);

pub enum RecordStore {
    File(PositionFile),
    Stream(Box<RecordStream>),
}

pub struct RecordStream {
    stream: Stream,
    subject: String,
    /// How the id of each record of this run starts.
    id_prefix: String,
    saves: u64,
    /// The stream's last sequence, which the next record must follow.
    sequence: u64,
    has_saved: bool,
    /// The newest record, or nothing if a save may have replaced it.
    contents: Bytes,
}

pub fn open_file(path: &Path) -> Result<OpenedStore> {
    let (file, saved) = PositionFile::open(path, Record::from_bytes)?;
    Ok((RecordStore::File(file), saved))
}

/// Opens the stream of records that goes with `changes`. A new one gets as many replicas.
pub async fn open_stream(
    changes: &Stream,
    prefix: &SubjectPrefix,
    replicas: usize,
    run: u64,
) -> Result<OpenedStore> {
    let subject = format!("{prefix}-position");
    let wanted = Config {
        name: format!("{}-position", changes.name),
        subjects: vec![subject.clone()],
        max_messages: KEPT_RECORDS,
        num_replicas: replicas,
        ..Config::default()
    };
    let (stream, _) = Stream::open(changes.broker.clone(), wanted, true).await?;
    let end = stream.end(0).await?;
    // A record that a full account is about to remove is as true as one that it has accepted.
    let saved = (end.newest.map(|newest| Record::from_bytes(&newest.body))).transpose();
    let saved = saved.with_context(|| format!("cannot resume from the stream {}", stream.name))?;
    let records = RecordStream {
        stream,
        subject,
        id_prefix: format!("{run:x}-"),
        saves: 0,
        sequence: end.last_sequence,
        has_saved: false,
        contents: Bytes::new(),
    };
    Ok((RecordStore::Stream(Box::new(records)), saved))
}

impl RecordStore {
    /// Waits for as long as the broker is down or full. The future is safe to cancel.
    pub async fn save(&mut self, contents: Vec<u8>) -> Result<()> {
        match self {
            Self::File(file) => file.save(contents),
            Self::Stream(records) if records.contents == contents => Ok(()),
            Self::Stream(records) => records.save(contents.into()).await,
        }
    }
}

impl RecordStream {
    async fn save(&mut self, contents: Bytes) -> Result<()> {
        let broker = self.stream.broker.clone();
        self.contents.clear();
        let mut has_failed = false;
        loop {
            self.saves += 1;
            let mut headers = HeaderMap::new();
            headers.insert(NATS_MESSAGE_ID, format!("{}{}", self.id_prefix, self.saves));
            headers.insert(NATS_EXPECTED_LAST_SEQUENCE, self.sequence.to_string());
            let request = (broker.client).request_with_headers(
                self.subject.clone(),
                headers,
                contents.clone(),
            );
            let reason = match broker.answer(request).await {
                Ok(Ok(reply)) => match acknowledged_sequence(&reply) {
                    Ok(sequence) => {
                        (self.sequence, self.contents, self.has_saved) = (sequence, contents, true);
                        return Ok(());
                    }
                    Err(refusal) => refusal.reason(),
                },
                Ok(Err(cause)) if cause.kind() == RequestErrorKind::MaxPayloadExceeded => {
                    bail!("cannot save the position on the broker, so give --position: {cause}")
                }
                Ok(Err(cause)) => cause.to_string(),
                Err(reason) => reason.to_owned(),
            };
            self.find_end().await?;
            // A save that was cancelled may have been stored, and the first refusal is then no stall.
            if std::mem::replace(&mut has_failed, true) {
                broker.health.pause(&reason).await;
            }
        }
    }

    /// Finds the stream's end again. Fails if another run has saved since this one last looked.
    async fn find_end(&mut self) -> Result<()> {
        let end = self.stream.end(self.sequence).await?;
        let is_foreign = end
            .newest
            .is_some_and(|newest| !newest.mark.id.starts_with(&self.id_prefix));
        match (is_foreign, self.has_saved) {
            (true, true) => bail!(Failure::OtherPublisher(self.stream.name.clone())),
            (true, false) => bail!(Failure::MustRestart),
            (false, _) => self.sequence = end.last_sequence,
        }
        Ok(())
    }
}
