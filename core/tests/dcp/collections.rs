//! Collections and filters, in process and on the wire.

use seqfeed::dcp::Features;
use seqfeed::dcp::wire::{Body, OpenFlags, StreamRequest};
use seqfeed::{
    CollectionChange, CollectionError, Durability::Synced, DurabilityLevel::Majority, Edit,
    Position, PrepareError, Request, ResumeError, Role, Seqno, StageError, SubscribeError,
};

use crate::harness::*;

fn put(node: &Node, collection: u32, key: &str) -> u64 {
    node.write(
        0,
        &[in_collection(collection, Edit::put(key.as_bytes(), b"v"))],
        Synced,
    )
}

/// Collections 8 and 9 are created at 1 and 2.
fn with_two_collections() -> Node {
    let node = Node::leading(["a", "b"]);
    node.engine.create_collection(8, "orders").unwrap();
    node.engine.create_collection(9, "users").unwrap();
    node.work();
    node
}

fn only_orders(request: StreamRequest<'_>) -> StreamRequest<'_> {
    StreamRequest {
        json: br#"{"collections":["8"]}"#,
        ..request
    }
}

#[test]
fn a_drop_reaches_readers_and_replicas_from_memory_and_from_the_store() {
    for evicted in [false, true] {
        let (source, replica) = (with_two_collections(), Node::replica());
        [0, 8, 9]
            .into_iter()
            .for_each(|id| _ = put(&source, id, "k"));
        let mut relay = Relay::following(&source, &replica);
        let (mut feed, mut checker) =
            (replica.subscribe(Request::from_start()), Checker::default());
        let batch = next_batch(&mut feed, &mut replica.stepper.borrow_mut());
        let created = batch.collection_changes().map(|change| match change {
            CollectionChange::Created { id, name, .. } => (id, name),
            other => panic!("{other:?}"),
        });
        assert_eq!(
            (Vec::from_iter(created), seqnos(&batch)),
            (vec![(8, "orders"), (9, "users")], vec![3, 4, 5])
        );
        checker.apply(&batch);

        put(&source, 8, "last");
        source.engine.drop_collection(8).unwrap();
        if evicted {
            source.evict();
        }
        relay.settle();
        let expected = if evicted {
            "disk 6-7, drop 7 #8"
        } else {
            "memory 6-7, put 6, drop 7 #8"
        };
        assert_eq!(relay.down.take_log(), expected);
        checker.drain(&mut feed, &mut replica.stepper.borrow_mut());
        assert_eq!(
            (checker.state.len(), &checker.state, replica.state()),
            (2, &source.state(), source.state())
        );
        assert_eq!(
            replica.crashed().info().collections,
            [(9, "users".to_owned())]
        );
    }
}

#[test]
fn a_collections_id_is_used_once_and_only_active_partitions_change() {
    let node = Node::new(config().partitions(3));
    node.engine.set_role(2, Role::Replica).unwrap();
    (0..2).for_each(|_again| node.engine.create_collection(8, "orders").unwrap());
    assert_eq!(
        [0, 1, 2].map(|id| node.partition(id).high_seqno().0),
        [1, 1, 0]
    );
    assert!(matches!(
        node.engine.create_collection(8, "other"),
        Err(CollectionError::Used(8))
    ));
    assert!(matches!(
        node.engine.create_collection(7, "low"),
        Err(CollectionError::Reserved(7))
    ));
    assert!(matches!(
        node.engine.drop_collection(0),
        Err(CollectionError::Reserved(0))
    ));
    assert!(matches!(
        node.engine.create_collection(9, ""),
        Err(CollectionError::Name)
    ));
    (0..2).for_each(|_again| node.engine.drop_collection(8).unwrap());
    assert!(matches!(
        node.engine.create_collection(8, "orders"),
        Err(CollectionError::Used(8))
    ));
    assert_eq!(node.high(), 2);

    let node = with_two_collections();
    let prepare = |id| {
        node.engine
            .prepare(0, in_collection(id, Edit::put(b"k", b"v")), Majority)
    };
    let _open = prepare(8).unwrap();
    assert!(matches!(
        node.engine.drop_collection(8),
        Err(CollectionError::SyncWriteInProgress(8))
    ));
    node.engine.drop_collection(9).unwrap();
    assert!(matches!(
        prepare(9),
        Err(PrepareError::Stage(StageError::CollectionDropped(9)))
    ));
    let staged = node
        .partition(0)
        .begin()
        .unwrap()
        .stage(in_collection(9, Edit::put(b"k", b"v")));
    assert_eq!(staged, Err(StageError::CollectionDropped(9)));
}

#[test]
fn a_filter_gives_what_passes_and_ends_when_its_collections_are_gone() {
    for evicted in [false, true] {
        let node = with_two_collections();
        for (collection, key) in [(0, "eu:1"), (8, "eu:2"), (8, "us:3"), (9, "eu:4")] {
            put(&node, collection, key);
        }
        if evicted {
            node.evict();
        }
        let read = |request: Request| node.transcript(&mut node.subscribe(request.partitions([0])));
        assert_eq!(read(Request::from_start().key_prefix("eu:")), "3 4 6");
        assert_eq!(read(Request::from_start().collections([0, 9])), "3 6");
        assert_eq!(
            read(
                Request::from_start()
                    .collections([8])
                    .key_prefix("us")
                    .latest_only()
            ),
            "5"
        );
        assert_eq!(read(Request::from_start().key_prefix("none")), "to 6");

        let mut feed = node.subscribe(Request::from_now().partitions([0]).collections([8, 9]));
        let mut client = Client::new(&node);
        let expected = format!(
            "{} 0-6, create 1 #8, put 4, put 5, advance 6",
            if evicted { "disk" } else { "memory" }
        );
        assert_eq!(client.stream(only_orders(from(0, 0))), expected);
        for (id, rest) in [(8, ""), (9, "end FilterEmpty")] {
            node.engine.drop_collection(id).unwrap();
            let batch = next_batch(&mut feed, &mut node.stepper.borrow_mut());
            assert!(
                batch
                    .collection_changes()
                    .eq([seqfeed::CollectionChange::Dropped { id }])
            );
            assert_eq!(node.transcript(&mut feed), rest);
        }
        assert_eq!(
            client.recv(),
            "memory 7-8, drop 7 #8, advance 8, end FILTER_EMPTY"
        );
    }
}

#[test]
fn a_position_resumes_under_its_own_filter_or_a_narrower_one() {
    let node = with_two_collections();
    put(&node, 8, "eu:1");
    let mut feed = node.subscribe(Request::from_start().collections([8, 9]).key_prefix("eu"));
    node.transcript(&mut feed);
    let saved = Position::from_bytes(&feed.positions().get(0).unwrap().to_bytes()).unwrap();
    let resume = |ids: &[u32], prefix: &str| {
        node.engine.subscribe(
            Request::from(saved.clone())
                .collections(ids.to_vec())
                .key_prefix(prefix),
        )
    };
    assert!(resume(&[8, 9], "eu").is_ok() && resume(&[9], "eu:").is_ok());
    for wider in [
        resume(&[0, 8], "eu"),
        resume(&[8], "e"),
        resume(&[8], "us"),
        node.engine.subscribe(saved.clone()),
    ] {
        assert!(matches!(wider, Err(SubscribeError::WiderFilter(0))));
    }
    assert!(matches!(
        resume(&[], "eu"),
        Err(SubscribeError::Collections(0))
    ));

    // A rollback does not let the filter widen either.
    let backup = node.crashed();
    node.put("k", "v");
    let mut feed = backup.subscribe(node.now());
    assert_eq!(backup.transcript(&mut feed), "rollback 3");
    assert_eq!(feed.resume(saved), Err(ResumeError::WiderFilter(0)));
}

#[test]
fn mb_47009_a_resumed_snapshot_with_nothing_left_for_the_filter_is_finished_once() {
    let node = with_two_collections();
    put(&node, 8, "k");
    (0..3).for_each(|n| _ = put(&node, 9, &n.to_string()));
    let inside = StreamRequest {
        snapshot_start: Seqno(1),
        snapshot_end: Seqno(6),
        ..from(node.info().failover_log[0].uuid, 3)
    };
    let mut client = Client::new(&node);
    assert_eq!(client.stream(only_orders(inside)), "disk 1-6, advance 6");
    assert_eq!(client.send(Body::BufferAck { bytes: 1 }), "");
}

#[test]
fn etcd_15220_progress_travels_in_order_with_the_data() {
    let node = with_two_collections();
    let controls = [("enable_noop", "true"), ("connection_buffer_size", "1")];
    let mut client = Client::with(&node, Features::default(), OpenFlags::empty(), &controls);
    [(8, "a"), (8, "b"), (9, "c")]
        .into_iter()
        .for_each(|(id, key)| _ = put(&node, id, key));
    let mut received = vec![client.stream(only_orders(from(node.info().failover_log[0].uuid, 2)))];
    put(&node, 8, "d");
    received.extend((0..5).map(|_| client.send(Body::BufferAck { bytes: 1000 })));
    assert_eq!(
        received,
        [
            "memory 2-5",
            "put 3",
            "put 4",
            "advance 5",
            "memory 6-6",
            "put 6"
        ]
    );
}

#[test]
fn flusso_111_a_filter_on_a_quiet_collection_keeps_moving_and_holds_nothing() {
    let node = with_two_collections();
    let (mut feed, mut client) = (
        node.subscribe(Request::from_now().collections([8])),
        Client::new(&node),
    );
    client.stream(only_orders(from(0, 0)));
    for hundreds in 1..=100 {
        (0..100).for_each(|n| _ = put(&node, 9, &format!("{n:0>100}")));
        let high = 2 + hundreds * 100;
        assert!(node.transcript(&mut feed).ends_with(&format!("to {high}")));
        assert!(client.recv().ends_with(&format!("advance {high}")));
    }
    assert_eq!(
        (
            node.engine.stats().backfills,
            node.engine.stats().pinned_bytes
        ),
        (0, 0)
    );
}

#[test]
fn a_scope_has_the_collections_that_are_created_later_and_outlives_them() {
    let node = Node::active();
    let mut client = Client::new(&node);
    let json = br#"{"scope":"0"}"#;
    assert_eq!(client.stream(StreamRequest { json, ..from(0, 0) }), "");
    node.engine.create_collection(8, "orders").unwrap();
    node.write(0, &[in_collection(8, Edit::put(b"k", b"v"))], Synced);
    assert_eq!(client.recv(), "memory 0-2, create 1 #8, put 2");
    node.engine.drop_collection(8).unwrap();
    node.put("k", "v");
    assert_eq!(client.recv(), "memory 3-4, drop 3 #8, put 4");
}

/// go-dcp and java-dcp-client take a seqno advanced for the end of its snapshot.
#[test]
fn a_stock_client_is_advanced_only_to_the_end_of_a_snapshot() {
    let node = Node::new(tiny(1));
    node.engine.create_collection(8, "orders").unwrap();
    node.fill(0, 20, 100);
    node.write(0, &[in_collection(8, Edit::put(b"k", b"v"))], Synced);
    node.fill(0, 40, 100);
    let json = br#"{"collections":["8"]}"#;
    assert_eq!(
        Client::new(&node.crashed()).stream(StreamRequest { json, ..from(0, 0) }),
        "disk 0-40, create 1 #8, put 21, advance 40"
    );
}
