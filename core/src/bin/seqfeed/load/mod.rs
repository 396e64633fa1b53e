//! `seqfeed load`: JSON Lines into a node.

mod router;

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Error, Result, anyhow};
use indicatif::ProgressBar;
use seqfeed::net::{Key, Write};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::access::{Access, Node};
use crate::documents::{Durability, collection_id, json_content};
use crate::jsonl::{self, Document, Documents};
use crate::output::{counted, progress_bar, say};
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
    #[arg(long, value_name = "FIELD")]
    key: String,
    /// The documents' collection [default: the default collection]
    #[arg(long, value_name = "NAME")]
    collection: Option<String>,
    #[command(flatten)]
    durability: Durability,
    #[command(flatten)]
    access: Access,
}

/// An error is the last item.
type Item = Result<(Document, OwnedSemaphorePermit)>;

pub async fn run(arguments: Arguments) -> Result<()> {
    let name = match arguments.file.to_str() {
        Some("-") => "standard input".to_owned(),
        _ => arguments.file.display().to_string(),
    };
    let (input, bar) = open(&arguments.file).with_context(|| format!("cannot read {name}"))?;
    let mut router = Router::connect(&arguments.node.address, arguments.access.config()?).await?;
    let collection = collection_id(router.first(), arguments.collection.as_deref()).await?;
    let (sender, mut receiver) = mpsc::channel(ROUND_DOCUMENTS);
    let (field, runtime) = (arguments.key, Handle::current());
    let reader = thread::Builder::new().spawn(move || {
        if let Err(error) = read(input, &field, &sender, &runtime) {
            let _ = sender.blocking_send(Err(error));
        }
    })?;

    let (mut loaded, mut items) = (0, Vec::new());
    while receiver.recv_many(&mut items, ROUND_DOCUMENTS).await > 0 {
        let bad_line = items.pop_if(|item| item.is_err()).and_then(Result::err);
        let (mut writes, mut lines, mut permits) = (Vec::new(), Vec::new(), Vec::new());
        for (Document { line, key, json }, permit) in items.drain(..).flatten() {
            let mut write = Write::set(Key::new(collection, key), json_content(json));
            arguments.durability.apply_to(&mut write);
            writes.push(write);
            lines.push(line);
            permits.push(permit);
        }
        if let Err(Failure { index, cause }) = router.write(&writes).await {
            let (line, before) = (lines[index], counted(loaded + index, "document"));
            return Err(anyhow!(
                "{name}: line {line}: {cause:#}. Loaded {before} before that line, and perhaps some from there on"
            ));
        }
        loaded += writes.len();
        bar.set_message(counted(loaded, "document"));
        if let Some(cause) = bad_line {
            return Err(anyhow!(
                "{name}: {cause:#}. Loaded {} before that",
                counted(loaded, "document")
            ));
        }
    }
    reader.join().map_err(|_| {
        anyhow!(
            "reading {name} failed after {}",
            counted(loaded, "document")
        )
    })?;
    bar.finish_and_clear();
    Ok(say(&format!("Loaded {}.", counted(loaded, "document")))?)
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
    field: &str,
    sender: &mpsc::Sender<Item>,
    runtime: &Handle,
) -> Result<(), Error> {
    let room = Arc::new(Semaphore::new(AHEAD_BYTES));
    for document in Documents::new(BufReader::with_capacity(256 << 10, input), field)? {
        let document = document?;
        let bytes = (document.key.len() + document.json.len()) as u32;
        let permit = runtime.block_on(Arc::clone(&room).acquire_many_owned(bytes))?;
        if sender.blocking_send(Ok((document, permit))).is_err() {
            break;
        }
    }
    Ok(())
}
