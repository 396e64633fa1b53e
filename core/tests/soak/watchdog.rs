//! Turns a hang into a failure that names the stuck threads and what they are doing. The soak
//! spawns all of its threads through the watchdog, which runs on the test's own thread.

use std::fmt::{Display, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};

use crate::support::DEADLINE;

/// What one thread is doing. It is read only after a hang, so its lock hides no data race.
#[derive(Default)]
pub struct ThreadStatus(Mutex<String>);

impl ThreadStatus {
    pub fn set(&self, doing: impl Display) {
        let mut status = self.0.lock().unwrap();
        status.clear();
        write!(status, "{doing}").unwrap();
    }
}

enum ThreadEvent {
    Round(u32),
    Spawned(String, Arc<ThreadStatus>),
    Panicked(String),
}

pub struct Watchdog(Sender<ThreadEvent>);

impl Watchdog {
    /// Runs `work` on another thread. Panics as soon as one of its threads panics, or if a round
    /// takes too long, without waiting for the other threads.
    pub fn guard(work: impl FnOnce(&Self) + Send + 'static) {
        let (sender, events) = mpsc::channel();
        let worker = thread::spawn(|| work(&Self(sender)));
        let (mut round, mut threads) = (0, Vec::new());
        loop {
            match events.recv_timeout(DEADLINE) {
                Ok(ThreadEvent::Round(next)) => (round, threads) = (next, Vec::new()),
                Ok(ThreadEvent::Spawned(name, status)) => threads.push((name, status)),
                Ok(ThreadEvent::Panicked(name)) => panic!("in round {round}, the {name} failed"),
                Err(RecvTimeoutError::Timeout) => panic!("round {round} hangs:{}", stuck(&threads)),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        worker
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause));
    }

    pub fn begin_round(&self, number: u32) {
        self.send(ThreadEvent::Round(number));
    }

    pub fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        name: String,
        work: impl FnOnce(&ThreadStatus) + Send + 'scope,
    ) {
        let status = Arc::new(ThreadStatus::default());
        self.send(ThreadEvent::Spawned(name.clone(), Arc::clone(&status)));
        let thread = thread::Builder::new().name(name.clone());
        let run = move || {
            if panic::catch_unwind(AssertUnwindSafe(|| work(&status))).is_err() {
                self.send(ThreadEvent::Panicked(name));
            }
        };
        thread.spawn_scoped(scope, run).unwrap();
    }

    fn send(&self, event: ThreadEvent) {
        // If the receiver is gone, the test has failed already.
        let _ = self.0.send(event);
    }
}

/// Describes the threads that are still running. A thread drops its status when it returns.
fn stuck(threads: &[(String, Arc<ThreadStatus>)]) -> String {
    let running = threads.iter().filter(|(_, s)| Arc::strong_count(s) > 1);
    let report = String::from_iter(
        running.map(|(name, status)| format!("\n  the {name} is {}", status.0.lock().unwrap())),
    );
    match report.is_empty() {
        true => " its threads are done, and an engine is closing or opening".into(),
        false => report,
    }
}
