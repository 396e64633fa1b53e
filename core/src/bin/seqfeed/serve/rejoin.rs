//! What `--replica-of` does to partitions that are active here.
//!
//! After a failover, the old active node should become a replica. But a node that was promoted, or
//! moved to, is often restarted with its old command line, and must not give up its writes.

use anyhow::{Result, bail};
use seqfeed::net::{Client, ClientConfig, Error};
use seqfeed::{Engine, PartitionId, PartitionInfo, Role, Seqno};

use super::settings::Settings;
use crate::output::{ranges, warn};

/// Whether `source` has been made active since it replicated the branch of our last write.
fn has_succeeded(source: &PartitionInfo, here: &PartitionInfo) -> bool {
    let last_written = here
        .failover_log
        .iter()
        .find(|branch| branch.start < here.high_seqno);
    let is_known = |uuid| source.failover_log.iter().any(|branch| branch.uuid == uuid);
    source.role == Some(Role::Active) && last_written.is_none_or(|branch| is_known(branch.uuid))
}

async fn ask(
    source: &str,
    config: &ClientConfig,
    settings: &Settings,
    partitions: &[PartitionId],
) -> Result<Vec<PartitionInfo>, Error> {
    let mut client = Client::connect(source, config).await?;
    let (here, there) = (settings.partitions, client.partition_count());
    if here != there {
        return Err(Error::PartitionCount { here, there });
    }
    Ok(client
        .status(partitions)
        .await?
        .partitions
        .into_iter()
        .map(|partition| partition.info)
        .collect())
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
        active.extend((info.unconfirmed || info.role == Some(Role::Active)).then_some((id, info)));
    }
    let ids = Vec::from_iter(active.iter().map(|(id, _)| *id));
    let is_unused = active
        .iter()
        .all(|(_, info)| info.high_seqno == Seqno::ZERO);
    let mut demoted = Vec::new();
    match ask(
        source,
        &config
            .clone()
            .connect_timeout(std::time::Duration::from_secs(5)),
        settings,
        &ids,
    )
    .await
    {
        Ok(there) => {
            let mut rivals = Vec::new();
            for ((id, here), there) in active.iter().zip(there) {
                match has_succeeded(&there, here) {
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
        Err(cause @ (Error::Address(_) | Error::PartitionCount { .. })) if is_new => bail!(cause),
        Err(_) if is_new && is_unused => demoted = ids,
        Err(cause) if is_new => bail!(
            "this node has active partitions, and cannot ask whether {source} has taken their place: {cause}"
        ),
        Err(_) => {}
    }
    settings.set_source(source, if is_new { &all } else { &demoted });
    Ok(demoted)
}
