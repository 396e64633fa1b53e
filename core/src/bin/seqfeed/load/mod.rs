//! `seqfeed load`: JSON Lines into a node.

mod repeats;
mod router;
mod tail_lines;

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use seqfeed::net::{Key, Write};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::access::{Access, Node};
use crate::documents::{Durability, collection_id, json_content};
use crate::jsonl::{self, Document, Documents, Object, Objects};
use crate::output::{counted, progress_bar, say, warn};
use crate::signals::Interruptions;
use repeats::Repeats;
use router::{Failure, Router};

/// Documents that are sent together, and then all waited for.
const ROUND_DOCUMENTS: usize = 16_384;
/// What may have been read and not yet acknowledged. It must be more than one document can have.
const AHEAD_BYTES: usize = 48 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    node: Node,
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
    durability: Durability,
    #[command(flatten)]
    access: Access,
}

enum Format {
    Documents { key_field: String, collection: u32 },
    Tail,
}

/// A line's number, its write, and any name that it gives its collection. An error is the last item.
type Item = Result<(u64, Write, Option<String>, OwnedSemaphorePermit)>;

pub async fn run(arguments: Arguments) -> Result<()> {
    let (mut interruptions, mut loaded) = (Interruptions::catch()?, 0);
    tokio::select! {
        outcome = load(arguments, &mut loaded) => outcome,
        () = interruptions.next() => Err(anyhow!(
            "stopped by a signal. Loaded the first {}, and perhaps more",
            counted(loaded, "line")
        )),
    }
}

async fn load(arguments: Arguments, loaded: &mut usize) -> Result<()> {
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
            Format::Documents {
                key_field,
                collection,
            },
            "document",
        ),
        None => (Format::Tail, "change"),
    };
    let runtime = Handle::current();
    let reader = thread::Builder::new().spawn(move || {
        if let Err(error) = read(input, &format, &sender, &runtime) {
            let _ = sender.blocking_send(Err(error));
        }
    })?;

    let mut items = Vec::new();
    let mut repeats = Repeats::new();
    while receiver.recv_many(&mut items, ROUND_DOCUMENTS).await > 0 {
        let mut bad_line = items.pop_if(|item| item.is_err()).and_then(Result::err);
        let (mut writes, mut lines, mut permits) = (Vec::new(), Vec::new(), Vec::new());
        for (line, mut write, collection, permit) in items.drain(..).flatten() {
            // The node would refuse it too, but only after the rest of the round had been sent.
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
        // Changes are meant to follow each other, so only documents are counted.
        if !arguments.from_tail {
            let failure = outcome.as_ref().err();
            repeats.note(&writes[..failure.map_or(writes.len(), |it| it.index)]);
        }
        if let Err(Failure { index, cause }) = outcome {
            let (line, before) = (lines[index], counted(*loaded + index, noun));
            return Err(anyhow!(
                "{name}: line {line}: {cause:#}. Loaded {before} before that line, and perhaps some from there on{}",
                repeats.remark()
            ));
        }
        *loaded += writes.len();
        bar.set_message(counted(*loaded, noun));
        if let Some(cause) = bad_line {
            return Err(anyhow!(
                "{name}: {cause:#}. Loaded {} before that{}",
                counted(*loaded, noun),
                repeats.remark()
            ));
        }
    }
    reader
        .join()
        .map_err(|_| anyhow!("reading {name} failed after {}", counted(*loaded, noun)))?;
    bar.finish_and_clear();
    let (loaded, remark) = (counted(*loaded, noun), repeats.remark());
    Ok(say(&format!("Loaded {loaded}{remark}."))?)
}

/// Fails unless `--from-tail` could read every line of the file.
pub fn check_tail_lines(path: &Path) -> Result<()> {
    let input = BufReader::new(jsonl::open(path)?.0);
    let mut objects = Objects::new(input, tail_lines::MAX_LINE_BYTES)?;
    let parse = |object: Object<'_>| tail_lines::write_of(&object.fields);
    while objects.next_with(parse).transpose()?.is_some() {}
    Ok(())
}

fn open(path: &Path) -> io::Result<(impl Read + Send + use<>, ProgressBar)> {
    let (input, length) = jsonl::open(path)?;
    let bar = progress_bar(
        length,
        length.map_or(
            "{spinner} {bytes}, {msg}",
            |_| "{wide_bar} {percent}%, {msg}",
        ),
    );
    Ok((bar.wrap_read(input), bar))
}

/// Runs on its own thread, so that the next round is read while the node writes this one.
fn read(
    input: impl Read,
    format: &Format,
    sender: &mpsc::Sender<Item>,
    runtime: &Handle,
) -> Result<()> {
    let input = BufReader::with_capacity(256 << 10, input);
    let room = Arc::new(Semaphore::new(AHEAD_BYTES));
    let send = |line: u64, write: Write, collection: Option<String>| {
        let value_bytes = write
            .content
            .as_ref()
            .map_or(0, |content| content.value.len());
        let bytes = (write.key.bytes.len() + value_bytes) as u32;
        let permit = runtime.block_on(Arc::clone(&room).acquire_many_owned(bytes))?;
        let sent = sender.blocking_send(Ok((line, write, collection, permit)));
        sent.map_err(|_| anyhow!("the load has ended"))
    };
    match format {
        Format::Documents {
            key_field,
            collection,
        } => {
            for (index, document) in Documents::new(input, key_field)?.enumerate() {
                let Document {
                    line,
                    key,
                    json,
                    is_from_tail,
                } = document?;
                // It is no error, since someone may want to keep such lines as documents.
                if index == 0 && is_from_tail {
                    warn(&format!(
                        "line {line} is a line of `seqfeed tail`, and is stored whole as a document; to apply its change, give --from-tail instead of --key"
                    ));
                }
                send(
                    line,
                    Write::set(Key::new(*collection, key), json_content(json)),
                    None,
                )?;
            }
        }
        Format::Tail => {
            let mut objects = Objects::new(input, tail_lines::MAX_LINE_BYTES)?;
            let parse = |object: Object<'_>| {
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
