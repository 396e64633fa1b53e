//! The `Transport` with which `cluster::commands` reads reports and applies steps, on this node's
//! engine or on other nodes over TCP. A node of `None` means this one.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::Follower;
use crate::change::PartitionId;
use crate::cluster::commands::{NodeReports, RoleSteps, Transport, TransportError};
use crate::cluster::{Report, RoleError, RoleStep};
use crate::dcp::wire::Status;
use crate::net::client::Client;
use crate::net::error::Error;
use crate::net::local_engine::on_writer_thread;
use crate::net::protocol::AdminRequest;
use crate::partition::{PartitionTable, roles};
use crate::store_api::{BoxError, with_causes};

pub(in crate::net) struct TcpTransport<'a> {
    pub(in crate::net) table: &'a PartitionTable,
    pub(in crate::net) name: &'a str,
    /// Without a follower there are no settings to connect with, so no other node is asked.
    pub(in crate::net) follower: Option<&'a Follower>,
}

type StepResults = Vec<Result<(), RoleError>>;

fn transport_error(address: Option<&str>, error: &Error) -> TransportError {
    let message = with_causes(error);
    let message = match (address, error) {
        (_, Error::Connect { .. }) | (None, _) => message,
        (Some(address), _) => format!("{address}: {message}"),
    };
    match error {
        Error::Refused { status, .. } if *status == Status::ETMPFAIL => {
            TransportError::Silent(message)
        }
        Error::Refused { .. } | Error::Login(_) => TransportError::Refused(message),
        _ => TransportError::Silent(message),
    }
}

impl TcpTransport<'_> {
    pub(in crate::net) async fn connect(&self, address: &str) -> Result<Client, Error> {
        let follower = self
            .follower
            .ok_or_else(|| Error::Host("the server has no follower".into()))?;
        follower.0.config.connect(self.table, address).await
    }

    async fn read_reports(
        &self,
        node: Option<&str>,
        partitions: &[PartitionId],
    ) -> Result<NodeReports, Error> {
        let Some(address) = node else {
            let reports = partitions.iter().map(|&id| Report::read(self.table, id));
            return Ok(NodeReports {
                name: self.name.to_owned(),
                reports: reports.collect(),
            });
        };
        let mut client = self.connect(address).await?;
        Ok(NodeReports {
            reports: client.reports(partitions).await?,
            name: client.name().to_owned(),
        })
    }

    async fn send(&self, address: &str, steps: RoleSteps) -> Result<StepResults, Error> {
        let count = steps.len();
        let mut client = self.connect(address).await?;
        let request = match self.table.is_coordinated() {
            true => AdminRequest::CoordinatedSteps(steps),
            false => AdminRequest::Steps(steps),
        };
        let outcomes: StepResults = client.send_admin(&request).await?;
        if outcomes.len() != count {
            return Err(Error::protocol(
                "it answered for other steps than it was sent",
            ));
        }
        Ok(outcomes)
    }

    /// Applies `steps` on this node. Once polled, that is done even if the future is dropped.
    pub(in crate::net) async fn take_steps(&self, steps: RoleSteps) -> Result<StepResults, Error> {
        match self.follower.cloned() {
            _ if steps.is_empty() => Ok(Vec::new()),
            None => apply_in_engine(self.table, steps).await,
            Some(follower) => {
                let task = tokio::spawn(async move { follower.take_steps(steps).await });
                task.await.map_err(|cause| Error::Host(cause.into()))?
            }
        }
    }
}

async fn apply_in_engine(table: &PartitionTable, steps: RoleSteps) -> Result<StepResults, Error> {
    on_writer_thread(table, |table, store| {
        Ok(roles::take_steps(table, store, steps))
    })
    .await
}

impl Follower {
    /// Applies `steps`, and starts streams from the sources that they name.
    async fn take_steps(&self, steps: RoleSteps) -> Result<StepResults, Error> {
        let (mut followers, mut detached) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (partition, _, step) in &steps {
            if *step == RoleStep::Detach && self.0.table.check(*partition).is_ok() {
                detached.push(*partition);
            }
            if let RoleStep::Follow {
                source: Some(source),
                ..
            } = step
            {
                self.0.table.check(*partition)?;
                let of_source = followers.entry(source.clone()).or_default();
                of_source.push(*partition);
            }
        }
        let partitions = Vec::from_iter(followers.values().flatten().copied());
        let _guard = self.0.source_lock.lock().await;
        if !partitions.is_empty()
            && let Some(remember) = self.0.config.remember.clone()
        {
            let remember_all = move || {
                (followers.iter()).try_for_each(|(source, partitions)| remember(source, partitions))
            };
            let remembered = tokio::task::spawn_blocking(remember_all).await;
            (remembered.map_err(BoxError::from).flatten()).map_err(Error::Host)?;
        }
        let outcomes = apply_in_engine(&self.0.table, steps).await?;
        self.follow_saved(partitions.into_iter().chain(detached));
        Ok(outcomes)
    }
}

impl Transport for TcpTransport<'_> {
    fn own_address(&self) -> Option<&str> {
        self.follower?.own_address()
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> Vec<Result<NodeReports, TransportError>> {
        let mut asked = Vec::new();
        for &node in nodes {
            asked.push(async move {
                self.read_reports(node, partitions)
                    .await
                    .map_err(|error| transport_error(node, &error))
            });
        }
        join_all(asked).await
    }

    async fn apply(
        &self,
        node: Option<&str>,
        steps: RoleSteps,
    ) -> Result<StepResults, TransportError> {
        let outcomes = match node {
            None => self.take_steps(steps).await,
            Some(address) => self.send(address, steps).await,
        };
        outcomes.map_err(|error| transport_error(node, &error))
    }

    async fn take_over(&self, partitions: &[PartitionId]) -> Option<String> {
        let takeovers = {
            let links = self.follower?.0.links.lock();
            let sources = || links.by_address.values();
            let start = |&id| sources().find_map(|link| link.take_over(id));
            Vec::from_iter(partitions.iter().map(start))
        };
        let mut first_problem = None;
        for taken in takeovers {
            let outcome = match taken {
                Some(taken) => taken.await.ok(),
                None => None,
            };
            let replaced = || Some("another change took the place of the move".to_owned());
            first_problem = first_problem.or(outcome.unwrap_or_else(replaced));
        }
        first_problem
    }
}
