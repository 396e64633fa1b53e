//! The child processes of a row, and what Linux counts of a process's work.

use std::fs;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The unit of the times in `/proc` is the same on all common systems.
const TICKS_PER_SECOND: f64 = 100.0;

/// A child that is stopped on drop.
#[derive(Debug)]
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn wait_until(what: &str, is_met: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_up_to(TIMEOUT, what, is_met)
}

pub fn wait_up_to(
    limit: Duration,
    what: &str,
    mut is_met: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let start = Instant::now();
    while !is_met()? {
        ensure!(
            start.elapsed() < limit,
            "waited {limit:?} in vain until {what}"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    /// Of all its threads, the system's time included.
    pub cpu_seconds: f64,
    /// What it has passed to calls that write files. Sending on a socket is not counted.
    pub written_bytes: f64,
}

impl Usage {
    pub fn of(process: u32) -> Result<Self> {
        let read = |name| fs::read_to_string(format!("/proc/{process}/{name}"));
        let (stat, io) = (read("stat")?, read("io")?);
        let (_, after_name) = stat.rsplit_once(") ").context("no CPU time")?;
        let ticks = after_name
            .split(' ')
            .skip(11)
            .take(2)
            .map(str::parse::<f64>);
        let written = io.lines().find_map(|line| line.strip_prefix("wchar: "));
        Ok(Self {
            cpu_seconds: ticks.sum::<Result<f64, _>>()? / TICKS_PER_SECOND,
            written_bytes: written.context("no count of bytes")?.parse()?,
        })
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            cpu_seconds: self.cpu_seconds - earlier.cpu_seconds,
            written_bytes: self.written_bytes - earlier.written_bytes,
        }
    }
}
