//! Tests both ends with malformed, oversized and randomly damaged frames.

use seqfeed::dcp::wire::{Body, Datatype, DcpDocument, FrameError, Opcode, Status, StreamFlags};
use seqfeed::dcp::{Consumer, ConsumerConfig, Disconnect, Features, SetupError};
use seqfeed::{Durability, DurabilityLevel::Majority, Edit, MAX_KEY_BYTES, MAX_VALUE_BYTES};

use crate::harness::*;

#[test]
fn a_header_that_cannot_be_trusted_disconnects_either_end_before_its_body_comes() {
    let (node, replica) = (Node::active(), Node::replica());
    let mut huge = request_in(0, 0, Body::Noop);
    huge[8..12].copy_from_slice(&u32::MAX.to_be_bytes());
    for (bytes, expected) in [
        (huge, FrameError::TooLarge(u64::from(u32::MAX) + 24)),
        (vec![b'G'; 24], FrameError::Magic(b'G')),
    ] {
        let (mut client, mut source) = (
            Client::new(&node),
            Source::new(&replica, ConsumerConfig::new("b")),
        );
        client.driven.feed(&bytes);
        source.driven.feed(&bytes);
        assert_eq!(
            [&client.driven.disconnect, &source.driven.disconnect],
            [&Some(Disconnect::Frame(expected)); 2]
        );
    }
}

#[test]
fn a_document_that_is_too_large_or_not_what_it_says_stops_its_stream() {
    let bytes = vec![b'k'; MAX_VALUE_BYTES + 1];
    let with = |datatype, value| DcpDocument {
        datatype,
        value,
        ..document(1, "k")
    };
    let cases = [
        (
            with(Datatype::empty(), &bytes),
            Features::default(),
            "E2BIG",
        ),
        (
            DcpDocument {
                key: &bytes[..MAX_KEY_BYTES + 1],
                ..document(1, "k")
            },
            Features::default(),
            "E2BIG",
        ),
        // Five bytes that claim to inflate to 4 GiB.
        (
            with(Datatype::SNAPPY, b"\xff\xff\xff\xff\x0f"),
            Features::default(),
            "E2BIG",
        ),
        (
            with(Datatype::SNAPPY, b"\x05ab"),
            Features::default(),
            "EINVAL",
        ),
        (
            with(Datatype::XATTR, b"\0\0\0\x09x"),
            Features::default(),
            "XATTR_EINVAL",
        ),
        (with(Datatype::SNAPPY, b"\0"), Features::NONE, "EINVAL"),
    ];
    for (document, features, expected) in cases {
        let replica = Node::replica();
        let config = ConsumerConfig::new("b")
            .features(features)
            .window_bytes(u32::MAX);
        let mut source = Source::streaming_as(&replica, config, StreamFlags::empty());
        assert_eq!(
            source.send_all([memory(1, 2), Body::Mutation(document)]),
            format!("MUTATION {expected}")
        );
        assert_eq!((source.mutations([2]).as_str(), replica.high()), ("", 0));
    }
}

#[test]
fn a_reply_that_makes_no_sense_disconnects_a_consumer() {
    let replica = Node::replica();
    let scripts: [fn(&mut Source<'_>) -> String; 5] = [
        |source| source.accept(&[(0xa, 0), (0xb, 5)]),
        |source| source.accept(&[(0, 0)]),
        |source| source.accept(&[(0xa, 0)]) + &source.accept(&[(0xa, 0)]),
        |source| source.respond(Opcode::CONTROL, Status::SUCCESS),
        |source| {
            source.opaque += 1;
            source.accept(&[(0xa, 0)])
        },
    ];
    for (index, script) in scripts.into_iter().enumerate() {
        let mut source = Source::new(&replica, ConsumerConfig::new("b"));
        source.add(StreamFlags::empty());
        script(&mut source);
        assert!(source.driven.disconnect.is_some(), "script {index}");
    }
}

#[test]
fn a_peer_that_asks_and_never_reads_is_dropped() {
    let node = Node::active();
    let mut client = Client::new(&node);
    let requests = request_in(0, 0, Body::FailoverLog).repeat(100_000);
    for _ in 0..20 {
        client.driven.feed(&requests);
    }
    assert_eq!(client.driven.disconnect, Some(Disconnect::NotReading));
}

#[test]
fn a_consumers_settings_are_checked() {
    let replica = Node::replica();
    let named = || ConsumerConfig::new("b");
    let short = Some(std::time::Duration::from_millis(99));
    for config in [
        ConsumerConfig::new(""),
        named().window_bytes(0),
        named().noop_interval(None),
        named().noop_interval(short),
    ] {
        assert!(matches!(
            Consumer::for_controller(&replica.engine, config),
            Err(SetupError::Config(_))
        ));
    }
}

/// Whatever is done to the frames, nothing panics, and the replica's store can be opened again.
#[test]
fn damaged_dropped_and_repeated_frames_cause_no_panic() {
    let mut disconnects = 0;
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
        source.engine.create_collection(8, "orders").unwrap();
        source.fill(0, 4, 10);
        if random.bool() {
            source.evict();
        }
        let mut relay = Relay::open(
            &source,
            &replica,
            ConsumerConfig::new("b").batch_bytes(random.u32(..300)),
            Features::default(),
        );
        relay.add_stream(StreamFlags::empty());
        let mut steps = 0;
        while relay.step() || steps < 100 {
            steps += 1;
            match steps {
                50 | 70 => drop(source.engine.prepare(
                    0,
                    Edit::put(&[steps as u8], b"v"),
                    Majority,
                )),
                60 | 80 => drop(source.store.data.write(
                    &source.partition(0),
                    [Edit::delete(b"fill2")],
                    Durability::Buffered,
                )),
                90 => relay.start_takeover(),
                _ => {}
            }
            let queue = if random.bool() {
                &mut relay.down
            } else {
                &mut relay.up
            };
            if let Some(frame) = queue
                .waiting
                .front_mut()
                .filter(|_| steps > 20 && random.u8(..6) == 0)
            {
                let at = random.usize(..frame.len());
                match random.u8(..4) {
                    0 => drop(queue.waiting.pop_front()),
                    1 => queue.waiting.push_back(queue.waiting[0].clone()),
                    _ => frame[at] ^= 1 << random.u8(..8),
                }
            }
        }
        disconnects += usize::from(!relay.is_connected());
        drop(relay);
        replica.work();
        assert!(replica.crashed().info().role.is_some(), "seed {seed}");
    }
    assert!((20..380).contains(&disconnects), "{disconnects}");
}

#[test]
fn markers_cannot_pile_up_answers_without_limit() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    let asking = marker(1, 1, seqfeed::dcp::wire::MarkerFlags::ACK);
    assert_eq!(
        source.send_all(std::iter::repeat_n(asking, 4097)),
        "SNAPSHOT_MARKER ENOMEM"
    );
}
