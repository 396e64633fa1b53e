//! The workloads that the fixtures record. Together they leave one of each thing that can be saved.
//!
//! The one in this file runs on every host, and those in the submodules on one each.
//!
//! | partition | is left |
//! |---|---|
//! | 0 | active, with each kind of change, a purge, a dropped collection and two branches |
//! | 1 | active, with two chains of nodes, two open prepares and an open transaction |
//! | 2 | a replica that is not whole, and has part of a snapshot |
//! | 3 | a replica with its source's purge and chain, and an open prepare |
//! | 4 | pending, with a collection that the active partitions have dropped |
//! | 5 | dead, in a move |
//! | 6, 7 | deleted, and in a host's own store, being deleted |
//!
//! The seeds are fixed, so that every host gets the same branches, and one set of positions serves
//! all of them.

pub mod cluster_map;
pub mod failover;
pub mod history;
pub mod sqlite;
pub mod typed;

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Config, Durability, DurabilityLevel, Edit, Engine, Event, Metadata, PartitionId, Request,
    Requirement, Role, Seqno, Topology,
};

use crate::feeds::{committed, next};
use crate::files::NamedBytes;
use crate::hosts::{Host, NOTES, ORDERS, PARTITIONS, Table, USERS, config, only, saved_by};
use crate::link::Link;

/// The bytes that subscribers and another engine have saved, outside the host's store.
#[derive(Debug, PartialEq)]
pub struct SavedElsewhere {
    pub positions: NamedBytes,
    /// The saved state of the engine that partition 2 follows.
    pub source: NamedBytes,
}

pub fn run_workload<H: Host>() -> (H, SavedElsewhere) {
    let mut positions = NamedBytes::new();
    let host = H::create(config().seed(100));
    first_writes(&host, &mut positions);

    let host = host.reopen(config().seed(200).role(Role::Replica));
    positions.insert("first-copy".into(), inside_a_first_copy(&host));
    let engine = host.engine();
    // They come back as empty replicas. Any other would refuse a source with which it shares no history.
    for id in [2, 3] {
        engine.delete_partition(id).unwrap();
        engine.create_partition(id).unwrap();
    }
    engine.set_role(4, Role::Pending).unwrap();
    engine.delete_partition(6).unwrap();
    host.begin_to_delete(7);
    engine.purge(0, Seqno(6)).unwrap();
    host.write(&[Edit::put(b"margaret", b"second")]);
    host.drop_table(NOTES);
    let source = follow_part_of_a_snapshot(&host);
    follow_to_the_end(&host);
    begin_a_takeover(&host);

    // Nothing from here on compacts redb's journal.
    host.write(&[
        Edit::delete(b"vera"),
        Edit::expire(b"adele").with_metadata(stamped(USERS)),
        Edit::put(b"joan", b""),
        Edit::put(b"emmy", b"in two partitions"),
    ]);
    leave_prepares(engine);
    (host, SavedElsewhere { positions, source })
}

fn stamped(table: Table) -> Metadata {
    let mut metadata = only(table);
    (metadata.cas, metadata.revision) = (0x0102_0304_0506_0708, 0x1112_1314_1516_1718);
    (metadata.flags, metadata.expiry, metadata.datatype) = (0x2122_2324, 0x3132_3334, 1);
    metadata
}

fn first_writes(host: &impl Host, positions: &mut NamedBytes) {
    let now = |request: Request| host.engine().subscribe(request).unwrap().positions();
    let mut keep = |name: &str, request: Request| {
        positions.insert(name.into(), now(request).get(0).unwrap().to_bytes());
    };
    host.create_table(ORDERS);
    host.create_table(NOTES);
    host.write(&[
        Edit::put(b"ada", &[b'a'; 1500]),
        Edit::put(b"margaret", b"first"),
        Edit::put(b"vint", b"to be purged"),
    ]);
    keep("before-the-purge", Request::from_now());
    host.write(&[
        Edit::delete(b"vint"),
        Edit::put(b"lynn", b"to be dropped").with_metadata(only(NOTES)),
    ]);
    let orders = Request::from_now().collections([8]).key_prefix("m");
    keep("collection-and-prefix", orders);
    host.write(&[
        Edit::put(b"margaret", b"1969").with_metadata(stamped(ORDERS)),
        Edit::put(b"vera", b"to be deleted"),
        Edit::put(b"adele", b"to expire"),
        Edit::put(b"eve", &[b'e'; 900]),
        Edit::put(b"", b"the empty key"),
        Edit::put(b"barbara", b"in 1"),
        Edit::put(b"brian", b"in 4").with_metadata(only(NOTES)),
        Edit::put(b"niklaus", b"in 5"),
        Edit::put(b"dennis", b"in 6"),
        Edit::put(b"alan", b"in 7"),
    ]);
    keep("consistent", Request::from_now());
    keep("prefix", Request::from_now().key_prefix("v"));
    let set = now(Request::from_now().partitions([0, 1, 4, 5]));
    positions.insert("set".into(), set.to_bytes());
}

fn inside_a_first_copy(host: &impl Host) -> Vec<u8> {
    let request = Request::from_start().partitions([0]);
    match next(&mut host.engine().subscribe(request).unwrap()) {
        Some(Event::Batch(batch)) => batch.position().to_bytes(),
        other => panic!("unexpected {other:?}"),
    }
}

/// Returns an engine that has only partition `id`. It has `edits` in its store and not in memory,
/// so it sends them as one snapshot.
fn source_of(id: PartitionId, edits: &[Edit<'_>]) -> (Engine, MemoryStore) {
    let store = MemoryStore::new();
    let config = Config::new()
        .partitions(PARTITIONS)
        .create_partitions(false);
    let open = |seed| Engine::open(store.clone(), config.clone().seed(seed)).unwrap();
    let first = open(1000 * u64::from(id));
    let partition = first.create_partition(id).unwrap();
    (store.write(&partition, edits.iter().copied(), Durability::Synced)).unwrap();
    drop(first);
    (open(1000 * u64::from(id) + 100), store)
}

fn follow_part_of_a_snapshot(host: &impl Host) -> NamedBytes {
    let edits = [
        Edit::put(b"edsger", b"arrived"),
        // These values are more than the consumer buffers of an unfinished snapshot.
        Edit::put(b"hedy", &[b'h'; 40_000]),
        Edit::put(b"ivan", &[b'i'; 50_000]),
    ];
    let (source, store) = source_of(2, &edits);
    let mut link = Link::of([2], &source, host);
    link.allowance = 65_000;
    link.run_until(|_| host.rows(USERS).contains_key(&b"hedy"[..]));
    saved_by(&store)
}

fn follow_to_the_end(host: &impl Host) {
    let edits = [
        Edit::put(b"guido", b"to be purged"),
        Edit::delete(b"guido"),
        Edit::put(b"grace", b"replicated").with_metadata(stamped(USERS)),
    ];
    let (source, _) = source_of(3, &edits);
    source.purge(3, Seqno(2)).unwrap();
    source.create_collection(ORDERS.1, ORDERS.0).unwrap();
    let topology = Topology::new(["source", "away"]).unwrap();
    source.set_topology(3, topology).unwrap();
    let edit = Edit::put(b"ken", b"inherited").with_metadata(only(ORDERS));
    let requirement = Requirement::new(DurabilityLevel::Majority, None);
    drop(source.prepare(3, edit, requirement).unwrap());
    Link::of([3], &source, host).converge();
}

fn begin_a_takeover(host: &impl Host) {
    let destination = Engine::open(MemoryStore::new(), config().role(Role::Replica)).unwrap();
    let mut link = Link::of([5], host, &destination);
    link.converge();
    link.consumer.take_over(5).unwrap();
    let partition = host.engine().partition(5).unwrap();
    link.run_until(|_| partition.info().moving_to.is_some());
}

fn leave_prepares(engine: &Engine) {
    let prepare = |edit, level| (engine.prepare(1, edit, Requirement::new(level, None))).unwrap();
    (engine.set_topology(1, Topology::new(["a"]).unwrap())).unwrap();
    let alone = prepare(Edit::put(b"anita", b"committed"), DurabilityLevel::Majority);
    committed(alone);

    let topology = Topology::new([Some("a"), Some("b"), None]).unwrap();
    let topology = topology.with_second_chain(["a", "c"]).unwrap();
    engine.set_topology(1, topology).unwrap();
    let put = Edit::put(b"edgar", b"prepared").with_metadata(stamped(ORDERS));
    drop(prepare(put, DurabilityLevel::PersistOnMajority));
    let level = DurabilityLevel::MajorityAndPersistOnActive;
    drop(prepare(Edit::delete(b"barbara"), level));

    let edits = [Edit::put(b"emmy", b"with anita"), Edit::delete(b"anita")];
    let mut prepares = engine.begin_prepares().unwrap();
    let transaction = prepares.add_transaction(1, &edits, Requirement::new(level, None));
    prepares.commit().unwrap();
    drop(transaction.unwrap());
}
