//! Turns a hang into a failure that says who is stuck, and doing what.

use std::fmt::{Display, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};

use crate::support::DEADLINE;

/// What one thread is doing. No other looks until there is a hang, so it orders no two threads.
#[derive(Default)]
pub struct Status(Mutex<String>);

impl Status {
    pub fn set(&self, doing: impl Display) {
        let mut status = self.0.lock().unwrap();
        status.clear();
        write!(status, "{doing}").unwrap();
    }
}

enum News {
    Round(u32),
    Spawned(String, Arc<Status>),
    Panicked(String),
}

pub struct Watchdog(Sender<News>);

impl Watchdog {
    /// Runs `work` on another thread. Fails as soon as one of its threads panics, or if a round
    /// takes too long, and leaves the others where they are.
    pub fn guard(work: impl FnOnce(&Self) + Send + 'static) {
        let (sender, news) = mpsc::channel();
        let worker = thread::spawn(|| work(&Self(sender)));
        let (mut round, mut threads) = (0, Vec::new());
        loop {
            match news.recv_timeout(DEADLINE) {
                Ok(News::Round(next)) => (round, threads) = (next, Vec::new()),
                Ok(News::Spawned(name, status)) => threads.push((name, status)),
                Ok(News::Panicked(name)) => panic!("in round {round}, the {name} failed"),
                Err(RecvTimeoutError::Timeout) => panic!("round {round} hangs:{}", stuck(&threads)),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        worker
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause));
    }

    pub fn begin_round(&self, number: u32) {
        self.tell(News::Round(number));
    }

    pub fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        name: String,
        work: impl FnOnce(&Status) + Send + 'scope,
    ) {
        let status = Arc::new(Status::default());
        self.tell(News::Spawned(name.clone(), Arc::clone(&status)));
        let thread = thread::Builder::new().name(name.clone());
        let run = move || {
            if panic::catch_unwind(AssertUnwindSafe(|| work(&status))).is_err() {
                self.tell(News::Panicked(name));
            }
        };
        thread.spawn_scoped(scope, run).unwrap();
    }

    fn tell(&self, news: News) {
        // If nobody listens, the test has failed already.
        let _ = self.0.send(news);
    }
}

/// A thread that has returned has let go of its status.
fn stuck(threads: &[(String, Arc<Status>)]) -> String {
    let running = threads
        .iter()
        .filter(|(_, status)| Arc::strong_count(status) > 1);
    let report = String::from_iter(
        running.map(|(name, status)| format!("\n  the {name} is {}", status.0.lock().unwrap())),
    );
    match report.is_empty() {
        true => " its threads are done, and an engine is closing or opening".into(),
        false => report,
    }
}
