//! The system allocator's half of the group `allocator`. `engine.rs` has mimalloc's.

mod shared;

use std::alloc::System;

use criterion::{Criterion, criterion_group, criterion_main};

/// This is the default. Naming it makes the build fail if a dependency installs another.
#[global_allocator]
static ALLOCATOR: System = System;

fn allocator(criterion: &mut Criterion) {
    shared::compare_allocator(criterion, "system");
}

criterion_group! {
    name = benches;
    config = shared::settings();
    targets = allocator
}
criterion_main!(benches);
