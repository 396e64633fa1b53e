//! What the simulations of the operator and of the cluster share: nodes with real engines on disks
//! in memory, the links and the requests between them, and the clients' writes.

pub mod disk;
pub mod links;
pub mod nodes;
pub mod transport;
pub mod writes;
