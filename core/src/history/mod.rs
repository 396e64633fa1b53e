//! Which history a seqno belongs to, where a reader stands in it, and when it must go back.

mod failover;
mod filter;
mod position;
mod positions;
mod rollback;
#[cfg(test)]
mod small_histories;

pub use failover::Branch;
pub(crate) use failover::FailoverLog;
pub(crate) use filter::Filter;
pub use position::Position;
pub use positions::Positions;
pub(crate) use rollback::{HistoryBounds, ReaderState, rollback_bound};
