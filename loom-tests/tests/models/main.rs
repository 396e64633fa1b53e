//! Loom models of the shipped source, through its public API. `docs/race.md` describes them.
//!
//! No park times out here, so a lost wake-up is a deadlock. So is a needless backfill in a model
//! that gives the engine no thread to run it on.

mod support;

mod backfill;
mod close;
mod consumer;
mod controls;
mod lifecycle;
mod log;
mod producer;
mod sync_writes;
mod waking;
