//! Regression tests for five fixes to Couchbase's DCP, each named after its report (MB-n).

use seqfeed::dcp::wire::{Body, Opcode, ResponseBody, Status, StreamFlags};
use seqfeed::dcp::{ConsumerConfig, Features, MoveStep};
use seqfeed::{Durability, DurabilityLevel::Majority, Edit, Role, Seqno};
use std::time::Duration;

use crate::harness::*;

fn credit_of(frames: &[Bytes]) -> u32 {
    frames
        .iter()
        .map(|bytes| with_frame(bytes, |frame| frame.credit()))
        .sum()
}

#[test]
fn mb_34850_data_between_a_close_and_its_end_is_accepted_and_not_applied() {
    let (source, replica) = (Node::active(), Node::replica());
    let mut relay = Relay::between(&source, &replica);
    source.put("k", "v");
    relay.add_stream(StreamFlags::TAKEOVER);
    relay.run_until_down("memory 0-1");
    relay.send_to_consumer(Body::CloseStream);
    relay.up.take_frames();

    // The consumer ignores the marker, so the controller acks it, to get a set-state too.
    let opaque = opaque_of(&relay.down.waiting[0]);
    relay.producer.feed(&response(
        Opcode::SNAPSHOT_MARKER,
        Status::SUCCESS,
        opaque,
        ResponseBody::Empty,
    ));
    relay.settle();
    relay.send_to_producer(Body::CloseStream);
    assert_eq!(
        describe_all(&relay.down.waiting),
        "memory 0-1, put 1, become Pending, end CLOSED"
    );
    let late = Vec::from(relay.down.waiting.clone());
    relay.release();
    assert_eq!(
        (replica.high(), replica.get("k"), replica.role()),
        (0, None, Role::Replica)
    );
    assert_eq!(relay.credit_given(), credit_of(&late));
    assert_eq!(
        relay.up.take_log(),
        format!("SET_VBUCKET_STATE SUCCESS, credit {}", credit_of(&late))
    );

    relay.down.waiting.extend(late[..3].iter().cloned());
    relay.settle();
    let refusals = "SNAPSHOT_MARKER KEY_ENOENT, MUTATION KEY_ENOENT, SET_VBUCKET_STATE KEY_ENOENT";
    assert_eq!(
        (relay.up.take_log().as_str(), replica.high()),
        (refusals, 0)
    );
}

#[test]
fn mb_34951_the_old_streams_end_does_not_end_the_takeover() {
    let (source, replica) = (Node::active(), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    source.put("k", "v");
    relay.settle();
    relay.down.held = true;
    relay.start_takeover();
    relay.settle();
    let [end, report, reply] = [0, 1, 2].map(|index| relay.down.waiting[index].clone());
    assert_eq!(
        describe_all([&end, &report, &reply]),
        "end CLOSED, REPORT, STREAM_REQUEST SUCCESS"
    );
    assert_ne!(opaque_of(&end), opaque_of(&reply));

    relay.up.take_frames();
    relay.pass_down();
    relay.settle();
    assert_eq!(
        (relay.up.take_log().as_str(), relay.consumer_events().len()),
        ("", 0)
    );
    relay.release();
    assert_eq!(
        MoveStep::of(&source.info(), &replica.info(), "b"),
        MoveStep::Arrived
    );
    assert_eq!(replica.state(), source.state());
}

#[test]
fn mb_36971_enoent_to_a_commit_disconnects_and_the_reconnect_heals() {
    for aborted in [false, true] {
        let (source, replica) = (Node::leading(["a", "b", "c"]), Node::replica());
        let mut relay = Relay::following(&source, &replica);
        source.put("before", "v");
        relay.settle();

        // The prepare's snapshot is lost, and a later one is not.
        relay.down.held = true;
        let mut write = source.prepare("k", "v", Majority);
        relay.settle();
        assert_eq!(
            describe_all(&std::mem::take(&mut relay.down.waiting)),
            "memory 2-2, prepare 2"
        );
        source.put("after", "v");
        relay.release();
        assert_eq!(replica.high(), 3);

        if aborted {
            source.pass(Duration::from_secs(30));
        } else {
            let mut other = Client::replicating(&source, "c");
            other.stream(from(0, 0));
            other.send(Body::SeqnoAck(Seqno(2)));
        }
        relay.settle();
        assert_eq!(write.outcome().unwrap().is_err(), aborted);
        let (opcode, status) = if aborted {
            (Opcode::ABORT, Status::EINVAL)
        } else {
            (Opcode::COMMIT, Status::KEY_ENOENT)
        };
        assert_eq!(refusal(&relay.producer.disconnect), Some((opcode, status)));
        drop(relay);

        let mut relay = Relay::between(&source, &replica);
        relay.add_stream(StreamFlags::empty());
        relay.settle();
        assert!(relay.up.take_log().contains("request 1 in 1-1") && relay.is_connected());
        assert_eq!((replica.high(), replica.state()), (4, source.state()));
    }
}

#[test]
fn mb_36971_only_enoent_disconnects_and_not_etmpfail_or_enomem() {
    for opcode in [Opcode::PREPARE, Opcode::COMMIT, Opcode::ABORT] {
        for status in [Status::KEY_ENOENT, Status::ETMPFAIL, Status::ENOMEM] {
            let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
            let mut relay = Relay::following(&source, &replica);
            relay.up.held = opcode == Opcode::ABORT;
            let _write = source.prepare("k", "v", Majority);
            if opcode == Opcode::ABORT {
                relay.settle();
                source.pass(Duration::from_secs(30));
            }
            relay.run_until_down(match opcode {
                Opcode::PREPARE => "prepare 1",
                Opcode::COMMIT => "commit 2 of 1",
                _ => "abort 2 of 1",
            });

            // The relay refuses it in the consumer's place.
            let refused = relay.down.waiting.pop_front().unwrap();
            relay.producer.feed(&response(
                opcode,
                status,
                opaque_of(&refused),
                ResponseBody::Empty,
            ));
            source.put("past the hole", "v");
            relay.down.take_frames();
            relay.release();
            if status == Status::KEY_ENOENT {
                assert_eq!(refusal(&relay.producer.disconnect), Some((opcode, status)));
                drop(relay);
                relay = Relay::between(&source, &replica);
            } else {
                assert_eq!(
                    (relay.down.take_log().as_str(), relay.is_connected()),
                    ("end STATE_CHANGED", true)
                );
            }
            relay.add_stream(StreamFlags::empty());
            relay.settle();
            assert_eq!(
                (replica.high(), replica.state()),
                (3, source.state()),
                "{opcode:?} {status:?}"
            );
        }
    }
}

#[test]
fn mb_36971_a_stale_opaque_gets_eexists_and_the_producer_stays() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    relay.down.held = true;
    source.write(
        0,
        &[
            Edit::put(b"a", b"v"),
            Edit::delete(b"b"),
            Edit::expire(b"c"),
        ],
        Durability::Synced,
    );
    source.engine.create_collection(8, "orders").unwrap();
    let _aborted = source.prepare("d", "v", Majority);
    source.work();
    source.pass(Duration::from_secs(30));
    let _committed = source.prepare("e", "v", Majority);
    source
        .engine
        .set_topology(0, seqfeed::Topology::new(["a"]).unwrap())
        .unwrap();
    relay.settle();
    let mut stale = Vec::from_iter(relay.down.waiting.iter().map(|frame| opcode_of(frame)));
    for unanswered in [Opcode::REPORT, Opcode::SUBSCRIBERS] {
        assert_eq!(stale.remove(0), unanswered);
    }
    for opcode in [0x56, 0x57, 0x58, 0x59, 0x5f, 0x60, 0x62, 0x63].map(Opcode) {
        assert!(stale.contains(&opcode), "{opcode:?}");
    }

    // The close reaches the producer only later, so the refusals find its old stream live.
    relay.send_to_consumer(Body::CloseStream);
    relay.up.held = true;
    relay.add_stream(StreamFlags::TAKEOVER);
    relay.settle();
    let request = std::mem::take(&mut relay.up.waiting);
    assert_eq!(describe_all(&request), "REPORT, request 0 in 0-0");
    relay.up.take_frames();
    relay.release();
    let refusals = Vec::from_iter(stale.iter().map(|opcode| format!("{opcode:?} KEY_EEXISTS")));
    assert_eq!(
        (relay.up.take_log(), replica.high()),
        (refusals.join(", "), 0)
    );
    assert!(relay.is_connected());

    relay.send_to_producer(Body::CloseStream);
    relay.up.waiting.extend(request);
    relay.settle();
    assert_eq!(
        MoveStep::of(&source.info(), &replica.info(), "b"),
        MoveStep::Arrived
    );
    assert_eq!(replica.state(), source.state());
}

/// The producer takes the last chunk, finds nothing more and goes to sleep, and only then does the
/// backfill complete. `loom-tests` has it complete at every point inside that step as well.
#[test]
fn mb_37468_a_backfill_that_completes_while_the_producer_steps_still_ends_its_stream() {
    let endings = [
        (StreamFlags::TO_LATEST, "end OK"),
        (
            StreamFlags::TAKEOVER,
            "become Pending, REPORT, become Active, end OK",
        ),
    ];
    for (flags, ending) in endings {
        let written = Node::active();
        written.fill(0, 3, 1);
        let (source, replica) = (
            Node::threaded_on(written.store.after_crash()),
            Node::replica(),
        );
        let quiet = ConsumerConfig::new("b").noop_interval(None);
        let mut relay = Relay::open(&source, &replica, quiet, Features::NONE);
        source.store.inject(Call::CloseView, Fault::Hang);
        relay.add_stream(flags);
        while relay.step() {}
        source.store.wait_until(|seen| seen.hanging == 1);
        relay.settle();
        assert!(
            relay
                .down
                .take_log()
                .ends_with("disk 0-3, put 1, put 2, put 3")
        );

        source.store.heal();
        let mut sent = Vec::new();
        while !describe_all(&sent).ends_with("end OK") {
            relay.producer.wait_to_be_woken();
            while relay.step() {}
            sent.extend(relay.down.take_frames());
        }
        assert_eq!(
            (describe_all(&sent).as_str(), replica.state()),
            (ending, source.state())
        );
    }
}
