//! Requests that change roles, topologies and sources.

use serde::Deserialize;

use super::queries::parse_json;
use super::replies::Denial;
use super::shared::Shared;
use crate::change::PartitionId;
use crate::cluster::commands::{self, Refused, Transport};
use crate::cluster::{Precondition, Report, Role, RoleError, RoleStep};
use crate::dcp::require;
use crate::dcp::wire::{Frame, Invalid, Status, VbucketState};
use crate::durability::Topology;
use crate::net::admin::{change, checked};
use crate::net::control::{Command, Order, to_json};
use crate::net::error::Error;
use crate::net::follower::Tcp;
use crate::partition::{AdminError, ConsumerAction, StateChange, roles};
use crate::sync::Arc;

/// Enough for a step with the longest names for every partition.
const MAX_ORDER_BYTES: usize = 4 << 20;
const MAX_OTHER_NODES: usize = 16;

/// The value that may come with Couchbase's set vbucket state.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Extras {
    topology: Topology,
}

/// Checks Couchbase's set vbucket state, and returns the work of carrying it out. A stock
/// controller knows no terms, so only this copy's own guards apply.
pub(super) fn set_state(
    shared: &Arc<Shared>,
    frame: &Frame<'_>,
    vbucket: PartitionId,
) -> Result<impl Future<Output = Result<(), Denial>> + use<>, Denial> {
    shared.config.check_control()?;
    require(
        shared.table().check(vbucket).is_ok(),
        Invalid::new(Status::NOT_MY_VBUCKET, "there is no such vbucket"),
    )?;
    let (&[state] | &[0, 0, 0, state]) = frame.extras else {
        return Err(Invalid::einval("the extras must be a state").into());
    };
    let role = match VbucketState::parse(state.into())? {
        VbucketState::Active => Role::Active,
        VbucketState::Replica => Role::Replica,
        VbucketState::Pending => Role::Pending,
        VbucketState::Dead => Role::Dead,
    };
    let mut steps = vec![RoleStep::SetRole {
        role,
        accepts_loss: false,
    }];
    if !frame.value.is_empty() {
        require(
            role == Role::Active,
            Invalid::einval("only an active vbucket has a topology"),
        )?;
        let Extras { topology } = parse_json(frame.value, MAX_ORDER_BYTES)?;
        check_topology(shared, &topology)?;
        steps.push(RoleStep::SetTopology(Some(topology)));
    }
    let state_change: StateChange = Box::new(|copy, random| {
        steps
            .into_iter()
            .try_for_each(|step| step.apply(copy, random))
    });
    let shared = Arc::clone(shared);
    Ok(async move {
        let changed = change(shared.table(), move |table, store| {
            let changes = vec![(vbucket, state_change)];
            roles::change_states(table, store, changes, ConsumerAction::DismissIfChanged)
                .swap_remove(0)
        });
        Ok(changed.await?)
    })
}

/// The engine takes the first place to be its own, whatever it is called.
fn check_topology(shared: &Shared, topology: &Topology) -> Result<(), Denial> {
    let name = &shared.config.name;
    let message = || format!("the topology must start with this node, {name:?}");
    let is_own = topology.local() == Some(name);
    is_own
        .then_some(())
        .ok_or_else(|| Denial(Status::EINVAL, message()))
}

/// Carries out one of our own orders, and returns its outcome as JSON.
pub(super) async fn carry_out(shared: &Shared, order: &[u8]) -> Result<Vec<u8>, Denial> {
    shared.config.check_control()?;
    let transport = Tcp {
        table: shared.table(),
        name: &shared.config.name,
        follower: shared.config.follower.as_ref(),
    };
    let (partitions, command) = match parse_json(order, MAX_ORDER_BYTES)? {
        Order::Steps(steps) => return Ok(to_json(&transport.take_steps(steps).await?)),
        Order::Run {
            partitions,
            command,
        } => (partitions, command),
    };
    let partitions = checked(shared.table(), partitions).map_err(Error::from)?;
    match &command {
        Command::SetTopology(Some(topology)) => check_topology(shared, topology)?,
        Command::Promote { others, .. } => require(
            others.len() <= MAX_OTHER_NODES,
            Invalid::einval("a promotion is given at most 17 nodes"),
        )?,
        Command::Follow { .. } | Command::TakeOver { .. } => require(
            transport.follower.is_some(),
            Invalid::new(Status::NOT_SUPPORTED, "the server has no follower"),
        )?,
        _ => {}
    }
    let outcome = match run(&transport, &partitions, command).await {
        Err(Error::RoleChange { partitions, cause }) => Err(Refused { partitions, cause }),
        outcome => Ok(outcome?),
    };
    Ok(to_json(&outcome))
}

async fn run(
    transport: &Tcp<'_>,
    partitions: &[PartitionId],
    command: Command,
) -> Result<Vec<PartitionId>, Error> {
    let follower = || transport.follower.expect("the command has been checked");
    let step = match command {
        Command::Promote {
            others,
            accepts_loss,
        } => {
            return Ok(commands::promote(transport, &others, partitions, accepts_loss).await?);
        }
        Command::Confirm => return Ok(commands::confirm(transport, partitions).await?),
        Command::Follow { source, mode } => {
            return follower().run(&source, partitions.to_vec(), mode).await;
        }
        Command::TakeOver {
            source,
            own_address,
        } => {
            let moved = follower().take_over(&source, partitions.to_vec(), own_address.as_deref());
            return moved.await.map(|()| partitions.to_vec());
        }
        Command::SetRole(Role::Active) => {
            let is_unconfirmed = |&&id: &&PartitionId| transport.table.epoch(id).state.unconfirmed;
            let (restarted, others): (Vec<_>, Vec<_>) = partitions.iter().partition(is_unconfirmed);
            commands::confirm(transport, &restarted).await?;
            return Ok(commands::promote(transport, &[], &others, false).await?);
        }
        Command::SetRole(role) => RoleStep::SetRole {
            role,
            accepts_loss: false,
        },
        Command::CommitInherited => RoleStep::CommitInherited,
        Command::SetTopology(topology) => RoleStep::SetTopology(topology),
    };
    let needs_active = !matches!(step, RoleStep::SetRole { .. });
    let steps = Refused::gather(partitions.iter().map(|&id| {
        let report = Report::read(transport.table, id);
        let is_due = !needs_active || report.state.role == Role::Active;
        let not_active = || RoleError::NotActive(transport.name.to_owned());
        (
            id,
            is_due
                .then(|| Precondition::of(&report))
                .ok_or_else(not_active),
        )
    }))?;
    let steps = steps
        .into_iter()
        .map(|(id, expected)| (id, expected, step.clone()));
    let outcomes = transport.apply(None, steps.collect()).await;
    let outcomes = outcomes.map_err(|failure| Refused::new(partitions, failure))?;
    Refused::gather(partitions.iter().copied().zip(outcomes))?;
    Ok(partitions.to_vec())
}

impl From<Error> for Denial {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Admin(AdminError::Store(_)) | Error::Host(_) => Status::EINTERNAL,
            Error::Admin(AdminError::Unknown(_)) | Error::Address(_) => Status::EINVAL,
            Error::Admin(_) => Status::NOT_STORED,
            _ => Status::ETMPFAIL,
        };
        Self(status, error.to_string())
    }
}
