//! Decides which copy of a partition holds its data and takes its writes.
//!
//! The module is pure: it has no socket, clock or store. Each copy describes itself in a
//! [`Report`]. The functions here read reports, and return a [`RoleStep`] for a copy to apply, or a
//! [`RoleError`]. `partition` applies steps, `dcp` checks streams, and `net` and the simulation
//! each run the [`commands`] over their own transport. `docs/failover.md` defines the terms.
//!
//! Invariants:
//!
//! 1. A copy discards history only if `stream::check_source` allows it. The copy runs that check
//!    itself, at that moment.
//! 2. Only `compare` decides whether one copy has all the changes of another.
//! 3. A step from another node names the process, role, term and branch that it was decided on.
//! 4. A copy grants each term once, and applies nothing from a history of an older term.
//!
//! The module is hidden from the API, and is reachable only so that the simulation can drive it.

// Each module uses only those before it.
mod error;
mod role;
mod state;

mod report;

pub(crate) mod codec;

pub(crate) mod compare;

pub(crate) mod step;
pub(crate) mod stream;

mod copies;

mod election;
mod follow;
mod health;
mod moves;
mod reconcile;

pub mod commands;

#[cfg(any(feature = "internals", feature = "net"))]
pub mod coordinator;

pub use error::RoleError;
pub use health::{Problem, Severity, problem};
pub use reconcile::PeerSummary;
pub use report::{ReplicaStream, Report, SourceStream};
pub use role::Role;
pub use state::{AcceptedLoss, Membership, PartitionState, Peer};
pub(crate) use state::{BranchOrigin, MAX_ADDRESS_BYTES};
pub use step::{Precondition, RoleStep};
