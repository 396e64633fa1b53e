//! Finds or creates the JetStream stream, checks its settings, and reads single messages from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_nats::header::{NATS_EXPECTED_LAST_MESSAGE_ID, NATS_MESSAGE_ID};
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::{
    Config, DiscardPolicy, Info, RawMessage, RetentionPolicy, StorageType,
};
use bytes::Bytes;
use seqfeed::PartitionId;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Failure;
use super::broker::Broker;
use crate::output::note;

/// This leaves room in a stream's name, which has at most 255 bytes.
const MAX_PREFIX_BYTES: usize = 200;

/// The start of every subject. Only a partition's number is ever added to it.
#[derive(Clone)]
pub struct SubjectPrefix(String);

impl FromStr for SubjectPrefix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        let is_word = |word: &str| !word.is_empty() && word.chars().all(is_plain);
        match text {
            _ if !text.split('.').all(is_word) => {
                Err("give words of ASCII letters, digits, - and _, with single dots between them")
            }
            _ if text.starts_with("_INBOX") => Err("NATS keeps _INBOX for replies"),
            _ if text.len() > MAX_PREFIX_BYTES => Err("give at most 200 characters"),
            _ => Ok(Self(text.to_owned())),
        }
    }
}

impl fmt::Display for SubjectPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A message's place in the stream. The default is the place before the first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub sequence: u64,
    /// This is empty if the message has none.
    pub id: String,
}

#[derive(Clone)]
pub struct Stream {
    pub broker: Broker,
    pub name: String,
}

pub struct StreamEnd {
    /// The message with this sequence may have been removed, or refused: a full account uses up a
    /// sequence for each message that it refuses.
    pub last_sequence: u64,
    /// Whether a message has been removed, though an older one is left.
    pub has_gaps: bool,
    /// The broker may have refused this one, and be about to remove it.
    pub newest: Option<StoredMessage>,
}

impl StreamEnd {
    pub fn newest_mark(&self) -> Mark {
        (self.newest.as_ref()).map_or_else(Mark::default, |newest| newest.mark.clone())
    }
}

pub struct StoredMessage {
    pub mark: Mark,
    /// The id that it expected the stream's last message to have, if it gave one.
    pub previous_id: Option<String>,
    pub body: Bytes,
}

impl Stream {
    /// Opens the stream of the changes, and returns it with its settings. Refuses unsafe ones.
    pub async fn for_changes(
        broker: Broker,
        prefix: &SubjectPrefix,
        allows_discard: bool,
        may_create: bool,
    ) -> Result<(Self, Config)> {
        let wanted = Config {
            name: prefix.0.replace('.', "_"),
            subjects: vec![format!("{prefix}.*")],
            discard: DiscardPolicy::New,
            ..Config::default()
        };
        let (stream, config) = Self::open(broker, wanted, may_create).await?;
        let name = &stream.name;
        let is_own = |subject: &String| {
            [".*", ".>"]
                .iter()
                .any(|end| *subject == format!("{prefix}{end}"))
        };
        ensure!(
            matches!(&config.subjects[..], [subject] if is_own(subject)),
            "the stream {name} has the subjects {:?}, and `forward` needs a stream of {prefix}.* alone",
            config.subjects
        );
        ensure!(
            !config.no_ack,
            "the stream {name} does not acknowledge messages"
        );
        if let (Some(how), false) = (how_it_discards(&config, &stream.broker), allows_discard) {
            bail!(
                "the stream {name} {how}, so a consumer could miss changes; change the stream, or give --allow-discard"
            );
        }
        Ok((stream, config))
    }

    /// Opens the stream that takes the one subject of `wanted`, or else creates it as `wanted`.
    pub async fn open(broker: Broker, wanted: Config, may_create: bool) -> Result<(Self, Config)> {
        #[derive(Deserialize)]
        struct Names {
            streams: Option<Vec<String>>,
        }
        let subjects = wanted.subjects.concat();
        let query = json!({ "subject": subjects });
        let found: Names =
            (broker.call("STREAM.NAMES", &query).await).context("cannot list the streams")?;
        let info: Info = match found.streams.and_then(|mut names| names.pop()) {
            Some(name) => (broker
                .call(&format!("STREAM.INFO.{name}"), &json!({}))
                .await)
                .with_context(|| format!("cannot read the stream {name}"))?,
            None if !may_create => bail!(Failure::Mismatch(format!(
                "there is a saved position, but no stream takes {subjects}: it has been deleted, or --subject or --nats differs from the last run's"
            ))),
            None => {
                let name = &wanted.name;
                let created = broker.call(&format!("STREAM.CREATE.{name}"), &wanted).await;
                let info = created
                    .with_context(|| format!("cannot create the stream {name} for {subjects}"))?;
                note(&format!("created the stream {name} for {subjects}"));
                info
            }
        };
        let stream = Self {
            broker,
            name: info.config.name.clone(),
        };
        Ok((stream, info.config))
    }

    /// Finds where the stream ends, and its newest message if that is above the sequence `floor`.
    pub async fn end(&self, floor: u64) -> Result<StreamEnd> {
        let info: Option<Info> = self.call("INFO", json!({})).await?;
        let state = info
            .context("the broker does not describe the stream")?
            .state;
        let lowest = state.first_sequence.max(floor.saturating_add(1));
        let (mut sequences, mut newest) = (lowest..=state.last_sequence, None);
        while newest.is_none()
            && let Some(sequence) = sequences.next_back()
        {
            newest = self.message_at(sequence).await?;
        }
        Ok(StreamEnd {
            last_sequence: state.last_sequence,
            has_gaps: state.deleted_count.is_some_and(|count| count > 0),
            newest,
        })
    }

    /// Returns the partitions that have a message in the stream.
    pub async fn partitions(&self) -> Result<BTreeSet<PartitionId>> {
        #[derive(Deserialize)]
        struct Described {
            state: State,
        }
        #[derive(Deserialize)]
        struct State {
            subjects: Option<BTreeMap<String, u64>>,
        }
        // One answer holds 100,000 subjects, which is more than there can be partitions.
        let info: Option<Described> = self.call("INFO", json!({ "subjects_filter": ">" })).await?;
        let subjects = info.and_then(|it| it.state.subjects).unwrap_or_default();
        let partition = |subject: &String| subject.rsplit('.').next()?.parse().ok();
        Ok(subjects.keys().filter_map(partition).collect())
    }

    /// Fails unless the stream, which ends at `last_sequence`, has had the message at `mark`.
    pub async fn check_reaches(&self, mark: &Mark, last_sequence: u64) -> Result<()> {
        let (name, sequence) = (&self.name, mark.sequence);
        ensure!(
            last_sequence >= sequence,
            Failure::Mismatch(format!(
                "the stream {name} has lost messages, or has been replaced: it had acknowledged sequence {sequence}, and ends at {last_sequence}"
            ))
        );
        if sequence > 0
            && let Some(found) = self.message_at(sequence).await?
        {
            ensure!(
                found.mark == *mark,
                Failure::Mismatch(format!(
                    "the stream {name} has been replaced: it has another message at sequence {sequence}"
                ))
            );
        }
        Ok(())
    }

    pub async fn message_at(&self, sequence: u64) -> Result<Option<StoredMessage>> {
        self.get(json!({ "seq": sequence })).await
    }

    /// Version 2.9 of the broker finds nothing here once the subject's newest message has been removed.
    pub async fn newest_on(&self, subject: &str) -> Result<Option<StoredMessage>> {
        self.get(json!({ "last_by_subj": subject })).await
    }

    async fn get(&self, query: Value) -> Result<Option<StoredMessage>> {
        #[derive(Deserialize)]
        struct Found {
            message: RawMessage,
        }
        let Some(Found { message }) = self.call("MSG.GET", query).await? else {
            return Ok(None);
        };
        let message = StreamMessage::try_from(message).map_err(|cause| anyhow!(cause))?;
        let header = |name| message.headers.get(name).map(ToString::to_string);
        Ok(Some(StoredMessage {
            mark: Mark {
                sequence: message.sequence,
                id: header(NATS_MESSAGE_ID).unwrap_or_default(),
            },
            previous_id: header(NATS_EXPECTED_LAST_MESSAGE_ID),
            body: message.payload,
        }))
    }

    /// Returns `None` if there is no such message.
    async fn call<T: serde::de::DeserializeOwned>(
        &self,
        verb: &str,
        body: Value,
    ) -> Result<Option<T>> {
        let name = &self.name;
        match self
            .broker
            .call(&format!("STREAM.{verb}.{name}"), &body)
            .await
        {
            Ok(answer) => Ok(Some(answer)),
            Err(error) if error.error_code() == ErrorCode::NO_MESSAGE_FOUND => Ok(None),
            Err(error) if error.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                bail!(Failure::Mismatch(format!(
                    "the stream {name} has been deleted"
                )))
            }
            Err(error) => Err(error).with_context(|| format!("cannot read the stream {name}")),
        }
    }
}

/// Says how a stream can lose a message that nobody has read, if it can.
fn how_it_discards(config: &Config, broker: &Broker) -> Option<&'static str> {
    let refuses = config.discard == DiscardPolicy::New;
    let has_limit = config.max_bytes > 0 || config.max_messages > 0;
    let refuses_by_subject = refuses && config.discard_new_per_subject;
    Some(match config {
        _ if config.storage == StorageType::Memory => "is kept in memory",
        _ if config.retention == RetentionPolicy::Interest => "discards what has no consumer yet",
        _ if !config.max_age.is_zero() => "discards messages at a certain age",
        _ if has_limit && !refuses => "discards old messages when it is full",
        // An older broker leaves out its own overhead when it checks that a message fits, and then
        // removes the oldest messages to make room for that.
        _ if config.max_bytes > 0 && !broker.client.is_server_compatible(2, 10, 5) => {
            "has max_bytes, at which a nats-server before 2.10.5 can discard old messages whatever the stream's policy"
        }
        _ if config.max_messages_per_subject > 0 && !refuses_by_subject => {
            "discards a subject's old messages"
        }
        _ => return None,
    })
}
