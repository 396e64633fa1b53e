//! The command, run as a user would run it. Each node has a loopback address of its own, which
//! takes Linux.

#![cfg(all(feature = "cli", target_os = "linux"))]

#[path = "../net/raw.rs"]
mod raw;
mod support;

mod crashes;
mod demo;
mod documents;
mod durability;
mod formats;
mod load;
mod load_from_tail;
mod nodes;
mod relay;
mod serve;
mod tail;
