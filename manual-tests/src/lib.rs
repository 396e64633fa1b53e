//! Runs the Rust code of the manual as doctests. The manual is outside the package `seqfeed`, so
//! that package cannot do it.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
