//! The bodies of the fuzz targets. Each `run` panics if an invariant is broken, and returns the
//! milestones that its input reached, so that a test can show that it gets past the first checks.

mod choices;
mod damage;
mod endpoint;
mod envelope;
mod node;
mod state;

pub mod consumer;
pub mod frames;
pub mod history;
pub mod log;
pub mod login;
pub mod migration;
pub mod producer;
pub mod saved_bytes;

pub use choices::Choices;

/// The names of the milestones that one input has reached.
pub type Milestones = std::collections::BTreeSet<&'static str>;
