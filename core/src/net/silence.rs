//! A timer that measures how long a peer has been silent, for the server and remote subscriptions.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

/// Ticks at an interval, and counts the ticks that have passed with no activity from the peer.
///
/// It counts ticks and not time, so that a pause of this process, however long, counts as only one
/// tick of the peer's silence.
pub(super) struct SilenceTimer {
    timer: Pin<Box<Sleep>>,
    interval: Duration,
    has_activity: bool,
    silence: Duration,
}

impl SilenceTimer {
    pub(super) fn new(interval: Duration) -> Self {
        Self {
            timer: Box::pin(tokio::time::sleep(interval)),
            interval,
            has_activity: false,
            silence: Duration::ZERO,
        }
    }

    pub(super) fn interval(&self) -> Duration {
        self.interval
    }

    pub(super) fn note_activity(&mut self) {
        self.has_activity = true;
    }

    /// Returns at each tick how long the peer has been silent. Poll it until it is pending.
    pub(super) fn poll_tick(&mut self, context: &mut Context<'_>) -> Poll<Duration> {
        ready!(self.timer.as_mut().poll(context));
        self.timer.as_mut().reset(Instant::now() + self.interval);
        self.silence = match std::mem::take(&mut self.has_activity) {
            true => Duration::ZERO,
            false => self.silence + self.interval,
        };
        Poll::Ready(self.silence)
    }
}
