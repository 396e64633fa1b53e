//! A small divergence is undone key by key.

use std::sync::{Arc, Mutex};

use seqfeed::dcp::StreamFailure;
use seqfeed::{DurabilityLevel, Edit, Event, Request, Role, Seqno, SyncWrite, Topology};

use crate::link::Link;
use crate::node::*;

/// Brings `old` in step with `new`, which must take one repair and a few KiB.
fn rejoin(old: &Node, new: &Node, bound: Seqno) {
    let mut link = Link::new(&new.feed, &old.feed);
    link.converge();
    assert_eq!(link.rollbacks, [bound]);
    assert_eq!((link.repair_requests, &link.starts[1..]), (1, &[bound][..]));
    assert!(link.received_bytes < 4096, "{}", link.received_bytes);
    old.assert_equals(new);
}

#[test]
fn two_diverged_keys_of_20_000_cost_a_few_kib_downstream_too() {
    let ([old, new], downstream) = (pair(20_000), Node::new(Role::Replica));
    let (bound, engine) = (Seqno(20_000), old.feed.engine());
    let at_bound = engine.subscribe(Request::from_now()).unwrap().positions();
    put(&old.feed, [7, 19_000], "lost");
    Link::new(&old.feed, &downstream.feed).converge();
    let mut ahead = engine.subscribe(Request::from_now()).unwrap();

    fail_over(&old.feed, &new.feed);
    put(&new.feed, [7, 20_000], "later");
    rejoin(&old, &new, bound);
    rejoin(&downstream, &old, bound);

    match next(&mut ahead) {
        Some(Event::Rollback(rollback)) => assert_eq!(rollback.bound(), bound),
        other => panic!("expected a rollback, not {other:?}"),
    }
    let mut reader = engine.subscribe(at_bound).unwrap();
    let Some(Event::Batch(batch)) = next(&mut reader) else {
        panic!("a reader at the bound has lost nothing");
    };
    let keys = Vec::from_iter(batch.changes().map(|change| change.key().to_vec()));
    assert_eq!(keys, [key(7), key(20_000)]);
}

#[test]
fn a_live_reader_at_the_bound_is_not_rolled_back() {
    let [old, new] = pair(100);
    let mut reader = old.feed.engine().subscribe(Request::from_now()).unwrap();
    put(&old.feed, [1], "lost");
    fail_over(&old.feed, &new.feed);
    put(&new.feed, [2], "later");
    let mut link = Link::new(&new.feed, &old.feed);
    link.run_until(|link| link.starts.len() == 2);
    assert!(!matches!(reader.try_recv(), Ok(Some(_))));
    link.converge();
    let Some(Event::Batch(batch)) = next(&mut reader) else {
        panic!("the reader has lost nothing");
    };
    assert_eq!(Vec::from_iter(batch.changes().map(|c| c.key())), [key(2)]);
}

#[test]
fn puts_deletes_and_new_keys_are_undone_for_a_source_with_no_new_write() {
    let [old, new] = pair(500);
    let bound = remove(&old.feed, [3]);
    Link::new(&old.feed, &new.feed).converge();
    put(&old.feed, [1, 3, 900], "lost");
    remove(&old.feed, [2]);
    fail_over(&old.feed, &new.feed);
    rejoin(&old, &new, bound);

    // The tombstone is back too, for a reader that has yet to see it.
    let request = Request::from_start().until_now();
    let (mut reader, mut last) = (old.feed.engine().subscribe(request).unwrap(), None);
    while let Some(Event::Batch(batch)) = next(&mut reader) {
        last = batch
            .changes()
            .last()
            .map(|c| (c.seqno(), c.op().is_tombstone()));
    }
    assert_eq!(last, Some((bound, true)));
}

/// Returns a former active node with keys that its successor has since changed, and the bound.
fn both_changed() -> (Node, Node, Seqno) {
    let [old, new] = pair(500);
    put(&old.feed, [1, 2, 3, 900], "lost");
    remove(&old.feed, [4]);
    fail_over(&old.feed, &new.feed);
    put(&new.feed, [1, 4, 900], "later");
    remove(&new.feed, [2, 5]);
    (old, new, Seqno(500))
}

#[test]
fn a_replica_is_not_consistent_until_it_has_the_keys_that_its_source_has_changed() {
    let (old, new, bound) = both_changed();
    let mut link = Link::new(&new.feed, &old.feed);
    link.run_until(|link| link.starts.len() == 2);
    let (rows, is_consistent) = old.read();
    assert_eq!((rows.len(), &rows[&key(3)][..]), (497, &b"shared"[..]));
    assert!(!is_consistent && !info(&old.feed).consistent);
    assert!(old.feed.engine().set_role(0, Role::Active).is_err());

    let expected = new.read().0;
    link.run_until(|_| {
        let (rows, is_consistent) = old.read();
        assert!(!is_consistent || rows == expected);
        is_consistent
    });
    link.converge();
    assert_eq!(link.starts[1..], [bound]);
    old.assert_equals(&new);
}

#[test]
fn a_repair_that_a_restart_cuts_short_is_not_taken_for_a_position() {
    let (old, new, _) = both_changed();
    Link::new(&new.feed, &old.feed).run_until(|link| link.starts.len() == 2);
    let old = old.reattach([]);
    assert!(!old.read().1);
    let mut link = Link::new(&new.feed, &old.feed);
    link.converge();
    assert_eq!(link.starts, [Seqno::ZERO; 2]);
    old.assert_equals(&new);
}

#[test]
fn an_interrupted_repair_keeps_its_rows_until_a_source_has_been_checked() {
    let (old, new, _) = both_changed();
    Link::new(&new.feed, &old.feed).run_until(|link| link.starts.len() == 2);
    let (before, unrelated) = (old.read(), Node::new(Role::Active));
    put(&unrelated.feed, [1], "other");
    let mut link = Link::new(&unrelated.feed, &old.feed);
    link.run_until(|link| !link.failures.is_empty());
    assert!(matches!(link.failures[0], StreamFailure::Guard(_)));
    assert!(before.0.len() == 497 && old.read() == before);
    Link::new(&new.feed, &old.feed).converge();
    old.assert_equals(&new);
}

#[test]
fn a_key_is_repaired_in_its_own_collection_and_with_its_metadata() {
    let [old, new] = pair(100);
    old.feed.create_table(NOTES).unwrap();
    put_with_metadata(&old, NOTES, 1, "note");
    put_with_metadata(&old, USERS, 2, "user");
    Link::new(&old.feed, &new.feed).converge();
    let bound = info(&old.feed).high_seqno;
    for (table, number) in [(NOTES, 1), (NOTES, 3), (USERS, 2)] {
        put_with_metadata(&old, table, number, "lost");
    }
    fail_over(&old.feed, &new.feed);
    rejoin(&old, &new, bound);
    assert_eq!(old.read_in(NOTES), new.read_in(NOTES));
}

#[test]
fn a_tombstone_that_the_source_has_purged_raises_the_purge_seqno() {
    let [old, new] = pair(500);
    let bound = remove(&old.feed, [3]);
    Link::new(&old.feed, &new.feed).converge();
    put(&old.feed, [3], "lost");
    fail_over(&old.feed, &new.feed);
    assert_eq!(new.feed.engine().purge(0, bound).unwrap(), bound);
    rejoin(&old, &new, bound);
    assert_eq!(info(&old.feed).purge_seqno, bound);
}

#[test]
fn a_collection_that_only_the_source_has_changed_comes_with_the_stream() {
    let [old, new] = pair(500);
    put(&old.feed, [1], "lost");
    fail_over(&old.feed, &new.feed);
    let id = new.feed.create_table(NOTES).unwrap();
    rejoin(&old, &new, Seqno(500));
    assert_eq!(old.feed.collection("notes"), Some(id));
}

fn prepare(node: &Node, number: u32) -> SyncWrite {
    let (engine, key) = (node.feed.engine(), key(number));
    let edit = Edit::put(&key, b"prepared");
    engine.prepare(0, edit, DurabilityLevel::Majority).unwrap()
}

#[test]
fn the_open_prepares_are_those_of_the_source() {
    for has_new_write in [false, true] {
        let [old, new] = pair(500);
        // The third node never answers, so the prepares stay open.
        let topology = |nodes: [&str; 2]| Topology::new(nodes).unwrap();
        let set_topology = |node: &Node, nodes| {
            node.feed.engine().set_topology(0, topology(nodes)).unwrap();
        };
        set_topology(&old, ["a", "c"]);
        let _shared = prepare(&old, 1);
        Link::new(&old.feed, &new.feed).converge();
        let _lost = prepare(&old, 2);
        put(&old.feed, [3], "lost");
        fail_over(&old.feed, &new.feed);
        if has_new_write {
            set_topology(&new, ["b", "c"]);
            put(&new.feed, [4], "later");
        }
        rejoin(&old, &new, Seqno(501));
        assert_eq!(info(&old.feed).open_prepares, 1);

        // The commit has no value, so the replica needs its prepare.
        let mut link = Link::new(&new.feed, &old.feed);
        link.run_until(|link| link.received_bytes > 0 && !link.starts.is_empty());
        let alone = Topology::new(["n"]).unwrap();
        new.feed.engine().set_topology(0, alone).unwrap();
        until(|| info(&new.feed).open_prepares == 0 && new.read().0[&key(1)] == b"prepared");
        link.run_until(|_| info(&old.feed).open_prepares == 0);
        assert!(link.failures.is_empty() && old.read().0 == new.read().0);
    }
}

#[test]
fn a_replica_whose_repair_is_unfinished_does_not_count_in_a_majority() {
    let [source, replica] = pair(100);
    let engine = source.feed.engine();
    let topology = Topology::new(["a", "b", "c", "d"]).unwrap();
    engine.set_topology(0, topology).unwrap();
    let _write = prepare(&source, 7);
    let acknowledge = |node: &Node, name| {
        Link::between(engine, node.feed.engine(), name).run_until(|link| link.acked == Seqno(101));
    };
    acknowledge(&replica, "b");

    let replica = replica.reattach([(1, Some("changed"))]);
    let mut link = Link::new(&source.feed, &replica.feed);
    link.run_until(|link| link.repair_requests == 1);
    put(&source.feed, [1], "later");
    let starts = link.starts.len();
    link.run_until(|link| link.starts.len() > starts);
    link.poll_producer().unwrap();
    assert!(!link.has_started_over() && !info(&replica.feed).is_whole());

    acknowledge(&Node::new(Role::Replica), "c");
    // This node is not in the topology. To serve it, the writer thread must get past the last ack.
    acknowledge(&Node::new(Role::Replica), "x");
    assert_eq!(info(&source.feed).open_prepares, 1);
    link.run_until(|_| info(&source.feed).open_prepares == 0);
}

#[test]
fn the_discard_handler_gets_the_lost_changes_once() {
    let (old, new, bound) = both_changed();
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&calls);
    old.feed.engine().on_discard(move |discarded| {
        let mut count = 0;
        discarded.for_each(|_| {
            count += 1;
            Ok(())
        })?;
        seen.lock().unwrap().push(count);
        Ok(())
    });
    rejoin(&old, &new, bound);
    assert_eq!(*calls.lock().unwrap(), [5]);
}

#[test]
#[cfg(feature = "fjall")]
fn a_replica_on_fjall_is_repaired_too() {
    use seqfeed::stores::fjall::{FjallFeed, Options};

    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [old, new] = [(0, Role::Active), (1, Role::Replica)].map(|(index, role)| {
        let database = fjall::Database::builder(folders[index].path()).open();
        let config = seqfeed::Config::new().partitions(1).role(role);
        FjallFeed::attach(database.unwrap(), <Options>::new(config).table("users")).unwrap()
    });
    let bound = put(&old, 0..20_000, "shared");
    Link::new(&old, &new).converge();
    put(&old, [7, 19_000], "lost");
    fail_over(&old, &new);
    put(&new, [7], "later");
    let mut link = Link::new(&new, &old);
    link.converge();
    assert!(link.starts[1..] == [bound] && link.received_bytes < 4096);
    assert!(history(&old) == history(&new));
    let txn = old.begin_write().unwrap();
    let row = txn.open_table("users").unwrap().get(&key(19_000)).unwrap();
    assert_eq!(row.unwrap(), b"shared");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg(feature = "net")]
async fn a_follower_is_repaired_through_a_server() {
    use seqfeed::net::{Follower, FollowerConfig, Server, ServerConfig};

    let [old, new] = pair(2000);
    put(&old.feed, [1, 2], "lost");
    fail_over(&old.feed, &new.feed);
    let high = put(&new.feed, [2, 3, 4], "later");
    let server = Server::new(new.feed.engine(), ServerConfig::new("new")).unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(server.clone().serve(listener));
    let follower = Follower::new(old.feed.engine(), FollowerConfig::new("old")).unwrap();
    follower.follow(&address, [0]).await.unwrap();
    until(|| info(&old.feed).durable_seqno == high);
    old.assert_equals(&new);
    let sent_bytes = server.stats().sent_bytes;
    assert!(sent_bytes < 8192, "{sent_bytes}");
}
