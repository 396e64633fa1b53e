//! The producer's settings that the host chooses. Those that the peer chooses are in `settings`.

use std::time::Duration;

use crate::dcp::connection::DEFAULT_IDLE_TIMEOUT;
use crate::dcp::features::Features;

/// The settings of a [`Producer`](super::Producer). The peer chooses the rest, with its open and
/// its controls. No method blocks.
#[derive(Clone, Debug)]
#[must_use]
pub struct ProducerConfig {
    pub(super) features: Features,
    pub(super) idle_timeout: Duration,
    pub(crate) accepts_later_terms: bool,
    pub(crate) remembers_peers: bool,
}

impl Default for ProducerConfig {
    fn default() -> Self {
        Self {
            features: Features::default(),
            idle_timeout: DEFAULT_IDLE_TIMEOUT,
            accepts_later_terms: true,
            remembers_peers: false,
        }
    }
}

impl ProducerConfig {
    /// Returns the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the peer has agreed to. Everything by default.
    pub fn features(self, features: Features) -> Self {
        Self { features, ..self }
    }

    /// Makes each partition save a replica's address before accepting its stream. The partition
    /// then reopens unconfirmed. Like the `cluster` module, this is not in the API.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn remember_peers(mut self, remembers_peers: bool) -> Self {
        self.remembers_peers = remembers_peers;
        self
    }

    /// With noops on, how long the peer may be silent: 360 s by default, and never less than two
    /// noop intervals.
    pub fn idle_timeout(mut self, idle_timeout: Duration) -> Self {
        self.idle_timeout = idle_timeout;
        self
    }
}
