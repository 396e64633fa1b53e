//! Which history a seqno belongs to, a reader's place in it, and when the reader must roll back.
//!
//! A crash or a promotion can reuse seqnos, so each starts a [`Branch`] in the [`FailoverLog`]. A
//! [`Position`] names a branch and a seqno, and [`rollback_bound`] checks a reader against the log
//! before its stream starts. Everything here is a plain value or a pure function.

mod failover;
mod filter;
mod position;
mod positions;
mod rollback;
#[cfg(test)]
mod rollback_model;

pub use failover::Branch;
pub(crate) use failover::FailoverLog;
pub(crate) use filter::Filter;
pub use position::Position;
pub use positions::Positions;
pub(crate) use rollback::{HistoryBounds, ReaderState, rollback_bound};
