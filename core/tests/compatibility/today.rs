//! Checks the format that this version writes, and writes its fixtures when it is released.

use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use crate::files::Fixtures;
use crate::format_1 as newest;
use crate::format_2;
use crate::hosts::{Host, OnFjall, OnRedb, OwnStore, config, saved_by};
use crate::workload::{cluster_map, failover, history, run_workload, sqlite, typed};

/// This format is not released yet, and so has no fixtures.
pub const FORMAT: u8 = 2;

fn check<H: Host>() {
    let (host, elsewhere) = run_workload::<H>();
    format_2::check_whole(host.reopen(config()), &elsewhere);
}

#[test]
fn the_workload_leaves_what_todays_format_should_hold() {
    check::<OwnStore>();
    check::<OnRedb>();
    check::<OnFjall>();
}

#[test]
fn the_cluster_map_reads_back() {
    format_2::cluster_map::check(&cluster_map::run());
}

#[test]
fn what_a_failover_saves_reads_back() {
    format_2::failover::check(&failover::run());
}

#[test]
fn a_feed_on_a_map_reads_back() {
    format_2::history::check(&history::run());
}

#[test]
fn a_sqlite_feed_reads_back() {
    format_2::sqlite::check(sqlite::run());
}

#[test]
fn a_feed_with_typed_tables_reads_back() {
    format_2::typed::check(typed::run());
}

/// Otherwise an earlier release would take the bytes for its own.
#[test]
fn all_that_the_engine_saves_names_todays_format() {
    let (own, elsewhere) = run_workload::<OwnStore>();
    let saved = saved_by(&own.store.data);
    let mut expected = newest::FIXTURES.read("engine.txt");
    for (name, tag) in format_2::TRANSACTION {
        assert_eq!(saved[name][2], tag, "{name}");
        expected.insert(name.into(), Vec::new());
    }
    assert!(saved.keys().eq(expected.keys()));
    for (name, bytes) in [saved, elsewhere.positions, elsewhere.source]
        .iter()
        .flatten()
    {
        assert_eq!(bytes[1], FORMAT, "{name}");
    }
}

#[test]
fn a_position_has_the_fields_that_it_had_in_format_1() {
    let fields = |sealed: &[u8]| sealed[2..sealed.len() - 4].to_vec();
    let (_, today) = run_workload::<OwnStore>();
    for (name, bytes) in newest::elsewhere().positions {
        assert_eq!(fields(&today.positions[&name]), fields(&bytes), "{name}");
    }
}

#[test]
fn an_attach_raises_the_format_of_an_earlier_redb_file() {
    let format = |db: &redb::Database| {
        let meta = TableDefinition::<&str, &[u8]>::new("seqfeed.meta");
        let meta = db.begin_read().unwrap().open_table(meta).unwrap();
        meta.get("format").unwrap().unwrap().value().to_vec()
    };
    let folder = newest::FIXTURES.unpack("redb.sz");
    assert_eq!(format(&OnRedb::database(&folder)), [1, 0, 0, 0]);
    let folder = OnRedb::open(folder, config()).close();
    assert_eq!(format(&OnRedb::database(&folder)), [FORMAT, 0, 0, 0]);
}

#[test]
fn an_attach_raises_the_format_of_an_earlier_fjall_directory() {
    let format =
        |db: &fjall::Database| OnFjall::plain_rows(db, "seqfeed.meta")[&b"format"[..]].clone();
    let folder = newest::FIXTURES.unpack("fjall.sz");
    assert_eq!(format(&OnFjall::database(&folder)), [1, 0, 0, 0]);
    let folder = OnFjall::open(folder, config()).close();
    assert_eq!(format(&OnFjall::database(&folder)), [FORMAT, 0, 0, 0]);
}

#[test]
#[ignore = "run once for each format, as docs/compatibility.md says"]
fn write_the_fixtures() {
    let (own, elsewhere) = run_workload::<OwnStore>();
    let (on_redb, of_redb) = run_workload::<OnRedb>();
    let (on_fjall, of_fjall) = run_workload::<OnFjall>();
    assert_eq!([&of_redb, &of_fjall], [&elsewhere; 2]);

    let fixtures = Fixtures(FORMAT);
    fixtures.create();
    fixtures.write("positions.txt", &elsewhere.positions);
    fixtures.write("source.txt", &elsewhere.source);
    fixtures.write("engine.txt", &saved_by(&own.store.data));
    fixtures.pack("redb.sz", on_redb.close().path());
    fixtures.pack("fjall.sz", on_fjall.close().path());
    fixtures.write("cluster-map.txt", &cluster_map::run());
    fixtures.write("failover.txt", &failover::run());
    fixtures.write("history.txt", &history::run());
    fixtures.pack("sqlite.sz", sqlite::run().path());
    fixtures.pack("typed.sz", typed::run().path());
}
