//! The requests of a `ClusterClient` that are safe to repeat.

use std::collections::BTreeMap;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::client::ClusterClient;
use super::retry::Backoff;
use crate::change::PartitionId;
use crate::dcp::wire::Status;
use crate::net::client::Client;
use crate::net::document::{Document, Key};
use crate::net::error::Error;
use crate::net::status::PartitionStatus;
use crate::partition::{SubscriberError, SubscriberInfo};

impl ClusterClient {
    /// Reads a document. Returns `None` if it does not exist.
    ///
    /// # Errors
    ///
    /// With the first failure that no retry can cure, or the last one before the timeout.
    pub async fn get(&mut self, key: &Key) -> Result<Option<Document>, Error> {
        let partition = self.partition_of(&key.bytes);
        let answers = self.ask(vec![partition], |client, _| {
            let key = key.clone();
            async move { client.get(&key).await }.boxed()
        });
        Ok(answers.await?.pop().flatten())
    }

    /// Returns the id of the collection with this name.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get), or if there is no such collection.
    pub async fn collection_id(&mut self, name: &str) -> Result<u32, Error> {
        let routes = self.locator.routes();
        let is_up = |&id: &_| routes.node_of(id).is_some_and(|it| routes.up.contains(it));
        let partition = (0..self.partition_count()).find(is_up).unwrap_or(0);
        let answers = self.ask(vec![partition], |client, _| {
            let name = name.to_owned();
            async move { client.collection_id(&name).await }.boxed()
        });
        Ok(answers.await?.pop().expect("one partition has one answer"))
    }

    /// Returns the state of each of `partitions` on its active node, in the order of their ids.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get), or if a partition does not exist.
    pub async fn status(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionStatus>, Error> {
        let partitions = Vec::from_iter(partitions);
        let answers = self.ask(partitions, |client, share| client.status(share).boxed());
        let mut statuses = Vec::from_iter(answers.await?.into_iter().flatten());
        statuses.sort_by_key(|status| status.id);
        Ok(statuses)
    }

    /// As [`Client::subscribers`], with each partition counted once, as its active copy has it.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub async fn subscribers(&mut self) -> Result<Vec<SubscriberInfo>, Error> {
        let all = (0..self.partition_count()).collect();
        let shares = self.ask(all, |client, share| subscribers_in(client, share).boxed());
        let mut merged = BTreeMap::<String, SubscriberInfo>::new();
        for part in shares.await?.into_iter().flatten() {
            let Some(whole) = merged.get_mut(&part.name) else {
                merged.insert(part.name.clone(), part);
                continue;
            };
            whole.is_in_use |= part.is_in_use;
            whole.acknowledged.extend(part.acknowledged);
            whole.lag_seqnos = whole.lag_seqnos.saturating_add(part.lag_seqnos);
            whole.lost_partitions.extend(part.lost_partitions);
            whole.lost_partitions.sort_unstable();
        }
        Ok(merged.into_values().collect())
    }

    /// As [`Client::drop_subscriber`], on every node that has an active partition.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get), or if the name is unknown or in use, or a node refuses. The name may
    /// then be gone from some partitions, and another call drops the rest.
    pub async fn drop_subscriber(&mut self, name: &str) -> Result<(), Error> {
        let began = Instant::now();
        match self.subscribers().await?.iter().find(|it| it.name == name) {
            None => return Err(SubscriberError::Unknown(name.to_owned()).into()),
            Some(it) if it.is_in_use => return Err(SubscriberError::InUse(name.to_owned()).into()),
            Some(_) => {}
        }
        let mut backoff = Backoff::default();
        loop {
            let (routes, all) = (self.locator.routes(), (0..self.partition_count()).collect());
            let outcomes = self.ask(all, |client, _| {
                let name = name.to_owned();
                async move {
                    match client.drop_subscriber(&name).await {
                        Err(Error::Refused { status, message }) => Ok(Some((status, message))),
                        outcome => outcome.map(|()| None),
                    }
                }
                .boxed()
            });
            let mut is_finished = true;
            for (status, message) in outcomes.await?.into_iter().flatten() {
                match status {
                    Status::KEY_ENOENT => {}
                    // The node's replicas have the name until their sources' drops reach them.
                    Status::NOT_STORED if began.elapsed() < self.retry_timeout => {
                        is_finished = false;
                    }
                    _ => return Err(Error::Refused { status, message }),
                }
            }
            if is_finished {
                return Ok(());
            }
            self.pause(&routes, &mut backoff).await;
        }
    }

    /// Whether any node where one of `partitions` is active has the name.
    pub(super) async fn has_subscriber(
        &mut self,
        name: &str,
        partitions: Vec<PartitionId>,
    ) -> Result<bool, Error> {
        let lists = self.ask(partitions, |client, _| client.subscribers().boxed());
        Ok(lists.await?.iter().flatten().any(|it| it.name == name))
    }
}

/// Returns a node's subscribers as if it had only the partitions of `share`, which is sorted.
async fn subscribers_in(
    client: &mut Client,
    share: Vec<PartitionId>,
) -> Result<Vec<SubscriberInfo>, Error> {
    let mut subscribers = client.subscribers().await?;
    let statuses = client.status(share.clone()).await?;
    let is_shared = |id: &PartitionId| share.binary_search(id).is_ok();
    for subscriber in &mut subscribers {
        subscriber.acknowledged.retain(|id, _| is_shared(id));
        subscriber.lost_partitions.retain(is_shared);
        let lags = statuses.iter().filter_map(|status| {
            let acknowledged = subscriber.acknowledged.get(&status.id)?;
            Some(status.info.high_seqno.0.saturating_sub(acknowledged.0))
        });
        subscriber.lag_seqnos = lags.fold(0, u64::saturating_add);
    }
    subscribers.retain(|it| it.is_in_use || !it.acknowledged.is_empty());
    Ok(subscribers)
}
