//! Sends the writes of `load` to the active copy of each partition, even while partitions move.
//!
//! All writes go to the first node until it refuses one as not active, and then to the node that it
//! follows. Temporary refusals are retried, but never so that an older value replaces a newer one.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, ensure};
use seqfeed::net::{Client, ClientConfig, PartitionStatus, Refusal, Write};
use seqfeed::{PartitionId, Role, partition_of};

use crate::documents::with_write_advice;
use crate::selection::Selection;
use crate::status::why_not_writable;

/// How long to retry while every remaining write is refused.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const MAX_NODES: usize = 64;

pub struct Router {
    config: ClientConfig,
    nodes: Vec<(String, Client)>,
    /// For each partition, the index in `nodes` of the node that gets its writes.
    routes: Vec<usize>,
    /// The collections that are known to exist, by id.
    collections: HashMap<u32, String>,
}

/// Every write before `index` has been acknowledged.
pub struct WriteFailure {
    pub index: usize,
    pub cause: Error,
}

impl Router {
    pub async fn connect(address: &str, config: ClientConfig) -> Result<Self> {
        let mut client = Client::connect(address, &config).await?;
        let partitions = Selection::default().status(&mut client).await?;
        let is_active = partitions
            .iter()
            .any(|partition| partition.info.role == Some(Role::Active));
        ensure!(
            is_active,
            "no partition is active on {address}: {}",
            why_not_writable(&partitions[0])
        );
        Ok(Self {
            config,
            nodes: vec![(address.to_owned(), client)],
            routes: vec![0; partitions.len()],
            collections: HashMap::new(),
        })
    }

    pub fn first(&mut self) -> &mut Client {
        &mut self.nodes[0].1
    }

    fn partition_of(&self, write: &Write) -> PartitionId {
        partition_of(&write.key.bytes, self.routes.len() as u16)
    }

    /// Moves the write to the collection `name`, if a name is given. Fails if the write's
    /// collection does not exist. The node is asked about each collection only once.
    pub async fn find_collection(&mut self, write: &mut Write, name: Option<&str>) -> Result<()> {
        let id = write.key.collection;
        let find = |known: &HashMap<u32, String>| match name {
            Some(name) => known
                .iter()
                .find_map(|(&id, other)| (other == name).then_some(id)),
            None => (id == 0 || known.contains_key(&id)).then_some(id),
        };
        if find(&self.collections).is_none() {
            for status in self.statuses(&[self.partition_of(write)].into()).await? {
                self.collections.extend(status.info.collections);
            }
        }
        write.key.collection = find(&self.collections).ok_or_else(|| {
            let which = name.map_or(format!("with the id {id}"), |name| format!("{name:?}"));
            anyhow!("the node has no collection {which}; `seqfeed status` lists its collections")
        })?;
        Ok(())
    }

    /// Makes all the writes. None may have a CAS, so that each is safe to repeat. A key ends as its
    /// last write leaves it, and deleting a missing key is not an error.
    pub async fn write(&mut self, writes: &[Write]) -> Result<(), WriteFailure> {
        let all = 0..writes.len();
        if writes.iter().all(|write| write.durability.is_none()) {
            return self.write_with_retries(writes, all.collect()).await;
        }
        // Durable writes to one key would each wait for the one before, so only the last is sent.
        let lasts =
            HashMap::<_, _>::from_iter(all.clone().map(|index| (&writes[index].key, index)));
        let last = |index: usize| lasts[&writes[index].key];
        let (kept, replaced): (Vec<_>, Vec<_>) =
            all.clone().partition(|&index| last(index) == index);
        let is_any_durable = self
            .is_any_durable(replaced.iter().map(|&index| &writes[index]))
            .await;
        if !is_any_durable.map_err(|cause| WriteFailure { index: 0, cause })? {
            return self.write_with_retries(writes, all.collect()).await;
        }
        let written = self.write_with_retries(writes, kept).await;
        // A skipped write counts as acknowledged only if the write that replaced it was.
        written.map_err(|WriteFailure { index, cause }| WriteFailure {
            index: (0..index)
                .find(|&earlier| last(earlier) >= index)
                .unwrap_or(index),
            cause,
        })
    }

    /// Predicts whether any write will be durable. Only speed depends on this: the server decides.
    async fn is_any_durable(&mut self, writes: impl Iterator<Item = &Write>) -> Result<bool> {
        let mut undecided = BTreeSet::new();
        for write in writes.filter(|write| write.durability.is_some()) {
            if !write.plain_without_topology {
                return Ok(true);
            }
            undecided.insert(self.partition_of(write));
        }
        let statuses = self.statuses(&undecided).await?;
        Ok(statuses.iter().any(|status| status.info.topology.is_some()))
    }

    /// Sends the writes whose indexes are in `left`, until all succeed or one fails for good.
    async fn write_with_retries(
        &mut self,
        writes: &[Write],
        mut left: Vec<usize>,
    ) -> Result<(), WriteFailure> {
        let mut last_progress = Instant::now();
        let (mut moving, mut had_no_majority) = (BTreeSet::new(), BTreeSet::new());
        while let Some(&first) = left.first() {
            let refused = self.try_once(writes, &left).await;
            let refused = refused.map_err(|cause| WriteFailure {
                index: first,
                cause,
            })?;
            let Some((index, refusal)) = refused.first().cloned() else {
                break;
            };
            if refused.len() < left.len() {
                last_progress = Instant::now();
            }
            let (mut elsewhere, mut has_no_majority) = (BTreeSet::new(), BTreeSet::new());
            for (refused_index, refusal) in &refused {
                let partition = self.partition_of(&writes[*refused_index]);
                match refusal {
                    Refusal::NotActive => drop(elsewhere.insert(partition)),
                    Refusal::Busy
                    | Refusal::InProgress
                    | Refusal::Recommitting
                    | Refusal::Ambiguous => {}
                    // A partition gets its topology a moment after it arrives.
                    Refusal::Impossible if moving.contains(&partition) => {}
                    // The topology may have been cleared while the write was queued.
                    Refusal::Impossible
                        if writes[*refused_index].plain_without_topology
                            && !had_no_majority.contains(&partition) =>
                    {
                        has_no_majority.insert(partition);
                    }
                    _ => {
                        let cause = anyhow!(with_write_advice(refusal));
                        return Err(WriteFailure { index, cause });
                    }
                }
            }
            if last_progress.elapsed() > RETRY_TIMEOUT {
                let cause = anyhow!(
                    "after {RETRY_TIMEOUT:?} of trying, {}",
                    with_write_advice(&refusal)
                );
                return Err(WriteFailure { index, cause });
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
            self.reroute(&elsewhere)
                .await
                .map_err(|cause| WriteFailure { index, cause })?;
            moving.extend(elsewhere);
            had_no_majority = has_no_majority;
            left = refused.into_iter().map(|(index, _)| index).collect();
        }
        Ok(())
    }

    /// Sends each write in `left` once. Returns the refused ones that are still needed, in order.
    async fn try_once(
        &mut self,
        writes: &[Write],
        left: &[usize],
    ) -> Result<Vec<(usize, Refusal)>> {
        let mut outcomes = Vec::with_capacity(left.len());
        for node in 0..self.nodes.len() {
            let is_here = |&index: &usize| {
                self.routes[usize::from(self.partition_of(&writes[index]))] == node
            };
            let share = Vec::from_iter(left.iter().copied().filter(is_here));
            let (address, client) = &mut self.nodes[node];
            let answers = client
                .write(share.iter().map(|&index| &writes[index]))
                .await;
            let answers = answers.map_err(|cause| anyhow!(cause).context(address.clone()))?;
            outcomes.extend(share.into_iter().zip(answers));
        }
        if outcomes.iter().all(|(_, outcome)| outcome.is_ok()) {
            return Ok(Vec::new());
        }
        // To repeat a write that a later one has replaced would bring the older value back.
        outcomes.sort_unstable_by_key(|&(index, _)| std::cmp::Reverse(index));
        let (mut replaced, mut refused) = (HashSet::new(), Vec::new());
        for (index, outcome) in outcomes {
            match outcome {
                Ok(_) | Err(Refusal::NotFound) => drop(replaced.insert(&writes[index].key)),
                Err(_) if replaced.contains(&writes[index].key) => {}
                Err(refusal) => refused.push((index, refusal)),
            }
        }
        refused.reverse();
        Ok(refused)
    }

    /// Asks about each partition at the node that its writes go to.
    async fn statuses(
        &mut self,
        partitions: &BTreeSet<PartitionId>,
    ) -> Result<Vec<PartitionStatus>> {
        let mut statuses = Vec::with_capacity(partitions.len());
        for (node, (address, client)) in self.nodes.iter_mut().enumerate() {
            let is_here = |&id: &PartitionId| self.routes[usize::from(id)] == node;
            let share = Vec::from_iter(partitions.iter().copied().filter(is_here));
            if !share.is_empty() {
                let answers = client.status(share).await;
                statuses.extend(answers.map_err(|cause| anyhow!(cause).context(address.clone()))?);
            }
        }
        Ok(statuses)
    }

    /// Routes each partition to the source of its old node, which follows the new active copy.
    async fn reroute(&mut self, partitions: &BTreeSet<PartitionId>) -> Result<()> {
        for partition in self.statuses(partitions).await? {
            if let Some(source) = partition.source
                && partition.info.role == Some(Role::Replica)
            {
                self.routes[usize::from(partition.id)] = self.node_at(source).await?;
            }
        }
        Ok(())
    }

    async fn node_at(&mut self, address: String) -> Result<usize> {
        if let Some(known) = self.nodes.iter().position(|(known, _)| *known == address) {
            return Ok(known);
        }
        ensure!(
            self.nodes.len() < MAX_NODES,
            "the partitions are on more than {MAX_NODES} nodes"
        );
        let client = Client::connect(&address, &self.config).await?;
        self.nodes.push((address, client));
        Ok(self.nodes.len() - 1)
    }
}
