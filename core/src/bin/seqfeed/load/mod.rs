//! `seqfeed load`: writes the lines of a JSON Lines file to a node.
//!
//! One thread reads and parses ahead, within a bound on bytes. The main thread sends the writes in
//! rounds through `Router`, and waits for each round. The load stops at the first bad line, and
//! every line before the one that an error names has been written.

mod duplicates;
mod router;
mod tail_lines;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use seqfeed::net::{Key, Write};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::access::{Access, NodeAddress};
use crate::documents::{DurabilityOption, collection_id, json_content};
use crate::jsonl::{self, DocumentReader, JsonObject, ObjectReader};
use crate::output::{counted, print_line, progress_bar, warn};
use crate::signals::StopSignals;
use duplicates::DuplicateKeys;
use router::{Router, WriteFailure};

/// How many documents are sent together, and then all waited for.
const ROUND_DOCUMENTS: usize = 16_384;
/// The bound on bytes that are read and not yet acknowledged. It must exceed any one document.
const READ_AHEAD_BYTES: usize = 48 << 20;

#[derive(clap::Args)]
pub struct LoadArguments {
    #[command(flatten)]
    node: NodeAddress,
    /// One JSON object on each line, or - for standard input
    file: PathBuf,
    /// The field that holds each document's key
    #[arg(long, value_name = "FIELD", required_unless_present = "from_tail")]
    key: Option<String>,
    /// Apply the changes that `seqfeed tail` has printed, each in the collection with its name or its id
    #[arg(long, conflicts_with_all = ["key", "collection"])]
    from_tail: bool,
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

/// A line's number, its write, its collection's name if it has one, and its share of
/// `READ_AHEAD_BYTES`. The reading thread sends nothing after an error.
type ParsedLine = Result<(u64, Write, Option<String>, OwnedSemaphorePermit)>;

pub async fn run(arguments: LoadArguments) -> Result<()> {
    let (mut stop_signals, mut loaded) = (StopSignals::catch()?, 0);
    tokio::select! {
        outcome = load(arguments, &mut loaded) => outcome,
        () = stop_signals.next() => Err(anyhow!(
            "stopped by a signal. Loaded the first {}, and perhaps more",
            counted(loaded, "line")
        )),
    }
}

async fn load(arguments: LoadArguments, loaded: &mut usize) -> Result<()> {
    let name = match arguments.file.to_str() {
        Some("-") => "standard input".to_owned(),
        _ => arguments.file.display().to_string(),
    };
    let (input, bar) = open(&arguments.file).with_context(|| format!("cannot read {name}"))?;
    let mut router = Router::connect(&arguments.node.address, arguments.access.config()?).await?;
    let collection = collection_id(router.first(), arguments.collection.as_deref()).await?;
    let (sender, mut receiver) = mpsc::channel(ROUND_DOCUMENTS);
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
    let runtime = Handle::current();
    let reader = thread::Builder::new().spawn(move || {
        if let Err(error) = read(input, &format, &sender, &runtime) {
            let _ = sender.blocking_send(Err(error));
        }
    })?;

    let mut items = Vec::new();
    let mut duplicates = DuplicateKeys::new();
    while receiver.recv_many(&mut items, ROUND_DOCUMENTS).await > 0 {
        let mut bad_line = items.pop_if(|item| item.is_err()).and_then(Result::err);
        let (mut writes, mut lines, mut permits) = (Vec::new(), Vec::new(), Vec::new());
        for (line, mut write, collection, permit) in items.drain(..).flatten() {
            // The node would refuse an unknown collection too, but only after the whole round.
            if arguments.from_tail
                && let Err(cause) = router
                    .find_collection(&mut write, collection.as_deref())
                    .await
            {
                bad_line = Some(cause.context(format!("line {line}")));
                break;
            }
            arguments.durability.apply_to(&mut write);
            writes.push(write);
            lines.push(line);
            permits.push(permit);
        }
        let outcome = router.write(&writes).await;
        // Changes from `tail` are meant to replace each other, so only documents are counted.
        if !arguments.from_tail {
            let failure = outcome.as_ref().err();
            duplicates.record(&writes[..failure.map_or(writes.len(), |failed| failed.index)]);
        }
        if let Err(WriteFailure { index, cause }) = outcome {
            let (line, before) = (lines[index], counted(*loaded + index, noun));
            return Err(anyhow!(
                "{name}: line {line}: {cause:#}. Loaded {before} before that line, and perhaps some from there on{}",
                duplicates.remark()
            ));
        }
        *loaded += writes.len();
        bar.set_message(counted(*loaded, noun));
        if let Some(cause) = bad_line {
            return Err(anyhow!(
                "{name}: {cause:#}. Loaded {} before that{}",
                counted(*loaded, noun),
                duplicates.remark()
            ));
        }
    }
    reader
        .join()
        .map_err(|_| anyhow!("reading {name} failed after {}", counted(*loaded, noun)))?;
    bar.finish_and_clear();
    let (loaded, remark) = (counted(*loaded, noun), duplicates.remark());
    Ok(print_line(&format!("Loaded {loaded}{remark}."))?)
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
    format: &InputFormat,
    sender: &mpsc::Sender<ParsedLine>,
    runtime: &Handle,
) -> Result<()> {
    let budget = Arc::new(Semaphore::new(READ_AHEAD_BYTES));
    let send = |line: u64, write: Write, collection: Option<String>| {
        let content = write.content.as_ref();
        let value_bytes = content.map_or(0, |content| content.value.len());
        let bytes = (write.key.bytes.len() + value_bytes) as u32;
        let permit = runtime.block_on(Arc::clone(&budget).acquire_many_owned(bytes))?;
        let sent = sender.blocking_send(Ok((line, write, collection, permit)));
        sent.map_err(|_| anyhow!("the load has ended"))
    };
    match format {
        InputFormat::Documents {
            key_field,
            collection,
        } => {
            for (index, document) in DocumentReader::new(input, key_field)?.enumerate() {
                let document = document?;
                let line = document.line;
                // This is not an error, since a user may want to keep such lines as documents.
                if index == 0 && document.is_from_tail {
                    warn(&format!(
                        "line {line} is a line of `seqfeed tail`, and is stored whole as a document; to apply its change, give --from-tail instead of --key"
                    ));
                }
                let key = Key::new(*collection, document.key);
                send(line, Write::set(key, json_content(document.json)), None)?;
            }
        }
        InputFormat::Tail => {
            let mut objects = ObjectReader::new(input, tail_lines::MAX_LINE_BYTES)?;
            let parse = |object: JsonObject<'_>| {
                let collection = tail_lines::collection_name(&object.fields);
                tail_lines::write_of(&object.fields).map(|write| (object.line, write, collection))
            };
            while let Some((line, write, collection)) = objects.next_with(parse).transpose()? {
                send(line, write, collection)?;
            }
        }
    }
    Ok(())
}
