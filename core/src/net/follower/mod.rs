//! Keeping an engine's replicas in step with servers.

mod backoff;
mod config;
mod link;
mod moves;
mod plan;
mod task;

pub use config::FollowerConfig;
pub use link::SourceStats;

use std::collections::BTreeMap;
use std::fmt;

use tokio::task::JoinSet;

use super::admin::checked;
use super::dial::host_and_port;
use super::error::Error;
use crate::change::PartitionId;
use crate::dcp::check_node_name;
use crate::engine::Engine;
use crate::partition::PartitionTable;
use crate::store::BoxError;
use crate::sync::{Arc, Mutex};
use link::Link;

/// Keeps an engine's replicas in step with their sources, over one connection to each.
///
/// It reconnects, and asks for a stream again, with a backoff of 50 ms to 5 s, and each replica
/// resumes from what it has stored. It is cheap to clone, and stops when the last clone is dropped.
/// No method blocks.
#[derive(Clone)]
pub struct Follower(Arc<Inner>);

struct Inner {
    table: Arc<PartitionTable>,
    config: FollowerConfig,
    /// Orders the changes of source, from the host's remembering to their taking effect.
    turn: tokio::sync::Mutex<()>,
    links: Mutex<Links>,
}

#[derive(Default)]
struct Links {
    by_address: BTreeMap<String, Arc<Link>>,
    tasks: JoinSet<()>,
}

impl Follower {
    /// A follower that follows nothing yet.
    ///
    /// # Errors
    ///
    /// If its name is empty or too long.
    pub fn new(engine: &Engine, config: FollowerConfig) -> Result<Self, Error> {
        check_node_name(&config.name)?;
        let table = Arc::clone(&engine.sources.table);
        Ok(Self(Arc::new(Inner {
            table,
            config,
            turn: Default::default(),
            links: Mutex::default(),
        })))
    }

    /// Has `partitions` follow the server at `source`, which is `HOST:PORT`, whenever they are
    /// replicas. It changes no role, and does not wait for the source.
    ///
    /// A replica gives up whatever its source lacks. But a source that has come back empty, or is
    /// the wrong node, would have it give up everything. So a connection is dropped at its start if
    /// a replica that holds anything shares no history with the source.
    ///
    /// # Errors
    ///
    /// If the address or a partition is not valid, or the host fails to
    /// [remember](FollowerConfig::remember).
    pub async fn follow(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        self.assign_some(source, partitions, false).await
    }

    /// As [`follow`](Self::follow), even if the replicas must give up all that they hold. That
    /// leave lasts until each has a stream.
    ///
    /// # Errors
    ///
    /// As `follow`.
    pub async fn follow_afresh(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        self.assign_some(source, partitions, true).await
    }

    async fn assign_some(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
        is_afresh: bool,
    ) -> Result<(), Error> {
        let partitions = checked(&self.0.table, partitions)?;
        if !partitions.is_empty() {
            self.assign(source, &partitions, is_afresh).await?;
        }
        Ok(())
    }

    /// Each source that a replica follows at the moment.
    pub fn sources(&self) -> Vec<SourceStats> {
        let links = self.0.links.lock();
        let all = links.by_address.values().map(|link| link.stats());
        all.filter(|source| !source.replicas.is_empty()).collect()
    }

    /// `partitions` is not empty.
    async fn assign(
        &self,
        source: &str,
        partitions: &[PartitionId],
        is_afresh: bool,
    ) -> Result<Arc<Link>, Error> {
        host_and_port(source)?;
        let _turn = self.0.turn.lock().await;
        if let Some(remember) = self.0.config.remember.clone() {
            let (source, partitions) = (source.to_owned(), partitions.to_vec());
            let remembered =
                tokio::task::spawn_blocking(move || remember(&source, &partitions)).await;
            remembered
                .map_err(BoxError::from)
                .flatten()
                .map_err(Error::Host)?;
        }
        let Links { by_address, tasks } = &mut *self.0.links.lock();
        while tasks.try_join_next().is_some() {}
        by_address.retain(|address, link| address == source || link.release(partitions));
        let link = by_address.entry(source.to_owned()).or_insert_with(|| {
            let link = Link::new(&self.0.table, source);
            tasks.spawn(task::run(Arc::clone(&link), self.0.config.clone()));
            link
        });
        link.assign(partitions, is_afresh);
        Ok(Arc::clone(link))
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follower")
            .field("config", &self.0.config)
            .finish_non_exhaustive()
    }
}
