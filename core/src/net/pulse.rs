//! Measuring a peer's silence.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

/// A timer that beats at an interval, and knows how many beats have passed with no sign of life.
///
/// It counts beats and not time, so that a pause of this end, however long, is only one beat of the
/// peer's silence.
pub(super) struct Pulse {
    timer: Pin<Box<Sleep>>,
    interval: Duration,
    has_life: bool,
    silence: Duration,
}

impl Pulse {
    pub(super) fn new(interval: Duration) -> Self {
        Self {
            timer: Box::pin(tokio::time::sleep(interval)),
            interval,
            has_life: false,
            silence: Duration::ZERO,
        }
    }

    pub(super) fn interval(&self) -> Duration {
        self.interval
    }

    pub(super) fn note_life(&mut self) {
        self.has_life = true;
    }

    /// Ready at each beat, with how long the peer has been silent. Poll it until it is pending.
    pub(super) fn poll_beat(&mut self, context: &mut Context<'_>) -> Poll<Duration> {
        ready!(self.timer.as_mut().poll(context));
        self.timer.as_mut().reset(Instant::now() + self.interval);
        self.silence = match std::mem::take(&mut self.has_life) {
            true => Duration::ZERO,
            false => self.silence + self.interval,
        };
        Poll::Ready(self.silence)
    }
}
