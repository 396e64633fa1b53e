//! Loom models of the shipped source, through its public API. `docs/race.md` describes them.
//!
//! A model sets up *roles*, each of which runs on a thread, and loom tries their interleavings.
//! No park times out here, so a lost wake-up is a deadlock. So is a needless backfill in a model
//! that has no background thread. `ORDERING:` and `WAKE:` comments cite the models by name.

mod support;

mod backfill;
mod close;
mod compaction;
mod consumer;
mod controls;
mod lifecycle;
mod log;
mod producer;
mod subscribers;
mod sync_writes;
mod waking;
