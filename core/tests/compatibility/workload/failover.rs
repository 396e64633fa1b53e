//! Leaves, in a host's own store, what changes of role make an engine save.
//!
//! | partition | is left |
//! |---|---|
//! | 0 | promoted, with a witness, two peers, a name from before the promotion and one from after it |
//! | 1 | a replica with a source and an accepted loss |
//! | 2 | sealed, with part of a snapshot from disk, and the fallback commits of a transaction |
//! | 3 | deleted as a replica, so that a name's place in it is elsewhere |

use seqfeed::cluster::{Peer, Precondition, RoleStep};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Config, Durability, DurabilityLevel, Edit, Engine, Event, PartitionId, Request, Requirement,
    Role, Seqno, Topology,
};
use serde_json::json;

use crate::feeds::{committed, drain, next};
use crate::files::NamedBytes;
use crate::hosts::saved_by;
use crate::link::Link;

pub fn config() -> Config {
    Config::new().partitions(4).memory_budget_bytes(64 << 10)
}

pub fn run() -> NamedBytes {
    let (sources, store) = (MemoryStore::new(), MemoryStore::new());
    let source = Engine::open(sources.clone(), config().seed(100)).unwrap();
    let engine = Engine::open(store.clone(), config().seed(200).role(Role::Replica)).unwrap();
    for id in [0, 1, 3] {
        write(&source, &sources, id, Edit::put(b"ada", b"replicated"));
    }
    replicate_a_name(&source, &engine);
    promote(&engine);
    accept_a_loss(&engine);
    keep_fallback_commits((source, &sources), (&engine, &store));
    take_step(&engine, 2, RoleStep::Seal(9));
    engine.delete_partition(3).unwrap();
    drop(engine);
    saved_by(&store)
}

fn write(engine: &Engine, store: &MemoryStore, id: PartitionId, edit: Edit<'_>) {
    let partition = engine.partition(id).unwrap();
    store.write(&partition, [edit], Durability::Synced).unwrap();
}

fn take_step(engine: &Engine, id: PartitionId, step: RoleStep) {
    let steps = vec![(id, Precondition::of(&engine.report(id)), step)];
    assert_eq!(engine.take_steps(steps), [Ok(())]);
}

fn replicate_a_name(source: &Engine, engine: &Engine) {
    let request = Request::from_start().partitions([0, 3]).until_now();
    let mut reader = source.subscribe_as("before", request).unwrap();
    drain(&mut reader);
    reader.acknowledge(reader.positions()).unwrap();
    reader.close().wait().unwrap();

    let mut link = Link::of([0, 1, 3], source, engine);
    link.converge();
    let places = [(0, Seqno(1)), (3, Seqno(1))].into();
    link.run_until(|_| (engine.subscribers().iter()).any(|name| name.acknowledged == places));
}

fn promote(engine: &Engine) {
    take_step(engine, 0, RoleStep::Seal(7));
    let activate = RoleStep::Activate {
        topology: Some(Topology::new(["b"]).unwrap()),
        witnesses: vec!["c".into()],
        accepts_loss: false,
        keeps_names: false,
    };
    take_step(engine, 0, activate);
    for name in ["a", "c"] {
        let (name, address) = (name.into(), format!("{name}.example:11210"));
        take_step(engine, 0, RoleStep::AddPeer(Peer { name, address }));
    }

    let request = Request::from_start().partitions([0]).until_now();
    let mut reader = engine.subscribe_as("after", request).unwrap();
    match next(&mut reader) {
        Some(Event::Rollback(rollback)) => reader.resume(rollback.start_over()).unwrap(),
        other => panic!("unexpected {other:?}"),
    }
    drain(&mut reader);
    reader.acknowledge(reader.positions()).unwrap();
    reader.close().wait().unwrap();
}

fn accept_a_loss(engine: &Engine) {
    let loss = serde_json::from_value(json!({"branch": 77, "keeps": 1})).unwrap();
    let follow = RoleStep::Follow {
        source: Some("c.example:11210".into()),
        high: Seqno(1),
        consent: Some((loss, 4)),
    };
    take_step(engine, 1, follow);
}

/// The replica gets a transaction's prepares, and then a snapshot that is cut before its rows.
fn keep_fallback_commits(
    (source, sources): (Engine, &MemoryStore),
    (engine, store): (&Engine, &MemoryStore),
) {
    (source.set_topology(2, Topology::new(["a", "away"]).unwrap())).unwrap();
    let edits = [Edit::put(b"edgar", b"held"), Edit::delete(b"ken")];
    let mut prepares = source.begin_prepares().unwrap();
    let requirement = Requirement::new(DurabilityLevel::Majority, None);
    let transaction = prepares.add_transaction(2, &edits, requirement);
    prepares.commit().unwrap();
    Link::of([2], &source, engine).converge();

    // These values are more than the consumer buffers of an unfinished snapshot.
    write(&source, sources, 2, Edit::put(b"hedy", &[b'h'; 40_000]));
    write(&source, sources, 2, Edit::put(b"ivan", &[b'i'; 50_000]));
    (source.set_topology(2, Topology::new(["a"]).unwrap())).unwrap();
    committed(transaction.unwrap());
    drop(source);

    let source = Engine::open(sources.clone(), config().seed(300)).unwrap();
    let mut link = Link::of([2], &source, engine);
    link.allowance = 65_000;
    link.run_until(|_| store.get(2, b"hedy").is_some());
}
