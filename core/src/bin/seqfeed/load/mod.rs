//! `seqfeed load`: writes the objects of a JSON file to a node or a cluster. An element of an array
//! counts as a line here.
//!
//! One thread reads and parses ahead, within a bound on bytes. The main thread sends the writes in
//! rounds through `Pipeline`, and starts a round before the last one is answered. The load stops at the
//! first bad line, and every line before the one that an error names has been written.

mod backlog;
mod destination;
mod duplicates;
mod pipeline;
mod tail_lines;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Error, Result, anyhow};
use indicatif::ProgressBar;
use seqfeed::net::{Key, Write};
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{Semaphore, mpsc};

use crate::access::{Access, NodeAddresses};
use crate::documents::{DurabilityOption, json_content};
use crate::jsonl::{self, DocumentReader, JsonObject, ObjectReader, Place};
use crate::output::{counted, print_line, progress_bar, warn};
use crate::signals::StopSignals;
use backlog::{Backlog, Line};
use destination::Destination;
use pipeline::{Pipeline, RefusedLine, document_bytes};

/// The most documents that are sorted together. A node rewrites most of its table for each round of
/// random keys, so rounds must be few.
const ROUND_DOCUMENTS: usize = 1 << 18;
/// A round that is smaller than both of these grows for as long as writes are under way. A durable
/// load skips a key's earlier values only within a round.
const MIN_ROUND_DOCUMENTS: usize = 4096;
const MIN_ROUND_BYTES: usize = 4 << 20;
/// The bound on bytes that are read and not yet acknowledged. It must exceed any one document.
const READ_AHEAD_BYTES: usize = 192 << 20;
/// What a line takes in memory besides its key and its value.
const LINE_OVERHEAD_BYTES: usize = 256;

#[derive(clap::Args)]
pub struct LoadArguments {
    #[command(flatten)]
    nodes: NodeAddresses,
    /// A file with one JSON object on each line, or an array of them. Give - for standard input
    file: PathBuf,
    /// The field that holds each document's key, such as id, or user.id for a nested one
    #[arg(long, value_name = "FIELD", required_unless_present = "from_tail")]
    key: Option<String>,
    /// Apply the changes that `seqfeed tail` has printed, each in the collection with its name or its id
    #[arg(long, conflicts_with_all = ["key", "collection"])]
    from_tail: bool,
    /// Write the documents in the order of their lines. By default a large load is sorted by key in
    /// parts, which costs the node far less
    #[arg(long)]
    in_order: bool,
    /// The documents' collection [default: the default collection]
    #[arg(long, value_name = "NAME")]
    collection: Option<String>,
    #[command(flatten)]
    durability: DurabilityOption,
    #[command(flatten)]
    access: Access,
}

enum InputFormat {
    Documents { key_field: String, collection: u32 },
    Tail,
}

/// A line, and its collection's name if it has one. The reading thread sends nothing after an error.
type ParsedLine = Result<(Line, Option<String>)>;

pub async fn run(arguments: LoadArguments) -> Result<()> {
    // Changes from `tail` are meant to replace each other, so only documents are counted.
    let mut backlog = Backlog::new(!arguments.from_tail);
    let mut stop_signals = StopSignals::catch()?;
    tokio::select! {
        outcome = load(arguments, &mut backlog) => outcome,
        () = stop_signals.next() => Err(anyhow!(
            "stopped by a signal. Loaded the first {}, and perhaps more",
            counted(backlog.loaded(), "line")
        )),
    }
}

async fn load(arguments: LoadArguments, backlog: &mut Backlog) -> Result<()> {
    let name = match arguments.file.to_str() {
        Some("-") => "standard input".to_owned(),
        _ => arguments.file.display().to_string(),
    };
    let (input, bar) = open(&arguments.file).with_context(|| format!("cannot read {name}"))?;
    let (config, collection) = (arguments.access.config()?, arguments.collection.as_deref());
    let (destination, collection) =
        Destination::connect(&arguments.nodes, &config, collection).await?;
    // The order of changes is part of what `tail` has printed.
    let keeps_order = arguments.from_tail || arguments.in_order;
    let (sender, receiver) = mpsc::channel(ROUND_DOCUMENTS);
    let (format, noun) = match arguments.key {
        Some(key_field) => (
            InputFormat::Documents {
                key_field,
                collection,
            },
            "document",
        ),
        None => (InputFormat::Tail, "change"),
    };
    let (path, runtime) = (arguments.file.clone(), Handle::current());
    let reader = thread::Builder::new().spawn(move || {
        if let Err(error) = read(input, &path, &format, &sender, &runtime) {
            let _ = sender.blocking_send(Err(error));
        }
    })?;

    let show = |loaded| bar.set_message(counted(loaded, noun));
    let is_on_etcd = destination.cluster.cluster_name().is_some();
    let pipeline = Pipeline::new(destination, backlog, keeps_order);
    let outcome = write_lines(receiver, pipeline, arguments.durability, show).await;
    let (loaded, remark) = (counted(backlog.loaded(), noun), backlog.remark());
    let problems = match is_on_etcd && outcome.is_err() {
        true => arguments.nodes.problems(&config).await,
        false => String::new(),
    };
    let bad_line = outcome.map_err(|cause| {
        // In a sorted round, the first line that is not loaded may never have been sent.
        let first = backlog.first_line().unwrap_or_default();
        let place = cause.downcast_ref().map_or(first, |refused: &RefusedLine| refused.place);
        let first = match place == first {
            true => format!("that {}", first.noun()),
            false => first.to_string(),
        };
        anyhow!(
            "{name}: {place}: {cause:#}. Loaded {loaded} before {first}, and perhaps some from there on{remark}{problems}"
        )
    })?;
    if let Some(cause) = bad_line {
        return Err(anyhow!(
            "{name}: {cause:#}. Loaded {loaded} before that{remark}"
        ));
    }
    (reader.join()).map_err(|_| anyhow!("reading {name} failed after {loaded}"))?;
    bar.finish_and_clear();
    Ok(print_line(&format!("Loaded {loaded}{remark}."))?)
}

/// Writes every line up to the first bad one, and returns what is wrong with that.
async fn write_lines(
    mut lines: mpsc::Receiver<ParsedLine>,
    mut pipeline: Pipeline<'_>,
    durability: DurabilityOption,
    show_loaded: impl Fn(usize),
) -> Result<Option<Error>> {
    let (mut round, mut round_bytes) = (0..0, 0);
    let bad_line = loop {
        let is_worth_sending = round.len() >= MIN_ROUND_DOCUMENTS
            || round_bytes >= MIN_ROUND_BYTES
            || (pipeline.is_idle() && !round.is_empty());
        if round.len() == ROUND_DOCUMENTS || (is_worth_sending && lines.is_empty()) {
            pipeline.send(round.clone()).await?;
            (round.start, round_bytes) = (round.end, 0);
            show_loaded(pipeline.backlog.loaded());
        }
        let received = match lines.try_recv() {
            Ok(parsed) => Some(parsed),
            Err(TryRecvError::Disconnected) => None,
            Err(TryRecvError::Empty) if !pipeline.is_idle() => {
                pipeline.finish_one().await?;
                continue;
            }
            Err(TryRecvError::Empty) if !round.is_empty() => continue,
            Err(TryRecvError::Empty) => {
                show_loaded(pipeline.backlog.loaded());
                lines.recv().await
            }
        };
        let (mut line, name) = match received.transpose() {
            Ok(Some(parsed)) => parsed,
            ended => break ended.err(),
        };
        // The node would refuse an unknown collection too, but only after later lines were sent.
        let (write, name) = (&mut line.write, name.as_deref());
        write.key.collection = match pipeline.destination.known_collection(write, name) {
            Some(id) => id,
            None => {
                pipeline.finish_all().await?;
                match pipeline.destination.find_collection(write, name).await {
                    Ok(id) => id,
                    Err(cause) => break Some(cause.context(line.place)),
                }
            }
        };
        durability.apply_to(write);
        (round.end, round_bytes) = (round.end + 1, round_bytes + document_bytes(write));
        pipeline.backlog.push(line);
    };
    pipeline.send(round).await?;
    pipeline.finish_all().await?;
    Ok(bad_line)
}

/// Fails unless `--from-tail` could read every line of the file.
pub fn check_tail_lines(path: &Path) -> Result<()> {
    let input = jsonl::open(path)?.0;
    let mut objects = ObjectReader::new(input, tail_lines::MAX_LINE_BYTES)?;
    let parse = |object: JsonObject<'_>| tail_lines::write_of(&object.fields);
    while objects.next_with(parse).transpose()?.is_some() {}
    Ok(())
}

fn open(path: &Path) -> io::Result<(impl Read + Send + use<>, ProgressBar)> {
    let (input, length) = jsonl::open(path)?;
    let bar = match length {
        Some(_) => progress_bar(length, "{wide_bar} {percent}%, {msg}"),
        None => progress_bar(None, "{spinner} {bytes}, {msg}"),
    };
    Ok((bar.wrap_read(input), bar))
}

/// Parses the input. It has its own thread, so that it reads a round while the node writes one.
fn read(
    input: impl Read,
    path: &Path,
    format: &InputFormat,
    sender: &mpsc::Sender<ParsedLine>,
    runtime: &Handle,
) -> Result<()> {
    let budget = Arc::new(Semaphore::new(READ_AHEAD_BYTES));
    let send = |place: Place, write: Write, collection: Option<String>| {
        let bytes = (LINE_OVERHEAD_BYTES + document_bytes(&write)) as u32;
        let _permit = runtime.block_on(Arc::clone(&budget).acquire_many_owned(bytes))?;
        let sent = sender.blocking_send(Ok((
            Line {
                place,
                write,
                _permit,
            },
            collection,
        )));
        sent.map_err(|_| anyhow!("the load has ended"))
    };
    match format {
        InputFormat::Documents {
            key_field,
            collection,
        } => {
            for (index, document) in DocumentReader::new(input, path, key_field)?.enumerate() {
                let document = document?;
                let place = document.place;
                // This is not an error, since a user may want to keep such lines as documents.
                if index == 0 && document.is_from_tail {
                    warn(&format!(
                        "{place} is a line of `seqfeed tail`, and is stored whole as a document; to apply its change, give --from-tail instead of --key"
                    ));
                }
                let key = Key::new(*collection, document.key);
                send(place, Write::set(key, json_content(document.json)), None)?;
            }
        }
        InputFormat::Tail => {
            let mut objects = ObjectReader::of_users_file(input, path, tail_lines::MAX_LINE_BYTES)?;
            let parse = |object: JsonObject<'_>| {
                if tail_lines::is_notice(&object.fields) {
                    return Ok(None);
                }
                let collection = tail_lines::collection_name(&object.fields);
                tail_lines::write_of(&object.fields)
                    .map(|write| Some((object.place, write, collection)))
            };
            while let Some(parsed) = objects.next_with(parse).transpose()? {
                if let Some((place, write, collection)) = parsed {
                    send(place, write, collection)?;
                }
            }
        }
    }
    Ok(())
}
