//! Puts loom behind `core/src/sync`, for this package alone.
//!
//! `--cfg loom` would reach every dependency, and a cargo feature would reach sibling packages.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=seqfeed_loom");
    // The source names the features of `seqfeed`. All are off here, and `seqfeed` checks the names.
    println!("cargo::rustc-check-cfg=cfg(feature, values(any()))");
}
