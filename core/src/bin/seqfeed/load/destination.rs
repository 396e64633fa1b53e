//! Connects `load` to its nodes, and finds the collections that its lines name.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use seqfeed::net::{ClientConfig, ClusterClient, Write};

use crate::access::NodeAddresses;

pub struct Destination {
    pub cluster: ClusterClient,
    /// The collections that are known to exist, by id.
    collections: HashMap<u32, String>,
}

impl Destination {
    /// Also returns the id of `collection`, which is then known.
    pub async fn connect(
        nodes: &NodeAddresses,
        config: &ClientConfig,
        collection: Option<&str>,
    ) -> Result<(Self, u32)> {
        let mut cluster = nodes.connect_to_write(config).await?;
        let id = match collection {
            Some(name) => (cluster.collection_id(name).await)
                .with_context(|| format!("collection {name:?}"))?,
            None => 0,
        };
        let destination = Self {
            cluster,
            collections: HashMap::from_iter(collection.map(|name| (id, name.to_owned()))),
        };
        Ok((destination, id))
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
        let partition = self.cluster.partition_of(&write.key.bytes);
        for status in self.cluster.status([partition]).await? {
            self.collections.extend(status.info.collections);
        }
        self.known_collection(write, name).ok_or_else(|| {
            let id = write.key.collection;
            let which = name.map_or(format!("with the id {id}"), |name| format!("{name:?}"));
            anyhow!(
                "the node has no collection {which}; `seqfeed collections` lists those that it has"
            )
        })
    }
}
