//! One coordinator for unit tests, with a registry in memory and reports that the test sets.

use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};

use super::context::Coordinator;
use super::map::{Assignment, ClusterMap, NodeId};
use super::membership::{sample_map, sample_nodes};
use super::registry::{Registry, RegistryError, Snapshot};
use crate::change::PartitionId;
use crate::cluster::commands::{NodeReports, RoleSteps, Transport, TransportError};
use crate::cluster::{BranchOrigin, Report, Role, RoleError, RoleStep};
use crate::sync::{Arc, Mutex};

/// The term of [`steady_map`] and of [`copy`].
pub(super) const TERM: u64 = 2;

/// Returns a map of five nodes and one partition, which is active on node 0 and copied to 1 and 2.
pub(super) fn steady_map() -> ClusterMap {
    let mut map = sample_map(1, 5, 3);
    map.assignments[0] = Assignment {
        is_vacant: false,
        chain: vec![0, 1, 2],
        target: vec![0, 1, 2],
        ..Assignment::vacant(TERM, 0)
    };
    map
}

/// Returns [`steady_map`] in its next term, with no copy appointed.
pub(super) fn vacant_map() -> ClusterMap {
    let mut map = steady_map();
    map.assignments[0].vacate();
    map
}

/// Returns a copy that has the history of [`TERM`].
pub(super) fn copy(role: Role, high: u64) -> Report {
    let mut copy = Report::sample(role, high);
    (copy.state.term, copy.state.history_term) = (TERM, TERM);
    if role.follows() {
        copy.state.origin = BranchOrigin::Adopted;
    }
    copy
}

/// Returns a replica that has granted the term of [`vacant_map`].
pub(super) fn sealed(high: u64) -> Report {
    let mut copy = copy(Role::Replica, high);
    copy.state.term += 1;
    copy
}

/// Returns the report of a node that has never had the partition.
pub(super) fn no_copy() -> Report {
    Report::sample(Role::Replica, 0)
}

/// Runs a call on a [`Fixture`], which answers at once.
pub(super) fn finish<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("a fixture never waits"),
    }
}

pub(super) struct Fixture {
    pub(super) coordinator: Coordinator,
    own: NodeId,
    snapshot: Mutex<Arc<Snapshot>>,
    /// A node that has no report here does not answer.
    pub(super) reports: BTreeMap<NodeId, Report>,
    /// The steps that have been sent. They change no report.
    pub(super) steps: Mutex<Vec<RoleStep>>,
}

impl Fixture {
    /// Returns the coordinator of node `own`. Only the nodes of `reports` hold a lease.
    pub(super) fn new(
        map: ClusterMap,
        own: NodeId,
        reports: impl IntoIterator<Item = (NodeId, Report)>,
    ) -> Self {
        let mut reports = BTreeMap::from_iter(reports);
        for (node, report) in &mut reports {
            report.instance = map.members[node].instance;
        }
        let mut live = sample_nodes(5, map.layout);
        live.retain(|name, _| reports.keys().any(|&node| map.name(node) == name));
        Self {
            coordinator: Coordinator::new(map.name(own), &reports[&own], map.layout),
            own,
            snapshot: Mutex::new(Arc::new(Snapshot {
                map: Ok(Some(map)),
                live,
                ..Snapshot::default()
            })),
            reports,
            steps: Mutex::default(),
        }
    }

    pub(super) fn edit(&self, edit: impl FnOnce(&mut Snapshot)) {
        let mut snapshot = Snapshot::clone(&self.latest());
        edit(&mut snapshot);
        *self.snapshot.lock() = Arc::new(snapshot);
    }

    pub(super) fn assignment(&self) -> Assignment {
        let map = self.latest().map.clone().unwrap();
        map.unwrap().assignments.swap_remove(0)
    }
}

impl Registry for Fixture {
    fn latest(&self) -> Arc<Snapshot> {
        Arc::clone(&self.snapshot.lock())
    }

    async fn refresh(&self) -> Result<(), RegistryError> {
        Ok(())
    }

    async fn swap(&self, _: &Snapshot, map: &ClusterMap) -> Result<bool, RegistryError> {
        self.edit(|snapshot| snapshot.map = Ok(Some(map.clone())));
        Ok(true)
    }
}

impl Transport for Fixture {
    fn own_address(&self) -> Option<&str> {
        None
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        _: &[PartitionId],
    ) -> Vec<Result<NodeReports, TransportError>> {
        let answer = |address: &Option<&str>| {
            let node = address.map_or(self.own, |it| it["h:".len()..].parse().unwrap());
            let report = self.reports.get(&node);
            let report = report.ok_or_else(|| TransportError::Silent("no answer".to_owned()))?;
            Ok(NodeReports {
                name: format!("n{node}"),
                reports: vec![report.clone()],
            })
        };
        nodes.iter().map(answer).collect()
    }

    async fn apply(
        &self,
        _: Option<&str>,
        steps: RoleSteps,
    ) -> Result<Vec<Result<(), RoleError>>, TransportError> {
        let outcomes = vec![Ok(()); steps.len()];
        (self.steps.lock()).extend(steps.into_iter().map(|(.., step)| step));
        Ok(outcomes)
    }

    async fn take_over(&self, _: &[PartitionId]) -> Option<String> {
        unreachable!("no unit test moves a partition")
    }
}
