//! The coordinator's registry on etcd, through etcd's JSON gateway.
//!
//! A cluster has the keys `/seqfeed/NAME/map`, and `/seqfeed/NAME/nodes/NODE` for each node that
//! holds a lease. `docs/cluster.md` lists what is assumed of etcd.

// Each module uses only those before it.
mod gateway;

mod config;

mod registry;

mod lease;

pub use config::EtcdConfig;
pub(super) use lease::NodeLease;
pub(super) use registry::EtcdRegistry;
