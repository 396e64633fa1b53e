//! Tests the changes that `Engine::on_discard` passes to the host before a rollback.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use seqfeed::DurabilityLevel::Majority;
use seqfeed::cluster::{Precondition, RoleStep};
use seqfeed::dcp::ConsumerConfig;
use seqfeed::dcp::wire::StreamFlags;
use seqfeed::{Role, RoleError, Seqno};

use crate::harness::*;

#[derive(Debug, PartialEq)]
struct DiscardCall {
    branch: u64,
    /// The bound, and the high seqno.
    range: (u64, u64),
    was_active: bool,
    /// Each change's seqno, op, key and value length.
    changes: Vec<String>,
}

fn record_discards(node: &Node) -> Arc<Mutex<Vec<DiscardCall>>> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let recorded = Arc::clone(&calls);
    node.engine.on_discard(move |discarded| {
        assert_eq!(discarded.partition(), 0);
        let mut call = DiscardCall {
            branch: discarded.branch(),
            range: (discarded.bound().0, discarded.high_seqno().0),
            was_active: discarded.was_active(),
            changes: Vec::new(),
        };
        discarded.for_each(|change| {
            let (seqno, op, bytes) = (change.seqno(), change.op(), change.value().len());
            let key = str::from_utf8(change.key())?;
            call.changes.push(format!("{seqno} {op:?} {key} {bytes}"));
            Ok(())
        })?;
        recorded.lock().unwrap().push(call);
        Ok(())
    });
    calls
}

/// Returns the old active copy and the new. They share three writes, and `write` ran on the old.
fn after_a_failover(write: impl FnOnce(&Node)) -> (Node, Node) {
    let (old, new) = (Node::leading(["a", "b"]), Node::replica());
    old.fill(0, 3, 1);
    new.copy_from(&old, "b");
    write(&old);
    old.engine.set_role(0, Role::Replica).unwrap();
    new.engine.set_role(0, Role::Active).unwrap();
    (old, new)
}

#[test]
fn the_host_gets_exactly_the_changes_above_the_bound() {
    for empties in [false, true] {
        let (old, new) = after_a_failover(|old| {
            old.put("fill1", "overwritten");
            old.put("twice", "first");
            old.delete("fill2");
            old.put("twice", "second");
            drop(old.prepare("aborted", "v", Majority));
            old.work();
            old.pass(Duration::from_secs(30));
            drop(old.prepare("open", "v", Majority));
            old.engine.create_collection(8, "eight").unwrap();
        });
        old.store.seen().empties_on_rewind = empties;
        let (calls, branch) = (record_discards(&old), old.info().failover_log[0].uuid);
        old.copy_from(&new, "a");
        let changes = [
            "4 Put fill1 11",
            "6 Delete fill2 0",
            "7 Put twice 6",
            "10 Put open 1",
        ];
        let expected = DiscardCall {
            branch,
            range: (3, 11),
            was_active: true,
            changes: changes.map(String::from).into(),
        };
        assert_eq!(*calls.lock().unwrap(), [expected]);
        assert_eq!(old.state(), new.state());
    }
}

#[test]
fn more_changes_than_one_chunk_holds_are_all_handed_over() {
    let (old, new) = after_a_failover(|old| old.fill(0, 30, 40_000));
    let calls = record_discards(&old);
    old.copy_from(&new, "a");
    let expected = Vec::from_iter((4..=30).map(|at| format!("{at} Put fill{at} 40000")));
    assert_eq!(calls.lock().unwrap()[0].changes, expected);
}

#[test]
fn a_replica_hands_over_what_it_had_replicated() {
    let ahead = Node::replica();
    let (_, new) = after_a_failover(|old| {
        old.put("lost", "v");
        ahead.copy_from(old, "c");
    });
    let calls = record_discards(&ahead);
    ahead.copy_from(&new, "c");
    let calls = calls.lock().unwrap();
    assert!(matches!(
        calls[..],
        [DiscardCall {
            range: (3, 4),
            was_active: false,
            ..
        }]
    ));
    assert_eq!(calls[0].changes, ["4 Put lost 1"]);
}

#[test]
fn the_host_is_not_called_if_no_change_is_lost() {
    let (old, new) = after_a_failover(|old| old.engine.create_collection(8, "eight").unwrap());
    let calls = record_discards(&old);
    old.copy_from(&new, "a");
    assert_eq!(old.high(), 3);

    // A purge rolls the replica back to zero, but the source has all that it had.
    new.delete("fill1");
    new.put("k", "v");
    new.engine.purge(0, Seqno::MAX).unwrap();
    let mut relay = Relay::named(&new, &old, "a");
    relay.add_stream(StreamFlags::empty());
    relay.settle();
    assert!(relay.down.take_log().contains("rollback 0"));
    assert_eq!((old.state(), calls.lock().unwrap().len()), (new.state(), 0));
}

#[test]
fn a_stock_sources_rollback_is_handed_over_too() {
    for (bound, changes) in [(1, &["2 Put b 1"][..]), (0, &["1 Put a 1", "2 Put b 1"])] {
        let replica = Node::replica();
        Source::streaming(&replica).send_all([memory(1, 2), mutation(1, "a"), mutation(2, "b")]);
        let calls = record_discards(&replica);
        let mut source = Source::new(&replica, ConsumerConfig::new("b"));
        source.add(StreamFlags::empty());
        source.roll_back(bound);
        assert_eq!(calls.lock().unwrap()[0].changes, changes);
    }
}

#[test]
fn nothing_is_discarded_if_the_handler_fails_or_panics_or_the_store_cannot_be_read() {
    let (old, new) = after_a_failover(|old| _ = old.put("lost", "v"));
    let assert_refused = |reason: &str| {
        let refusal = old.refusal_of(&new);
        assert!(
            matches!(&refusal, RoleError::NotSaved(why) if why.contains(reason)),
            "{refusal}"
        );
        assert!(old.info().is_whole() && old.store.seen().open_views == 0);
    };
    old.engine.on_discard(|_| Err("the disk is full".into()));
    assert_refused("the disk is full");
    old.engine.on_discard(|_| panic!("the handler blew up"));
    assert_refused("the handler blew up");
    let calls = record_discards(&old);
    old.store.inject(Call::Scan, Fault::Error);
    assert_refused("no Scan today");
    assert_eq!(old.store.calls(Call::Rewind), 0);

    old.store.heal();
    old.copy_from(&new, "a");
    assert_eq!(calls.lock().unwrap()[0].changes, ["4 Put lost 1"]);
    assert_eq!(old.get("lost"), None);
}

#[test]
fn a_copy_is_cleared_only_once_the_host_has_taken_what_the_active_copy_lacks() {
    let (old, _) = after_a_failover(|old| _ = old.put("lost", "v"));
    old.take_step(RoleStep::Detach);
    let before = old.state();
    old.engine.on_discard(|_| Err("the disk is full".into()));
    let expected = Precondition::of(&old.engine.report(0));
    let outcomes = (old.engine).take_steps(vec![(0, expected, RoleStep::Clear(Seqno(3)))]);
    assert!(
        matches!(&outcomes[..], [Err(RoleError::NotSaved(why))] if why.contains("the disk is full")),
        "{outcomes:?}"
    );
    assert_eq!(
        [old.state(), old.crashed().state()],
        [before.clone(), before]
    );

    let calls = record_discards(&old);
    old.take_step(RoleStep::Clear(Seqno(3)));
    let calls = calls.lock().unwrap();
    assert!(
        matches!(calls[..], [DiscardCall { range: (3, 4), .. }]),
        "{calls:?}"
    );
    assert_eq!(calls[0].changes, ["4 Put lost 1"]);
    assert_eq!((old.high(), old.state().len()), (0, 0));
}
