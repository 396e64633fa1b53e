//! Opens a copy of each fixture of format 2, and checks it.

use super::{check_whole, cluster_map, failover, history, sqlite, typed};
use crate::files::Fixtures;
use crate::format_1::{check_branches, contents, own_store_with};
use crate::hosts::{Host, OnFjall, OnRedb, OwnStore, config};
use crate::workload::SavedElsewhere;

pub const FIXTURES: Fixtures = Fixtures(2);

fn elsewhere() -> SavedElsewhere {
    SavedElsewhere {
        positions: FIXTURES.read("positions.txt"),
        source: FIXTURES.read("source.txt"),
    }
}

/// The seeds are those of format 1, and so are the branches.
fn check_fixture(host: impl Host) {
    check_branches(&host);
    check_whole(host, &elsewhere());
}

#[test]
fn the_engines_state_opens_whole() {
    // The open transaction has taken two more seqnos than format 1 has.
    let mut highs = contents::HIGH_SEQNOS;
    highs[1] = (1, 11);
    let store = own_store_with(&FIXTURES.read("engine.txt"), &highs);
    check_fixture(OwnStore::open(store, config()));
}

#[test]
fn a_redb_file_opens_whole() {
    check_fixture(OnRedb::open(FIXTURES.unpack("redb.sz"), config()));
}

#[test]
fn a_fjall_directory_opens_whole() {
    check_fixture(OnFjall::open(FIXTURES.unpack("fjall.sz"), config()));
}

#[test]
fn what_a_failover_saved_opens_whole() {
    failover::check(&FIXTURES.read("failover.txt"));
}

#[test]
fn a_feed_on_a_map_opens_whole() {
    history::check(&FIXTURES.read("history.txt"));
}

#[test]
fn a_feed_with_typed_tables_opens_whole() {
    typed::check(FIXTURES.unpack("typed.sz"));
}

#[test]
fn a_sqlite_feed_opens_whole() {
    sqlite::check(FIXTURES.unpack("sqlite.sz"));
}

#[test]
fn the_cluster_map_decodes_whole() {
    cluster_map::check(&FIXTURES.read("cluster-map.txt"));
}
