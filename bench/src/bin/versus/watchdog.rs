//! A reader that has lost a change, or a wake-up, waits for ever. That must fail the run.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result};

/// Runs one row. Ends the process if that takes far longer than it should.
pub fn watch<T>(name: &str, rounds: u16, row: impl FnOnce() -> Result<T>) -> Result<T> {
    let patience = Duration::from_secs(300 + 20 * u64::from(rounds));
    std::thread::scope(|scope| {
        let (_running, ended) = channel::<()>();
        scope.spawn(move || {
            if ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                eprintln!("Error: {name} has not ended in {patience:?}");
                std::process::exit(1);
            }
        });
        row().with_context(|| name.to_owned())
    })
}
