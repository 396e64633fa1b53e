//! The fixtures of format 1 open whole.

mod contents;

mod checks;

mod fixtures;

pub use checks::check_whole;
pub use fixtures::{FIXTURES, elsewhere, own_store};
