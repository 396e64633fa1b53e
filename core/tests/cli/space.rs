//! What a node's file costs: the space that it takes, and the bytes that the node reads.

use std::fs;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use seqfeed::dcp::wire::{Frame, Opcode, Status};

use crate::support::*;

/// Sends a request for each key, a hundred at a time.
fn for_keys(node: &Node, keys: Range<u32>, frame: Frame<'_>) {
    let mut client = Raw::connect(&node.address);
    for keys in Vec::from_iter(keys.map(|n| format!("{n:08}"))).chunks(100) {
        client.send(keys.iter().map(|key| Frame {
            key: key.as_bytes(),
            ..frame
        }));
        for _ in keys {
            assert_eq!(client.receive().unwrap().status(), Status::SUCCESS);
        }
    }
}

fn set(node: &Node, keys: Range<u32>, value_bytes: usize) {
    let value = Vec::from_iter((0..value_bytes).map(|_| fastrand::alphanumeric() as u8));
    let frame = Frame {
        extras: &[0; 8],
        ..request(Opcode::SET, b"", &value)
    };
    for_keys(node, keys, frame);
}

fn delete(node: &Node, keys: Range<u32>) {
    for_keys(node, keys, request(Opcode::DELETE, b"", b""));
}

/// Returns the bytes that the node has read so far, from its file and elsewhere.
fn read_bytes(node: &Node) -> u64 {
    let counts = fs::read_to_string(format!("/proc/{}/io", node.process().0.id())).unwrap();
    let count = counts.lines().find_map(|line| line.strip_prefix("rchar: "));
    count.unwrap().parse().unwrap()
}

/// Returns the disk space that 8 overwrites of every key leave in use.
fn bytes_after_overwrites(has_stalled_reader: bool) -> u64 {
    // The sockets' buffers must not hold the whole backfill.
    const KEYS: u32 = 1000;
    const VALUE_BYTES: usize = 16_000;
    let options = ["--partitions", "1", "--memory-mib", "2", "--log", "debug"];
    let mut node = Node::with(&options);
    set(&node, 0..KEYS, VALUE_BYTES);
    let tail = has_stalled_reader.then(|| {
        let mut tail = Running::start(&mut command(&["tail", &node.address]));
        let output = tail.0.stdout.as_mut().unwrap();
        output.read_exact(&mut [0]).unwrap();
        tail.signal("STOP");
        tail
    });
    for first in (0..8).flat_map(|_| (0..KEYS).step_by(100)) {
        // A socket can take more long after its reader has stopped, and the next view is then kept
        // for half a second too.
        until(|| {
            let log = node.log();
            log.matches("view is opened").count() == log.matches("view is closed").count()
        });
        set(&node, first..first + 100, VALUE_BYTES);
    }
    let views = node.log().matches("view is opened").count();
    println!("{views} views");
    assert_eq!(views > 0, has_stalled_reader);
    let bytes = fs::metadata(node.path(DATA)).unwrap().blocks() * 512;
    drop(tail);
    node.stop();
    bytes
}

#[test]
fn a_tail_that_stops_in_its_backfill_costs_little_disk() {
    let [alone, stalled] = [false, true].map(bytes_after_overwrites);
    println!("{stalled} bytes, against {alone} with no reader");
    assert!(stalled < alone * 3 / 2);
}

#[test]
fn compact_shrinks_a_stopped_nodes_file_and_changes_nothing_in_it() {
    let mut node = Node::single();
    set(&node, 0..2000, 4000);
    delete(&node, 0..1900);
    let (data, file) = (node.path("data"), node.path(DATA));
    let compact = ["compact", text(&data)];
    fails(&compact, "another process is using");
    let (documents, branches) = (node.documents(), node.each("failover_log"));
    node.kill();

    let length = || fs::metadata(&file).unwrap().len();
    let before = length();
    let message = ok(&compact);
    assert!(length() < before / 4, "{message}");
    let mib = before as f64 / f64::from(1 << 20);
    assert!(message.contains(&format!("took {mib:.2} MiB")), "{message}");
    node.start(&[]);
    assert_eq!(node.documents(), documents);
    // The one new branch is that of the start.
    let later = node.each("failover_log");
    assert_eq!(
        later[0].as_array().unwrap()[1..],
        branches[0].as_array().unwrap()[..]
    );
}

#[test]
fn compact_refuses_a_damaged_store_and_makes_no_new_one() {
    let mut node = Node::single();
    node.put("k", "a value to damage");
    node.stop();
    let mut bytes = fs::read(node.path(DATA)).unwrap();
    while let Some(at) = bytes.windows(6).position(|found| found == b"damage") {
        bytes[at] ^= 1;
    }
    fs::write(node.path(DATA), &bytes).unwrap();
    fails(&["compact", text(&node.path("data"))], "damaged");
    assert!(fs::read(node.path(DATA)).unwrap() == bytes);

    fs::remove_file(node.path(DATA)).unwrap();
    fails(&["compact", text(&node.path("data"))], "cannot open");
    assert!(!node.path(DATA).exists());
}

/// With no cache, a search of the history for each key shows as reads. Only the larger number of
/// keys is enough to be compacted. Its B-trees are deeper, so it reads 14 times as much even
/// without that search, and 34 times with it.
#[test]
fn deletions_do_not_search_the_compacted_history() {
    let [few, many] = [1000, 10_000].map(|keys| {
        let node = Node::with(&["--partitions", "1", "--cache-mib", "0"]);
        set(&node, 0..keys, 250);
        let before = read_bytes(&node);
        delete(&node, 0..keys);
        read_bytes(&node) - before
    });
    println!("{many} bytes, against {few}");
    assert!(many <= 20 * few);
}
