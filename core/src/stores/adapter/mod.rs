//! What the redb and fjall adapters have in common.
//!
//! The rows here are part of both file formats, which `docs/redb.md` and `docs/fjall.md` give.

// Each module uses only those before it.
pub(super) mod codec;
pub(super) mod error;

pub(super) mod catalog;
pub(super) mod claim;
pub(super) mod entry;
pub(super) mod leases;
pub(super) mod whole;

mod declare_errors;
pub(super) mod figures;
pub(super) mod roster;

pub(super) mod collections;
pub(super) mod tables;

pub(super) mod feed;

#[cfg(all(test, feature = "testing"))]
pub(super) mod harness;

pub(super) use declare_errors::declare_errors;
