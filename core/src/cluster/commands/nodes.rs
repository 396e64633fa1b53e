//! The nodes that a command has heard from: finding them, asking again, and giving them steps.

use std::collections::{BTreeMap, BTreeSet};

use super::transport::{Answer, Failure, Refused, Steps, Transport};
use crate::change::PartitionId;
pub(super) use crate::cluster::survey::OWN;
use crate::cluster::survey::{Copy, Planned, relevant};
use crate::cluster::{Report, RoleError, Step};

/// No command asks more addresses than this, whatever the peers say.
const MAX_ADDRESSES: usize = 64;

struct Node {
    /// `None` for the node that runs the command.
    address: Option<String>,
    aliases: Vec<String>,
    is_named: bool,
    /// False once it has failed to answer, or has restarted.
    is_heard: bool,
    answer: Answer,
}

impl Node {
    fn instance(&self) -> Option<u64> {
        self.answer.reports.first().map(|report| report.instance)
    }
}

pub(super) struct Nodes<'a, T> {
    transport: &'a T,
    partitions: &'a [PartitionId],
    nodes: Vec<Node>,
    asked: BTreeSet<String>,
    /// A peer that runs, but would not report.
    pub(super) refusal: Option<Failure>,
}

impl<'a, T: Transport> Nodes<'a, T> {
    /// Asks the node that runs the command. `partitions` must not be empty.
    pub(super) async fn own(
        transport: &'a T,
        partitions: &'a [PartitionId],
    ) -> Result<Self, Refused> {
        let mut nodes = Self {
            transport,
            partitions,
            nodes: Vec::new(),
            asked: BTreeSet::new(),
            refusal: None,
        };
        let named = nodes.name(None).await;
        named.map_err(|cause| Refused::new(partitions, cause))?;
        Ok(nodes)
    }

    /// Asks a node that the command was given. Returns its place.
    pub(super) async fn name(&mut self, address: Option<&str>) -> Result<usize, RoleError> {
        let answer = self
            .transport
            .reports(&[address], self.partitions)
            .await
            .swap_remove(0)?;
        self.asked.extend(address.map(String::from));
        Ok(self.add(address, answer, true))
    }

    /// As [`name`](Self::name), for a node that this one is to replicate.
    pub(super) async fn name_source(&mut self, address: &str) -> Result<usize, RoleError> {
        let place = self.name(Some(address)).await?;
        match &self.nodes[place].answer.name {
            name if *name == self.nodes[OWN].answer.name => Err(RoleError::SameName(name.clone())),
            _ => Ok(place),
        }
    }

    /// One node may have several addresses.
    fn add(&mut self, address: Option<&str>, answer: Answer, is_named: bool) -> usize {
        let node = Node {
            address: address.map(String::from),
            aliases: Vec::new(),
            is_named,
            is_heard: true,
            answer,
        };
        let known = self
            .nodes
            .iter()
            .position(|it| it.instance() == node.instance());
        let place = known.unwrap_or(self.nodes.len());
        match self.nodes.get_mut(place) {
            Some(known) => known.answer = node.answer,
            None => self.nodes.push(node),
        }
        self.nodes[place].aliases.extend(address.map(String::from));
        place
    }

    /// Asks the sources and the peers of the nodes that have answered, and then theirs. It passes
    /// over a peer if `is_wanted` is false of a report that lists it, and its name.
    pub(super) async fn find_peers(&mut self, is_wanted: impl Fn(&Report, &str) -> bool) {
        loop {
            // The names that each address is known by. A source may have any name.
            let mut found = BTreeMap::<String, BTreeSet<Option<String>>>::new();
            for (_, copies) in self.by_partition() {
                for Copy { report, .. } in copies {
                    let peers = (report.membership.peers.iter())
                        .filter(|peer| is_wanted(report, &peer.name))
                        .map(|peer| (peer.address.as_str(), Some(&peer.name)));
                    let all = peers.chain(report.source().map(|address| (address, None)));
                    for (address, name) in all.filter(|(it, _)| !self.asked.contains(*it)) {
                        found
                            .entry(address.to_owned())
                            .or_default()
                            .insert(name.cloned());
                    }
                }
            }
            let room = MAX_ADDRESSES.saturating_sub(self.asked.len());
            let addresses = Vec::from_iter(found.keys().take(room).map(|it| Some(it.as_str())));
            if addresses.is_empty() {
                return;
            }
            let answers = self.transport.reports(&addresses, self.partitions).await;
            for ((address, names), answer) in found.iter().zip(answers) {
                self.asked.insert(address.clone());
                let is_expected = |answer: &Answer| {
                    (names.iter()).any(|name| name.as_ref().is_none_or(|name| *name == answer.name))
                };
                match answer {
                    Ok(answer) if is_expected(&answer) => {
                        self.add(Some(address), answer, false);
                    }
                    Err(refusal @ Failure::Refused(_)) => self.refusal = Some(refusal),
                    Ok(_) | Err(Failure::Silent(_)) => {}
                }
            }
        }
    }

    /// Asks again every address, even one that was silent.
    pub(super) async fn ask_all_again(&mut self) {
        self.refresh().await;
        self.nodes
            .iter_mut()
            .filter(|node| !node.is_heard)
            .for_each(|node| node.answer.reports.clear());
        let heard = self.nodes.iter().filter(|node| node.is_heard);
        self.asked = heard.flat_map(|node| node.aliases.clone()).collect();
        self.find_peers(|_, _| true).await;
    }

    /// Asks again each node that has answered. One that has restarted meanwhile no longer counts.
    pub(super) async fn refresh(&mut self) {
        self.refresh_where(|_| true).await;
    }

    /// As [`refresh`](Self::refresh), for the places that `is_wanted` is true of.
    pub(super) async fn refresh_where(&mut self, is_wanted: impl Fn(usize) -> bool) {
        let places = (0..self.nodes.len()).filter(|&it| self.nodes[it].is_heard && is_wanted(it));
        let places = Vec::from_iter(places);
        let addresses = Vec::from_iter(places.iter().map(|&it| self.nodes[it].address.as_deref()));
        let answers = self.transport.reports(&addresses, self.partitions).await;
        for (place, answer) in places.into_iter().zip(answers) {
            let node = &mut self.nodes[place];
            let before = node.instance();
            node.is_heard =
                answer.map(|answer| node.answer = answer).is_ok() && node.instance() == before;
        }
    }

    /// The copies of each partition.
    pub(super) fn by_partition(&self) -> impl Iterator<Item = (PartitionId, Vec<Copy<'_>>)> {
        self.partitions
            .iter()
            .enumerate()
            .map(|(index, &partition)| {
                let heard = self
                    .nodes
                    .iter()
                    .enumerate()
                    .filter(|(_, node)| node.is_heard);
                let copies = heard.map(|(place, node)| Copy {
                    node: place,
                    name: &node.answer.name,
                    address: node.address.as_deref().or(self.transport.own_address()),
                    aliases: &node.aliases,
                    is_named: node.is_named,
                    report: &node.answer.reports[index],
                });
                (partition, relevant(copies.collect()))
            })
    }

    /// Decides for each partition. Fails if any is refused.
    pub(super) fn decide<V>(
        &self,
        mut decide: impl FnMut(PartitionId, &[Copy<'_>]) -> Result<V, RoleError>,
    ) -> Result<Vec<(PartitionId, V)>, Refused> {
        let all = self.by_partition();
        Refused::gather(all.map(|(partition, copies)| (partition, decide(partition, &copies))))
    }

    /// Gives each node its steps, and stops at the first node that refuses one. A peer that has
    /// gone silent is passed over, but a node that was named must answer.
    pub(super) async fn apply(
        &mut self,
        planned: impl IntoIterator<Item = (PartitionId, Planned)>,
    ) -> Result<(), Refused> {
        // Seals go first, and in the order of the nodes' names, so that of two commands at once,
        // one gets to every node before the other. Replicas come last, since a sealed one would stop
        // its source before that had granted the term.
        let mut by_node = BTreeMap::<_, Steps>::new();
        for (
            partition,
            Planned {
                node,
                expected,
                step,
            },
        ) in planned
        {
            let order = (
                !matches!(step, Step::Seal(_) | Step::Overrule),
                matches!(step, Step::Seal(_)) && expected.follows(),
                self.nodes[node].answer.name.clone(),
            );
            by_node
                .entry((order, node))
                .or_default()
                .push((partition, expected, step));
        }
        for ((_, place), steps) in by_node {
            let partitions = Vec::from_iter(steps.iter().map(|(partition, ..)| *partition));
            let node = &mut self.nodes[place];
            match self.transport.apply(node.address.as_deref(), steps).await {
                Ok(outcomes) => drop(Refused::gather(partitions.into_iter().zip(outcomes))?),
                Err(Failure::Silent(_)) if !node.is_named => node.is_heard = false,
                Err(failure) => return Err(Refused::new(&partitions, failure)),
            }
        }
        Ok(())
    }
}

/// The copy on the node at `place`, unless that has stopped answering.
pub(super) fn copy_on<'a>(copies: &[Copy<'a>], place: usize) -> Result<Copy<'a>, RoleError> {
    let silent = || RoleError::Node("a node has restarted, or stopped answering".to_owned());
    (copies.iter().find(|copy| copy.node == place).copied()).ok_or_else(silent)
}

/// Pairs each step of a partition with that partition.
pub(super) fn flatten<I: IntoIterator<Item = Planned>>(
    decided: Vec<(PartitionId, I)>,
) -> Vec<(PartitionId, Planned)> {
    let each = |(partition, steps): (_, I)| steps.into_iter().map(move |step| (partition, step));
    decided.into_iter().flat_map(each).collect()
}
