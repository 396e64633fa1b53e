//! Tests of real nodes on a real etcd. They need `etcd` and `etcdctl` on the PATH, so they are
//! ignored unless asked for, as `.ci/etcd` does. The modules up to `cluster` are helpers.

#![cfg(all(feature = "cli", target_os = "linux"))]

#[path = "../cli/operator.rs"]
mod operator;
#[path = "../support/process.rs"]
mod process;
#[path = "../net/raw.rs"]
mod raw;
#[path = "../cli/support.rs"]
mod support;

mod etcd;
mod proxy;
mod waiting;

mod cluster;

mod access;
mod adoption;
mod failover;
mod faults;
mod forming;
#[cfg(feature = "memory")]
mod library;
mod membership;
mod names;
mod operations;
mod outages;
mod refusals;
