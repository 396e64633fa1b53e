//! Buffers lines, writes them to a `Destination`, and has that save the position, for the event loop.
//!
//! Lines are saved as possibly printed before they are written, and as delivered only after the
//! reader has taken them, so a kill at any point loses none.

use std::io;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use seqfeed::{Batch, MissingVersions, PartitionId, Position, Positions};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::destination::Destination;
use super::lines::{CollectionNames, TailLine};
use super::progress::{Checkpoint, PositionUpdate, Progress};
use super::source::Source;

/// The reader's progress is saved this often.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);
/// Lines wait this long after a save for others to share the next one.
const GATHER_TIME: Duration = Duration::from_millis(10);
const GATHER_BYTES: usize = 4 << 20;
/// With no position to keep there is no save to share, so a smaller buffer is enough.
const UNSAVED_GATHER_BYTES: usize = 256 << 10;
/// Batches with no lines never fill a pipe, so they need a bound of their own.
const MAX_PENDING_UPDATES: usize = 1 << 16;
/// No event reports that a pipe has been read, so it is polled this often.
const PIPE_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct Printer<D> {
    destination: D,
    /// Whether the node keeps the position, under a name.
    is_named: bool,
    to_acknowledge: Positions,
    progress: Progress,
    /// Lines that have not been given to the destination.
    lines: Vec<u8>,
    /// The offset in the output at which `lines` will start.
    offset: u64,
    writing: Option<JoinHandle<io::Result<()>>>,
    saved_at: Instant,
}

impl<D: Destination> Printer<D> {
    pub fn new(destination: D, checkpoint: Checkpoint, is_named: bool) -> Self {
        Self {
            destination,
            is_named,
            to_acknowledge: Positions::new(),
            progress: Progress::new(checkpoint),
            lines: Vec::new(),
            offset: 0,
            writing: None,
            saved_at: Instant::now(),
        }
    }

    /// Resolves, with the cause, once the reader will take no more.
    pub fn closed(&self) -> LocalBoxFuture<'static, anyhow::Error> {
        self.destination.closed()
    }

    /// Returns the checkpoint to subscribe from, which is after all the lines so far.
    pub fn resume_point(&self) -> Checkpoint {
        self.progress.once_delivered()
    }

    /// Returns the positions whose lines had been delivered at the last save, if there is a name.
    pub fn to_acknowledge(&self) -> Option<&Positions> {
        self.is_named.then_some(&self.to_acknowledge)
    }

    /// Starts each partition that has no position at its one in `positions`.
    pub fn start_at(&mut self, positions: Positions) {
        (positions.into_iter()).for_each(|position| self.progress.start_at(position));
    }

    pub fn add_batch(
        &mut self,
        batch: &Batch,
        source: &Source,
        names: &CollectionNames,
    ) -> io::Result<()> {
        let table_name = |id| source.origin.table_name(id);
        (source.format).for_each_line(batch, table_name, names, |line| self.add_line(line))?;
        self.add_position(batch.position().clone());
        Ok(())
    }

    /// The position does not move, so a run that ends before the next batch prints the line again.
    pub fn add_missing_versions(&mut self, missing: MissingVersions) -> io::Result<()> {
        self.add_line(&TailLine::missing_versions(missing))
    }

    pub fn add_position(&mut self, position: Position) {
        self.add_update(PositionUpdate::Reach(position));
    }

    pub fn add_rollback(&mut self, partition: PartitionId) -> io::Result<()> {
        self.add_line(&TailLine::rollback(partition))?;
        self.add_update(PositionUpdate::RollBack(partition));
        Ok(())
    }

    /// Adds a `rollback` line for a partition that is not read, and so has no position.
    pub fn add_rollback_of_unread(&mut self, partition: PartitionId) -> io::Result<()> {
        self.add_line(&TailLine::rollback(partition))
    }

    fn add_line(&mut self, line: &TailLine<'_>) -> io::Result<()> {
        self.destination.append(line, &mut self.lines)
    }

    fn add_update(&mut self, update: PositionUpdate) {
        let end_offset = self.offset + self.lines.len() as u64;
        self.progress.push(end_offset, update);
    }

    pub fn is_full(&self) -> bool {
        let limit = match self.destination.keeps_position() {
            true => GATHER_BYTES,
            false => UNSAVED_GATHER_BYTES,
        };
        self.lines.len() >= limit || self.progress.pending_updates() >= MAX_PENDING_UPDATES
    }

    /// Returns how long to wait for another event before a flush, or `None` with nothing to flush.
    pub fn flush_delay(&self) -> Option<Duration> {
        let interval = match self.destination.keeps_position() {
            _ if self.progress.pending_updates() == 0 => return None,
            false => Duration::ZERO,
            true if self.lines.is_empty() => SAVE_INTERVAL,
            true => GATHER_TIME,
        };
        Some(interval.saturating_sub(self.saved_at.elapsed()))
    }

    /// Saves the lines as possibly printed, and then prints them. The future is safe to cancel.
    pub async fn flush(&mut self) -> Result<()> {
        self.save().await?;
        if !self.lines.is_empty() {
            self.offset += self.lines.len() as u64;
            self.writing = Some(self.destination.write(std::mem::take(&mut self.lines)));
            self.until_written().await?;
        }
        if self.is_full() {
            self.until_taken().await?;
            self.save().await?;
        }
        Ok(())
    }

    pub async fn until_written(&mut self) -> Result<()> {
        while let Some(writing) = &mut self.writing {
            match timeout(SAVE_INTERVAL, writing).await {
                Ok(outcome) => {
                    self.writing = None;
                    outcome??;
                }
                Err(_) => self.save().await?,
            }
        }
        Ok(())
    }

    /// Waits until the reader has taken all that was written, if there is a position to save.
    pub async fn until_taken(&mut self) -> Result<()> {
        self.until_written().await?;
        while self.destination.taken_bytes()? < self.destination.written_bytes() {
            sleep(PIPE_POLL_INTERVAL).await;
            if self.saved_at.elapsed() >= SAVE_INTERVAL {
                self.save().await?;
            }
        }
        Ok(())
    }

    /// Drops the lines whose write has not begun.
    pub fn stop(&mut self) {
        self.progress.abandon(self.destination.stop());
    }

    /// Whether an exit now could cut a line.
    pub fn is_mid_line(&self) -> bool {
        self.writing.is_some() && self.destination.is_mid_line()
    }

    /// The future is safe to cancel.
    pub async fn save(&mut self) -> Result<()> {
        let taken = self.destination.taken_bytes()?;
        // The output is synced first, or a power cut could keep the position and lose its lines.
        self.destination.sync(taken)?;
        self.progress.deliver(taken);
        self.destination.save(&self.progress).await?;
        if self.is_named {
            self.to_acknowledge = self.progress.acknowledgeable();
        }
        self.saved_at = Instant::now();
        Ok(())
    }
}
