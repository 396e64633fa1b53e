//! Checks the format that this version writes, and writes its fixtures when it is released.

use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use crate::files::{Fixtures, NamedBytes, to_hex};
use crate::format_1;
use crate::format_2 as newest;
use crate::hosts::{Host, MemoryMap, OnFjall, OnRedb, OwnStore, config, saved_by};
use crate::workload::{cluster_map, failover, history, run_workload, sqlite, typed};

pub const FORMAT: u8 = 2;

fn check<H: Host>() {
    let (host, elsewhere) = run_workload::<H>();
    newest::check_whole(host.reopen(config()), &elsewhere);
}

#[test]
fn the_workload_leaves_what_todays_format_should_hold() {
    check::<OwnStore>();
    check::<OnRedb>();
    check::<OnFjall>();
}

/// These files differ from run to run, so they are read back in place of being compared.
#[test]
fn the_other_workloads_leave_what_todays_format_should_hold() {
    newest::history::check(&history::run());
    newest::sqlite::check(sqlite::run());
    newest::typed::check(typed::run());
}

fn assert_same_bytes(today: &NamedBytes, fixture: &NamedBytes) {
    let names = |saved: &NamedBytes| Vec::from_iter(saved.keys().cloned());
    assert_eq!(names(today), names(fixture));
    for (name, bytes) in today {
        let advice = "a release that reads this format must not meet other bytes";
        assert_eq!(to_hex(bytes), to_hex(&fixture[name]), "{name}: {advice}");
    }
}

#[test]
fn the_engine_saves_the_bytes_of_the_fixtures() {
    let (own, elsewhere) = run_workload::<OwnStore>();
    for (file, today) in [
        ("engine.txt", saved_by(&own.store.data)),
        ("positions.txt", elsewhere.positions),
        ("source.txt", elsewhere.source),
        ("failover.txt", failover::run()),
        ("cluster-map.txt", cluster_map::run()),
    ] {
        assert_same_bytes(&today, &newest::FIXTURES.read(file));
        // Otherwise an earlier release would take the bytes for its own.
        assert!(today.values().all(|bytes| bytes[1] == FORMAT), "{file}");
    }
}

/// The journal (`z`), the retained flushes (`r`) and the manifest (`v`) are left out. They have
/// times, a random owner, and row numbers that depend on how the feed's own commits were grouped.
#[test]
fn a_history_has_the_rows_of_the_fixture() {
    let [today, fixture] =
        [history::run(), newest::FIXTURES.read("history.txt")].map(|mut rows| {
            rows.retain(|name, _| !matches!(MemoryMap::kind_of(name), Some('r' | 'v' | 'z')));
            rows
        });
    assert_same_bytes(&today, &fixture);
}

#[test]
fn a_position_has_the_fields_that_it_had_in_format_1() {
    let fields = |sealed: &[u8]| sealed[2..sealed.len() - 4].to_vec();
    let (_, today) = run_workload::<OwnStore>();
    for (name, bytes) in format_1::elsewhere().positions {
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
    let folder = format_1::FIXTURES.unpack("redb.sz");
    assert_eq!(format(&OnRedb::database(&folder)), [1, 0, 0, 0]);
    let folder = OnRedb::open(folder, config()).close();
    assert_eq!(format(&OnRedb::database(&folder)), [FORMAT, 0, 0, 0]);
}

#[test]
fn an_attach_raises_the_format_of_an_earlier_fjall_directory() {
    let format =
        |db: &fjall::Database| OnFjall::plain_rows(db, "seqfeed.meta")[&b"format"[..]].clone();
    let folder = format_1::FIXTURES.unpack("fjall.sz");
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
