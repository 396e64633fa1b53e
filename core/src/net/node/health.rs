//! Builds the result of `Node::health` from each partition's report, the peers' summaries and the
//! follower's problems. Partitions with the same problem share one message.

use std::collections::BTreeMap;

use crate::change::PartitionId;
use crate::cluster::{PeerSummary, Problem, Report, Severity, problem};
use crate::net::error::list;
use crate::net::follower::Follower;

/// What is wrong with a [`Node`](super::Node), or with the chains of its partitions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// How bad the worst problem is. `None` if there is none.
    pub severity: Option<Severity>,
    /// Each problem, for people. It may quote a peer's text.
    pub problems: Vec<String>,
}

impl Health {
    pub(super) fn of(follower: &Follower, summaries: &BTreeMap<PartitionId, PeerSummary>) -> Self {
        let table = follower.transport().table;
        let (mut partitions, mut absent) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for id in 0..table.count() {
            let report = Report::read(table, id);
            for (name, lag) in report.absent_replicas() {
                let (ids, total): &mut (Vec<_>, u64) = absent.entry(name).or_default();
                ids.push(id);
                *total = total.saturating_add(lag);
            }
            if let Some(problem) = problem(&report, summaries.get(&id)) {
                partitions.entry(problem).or_default().push(id);
            }
        }

        let mut health = Self::default();
        for (problem, ids) in partitions {
            // Each absent replica is listed below, with its lag.
            if problem != Problem::ReplicaAbsent {
                health.add(problem.severity(), format!("{}: {problem}", list(&ids)));
            }
        }
        for (name, (ids, lag)) in absent {
            let text = format!(
                "{}: the replica {name:?} has no stream, and lags by {lag} seqnos",
                list(&ids)
            );
            health.add(Problem::ReplicaAbsent.severity(), text);
        }
        health.add_links(follower);
        health
    }

    /// Adds the problems of the node's connections to its sources, and from its replicas.
    pub(super) fn add_links(&mut self, follower: &Follower) {
        for source in follower.sources() {
            if let Some(problem) = source.problem {
                let text = format!("following {}: {problem}", source.address);
                self.add(Severity::Degraded, text);
            }
        }
        for name in follower.transport().table.names.contested() {
            let text = format!("a second node named {name:?} is being refused");
            self.add(Severity::Degraded, text);
        }
    }

    pub(super) fn add(&mut self, severity: Severity, problem: String) {
        self.severity = self.severity.max(Some(severity));
        self.problems.push(problem);
    }
}
