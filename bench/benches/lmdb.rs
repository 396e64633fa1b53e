//! What a feed costs LMDB, measured as any host would measure its own map.

#[allow(dead_code, unused_imports, reason = "only the example's map is used")]
#[path = "../../core/examples/lmdb.rs"]
mod example;

use heed::EnvFlags;
use seqfeed::stores::bench::{bench_map, criterion::Criterion};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<(), seqfeed::BoxError> {
    let mut criterion = Criterion::default().configure_from_args();
    bench_map(&mut criterion, "lmdb", |folder| {
        example::Lmdb::open(folder, EnvFlags::NO_SYNC)
    })
}
