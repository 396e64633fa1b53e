//! Waits for a condition that is costly to check, or for a future.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

use crate::support::DEADLINE;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).enable_all().build().unwrap()
});

/// Panics after `DEADLINE`.
#[track_caller]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let outcome = RUNTIME.block_on(async { tokio::time::timeout(DEADLINE, future).await });
    outcome.expect("it never finished")
}

/// Polls until `check` succeeds, and panics with its last error after `DEADLINE`.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(why) => assert!(began.elapsed() < DEADLINE, "it never became so: {why}"),
        }
        std::thread::sleep(Duration::from_millis(40));
    }
}

/// Fails with `found` unless the condition is met.
pub fn require(is_met: bool, found: impl std::fmt::Debug) -> Result<(), String> {
    is_met.then_some(()).ok_or_else(|| format!("{found:?}"))
}
