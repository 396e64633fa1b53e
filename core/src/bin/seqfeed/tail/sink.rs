//! Writes standard output in whole lines for `StandardOutput`, and measures how much the reader has
//! taken.
//!
//! Bytes count as taken once they have left a pipe, or have been written to any other output.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::task::JoinHandle;

/// A pipe takes a write of up to this size whole or not at all.
const ATOMIC_BYTES: usize = if cfg!(target_os = "linux") { 4096 } else { 512 };
const FILE_WRITE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum OutputKind {
    File,
    Pipe,
    Other,
}

#[derive(Default)]
struct SinkState {
    written_bytes: u64,
    /// Where the latest write will end, or would have ended had it not failed.
    begun_bytes: u64,
    /// Whether an exit now could cut a line.
    is_mid_line: bool,
    is_stopped: bool,
}

pub struct Sink {
    out: File,
    kind: OutputKind,
    /// Whether the output is a file that was linked in a folder at the start.
    was_linked: bool,
    state: Mutex<SinkState>,
}

impl Sink {
    pub fn stdout() -> io::Result<Arc<Self>> {
        #[cfg(unix)]
        let out = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?;
        #[cfg(windows)]
        let out = std::os::windows::io::AsHandle::as_handle(&io::stdout()).try_clone_to_owned()?;
        let out = File::from(out);
        let kind = match out.metadata().map(|metadata| metadata.file_type()) {
            Ok(kind) if kind.is_file() => OutputKind::File,
            #[cfg(unix)]
            Ok(kind) if std::os::unix::fs::FileTypeExt::is_fifo(&kind) => OutputKind::Pipe,
            _ => OutputKind::Other,
        };
        let state = Mutex::default();
        let was_linked = kind == OutputKind::File && is_linked(&out)?;
        Ok(Arc::new(Self {
            out,
            kind,
            was_linked,
            state,
        }))
    }

    pub fn as_file(&self) -> Option<&File> {
        (self.kind == OutputKind::File).then_some(&self.out)
    }

    fn state(&self) -> MutexGuard<'_, SinkState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes on another thread, so that a reader that stalls holds up no save and no signal.
    pub fn write(self: &Arc<Self>, lines: Vec<u8>) -> JoinHandle<io::Result<()>> {
        let sink = Arc::clone(self);
        tokio::task::spawn_blocking(move || sink.write_until_stopped(&lines))
    }

    fn write_until_stopped(&self, mut lines: &[u8]) -> io::Result<()> {
        let limit = match self.kind {
            OutputKind::File => FILE_WRITE_BYTES,
            OutputKind::Pipe | OutputKind::Other => ATOMIC_BYTES,
        };
        while !lines.is_empty() {
            let part;
            (part, lines) = lines.split_at(whole_lines(lines, limit));
            let mut state = self.state();
            if state.is_stopped {
                break;
            }
            state.begun_bytes += part.len() as u64;
            state.is_mid_line = self.kind != OutputKind::Pipe || part.len() > ATOMIC_BYTES;
            drop(state);
            (&self.out).write_all(part)?;
            let mut state = self.state();
            (state.written_bytes, state.is_mid_line) = (state.begun_bytes, false);
        }
        Ok(())
    }

    /// Stops further writes from beginning. Returns the offset that the output cannot pass.
    pub fn stop(&self) -> u64 {
        let mut state = self.state();
        state.is_stopped = true;
        state.begun_bytes
    }

    pub fn is_mid_line(&self) -> bool {
        self.state().is_mid_line
    }

    pub fn written_bytes(&self) -> u64 {
        self.state().written_bytes
    }

    /// Returns how many bytes the reader has taken. The count may be too low, but never too high.
    pub fn taken_bytes(&self) -> io::Result<u64> {
        // This is read first, so that a write in between can only make the answer smaller.
        let written = self.written_bytes();
        if self.was_linked && !is_linked(&self.out)? {
            return Err(io::Error::other("the output file has been removed"));
        }
        #[cfg(unix)]
        if self.kind == OutputKind::Pipe {
            return Ok(written.saturating_sub(rustix::io::ioctl_fionread(&self.out)?));
        }
        Ok(written)
    }
}

fn is_linked(file: &File) -> io::Result<bool> {
    #[cfg(unix)]
    return Ok(std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) > 0);
    #[cfg(not(unix))]
    file.metadata().map(|_| true)
}

/// Returns the length of the lines that fit in `limit`, or of the first line if that is longer.
fn whole_lines(lines: &[u8], limit: usize) -> usize {
    let is_end = |byte: &u8| *byte == b'\n';
    let last = lines[..limit.min(lines.len())].iter().rposition(is_end);
    last.or_else(|| lines.iter().position(is_end))
        .map_or(lines.len(), |end| end + 1)
}
