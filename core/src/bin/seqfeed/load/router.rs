//! Finds the active copy of each partition for `load`, even while partitions move.
//!
//! All writes go to the first node until it refuses one as not active, and then to the node that it
//! follows. A method that asks a node must not be called while a write is unfinished.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow, ensure};
use seqfeed::net::{Client, ClientConfig, PartitionStatus, Refusal, StartedWrite, Write, Written};
use seqfeed::{PartitionId, Role};

use crate::documents::collection_id;
use crate::selection::Selection;
use crate::status::why_not_writable;

const MAX_NODES: usize = 64;

pub struct Router {
    config: ClientConfig,
    nodes: Vec<(String, Client)>,
    /// For each partition, the index in `nodes` of the node that gets its writes.
    routes: Vec<usize>,
    /// The collections that are known to exist, by id.
    collections: HashMap<u32, String>,
}

/// A write that has been started, and the index of its node.
pub struct RoutedWrite(StartedWrite, usize);

impl Router {
    pub async fn connect(address: &str, config: ClientConfig) -> Result<Self> {
        let mut client = Client::connect(address, &config).await?;
        let partitions = Selection::default().status(&mut client).await?;
        let is_active = partitions
            .iter()
            .any(|partition| partition.info.role == Some(Role::Active));
        ensure!(
            is_active,
            "no partition is active on {address}: {}",
            why_not_writable(&partitions[0])
        );
        Ok(Self {
            config,
            nodes: vec![(address.to_owned(), client)],
            routes: vec![0; partitions.len()],
            collections: HashMap::new(),
        })
    }

    /// Asks the first node for the id of the collection `name`, which is then known.
    pub async fn collection_id(&mut self, name: Option<&str>) -> Result<u32> {
        let id = collection_id(&mut self.nodes[0].1, name).await?;
        self.collections
            .extend(name.map(|name| (id, name.to_owned())));
        Ok(id)
    }

    pub fn partition_of(&self, write: &Write) -> PartitionId {
        self.nodes[0].1.partition_of(&write.key.bytes)
    }

    /// Returns the id of the collection `name`, or else of the write's own, if it is known to exist.
    pub fn known_collection(&self, write: &Write, name: Option<&str>) -> Option<u32> {
        let (id, known) = (write.key.collection, &self.collections);
        match name {
            Some(name) => known
                .iter()
                .find_map(|(&id, other)| (other == name).then_some(id)),
            None => (id == 0 || known.contains_key(&id)).then_some(id),
        }
    }

    /// Asks the node about a collection that is not [known](Self::known_collection).
    pub async fn find_collection(&mut self, write: &Write, name: Option<&str>) -> Result<u32> {
        for status in self.statuses(&[self.partition_of(write)].into()).await? {
            self.collections.extend(status.info.collections);
        }
        self.known_collection(write, name).ok_or_else(|| {
            let id = write.key.collection;
            let which = name.map_or(format!("with the id {id}"), |name| format!("{name:?}"));
            anyhow!("the node has no collection {which}; `seqfeed status` lists its collections")
        })
    }

    pub fn start_write(&mut self, write: &Write) -> RoutedWrite {
        let node = self.routes[usize::from(self.partition_of(write))];
        RoutedWrite(self.nodes[node].1.start_write(write), node)
    }

    /// Writes must be finished in the order of their start.
    pub async fn finish_write(
        &mut self,
        RoutedWrite(write, node): RoutedWrite,
    ) -> Result<Result<Written, Refusal>> {
        let (address, client) = &mut self.nodes[node];
        let outcome = client.finish_write(write).await;
        outcome.map_err(|cause| anyhow!(cause).context(address.clone()))
    }

    /// Asks whether any of the partitions has a topology.
    pub async fn has_any_topology(&mut self, partitions: &BTreeSet<PartitionId>) -> Result<bool> {
        let statuses = self.statuses(partitions).await?;
        Ok(statuses.iter().any(|status| status.info.topology.is_some()))
    }

    /// Asks about each partition at the node that its writes go to.
    async fn statuses(
        &mut self,
        partitions: &BTreeSet<PartitionId>,
    ) -> Result<Vec<PartitionStatus>> {
        let mut statuses = Vec::with_capacity(partitions.len());
        for (node, (address, client)) in self.nodes.iter_mut().enumerate() {
            let is_here = |&id: &PartitionId| self.routes[usize::from(id)] == node;
            let share = Vec::from_iter(partitions.iter().copied().filter(is_here));
            if !share.is_empty() {
                let answers = client.status(share).await;
                statuses.extend(answers.map_err(|cause| anyhow!(cause).context(address.clone()))?);
            }
        }
        Ok(statuses)
    }

    /// Routes each partition to the source of its old node, which follows the new active copy.
    pub async fn reroute(&mut self, partitions: &BTreeSet<PartitionId>) -> Result<()> {
        for partition in self.statuses(partitions).await? {
            if let Some(source) = partition.source
                && partition.info.role == Some(Role::Replica)
            {
                self.routes[usize::from(partition.id)] = self.node_at(source).await?;
            }
        }
        Ok(())
    }

    async fn node_at(&mut self, address: String) -> Result<usize> {
        if let Some(known) = self.nodes.iter().position(|(known, _)| *known == address) {
            return Ok(known);
        }
        ensure!(
            self.nodes.len() < MAX_NODES,
            "the partitions are on more than {MAX_NODES} nodes"
        );
        let client = Client::connect(&address, &self.config).await?;
        self.nodes.push((address, client));
        Ok(self.nodes.len() - 1)
    }
}
