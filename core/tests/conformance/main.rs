//! Tests that the conformance suite passes a correct store, and names the duty that a flaw breaks.
//!
//! The redb and fjall stores are private, so their adapters' unit tests run it on them.

#![cfg(feature = "testing")]

mod flawed;

#[cfg(feature = "memory")]
mod memory;
mod wrong_stores;
