//! Taking partitions over, over the network.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use seqfeed::dcp::MoveStep;
use seqfeed::{Durability, DurabilityLevel, Edit, Role, RoleError, Topology};

use crate::causes::with_causes;
use crate::support::*;

async fn pair() -> (Node, Node) {
    let (source, destination) = (
        Node::new("a", Role::Active).await,
        Node::new("b", Role::Replica).await,
    );
    source.put_many(0..8);
    source
        .engine
        .set_topology(0, Topology::new(["a", "b"]).unwrap())
        .unwrap();
    (source, destination)
}

#[test]
fn partitions_move_there_and_back_under_a_writer_and_no_write_is_lost() {
    run(async {
        let (a, b) = pair().await;
        b.follow(&a.address).await;
        let (is_over, copies) = (
            std::sync::Arc::new(AtomicBool::new(false)),
            [&a, &b].map(|node| (node.store.clone(), node.engine.clone())),
        );
        let writer = std::thread::spawn({
            let is_over = is_over.clone();
            move || {
                let mut written = 0_u16;
                while !is_over.load(SeqCst) && written < 20_000 {
                    let key = written.to_be_bytes();
                    let write = |(store, engine): &(
                        seqfeed::stores::memory::MemoryStore,
                        std::sync::Arc<seqfeed::Engine>,
                    )| {
                        store
                            .write(
                                &engine.partition(written % PARTITIONS).unwrap(),
                                [Edit::put(&key, b"")],
                                Durability::Synced,
                            )
                            .is_ok()
                    };
                    written += u16::from(copies.iter().any(write));
                    std::thread::yield_now();
                }
                written
            }
        });
        for (from, to) in [(&a, &b), (&b, &a), (&a, &b)] {
            to.client()
                .await
                .take_over(&from.address, 0..4, Some(&to.address))
                .await
                .unwrap();
            assert_eq!(
                [from.roles(), to.roles()],
                [[Some(Role::Replica); 4], [Some(Role::Active); 4]]
            );
        }
        is_over.store(true, SeqCst);
        let written = writer.join().unwrap();
        assert_eq!(b.state().len(), 8 + usize::from(written));
        assert_eq!(b.info(0).topology, Topology::new(["b", "a"]).ok());
        b.engine
            .prepare(0, Edit::put(b"sync", b""), DurabilityLevel::Majority)
            .unwrap()
            .await
            .unwrap();
        a.until_equal_to(&b).await;
    });
}

#[test]
fn a_move_that_is_cut_anywhere_has_at_most_one_active_and_can_be_finished_even_after_restarts() {
    let mut steps = BTreeSet::new();
    // The shortest step lasts for one frame of 25 bytes, and its place varies by a few.
    for (round, allowance) in (0..).step_by(11).enumerate() {
        // Each round has a deadline of its own, since there are hundreds.
        let is_whole = run(async {
            let (mut a, mut b) = pair().await;
            let proxy = Proxy::to(&a.address).await;
            proxy.allowance.store(allowance, SeqCst);
            let is_whole = b
                .follower
                .take_over(&proxy.address, [0], None)
                .await
                .is_ok();
            // An admin request runs after all the work that the cut connections have left to the
            // engine.
            until(|| a.server.stats().connections == 0).await;
            a.client().await.set_role([1], Role::Active).await.unwrap();
            b.client().await.set_role([1], Role::Replica).await.unwrap();
            let roles = (b.info(0).role, a.info(0).role);
            assert_ne!(roles, (Some(Role::Active), Some(Role::Active)));
            steps.insert(format!("{:?}", MoveStep::of(&a.info(0), &b.info(0), "b")));
            proxy.target.lock().unwrap().clear();
            if round % 2 == 1 {
                (a, b) = (a.restarted("a").await, b.restarted("b").await);
            }
            let finished = b.follower.take_over(&a.address, [0], None).await;
            assert!(finished.is_ok(), "at {allowance} bytes: {finished:?}");
            assert_eq!(
                (a.info(0).role, b.info(0).role),
                (Some(Role::Replica), Some(Role::Active))
            );
            assert_eq!(
                (b.state().len(), b.info(0).topology),
                (2, Topology::new(["b", "a"]).ok())
            );
            is_whole
        });
        if is_whole {
            break;
        }
    }
    assert_eq!(
        Vec::from_iter(steps),
        [
            "Arrived",
            "DestinationPending",
            "Finished",
            "NotStarted",
            "SourceFenced"
        ]
    );
}

#[test]
fn a_node_that_is_active_is_moved_to_only_if_it_has_never_been_written_to_and_then_all_of_it_steps_down()
 {
    run(async {
        let (source, used) = (
            Node::new("a", Role::Active).await,
            Node::new("b", Role::Active).await,
        );
        source.put_many(0..8);
        used.put(1, "own", "");
        let refused = used.follower.take_over(&source.address, [0], None).await;
        assert!(
            is_refused(&refused, &[1], &RoleError::ActiveElsewhere("b".into())),
            "{refused:?}"
        );
        assert_eq!([source.roles(), used.roles()], [[Some(Role::Active); 4]; 2]);

        let unused = Node::new("c", Role::Active).await;
        unused
            .follower
            .take_over(&source.address, [0], None)
            .await
            .unwrap();
        assert_eq!(
            unused.roles(),
            [Role::Active, Role::Replica, Role::Replica, Role::Replica].map(Some)
        );
        unused.until_equal_to(&source).await;
    });
}

#[test]
fn nothing_moves_from_a_replica_or_from_a_node_that_has_been_replaced() {
    run(async {
        let ((old, successor), replica) = (pair().await, Node::new("c", Role::Replica).await);
        successor.follow(&old.address).await;
        successor.until_equal_to(&old).await;
        let unused = Node::new("d", Role::Active).await;
        let refused = unused
            .follower
            .take_over(&successor.address, [0], None)
            .await;
        assert!(
            is_refused(&refused, &[0], &RoleError::ActiveElsewhere("a".into())),
            "{refused:?}"
        );

        successor.engine.set_role(0, Role::Active).unwrap();
        successor.put(0, "new", "");
        replica.follow(&successor.address).await;
        replica.until_equal_to(&successor).await;
        successor
            .follower
            .follow(&replica.address, 1..4)
            .await
            .unwrap();
        let old = old.restarted("a").await;
        for _ in ["unconfirmed", "confirmed"] {
            let refused = replica.follower.take_over(&old.address, [0], None).await;
            assert!(
                is_refused(&refused, &[0], &RoleError::ActiveElsewhere("b".into())),
                "{refused:?}"
            );
            old.engine.set_role(0, Role::Active).unwrap();
        }
        assert_eq!(replica.state(), successor.state());
    });
}

#[test]
fn a_source_that_allows_no_control_refuses_before_anything_changes() {
    run(async {
        let (source, replica) = (
            Node::with(|config| config).await,
            Node::new("b", Role::Replica).await,
        );
        let refused = replica
            .follower
            .take_over(&source.address, [0], None)
            .await
            .unwrap_err();
        assert_eq!(
            with_causes(&refused),
            format!(
                "cannot change partition 0: {}: the server does not allow control",
                source.address
            )
        );
        assert!(replica.follower.sources().is_empty());
    });
}
