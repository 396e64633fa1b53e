//! The feed over SQLite, through its public API and through the command.

#![cfg(feature = "sqlite")]

#[path = "../support/process.rs"]
mod process;
mod random_sql;
mod support;

mod attach;
#[cfg(all(feature = "cli", unix))]
mod command;
mod forms;
mod kills;
mod locks;
mod log;
mod migrations;
mod writes;

#[cfg(feature = "testing")]
#[test]
fn the_map_on_sqlite_passes_the_conformance_suite() {
    seqfeed::stores::conformance::check_map(|folder| {
        Ok(seqfeed::stores::sqlite::open_map(folder)?)
    })
    .unwrap();
}
