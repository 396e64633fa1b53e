//! `seqfeed tail`: a node's changes, as JSON Lines.

#[cfg(unix)]
mod cut_line;
pub mod lines;
mod position_file;
mod printer;
mod progress;
mod sink;
mod source;

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, anyhow, bail};
use futures_util::FutureExt;
use seqfeed::{EndReason, Event};
use tokio::time::timeout;

use crate::access::{Access, Node};
use crate::output::warn;
use crate::selection::Selection;
use crate::signals::{self, Interruptions};
use printer::Printer;
use source::{Feed, Source};

/// How long a reader that has stopped reading between two lines can delay an exit.
const STOP_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    node: Node,
    /// Resume from this file if it exists, and keep it up to date
    #[arg(long, value_name = "FILE")]
    position: Option<PathBuf>,
    /// Stop once all that the node has now has been printed
    #[arg(long)]
    to_now: bool,
    /// Print only what comes next, in each partition that has no saved position
    #[arg(long, conflicts_with = "to_now")]
    from_now: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

/// Why a subscription was given up.
enum Ending {
    Complete,
    /// Lines of an earlier run must be checked against the partition's new history.
    Branched,
    Failed(anyhow::Error),
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let source = Source {
        address: arguments.node.address,
        config: arguments.access.config()?,
        partitions: arguments.selection.chosen(),
        to_now: arguments.to_now,
    };
    let mut interruptions = Interruptions::catch()?;
    let mut printer = Printer::open(arguments.position.as_deref())?;
    let is_empty = |path: &&PathBuf| fs::metadata(path).is_ok_and(|it| it.len() == 0);
    if let Some(path) = arguments
        .position
        .as_ref()
        .filter(is_empty)
        .filter(|_| arguments.from_now)
    {
        warn(&format!(
            "{} is empty, so this run starts from now",
            path.display()
        ));
    }
    let mut feed = tokio::select! {
        feed = start(&source, arguments.from_now, &mut printer) => feed?,
        () = interruptions.next() => return interrupted(&source),
    };
    let outcome = tokio::select! {
        biased;
        () = interruptions.next() => interrupted(&source),
        outcome = print_all(&source, &mut feed, &mut printer) => outcome,
        () = signals::closed_output() => Err(io::Error::from(io::ErrorKind::BrokenPipe).into()),
    };
    let finished = tokio::select! {
        finished = finish(&mut printer) => finished,
        () = interruptions.next() => Err(anyhow!("stopped, perhaps in mid-line")),
    };
    printer.stop();
    printer.save().and(outcome).and(finished)
}

fn interrupted(source: &Source) -> Result<()> {
    if source.to_now {
        bail!("stopped before the end");
    }
    Ok(())
}

async fn start(source: &Source, from_now: bool, printer: &mut Printer) -> Result<Feed> {
    if from_now {
        printer.start_at(source.positions_now().await?);
    }
    let feed = subscribe(source, printer).await?;
    // A file that cannot be written should stop us even if there is nothing to print.
    printer.save()?;
    Ok(feed)
}

async fn subscribe(source: &Source, printer: &mut Printer) -> Result<Feed> {
    let feed = source.subscribe(printer.resume_point()).await?;
    // A quiet partition's position is saved too, under the name of its newest branch.
    for position in feed.events.positions() {
        if !feed.rollbacks.contains(&position.partition()) {
            printer.add_position(position);
        }
    }
    for &partition in &feed.rollbacks {
        printer.add_rollback(partition)?;
    }
    Ok(feed)
}

async fn print_all(source: &Source, feed: &mut Feed, printer: &mut Printer) -> Result<()> {
    loop {
        let ending = follow(source, feed, printer).await?;
        printer.flush().await?;
        match ending {
            Ending::Complete => return printer.until_taken().await,
            Ending::Branched => *feed = subscribe(source, printer).await?,
            Ending::Failed(cause) => return Err(cause),
        }
    }
}

async fn follow(source: &Source, feed: &mut Feed, printer: &mut Printer) -> Result<Ending> {
    loop {
        // However busy the feed is, a signal gets its turn.
        tokio::task::coop::consume_budget().await;
        let next = match printer.patience() {
            _ if printer.is_full() => None,
            None => Some(feed.events.recv().await),
            Some(Duration::ZERO) => feed.events.recv().now_or_never(),
            Some(patience) => timeout(patience, feed.events.recv()).await.ok(),
        };
        let event = match next {
            None => {
                printer.flush().await?;
                continue;
            }
            Some(Ok(Some(event))) => event,
            Some(Ok(None)) => return Ok(Ending::Complete),
            Some(Err(cause)) => return Ok(Ending::Failed(cause.into())),
        };
        match event {
            Event::Batch(batch) if feed.needs_new_check(batch.position()) => {
                return Ok(Ending::Branched);
            }
            Event::Batch(batch) => {
                if feed.needs_rollback(source, &batch).await? {
                    printer.add_rollback(batch.partition())?;
                }
                printer.add_batch(&batch)?;
            }
            Event::Rollback(rollback) => {
                printer.add_rollback(rollback.partition())?;
                feed.events.resume(rollback.start_over())?;
            }
            Event::End(end) if end.reason() == EndReason::Deleted => {
                printer.add_rollback(end.partition())?;
            }
            Event::End(end) if end.reason() == EndReason::Closed => {
                return Ok(Ending::Failed(anyhow!("the node has shut down")));
            }
            _ => {}
        }
    }
}

/// Gives the reader a moment to take what is being written, and then ends any line that is begun.
async fn finish(printer: &mut Printer) -> Result<()> {
    tokio::select! {
        taken = timeout(STOP_TIME, printer.until_taken()) => taken.unwrap_or(Ok(()))?,
        () = signals::closed_output() => return Ok(()),
    }
    printer.stop();
    if printer.is_in_line() {
        printer.until_written().await?;
    }
    Ok(())
}
