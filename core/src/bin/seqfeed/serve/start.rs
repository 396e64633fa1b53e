//! Watching a start, which blocks the main thread for as long as the store needs.

use std::time::Duration;
use std::{io, process};

use tokio::sync::watch;
use tokio::time::{Instant, interval_at, sleep};

use crate::output::note;
use crate::signals;

const FIRST_NOTE: Duration = Duration::from_secs(2);
const NOTE_INTERVAL: Duration = Duration::from_secs(10);
/// How long a start has to end by itself, once it is told to stop.
const GRACE: Duration = Duration::from_secs(2);

/// Until this is dropped, the node says what it is doing, and a request to stop ends the process.
pub struct Start(watch::Sender<&'static str>);

impl Start {
    pub fn begin() -> io::Result<Self> {
        let (sender, step) = watch::channel("reading its options");
        let (stop_request, mut ended) = (signals::stop_request()?, step.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = async { while ended.changed().await.is_ok() {} } => {}
                () = report(&step) => {}
                () = async { stop_request.await; sleep(GRACE).await } => {
                    // The store takes this as it does a crash, and loses nothing.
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
