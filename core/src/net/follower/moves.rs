//! Taking partitions over from a server, from wherever an earlier attempt got to.

use super::Follower;
use super::plan::{Plan, is_unused, plan, standings};
use crate::change::{PartitionId, Seqno};
use crate::dcp::MoveStep;
use crate::net::admin::{change, change_each, checked};
use crate::net::client::Client;
use crate::net::dial::host_and_port;
use crate::net::error::Error;
use crate::net::status::PartitionStatus;
use crate::partition::{AdminError, Appointment, PartitionTable, Role};
use crate::store::Store;

/// No stream can begin between the steps, since this runs on the engine's thread.
fn step_down_if_unused(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
) -> Result<(), AdminError> {
    table.appoint(store, partition, Appointment::To(Role::Replica))?;
    if table.head(partition).high() == Seqno::ZERO {
        return Ok(());
    }
    table.appoint(store, partition, Appointment::To(Role::Active))?;
    Err(AdminError::Active(partition))
}

impl Follower {
    /// Moves `partitions` here from the server at `source`, which must
    /// [allow control](crate::net::ServerConfig::allow_control). Its writers are refused only for
    /// the last round trips. It ends as a replica, and its topology comes here. If `own_address`
    /// is given, it then follows this node there.
    ///
    /// Each must be a replica here, with no history that the source lacks. If this node was created
    /// active and has never been written to, all of it becomes the source's replica first. Calling
    /// this again finishes a move that was cut, even by a restart of either node.
    ///
    /// # Errors
    ///
    /// If the source cannot be reached or refuses, or a partition has [not moved](Error::NotMoved).
    /// Those that did move are finished all the same.
    pub async fn take_over(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
        own_address: Option<&str>,
    ) -> Result<(), Error> {
        let partitions = checked(&self.0.table, partitions)?;
        own_address.map(host_and_port).transpose()?;
        let mut client = self.0.config.connect(&self.0.table, source).await?;
        // A source that would refuse the last step should do so before the first.
        match own_address {
            Some(address) => client.follow(address, []).await?,
            None => client.set_role([], Role::Replica).await?,
        }
        let to_take = self.get_ready(&mut client, source, &partitions).await?;
        let taken = self.take(source, &to_take).await;
        if taken.is_err() {
            // An earlier attempt that was cut may have fenced the source under this one, which
            // ends this one's stream. That cannot happen twice.
            let fenced = self.fenced_among(&mut client, &to_take).await?;
            let _ = self.take(source, &fenced).await;
        }
        // The roles say whether it has worked, and a stream's failure says best why not.
        let finished = self.finish(&mut client, &partitions, own_address).await;
        finished.map_err(|cause| taken.err().unwrap_or(cause))
    }

    async fn fenced_among(
        &self,
        client: &mut Client,
        partitions: &[PartitionId],
    ) -> Result<Vec<PartitionId>, Error> {
        let (table, name) = (&self.0.table, &self.0.config.name);
        let is_fenced = |source: &PartitionStatus| {
            MoveStep::of(&source.info, &table.info(source.id), name) == MoveStep::SourceFenced
        };
        let sources = client.status(partitions.to_vec()).await?.into_iter();
        Ok(sources.filter(is_fenced).map(|source| source.id).collect())
    }

    /// Changes nothing unless every partition can move. Returns those that need a takeover.
    async fn get_ready(
        &self,
        client: &mut Client,
        source: &str,
        partitions: &[PartitionId],
    ) -> Result<Vec<PartitionId>, Error> {
        let (table, name) = (&self.0.table, &self.0.config.name);
        let mut plans = Vec::new();
        for PartitionStatus {
            id: partition,
            info,
            ..
        } in client.status(partitions.to_vec()).await?
        {
            let plan = plan(&info, &table.info(partition), name);
            plans.push((
                partition,
                plan.map_err(|reason| Error::NotMoved { partition, reason })?,
            ));
        }
        if plans.iter().any(|&(_, plan)| plan == Plan::StepDownAndTake) {
            self.step_down(client, source).await?;
        }
        for &(id, plan) in &plans {
            match plan {
                Plan::ConfirmSourceAndTake => client.set_role([id], Role::Active).await?,
                Plan::Confirm => {
                    change(table, move |table, store| {
                        table.appoint(store, id, Appointment::To(Role::Active))
                    })
                    .await?
                }
                Plan::Take | Plan::StepDownAndTake | Plan::Nothing => {}
            }
        }
        plans.retain(|(_, plan)| !matches!(plan, Plan::Confirm | Plan::Nothing));
        Ok(plans.into_iter().map(|(id, _)| id).collect())
    }

    /// Clients hear of this node with the first partition that moves, and would write to any other
    /// that it claims. So all step down, whether they are to move or not.
    async fn step_down(&self, client: &mut Client, source: &str) -> Result<(), Error> {
        let table = &self.0.table;
        let mut unused = Vec::new();
        for there in client.status(0..table.count()).await? {
            let here = table.info(there.id);
            if is_unused(&there.info, &here) {
                unused.push(there.id);
            } else if [here.role, there.info.role] == [Some(Role::Active); 2] {
                return Err(Error::NotMoved {
                    partition: there.id,
                    reason: standings(&there.info, &here),
                });
            }
        }
        self.follow(source, unused.iter().copied()).await?;
        change_each(table, &unused, step_down_if_unused).await
    }

    async fn take(&self, source: &str, partitions: &[PartitionId]) -> Result<(), Error> {
        if partitions.is_empty() {
            return Ok(());
        }
        let link = self.assign(source, partitions, false).await?;
        let takeovers = Vec::from_iter(partitions.iter().map(|&id| (id, link.take_over(id))));
        let mut outcome = Ok(());
        for (partition, taken) in takeovers {
            let problem = taken
                .await
                .unwrap_or_else(|_| Some("another change took its place".to_owned()));
            outcome = outcome
                .and(problem.map_or(Ok(()), |reason| Err(Error::NotMoved { partition, reason })));
        }
        outcome
    }

    /// The source's role changes last, so until all is done, the move shows as unfinished.
    async fn finish(
        &self,
        client: &mut Client,
        partitions: &[PartitionId],
        own_address: Option<&str>,
    ) -> Result<(), Error> {
        let (table, name) = (&self.0.table, &self.0.config.name);
        let (mut arrived, mut outcome) = (Vec::new(), Ok(()));
        for source in client.status(partitions.to_vec()).await? {
            let (id, here) = (source.id, table.info(source.id));
            match MoveStep::of(&source.info, &here, name) {
                MoveStep::Arrived => arrived.push(id),
                MoveStep::Finished => {
                    arrived.push(id);
                    continue;
                }
                _ => {
                    let reason = standings(&source.info, &here);
                    outcome = outcome.and(Err(Error::NotMoved {
                        partition: id,
                        reason,
                    }));
                    continue;
                }
            }
            if let Some(topology) = source.info.topology.map(|topology| topology.moved_to(name)) {
                change(table, move |table, store| {
                    table.set_topology(store, id, Some(topology))
                })
                .await?;
            }
        }
        if let Some(address) = own_address {
            client.follow(address, arrived.clone()).await?;
        }
        client.set_role(arrived, Role::Replica).await?;
        outcome
    }
}
