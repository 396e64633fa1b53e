//! Requests that change roles, topologies and sources.

use serde::Deserialize;

use super::queries::parse_json;
use super::replies::Denial;
use super::shared::Shared;
use crate::change::PartitionId;
use crate::dcp::require;
use crate::dcp::wire::{Frame, Invalid, Opcode, Status, VbucketState};
use crate::net::admin::{change_each, checked};
use crate::net::control::{Chains, Command, Named, Order, topology_of};
use crate::net::error::Error;
use crate::partition::{AdminError, Appointment, PartitionTable, Role};
use crate::sync::Arc;

/// The value that may come with Couchbase's set vbucket state.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Extras {
    topology: Chains,
}

/// Checks a request, and returns the work of carrying it out.
pub(super) fn start(
    shared: &Arc<Shared>,
    frame: &Frame<'_>,
    vbucket: PartitionId,
) -> Result<impl Future<Output = Result<(), Denial>> + use<>, Denial> {
    shared.config.check_control()?;
    let (partitions, commands) = if frame.opcode == Opcode::SET_ROLE {
        require(
            shared.table().check(vbucket).is_ok(),
            Invalid::new(Status::NOT_MY_VBUCKET, "there is no such vbucket"),
        )?;
        (vec![vbucket], parse_set_role(frame)?)
    } else {
        let Order {
            partitions,
            command,
        } = parse_json(frame.value)?;
        (
            checked(shared.table(), partitions).map_err(Error::from)?,
            vec![command],
        )
    };
    for command in &commands {
        check(shared, command)?;
    }
    let shared = Arc::clone(shared);
    Ok(async move {
        for command in commands {
            carry_out(&shared, &partitions, command).await?;
        }
        Ok(())
    })
}

fn parse_set_role(frame: &Frame<'_>) -> Result<Vec<Command>, Denial> {
    let (&[state] | &[0, 0, 0, state]) = frame.extras else {
        return Err(Denial(
            Status::EINVAL,
            "the extras must be a state".to_owned(),
        ));
    };
    let role = match VbucketState::parse(state.into())? {
        VbucketState::Active => Role::Active,
        VbucketState::Replica => Role::Replica,
        VbucketState::Pending => Role::Pending,
        VbucketState::Dead => Role::Dead,
    };
    let mut commands = vec![Command::SetRole(Named(role))];
    if !frame.value.is_empty() {
        require(
            role == Role::Active,
            Invalid::einval("only an active vbucket has a topology"),
        )?;
        commands.push(Command::SetTopology(
            parse_json::<Extras>(frame.value)?.topology,
        ));
    }
    Ok(commands)
}

fn check(shared: &Shared, command: &Command) -> Result<(), Denial> {
    let name = &shared.config.name;
    match command {
        Command::SetTopology(chains) => {
            topology_of(chains).map_err(|cause| Denial(Status::EINVAL, cause.to_string()))?;
            // The engine takes the first place to be its own, whatever it is called.
            if chains
                .first()
                .is_some_and(|chain| chain[0].as_ref() != Some(name))
            {
                return Err(Denial(
                    Status::EINVAL,
                    format!("the topology must start with this node, {name:?}"),
                ));
            }
        }
        Command::Follow { .. } | Command::FollowAfresh { .. } | Command::TakeOver { .. } => {
            require(
                shared.config.follower.is_some(),
                Invalid::new(Status::NOT_SUPPORTED, "the server has no follower"),
            )?;
        }
        Command::SetRole(_) | Command::PromoteAcceptingLoss | Command::CommitInherited => {}
    }
    Ok(())
}

async fn carry_out(
    shared: &Shared,
    partitions: &[PartitionId],
    command: Command,
) -> Result<(), Error> {
    let (table, all) = (shared.table(), partitions.iter().copied());
    let appoint = |to| {
        change_each(table, partitions, move |table, store, id| {
            table.appoint(store, id, to)
        })
    };
    let follower = || {
        shared
            .config
            .follower
            .as_ref()
            .expect("the command has been checked")
    };
    match command {
        Command::SetRole(Named(role)) => appoint(Appointment::To(role)).await,
        Command::PromoteAcceptingLoss => appoint(Appointment::ActiveAcceptingLoss).await,
        Command::SetTopology(chains) => {
            let topology = topology_of(&chains).map_err(Error::Host)?;
            change_each(table, partitions, move |table, store, id| {
                table.set_topology(store, id, topology)
            })
            .await
        }
        Command::CommitInherited => {
            change_each(table, partitions, PartitionTable::commit_inherited).await
        }
        Command::FollowAfresh { source } => follower().follow_afresh(&source, all).await,
        Command::Follow { source } => follower().follow(&source, all).await,
        Command::TakeOver {
            source,
            own_address,
        } => {
            follower()
                .take_over(&source, all, own_address.as_deref())
                .await
        }
    }
}

impl From<Error> for Denial {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Admin(AdminError::Store(_)) | Error::Host(_) => Status::EINTERNAL,
            Error::Admin(AdminError::Unknown(_)) | Error::Address(_) => Status::EINVAL,
            Error::Admin(_)
            | Error::NotMoved { .. }
            | Error::PartitionCount { .. }
            | Error::SameName(_) => Status::NOT_STORED,
            _ => Status::ETMPFAIL,
        };
        Self(status, error.to_string())
    }
}
