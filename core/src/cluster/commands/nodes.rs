//! The nodes that have answered a command, with their latest reports.
//!
//! Every command uses this to find peers, read reports again, and send steps in a safe order.

use std::collections::{BTreeMap, BTreeSet};

use super::transport::{NodeReports, Refused, RoleSteps, Transport, TransportError};
use crate::change::PartitionId;
pub(super) use crate::cluster::copies::OWN;
use crate::cluster::copies::{NodeCopy, PlannedStep, retain_relevant};
use crate::cluster::{Report, RoleError, RoleStep};

/// No command asks more addresses than this, however many the peers list.
const MAX_ADDRESSES: usize = 64;

/// A node that has answered, with its latest reports.
struct KnownNode {
    /// `None` for the node that runs the command.
    address: Option<String>,
    aliases: Vec<String>,
    /// Whether the command was given this node, as opposed to finding it among the peers.
    is_named: bool,
    /// False once the node has failed to answer, or has restarted.
    is_answering: bool,
    answer: NodeReports,
}

impl KnownNode {
    fn instance(&self) -> Option<u64> {
        self.answer.reports.first().map(|report| report.instance)
    }
}

/// The nodes of one attempt at a command. The local node is at index [`OWN`].
pub(super) struct KnownNodes<'a, T> {
    transport: &'a T,
    partitions: Vec<PartitionId>,
    nodes: Vec<KnownNode>,
    /// Every address that has been tried, whether or not it answered.
    asked: BTreeSet<String>,
    /// The error from a peer that runs, but refused to report.
    pub(super) refusal: Option<TransportError>,
}

impl<'a, T: Transport> KnownNodes<'a, T> {
    /// Asks the node that runs the command. `partitions` must not be empty.
    pub(super) async fn ask_own(
        transport: &'a T,
        partitions: &[PartitionId],
    ) -> Result<Self, Refused> {
        let mut nodes = Self {
            transport,
            partitions: partitions.to_vec(),
            nodes: Vec::new(),
            asked: BTreeSet::new(),
            refusal: None,
        };
        let named = nodes.ask_named(None).await;
        named.map_err(|cause| Refused::new(partitions, cause))?;
        Ok(nodes)
    }

    /// Keeps the partitions for which `is_wanted` is true of the local report and node name, and
    /// returns whether any are left. No other node may have been asked yet.
    pub(super) fn retain_partitions(&mut self, is_wanted: fn(&Report, &str) -> bool) -> bool {
        let NodeReports { name, reports } = &mut self.nodes[OWN].answer;
        let all = self.partitions.drain(..).zip(reports.drain(..));
        (self.partitions, *reports) = all.filter(|(_, report)| is_wanted(report, name)).unzip();
        !self.partitions.is_empty()
    }

    /// Asks a node that the command was given. Returns its index.
    pub(super) async fn ask_named(&mut self, address: Option<&str>) -> Result<usize, RoleError> {
        let mut answers = self.transport.reports(&[address], &self.partitions).await;
        let answer = answers.swap_remove(0)?;
        self.asked.extend(address.map(String::from));
        Ok(self.add(address, answer, true))
    }

    /// As [`ask_named`](Self::ask_named), for a node that this one is to replicate.
    pub(super) async fn ask_source(&mut self, address: &str) -> Result<usize, RoleError> {
        let index = self.ask_named(Some(address)).await?;
        match &self.nodes[index].answer.name {
            name if *name == self.nodes[OWN].answer.name => Err(RoleError::SameName(name.clone())),
            _ => Ok(index),
        }
    }

    /// Records an answer, and returns the index of its node. One node may have several addresses.
    fn add(&mut self, address: Option<&str>, answer: NodeReports, is_named: bool) -> usize {
        let node = KnownNode {
            address: address.map(String::from),
            aliases: Vec::new(),
            is_named,
            is_answering: true,
            answer,
        };
        let known = (self.nodes.iter()).position(|known| known.instance() == node.instance());
        let index = known.unwrap_or(self.nodes.len());
        match self.nodes.get_mut(index) {
            Some(known) => known.answer = node.answer,
            None => self.nodes.push(node),
        }
        self.nodes[index].aliases.extend(address.map(String::from));
        index
    }

    /// Asks the sources and the peers of the nodes that have answered, and then theirs. Skips a
    /// peer unless `is_wanted` is true of a report that lists it, and of its name.
    pub(super) async fn find_peers(&mut self, is_wanted: impl Fn(&Report, &str) -> bool) {
        loop {
            // The names that each address is known by. A source may have any name.
            let mut found = BTreeMap::<String, BTreeSet<Option<String>>>::new();
            for (_, copies) in self.by_partition() {
                for NodeCopy { report, .. } in copies {
                    let peers = (report.membership.peers.iter())
                        .filter(|peer| is_wanted(report, &peer.name))
                        .map(|peer| (peer.address.as_str(), Some(&peer.name)));
                    let all = peers.chain(report.source().map(|address| (address, None)));
                    for (address, name) in all.filter(|(at, _)| !self.asked.contains(*at)) {
                        let names = found.entry(address.to_owned()).or_default();
                        names.insert(name.cloned());
                    }
                }
            }
            let room = MAX_ADDRESSES.saturating_sub(self.asked.len());
            let addresses = Vec::from_iter(found.keys().take(room).map(|at| Some(at.as_str())));
            if addresses.is_empty() {
                return;
            }
            let answers = self.transport.reports(&addresses, &self.partitions).await;
            for ((address, names), answer) in found.iter().zip(answers) {
                self.asked.insert(address.clone());
                let is_expected = |answer: &NodeReports| {
                    (names.iter()).any(|name| name.as_ref().is_none_or(|name| *name == answer.name))
                };
                match answer {
                    Ok(answer) if is_expected(&answer) => {
                        self.add(Some(address), answer, false);
                    }
                    Err(refusal @ TransportError::Refused(_)) => self.refusal = Some(refusal),
                    Ok(_) | Err(TransportError::Silent(_)) => {}
                }
            }
        }
    }

    /// Asks again every address, even one that was silent.
    pub(super) async fn ask_all_again(&mut self) {
        self.refresh().await;
        for node in self.nodes.iter_mut().filter(|node| !node.is_answering) {
            node.answer.reports.clear();
        }
        let answering = self.nodes.iter().filter(|node| node.is_answering);
        self.asked = answering.flat_map(|node| node.aliases.clone()).collect();
        self.find_peers(|_, _| true).await;
    }

    /// Asks again each node that has answered. One that has restarted meanwhile no longer counts.
    pub(super) async fn refresh(&mut self) {
        self.refresh_where(|_| true).await;
    }

    /// As [`refresh`](Self::refresh), for the node indexes that `is_wanted` accepts.
    pub(super) async fn refresh_where(&mut self, is_wanted: impl Fn(usize) -> bool) {
        let indexes = (0..self.nodes.len()).filter(|&i| self.nodes[i].is_answering && is_wanted(i));
        let indexes = Vec::from_iter(indexes);
        let addresses = Vec::from_iter(indexes.iter().map(|&i| self.nodes[i].address.as_deref()));
        let answers = self.transport.reports(&addresses, &self.partitions).await;
        for (index, answer) in indexes.into_iter().zip(answers) {
            let node = &mut self.nodes[index];
            let before = node.instance();
            node.is_answering =
                answer.map(|answer| node.answer = answer).is_ok() && node.instance() == before;
        }
    }

    /// Returns the copies of each partition.
    pub(super) fn by_partition(&self) -> impl Iterator<Item = (PartitionId, Vec<NodeCopy<'_>>)> {
        (self.partitions.iter().enumerate()).map(|(position, &partition)| {
            let nodes = self.nodes.iter().enumerate();
            let answering = nodes.filter(|(_, node)| node.is_answering);
            let copies = answering.map(|(index, node)| NodeCopy {
                node: index,
                name: &node.answer.name,
                address: node.address.as_deref().or(self.transport.own_address()),
                aliases: &node.aliases,
                is_named: node.is_named,
                report: &node.answer.reports[position],
            });
            (partition, retain_relevant(copies.collect()))
        })
    }

    /// Decides for each partition. Fails if any is refused.
    pub(super) fn decide<V>(
        &self,
        mut decide: impl FnMut(PartitionId, &[NodeCopy<'_>]) -> Result<V, RoleError>,
    ) -> Result<Vec<(PartitionId, V)>, Refused> {
        let all = self.by_partition();
        Refused::gather(all.map(|(partition, copies)| (partition, decide(partition, &copies))))
    }

    /// Sends each node its steps, and stops at the first node that refuses one. A peer that has
    /// gone silent is skipped, but a named node must answer.
    pub(super) async fn apply(
        &mut self,
        planned: impl IntoIterator<Item = (PartitionId, PlannedStep)>,
    ) -> Result<(), Refused> {
        // Seals go first, in the order of node names, so that one of two concurrent commands
        // reaches every node before the other. Replicas are sealed last, since a sealed replica
        // would stop its source before the source had granted the term.
        let mut by_node = BTreeMap::<_, RoleSteps>::new();
        for (partition, planned) in planned {
            let (node, expected, step) = (planned.node, planned.expected, planned.step);
            let order = (
                !matches!(step, RoleStep::Seal(_) | RoleStep::Overrule),
                matches!(step, RoleStep::Seal(_)) && expected.follows(),
                self.nodes[node].answer.name.clone(),
            );
            let steps = by_node.entry((order, node)).or_default();
            steps.push((partition, expected, step));
        }
        for ((_, index), steps) in by_node {
            let partitions = Vec::from_iter(steps.iter().map(|(partition, ..)| *partition));
            let node = &mut self.nodes[index];
            match self.transport.apply(node.address.as_deref(), steps).await {
                Ok(outcomes) => drop(Refused::gather(partitions.into_iter().zip(outcomes))?),
                Err(TransportError::Silent(_)) if !node.is_named => node.is_answering = false,
                Err(failure) => return Err(Refused::new(&partitions, failure)),
            }
        }
        Ok(())
    }
}

/// Returns the copy on the node at `index`, unless that node has stopped answering.
pub(super) fn copy_on<'a>(
    copies: &[NodeCopy<'a>],
    index: usize,
) -> Result<NodeCopy<'a>, RoleError> {
    let silent = || RoleError::Node("a node has restarted, or stopped answering".to_owned());
    (copies.iter().find(|copy| copy.node == index).copied()).ok_or_else(silent)
}

/// Pairs each step of a partition with that partition.
pub(super) fn flatten<I: IntoIterator<Item = PlannedStep>>(
    decided: Vec<(PartitionId, I)>,
) -> Vec<(PartitionId, PlannedStep)> {
    let each = |(partition, steps): (_, I)| steps.into_iter().map(move |step| (partition, step));
    decided.into_iter().flat_map(each).collect()
}
