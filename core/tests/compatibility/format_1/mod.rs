//! The fixtures of format 1 open whole.

pub mod contents;

mod checks;

mod fixtures;
mod migration;

pub use checks::{check_described_as, check_whole};
pub use fixtures::{FIXTURES, check_branches, elsewhere, own_store, own_store_with};
