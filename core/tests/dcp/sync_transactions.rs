//! Synchronous transactions: several keys that commit together or not at all.

use std::time::Duration;

use seqfeed::DurabilityLevel::Majority;
use seqfeed::dcp::wire::{Body, OpenFlags, StreamFlags, StreamRequest};
use seqfeed::dcp::{ConsumerConfig, Features};
use seqfeed::{
    Ambiguous, Edit, PrepareError, Request, Role, Seqno, StageError, Store, SyncWrite, Topology,
};

use crate::harness::*;

const KEYS: [&str; 3] = ["x", "y", "z"];
const TIMEOUT: Duration = Duration::from_secs(30);

fn try_transact(node: &Node, edits: &[Edit<'_>]) -> Result<SyncWrite, PrepareError> {
    let mut prepares = node.engine.begin_prepares().unwrap();
    let write = prepares.add_transaction(0, edits, Majority);
    prepares.commit().unwrap();
    write
}

fn transact(node: &Node) -> SyncWrite {
    try_transact(node, &KEYS.map(|key| Edit::put(key.as_bytes(), b"v"))).unwrap()
}

fn keys_held(node: &Node) -> usize {
    KEYS.into_iter().filter_map(|key| node.get(key)).count()
}

#[test]
fn its_keys_stay_locked_and_unseen_until_all_commit_in_one_batch() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    let mut feed = replica.subscribe(Request::from_start());
    relay.up.held = true;
    let mut write = transact(&source);
    relay.settle();
    assert_eq!((write.prepared_seqno(), write.outcome()), (Seqno(3), None));
    assert_eq!((keys_held(&source), keys_held(&replica)), (0, 0));
    let plain = source.partition(0);
    let plain = plain.begin().unwrap();
    assert!(KEYS.iter().all(|key| plain.is_locked(0, key.as_bytes())));
    plain.abort();

    relay.release();
    relay.settle();
    assert_eq!(write.outcome(), Some(Ok(Seqno(6))));
    assert_eq!((keys_held(&source), keys_held(&replica)), (3, 3));
    let mut batches = std::iter::repeat_with(|| {
        seqnos(&next_batch(&mut feed, &mut replica.stepper.borrow_mut()))
    });
    assert_eq!(batches.find(|batch| !batch.is_empty()).unwrap(), [4, 5, 6]);
}

/// Connects as node "b", and asks for transactions.
fn taking_part(source: &Node) -> Client<'_> {
    let controls = [
        ("enable_noop", "true"),
        ("enable_sync_writes", "true"),
        ("consumer_name", "b"),
        ("seqfeed_transactions", "true"),
    ];
    Client::with(source, Features::default(), OpenFlags::empty(), &controls)
}

fn resuming(source: &Node, seqno: u64, flags: StreamFlags) -> StreamRequest<'static> {
    let uuid = source.info().failover_log[0].uuid;
    StreamRequest {
        flags,
        ..from(uuid, seqno)
    }
}

#[test]
fn a_later_ack_counts_only_if_an_earlier_stream_had_its_prepares() {
    for (had_them, expected) in [(true, Ok(Seqno(8))), (false, Err(Ambiguous::Timeout))] {
        let source = Node::leading(["a", "b"]);
        let mut earlier = match had_them {
            true => taking_part(&source),
            false => Client::replicating(&source, "b"),
        };
        earlier.stream(from(0, 0));
        let mut write = transact(&source);
        source.put("k", "v");
        assert!(earlier.recv().ends_with("put 4"));
        drop(earlier);

        let mut peer = taking_part(&source);
        peer.stream(resuming(&source, 4, StreamFlags::empty()));
        let _single = source.prepare("m", "v", Majority);
        assert!(peer.recv().ends_with("prepare 5"));
        peer.send(Body::SeqnoAck(Seqno(5)));
        source.pass(TIMEOUT);
        assert_eq!(write.outcome(), Some(expected));
    }
}

#[test]
fn the_late_end_of_a_dead_connection_does_not_stop_a_replica_from_counting() {
    let source = Node::leading(["a", "b"]);
    let (mut dead, mut second) = (taking_part(&source), taking_part(&source));
    dead.stream(from(0, 0));
    second.stream(from(0, 0));
    let mut write = transact(&source);
    assert!(second.recv().contains("prepare 3"));
    drop((second, dead));

    let mut third = taking_part(&source);
    third.stream(resuming(&source, 3, StreamFlags::empty()));
    third.send(Body::SeqnoAck(Seqno(3)));
    source.pass(TIMEOUT);
    assert_eq!(write.outcome(), Some(Ok(Seqno(6))));
}

#[test]
fn a_later_ack_does_not_count_for_a_collection_that_an_earlier_stream_left_out() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::open(&source, &replica, ConsumerConfig::new("b"), Features::NONE);
    relay.add_stream(StreamFlags::empty());
    let edit = in_collection(8, Edit::put(b"k", b"v"));
    let mut unsent = try_transact(&source, &[edit]).unwrap();
    source.put("k", "v");
    relay.settle();
    drop(relay);

    let mut sent = source.prepare("m", "v", Majority);
    replica.copy_from(&source, "b");
    source.pass(TIMEOUT);
    assert_eq!(unsent.outcome(), Some(Err(Ambiguous::Timeout)));
    assert_eq!(sent.outcome(), Some(Ok(Seqno(5))));
}

#[test]
fn a_peer_that_has_passed_its_prepares_unseen_cannot_take_it_over() {
    let source = Node::leading(["a", "b"]);
    let _write = transact(&source);
    let mut stock = Client::replicating(&source, "b");
    assert_eq!(stock.stream(from(0, 0)), "memory 0-3, advance 3");
    drop(stock);
    let request = resuming(&source, 3, StreamFlags::TAKEOVER);
    assert_eq!(
        taking_part(&source).stream(request),
        "STREAM_REQUEST ETMPFAIL"
    );

    source.store.sync().unwrap();
    let restarted = source.crashed();
    restarted.engine.set_role(0, Role::Active).unwrap();
    assert_eq!(
        taking_part(&restarted).stream(request),
        "STREAM_REQUEST ETMPFAIL"
    );
    set_topology(&restarted, [Some("a")]);
    assert!(
        taking_part(&restarted)
            .stream(request)
            .contains("commit 4 of 1")
    );
}

#[test]
fn an_ack_of_only_some_of_its_prepares_commits_none() {
    let source = Node::leading(["a", "b"]);
    let mut peer = taking_part(&source);
    peer.stream(from(0, 0));
    let mut write = transact(&source);
    assert_eq!(peer.recv(), "memory 0-3, prepare 1, prepare 2, prepare 3");
    assert_eq!(peer.send(Body::SeqnoAck(Seqno(2))), "");
    source.pass(TIMEOUT);
    assert_eq!(
        peer.recv(),
        "memory 4-6, abort 4 of 1, abort 5 of 2, abort 6 of 3"
    );
    assert_eq!(write.outcome(), Some(Err(Ambiguous::Timeout)));
    assert_eq!((keys_held(&source), source.info().open_prepares), (0, 0));
}

#[test]
fn a_stock_replica_gets_only_the_commits_and_does_not_count() {
    let source = Node::leading(["a", "b"]);
    let mut stock = Client::replicating(&source, "b");
    stock.stream(from(0, 0));
    let mut write = transact(&source);
    let _single = source.prepare("k", "v", Majority);
    assert_eq!(stock.recv(), "memory 0-3, advance 3, memory 4-4, prepare 4");
    assert_eq!(stock.send(Body::SeqnoAck(Seqno(4))), "");
    assert_eq!(write.outcome(), None);

    set_topology(&source, [Some("a")]);
    assert_eq!(
        stock.recv(),
        "memory 5-8, put 5, put 6, put 7, commit 8 of 4"
    );
    assert_eq!(write.outcome(), Some(Ok(Seqno(7))));
}

#[test]
fn a_stock_peer_gets_no_prepare_from_disk_and_no_abort() {
    let source = Node::leading(["a", "b"]);
    source.put("k", "v");
    let _write = transact(&source);
    source.evict();
    let controls = [("enable_sync_writes", "true")];
    let mut stock = Client::with(&source, Features::NONE, OpenFlags::empty(), &controls);
    let refused = stock.send(control("seqfeed_transactions", "true"));
    assert_eq!(refused, "CONTROL EINVAL");
    assert_eq!(stock.stream(from(0, 0)), "disk 0-1, put 1");
    source.pass(TIMEOUT);
    assert_eq!((&*stock.recv(), source.info().open_prepares), ("", 0));
}

#[test]
fn only_a_peer_that_has_its_prepares_can_take_it_over() {
    let (source, replica) = (Node::leading(["a", "c", "d"]), Node::replica());
    let mut write = transact(&source);
    let request = resuming(&source, 3, StreamFlags::TAKEOVER);
    let refusal = Client::replicating(&source, "c").stream(request);
    assert_eq!(refusal, "STREAM_REQUEST ETMPFAIL");

    let mut relay = Relay::following(&source, &replica);
    relay.start_takeover();
    relay.settle();
    assert_eq!(write.outcome(), Some(Err(Ambiguous::Interrupted)));
    assert_eq!((replica.role(), keys_held(&replica)), (Role::Active, 0));
    set_topology(&replica, [Some("b")]);
    assert_eq!(keys_held(&replica), 3);
}

#[test]
fn it_stays_one_through_a_backfill_a_restart_and_a_promotion() {
    let (source, replica) = (Node::leading(["a", "c"]), Node::replica());
    let _write = transact(&source);
    source.evict();
    replica.copy_from(&source, "b");
    let promoted = replica.crashed();
    promoted.engine.set_role(0, Role::Active).unwrap();
    let mut stock = Client::replicating(&promoted, "c");
    assert_eq!(stock.stream(from(0, 0)), "disk 0-3, advance 3");
    promoted.engine.commit_inherited(0).unwrap();
    assert_eq!(stock.recv(), "memory 4-6, put 4, put 5, put 6");
}

/// Promotes a replica that has stored everything before the message `cut_at`.
fn promote_at(cut_at: &str, times_out: bool) -> Node {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let config = ConsumerConfig::new("b").batch_bytes(1);
    let mut relay = Relay::following_as(&source, &replica, config);
    relay.up.held = times_out;
    let _write = transact(&source);
    if times_out {
        relay.settle();
        source.pass(TIMEOUT);
    }
    relay.run_until_down(cut_at);
    relay.down.held = true;
    relay.settle();
    drop(relay);
    assert!(!replica.info().consistent, "{cut_at}");
    replica.engine.promote_accepting_loss(0).unwrap();
    replica
}

#[test]
fn a_promotion_with_only_some_of_its_prepares_aborts_them() {
    let alone = promote_at("prepare 3", false);
    alone.engine.commit_inherited(0).unwrap();
    assert_eq!((keys_held(&alone), alone.info().open_prepares), (0, 0));

    // The next transaction's prepares do not complete the first.
    let leader = promote_at("prepare 3", false);
    let topology = Topology::new(["b"]).unwrap();
    leader.engine.set_topology(0, topology).unwrap();
    let mut next = try_transact(&leader, &[Edit::put(b"m", b""), Edit::put(b"n", b"")]).unwrap();
    leader.work();
    assert_eq!(next.outcome(), Some(Ok(Seqno(8))));
    assert_eq!((keys_held(&leader), leader.info().open_prepares), (0, 0));
}

#[test]
fn a_promotion_with_only_some_of_its_commits_or_aborts_writes_the_rest() {
    for (cut_at, times_out, keys) in [("commit 5 of 2", false, 3), ("abort 6 of 3", true, 0)] {
        let node = promote_at(cut_at, times_out);
        assert_eq!((keys_held(&node), node.info().open_prepares), (keys, 0));
    }
}

/// The replica holds a transaction's prepares, and is cut off while `meanwhile` runs. It then gets a
/// snapshot from disk up to the message `cut_at`, restarts, and is promoted.
fn promote_from_disk_at(cut_at: Option<&str>, meanwhile: impl Fn(&Node)) -> [Option<String>; 3] {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    relay.up.held = true;
    let _write = transact(&source);
    relay.settle();
    drop(relay);
    meanwhile(&source);
    source.evict();

    let config = ConsumerConfig::new("c").batch_bytes(1);
    let mut relay = Relay::open(&source, &replica, config, Features::default());
    relay.add_stream(StreamFlags::empty());
    if let Some(cut_at) = cut_at {
        relay.run_until_down(cut_at);
        relay.down.held = true;
    }
    relay.settle();
    drop(relay);
    assert_eq!(replica.info().consistent, cut_at.is_none());
    let promoted = replica.crashed();
    promoted.engine.promote_accepting_loss(0).unwrap();
    promoted.engine.commit_inherited(0).unwrap();
    KEYS.map(|key| promoted.get(key))
}

fn values(values: [&str; 3]) -> [Option<String>; 3] {
    values.map(|value| Some(value.into()))
}

#[test]
fn a_promotion_with_only_some_of_its_rows_from_disk_writes_the_rest() {
    let commit = |source: &Node| set_topology(source, [Some("a")]);
    let promoted = promote_from_disk_at(Some("put 5"), commit);
    assert_eq!(promoted, values(["v"; 3]));

    let overwrite = |source: &Node| {
        commit(source);
        source.put("x", "newer");
        source.put("y", "lost");
    };
    let promoted = promote_from_disk_at(Some("put 8"), overwrite);
    assert_eq!(promoted, values(["newer", "v", "v"]));
}

#[test]
fn a_promotion_writes_none_of_one_that_a_snapshot_from_disk_shows_to_be_aborted() {
    let retry = |source: &Node| {
        source.pass(TIMEOUT);
        drop(transact(source));
    };
    let promoted = promote_from_disk_at(Some("prepare 8"), retry);
    assert_eq!(promoted, [None, None, None]);

    let go_on = |source: &Node| {
        source.pass(TIMEOUT);
        source.put("m", "v");
        source.put("n", "v");
    };
    assert_eq!(promote_from_disk_at(None, go_on), [None, None, None]);
}

#[test]
fn a_backfill_reads_its_prepares_a_chunk_at_a_time() {
    let value = [7; 100 << 10];
    let edits = KEYS.map(|key| Edit::put(key.as_bytes(), &value));
    for is_last in [true, false] {
        let (source, replica) = (Node::leading(["a", "c"]), Node::replica());
        let _write = try_transact(&source, &edits).unwrap();
        if !is_last {
            source.put("k", "v");
        }
        source.evict();
        let before = source.store.calls(Call::Scan);
        replica.copy_from(&source, "b");
        let chunks = source.store.calls(Call::Scan) - before;
        assert_eq!(chunks, if is_last { 3 } else { 4 });
        assert_eq!(replica.info().open_prepares, 3);
        assert_eq!(replica.state(), source.state());
    }
}

#[test]
fn a_refused_one_stages_nothing() {
    let node = Node::leading(["a", "b"]);
    let _open = node.prepare("y", "v", Majority);
    let locked = try_transact(&node, &[Edit::put(b"x", b""), Edit::put(b"y", b"")]);
    assert!(matches!(
        locked,
        Err(PrepareError::Stage(StageError::SyncWriteInProgress))
    ));
    let keys = Vec::from_iter((0..4097_u32).map(u32::to_be_bytes));
    let edits = Vec::from_iter(keys.iter().map(|key| Edit::put(key, b"")));
    let value = vec![0; 17 << 20];
    let large = Vec::from_iter(keys[..4].iter().map(|key| Edit::put(key, &value)));
    for edits in [&edits, &large] {
        let refused = try_transact(&node, edits);
        assert!(matches!(refused, Err(PrepareError::TransactionTooLarge)));
    }
    let refused = try_transact(&node, &edits[1..]);
    assert!(matches!(refused, Err(PrepareError::TooMany)));
    assert_eq!((node.high(), node.info().open_prepares), (1, 1));
}

#[test]
fn only_a_keys_last_edit_counts_and_there_may_be_none() {
    let node = Node::leading(["a"]);
    let mut empty = try_transact(&node, &[]).unwrap();
    assert_eq!(empty.outcome(), Some(Ok(Seqno::ZERO)));
    let edits = [
        Edit::put(b"x", b"old"),
        Edit::put(b"y", b"old"),
        Edit::delete(b"y"),
        Edit::put(b"x", b"new"),
    ];
    let mut write = try_transact(&node, &edits).unwrap();
    node.work();
    assert_eq!(write.outcome(), Some(Ok(Seqno(4))));
    assert_eq!([node.get("x"), node.get("y")], [Some("new".into()), None]);
}
