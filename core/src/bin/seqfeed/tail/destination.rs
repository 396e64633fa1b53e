//! What `Printer` needs of the place to which lines go: standard output, or the broker of `forward`.

use std::io;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use tokio::task::JoinHandle;

use super::lines::TailLine;
use super::progress::Progress;

/// Takes lines in order, and keeps their position. Offsets count the bytes of all lines of this run.
pub trait Destination {
    /// Whether a later run can resume from this one.
    fn keeps_position(&self) -> bool;

    /// Adds `line` to the bytes of the next write, unless the reader is known to have it.
    fn append(&mut self, line: &TailLine<'_>, lines: &mut Vec<u8>) -> io::Result<()>;

    /// Starts to write all that has been appended. The last write must have ended.
    fn write(&mut self, lines: Vec<u8>) -> JoinHandle<io::Result<()>>;

    fn written_bytes(&self) -> u64;

    /// Returns how many bytes the reader has taken. The count may be too low, but never too high.
    fn taken_bytes(&self) -> io::Result<u64>;

    /// Makes the first `taken_bytes` outlast a power cut, where that is up to this process.
    fn sync(&mut self, taken_bytes: u64) -> Result<()>;

    /// Saves the checkpoint of `progress`. The future is safe to cancel.
    async fn save(&mut self, progress: &Progress) -> Result<()>;

    /// Stops further writes from beginning. Returns the offset that the output cannot pass.
    fn stop(&mut self) -> u64;

    /// Whether an exit during the present write could cut a line.
    fn is_mid_line(&self) -> bool;

    /// Resolves, with the cause, once the reader will take no more.
    fn closed(&self) -> LocalBoxFuture<'static, anyhow::Error>;
}
