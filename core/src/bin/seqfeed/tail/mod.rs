//! `seqfeed tail`: a node's changes, as JSON Lines.

pub mod lines;
mod position_file;

use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::FutureExt;
use seqfeed::net::RemoteSubscription;
use seqfeed::{EndReason, Event, Positions, Request};
use tokio::time::Instant;

use crate::access::{Access, Node};
use crate::selection::Selection;
use crate::signals;

/// While changes keep coming, the position is saved this often.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);
/// How long a reader that has stopped reading can delay an exit.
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
    /// With no saved position, print only what comes next
    #[arg(long, conflicts_with = "to_now")]
    from_now: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

enum Ending {
    Complete,
    Interrupted,
    Failed(anyhow::Error),
}

struct Tail {
    feed: RemoteSubscription,
    out: BufWriter<StdoutLock<'static>>,
    file: Option<PathBuf>,
    /// Also those of partitions that are not being read.
    saved: Positions,
    /// When to save, if there is anything to.
    save_at: Option<Instant>,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let saved = arguments
        .position
        .as_deref()
        .map(position_file::read)
        .transpose()?
        .flatten();
    let mut request = match &saved {
        Some(saved) => Request::from_positions(saved.clone()),
        None if arguments.from_now => Request::from_now(),
        None => Request::from_start(),
    };
    if arguments.to_now {
        request = request.until_now();
    }
    if let Some(partitions) = arguments.selection.chosen() {
        request = request.partitions(partitions);
    }
    let mut tail = Tail {
        feed: RemoteSubscription::connect(
            &arguments.node.address,
            &arguments.access.config()?,
            request,
        )
        .await?,
        out: BufWriter::with_capacity(64 << 10, io::stdout().lock()),
        file: arguments.position,
        saved: saved.unwrap_or_default(),
        save_at: None,
    };
    // A file that cannot be written should stop us before the first line.
    tail.save()?;
    let ending = tail.follow().await?;
    tail.save()?;
    match ending {
        Ending::Interrupted if arguments.to_now => bail!("stopped before the end"),
        Ending::Complete | Ending::Interrupted => Ok(()),
        Ending::Failed(cause) => Err(cause),
    }
}

impl Tail {
    /// An error is the output's, and then the position is ahead of it.
    async fn follow(&mut self) -> Result<Ending> {
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let request = signals::stop_request()?;
        tokio::spawn(async move {
            request.await;
            let _ = stop.send(());
            tokio::time::sleep(STOP_TIME).await;
            std::process::exit(1);
        });
        let (mut stopped, mut closed) = (pin!(stopped), pin!(signals::closed_output()));
        loop {
            if stopped.try_recv().is_ok() {
                return Ok(Ending::Interrupted);
            }
            if self.save_at.is_some_and(|at| at <= Instant::now()) {
                self.save()?;
            }
            let mut next = self.feed.recv().now_or_never();
            if next.is_none() {
                self.out.flush()?;
                tokio::select! {
                    event = self.feed.recv() => next = Some(event),
                    _ = &mut stopped => return Ok(Ending::Interrupted),
                    () = &mut closed => bail!(io::Error::from(io::ErrorKind::BrokenPipe)),
                    () = tokio::time::sleep_until(self.save_at.unwrap_or_else(Instant::now)), if self.save_at.is_some() => {}
                }
            }
            match next {
                None => continue,
                Some(Ok(None)) => return Ok(Ending::Complete),
                Some(Ok(Some(Event::End(end)))) if end.reason() == EndReason::Closed => {
                    return Ok(Ending::Failed(anyhow!("the node has shut down")));
                }
                Some(Ok(Some(event))) => self.print(event)?,
                Some(Err(cause)) => return Ok(Ending::Failed(cause.into())),
            }
            self.save_at
                .get_or_insert_with(|| Instant::now() + SAVE_INTERVAL);
        }
    }

    fn print(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Batch(batch) => lines::print_batch(&batch, &mut self.out)?,
            Event::Rollback(rollback) => {
                lines::print_rollback(rollback.partition(), &mut self.out)?;
                self.feed.resume(rollback.start_over())?;
            }
            Event::End(end) if end.reason() == EndReason::Deleted => {
                lines::print_rollback(end.partition(), &mut self.out)?
            }
            _ => {}
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        self.out.flush()?;
        self.save_at = None;
        let Some(path) = &self.file else {
            return Ok(());
        };
        sync_output()?;
        self.feed
            .positions()
            .into_iter()
            .for_each(|position| self.saved.set(position));
        let written = position_file::replace(path, &self.saved);
        written.map_err(|cause| anyhow!("cannot save the position in {}: {cause}", path.display()))
    }
}

/// Otherwise a power cut could keep the position and lose the lines before it.
fn sync_output() -> io::Result<()> {
    #[cfg(unix)]
    {
        let output =
            std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
        if output.metadata()?.is_file() {
            output.sync_data()?;
        }
    }
    Ok(())
}
