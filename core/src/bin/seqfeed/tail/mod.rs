//! `seqfeed tail`: prints the changes of a node or a cluster as JSON Lines. The reader is whatever consumes them.
//!
//! This file has the event loop, which `watch` and `forward` run too. `source` subscribes to an
//! `origin`, and `lines` formats. `printer` orders the writes to a `destination` with the saves of
//! the position, using `progress`. For `tail` that is `standard_output`, which writes through `sink`
//! and saves in `position_file`. With a name, the node has the position instead.
//!
//! The saved position is never ahead of the reader, so the output of all runs, applied in order,
//! equals the store, however each run ends.

mod arguments;
mod destination;
pub mod lines;
mod origin;
#[cfg(unix)]
mod partial_line;
mod position_file;
mod printer;
mod progress;
mod sink;
mod source;
mod standard_output;
mod value;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::FutureExt;
use seqfeed::{EndReason, Event};
use tokio::time::{sleep, timeout};

use crate::output::warn;
use crate::signals::StopSignals;
pub use arguments::SourceArguments;
pub use destination::Destination;
pub use origin::Origin;
pub use position_file::PositionFile;
pub use printer::Printer;
pub use progress::{Checkpoint, Progress};
use source::TailSubscription;
pub use source::{ChangeFilter, HistoryRequest, Source, SourceName};
pub use standard_output::StandardOutput;

/// How long a reader that has stopped reading between two lines can delay an exit.
const STOP_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct TailArguments {
    /// Resume from this file if it exists, and keep it up to date
    #[arg(long, value_name = "FILE")]
    position: Option<PathBuf>,
    /// Resume from where the node has this name, and keep that up to date. A new name is created. With --position, the file decides
    #[arg(long, value_name = "NAME")]
    subscriber: Option<String>,
    /// Print only what comes next, in each partition that has no saved position, or if the name is new
    #[arg(long, conflicts_with = "to_now")]
    from_now: bool,
    #[command(flatten)]
    source: SourceArguments,
}

/// Why `follow` stopped reading a subscription.
enum FollowEnd {
    Complete,
    /// A partition has a new branch, so an earlier run's lines must be checked against it.
    Branched,
    Failed(anyhow::Error),
}

pub async fn run(arguments: TailArguments) -> Result<()> {
    let is_named = arguments.subscriber.is_some();
    let from_now = arguments.from_now;
    let name_from_now = from_now && is_named && arguments.position.is_none();
    let name = arguments.subscriber.map(|name| SourceName {
        name,
        from_now: name_from_now,
    });
    let source = arguments.source.source(name).await?;
    let mut stop_signals = StopSignals::catch()?;
    let printer = StandardOutput::printer(arguments.position.as_deref(), is_named)?;
    if from_now
        && let Some(path) = &arguments.position
        && fs::metadata(path).is_ok_and(|metadata| metadata.len() == 0)
    {
        let path = path.display();
        warn(&format!("{path} is empty, so this run starts from now"));
    }
    print(
        &source,
        printer,
        &mut stop_signals,
        from_now && !name_from_now,
    )
    .await
}

/// Prints the source's changes until their end, a signal, or the end of the reader.
pub async fn print(
    source: &Source,
    mut printer: Printer<impl Destination>,
    stop_signals: &mut StopSignals,
    from_now: bool,
) -> Result<()> {
    // This is `None` while one subscription is being replaced by the next.
    let mut subscription = tokio::select! {
        subscription = start(source, from_now, &mut printer) => Some(subscription?),
        () = stop_signals.next() => return interrupted(source),
    };
    let closed = printer.closed();
    let outcome = tokio::select! {
        biased;
        () = stop_signals.next() => interrupted(source),
        outcome = print_all(source, &mut subscription, &mut printer) => outcome,
        cause = closed => Err(cause),
    };
    let finished = tokio::select! {
        finished = finish(&mut printer) => finished,
        () = stop_signals.next() => Err(anyhow!("stopped, perhaps in mid-line")),
    };
    printer.stop();
    let is_complete = source.to_now && outcome.is_ok();
    // A file is saved at once. Only a broker that keeps the position can hold this up.
    let saved = tokio::select! {
        biased;
        saved = printer.save() => saved,
        () = sleep(STOP_TIME), if !is_complete => {
            warn("the last position has not been saved, so the next run starts from the one before");
            Ok(())
        }
        () = stop_signals.next() => Err(anyhow!("stopped before the position had been saved")),
    };
    let closing = async {
        match subscription {
            Some(subscription) => subscription.close(printer.to_acknowledge()).await,
            None => Ok(()),
        }
    };
    // With --retry the close waits for nodes that are down, which must not hold up a signal.
    let is_hurried = source.origin.retries() && !is_complete;
    let closed = tokio::select! {
        closed = closing => closed,
        () = sleep(STOP_TIME), if is_hurried => {
            warn("not every node has saved the position, so the next run may repeat lines");
            Ok(())
        }
        () = stop_signals.next() => Err(anyhow!("stopped before the node had saved the position")),
    };
    saved.and(outcome).and(finished).and(closed)
}

/// Returns the outcome of a run that a signal has ended.
pub fn interrupted(source: &Source) -> Result<()> {
    if source.to_now {
        bail!("stopped before the end");
    }
    Ok(())
}

async fn start(
    source: &Source,
    from_now: bool,
    printer: &mut Printer<impl Destination>,
) -> Result<TailSubscription> {
    if from_now {
        printer.start_at(source.positions_now().await?);
    }
    let subscription = subscribe(source, printer).await?;
    // A position file that cannot be written must be an error even if there is nothing to print.
    printer.save().await?;
    Ok(subscription)
}

async fn subscribe(
    source: &Source,
    printer: &mut Printer<impl Destination>,
) -> Result<TailSubscription> {
    let subscription = source.subscribe(printer.resume_point()).await?;
    // An idle partition's position is saved too, so that it names the newest branch.
    for position in subscription.events.positions() {
        if !subscription.rollbacks.contains(&position.partition()) {
            printer.add_position(position);
        }
    }
    for &partition in &subscription.rollbacks {
        printer.add_rollback(partition)?;
    }
    Ok(subscription)
}

async fn print_all(
    source: &Source,
    current: &mut Option<TailSubscription>,
    printer: &mut Printer<impl Destination>,
) -> Result<()> {
    loop {
        let subscription = match current {
            Some(subscription) => subscription,
            None => current.insert(subscribe(source, printer).await?),
        };
        let end = follow(source, subscription, printer).await?;
        printer.flush().await?;
        match end {
            FollowEnd::Complete => return printer.until_taken().await,
            FollowEnd::Branched => {
                // A name is held by one subscription, and the next one stores where it starts.
                if source.name.is_some() {
                    printer.until_taken().await?;
                    printer.save().await?;
                }
                if let Some(ended) = current.take() {
                    let closed = ended.close(printer.to_acknowledge()).await;
                    closed.or_else(|cause| source.origin.retries().then_some(()).ok_or(cause))?;
                }
            }
            FollowEnd::Failed(cause) => return Err(cause),
        }
    }
}

async fn follow(
    source: &Source,
    subscription: &mut TailSubscription,
    printer: &mut Printer<impl Destination>,
) -> Result<FollowEnd> {
    loop {
        // This yields now and then, so that a signal is noticed however busy the feed is.
        tokio::task::coop::consume_budget().await;
        let next = match printer.flush_delay() {
            _ if printer.is_full() => None,
            None => Some(subscription.events.recv().await),
            Some(Duration::ZERO) => subscription.events.recv().now_or_never(),
            Some(flush_delay) => timeout(flush_delay, subscription.events.recv()).await.ok(),
        };
        let event = match next {
            None => {
                printer.flush().await?;
                subscription.acknowledge(printer.to_acknowledge())?;
                continue;
            }
            Some(Ok(Some(event))) => event,
            Some(Ok(None)) => return Ok(FollowEnd::Complete),
            Some(Err(cause)) => return Ok(FollowEnd::Failed(cause)),
        };
        match event {
            Event::Batch(batch) if subscription.needs_new_check(batch.position()) => {
                return Ok(FollowEnd::Branched);
            }
            Event::Batch(batch) => {
                if subscription.needs_rollback(source, &batch).await? {
                    printer.add_rollback(batch.partition())?;
                }
                if source.format.collection_names {
                    subscription.learn_collection_names(source, &batch).await?;
                }
                printer.add_batch(&batch, source, &subscription.collection_names)?;
            }
            Event::Rollback(rollback) => {
                printer.add_rollback(rollback.partition())?;
                subscription.note_rollback(rollback.partition());
                subscription.events.resume(rollback.start_over())?;
            }
            Event::MissingVersions(missing) => {
                if subscription.needs_rollback_before(missing) {
                    printer.add_rollback(missing.partition())?;
                }
                printer.add_missing_versions(missing)?;
                subscription.events.accept_missing_versions();
            }
            Event::End(end) if end.reason() == EndReason::Deleted => {
                printer.add_rollback(end.partition())?;
                subscription.note_rollback(end.partition());
            }
            Event::End(end) if end.reason() == EndReason::Closed => {
                return Ok(FollowEnd::Failed(anyhow!("the node has shut down")));
            }
            _ => {}
        }
    }
}

/// Waits up to `STOP_TIME` for the reader to take the output, and then finishes any partial line.
async fn finish(printer: &mut Printer<impl Destination>) -> Result<()> {
    let closed = printer.closed();
    tokio::select! {
        taken = timeout(STOP_TIME, printer.until_taken()) => taken.unwrap_or(Ok(()))?,
        _ = closed => return Ok(()),
    }
    printer.stop();
    if printer.is_mid_line() {
        printer.until_written().await?;
    }
    Ok(())
}
