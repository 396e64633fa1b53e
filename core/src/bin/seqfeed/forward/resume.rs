//! Starts a run: checks that the stream matches the saved record, and finds where each partition ends in it.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use seqfeed::{PartitionId, Position};

use super::broker::Broker;
use super::message::MessageId;
use super::output::StreamOutput;
use super::record::{Record, Settings};
use super::record_store::{self, OpenedStore};
use super::stream::{Mark, Stream, StreamEnd};
use super::{Failure, ForwardArguments};
use crate::access::Target;
use crate::output::warn;
use crate::tail::{Checkpoint, Origin, Printer, Source};

/// How many messages are looked up in the stream at once.
const LOOKUPS: usize = 32;

pub async fn open(
    arguments: &ForwardArguments,
    source: &Source,
    broker: Broker,
    file: Option<OpenedStore>,
) -> Result<Printer<StreamOutput>> {
    let (prefix, run) = (
        &arguments.subject,
        getrandom::u64().map_err(anyhow::Error::msg)?,
    );
    let (stream, config) = Stream::for_changes(broker, prefix, arguments.allow_discard).await?;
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
        Some((record, _)) => check_match(&stream, &end, record, &settings).await,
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
        let partitions = 0..partition_count(&connect(arguments, source).await?);
        (record, checkpoint) = Default::default();
        checkpoint
            .delivered
            .extend(partitions.clone().map(Position::start));
        // The earlier counts may be unknown, but none in the stream is above its length.
        record
            .rollbacks
            .extend(partitions.clone().map(|id| (id, end.last_sequence)));
        checkpoint.owed_rollbacks.extend(partitions);
    }
    record.settings = settings;
    let published = published_seqnos(&stream, &end, &record, &checkpoint).await?;
    if let Some(newest) = end
        .newest
        .filter(|it| it.sequence > record.acknowledged.sequence)
    {
        record.acknowledged = newest;
    }
    if is_new {
        // Subscribing creates the name, and a name with no record means that the broker has lost it.
        store.save(record.to_bytes(&checkpoint)?).await?;
    }
    let output = StreamOutput::start(stream, store, record, run, published);
    Ok(Printer::new(output, checkpoint, source.name.is_some()))
}

async fn check_match(
    stream: &Stream,
    end: &StreamEnd,
    record: &Record,
    settings: &Settings,
) -> Result<()> {
    ensure!(
        record.settings == *settings,
        Failure::Mismatch(
            "the position was saved with another --subject, --subscriber, --collection or --prefix"
                .into()
        )
    );
    stream
        .check_reaches(&record.acknowledged, end.last_sequence)
        .await?;
    let newest = end.newest.clone().unwrap_or_default();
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
    let subscribers = match connect(arguments, source).await? {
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

async fn connect(arguments: &ForwardArguments, source: &Source) -> Result<Target> {
    let Origin::Nodes { config, .. } = &source.origin else {
        bail!("only a node's changes can be forwarded");
    };
    arguments.source.nodes.connect(config).await
}

fn partition_count(target: &Target) -> PartitionId {
    match target {
        Target::Node(client) => client.partition_count(),
        Target::Cluster(cluster) => cluster.partition_count(),
    }
}

/// Returns the seqno of the last change in the stream, for each partition that may have got further
/// than its delivered position. A partition whose messages have been removed is left out.
async fn published_seqnos(
    stream: &Stream,
    end: &StreamEnd,
    record: &Record,
    checkpoint: &Checkpoint,
) -> Result<BTreeMap<PartitionId, u64>> {
    let mut unsure = BTreeSet::from_iter(checkpoint.printed.keys().copied());
    unsure.retain(|id| !checkpoint.owed_rollbacks.contains(id));
    let subjects = unsure
        .iter()
        .map(|id| format!("{}.{id}", record.settings.subject));
    let lookups = stream::iter(subjects).map(async |subject| stream.newest_on(&subject).await);
    let mut newest = BTreeMap::new();
    collect_newest(lookups.buffered(LOOKUPS), &unsure, &mut newest).await?;
    if end.has_gaps && newest.len() < unsure.len() {
        // The search by subject may have missed some, so all since the last save is read as well.
        let sequences = (record.acknowledged.sequence.max(1)..=end.last_sequence).rev();
        let lookups = stream::iter(sequences).map(|sequence| stream.message_at(sequence));
        collect_newest(lookups.buffered(LOOKUPS), &unsure, &mut newest).await?;
    }
    // A stream can remove messages out of order, so the newest that is left may predate a rollback.
    newest.retain(|&partition, id| id.rollbacks == record.rollbacks_of(partition));
    Ok((newest.values().map(|id| (id.partition, id.seqno))).collect())
}

/// Adds the id of the first message found in each of `partitions` that `newest` lacks.
async fn collect_newest(
    lookups: impl futures_util::Stream<Item = Result<Option<(Mark, Bytes)>>>,
    partitions: &BTreeSet<PartitionId>,
    newest: &mut BTreeMap<PartitionId, MessageId>,
) -> Result<()> {
    let mut lookups = pin!(lookups);
    while let Some(found) = lookups.next().await {
        let id = found?.and_then(|(mark, _)| MessageId::parse(&mark.id));
        if let Some(id) = id.filter(|id| partitions.contains(&id.partition)) {
            newest.entry(id.partition).or_insert(id);
        }
    }
    Ok(())
}
