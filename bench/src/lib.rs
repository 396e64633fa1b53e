//! What the criterion benchmarks and `versus` share: the work, and the ways of doing it.

pub mod channel;
pub mod feed;
pub mod stored;
pub mod work;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
