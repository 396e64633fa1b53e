//! The requests of a `ClusterClient` that an operator makes: where the active copies are, and changes
//! of collections. All are safe to repeat.

use futures_util::FutureExt;

use super::client::ClusterClient;
use crate::change::PartitionId;
use crate::cluster::Role;
use crate::net::error::Error;
use crate::net::status::PartitionStatus;

impl ClusterClient {
    /// Returns the address of each node where some of `partitions` are active, with their states there.
    ///
    /// # Errors
    ///
    /// As [`status`](Self::status), or if a partition has no active copy until the timeout.
    pub async fn active_copies(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<(String, Vec<PartitionStatus>)>, Error> {
        let answers = self.ask(Vec::from_iter(partitions), |client, share| {
            async move {
                let statuses = client.status(share).await?;
                let moved = (statuses.iter()).filter(|it| it.info.role != Some(Role::Active));
                match Vec::from_iter(moved.map(|it| it.id)) {
                    moved if moved.is_empty() => Ok((client.address.clone(), statuses)),
                    moved => Err(Error::NoActiveCopy(moved)),
                }
            }
            .boxed()
        });
        answers.await
    }

    /// As [`Client::create_collection`](crate::net::Client::create_collection), on every node that has
    /// an active partition.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get). Some partitions may then have the collection, and another call adds it
    /// to the rest.
    pub async fn create_collection(&mut self, name: &str) -> Result<(), Error> {
        let answers = self.ask((0..self.partition_count()).collect(), |client, _| {
            let name = name.to_owned();
            async move { client.create_collection(&name).await }.boxed()
        });
        answers.await.map(drop)
    }

    /// As [`Client::drop_collection`](crate::net::Client::drop_collection), on every node that has an
    /// active partition.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get). Some partitions may then have dropped the collection, and another call
    /// drops it from the rest.
    pub async fn drop_collection(&mut self, id: u32) -> Result<(), Error> {
        let all = (0..self.partition_count()).collect();
        let answers = self.ask(all, |client, _| client.drop_collection(id).boxed());
        answers.await.map(drop)
    }
}
