//! Fails a run of `versus` that hangs, as it would if a reader lost a change or a wake-up.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result};

/// Runs one row. Ends the process if that takes far longer than it should.
pub fn watch<T>(name: &str, rounds: u16, row: impl FnOnce() -> Result<T>) -> Result<T> {
    let timeout = Duration::from_secs(300 + 20 * u64::from(rounds));
    std::thread::scope(|scope| {
        let (_running, ended) = channel::<()>();
        scope.spawn(move || {
            if ended.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                eprintln!("Error: {name} has not ended in {timeout:?}");
                std::process::exit(1);
            }
        });
        row().with_context(|| name.to_owned())
    })
}
