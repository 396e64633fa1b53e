//! What the criterion benchmarks and `versus` share: the work, and the ways of doing it.

pub mod placement;
pub mod work;

pub mod pacing;

pub mod feed;
pub mod peers;
pub mod stored;
pub mod tcp;
pub mod wake;

pub mod alone;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
