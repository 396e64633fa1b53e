//! The redb adapter, through its public API.

#![cfg(feature = "redb")]

mod disk;
mod support;

mod adoption;
mod bad_input;
mod crashes;
mod model;
mod space;
mod transactions;
