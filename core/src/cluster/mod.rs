//! Every decision about which copy of a partition holds its data and takes its writes.
//!
//! The module is pure: it has no socket, clock or store. Each copy describes itself in a
//! [`Report`]. The functions here read reports, and give either a [`Step`] or a [`RoleError`]. The
//! engine carries out steps and checks streams with it, `net` runs its [`commands`] over TCP, and
//! the simulation runs the same commands over simulated links.
//!
//! Its invariants:
//!
//! 1. A copy gives up history only if `stream::check_source` allows it, which is
//!    judged at that moment, by the copy itself.
//! 2. Whether one copy holds what another does is answered by `compare::lacks` alone.
//! 3. A step from another node names the process, role, term and branch that it was decided on.
//! 4. A copy grants each term once, and applies nothing from a history of an older term.
//!
//! It is hidden from the API, and is reachable only so that the simulation can drive it.

// Each module uses only those before it.
mod error;
mod role;
mod state;

mod report;

pub(crate) mod codec;

pub(crate) mod compare;

pub(crate) mod step;
pub(crate) mod stream;

mod survey;

mod election;
mod follow;
mod health;
mod moves;
mod review;

pub mod commands;

pub use error::RoleError;
pub use health::{Problem, Severity, problem};
pub use report::{ReplicaStream, Report, SourceStream};
pub use review::Finding;
pub use role::Role;
pub use state::{Consent, Membership, PartitionState, Peer};
pub(crate) use state::{MAX_ADDRESS_BYTES, Origin};
pub use step::{Expected, Step};
