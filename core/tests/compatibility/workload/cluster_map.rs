//! Leaves the map that a cluster keeps in etcd, with a member in each state.

use seqfeed::cluster::coordinator::ClusterMap;

use crate::files::NamedBytes;
use crate::format_2::cluster_map::expected;

pub fn run() -> NamedBytes {
    [("map".into(), ClusterMap::to_bytes(&expected()))].into()
}
