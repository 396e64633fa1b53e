//! What the fuzz targets run. Each `run` panics if an invariant is broken, and says how deep its
//! input got, so that a test can show that the target gets past the first checks.

mod choices;
mod end;
mod envelope;
mod node;
mod state;

pub mod consumer;
pub mod frames;
pub mod login;
pub mod producer;
pub mod saved_bytes;

pub use choices::Choices;

/// The names of the milestones that one input has reached.
pub type Reached = std::collections::BTreeSet<&'static str>;
