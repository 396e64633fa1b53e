//! Replication over Couchbase's Database Change Protocol.

pub mod wire;
