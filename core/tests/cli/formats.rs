//! What the command stores: a node's folder, and the position of `tail`.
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

use redb::{CompactionMode, Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde_json::json;

use crate::link::Link;
use crate::support::*;

const FORMAT: u32 = 2;
/// The newest format that has a fixture.
const RELEASED: u32 = 1;
/// The fixture's store, compressed in Snappy's frame format.
const PACKED_DATA: &str = "seqfeed.redb.sz";
const SETTINGS: TableDefinition<(), (u32, &str)> = TableDefinition::new("serve.settings");

fn fixture(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/cli/fixtures/format-{format}"))
}

/// Returns a node that has the fixture's files, and has not been started.
fn unpacked(format: u32) -> Node {
    let (node, fixture) = (Node::new(), fixture(format));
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
fn contents(node: &mut Node) -> String {
    node.start(&[]);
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

#[test]
#[ignore = "it writes a fixture"]
fn write_the_fixture() {
    let mut a = Node::with(&["--name", "a", "--partitions", "2", "--collection", "orders"]);
    let mut b = Node::with(&["--name", "b", "--replica-of", &a.address]);
    ok(&["topology", &a.address, "a", "b"]);
    for key in ["kept", "replaced", "deleted", "café"] {
        a.put(key, "first");
    }
    tail(&a, "position");
    ok(&["move", &a.address, &b.address]);
    b.put("replaced", "{\"n\":2}");
    ok(&["delete", &b.address, "deleted"]);
    ok(&["put", &b.address, "durable", "", "--durability", "majority"]);
    ok(&[
        "put",
        &b.address,
        "kept",
        "elsewhere",
        "--collection",
        "orders",
    ]);
    a.stop();
    b.stop();

    let folder = fixture(FORMAT);
    fs::create_dir_all(folder.parent().unwrap()).unwrap();
    fs::create_dir(&folder).expect("a fixture is written only once");
    Database::open(b.path(DATA))
        .unwrap()
        .compact(CompactionMode::default())
        .unwrap();
    let mut packed =
        snap::write::FrameEncoder::new(File::create(folder.join(PACKED_DATA)).unwrap());
    io::copy(&mut File::open(b.path(DATA)).unwrap(), &mut packed).unwrap();
    packed.into_inner().unwrap();
    fs::copy(a.path("position"), folder.join("position")).unwrap();
    fs::write(folder.join("contents.txt"), contents(&mut unpacked(FORMAT))).unwrap();
}

#[test]
fn the_files_of_every_format_are_read_whole_and_can_be_written_to() {
    for format in 1..=RELEASED {
        let mut node = unpacked(format);
        let expected = fs::read_to_string(fixture(format).join("contents.txt")).unwrap();
        assert_eq!(contents(&mut node), expected);
        assert!(node.log().contains("is being migrated from format"));
        node.put_plainly("new", "v");
        assert_eq!(json_lines(&tail(&node, "position"))[0]["key"], "new");
        node.stop();
    }
}

/// Returns the format of a stopped node's folder, and that of its feed.
fn formats(node: &Node) -> [u32; 2] {
    let database = Database::open(node.path(DATA)).unwrap();
    let txn = database.begin_read().unwrap();
    let meta = TableDefinition::<&str, &[u8]>::new("seqfeed.meta");
    let (meta, settings) = (txn.open_table(meta), txn.open_table(SETTINGS));
    let (meta, settings) = (meta.unwrap(), settings.unwrap());
    let of_feed = meta.get("format").unwrap().unwrap();
    let of_feed = u32::from_le_bytes(of_feed.value().try_into().unwrap());
    [settings.get(()).unwrap().unwrap().value().0, of_feed]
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
    let database = Database::open(node.path(DATA)).unwrap();
    let txn = database.begin_write().unwrap();
    txn.open_table(SETTINGS)
        .unwrap()
        .insert((), (FORMAT + 1, "anything"))
        .unwrap();
    txn.commit().unwrap();
    drop(database);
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
    let database = Database::open(old.path(DATA)).unwrap();
    let txn = database.begin_write().unwrap();
    let row = (1, &*settings.to_string());
    txn.open_table(SETTINGS).unwrap().insert((), row).unwrap();
    txn.commit().unwrap();
    drop(database);

    old.start(&["--replica-of", &new.address]);
    assert!(old.all_are("role", "replica"));
    old.until_caught_up_with(&new);
}
