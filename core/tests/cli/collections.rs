//! Collections belong to the cluster, whichever node meets them first.

use redb::{Database, TableDefinition};
use seqfeed::dcp::wire::{Frame, Opcode, Status};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Role, partition_of};

use crate::support::*;

const COLLECTIONS: u16 = 0x12;

pub fn key_in(partition: u16) -> String {
    let mut keys = (0..).map(|n| format!("k{n}"));
    let is_in = |key: &String| partition_of(key.as_bytes(), 2) == partition;
    keys.find(is_in).unwrap()
}

/// Returns "a", which is active for partition 0, and "b", for partition 1. Each follows the other.
pub fn split_pair(options: &[&str], has_topology: bool) -> (Node, Node) {
    let a = Node::with(&[&["--name", "a", "--partitions", "2"], options].concat());
    let b = Node::replica("b", &a.address);
    if has_topology {
        a.set_topology(&["a", "b"], &[&b]);
    }
    ok(&["move", &a.address, &b.address, "--partition", "1"]);
    (a, b)
}

fn until_it_has(node: &Node, collection: &str) {
    until(|| {
        let get = ["get", &node.address, "k", "--collection", collection];
        !String::from_utf8_lossy(&with_input(&get, b"").stderr).contains("no such collection")
    });
}

pub fn put(node: &Node, partition: u16, collection: &str, value: &str) {
    let key = key_in(partition);
    ok(&[
        "put",
        &node.address,
        &key,
        value,
        "--collection",
        collection,
    ]);
}

/// Waits until the nodes are in step, moves everything to "a", and checks that each collection has
/// its own name as the value in both partitions.
fn assert_replicated(a: &Node, b: &Node, collections: &[&str]) {
    until(|| a.each("durable_seqno") == b.each("high_seqno"));
    until(|| b.each("durable_seqno") == a.each("high_seqno"));
    ok(&["move", &b.address, &a.address, "--partition", "1"]);
    ok(&["move", &a.address, &b.address, "--partition", "0"]);
    for &name in collections {
        for (node, key) in [(b, key_in(0)), (a, key_in(1))] {
            assert_eq!(
                ok(&["get", &node.address, &key, "--collection", name]),
                name
            );
        }
    }
}

#[test]
fn a_collection_of_one_node_of_a_split_pair_takes_durable_writes_on_the_other() {
    // The other node must hear of the collection whether or not a write follows its announcement.
    for has_plain_write in [true, false] {
        let (mut a, b) = split_pair(&[], true);
        a.stop();
        a.start(&["--collection", "users"]);
        ok(&["confirm", &a.address, "--partition", "0"]);
        if has_plain_write {
            a.put_plainly(&key_in(0), "v");
        }
        until_it_has(&b, "users");
        put(&b, 1, "users", "users");
        put(&a, 0, "users", "users");
        assert_replicated(&a, &b, &["users"]);
    }
}

#[test]
fn collections_that_two_nodes_add_while_apart_stay_apart() {
    let (mut a, mut b) = split_pair(&[], false);
    b.stop();
    a.stop();
    a.start(&["--collection", "users", "--collection", "both"]);
    put(&a, 0, "users", "users");
    put(&a, 0, "both", "both");
    a.stop();
    b.start(&["--collection", "both", "--collection", "orders"]);
    put(&b, 1, "orders", "orders");
    put(&b, 1, "both", "both");
    a.start(&[]);
    until_it_has(&a, "orders");
    until_it_has(&b, "users");
    put(&a, 0, "orders", "orders");
    put(&b, 1, "users", "users");
    assert_replicated(&a, &b, &["users", "orders", "both"]);
}

#[test]
fn a_new_collection_is_usable_as_soon_as_its_node_is_confirmed() {
    let (mut a, _b) = Node::pair("2");
    a.stop();
    a.start(&["--collection", "users"]);
    ok(&["confirm", &a.address]);
    for partition in 0..2 {
        put(&a, partition, "users", "durable");
    }
}

/// Returns the statuses of a plain SET, a durable one and a GET, in partition 0.
fn statuses_in(node: &Node, mut collection: u32) -> [Status; 3] {
    let mut key = Vec::new();
    while collection >= 0x80 {
        key.push(collection as u8 | 0x80);
        collection >>= 7;
    }
    key.push(collection as u8);
    key.extend(key_in(0).bytes());
    let set = Frame {
        extras: &[0; 8],
        ..request(Opcode::SET, &key, b"v")
    };
    let durable_set = Frame {
        framing: &[0x11, 1],
        ..set
    };
    let mut client = Raw::connect(&node.address).hello(&[COLLECTIONS]);
    [set, durable_set, request(Opcode::GET, &key, b"")].map(|frame| client.status_of(frame))
}

#[test]
fn a_request_in_a_dropped_collection_is_refused_and_the_drop_reaches_the_other_node() {
    let (mut a, mut b) = split_pair(&["--collection", "users"], false);
    put(&a, 0, "users", "old");
    put(&b, 1, "users", "old");
    until(|| a.each("durable_seqno") == b.each("high_seqno"));
    b.stop();
    a.stop();
    // `drop-collection` needs every node, but a program that embeds the library does not.
    let options = Options::new(Config::new().partitions(2));
    let feed = RedbFeed::attach(Database::open(a.path(DATA)).unwrap(), options).unwrap();
    feed.engine().set_role(0, Role::Active).unwrap();
    let dropped = feed.collection("users").unwrap();
    let table = TableDefinition::<&[u8], &[u8]>::new("users");
    feed.drop_table(table).unwrap();
    feed.close().unwrap();

    // Partition 1 still holds the table, whose name then goes to a new collection.
    for options in [&[][..], &["--collection", "users"]] {
        a.start(options);
        assert_eq!(statuses_in(&a, dropped), [Status::UNKNOWN_COLLECTION; 3]);
        a.put(&key_in(0), "v");
        a.stop();
    }
    a.start(&[]);
    let get = ["get", &a.address, &key_in(0), "--collection", "users"];
    error_message(with_input(&get, b""));
    put(&a, 0, "users", "users");
    b.start(&[]);
    until(|| b.each("durable_seqno")[0] == a.each("high_seqno")[0]);
    let get = ["get", &b.address, &key_in(1), "--collection", "users"];
    error_message(with_input(&get, b""));
    put(&b, 1, "users", "users");
    assert_replicated(&a, &b, &["users"]);
    assert_eq!(statuses_in(&b, dropped), [Status::UNKNOWN_COLLECTION; 3]);
}
