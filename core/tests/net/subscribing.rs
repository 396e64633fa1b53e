//! Remote subscriptions, against local ones.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::StreamExt;
use seqfeed::net::{ClientConfig, Error, RemoteSubscription, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Durability, DurabilityLevel, Edit, EndReason, Event, Metadata, RecvError, Request, ResumeError,
    Role, Seqno, SubscribeError, Topology,
};

use crate::support::*;

async fn subscribe(address: &str, request: Request) -> RemoteSubscription {
    RemoteSubscription::connect(address, &ClientConfig::new(), request)
        .await
        .unwrap()
}

/// All that can be seen of an event. Partitions take turns in no fixed order, so each has its own list.
fn note(event: Event, transcript: &mut BTreeMap<u16, Vec<String>>) {
    let (partition, text) = match event {
        Event::Batch(batch) => {
            let changes = Vec::from_iter(batch.changes().map(|change| (change, change.value())));
            let collections = Vec::from_iter(batch.collection_changes());
            (
                batch.partition(),
                format!("{changes:?} {collections:?} {:?}", batch.position()),
            )
        }
        Event::End(end) => (end.partition(), format!("{end:?}")),
        other => panic!("{other:?}"),
    };
    transcript.entry(partition).or_default().push(text);
}

fn write_some_of_everything(node: &Node) {
    node.engine.create_collection(8, "orders").unwrap();
    node.engine.create_collection(9, "gone").unwrap();
    node.put_many(0..40);
    node.put_many(0..10);
    let mut metadata = Metadata::default();
    (
        metadata.collection,
        metadata.cas,
        metadata.revision,
        metadata.expiry,
    ) = (8, 1, 2, 3);
    let edits = [
        Edit::put(b"\xff", b"\0").with_metadata(metadata),
        Edit::put(b"", b""),
        Edit::expire(b"key1"),
        Edit::delete(b"key5"),
    ];
    node.write(1, edits, Durability::Synced);
    node.engine.drop_collection(9).unwrap();
    node.engine
        .set_topology(2, Topology::new(["a"]).unwrap())
        .unwrap();
    node.engine
        .prepare(2, Edit::put(b"key-sync", b"v"), DurabilityLevel::Majority)
        .unwrap()
        .wait()
        .unwrap();
    (0..PARTITIONS).for_each(|partition| node.put(partition, "last", "synced"));
}

#[test]
fn a_subscriber_gets_the_same_events_and_positions_as_a_local_one() {
    run(async {
        let mut node = Node::new("a", Role::Active).await;
        write_some_of_everything(&node);
        for is_from_memory in [true, false] {
            let requests = [
                Request::from_start(),
                Request::from_now(),
                Request::from_start().latest_only(),
                Request::from_start().partitions([1, 3]).until(1, Seqno(5)),
                Request::from_start().key_prefix("key1"),
                Request::from_start().collections([8]),
            ];
            for request in requests.map(Request::until_now) {
                let (mut local, mut remote) = (
                    node.engine.subscribe(request.clone()).unwrap(),
                    subscribe(&node.address, request).await,
                );
                assert_eq!(remote.positions(), local.positions());
                let (mut here, mut there) = Default::default();
                while let Some(event) = local.recv().unwrap() {
                    note(event, &mut here);
                }
                while let Some(event) = remote.recv().await.unwrap() {
                    note(event, &mut there);
                }
                assert!(!here.is_empty());
                assert_eq!((there, remote.positions()), (here, local.positions()));
            }
            assert_eq!(node.engine.stats().backfills == 0, is_from_memory);
            node = node.restarted("a").await;
        }
    });
}

async fn next_key(feed: &mut RemoteSubscription) -> String {
    let Some(Event::Batch(batch)) = feed.recv().await.unwrap() else {
        panic!("no batch came")
    };
    Vec::from_iter(
        batch
            .changes()
            .map(|change| String::from_utf8_lossy(change.key())),
    )
    .join(" ")
}

#[test]
fn a_subscriber_is_woken_by_a_write_and_sees_it_only_once_that_is_durable_unless_it_asks() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let mut durable = subscribe(&node.address, Request::from_now()).await;
        let mut eager = subscribe(&node.address, Request::from_now().include_buffered()).await;
        node.write(0, [Edit::put(b"buffered", b"")], Durability::Buffered);
        assert_eq!(next_key(&mut eager).await, "buffered");
        node.put(1, "synced", "");
        assert_eq!(next_key(&mut durable).await, "synced");
        let lags = || {
            Vec::from_iter(
                node.server
                    .stats()
                    .streams
                    .iter()
                    .filter(|stream| stream.partition == 0)
                    .map(|stream| stream.lag_seqnos),
            )
        };
        assert_eq!(lags(), [1, 0]);
        node.engine
            .partition(0)
            .unwrap()
            .sync_point()
            .mark_durable();
        assert_eq!(next_key(&mut durable).await, "buffered");
        assert_eq!(lags(), [0, 0]);

        node.engine.delete_partition(1).unwrap();
        assert!(
            matches!(durable.recv().await, Ok(Some(Event::End(end))) if end.reason() == EndReason::Deleted)
        );
        assert_eq!(durable.positions().get(1).unwrap().seqno(), Seqno::ZERO);
    });
}

#[test]
fn a_subscriber_is_told_to_roll_back_and_goes_on_once_it_has() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let mut feed = subscribe(&node.address, Request::from_start().include_buffered()).await;
        node.put(0, "kept", "");
        next_key(&mut feed).await;
        let kept = feed.positions().get(0).unwrap().clone();
        node.write(0, [Edit::put(b"lost", b"")], Durability::Buffered);
        next_key(&mut feed).await;
        let (lost, node) = (
            feed.positions().get(0).unwrap().clone(),
            node.restarted("a").await,
        );
        node.put(0, "new", "");

        let mut feed = subscribe(
            &node.address,
            Request::from_positions(lost.clone()).partitions([0]),
        )
        .await;
        assert_eq!(
            feed.resume(kept.clone()),
            Err(ResumeError::NotRolledBack(0))
        );
        let Some(Event::Rollback(rollback)) = feed.recv().await.unwrap() else {
            panic!("no rollback came")
        };
        assert_eq!(rollback.bound(), Seqno(1));
        for _ in 0..2 {
            assert!(
                matches!(feed.recv().await, Err(Error::Recv(RecvError::MustResume(same))) if same == rollback)
            );
        }
        assert_eq!(feed.resume(lost), Err(ResumeError::NotAllowed(rollback)));
        feed.resume(kept).unwrap();
        assert_eq!(next_key(&mut feed).await, "new");
    });
}

#[test]
fn a_connection_that_is_cut_anywhere_loses_and_repeats_nothing() {
    run(async {
        let node = Node::on(
            "a",
            MemoryStore::new(),
            config(Role::Active).memory_budget_bytes(64 << 10),
            |config| config,
        )
        .await;
        node.put_many(0..2000);
        let (proxy, mut random) = (Proxy::to(&node.address).await, fastrand::Rng::with_seed(1));
        let (mut positions, mut seen, mut cuts) = (seqfeed::Positions::new(), BTreeMap::new(), 0);
        'whole: loop {
            proxy.allowance.store(random.usize(..20_000), SeqCst);
            cuts += 1;
            let request = Request::from_positions(positions.clone()).until_now();
            let Ok(mut feed) =
                RemoteSubscription::connect(&proxy.address, &ClientConfig::new(), request).await
            else {
                continue;
            };
            while let Ok(event) = feed.recv().await {
                let Some(event) = event else { break 'whole };
                let Event::Batch(batch) = event else { continue };
                for change in &batch {
                    assert_eq!(
                        seen.insert(
                            (batch.partition(), change.key().to_vec()),
                            change.value().to_vec()
                        ),
                        None
                    );
                }
            }
            assert!(matches!(feed.recv().await, Err(Error::Closed)));
            positions = feed.positions();
        }
        assert!(cuts > 10);
        assert_eq!(seen, node.state());
    });
}

#[test]
fn a_transaction_larger_than_a_frame_comes_whole_up_to_the_clients_limit() {
    run(async {
        let config = config(Role::Active).memory_budget_bytes(256 << 20);
        let node = Node::on("a", MemoryStore::new(), config, |config: ServerConfig| {
            config
        })
        .await;
        let value = vec![7; 16 << 20];
        node.write(
            0,
            [Edit::put(b"a", &value), Edit::put(b"b", &value)],
            Durability::Synced,
        );
        assert_eq!(
            next_key(&mut subscribe(&node.address, Request::from_start()).await).await,
            "a b"
        );
        let modest = ClientConfig::new().max_batch_bytes(20 << 20);
        let mut feed = RemoteSubscription::connect(&node.address, &modest, Request::from_start())
            .await
            .unwrap();
        assert!(matches!(feed.recv().await, Err(Error::TooLarge { .. })));
    });
}

#[test]
fn a_subscriber_that_stops_reading_holds_up_no_writer_and_catches_up_from_the_store() {
    run(async {
        let node = Node::on(
            "a",
            MemoryStore::new(),
            config(Role::Active).memory_budget_bytes(1 << 20),
            |config| config,
        )
        .await;
        let mut feed = subscribe(
            &node.address,
            Request::from_start().partitions([0]).until(0, Seqno(4000)),
        )
        .await;
        let value = "v".repeat(10_000);
        (0..4000).for_each(|n| node.put(0, &n.to_string(), &value));
        assert!(node.server.stats().streams[0].lag_seqnos > 1000);
        let mut count = 0;
        while let Some(Event::Batch(batch)) = feed.recv().await.unwrap() {
            count += batch.changes().count();
        }
        assert_eq!((count, node.engine.stats().backfills > 0), (4000, true));
    });
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    run(async {
        let (node, config) = (Node::new("a", Role::Active).await, ClientConfig::new());
        let refused = RemoteSubscription::connect(
            &node.address,
            &config,
            Request::from_start().partitions([9]),
        )
        .await;
        assert!(
            refused
                .unwrap_err()
                .to_string()
                .starts_with("there is no partition 9")
        );
        node.put(0, "key", "");
        let mut narrow = subscribe(&node.address, Request::from_start().key_prefix("k")).await;
        next_key(&mut narrow).await;
        let refused = RemoteSubscription::connect(&node.address, &config, narrow.positions()).await;
        assert!(matches!(
            refused,
            Err(Error::Subscribe(SubscribeError::WiderFilter(0)))
        ));
    });
}

#[test]
fn a_remote_reader_is_told_of_compaction_and_fails_if_it_ignores_a_drop() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        node.put(0, "k", "v");
        let request = Request::from_start().partitions([0]).until_now();
        for (request, is_compacted) in [(request.clone(), false), (request.latest_only(), true)] {
            let mut feed = subscribe(&node.address, request).await;
            let batches = feed.batch_stream().collect::<Vec<_>>().await;
            let flags = batches.into_iter().map(|it| it.unwrap().is_compacted());
            assert_eq!(Vec::from_iter(flags), [is_compacted]);
        }

        let mut feed = subscribe(&node.address, Request::from_now().partitions([0])).await;
        node.engine.create_collection(8, "gone").unwrap();
        node.engine.drop_collection(8).unwrap();
        let error = loop {
            if let Err(error) = feed.recv().await {
                break error;
            }
        };
        assert!(matches!(
            error,
            Error::Recv(RecvError::IgnoredDrop { collection: 8, .. })
        ));
    });
}

#[test]
fn a_remote_read_that_a_close_cuts_short_is_an_error() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let mut feed = subscribe(&node.address, Request::from_start().until(2, Seqno(1))).await;
        node.engine.close();
        let error = feed.recv().await.unwrap_err();
        assert!(matches!(
            error,
            Error::Recv(RecvError::Closed { partition: 2, .. })
        ));
    });
}
