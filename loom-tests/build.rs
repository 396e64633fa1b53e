//! Puts loom behind `core/src/sync`, for this package alone.
//!
//! `--cfg loom` would reach every dependency, and a cargo feature would reach sibling packages.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=seqfeed_loom");
    println!(r#"cargo::rustc-cfg=feature="dcp""#);
    println!(r#"cargo::rustc-cfg=feature="internals""#);
    // The source names the other features of `seqfeed` too, and that package checks the names.
    println!("cargo::rustc-check-cfg=cfg(feature, values(any()))");
}
