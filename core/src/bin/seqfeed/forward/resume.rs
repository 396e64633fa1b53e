//! Starts a run: checks that the stream matches the saved record, and finds where each partition ends in it.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use seqfeed::{PartitionId, Position};

use super::broker::Broker;
use super::message::MessageId;
use super::nodes::NodeHistory;
use super::output::StreamOutput;
use super::record::{Record, Settings};
use super::record_store::{self, OpenedStore};
use super::stream::{StoredMessage, Stream, StreamEnd};
use super::unanswered::newest_accepted;
use super::{Failure, ForwardArguments};
use crate::access::Target;
use crate::output::{note, warn};
use crate::tail::{Checkpoint, Printer, Source};

/// How many messages are looked up in the stream at once.
const LOOKUPS: usize = 32;

/// `history` is `None` if no node has answered.
pub async fn open(
    arguments: &ForwardArguments,
    source: &Source,
    history: Option<&NodeHistory>,
    broker: Broker,
    file: Option<OpenedStore>,
) -> Result<Printer<StreamOutput>> {
    let prefix = &arguments.subject;
    let run = getrandom::u64().map_err(anyhow::Error::msg)?;
    let may_create = arguments.start_over || !matches!(file, Some((_, Some(_))));
    let (stream, config) =
        Stream::for_changes(broker, prefix, arguments.allow_discard, may_create).await?;
    let (mut store, saved) = match file {
        Some(file) => file,
        None => record_store::open_stream(&stream, prefix, config.num_replicas, run).await?,
    };
    let settings = Settings {
        subject: prefix.to_string(),
        subscriber: arguments.subscriber.clone(),
        collections: source.filter.collections.clone(),
        key_prefix: source.filter.key_prefix.clone(),
    };
    let end = stream.end(0).await?;
    let checked = match &saved {
        Some((record, checkpoint)) => (check_match(&stream, &end, record, &settings).await)
            .and_then(|()| history.map_or(Ok(()), |it| it.check_continues(record, checkpoint))),
        None => check_unused(&stream, &end, arguments, source).await,
    };
    let is_new = saved.is_none();
    let (mut record, mut checkpoint) = saved.unwrap_or_default();
    if let Err(cause) = checked {
        let (Some(Failure::Mismatch(why)), true) = (cause.downcast_ref(), arguments.start_over)
        else {
            return Err(cause);
        };
        warn(&format!(
            "{why}, so each partition is rolled back and published again"
        ));
        let count = history
            .context("cannot start over, since no node has answered")?
            .partition_count;
        // Consumers may hold documents of partitions that this run does not read, or the node lacks.
        let mut unread = stream.partitions().await?;
        unread.extend(checkpoint.delivered.iter().map(Position::partition));
        unread.append(&mut record.unread_rollbacks);
        unread.retain(|&id| id >= count || !source.reads(id));
        (record, checkpoint) = start_over(count, &end);
        record.unread_rollbacks = unread;
    } else if arguments.start_over && !is_new {
        note("the stream matches the position, so --start-over does nothing");
    }
    record.settings = settings;
    let oldest_branches = history.map(NodeHistory::oldest_branches);
    if let Some(branches) = oldest_branches.filter(|it| !it.is_empty()) {
        record.oldest_branches = branches;
    }
    let saved_sequence = record.acknowledged.sequence;
    let newest = end.newest_mark().sequence;
    let accepted = newest_accepted(&stream, &record.settings.subject, saved_sequence, newest);
    if let Some(accepted) = accepted.await? {
        record.acknowledged = accepted;
    }
    let published = published_seqnos(&stream, &end, saved_sequence, &record, &checkpoint).await?;
    if is_new {
        // Subscribing creates the name, and a name with no record means that the broker has lost it.
        store.save(record.to_bytes(&checkpoint)?).await?;
    }
    let unread_rollbacks = record.unread_rollbacks.clone();
    let output = StreamOutput::start(stream, store, record, run, end.last_sequence, published);
    let mut printer = Printer::new(output, checkpoint, source.name.is_some());
    for partition in unread_rollbacks {
        printer.add_rollback_of_unread(partition)?;
    }
    Ok(printer)
}

/// Returns a record that accounts for whatever the stream holds, and owes each partition a rollback.
fn start_over(partition_count: PartitionId, end: &StreamEnd) -> (Record, Checkpoint) {
    let partitions = 0..partition_count;
    let record = Record {
        acknowledged: end.newest_mark(),
        // The earlier counts may be unknown, so these start at the stream's length.
        rollbacks: (partitions.clone().map(|id| (id, end.last_sequence))).collect(),
        ..Record::default()
    };
    let checkpoint = Checkpoint {
        delivered: partitions.clone().map(Position::start).collect(),
        owed_rollbacks: partitions.collect(),
        ..Checkpoint::default()
    };
    (record, checkpoint)
}

async fn check_match(
    stream: &Stream,
    end: &StreamEnd,
    record: &Record,
    settings: &Settings,
) -> Result<()> {
    if let Some(option) = record.settings.difference_from(settings) {
        bail!(Failure::Mismatch(format!(
            "the position was saved with another {option}"
        )));
    }
    stream
        .check_reaches(&record.acknowledged, end.last_sequence)
        .await?;
    let newest = end.newest_mark();
    ensure!(
        newest.sequence <= record.acknowledged.sequence
            || record.runs.iter().any(|run| run.may_have_sent(&newest.id)),
        Failure::Mismatch(format!(
            "the stream {} has messages that the position does not account for: something else has published to it, or the position is an old copy",
            stream.name
        ))
    );
    Ok(())
}

/// With no record, neither the stream nor the name may have been used.
async fn check_unused(
    stream: &Stream,
    end: &StreamEnd,
    arguments: &ForwardArguments,
    source: &Source,
) -> Result<()> {
    ensure!(
        end.last_sequence == 0,
        Failure::Mismatch(format!(
            "the stream {} has had messages, but there is no saved position; another `forward` may be using it",
            stream.name
        ))
    );
    let Some(name) = &arguments.subscriber else {
        return Ok(());
    };
    let config = source.origin.client_config()?;
    let subscribers = match arguments.source.nodes.connect(config).await? {
        Target::Node(mut client) => client.subscribers().await?,
        Target::Cluster(mut cluster) => cluster.subscribers().await?,
    };
    ensure!(
        subscribers.iter().all(|it| it.name != *name),
        Failure::Mismatch(format!(
            "the node has the subscriber {name:?}, but the broker has no position for it, and may have lost its streams"
        ))
    );
    Ok(())
}

/// Returns the seqno of the last change up to `record.acknowledged`, for each partition that may have
/// got further than its delivered position. A partition whose messages have been removed is left out.
/// `saved_sequence` is the last sequence that the last run knew to be acknowledged.
async fn published_seqnos(
    stream: &Stream,
    end: &StreamEnd,
    saved_sequence: u64,
    record: &Record,
    checkpoint: &Checkpoint,
) -> Result<BTreeMap<PartitionId, u64>> {
    let mut unsure = BTreeSet::from_iter(checkpoint.printed.keys().copied());
    unsure.retain(|id| !checkpoint.owed_rollbacks.contains(id));
    let subjects = unsure
        .iter()
        .map(|id| format!("{}.{id}", record.settings.subject));
    let lookups = stream::iter(subjects).map(async |subject| stream.newest_on(&subject).await);
    let (mut newest, ceiling) = (BTreeMap::new(), record.acknowledged.sequence);
    collect_newest(lookups.buffered(LOOKUPS), ceiling, &unsure, &mut newest).await?;
    if (end.has_gaps || end.last_sequence > ceiling) && newest.len() < unsure.len() {
        // The search by subject may have missed a partition's last accepted message, or found a later
        // one. So all since the last save is read as well.
        let sequences = (saved_sequence.max(1)..=ceiling).rev();
        let lookups = stream::iter(sequences).map(|sequence| stream.message_at(sequence));
        collect_newest(lookups.buffered(LOOKUPS), ceiling, &unsure, &mut newest).await?;
    }
    // A stream can remove messages out of order, so the newest that is left may predate a rollback.
    newest.retain(|&partition, id| id.rollbacks == record.rollbacks_of(partition));
    Ok((newest.values().map(|id| (id.partition, id.seqno))).collect())
}

/// Adds the id of the first message found in each of `partitions` that `newest` lacks. Passes over
/// messages above the sequence `ceiling`, which the broker may yet remove.
async fn collect_newest(
    lookups: impl futures_util::Stream<Item = Result<Option<StoredMessage>>>,
    ceiling: u64,
    partitions: &BTreeSet<PartitionId>,
    newest: &mut BTreeMap<PartitionId, MessageId>,
) -> Result<()> {
    let mut lookups = pin!(lookups);
    while let Some(found) = lookups.next().await {
        let id = found?
            .filter(|it| it.mark.sequence <= ceiling)
            .and_then(|it| MessageId::parse(&it.mark.id));
        if let Some(id) = id.filter(|id| partitions.contains(&id.partition)) {
            newest.entry(id.partition).or_insert(id);
        }
    }
    Ok(())
}
