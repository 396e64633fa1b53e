//! Standard output, written in whole lines, and how much of it the reader has taken.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::task::JoinHandle;

/// A pipe takes a write of up to this size whole or not at all.
const ATOMIC_BYTES: usize = if cfg!(target_os = "linux") { 4096 } else { 512 };
const FILE_WRITE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    File,
    Pipe,
    Other,
}

#[derive(Default)]
struct State {
    written_bytes: u64,
    /// Where the latest write will end, or would have ended had it not failed.
    begun_bytes: u64,
    /// Whether an exit now could cut a line.
    is_in_line: bool,
    is_stopped: bool,
}

pub struct Sink {
    out: File,
    kind: Kind,
    /// Whether it is a file that had a name at the start.
    had_name: bool,
    state: Mutex<State>,
}

impl Sink {
    pub fn stdout() -> io::Result<Arc<Self>> {
        #[cfg(unix)]
        let out = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?;
        #[cfg(windows)]
        let out = std::os::windows::io::AsHandle::as_handle(&io::stdout()).try_clone_to_owned()?;
        let out = File::from(out);
        let kind = match out.metadata().map(|metadata| metadata.file_type()) {
            Ok(it) if it.is_file() => Kind::File,
            #[cfg(unix)]
            Ok(it) if std::os::unix::fs::FileTypeExt::is_fifo(&it) => Kind::Pipe,
            _ => Kind::Other,
        };
        let state = Mutex::default();
        let had_name = kind == Kind::File && has_name(&out)?;
        Ok(Arc::new(Self {
            out,
            kind,
            had_name,
            state,
        }))
    }

    pub fn as_file(&self) -> Option<&File> {
        (self.kind == Kind::File).then_some(&self.out)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes on another thread, so that a reader that stalls holds up no save and no signal.
    pub fn write(self: &Arc<Self>, lines: Vec<u8>) -> JoinHandle<io::Result<()>> {
        let sink = Arc::clone(self);
        tokio::task::spawn_blocking(move || sink.write_until_stopped(&lines))
    }

    fn write_until_stopped(&self, mut lines: &[u8]) -> io::Result<()> {
        let limit = match self.kind {
            Kind::File => FILE_WRITE_BYTES,
            Kind::Pipe | Kind::Other => ATOMIC_BYTES,
        };
        while !lines.is_empty() {
            let part;
            (part, lines) = lines.split_at(whole_lines(lines, limit));
            let mut state = self.state();
            if state.is_stopped {
                break;
            }
            state.begun_bytes += part.len() as u64;
            state.is_in_line = self.kind != Kind::Pipe || part.len() > ATOMIC_BYTES;
            drop(state);
            (&self.out).write_all(part)?;
            let mut state = self.state();
            (state.written_bytes, state.is_in_line) = (state.begun_bytes, false);
        }
        Ok(())
    }

    /// Lets no further write begin, and returns the offset that the output cannot pass.
    pub fn stop(&self) -> u64 {
        let mut state = self.state();
        state.is_stopped = true;
        state.begun_bytes
    }

    pub fn is_in_line(&self) -> bool {
        self.state().is_in_line
    }

    pub fn written_bytes(&self) -> u64 {
        self.state().written_bytes
    }

    /// How much has left the pipe, or else has been written. It never says too much.
    pub fn taken_bytes(&self) -> io::Result<u64> {
        // This is read first, so that a write in between can only make the answer smaller.
        let written = self.written_bytes();
        if self.had_name && !has_name(&self.out)? {
            return Err(io::Error::other("the output file has been removed"));
        }
        #[cfg(unix)]
        if self.kind == Kind::Pipe {
            return Ok(written.saturating_sub(rustix::io::ioctl_fionread(&self.out)?));
        }
        Ok(written)
    }
}

fn has_name(file: &File) -> io::Result<bool> {
    #[cfg(unix)]
    return Ok(std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) > 0);
    #[cfg(not(unix))]
    file.metadata().map(|_| true)
}

/// The length of the lines that fit in `limit`, or of the first one if that is longer.
fn whole_lines(lines: &[u8], limit: usize) -> usize {
    let is_end = |byte: &u8| *byte == b'\n';
    let last = lines[..limit.min(lines.len())].iter().rposition(is_end);
    last.or_else(|| lines.iter().position(is_end))
        .map_or(lines.len(), |end| end + 1)
}
