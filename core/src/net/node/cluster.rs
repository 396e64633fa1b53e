//! Runs a node's coordinator on etcd: the tasks that keep its lease and its map current, a task for
//! each duty, and the handover before a stop.

use std::collections::BTreeMap;
use std::future::pending;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::health::Health;
use crate::change::PartitionId;
use crate::cluster::commands::{NodeReports, RoleSteps, Transport, TransportError};
use crate::cluster::coordinator::{
    Coordinator, Duty, HandOver, Layout, MemberState, Progress, Registry, RequestError, Snapshot,
    Standby,
};
use crate::cluster::{Peer, Report, RoleError, Severity};
use crate::dcp::SetupError;
use crate::net::coordinated::{
    ClusterReply, ClusterRequest, ClusterStatus, Coordinated, Gate, Pause,
};
use crate::net::error::{Error, list};
use crate::net::etcd::{EtcdConfig, EtcdRegistry, NodeLease};
use crate::net::follower::Follower;
use crate::net::protocol::{PEER_TIMEOUT, to_json};
use crate::partition::PartitionTable;
use crate::store_api::with_causes;
use crate::sync::Arc;

/// How soon a duty that waits for another node looks again. The delay doubles up to the longest,
/// which is also how often a settled duty looks at the local copies.
const SHORTEST_DELAY: Duration = Duration::from_millis(5);
const LONGEST_DELAY: Duration = Duration::from_secs(1);
/// How often `Duty::Rejoin` runs. It does not run at each change of the map, since a replica then
/// lacks its stream for a moment, and mostly gets it back by itself.
const REJOIN_INTERVAL: Duration = Duration::from_millis(300);
/// How long a handover waits for the requests under way, and then for its destination.
const REQUESTS_LIMIT: Duration = Duration::from_secs(2);
const TAKEOVER_LIMIT: Duration = Duration::from_secs(5);
/// A node that is stopping gives up once it has handed nothing over for this long.
const STOP_STALL_LIMIT: Duration = Duration::from_secs(10);
/// After its handover, a stopping node stays up to refuse requests, so that clients find the new
/// nodes. It goes once no request has come for `QUIET_TIME`, or after `QUIET_LIMIT`.
const QUIET_TIME: Duration = Duration::from_millis(300);
const QUIET_LIMIT: Duration = Duration::from_secs(3);

pub(super) struct ClusterMember {
    config: EtcdConfig,
    follower: Follower,
    address: String,
    http_port: u16,
    coordinator: Coordinator,
    registry: EtcdRegistry,
    lease: NodeLease,
    gate: Arc<Gate>,
}

impl ClusterMember {
    /// Fails at once for what waiting cannot put right. The node starts even if etcd is down.
    pub(super) async fn new(
        config: EtcdConfig,
        follower: Follower,
        http_port: Option<u16>,
    ) -> Result<Arc<Self>, Error> {
        let reason =
            "a node on etcd needs an address that the others can reach, and 0.0.0.0 is none";
        let address = follower.own_address().ok_or(SetupError::Config(reason))?;
        let (table, name) = (follower.transport().table, follower.transport().name);
        let layout = Layout {
            partitions: table.count(),
            rule: table.partitioner().rule.to_code(),
            copies: config.copies,
        };
        let member = Self {
            coordinator: Coordinator::new(name, &Report::read(table, 0), layout),
            registry: EtcdRegistry::new(&config)?,
            lease: NodeLease::new(&config),
            gate: Gate::new(table.count()),
            follower: follower.clone(),
            address: address.to_owned(),
            http_port: http_port.unwrap_or(0),
            config,
        };
        match member.registry.read().await {
            Err(cause) if cause.is_refusal => return Err(cause.into()),
            _ => {}
        }
        let checked = member
            .coordinator
            .check_may_join(&member.registry.latest(), member.has_data());
        checked.map_err(|why| Error::Cluster(why.to_string()))?;
        table.set_coordinated();
        Ok(Arc::new(member))
    }

    fn table(&self) -> &PartitionTable {
        self.follower.transport().table
    }

    fn copies(&self) -> impl Iterator<Item = Report> {
        (0..self.table().count()).map(|partition| Report::read(self.table(), partition))
    }

    fn has_data(&self) -> bool {
        self.copies().any(|copy| copy.has_data())
    }

    /// Starts the tasks. They end when the engine closes, so that the lease does too.
    pub(super) fn spawn(self: &Arc<Self>, tasks: &mut JoinSet<()>) {
        let member = Arc::clone(self);
        tasks.spawn(async move {
            let (registry, name) = (&member.registry, member.follower.transport().name);
            let describe = |lease| {
                (member.coordinator).registration(
                    lease,
                    (&member.address, member.http_port),
                    member.has_data(),
                )
            };
            let closed = async {
                while !member.table().is_closed() {
                    tokio::time::sleep(LONGEST_DELAY).await;
                }
            };
            tokio::select! {
                () = member.lease.renew(registry, || !member.coordinator.is_outdated(&registry.latest())) => {}
                () = member.lease.register(registry, name, describe) => {}
                () = registry.watch() => {}
                () = member.reserve_names() => {}
                () = member.log_lost_nodes() => {}
                () = closed => {}
            }
        });
        for duty in Duty::ALL {
            tasks.spawn(Arc::clone(self).keep_doing(duty));
        }
    }

    /// Keeps a process that has lost its name to another from acknowledging writes under it.
    async fn reserve_names(&self) {
        let mut snapshots = self.registry.subscribe();
        loop {
            let snapshot = Arc::clone(&snapshots.borrow_and_update());
            let members = (snapshot.map.iter().flatten()).flat_map(|map| map.members.values());
            let owners = members.map(|member| (member.name.clone(), member.instance));
            self.table().names.set_owners(owners.collect());
            let _ = snapshots.changed().await;
        }
    }

    async fn log_lost_nodes(&self) {
        let (mut snapshots, mut before) = (self.registry.subscribe(), self.registry.latest());
        loop {
            let _ = snapshots.changed().await;
            let now = Arc::clone(&snapshots.borrow_and_update());
            for (node, registration) in &before.live {
                if !registration.is_stopping && !now.live.contains_key(node) {
                    tracing::warn!(
                        ?node,
                        "a node's lease has ended, so its partitions fail over"
                    );
                }
            }
            before = now;
        }
    }

    async fn keep_doing(self: Arc<Self>, duty: Duty) {
        let (mut snapshots, mut delay) = (self.registry.subscribe(), SHORTEST_DELAY);
        while !self.table().is_closed() {
            let before = Arc::clone(&snapshots.borrow_and_update());
            // These two may be waiting for a node that has frozen, until its lease ends.
            let has_lost_a_node = async {
                let is_lost =
                    |now: &Arc<Snapshot>| before.live.keys().any(|it| !now.live.contains_key(it));
                match duty {
                    Duty::Elect | Duty::Rejoin => {
                        drop(self.registry.subscribe().wait_for(is_lost).await)
                    }
                    Duty::Conform | Duty::Lead => pending().await,
                }
            };
            let progress = tokio::select! {
                progress = self.coordinator.run(duty, &*self, &self.registry) => progress,
                () = has_lost_a_node => Progress::Advanced,
            };
            let wait = match progress {
                _ if duty == Duty::Rejoin => {
                    tokio::time::sleep(REJOIN_INTERVAL).await;
                    continue;
                }
                Progress::Advanced => Duration::ZERO,
                Progress::Waiting => delay,
                Progress::Settled => LONGEST_DELAY,
            };
            let is_unchanged = wait.is_zero()
                || tokio::time::timeout(wait, snapshots.changed())
                    .await
                    .is_err();
            delay = match is_unchanged && progress == Progress::Waiting {
                true => LONGEST_DELAY.min(2 * delay),
                false => SHORTEST_DELAY,
            };
        }
    }

    /// Waits until the partitions that another node can take have been handed over.
    pub(super) async fn hand_over_all(&self) {
        let (mut snapshots, name) = (self.registry.subscribe(), self.follower.transport().name);
        let appointments = |snapshot: &Snapshot| {
            let map = snapshot.map.as_ref().ok()?.as_ref()?;
            let own = map.find(name)?;
            Some(
                map.assignments
                    .iter()
                    .filter(|it| it.depends_on(own))
                    .count(),
            )
        };
        self.lease.announce_stop();
        let (mut fewest, mut deadline) = (usize::MAX, Instant::now());
        while self.lease.current().is_some() && !self.coordinator.has_handed_over(&self.registry) {
            let left = appointments(&self.registry.latest()).unwrap_or(0);
            if left < fewest {
                (fewest, deadline) = (left, Instant::now() + STOP_STALL_LIMIT);
            }
            let changed = async {
                tokio::select! {
                    _ = snapshots.changed() => {}
                    () = self.lease.until_lapsed() => {}
                }
            };
            if tokio::time::timeout_at(deadline, changed).await.is_err() {
                tracing::warn!(
                    left,
                    "some partitions could not be handed over, and will fail over"
                );
                break;
            }
        }
        self.gate.wait_until_quiet(QUIET_TIME, QUIET_LIMIT).await;
    }

    /// Gives up the lease. The tasks must have ended.
    pub(super) async fn leave(&self) {
        self.lease.revoke(&self.registry).await;
    }

    pub(super) fn health(&self) -> Health {
        let mut health = Health::default();
        let problems = self
            .coordinator
            .problems(&self.registry, &Vec::from_iter(self.copies()));
        match problems.and_then(|it| self.lease.current().map(|_| it).ok_or(Standby::NoLease)) {
            Err(why) => health.add(why.severity(), why.to_string()),
            Ok(problems) => {
                let mut partitions = BTreeMap::<_, Vec<_>>::new();
                for (partition, problem) in problems {
                    partitions.entry(problem).or_default().push(partition);
                }
                for (problem, ids) in partitions {
                    health.add(problem.severity(), format!("{}: {problem}", list(&ids)));
                }
                if !self.may_serve() {
                    health.add(Severity::Incomplete, Standby::Joining.to_string());
                }
                let snapshot = self.registry.latest();
                for member in (snapshot.map.iter().flatten()).flat_map(|map| map.members.values()) {
                    if member.state == MemberState::Retired
                        && snapshot.live.contains_key(&member.name)
                    {
                        let advice = RequestError::Retired(member.name.clone());
                        health.add(Severity::Degraded, advice.to_string());
                    }
                }
                // The follower's problems give advice for a manual cluster, which would contradict
                // the coordinator's advice for a partition that is failing.
                if health.severity < Some(Severity::Failing) {
                    health.add_links(&self.follower);
                }
            }
        }
        if let Some(problem) = self.lease.problem() {
            health.add(Severity::Degraded, problem);
        } else if let Some(problem) = self.registry.swap_problem() {
            // With nothing else wrong, the change is no longer needed.
            let severity = health.severity.map(|_| Severity::Failing);
            severity.inspect(|&severity| health.add(severity, problem));
        }
        health
    }

    async fn answer(&self, request: ClusterRequest) -> Result<Vec<u8>, RequestError> {
        let (coordinator, registry) = (&self.coordinator, &self.registry);
        Ok(match request {
            ClusterRequest::Status => {
                let cluster = (self.name(), self.config.copies);
                to_json(&ClusterStatus::new(
                    cluster,
                    &registry.latest(),
                    self.health().problems,
                ))
            }
            ClusterRequest::SetState { name, state } => {
                to_json(&coordinator.set_member_state(registry, &name, state).await?)
            }
            ClusterRequest::Adopt { accepts_loss } => {
                to_json(&coordinator.adopt(self, registry, accepts_loss).await?)
            }
            ClusterRequest::AcceptLoss { partitions } => {
                to_json(&coordinator.accept_loss(self, registry, &partitions).await?)
            }
        })
    }
}

impl Coordinated for ClusterMember {
    fn name(&self) -> &str {
        &self.config.cluster
    }

    fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    fn may_serve(&self) -> bool {
        (self.lease.current()).is_some_and(|lease| self.coordinator.may_serve(lease))
    }

    fn snapshot(&self) -> Arc<Snapshot> {
        self.registry.latest()
    }

    fn run(&self, request: ClusterRequest) -> ClusterReply<'_> {
        Box::pin(self.answer(request))
    }
}

impl Transport for ClusterMember {
    fn own_address(&self) -> Option<&str> {
        Some(&self.address)
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> Vec<Result<NodeReports, TransportError>> {
        self.follower.transport().reports(nodes, partitions).await
    }

    async fn apply(
        &self,
        node: Option<&str>,
        steps: RoleSteps,
    ) -> Result<Vec<Result<(), RoleError>>, TransportError> {
        let transport = self.follower.transport();
        let Some(address) = node else {
            return transport.apply(None, steps).await;
        };
        // A node whose disk hangs still sends heartbeats.
        let applied = tokio::time::timeout(PEER_TIMEOUT, transport.apply(node, steps)).await;
        applied.unwrap_or_else(|_| Err(TransportError::Silent(format!("{address} is too slow"))))
    }

    async fn take_over(&self, partitions: &[PartitionId]) -> Option<String> {
        self.follower.transport().take_over(partitions).await
    }
}

impl HandOver for ClusterMember {
    type Pause = Option<Pause>;

    async fn hand_over(
        &self,
        partitions: &[(PartitionId, u64)],
        to: &Peer,
    ) -> (Result<NodeReports, TransportError>, Self::Pause) {
        let (ids, mut pause) = (Vec::from_iter(partitions.iter().map(|&(id, _)| id)), None);
        let moved = async {
            let mut destination = self.follower.transport().connect(&to.address).await?;
            pause = Some(
                self.gate
                    .pause(ids.iter().copied().collect(), REQUESTS_LIMIT)
                    .await,
            );
            for &(partition, term) in partitions {
                (self.table().replication(partition)).permit_takeover(term, &to.name);
            }
            let taken = tokio::time::timeout(TAKEOVER_LIMIT, destination.receive(&ids));
            taken.await.map_err(|_| Error::Timeout(TAKEOVER_LIMIT))?
        };
        let moved = moved.await.map_err(|cause| {
            let cause = with_causes(&cause);
            tracing::warn!(to = ?to.name, ?cause, "a handover has failed");
            TransportError::Silent(cause)
        });
        (moved, pause)
    }
}
