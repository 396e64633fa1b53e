//! Runs the requests that change roles, topologies, sources and collections, for a session: our own
//! admin requests, and Couchbase's set vbucket state. All of them need a server that allows control.

use serde::Deserialize;

use super::queries::parse_json;
use super::replies::ErrorReply;
use super::state::ServerState;
use crate::change::PartitionId;
use crate::cluster::commands::{self, Refused, Transport};
use crate::cluster::{Precondition, Report, Role, RoleError, RoleStep};
use crate::dcp::require;
use crate::dcp::wire::{Frame, Invalid, Status, VbucketState};
use crate::durability::Topology;
use crate::net::document::{Answer, Documents, Refusal};
use crate::net::error::Error;
use crate::net::follower::TcpTransport;
use crate::net::local_engine::{check_manual, checked_partitions, on_writer_thread};
use crate::net::protocol::{AdminCommand, AdminRequest, to_json};
use crate::partition::{AdminError, ConsumerAction, StateChange, roles};
use crate::store_api::with_causes;
use crate::sync::Arc;

/// This is enough for a step with the longest names for every partition.
const MAX_ADMIN_BYTES: usize = 4 << 20;
const MAX_OTHER_NODES: usize = 16;

/// The value that may come with Couchbase's set vbucket state.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VbucketStateJson {
    topology: Topology,
}

/// Checks Couchbase's set vbucket state, and returns the work of carrying it out. A stock
/// controller knows no terms, so only this copy's own guards apply.
pub(super) fn set_state(
    server: &Arc<ServerState>,
    frame: &Frame<'_>,
    vbucket: PartitionId,
) -> Result<impl Future<Output = Result<(), ErrorReply>> + use<>, ErrorReply> {
    server.config.check_manual_control()?;
    require(
        server.table().check(vbucket).is_ok(),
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
        let VbucketStateJson { topology } = parse_json(frame.value, MAX_ADMIN_BYTES)?;
        check_topology(server, &topology)?;
        steps.push(RoleStep::SetTopology(Some(topology)));
    }
    let state_change: StateChange = Box::new(|copy, random| {
        steps
            .into_iter()
            .try_for_each(|step| step.apply(copy, random))
    });
    let server = Arc::clone(server);
    Ok(async move {
        let changed = on_writer_thread(server.table(), move |table, store| {
            let changes = vec![(vbucket, state_change)];
            roles::change_states(table, store, changes, ConsumerAction::DismissIfChanged)
                .swap_remove(0)
        });
        Ok(changed.await?)
    })
}

/// Checks that a topology starts with this node, since the engine takes the first name as its own.
fn check_topology(server: &ServerState, topology: &Topology) -> Result<(), ErrorReply> {
    let name = &server.config.name;
    if topology.local() != Some(name) {
        let message = format!("the topology must start with this node, {name:?}");
        return Err(ErrorReply(Status::EINVAL, message));
    }
    Ok(())
}

/// Runs an admin request, and returns its outcome as JSON.
pub(super) async fn run_request(
    server: &ServerState,
    request: &[u8],
) -> Result<Vec<u8>, ErrorReply> {
    server.config.check_control()?;
    let transport = TcpTransport {
        table: server.table(),
        name: &server.config.name,
        follower: server.config.follower.as_ref(),
    };
    let (partitions, command) = match parse_json(request, MAX_ADMIN_BYTES)? {
        AdminRequest::Steps(steps) => {
            server.config.check_manual_control()?;
            return Ok(to_json(&transport.take_steps(steps).await?));
        }
        AdminRequest::CoordinatedSteps(steps) => {
            return Ok(to_json(&transport.take_steps(steps).await?));
        }
        AdminRequest::Receive(partitions) => {
            let partitions = checked_partitions(server.table(), partitions).map_err(Error::from)?;
            return Ok(to_json(&transport.take_over(&partitions).await));
        }
        AdminRequest::Cluster(request) => {
            let alone = Invalid::new(Status::NOT_SUPPORTED, "the node is in no cluster on etcd");
            let outcome = server
                .config
                .cluster
                .as_ref()
                .ok_or(alone)?
                .run(request)
                .await;
            return outcome.map_err(|cause| ErrorReply(Status::NOT_STORED, cause.to_string()));
        }
        AdminRequest::CreateCollection(name) => {
            return change_collections(server, |host| host.create_collection(name)).await;
        }
        AdminRequest::DropCollection(id) => {
            return change_collections(server, |host| host.drop_collection(id)).await;
        }
        AdminRequest::Run {
            partitions,
            command,
        } => (partitions, command),
    };
    let partitions = checked_partitions(server.table(), partitions).map_err(Error::from)?;
    match &command {
        AdminCommand::SetTopology(Some(topology)) => check_topology(server, topology)?,
        AdminCommand::Promote { others, .. } => require(
            others.len() <= MAX_OTHER_NODES,
            Invalid::einval("a promotion is given at most 17 nodes"),
        )?,
        AdminCommand::Follow { .. } | AdminCommand::TakeOver { .. } => require(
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

async fn change_collections(
    server: &ServerState,
    change: impl FnOnce(&dyn Documents) -> Answer<()>,
) -> Result<Vec<u8>, ErrorReply> {
    let no_host = Invalid::new(Status::NOT_SUPPORTED, "the server has no documents");
    let host = server.config.documents.as_deref().ok_or(no_host)?;
    // A node with no lease may have been replaced, and its change would then be rolled back.
    let outcome = match &server.config.cluster {
        Some(cluster) if !cluster.may_serve() => Err(Refusal::NoLease),
        _ => change(host).await,
    };
    let (status, message) = match outcome {
        Ok(()) => return Ok(to_json(&())),
        Err(Refusal::Failed(message)) => (Status::EINVAL, message),
        Err(Refusal::UnknownCollection) => (
            Status::UNKNOWN_COLLECTION,
            Refusal::UnknownCollection.to_string(),
        ),
        Err(Refusal::NotActive) => (
            Status::NOT_STORED,
            "no partition is active on this node".to_owned(),
        ),
        Err(Refusal::InProgress) => (
            Status::ETMPFAIL,
            "the collection has durable writes under way; stop its writers first".to_owned(),
        ),
        Err(refusal) => (Status::ETMPFAIL, refusal.to_string()),
    };
    Err(ErrorReply(status, message))
}

async fn run(
    transport: &TcpTransport<'_>,
    partitions: &[PartitionId],
    command: AdminCommand,
) -> Result<Vec<PartitionId>, Error> {
    check_manual(transport.table, partitions)?;
    let follower = || transport.follower.expect("the command has been checked");
    let step = match command {
        AdminCommand::Promote {
            others,
            accepts_loss,
        } => {
            return Ok(commands::promote(transport, &others, partitions, accepts_loss).await?);
        }
        AdminCommand::Confirm => return Ok(commands::confirm(transport, partitions).await?),
        AdminCommand::Follow { source, mode } => {
            return follower().run(&source, partitions.to_vec(), mode).await;
        }
        AdminCommand::TakeOver {
            source,
            own_address,
        } => {
            let moved = follower().take_over(&source, partitions.to_vec(), own_address.as_deref());
            return moved.await.map(|()| partitions.to_vec());
        }
        AdminCommand::SetRole(Role::Active) => {
            let is_unconfirmed = |&&id: &&PartitionId| transport.table.epoch(id).state.unconfirmed;
            let (restarted, others): (Vec<_>, Vec<_>) = partitions.iter().partition(is_unconfirmed);
            commands::confirm(transport, &restarted).await?;
            return Ok(commands::promote(transport, &[], &others, false).await?);
        }
        AdminCommand::SetRole(role) => RoleStep::SetRole {
            role,
            accepts_loss: false,
        },
        AdminCommand::CommitInherited => RoleStep::CommitInherited,
        AdminCommand::SetTopology(topology) => RoleStep::SetTopology(topology),
    };
    let needs_active = !matches!(step, RoleStep::SetRole { .. });
    let steps = Refused::gather(partitions.iter().map(|&id| {
        let report = Report::read(transport.table, id);
        if needs_active && report.state.role != Role::Active {
            return (id, Err(RoleError::NotActive(transport.name.to_owned())));
        }
        (id, Ok(Precondition::of(&report)))
    }))?;
    let steps = steps
        .into_iter()
        .map(|(id, expected)| (id, expected, step.clone()));
    let outcomes = transport.apply(None, steps.collect()).await;
    let outcomes = outcomes.map_err(|failure| Refused::new(partitions, failure))?;
    Refused::gather(partitions.iter().copied().zip(outcomes))?;
    Ok(partitions.to_vec())
}

impl From<Error> for ErrorReply {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Admin(AdminError::Store(_)) | Error::Host(_) => Status::EINTERNAL,
            Error::Admin(AdminError::Unknown(_)) | Error::Address(_) => Status::EINVAL,
            Error::Admin(_) => Status::NOT_STORED,
            _ => Status::ETMPFAIL,
        };
        Self(status, with_causes(&error))
    }
}
