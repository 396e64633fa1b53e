//! Runs a cluster without an operator: it promotes, moves and copies partitions by itself.
//!
//! Every node runs a [`Coordinator`], and none of them leads the others. They share one
//! [`ClusterMap`], which a [`Registry`] such as etcd keeps and changes by compare-and-swap. A
//! coordinator has four [duties](Duty). Each looks at the map and at some reports, takes one step,
//! and can be dropped at any `await`. The decisions in them are pure functions.
//!
//! A node is *appointed* when the map names it as a partition's active node in the current term. A
//! partition is *vacant* from the start of a term until that appointment.
//!
//! Invariants:
//!
//! 1. Each term has at most one active copy, and the map reserves the term before any copy has it.
//! 2. Every acknowledged durable write is synced on the active copy, and on a majority of the chain
//!    in the map, or on all of its members. A replica that a rollback has emptied still counts, since it
//!    reports how far it had got, and cannot be appointed until it is there again.
//! 3. Within a term, only the active node changes the chain, and only in its [`Duty::Lead`].
//! 4. A copy is appointed only if it has all that enough sealed copies of the chain have.
//!
//! None of these depends on a clock. Leases only decide when to start a term, and keep a node that
//! has been replaced from serving reads. `docs/cluster.md` has the whole rule.

// Each module uses only those before it.
mod map;

mod balance;
mod codec;

mod registry;

mod error;
mod problem;

mod membership;

mod context;

mod adopt;
mod conform;
mod elect;
mod lead;
mod operator;
mod rejoin;

mod health;

#[cfg(test)]
mod fixture;
#[cfg(test)]
mod model;

pub use context::{Coordinator, HandOver, Progress};
pub use error::{RequestError, Standby};
pub use map::{Assignment, ClusterMap, Layout, Member, MemberState, NodeId};
pub use problem::ClusterProblem;
pub use registry::{Registration, Registry, RegistryError, Snapshot};

/// One of the things that a coordinator keeps doing. Duties may run beside each other, so that one
/// which waits for a silent node delays no other. A duty must not run beside itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Duty {
    /// Records which nodes have come and gone, and gives the local copies their roles.
    Conform,
    /// Appoints this node wherever a partition has no active copy, and this one is the best.
    Elect,
    /// Changes the chains of the partitions that are active here, and hands partitions over.
    Lead,
    /// Has the local copies discard what the cluster no longer needs of them.
    Rejoin,
}

impl Duty {
    /// Every duty.
    pub const ALL: [Self; 4] = [Self::Conform, Self::Elect, Self::Lead, Self::Rejoin];
}

impl Coordinator {
    /// Takes one step of `duty`. Run it again when the registry has changed, soon if it is
    /// [waiting](Progress::Waiting), and otherwise now and then, to notice a copy that has failed.
    pub async fn run(
        &self,
        duty: Duty,
        nodes: &impl HandOver,
        registry: &impl Registry,
    ) -> Progress {
        let outcome = match duty {
            Duty::Conform => self.conform(nodes, registry).await,
            Duty::Elect => self.elect(nodes, registry).await,
            Duty::Lead => self.lead(nodes, registry).await,
            Duty::Rejoin => self.rejoin(nodes, registry).await,
        };
        outcome.unwrap_or_else(|cause| match cause {
            RequestError::Standby(_) => Progress::Settled,
            cause => {
                tracing::debug!(?duty, %cause, "a step of the coordinator has failed");
                Progress::Waiting
            }
        })
    }
}
