//! Exponential backoff, with which the follower retries a connection or one partition's stream.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    delay: Duration,
    last_try: Option<Instant>,
}

impl Backoff {
    /// Returns when to try next. The delay doubles, unless the last try lasted for over 20 s.
    pub(super) fn failed(&mut self, now: Instant) -> Instant {
        let has_lasted = self
            .last_try
            .is_none_or(|began| now.saturating_duration_since(began) > 4 * LONGEST);
        self.delay = if has_lasted {
            SHORTEST
        } else {
            LONGEST.min(2 * self.delay)
        };
        *self.last_try.insert(now + self.delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_limit_and_starts_again_after_a_success() {
        let (mut backoff, mut now) = (Backoff::default(), Instant::now());
        let mut fail_after = |lasted| {
            let failed = now + Duration::from_secs(lasted);
            now = backoff.failed(failed);
            (now - failed).as_millis()
        };
        let delays = [0, 0, 0, 0, 0, 0, 0, 10, 0, 60].map(&mut fail_after);
        assert_eq!(delays, [50, 100, 200, 400, 800, 1600, 3200, 5000, 5000, 50]);
    }
}
