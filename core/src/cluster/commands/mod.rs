//! The commands that change roles. Each reads reports and sends steps over a [`Transport`].
//!
//! `net` and the simulation call them. A command runs on one node, and can be dropped at any
//! `await`. Every step is conditional, so commands may overlap, and a rerun continues the work.

// Each module uses only those before it.
mod transport;

mod nodes;

mod follow;
mod moves;
mod promote;
mod watch;

use crate::change::PartitionId;

pub use super::follow::FollowMode;
pub use follow::follow;
pub use moves::take_over;
pub use promote::{confirm, promote};
pub use transport::{NodeReports, Refused, RoleSteps, Transport, TransportError};
pub use watch::{mark_new_replicas, start, watch};

/// How many times a command decides, if a copy keeps changing between its report and its step. Two
/// commands that keep conflicting end with an error.
const MAX_ATTEMPTS: usize = 3;

/// Runs `attempt` again while it fails with `RoleError::Changed`, up to [`MAX_ATTEMPTS`] in all.
/// Does nothing if there are no `partitions`.
async fn with_retries<T: Default, F: Future<Output = Result<T, Refused>>>(
    partitions: &[PartitionId],
    mut attempt: impl FnMut() -> F,
) -> Result<T, Refused> {
    if partitions.is_empty() {
        return Ok(T::default());
    }
    for _ in 1..MAX_ATTEMPTS {
        match attempt().await {
            Err(refused) if refused.cause == super::RoleError::Changed => {}
            outcome => return outcome,
        }
    }
    attempt().await
}
