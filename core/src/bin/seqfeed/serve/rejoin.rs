//! What `--replica-of` does to partitions that are active here.
//!
//! After a failover, the old active node should become a replica. But a node that was promoted, or
//! moved to, is often restarted with its old command line, and must not give up its writes.

use std::time::Duration;

use anyhow::{Result, bail};
use seqfeed::net::{Client, ClientConfig, Error};
use seqfeed::{Engine, PartitionId, PartitionInfo, Role, Seqno};

use super::settings::Settings;
use crate::output::{ranges, warn};
use crate::selection::check_partition_count;

const ASK_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether `source` is active, and has replicated enough of our history to be its successor.
///
/// An address that is new is an instruction, so it need only know the branch of our last write.
/// An old one must know all our branches but this start's, or we may be its successor instead.
fn has_succeeded(source: &PartitionInfo, here: &PartitionInfo, is_new: bool) -> bool {
    let needed = match is_new {
        true => here
            .failover_log
            .iter()
            .find(|branch| branch.start < here.high_seqno),
        false => here
            .failover_log
            .get(usize::from(here.role == Some(Role::Active))),
    };
    source.role == Some(Role::Active)
        && needed.is_none_or(|branch| source.failover_log.contains(branch))
}

/// The source of a move is left for `seqfeed move` to finish, unless its destination has been promoted.
fn is_still_moving(source: &PartitionInfo, here: &PartitionInfo) -> bool {
    here.moving_to.is_some()
        && (source.role != Some(Role::Active) || source.failover_log == here.failover_log)
}

async fn ask(
    source: &str,
    config: &ClientConfig,
    settings: &Settings,
    partitions: &[PartitionId],
) -> Result<Vec<PartitionInfo>> {
    let mut client = Client::connect(source, config).await?;
    check_partition_count(settings.partitions, &client)?;
    let partitions = client.status(partitions.to_vec()).await?;
    Ok(partitions
        .into_iter()
        .map(|partition| partition.info)
        .collect())
}

/// Whether the source has only failed to answer. Any other failure is a mistake in the options.
fn is_silence(cause: &anyhow::Error) -> bool {
    cause
        .downcast_ref::<Error>()
        .is_some_and(|cause| !matches!(cause, Error::Address(_)))
}

/// Enters `source` in the settings, and returns the partitions to make replicas once they are saved.
pub async fn plan(
    engine: &Engine,
    settings: &mut Settings,
    source: &str,
    config: &ClientConfig,
) -> Result<Vec<PartitionId>> {
    let is_new = settings.replica_of.replace(source.to_owned()).as_deref() != Some(source);
    let all = Vec::from_iter(0..engine.partition_count());
    let mut active = Vec::new();
    for &id in &all {
        let info = engine.partition(id)?.info();
        let was_active =
            info.unconfirmed || info.moving_to.is_some() || info.role == Some(Role::Active);
        active.extend(was_active.then_some((id, info)));
    }
    let ids = Vec::from_iter(active.iter().map(|(id, _)| *id));
    let is_unused = active
        .iter()
        .all(|(_, info)| info.high_seqno == Seqno::ZERO);
    let mut demoted = Vec::new();
    match ask(
        source,
        &config.clone().connect_timeout(ASK_TIMEOUT),
        settings,
        &ids,
    )
    .await
    {
        Ok(there) => {
            let mut rivals = Vec::new();
            for ((id, here), there) in active.iter().zip(there) {
                match has_succeeded(&there, here, is_new) {
                    _ if is_still_moving(&there, here) => {}
                    true => demoted.push(*id),
                    false => {
                        rivals.extend((is_new || there.role == Some(Role::Active)).then_some(*id))
                    }
                }
            }
            if !rivals.is_empty() {
                let problem = format!(
                    "partitions {} are active here, and {source} has not taken their place. To give up their writes, \
                     start without --replica-of and run `seqfeed follow --demote`",
                    ranges(&rivals)
                );
                if is_new {
                    bail!(problem);
                }
                warn(&problem);
            }
        }
        Err(cause) if is_new && !is_silence(&cause) => return Err(cause),
        Err(_) if is_new && is_unused => demoted = ids,
        Err(cause) if is_new => bail!(
            "this node has active partitions, and cannot ask whether {source} has taken their place: {cause}"
        ),
        Err(_) if ids.is_empty() => {}
        Err(cause) => warn(&format!(
            "partitions {} stay as they are, since {source} cannot be asked whether it has taken their place: {cause}",
            ranges(&ids)
        )),
    }
    settings.set_source(source, if is_new { &all } else { &demoted });
    Ok(demoted)
}
