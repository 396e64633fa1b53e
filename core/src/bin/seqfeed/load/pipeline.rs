//! Sends the writes of `load`, and keeps more under way than a node takes at once, so that the node
//! never waits for the next.
//!
//! An older value never replaces a newer one: the writes of a key are sent in the order of their
//! lines. Once a refusal is seen, nothing new is sent until every write under way has its outcome, and
//! each refused one has succeeded. A refused write is not repeated if a later one of its key has.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use seqfeed::net::{Key, Refusal, Write};

use super::backlog::Backlog;
use super::destination::Destination;
use crate::documents::with_write_advice;
use crate::jsonl::Place;

/// How long to retry while every remaining write is refused.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// After a refusal, how long to wait for the writes under way while none succeeds. Each durable
/// write of one key may take 30 s to fail.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(45);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// A node takes 32 MiB from a connection at once. The rest waits in the socket.
const WINDOW_BYTES: usize = 48 << 20;
/// A full window waits for this much room, so that many writes share a system call.
const REFILL_BYTES: usize = 2 << 20;
/// What a node counts for a write besides its key and its value.
const WRITE_OVERHEAD_BYTES: usize = 2 << 10;
/// A node commits about this many writes at once, so a smaller round gains little from a sort.
const MIN_SORTED_DOCUMENTS: usize = 16_384;

pub fn document_bytes(write: &Write) -> usize {
    let content = write.content.as_ref();
    write.key.bytes.len() + content.map_or(0, |content| content.value.len())
}

/// The node has refused the write of a line for good.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct RefusedLine {
    pub place: Place,
    cause: String,
}

/// No write may have a CAS, so that each is safe to repeat. Deleting a missing key is not an error.
pub struct Pipeline<'a> {
    pub destination: Destination,
    pub backlog: &'a mut Backlog,
    /// The indexes of the lines whose writes are under way, oldest first.
    window: VecDeque<usize>,
    window_bytes: usize,
    /// For each key, the refusals since its last success, each with its line's index.
    refused: HashMap<Key, Vec<(usize, Refusal)>>,
    last_progress: Instant,
    /// Whether the writes of different keys must be sent in the order of their lines too.
    keeps_order: bool,
}

impl<'a> Pipeline<'a> {
    pub fn new(destination: Destination, backlog: &'a mut Backlog, keeps_order: bool) -> Self {
        Self {
            destination,
            backlog,
            window: VecDeque::new(),
            window_bytes: 0,
            refused: HashMap::new(),
            last_progress: Instant::now(),
            keeps_order,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.window.is_empty()
    }

    /// Sends the lines of `round`. The last of them are still under way when this returns.
    pub async fn send(&mut self, round: Range<usize>) -> Result<()> {
        let order = self.plan(round).await?;
        if self.is_idle() {
            self.last_progress = Instant::now();
        }
        for index in order {
            if self.window_bytes >= WINDOW_BYTES {
                while self.window_bytes > WINDOW_BYTES - REFILL_BYTES {
                    self.finish_one().await?;
                }
            }
            self.start(index).await?;
        }
        Ok(())
    }

    /// Returns the lines of `round` to send, in the order in which to send them.
    ///
    /// Each commit of random keys rewrites a page of the node's table for each key. In the order of
    /// the keys, a commit has a narrow range of them, and a round rewrites each page only once.
    async fn plan(&mut self, round: Range<usize>) -> Result<Vec<usize>> {
        let mut by_key = Vec::from_iter(round.map(|index| {
            let key = &self.backlog.write(index).key;
            ((key.collection, &key.bytes[..]), index)
        }));
        by_key.sort_unstable();
        let mut replaced = Vec::new();
        for same_key in by_key.chunk_by(|a, b| a.0 == b.0) {
            if let [earlier @ .., (_, last)] = same_key {
                replaced.extend(earlier.iter().map(|&(_, index)| (index, *last)));
            }
        }
        let mut order = Vec::from_iter(by_key.into_iter().map(|(_, index)| index));
        if self.keeps_order || order.len() < MIN_SORTED_DOCUMENTS {
            order.sort_unstable();
        }
        // Durable writes to one key would each wait for the one before, so only the last is sent.
        if self.is_any_durable(&replaced).await? {
            for (index, last) in replaced {
                self.backlog.mark_replaced(index, last);
            }
            order.retain(|&index| !self.backlog.is_replaced(index));
        }
        Ok(order)
    }

    /// Predicts whether any write will be durable. Only speed depends on this: the server decides.
    async fn is_any_durable(&mut self, replaced: &[(usize, usize)]) -> Result<bool> {
        let mut undecided = BTreeSet::new();
        let writes = replaced.iter().map(|&(index, _)| self.backlog.write(index));
        for write in writes.filter(|write| write.durability.is_some()) {
            if !write.plain_without_topology {
                return Ok(true);
            }
            undecided.insert(self.destination.cluster.partition_of(&write.key.bytes));
        }
        if undecided.is_empty() {
            return Ok(false);
        }
        self.finish_all().await?;
        let statuses = self.destination.cluster.status(undecided).await?;
        Ok(statuses.iter().any(|status| status.info.topology.is_some()))
    }

    async fn start(&mut self, index: usize) -> Result<()> {
        let write = self.backlog.write(index);
        self.destination.cluster.start_write(write).await?;
        self.window.push_back(index);
        self.window_bytes += WRITE_OVERHEAD_BYTES + document_bytes(write);
        Ok(())
    }

    /// Waits until every write that has been sent has succeeded.
    pub async fn finish_all(&mut self) -> Result<()> {
        while !self.is_idle() {
            self.finish_one().await?;
        }
        Ok(())
    }

    /// Waits until the oldest write under way has succeeded. If it is refused, this waits for every
    /// write under way, and repeats the refused ones.
    pub async fn finish_one(&mut self) -> Result<()> {
        self.receive().await?;
        match self.refused.is_empty() {
            true => Ok(()),
            false => self.retry().await,
        }
    }

    async fn receive(&mut self) -> Result<()> {
        let outcome = self.destination.cluster.finish_write().await?;
        let Some((index, outcome)) = self.window.pop_front().zip(outcome) else {
            return Ok(());
        };
        let write = self.backlog.write(index);
        self.window_bytes -= WRITE_OVERHEAD_BYTES + document_bytes(write);
        match outcome {
            Ok(_) | Err(Refusal::NotFound) => {
                // To repeat a write that this one has replaced would bring the older value back.
                for (earlier, _) in self.refused.remove(&write.key).unwrap_or_default() {
                    self.backlog.mark_written(earlier);
                }
                self.backlog.mark_written(index);
                self.last_progress = Instant::now();
            }
            Err(refusal) => {
                let refusals = self.refused.entry(write.key.clone()).or_default();
                refusals.push((index, refusal));
            }
        }
        Ok(())
    }

    fn refused_line(&self, index: usize, cause: String) -> Error {
        let place = self.backlog.place(index);
        RefusedLine { place, cause }.into()
    }

    /// Takes every outcome, and repeats the refused writes until all succeed or one fails for good.
    async fn retry(&mut self) -> Result<()> {
        let mut had_no_majority = BTreeSet::new();
        let is_on_etcd = self.destination.cluster.cluster_name().is_some();
        let with_advice = |refusal: &Refusal| with_write_advice(refusal, is_on_etcd);
        loop {
            while !self.is_idle() && self.last_progress.elapsed() <= DRAIN_TIMEOUT {
                self.receive().await?;
            }
            let mut refused = Vec::from_iter(mem::take(&mut self.refused).into_values().flatten());
            // A failure is clearest if it names the line at which the count stops.
            refused.sort_unstable_by_key(|&(index, _)| (!self.backlog.is_awaited(index), index));
            let Some((first, first_refusal)) = refused.first() else {
                return Ok(());
            };
            let (cluster, mut has_no_majority) = (&self.destination.cluster, BTreeSet::new());
            for (index, refusal) in &refused {
                let write = self.backlog.write(*index);
                let partition = cluster.partition_of(&write.key.bytes);
                match refusal {
                    _ if cluster.may_repeat(write, refusal) => {}
                    // A deletion is safe to repeat here, since a missing key is not an error.
                    Refusal::Ambiguous => {}
                    // The topology may have been cleared while the write was queued.
                    Refusal::Impossible
                        if write.plain_without_topology
                            && !had_no_majority.contains(&partition) =>
                    {
                        has_no_majority.insert(partition);
                    }
                    _ => return Err(self.refused_line(*index, with_advice(refusal))),
                }
            }
            if self.last_progress.elapsed() > RETRY_TIMEOUT {
                let advice = with_advice(first_refusal);
                let cause = format!("after {RETRY_TIMEOUT:?} of trying, {advice}");
                return Err(self.refused_line(*first, cause));
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
            had_no_majority = has_no_majority;
            for (index, _) in refused {
                self.start(index).await?;
            }
        }
    }
}
