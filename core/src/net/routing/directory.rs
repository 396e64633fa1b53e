//! The nodes that a `Locator` knows, and the routes that follow from their answers. It does no I/O.
//!
//! A coordinator's newest map decides, whichever node has it. In a manual cluster the active copy of
//! the highest term does. A node's last answer counts while it is down, or a client would go back
//! to a copy that this node has replaced.

use std::collections::BTreeMap;

use super::Address;
use super::survey::{ActiveCopy, Identity, MAX_NODES, Map, Survey};
use crate::change::PartitionId;
use crate::net::error::Error;
use crate::sync::Arc;

#[derive(Default, PartialEq, Eq)]
pub(super) struct Routes {
    active: Vec<Option<Address>>,
    /// The nodes whose last survey succeeded.
    pub(super) up: Vec<Address>,
}

impl Routes {
    pub(super) fn node_of(&self, partition: PartitionId) -> Option<&Address> {
        self.active.get(usize::from(partition))?.as_ref()
    }

    /// Whether `partition` is known to be active on a node other than `address`.
    pub(super) fn has_left(&self, partition: PartitionId, address: &Address) -> bool {
        self.node_of(partition).is_some_and(|node| node != address)
    }

    pub(super) fn has_any_on(&self, address: &Address) -> bool {
        self.active.iter().flatten().any(|node| node == address)
    }
}

struct KnownNode {
    address: Address,
    is_given: bool,
    /// This is `None` until its first survey has succeeded or failed.
    is_up: Option<bool>,
    name: String,
    copies: Vec<ActiveCopy>,
}

#[derive(Default)]
pub(super) struct Directory {
    nodes: Vec<KnownNode>,
    pub(super) identity: Option<Identity>,
    /// The newest map, and the nodes that came with it.
    map: Option<(Map, Vec<Address>)>,
}

impl Directory {
    pub(super) fn add(&mut self, address: &Address, is_given: bool) {
        if self.nodes.len() < MAX_NODES && self.node(address).is_none() {
            self.nodes.push(KnownNode {
                address: Arc::clone(address),
                is_given,
                is_up: None,
                name: String::new(),
                copies: Vec::new(),
            });
        }
    }

    fn node(&self, address: &Address) -> Option<&KnownNode> {
        self.nodes.iter().find(|node| node.address == *address)
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.nodes.iter().map(|node| &node.address)
    }

    pub(super) fn is_given(&self, address: &Address) -> bool {
        self.node(address).is_some_and(|node| node.is_given)
    }

    /// Takes a node's answer. Returns its failure, or why it does not belong here.
    pub(super) fn record(
        &mut self,
        address: &Address,
        answer: Result<Survey, Error>,
    ) -> Result<(), Error> {
        let Some(node) = self.nodes.iter_mut().find(|node| node.address == *address) else {
            return Ok(());
        };
        node.is_up = Some(false);
        let survey = answer?;
        let identity = self.identity.get_or_insert_with(|| survey.identity.clone());
        identity.check(address, &survey.identity)?;
        (node.is_up, node.name, node.copies) = (Some(true), survey.name, survey.copies);
        if let Some(map) = survey.map {
            if (self.map.as_ref()).is_some_and(|(known, _)| known.revision >= map.revision) {
                return Ok(());
            }
            (self.nodes).retain(|node| node.is_given || survey.listed.contains(&node.address));
            self.map = Some((map, survey.listed.clone()));
        }
        (survey.listed.iter()).for_each(|address| self.add(address, false));
        Ok(())
    }

    /// Whether the nodes that have yet to answer are not worth waiting for. A node that is cut off
    /// has a stale map, so one answer is not enough.
    pub(super) fn has_heard_enough(&self) -> bool {
        let is_up =
            |address: &&Address| self.node(address).is_some_and(|it| it.is_up == Some(true));
        let is_majority = |listed: &[_]| 2 * listed.iter().filter(is_up).count() > listed.len();
        self.nodes.iter().all(|node| node.is_up.is_some())
            || (self.map.as_ref())
                .is_some_and(|(_, listed)| listed.len() > 1 && is_majority(listed))
    }

    /// Fails if two nodes of a manual cluster have different active copies, and neither has replaced
    /// the other. To choose one would hide the documents of the other.
    pub(super) fn check_one_history(&self) -> Result<(), Error> {
        let best = self.best_copies(self.nodes.iter());
        for node in &self.nodes {
            for copy in node.copies.iter().filter(|copy| copy.branch.is_some()) {
                let id = copy.partition;
                if let Some((other, best)) = best.get(&id)
                    && (best.term == copy.term && best.branch != copy.branch)
                {
                    return Err(Error::DifferentClusters(format!(
                        "partition {id} is active on both {other} and {}, with different histories",
                        node.address
                    )));
                }
            }
        }
        Ok(())
    }

    fn best_copies<'a>(
        &self,
        nodes: impl Iterator<Item = &'a KnownNode>,
    ) -> BTreeMap<PartitionId, (&'a Address, &'a ActiveCopy)> {
        // A new node is active until the first move to it, and has nothing.
        let rank = |copy: &ActiveCopy| (copy.term, copy.branch.is_some());
        let mut best = BTreeMap::new();
        for node in nodes {
            for copy in &node.copies {
                let known = best.entry(copy.partition).or_insert((&node.address, copy));
                if rank(copy) > rank(known.1) {
                    *known = (&node.address, copy);
                }
            }
        }
        best
    }

    /// Whether `node` is another address of a node that is up. A node lets only one connection hold
    /// a subscriber's name, so all of a node's partitions must have the same route.
    fn is_duplicate(&self, node: &KnownNode) -> bool {
        let is_same = |other: &&KnownNode| other.is_up == Some(true) && other.name == node.name;
        (self.nodes.iter().find(is_same)).is_some_and(|first| first.address != node.address)
    }

    pub(super) fn routes(&self) -> Routes {
        let active = match &self.map {
            Some((map, _)) => map.active.clone(),
            None => {
                let best = self.best_copies(self.nodes.iter().filter(|it| !self.is_duplicate(it)));
                let count = self.identity.as_ref().map_or(0, |identity| identity.count);
                Vec::from_iter((0..count).map(|id| Some(Arc::clone(best.get(&id)?.0))))
            }
        };
        let up = self.nodes.iter().filter(|node| node.is_up == Some(true));
        Routes {
            active,
            up: up.map(|node| Arc::clone(&node.address)).collect(),
        }
    }
}
