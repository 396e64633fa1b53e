//! Replication, through the public API.

#![cfg(feature = "memory")]

#[path = "../support/mod.rs"]
mod support;

mod harness;

mod change_streams;
mod collections;
mod commit_syncs;
mod consumer_replies;
mod couchbase_regressions;
mod discard_handler;
mod flow_control;
mod grouped_prepares;
mod guards;
mod hostile_peers;
mod named_subscribers;
mod producer_response_handling;
mod replicas;
mod reports;
mod roles;
mod saved_states;
mod snapshots;
mod stream_ids;
mod stream_requests;
mod sync_transactions;
mod sync_writes;
mod takeover;
