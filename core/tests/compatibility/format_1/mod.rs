//! The fixtures of format 1 open whole.

mod contents;

mod checks;

mod fixtures;
mod migration;

pub use checks::{check_described_as, check_whole};
pub use contents::PARTITIONS;
pub use fixtures::{FIXTURES, elsewhere, own_store};
