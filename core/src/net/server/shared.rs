//! What all of a server's connections have in common.

use std::collections::BTreeMap;

use tokio::sync::watch;

use super::budget::Budget;
use super::cluster::Map;
use super::config::ServerConfig;
use super::counters::Counters;
use super::feed::Reader;
use super::places::Places;
use crate::net::error::Error;
use crate::net::login::Account;
use crate::partition::PartitionTable;
use crate::stream::EngineInternals;
use crate::sync::{Arc, Mutex};

pub(super) struct Shared {
    pub(super) internals: Arc<EngineInternals>,
    /// Its credentials have been made into `account`.
    pub(super) config: ServerConfig,
    pub(super) account: Option<Arc<Account>>,
    pub(super) budget: Budget,
    pub(super) counters: Counters,
    pub(super) places: Arc<Mutex<Places>>,
    /// By the number of their connection.
    pub(super) readers: Mutex<BTreeMap<u64, Reader>>,
    pub(super) map: Mutex<Map>,
    /// Its node has yet to settle the roles that it starts with.
    pub(super) is_starting: watch::Sender<bool>,
    /// Each connection that may have requests to finish holds a receiver.
    pub(super) is_stopping: watch::Sender<bool>,
}

impl Shared {
    /// Counts a connection that the limit has turned away, and returns its error.
    pub(super) fn turn_away(&self) -> Error {
        let limit = self.config.max_connections;
        let refused = self.counters.refused_connections.add(1) + 1;
        // A flood of connections must not become a flood of lines.
        if refused.is_power_of_two() {
            tracing::warn!(limit, refused, "the limit on connections has been reached");
        }
        Error::TooManyConnections { limit }
    }

    pub(super) fn table(&self) -> &Arc<PartitionTable> {
        &self.internals.table
    }
}
