//! The transport, between engines in this process, on loopback.

#![cfg(all(feature = "net", feature = "memory"))]

mod raw;
mod support;
mod wire;

mod buffers;
mod following;
mod formats;
mod limits;
mod login;
mod moving;
mod nodes;
mod privacy;
mod queries;
mod silence;
mod subscribing;
mod syncs;
