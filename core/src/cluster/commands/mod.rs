//! The commands that change roles, each as a sequence of reports and steps over a [`Transport`].
//!
//! A command runs on one node, and can be dropped at any `await`. Every step is conditional, so
//! commands may overlap, and running one again goes on from wherever the last attempt got to.

// Each module uses only those before it.
mod transport;

mod nodes;

mod follow;
mod moves;
mod promote;
mod watch;

pub use super::follow::Follow;
pub use follow::follow;
pub use moves::take_over;
pub use promote::{confirm, promote};
pub use transport::{Answer, Failure, Refused, Steps, Transport};
pub use watch::{start, watch};

/// How often a command decides afresh when a copy has changed between its report and its step.
/// Two commands that keep getting in each other's way end with an error.
const ROUNDS: usize = 3;

/// Runs `round` until it is not refused for such a change.
async fn in_rounds<T, F: Future<Output = Result<T, Refused>>>(
    mut round: impl FnMut() -> F,
) -> Result<T, Refused> {
    for _ in 1..ROUNDS {
        match round().await {
            Err(refused) if refused.cause == super::RoleError::Changed => {}
            outcome => return outcome,
        }
    }
    round().await
}
