//! tokio's broadcast channel. It drops what a slow reader has not taken, so it needs a window too.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::broadcast;

use crate::pacing::Window;
use crate::workload::Workload;

pub fn round(work: &Workload) -> Result<Duration> {
    let (sender, mut receiver) = broadcast::channel(work.size.window() as usize);
    let (window, mut scratch) = (&Window::default(), Vec::new());
    let write = move || {
        window.write(work, |first| {
            let sent = sender.send(work.shared(first, &mut scratch));
            sent.map(drop).map_err(|_| anyhow!("the reader has gone"))
        })
    };
    work.time(write, |tallies| {
        window.read(|| {
            let tally = &mut tallies[0];
            while tally.changes < work.changes {
                for _ in 0..256 {
                    let message = receiver.try_recv().or_else(|_| receiver.blocking_recv());
                    work.unpack(&message?, tally);
                }
                window.mark_read(tally.changes);
            }
            Ok(())
        })
    })
}
