//! What the command stores: a node's folder, the position of `tail`, and how SQLite was served.
//!
//! Each folder in `fixtures` was written by the first release with that format, and never changes.
//! When `FORMAT` is released, raise `RELEASED` to it, and run this once:
//!
//! ```sh
//! cargo test --features cli --test cli -- --ignored write_the_fixture
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use redb::{CompactionMode, Database, ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::Positions;
use serde_json::json;

use crate::link::Link;
use crate::support::*;

const FORMAT: u32 = 2;
/// The newest format that has a fixture.
const RELEASED: u32 = 2;
/// The fixture's store, compressed in Snappy's frame format.
const PACKED_DATA: &str = "seqfeed.redb.sz";
const SERVE_JSON: &str = "app.db-seqfeed/serve.json";
const SETTINGS: TableDefinition<(), (u32, &str)> = TableDefinition::new("serve.settings");

fn fixture(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/cli/fixtures/format-{format}"))
}

/// The options that a node needs at each start, since the fixture of `format` was written with them.
fn options(format: u32) -> &'static [&'static str] {
    match format {
        1 => &[],
        _ => &["--keep-history", "1MiB", "--keep-old-values"],
    }
}

fn unpacked(format: u32) -> Node {
    unpacked_from(&fixture(format))
}

/// Returns a node that has the fixture's files, and has not been started.
fn unpacked_from(fixture: &Path) -> Node {
    let node = Node::new();
    fs::create_dir(node.path("data")).unwrap();
    let mut packed = snap::read::FrameDecoder::new(File::open(fixture.join(PACKED_DATA)).unwrap());
    io::copy(&mut packed, &mut File::create(node.path(DATA)).unwrap()).unwrap();
    fs::copy(fixture.join("position"), node.path("position")).unwrap();
    node
}

fn tail_command(node: &Node, position: &str) -> std::process::Output {
    let file = node.path(position);
    with_input(
        &["tail", &node.address, "--to-now", "--position", text(&file)],
        b"",
    )
}

/// Partitions come in no particular order.
fn tail(node: &Node, position: &str) -> String {
    // The first release had no such field.
    let printed = printed(tail_command(node, position)).replace(r#","compacted":true"#, "");
    let mut lines = Vec::from_iter(printed.lines());
    lines.sort_unstable();
    lines.join("\n")
}

/// Returns all that the node holds, as the command prints it after a restart.
fn contents(node: &mut Node, format: u32) -> String {
    node.start(options(format));
    let mut status = format!(
        "name {}\n",
        json_lines(&ok(&["status", &node.address, "--json"]))[0]["name"]
    );
    for field in ["role", "high_seqno", "high_prepared_seqno", "topology"] {
        status += &format!("{field} {}\n", json!(node.each(field)));
    }
    ok(&["confirm", &node.address]);
    let (all, rest) = (tail(node, "new"), tail(node, "position"));
    let mut documents = String::new();
    for line in json_lines(&all).iter().filter(|line| line["op"] == "put") {
        let key = line["key"].as_str().unwrap();
        let collection = line.get("collection").map_or("_default", |_| "orders");
        let get = ["get", &node.address, key, "--collection", collection];
        let cas = ok(&[&get[..], &["--cas"]].concat());
        documents += &format!("{collection} {key} {} {cas}", json!(ok(&get)));
    }
    format!("{status}\n{all}\n\nAfter the position:\n{rest}\n\n{documents}")
}

/// Writes what this release stores into `folder`.
///
/// The node is left with no peer, since it would try to reach one at its old address. The library's
/// fixtures have peers.
fn write_files(folder: &Path) {
    let first = ["--name", "a", "--partitions", "3", "--collection", "orders"];
    let mut node = Node::with(&[&first, options(FORMAT)].concat());
    let address = &node.address.clone();
    ok(&["topology", address, "a"]);
    for key in ["kept", "replaced", "deleted", "café"] {
        node.put_plainly(key, "first");
    }
    tail(&node, "position");
    ok(&["tail", address, "--to-now", "--subscriber", "search"]);
    node.put_plainly("replaced", "{\"n\":2}");
    ok(&["delete", address, "deleted", "--durability", "none"]);
    ok(&["put", address, "durable", "", "--durability", "majority"]);
    let in_orders = ["--collection", "orders", "--durability", "none"];
    ok(&[&["put", address, "kept", "elsewhere"], &in_orders[..]].concat());
    node.stop();

    let mut database = Database::open(node.path(DATA)).unwrap();
    database.compact(CompactionMode::default()).unwrap();
    drop(database);
    let mut packed =
        snap::write::FrameEncoder::new(File::create(folder.join(PACKED_DATA)).unwrap());
    io::copy(&mut File::open(node.path(DATA)).unwrap(), &mut packed).unwrap();
    packed.into_inner().unwrap();
    fs::copy(node.path("position"), folder.join("position")).unwrap();
    write_an_undelivered_position(folder);
    write_a_rollback_file(folder);

    let mut served = Node::new();
    served.start_as(&mut serve_sqlite(&served, &["--table", "users"]));
    served.stop();
    fs::copy(served.path(SERVE_JSON), folder.join("serve.json")).unwrap();
}

/// The reader is owed a rollback in partition 0, and may have got a line in partition 2 that the
/// packed store lacks.
fn write_an_undelivered_position(folder: &Path) {
    let (mut lost, mut node) = (unpacked_from(folder), unpacked_from(folder));
    let file = folder.join("undelivered");
    fs::copy(folder.join("position"), &file).unwrap();
    let tail = |node: &Node, partitions| {
        let narrowed = ["--partition", partitions, "--position", text(&file)];
        command(&[&["tail", &node.address, "--to-now"], &narrowed[..]].concat())
    };
    lost.start(options(FORMAT));
    lost.put_plainly("later", "lost");
    printed(tail(&lost, "0").output().unwrap());

    node.start(options(FORMAT));
    node.put_plainly("café", "lost");
    let _unread = Running::start(tail(&node, "0,2").stdout(Stdio::piped()));
    until(|| {
        let parts = undelivered_parts(&fs::read(&file).unwrap());
        parts.is_some_and(|[_, printed, owed]| printed.get(2).is_some() && owed.get(0).is_some())
    });
}

/// Returns the three sets of a position file that has undelivered lines.
fn undelivered_parts(file: &[u8]) -> Option<[Positions; 3]> {
    let mut rest = file.strip_prefix(&[b'T', FORMAT as u8])?;
    Some([(); 3].map(|()| {
        let length = u32::from_be_bytes(rest.split_off(..4).unwrap().try_into().unwrap());
        Positions::from_bytes(rest.split_off(..length as usize).unwrap()).unwrap()
    }))
}

fn write_a_rollback_file(folder: &Path) {
    let mut a = Node::with(&["--name", "a", "--partitions", "1", "--collection", "orders"]);
    let mut b = Node::with(&["--name", "b", "--replica-of", &a.address]);
    b.until_caught_up_with(&a);
    b.stop();
    ok(&["put", &a.address, "lost", "v", "--collection", "orders"]);
    a.stop();
    b.start(&[]);
    ok(&["promote", &b.address, "--accept-loss"]);
    a.start(&["--replica-of", &b.address]);
    until(|| a.each("failover_log") == b.each("failover_log"));
    fs::copy(&a.rollback_files()[0], folder.join("rollback.jsonl")).unwrap();
}

/// Creates a database in the node's folder, and returns the command that serves it.
fn serve_sqlite(node: &Node, options: &[&str]) -> std::process::Command {
    let file = node.path("app.db");
    let connection = rusqlite::Connection::open(&file).unwrap();
    (connection.execute_batch("CREATE TABLE users (name)")).unwrap();
    let serve = ["serve", "--sqlite", text(&file), "--listen", &node.address];
    command(&[&serve, &["--drop-user"][..], options].concat())
}

#[test]
#[ignore = "it writes a fixture"]
fn write_the_fixture() {
    let folder = fixture(FORMAT);
    fs::create_dir(&folder).expect("a fixture is written only once");
    write_files(&folder);
    let contents = contents(&mut unpacked(FORMAT), FORMAT);
    fs::write(folder.join("contents.txt"), contents).unwrap();
}

/// Returns the op, key, value and old value of each line, by partition.
fn changes(printed: &str) -> Vec<String> {
    let mut lines = json_lines(printed);
    lines.sort_by_key(|line| line["partition"].as_u64());
    let fields = ["partition", "op", "key", "value", "old_value"];
    let change = |line: &serde_json::Value| json!(fields.map(|field| &line[field])).to_string();
    lines.iter().map(change).collect()
}

/// Checks the files in `folder` for what format 1 did not have.
fn check_what_format_2_added(folder: &Path) {
    let mut node = unpacked_from(folder);
    let refused = error_message(Running::start(&mut node.serve_command(&[])).finish());
    assert!(refused.contains("this node kept history"), "{refused}");
    node.start(options(2));
    let tail = |options: &[&str]| {
        changes(&ok(
            &[&["tail", &node.address, "--to-now"], options].concat()
        ))
    };
    let versions = [
        r#"[1,"put","kept","first",null]"#,
        r#"[1,"put","replaced","first",null]"#,
        r#"[1,"put","deleted","first",null]"#,
        r#"[1,"put","replaced","{\"n\":2}","first"]"#,
        r#"[1,"delete","deleted",null,"first"]"#,
        r#"[1,"put","durable","",null]"#,
        r#"[1,"put","kept","elsewhere",null]"#,
        r#"[2,"put","café","first",null]"#,
    ];
    assert_eq!(tail(&["--old-values"]), versions);
    let resumed = tail(&["--old-values", "--subscriber", "search"]);
    assert_eq!(resumed, versions[3..7]);

    let file = node.path("undelivered");
    fs::copy(folder.join("undelivered"), &file).unwrap();
    let rollback = |partition| format!(r#"[{partition},"rollback",null,null,null]"#);
    let (of_0, of_2) = (rollback(0), rollback(2));
    let repeated = [&[&*of_0], &versions[3..7], &[&of_2, versions[7]]].concat();
    assert_eq!(tail(&["--old-values", "--position", text(&file)]), repeated);

    let discarded = folder.join("rollback.jsonl");
    ok(&["load", &node.address, text(&discarded), "--from-tail"]);
    let loaded = ok(&["get", &node.address, "lost", "--collection", "orders"]);
    assert_eq!(loaded, "v");

    let served = Node::new();
    fs::create_dir(served.path(SERVE_JSON).parent().unwrap()).unwrap();
    fs::copy(folder.join("serve.json"), served.path(SERVE_JSON)).unwrap();
    let refused = error_message(Running::start(&mut serve_sqlite(&served, &[])).finish());
    assert!(refused.contains("only some tables"), "{refused}");
}

#[test]
fn the_files_of_format_2_hold_what_it_added() {
    check_what_format_2_added(&fixture(2));
}

#[test]
fn todays_files_are_like_those_of_the_fixture() {
    let today = tempfile::tempdir().unwrap();
    write_files(today.path());
    check_what_format_2_added(today.path());
    // The other files have random branches, or CAS values from the clock.
    let [today, fixture] = [today.path(), &fixture(FORMAT)].map(|folder| {
        let text = |name| fs::read_to_string(folder.join(name)).unwrap();
        let settings = settings(&unpacked_from(folder));
        (settings, text("rollback.jsonl"), text("serve.json"))
    });
    assert_eq!(today, fixture);
}

#[test]
fn each_setting_that_format_2_added_is_read() {
    let mut node = Node::single();
    node.stop();
    for (setting, refusal) in [
        (r#""has_user":true"#, "had a user"),
        (r#""has_tls":true"#, "had TLS"),
        (r#""cluster":"shop""#, r#"was in the cluster "shop""#),
        (r#""partition_rule":{"prefix":8}"#, "first 8 bytes"),
        (r#""partition_rule":{"delimiter":47}"#, "'/'"),
    ] {
        let settings = format!(r#"{{"name":"a","partitions":1,"replica_of":null,{setting}}}"#);
        set_settings(&node, 2, &settings);
        let refused = error_message(Running::start(&mut node.serve_command(&[])).finish());
        assert!(refused.contains(refusal), "{refused}");
    }
}

/// Returns the format and the JSON of a stopped node's settings.
fn settings(node: &Node) -> (u32, String) {
    let database = Database::open(node.path(DATA)).unwrap();
    let table = database.begin_read().unwrap().open_table(SETTINGS).unwrap();
    let row = table.get(()).unwrap().unwrap();
    (row.value().0, row.value().1.into())
}

fn set_settings(node: &Node, format: u32, settings: &str) {
    let database = Database::open(node.path(DATA)).unwrap();
    let txn = database.begin_write().unwrap();
    let row = (format, settings);
    txn.open_table(SETTINGS).unwrap().insert((), row).unwrap();
    txn.commit().unwrap();
}

#[test]
fn the_files_of_every_format_are_read_whole_and_can_be_written_to() {
    for format in 1..=RELEASED {
        let mut node = unpacked(format);
        let expected = fs::read_to_string(fixture(format).join("contents.txt")).unwrap();
        assert_eq!(contents(&mut node, format), expected);
        let is_migrated = node.log().contains("is being migrated from format");
        assert_eq!(is_migrated, format < FORMAT);
        node.put_plainly("new", "v");
        assert_eq!(json_lines(&tail(&node, "position"))[0]["key"], "new");
        node.stop();
    }
}

/// Returns the format of a stopped node's folder, and that of its feed.
fn formats(node: &Node) -> [u32; 2] {
    let (of_folder, _) = settings(node);
    let database = Database::open(node.path(DATA)).unwrap();
    let meta = TableDefinition::<&str, &[u8]>::new("seqfeed.meta");
    let meta = database.begin_read().unwrap().open_table(meta).unwrap();
    let of_feed = meta.get("format").unwrap().unwrap();
    [
        of_folder,
        u32::from_le_bytes(of_feed.value().try_into().unwrap()),
    ]
}

/// `serve` looks only at its own version before it opens the file to write.
#[test]
fn the_folders_format_rises_before_the_feeds() {
    let mut new = Node::single();
    new.stop();
    assert_eq!(formats(&new), [FORMAT; 2]);

    let mut old = unpacked(1);
    assert_eq!(formats(&old), [1, 1]);
    // The adapter refuses this count, so the start ends between the two steps.
    error_message(Running::start(&mut old.serve_command(&["--partitions", "3"])).finish());
    assert_eq!(formats(&old), [FORMAT, 1]);
    old.start(&[]);
    old.stop();
    assert_eq!(formats(&old), [FORMAT; 2]);
}

/// Returns the fixture of format 1, turned into a replica "a" whose partitions follow `sources`.
fn first_format_replica(sources: [&str; 2]) -> Node {
    const REPLICA: u8 = 3;
    let node = unpacked(1);
    let database = Database::open(node.path(DATA)).unwrap();
    let txn = database.begin_write().unwrap();
    let mut states = txn
        .open_table(TableDefinition::<u16, &[u8]>::new("seqfeed.states"))
        .unwrap();
    for partition in 0..2 {
        // The role follows the kind and the format. The engine and the adapter each add a checksum.
        let mut row = states.get(partition).unwrap().unwrap().value().to_vec();
        row.truncate(row.len() - 8);
        row[2] = REPLICA;
        row.extend(crc32fast::hash(&row).to_be_bytes());
        row.extend(crc32fast::hash(&row).to_le_bytes());
        states.insert(partition, &row[..]).unwrap();
    }
    drop(states);
    let [first, second] = sources;
    let settings = json!({"name": "a", "partitions": 2, "replica_of": first, "sources": {first: [0], second: [1]}});
    txn.open_table(SETTINGS)
        .unwrap()
        .insert((), (1, &*settings.to_string()))
        .unwrap();
    txn.commit().unwrap();
    node
}

#[test]
fn the_sources_that_format_1_saved_are_followed_after_the_upgrade() {
    let mut source = unpacked(1);
    source.start(&[]);
    ok(&["confirm", &source.address]);
    let (first, second) = (source.address.clone(), Link::to(&source));
    let mut replica = first_format_replica([&first, &second.address]);
    for (options, key) in [
        (&["--replica-of", &first][..], "upgraded"),
        (&[], "restarted"),
    ] {
        replica.start(options);
        assert_eq!(replica.each("source"), [&*first, &*second.address]);
        source.put(key, "v");
        replica.until_caught_up_with(&source);
        assert_eq!(replica.documents(), source.documents());
        assert!(replica.documents().contains_key(key) && replica.rollback_files().is_empty());
        replica.stop();
    }
}

#[test]
fn a_folder_of_a_newer_format_is_refused_untouched() {
    let node = unpacked(RELEASED);
    set_settings(&node, FORMAT + 1, "anything");
    let before = fs::read(node.path(DATA)).unwrap();

    let refused = error_message(Running::start(&mut node.serve_command(&[])).finish());
    assert!(refused.contains("upgrade seqfeed"), "{refused}");
    assert!(fs::read(node.path(DATA)).unwrap() == before);
    assert_eq!(fs::read_dir(node.path("data")).unwrap().count(), 1);
}

#[test]
fn a_position_of_a_newer_format_is_refused_untouched() {
    let node = Node::single();
    node.put("k", "v");
    // Every format has a kind, a version, its fields and a checksum.
    let mut newer = fs::read(fixture(RELEASED).join("position")).unwrap();
    newer.truncate(newer.len() - 4);
    newer[1] = FORMAT as u8 + 1;
    newer.extend(crc32fast::hash(&newer).to_be_bytes());
    fs::write(node.path("position"), &newer).unwrap();

    let output = tail_command(&node, "position");
    assert!(output.stdout.is_empty() && error_message(output).contains("upgrade seqfeed"));
    assert_eq!(fs::read(node.path("position")).unwrap(), newer);
}

#[test]
fn a_node_that_was_replaced_under_format_1_follows_its_successor() {
    // Both are active in term 0, and neither has the other among its peers.
    let (mut old, mut new) = (unpacked(1), unpacked(1));
    new.start(&["--name", "c"]);
    ok(&["confirm", &new.address]);
    new.put_plainly("later", "v");
    let settings = json!({"name": "b", "partitions": 2, "replica_of": new.address, "sources": {}});
    set_settings(&old, 1, &settings.to_string());

    old.start(&["--replica-of", &new.address]);
    assert!(old.all_are("role", "replica"));
    old.until_caught_up_with(&new);
}
