//! What the redb and the fjall tests both run, each on the adapter that its `support` names.

pub mod feeds;
pub mod link;
pub mod model;

pub mod replicas;
mod unfinished_adoption;
mod verify;
