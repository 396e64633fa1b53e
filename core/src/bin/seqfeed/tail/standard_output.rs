//! The `Destination` of `tail` and `watch`: lines go to standard output, and the position to a file.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::task::JoinHandle;

use super::destination::Destination;
use super::lines::TailLine;
use super::position_file::PositionFile;
use super::printer::Printer;
use super::progress::{Checkpoint, Progress};
use super::sink::Sink;
use crate::output::json_line;
use crate::signals;

pub struct StandardOutput {
    sink: Arc<Sink>,
    file: Option<PositionFile>,
    is_named: bool,
    synced_bytes: u64,
    has_failed_to_sync: bool,
}

impl StandardOutput {
    pub fn printer(position: Option<&Path>, is_named: bool) -> Result<Printer<Self>> {
        let opened = position.map(|path| PositionFile::open(path, Checkpoint::from_bytes));
        let (file, checkpoint) = opened.transpose()?.unzip();
        let (sink, checkpoint) = (Sink::stdout()?, checkpoint.flatten().unwrap_or_default());
        #[cfg(unix)]
        if let Some(out) = sink.as_file() {
            let is_position = file.as_ref().is_some_and(|file| file.is_same_file(out));
            ensure!(!is_position, "the position file is also the output");
            super::partial_line::repair(out, is_named || !checkpoint.is_exact())
                .context("cannot end the last line of the output")?;
        }
        let output = Self {
            sink,
            file,
            is_named,
            synced_bytes: 0,
            has_failed_to_sync: false,
        };
        Ok(Printer::new(output, checkpoint, is_named))
    }
}

impl Destination for StandardOutput {
    fn keeps_position(&self) -> bool {
        self.is_named || self.file.is_some()
    }

    fn append(&mut self, line: &TailLine<'_>, lines: &mut Vec<u8>) -> io::Result<()> {
        json_line(line, lines)
    }

    fn write(&mut self, lines: Vec<u8>) -> JoinHandle<io::Result<()>> {
        self.sink.write(lines)
    }

    fn written_bytes(&self) -> u64 {
        self.sink.written_bytes()
    }

    fn taken_bytes(&self) -> io::Result<u64> {
        match self.keeps_position() {
            true => self.sink.taken_bytes(),
            false => Ok(self.sink.written_bytes()),
        }
    }

    fn sync(&mut self, taken_bytes: u64) -> Result<()> {
        // A failed sync can succeed next time though the lines are lost, so saving stops.
        ensure!(!self.has_failed_to_sync, "cannot sync the output");
        if let (Some(out), true) = (self.sink.as_file(), self.keeps_position())
            && taken_bytes > self.synced_bytes
        {
            let synced = out.sync_data();
            self.has_failed_to_sync = synced.is_err();
            synced.context("cannot sync the output")?;
            self.synced_bytes = taken_bytes;
        }
        Ok(())
    }

    async fn save(&mut self, progress: &Progress) -> Result<()> {
        match &mut self.file {
            Some(file) => file.save(progress.checkpoint().to_bytes()),
            None => Ok(()),
        }
    }

    fn stop(&mut self) -> u64 {
        self.sink.stop()
    }

    fn is_mid_line(&self) -> bool {
        self.sink.is_mid_line()
    }

    fn closed(&self) -> LocalBoxFuture<'static, anyhow::Error> {
        let broken_pipe = |()| io::Error::from(io::ErrorKind::BrokenPipe).into();
        signals::closed_output().map(broken_pipe).boxed_local()
    }
}
