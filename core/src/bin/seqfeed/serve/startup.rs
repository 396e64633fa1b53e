//! Reports the progress of a slow start, and ends it at a signal.
//!
//! `serve` blocks the main thread while it opens the store, so a task on another thread does this.

use std::time::Duration;
use std::{io, process};

use tokio::sync::watch;
use tokio::time::{Instant, interval_at, sleep};

use crate::output::note;
use crate::signals;

const FIRST_NOTE: Duration = Duration::from_secs(2);
const NOTE_INTERVAL: Duration = Duration::from_secs(10);
/// How long a start has to end by itself after a stop signal.
const GRACE: Duration = Duration::from_secs(2);

/// Until this is dropped, the current step is printed now and then, and a signal ends the process.
pub struct StartupMonitor(watch::Sender<&'static str>);

impl StartupMonitor {
    pub fn begin() -> io::Result<Self> {
        let (sender, step) = watch::channel("reading its options");
        let (stop_request, mut ended) = (signals::stop_request()?, step.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = async { while ended.changed().await.is_ok() {} } => {}
                () = report(&step) => {}
                () = async { stop_request.await; sleep(GRACE).await } => {
                    // The store recovers from this as from a crash, and loses nothing.
                    note(&format!("stopped while {}", *step.borrow()));
                    process::exit(1);
                }
            }
        });
        Ok(Self(sender))
    }

    pub fn step(&self, doing: &'static str) {
        self.0.send_replace(doing);
    }
}

async fn report(step: &watch::Receiver<&'static str>) {
    let began = Instant::now();
    let mut ticks = interval_at(began + FIRST_NOTE, NOTE_INTERVAL);
    loop {
        ticks.tick().await;
        let (seconds, doing) = (began.elapsed().as_secs(), *step.borrow());
        note(&format!("still starting after {seconds} s: {doing}"));
    }
}
