//! `kill -9` at random moments under load, and a full disk.
//!
//! `SEQFEED_KILLS` sets how many kills there are. The moments depend on the scheduler too, so a
//! seed repeats the plan and not the timing.

mod load;
mod subscriber;

use std::process::Command;
use std::time::Duration;

use crate::support::*;
use load::Model;
use subscriber::Subscriber;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Victim {
    Active,
    Replica,
    SourceOfAMove,
    DestinationOfAMove,
    ActiveThatIsReplaced,
}

const VICTIMS: [Victim; 5] = [
    Victim::Active,
    Victim::Replica,
    Victim::SourceOfAMove,
    Victim::DestinationOfAMove,
    Victim::ActiveThatIsReplaced,
];

#[test]
fn no_acknowledged_write_is_lost_to_a_kill_and_a_subscriber_ends_equal_to_the_store() {
    let kills =
        std::env::var("SEQFEED_KILLS").map_or(VICTIMS.len(), |kills| kills.parse().unwrap());
    let (mut random, mut cut_moves) = (fastrand::Rng::with_seed(kills as u64), 0);
    let (mut active, mut replica) = Node::pair("40");
    let (mut names, mut model, mut subscriber) = (
        ["a", "b"],
        Model::new(kills as u64, true),
        Subscriber::new(&active),
    );
    for (kill, victim) in VICTIMS.into_iter().cycle().take(kills).enumerate() {
        println!("kill {kill}: {victim:?}");
        let followed = if random.u8(..4) == 0 {
            &replica
        } else {
            &active
        };
        let mut tail = subscriber.follow(followed);
        let load = model.start(&[&active, &replica]);
        load.until_acknowledged(random.usize(1..600));
        if random.bool() {
            drop(tail);
            tail = subscriber.follow(followed);
        }
        // A replica that has been away lacks plain writes, so its promotion rolls the subscriber back.
        let is_away = victim == Victim::ActiveThatIsReplaced && kill % 2 == 0;
        if is_away {
            replica.stop();
            load.until_acknowledged(load.acknowledged() + 100);
        }
        let is_moving = matches!(victim, Victim::SourceOfAMove | Victim::DestinationOfAMove);
        let (from, to) = (active.address.clone(), replica.address.clone());
        let moving = is_moving.then(|| {
            let (moving, mut source, partition) = (
                Running::start(&mut command(&["move", &from, &to])),
                Raw::connect(&from),
                random.u16(..40),
            );
            until(|| source.role(partition) != 1);
            moving
        });
        std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        // `tail` dies first, or it would notice the node's death and save exactly what it has
        // printed.
        if random.u8(..4) > 0 {
            tail.0.kill().unwrap();
        }
        match victim {
            Victim::Active | Victim::SourceOfAMove | Victim::ActiveThatIsReplaced => active.kill(),
            Victim::Replica | Victim::DestinationOfAMove => replica.kill(),
        }
        model = load.stop();
        cut_moves += moving.map_or(0, |moving| usize::from(!moving.finish().status.success()));

        match victim {
            Victim::Active | Victim::SourceOfAMove => active.start(&["--memory-mib", "2"]),
            Victim::Replica | Victim::DestinationOfAMove => replica.start(&["--memory-mib", "2"]),
            Victim::ActiveThatIsReplaced => {
                if is_away {
                    replica.start(&["--memory-mib", "2"]);
                }
                ok(&["promote", &to]);
                ok(&["topology", &to, names[1], names[0]]);
                active.start(&["--memory-mib", "2", "--replica-of", &to]);
            }
        }
        if victim == Victim::Active {
            ok(&["confirm", &from]);
        } else if is_moving {
            ok(&["move", &from, &to]);
        }
        if is_moving || victim == Victim::ActiveThatIsReplaced {
            std::mem::swap(&mut active, &mut replica);
            names.reverse();
        }

        assert!(active.all_are("role", "active"));
        // A replica has no role for the moment in which it rolls back.
        until(|| replica.all_are("role", "replica"));
        until(|| active.all_are("open_prepares", 0));
        replica.until_caught_up_with(&active);
        active.until_synced();
        let documents = model.check(&active, victim == Victim::ActiveThatIsReplaced);
        drop(tail);
        subscriber.kill_at_random(&active, &mut random);
        assert!(
            subscriber.catch_up(&active) == documents,
            "the subscriber differs from the store"
        );
        assert!(
            replica.documents() == documents,
            "the replica differs from the active copy"
        );
    }
    assert!(
        kills < 50 || (cut_moves > 0 && subscriber.rollbacks > 0),
        "a rare path was never reached"
    );
    println!(
        "{kills} kills, {cut_moves} of them in mid-move; {} writes acknowledged; {} rollbacks of the subscriber",
        model.acknowledged, subscriber.rollbacks
    );
}

#[test]
fn a_subscriber_that_is_killed_again_and_again_between_two_histories_ends_equal_to_the_store() {
    let mut nodes = [Node::with(&["--partitions", "4"]), Node::new()];
    let write = |node: &Node, seed| {
        let load = Model::new(seed, false).start(&[node]);
        load.until_acknowledged(300);
        load.stop();
    };
    write(&nodes[0], 1);
    nodes[0].stop();
    std::fs::create_dir(nodes[1].path("data")).unwrap();
    std::fs::copy(nodes[0].path(DATA), nodes[1].path(DATA)).unwrap();
    for (node, seed) in nodes.iter_mut().zip(2..) {
        node.start(&[]);
        write(node, seed);
    }
    let documents = nodes.each_ref().map(Node::documents);
    let (mut subscriber, mut random) = (Subscriber::new(&nodes[0]), fastrand::Rng::with_seed(1));
    for round in 0..12 {
        subscriber.kill_at_random(&nodes[round % 2], &mut random);
        subscriber.kill_at_random(&nodes[random.usize(..2)], &mut random);
        let last = random.usize(..2);
        assert!(
            subscriber.catch_up(&nodes[last]) == documents[last],
            "round {round}"
        );
    }
    assert!(subscriber.rollbacks > 0);
}

/// A write past the limit on a file's size fails as one to a full disk does, and needs no privileges.
fn start_on_a_small_disk(node: &mut Node, options: &[&str]) {
    let (serve, mut limited) = (node.serve_command(options), Command::new("sh"));
    limited
        .args([
            "-c",
            "trap '' XFSZ; ulimit -f 8192; exec \"$@\"",
            "sh",
            PROGRAM,
        ])
        .args(serve.get_args());
    node.start_as(&mut limited);
}

/// Fills the disk of `node` with documents that the model does not know, while the model writes.
fn fill(node: &Node, through: &Node, model: Model) -> Model {
    let load = model.start(&[through]);
    load.until_acknowledged(100);
    let mut keys = 0..;
    until(|| {
        with_input(
            &[
                "put",
                &through.address,
                &format!("filler{}", keys.next().unwrap()),
                "-",
            ],
            &[b'.'; 200_000],
        );
        node.http_get("/health").0 == 503
    });
    load.stop()
}

#[test]
fn a_node_whose_disk_is_full_refuses_writes_and_has_lost_none_once_it_has_room() {
    let mut node = Node::new();
    start_on_a_small_disk(&mut node, &["--partitions", "4"]);
    let mut subscriber = Subscriber::new(&node);
    let tail = subscriber.follow(&node);
    let mut model = fill(&node, &node, Model::new(1, false));
    fails(
        &["put", &node.address, "k", "v"],
        "the node's store has failed",
    );
    node.kill();
    node.start(&[]);
    drop(tail);
    let (documents, mirrored) = (model.check(&node, false), subscriber.catch_up(&node));
    assert!(
        mirrored == node.documents()
            && documents.iter().all(|(key, value)| mirrored[key] == *value)
    );
}

#[test]
fn a_replica_whose_disk_is_full_acknowledges_nothing_and_catches_up_once_it_has_room() {
    let (active, mut replica) = (
        Node::with(&["--name", "a", "--partitions", "1"]),
        Node::new(),
    );
    start_on_a_small_disk(
        &mut replica,
        &["--name", "b", "--replica-of", &active.address],
    );
    ok(&["topology", &active.address, "a", "b"]);
    let mut model = fill(&replica, &active, Model::new(2, true));
    let put = Running::start(&mut command(&[
        "put",
        &active.address,
        "k",
        "v",
        "--durability",
        "majority",
    ]));
    until(|| active.all_are("open_prepares", 1));
    replica.kill();
    replica.start(&[]);
    printed(put.finish());
    replica.until_caught_up_with(&active);
    model.check(&active, false);
    assert!(replica.documents() == active.documents());
}
