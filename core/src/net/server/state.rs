//! The state that a `Server` shares with all of its sessions.

use std::collections::BTreeMap;

use tokio::sync::watch;

use super::budget::BufferBudget;
use super::cluster::ClusterConfig;
use super::config::ServerConfig;
use super::counters::ServerCounters;
use super::feed::NamedFeed;
use super::slots::ConnectionSlots;
use crate::debug::debug_fields;
use crate::net::error::Error;
use crate::net::login::Account;
use crate::partition::PartitionTable;
use crate::stream::EngineInternals;
use crate::sync::{Arc, Mutex};

pub(super) struct ServerState {
    pub(super) internals: Arc<EngineInternals>,
    /// The settings, without the credentials, which have become `account`.
    pub(super) config: ServerConfig,
    pub(super) account: Option<Arc<Account>>,
    pub(super) budget: BufferBudget,
    pub(super) counters: ServerCounters,
    pub(super) slots: Arc<Mutex<ConnectionSlots>>,
    /// Each open feed, by the number of its connection.
    pub(super) feeds: Mutex<BTreeMap<u64, NamedFeed>>,
    pub(super) cluster_config: Mutex<ClusterConfig>,
    /// Whether the server's node has yet to decide the roles that it starts with.
    pub(super) is_starting: watch::Sender<bool>,
    /// Each connection that may have requests to finish holds a receiver.
    pub(super) is_stopping: watch::Sender<bool>,
}

debug_fields!(ServerState { config });

impl ServerState {
    /// Counts a connection that was refused or evicted at the limit, and returns its error.
    pub(super) fn count_rejection(&self) -> Error {
        let limit = self.config.max_connections;
        let refused = self.counters.refused_connections.add(1) + 1;
        // A flood of connections must not flood the log.
        if refused.is_power_of_two() {
            tracing::warn!(limit, refused, "the limit on connections has been reached");
        }
        Error::TooManyConnections { limit }
    }

    pub(super) fn count_failed_login(&self) {
        // Nothing of the request is logged: a password can end up in any of its fields.
        tracing::warn!("a login has failed");
        self.counters.failed_logins.add(1);
    }

    pub(super) fn table(&self) -> &Arc<PartitionTable> {
        &self.internals.table
    }
}
