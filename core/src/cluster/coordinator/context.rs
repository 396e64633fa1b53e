//! The [`Coordinator`], and what its duties share: a checked view of the map, a way to change the
//! map, and ways to read reports and to apply steps.

use std::collections::BTreeMap;

use super::error::{RequestError, Standby};
use super::map::{Assignment, ClusterMap, Layout, NodeId};
use super::membership::{LiveNodes, check_layouts, first_map};
use super::problem::ClusterProblem;
use super::registry::{Registration, Registry, Snapshot};
use crate::change::{PartitionId, Seqno};
use crate::cluster::commands::{NodeReports, Refused, RoleSteps, Transport, TransportError};
use crate::cluster::{Peer, Report};
use crate::sync::{Arc, Mutex};

/// How often a change to the map is tried, while other nodes keep changing it first.
const MAX_SWAPS: usize = 256;

/// A [`Transport`] that can also hand partitions over.
pub trait HandOver: Transport {
    /// Keeps this node's clients from some partitions, until it is dropped.
    type Pause;

    /// Lets the clients' writes to `partitions` finish, and pauses new ones. Then it permits `to` to
    /// take each partition over from the term given, and has it do so. Returns the reports that `to`
    /// then has of them.
    fn hand_over(
        &self,
        partitions: &[(PartitionId, u64)],
        to: &Peer,
    ) -> impl Future<Output = (Result<NodeReports, TransportError>, Self::Pause)>;
}

/// What is left after one step of a duty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// There is nothing to do.
    Settled,
    /// Something has changed, and the next step can follow at once.
    Advanced,
    /// The duty waits for a copy or a node, which gives no notice.
    Waiting,
}

impl Progress {
    pub(super) fn of(has_advanced: bool, is_waiting: bool) -> Self {
        match (has_advanced, is_waiting) {
            (true, _) => Self::Advanced,
            (_, true) => Self::Waiting,
            _ => Self::Settled,
        }
    }
}

/// One node's part in running a cluster. A restart of the node needs a new one.
#[derive(Debug)]
pub struct Coordinator {
    pub(super) name: String,
    pub(super) instance: u64,
    pub(super) layout: Layout,
    pub(super) memory: Mutex<Memory>,
}

/// What the duties remember between their steps. None of it is saved.
#[derive(Debug, Default)]
pub(super) struct Memory {
    /// The id and the highest version of the map that has been seen.
    newest: (u64, u64),
    /// The id of a map that has been found older than this node's knowledge or data.
    pub(super) outdated: Option<u64>,
    /// This node's lease when [`Duty::Conform`](super::Duty::Conform) last made sure that no local
    /// copy is active unless the map allows it.
    pub(super) conformed_under: Option<u64>,
    /// For a change of chain, the seqno that the new chain must have, and the assignment then.
    pub(super) marks: BTreeMap<PartitionId, (Assignment, Seqno)>,
    /// The partitions, with their terms, to which a topology has been sent with no answer yet.
    pub(super) unanswered: Vec<(PartitionId, u64)>,
    /// For each partition, the last term that this node has won with a copy on which named
    /// subscribers may resume.
    pub(super) keeps_names: BTreeMap<PartitionId, u64>,
    /// The high seqno that each partition with a change due had, the last time that it was looked at.
    pub(super) highs: BTreeMap<PartitionId, Seqno>,
    /// Why the node took no part when it last looked, so that each reason is logged once.
    pub(super) standby: Option<Standby>,
    /// Whether this process has been a member of a cluster.
    was_member: bool,
    /// Whether all of this node's replicas have caught up since it started.
    pub(super) has_caught_up: bool,
    /// For a vacant partition, the term of its last election, and why that appointed no copy.
    pub(super) awaited: BTreeMap<PartitionId, (u64, ClusterProblem)>,
}

/// A snapshot of the registry that has a map, in which this process is a live member.
pub(super) struct MapView {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) own: NodeId,
}

impl MapView {
    pub(super) fn map(&self) -> &ClusterMap {
        let map = self.snapshot.map.as_ref().ok().and_then(Option::as_ref);
        map.expect("a view has a map")
    }

    pub(super) fn assignment(&self, partition: PartitionId) -> &Assignment {
        &self.map().assignments[usize::from(partition)]
    }

    pub(super) fn live(&self, node: NodeId) -> Option<&Registration> {
        self.map().registration(node, &self.snapshot.live)
    }

    pub(super) fn address(&self, node: NodeId) -> &str {
        &self.map().members[&node].address
    }

    pub(super) fn partitions(&self, is_wanted: impl Fn(&Assignment) -> bool) -> Vec<PartitionId> {
        let all = (0..).zip(&self.map().assignments);
        (all.filter(|(_, it)| is_wanted(it)).map(|(id, _)| id)).collect()
    }

    /// Asks each live node, all at once, for its reports on the partitions that are paired with it.
    pub(super) async fn reports(
        &self,
        transport: &impl Transport,
        wanted: impl IntoIterator<Item = (PartitionId, NodeId)>,
    ) -> BTreeMap<(PartitionId, NodeId), Report> {
        let live = wanted
            .into_iter()
            .filter(|&(_, it)| self.live(it).is_some());
        let (mut partitions, mut nodes): (Vec<_>, Vec<_>) = live.unzip();
        partitions.dedup();
        nodes.sort_unstable();
        nodes.dedup();
        let address = |&node: &NodeId| (node != self.own).then(|| self.address(node));
        let addresses = Vec::from_iter(nodes.iter().map(address));
        let answers = transport.reports(&addresses, &partitions).await;
        let mut found = BTreeMap::new();
        for (node, answer) in nodes.into_iter().zip(answers) {
            let reports = answer.map(|answer| answer.reports).unwrap_or_default();
            // Another process may have the address by now.
            let instance = self.map().members[&node].instance;
            let reports = partitions.iter().zip(reports);
            let reports = reports.filter(|(_, report)| report.instance == instance);
            found.extend(reports.map(|(&partition, report)| ((partition, node), report)));
        }
        found
    }
}

pub(super) async fn own_reports(
    transport: &impl Transport,
    partitions: &[PartitionId],
) -> Result<Vec<(PartitionId, Report)>, RequestError> {
    let answer = transport.reports(&[None], partitions).await.swap_remove(0);
    let answer = answer.map_err(|cause| Refused::new(partitions, cause))?;
    Ok(partitions.iter().copied().zip(answer.reports).collect())
}

/// Has the node at `address` apply `steps`. Returns the partitions for which it has.
pub(super) async fn apply(
    transport: &impl Transport,
    address: Option<&str>,
    steps: RoleSteps,
) -> Vec<PartitionId> {
    if steps.is_empty() {
        return Vec::new();
    }
    let partitions = Vec::from_iter(steps.iter().map(|(partition, ..)| *partition));
    let outcomes = transport.apply(address, steps).await.unwrap_or_default();
    let applied = partitions.into_iter().zip(outcomes);
    (applied.filter_map(|(partition, outcome)| outcome.ok().map(|()| partition))).collect()
}

impl Coordinator {
    /// `report` is any of the node's own, which identifies its process.
    pub fn new(name: &str, report: &Report, layout: Layout) -> Self {
        Self {
            name: name.to_owned(),
            instance: report.instance,
            layout,
            memory: Mutex::default(),
        }
    }

    /// Returns what the node registers. `has_data` must be from reports that were read just now.
    pub fn registration(
        &self,
        lease: u64,
        (address, http_port): (&str, u16),
        has_data: bool,
    ) -> Registration {
        Registration {
            lease,
            address: address.to_owned(),
            http_port,
            instance: self.instance,
            layout: self.layout,
            // If the map is lost, an empty member must not start a new cluster before the others are back.
            has_data: has_data || self.memory.lock().was_member,
            is_stopping: false,
        }
    }

    /// Checks at a start that waiting could let the node join the cluster in `snapshot`.
    ///
    /// # Errors
    ///
    /// If the node has another layout, or has data and is not a member.
    pub fn check_may_join(&self, snapshot: &Snapshot, has_data: bool) -> Result<(), Standby> {
        match snapshot.map.as_ref() {
            Err(cause) => Err(Standby::Unreadable(cause.clone())),
            Ok(Some(map)) => map.check_node(&self.name, self.layout, has_data),
            Ok(None) => {
                let others = snapshot.live.iter().filter(|(name, _)| **name != self.name);
                check_layouts(self.layout, others.map(|(_, node)| node))
            }
        }
    }

    /// Whether the node may serve documents, for as long as `lease` lasts. It may have been replaced
    /// while it had none, so it must have compared its copies with a map that has that lease.
    pub fn may_serve(&self, lease: u64) -> bool {
        self.memory.lock().conformed_under == Some(lease)
    }

    /// Returns an id that no earlier map has had. A new etcd repeats revisions, but not leases.
    pub(super) fn new_map_id(&self, snapshot: &Snapshot) -> u64 {
        let lease = snapshot.live.get(&self.name).map_or(0, |own| own.lease);
        (self.instance ^ lease.rotate_left(32)).wrapping_add(snapshot.revision)
    }

    pub(super) fn check_registered(&self, snapshot: &Snapshot) -> Result<(), Standby> {
        match snapshot.live.get(&self.name) {
            None => Err(Standby::NoLease),
            Some(other) if other.instance != self.instance => Err(Standby::NameTaken),
            Some(_) => Ok(()),
        }
    }

    /// Returns the map, if this node may change it. It need not be a member yet.
    fn checked_map<'a>(&self, snapshot: &'a Snapshot) -> Result<&'a ClusterMap, Standby> {
        if self.is_outdated(snapshot) {
            return Err(Standby::Outdated);
        }
        self.check_registered(snapshot)?;
        let map = snapshot.map.as_ref();
        let Some(map) = map.map_err(|cause| Standby::Unreadable(cause.clone()))? else {
            return Err(
                (first_map(0, self.layout, &snapshot.live).err()).unwrap_or(Standby::Joining)
            );
        };
        map.check_node(&self.name, self.layout, snapshot.live[&self.name].has_data)?;
        Ok(map)
    }

    /// Whether the node can take no part under this map. It should then give up its lease, so that
    /// no election waits for it.
    pub fn is_outdated(&self, snapshot: &Snapshot) -> bool {
        (snapshot.map.iter().flatten()).any(|map| self.memory.lock().outdated == Some(map.id))
    }

    /// Returns the latest snapshot, and notes if its map has gone back, as after a restore of etcd.
    fn latest(&self, registry: &impl Registry) -> Arc<Snapshot> {
        // The lock comes first, so that two duties cannot note their snapshots out of order.
        let mut memory = self.memory.lock();
        let snapshot = registry.latest();
        if let Ok(Some(map)) = &snapshot.map {
            match memory.newest {
                (id, version) if id == map.id && version > map.version => {
                    memory.outdated = Some(id)
                }
                _ => memory.newest = (map.id, map.version),
            }
        }
        snapshot
    }

    pub(super) fn view(&self, registry: &impl Registry) -> Result<MapView, Standby> {
        let snapshot = self.latest(registry);
        let map = self.checked_map(&snapshot)?;
        let own = map.find(&self.name);
        let own = own.filter(|own| map.members[own].instance == self.instance);
        let own = own.ok_or(Standby::Joining)?;
        self.memory.lock().was_member = true;
        Ok(MapView { snapshot, own })
    }

    /// Edits the map until a swap succeeds, or the edit changes nothing. The members are first made
    /// to agree with the leases. Returns whether it has swapped.
    pub(super) async fn update(
        &self,
        registry: &impl Registry,
        edit: impl Fn(&mut ClusterMap, &LiveNodes) -> Result<(), RequestError>,
    ) -> Result<bool, RequestError> {
        for _ in 0..MAX_SWAPS {
            let snapshot = self.latest(registry);
            let old = self.checked_map(&snapshot)?;
            let mut map = old.clone();
            map.update_members(&snapshot.live);
            edit(&mut map, &snapshot.live)?;
            if map == *old {
                return Ok(false);
            }
            map.version = map.version.saturating_add(1);
            if registry.swap(&snapshot, &map).await? {
                return Ok(true);
            }
        }
        Err(RequestError::Contended)
    }

    /// Replaces each assignment that is still as in `view`. Returns whether the map has changed.
    pub(super) async fn replace(
        &self,
        registry: &impl Registry,
        view: &MapView,
        changes: Vec<(PartitionId, Assignment)>,
    ) -> Result<bool, RequestError> {
        if changes.is_empty() {
            return Ok(false);
        }
        let edit = |map: &mut ClusterMap, _: &LiveNodes| {
            for (partition, new) in changes.iter().filter(|_| map.id == view.map().id) {
                let current = &map.assignments[usize::from(*partition)];
                // What was learnt of a copy may no longer hold if its node has restarted since.
                let is_same_process = |node| {
                    let instance = |map: &ClusterMap| Some(map.members.get(node)?.instance);
                    instance(map) == instance(view.map())
                };
                if current == view.assignment(*partition) && new.chain.iter().all(is_same_process) {
                    map.assignments[usize::from(*partition)] = new.clone();
                }
            }
            Ok(())
        };
        self.update(registry, edit).await
    }
}
