//! The code that the criterion benchmarks and `versus` share: the workload, and how seqfeed and
//! each peer run it. A peer is a channel, ring or server that seqfeed is compared with, and a round
//! is one timed run of a workload. Each program chooses its own allocator.

pub mod placement;
pub mod process;
pub mod workload;

pub mod commits;
pub mod databases;
pub mod pacing;

pub mod feed;
pub mod hosts;
pub mod peers;
pub mod plain;
pub mod stored;
pub mod tcp;
pub mod wake;

pub mod standalone;
