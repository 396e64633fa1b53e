//! The in-memory log: recent changes of every partition, under one byte budget.
//!
//! Transactions in `partition` write it through an [`Appender`], and streams read it through a
//! [`Cursor`]. A writer needs the partition's *lease*: a try-lock, for which nobody waits.
//!
//! The log is only a cache of the store, so any part of it may be missing. A partition's records
//! lie in *segments*, which are buffers that form a linked list with no change left out between its
//! ends. A transaction whose records cannot be kept is a *hole*: it ends the list, and a new list
//! starts after it. A stream whose cursor cannot reach the next change reads the store instead.
//!
//! Apart from `capi`, this is the only `unsafe` code. Its numbered rules are in [`segment`]. Each file uses
//! only those above it in this list:
//!
//! 1. [`prefetch`], [`record`], [`buffer`]: cache hints, a record's layout, and raw bytes.
//! 2. [`segment`]: one slot of memory, and the pins that keep it from eviction.
//! 3. [`append_state`]: where a partition's next record goes.
//! 4. [`head`]: a partition's lease, wait flags and newest seqnos.
//! 5. [`pool`]: all the slots, and eviction.
//! 6. [`shared`]: the [`Log`] itself, which is the pool and every partition's head.
//! 7. [`rollover`], [`append`]: the slow path and the fast path of a transaction.
//! 8. [`exclusive`]: the lease, held for an operation on the whole partition.
//! 9. [`span`], [`cursor`]: pinned records, and the search for them.

#![allow(unsafe_code)]

mod append;
mod append_state;
mod buffer;
mod cursor;
mod exclusive;
mod head;
mod pool;
mod prefetch;
pub(crate) mod record;
mod rollover;
mod segment;
mod shared;
mod span;

pub(crate) use append::{Appender, PartitionLog};
pub(crate) use cursor::{Cursor, LogRead, ReadLimits};
pub(crate) use exclusive::ExclusiveLease;
pub(crate) use head::{LeaseRefused, LogHead, WaitFlags};
pub(crate) use pool::{MAX_BUDGET_BYTES, MIN_BUDGET_BYTES_PER_PARTITION};
pub(crate) use shared::Log;
pub(crate) use span::{Pieces, PinAccount, Records};
