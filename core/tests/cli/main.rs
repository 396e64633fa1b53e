//! Tests of the `seqfeed` command, run as a user would run it. `support`, `link` and `operator` are
//! helpers. Each node has a loopback address of its own, so the tests need Linux.

#![cfg(all(feature = "cli", target_os = "linux"))]

#[path = "../net/coordinated.rs"]
mod coordinated;
#[path = "../support/process.rs"]
mod process;
#[path = "../net/raw.rs"]
mod raw;
mod support;

mod link;
mod operator;

mod backup;
mod bounds;
mod collection_commands;
mod collections;
mod completions;
mod crashes;
mod damage;
mod demo;
mod documents;
mod durability;
mod empty_folders;
mod formats;
mod forward;
mod health;
mod history;
mod load;
mod load_from_tail;
mod load_order;
mod moves;
mod nodes;
mod partition_rules;
mod privacy;
mod promotions;
mod rejoins;
mod relay;
mod restores;
mod routing;
mod serve;
mod space;
mod status;
mod subscribers;
mod tail;
mod tail_position;
