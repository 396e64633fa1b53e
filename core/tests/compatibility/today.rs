//! What this version writes.

use crate::format_1 as newest;
use crate::hosts::{Host, OnFjall, OnRedb, OwnStore, config, saved_by};
use crate::story::tell;

fn check<H: Host>() {
    let (host, elsewhere) = tell::<H>();
    newest::check_whole(host.reopen(config()), &elsewhere);
}

#[test]
fn the_story_leaves_what_the_newest_fixtures_hold() {
    check::<OwnStore>();
    check::<OnRedb>();
    check::<OnFjall>();
}

/// Other bytes need another format, or an earlier release would take them for its own.
#[test]
fn the_engine_writes_the_bytes_of_the_newest_fixtures() {
    let (own, elsewhere) = tell::<OwnStore>();
    let saved = saved_by(&own.store.data);
    assert_eq!(saved, newest::FIXTURES.read("engine.txt"));
    assert_eq!(elsewhere, newest::elsewhere());
}

#[test]
#[ignore = "run once for each format, as docs/compatibility.md says"]
fn write_the_fixtures() {
    let (own, elsewhere) = tell::<OwnStore>();
    let (on_redb, of_redb) = tell::<OnRedb>();
    let (on_fjall, of_fjall) = tell::<OnFjall>();
    assert_eq!([&of_redb, &of_fjall], [&elsewhere; 2]);

    let fixtures = newest::FIXTURES;
    fixtures.create();
    fixtures.write("positions.txt", &elsewhere.positions);
    fixtures.write("source.txt", &elsewhere.source);
    fixtures.write("engine.txt", &saved_by(&own.store.data));
    fixtures.pack("redb.sz", on_redb.close().path());
    fixtures.pack("fjall.sz", on_fjall.close().path());
}
