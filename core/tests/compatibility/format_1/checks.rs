//! Checks that a host has all of format 1's contents, and can go on from them.

use std::collections::BTreeSet;

use seqfeed::{
    CollectionChange, Edit, Engine, Event, Op, PartitionId, Position, Positions, Request, Role,
    Seqno, SubscribeError, Topology,
};

use super::contents::{self, change, prepared_at, put, stamped};
use crate::feeds::{Feed, Seen, applied, next, read, rollback_bound, until};
use crate::files::NamedBytes;
use crate::hosts::{Host, NOTES, ORDERS, USERS, config, only, restore};
use crate::link::Link;
use crate::workload::SavedElsewhere;

/// `host` has just been opened.
pub fn check_whole(host: impl Host, elsewhere: &SavedElsewhere) {
    let commits = [
        change((1, 10), Op::Put, "edgar", "prepared", stamped(ORDERS)),
        change((1, 11), Op::Delete, "barbara", "", prepared_at(USERS, 9)),
    ];
    check_described_as(host, elsewhere, contents::PARTITIONS, &commits);
}

/// As [`check_whole`], for a later format that saves more about a partition. `commits` are
/// those of partition 1's open prepares.
pub fn check_described_as<H: Host>(
    host: H,
    elsewhere: &SavedElsewhere,
    partitions: [&str; 8],
    commits: &[Seen],
) {
    let described = Vec::from_iter((0..8).map(|id| describe(host.engine(), id)));
    assert_eq!(described, partitions);
    let until_now = host.engine().subscribe(Request::from_start().until_now());
    assert!(matches!(until_now, Err(SubscribeError::Incomplete(2))));
    let (mut feed, partial) = (contents::feed(), contents::partial());
    assert_holds(&host, &feed, &partial);

    let overwrite = Edit::put(b"eve", b"after the upgrade");
    host.write(&[overwrite, Edit::delete(b"ada")]);
    check_positions(&host, &elsewhere.positions);
    finish_the_snapshot(&host, &elsewhere.source);
    commit_the_prepares(host.engine());
    // A drop that partition 3 has missed is announced before its prepare commits.
    let (of_3, commit_in_3) = match H::LISTS_COLLECTIONS {
        true => ("+orders -9", (3, 7)),
        false => ("+orders", (3, 6)),
    };
    assert_eq!(collection_changes(host.engine(), 3), of_3);

    let newer = [
        put((0, 18), "eve", "after the upgrade"),
        change((0, 19), Op::Delete, "ada", "", only(USERS)),
        contents::rest_of_the_snapshot(),
        change(
            commit_in_3,
            Op::Put,
            "ken",
            "inherited",
            prepared_at(ORDERS, 5),
        ),
    ];
    let newer = [&newer, commits].concat();
    feed.retain(|old| newer.iter().all(|new| new.key != old.key));
    feed.extend(partial.into_iter().chain(newer));
    feed.sort_by_key(|seen| (seen.partition, seen.seqno));
    assert_holds(&host.reopen(config()), &feed, &[]);
}

fn describe(engine: &Engine, id: PartitionId) -> String {
    let info = engine.partition(id).unwrap().info();
    let Some(role) = info.role else {
        return "absent".into();
    };
    let starts = Vec::from_iter(info.failover_log.iter().map(|branch| branch.start.0));
    let chain = |nodes: &[Option<String>]| {
        let names = Vec::from_iter(nodes.iter().map(|node| node.as_deref().unwrap_or("?")));
        format!(" [{}]", names.join(" "))
    };
    let nodes = |topology: Topology| String::from_iter(topology.chains().map(chain));
    let parts = [
        Some(format!("{role} at {}", info.high_seqno)),
        Some(format!("purged {}", engine.purge(id, Seqno::ZERO).unwrap())),
        Some(format!("prepared {}", info.high_prepared_seqno)),
        Some(format!("branches from {starts:?}")),
        Some(collection_changes(engine, id)).filter(|changes| !changes.is_empty()),
        info.unconfirmed.then(|| "unconfirmed".into()),
        (!info.consistent).then(|| "partial".into()),
        info.behind_itself.then(|| "behind".into()),
        (info.open_prepares > 0).then(|| format!("{} open", info.open_prepares)),
        info.topology
            .map(|topology| format!("nodes{}", nodes(topology))),
        (info.term > 0).then(|| format!("term {}", info.term)),
        info.moving_to.map(|node| format!("moving to {node}")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

/// Returns `+name` for a creation, and `-id` for a drop.
fn collection_changes(engine: &Engine, id: PartitionId) -> String {
    let high = engine.partition(id).unwrap().high_seqno();
    let request = Request::from_start().partitions([id]).until(id, high);
    let (mut subscription, mut changes) = (engine.subscribe(request).unwrap(), Vec::new());
    while let Some(Event::Batch(batch)) = next(&mut subscription) {
        for change in batch.collection_changes() {
            if let CollectionChange::Created { name, .. } = change {
                changes.push(format!("+{name}"));
            } else if let CollectionChange::Dropped { id, .. } = change {
                changes.push(format!("-{id}"));
            }
        }
    }
    changes.join(" ")
}

fn in_order(host: &impl Feed, request: Request) -> Vec<Seen> {
    let (mut seen, _) = read(host, request);
    // The sort is stable, so that each partition's changes stay in the order in which they came.
    seen.sort_by_key(|seen| seen.partition);
    seen
}

/// Checks that a subscriber gets `feed`, and that the tables hold its rows and those of `hidden`.
fn assert_holds(host: &impl Host, feed: &[Seen], hidden: &[Seen]) {
    // Partition 2 may not be whole, and then needs an end of its own.
    let high = host.engine().partition(2).unwrap().high_seqno();
    assert_eq!(in_order(host, Request::from_start().until(2, high)), feed);
    for table in [USERS, ORDERS, NOTES] {
        let rows = applied(&[feed, hidden].concat(), table.1);
        assert_eq!(host.rows(table), rows, "{table:?}");
    }
}

/// Each reader gets just what it lacks. Partition 0 has had two changes since the upgrade.
fn check_positions(host: &impl Host, saved: &NamedBytes) {
    let position = |name: &str| Position::from_bytes(&saved[name]).unwrap();
    let from = |name| Request::from_positions(position(name)).partitions([0]);
    let places = |request| {
        let seen = in_order(host, request);
        Vec::from_iter(seen.iter().map(|seen| (seen.partition, seen.seqno.0)))
    };
    let seqnos = |request| Vec::from_iter(places(request).into_iter().map(|place| place.1));

    let expected = [
        ("before-the-purge", 5, true),
        ("collection-and-prefix", 7, true),
        ("consistent", 12, true),
        ("first-copy", 3, false),
        ("prefix", 12, true),
    ];
    for (name, seqno, is_consistent) in expected {
        let found = position(name);
        let found = (found.partition(), found.seqno().0, found.is_consistent());
        assert_eq!(found, (0, seqno, is_consistent), "{name}");
    }
    assert_eq!(seqnos(from("consistent")), [13, 15, 16, 17, 18, 19]);
    // This position is below the purge, which its first view had passed already.
    assert_eq!(seqnos(from("first-copy")), [8, 12, 13, 15, 16, 17, 18, 19]);
    assert_eq!(rollback_bound(host, from("before-the-purge")), Seqno::ZERO);

    assert_eq!(seqnos(from("prefix").key_prefix("v")), [15]);
    let orders = || from("collection-and-prefix");
    assert_eq!(seqnos(orders().collections([8]).key_prefix("m")), [8]);
    let wider = [
        from("prefix"),
        orders().collections([8]),
        orders().collections([0, 8]).key_prefix("m"),
    ];
    for request in wider {
        let refused = host.engine().subscribe(request);
        assert!(matches!(refused, Err(SubscribeError::WiderFilter { .. })));
    }

    let set = Positions::from_bytes(&saved["set"]).unwrap();
    let held = BTreeSet::from_iter(set.iter().map(|at| (at.partition(), at.seqno().0)));
    assert_eq!(held, [(0, 12), (1, 3), (4, 3), (5, 3)].into());
    let lacking = places(Request::from_positions(set).partitions([0, 1, 4, 5]));
    let of_0 = [13, 15, 16, 17, 18, 19].map(|seqno| (0, seqno));
    assert_eq!(lacking, [&of_0[..], &[(1, 5), (1, 7)]].concat());
}

/// The source has only what the replica lacks, so a replica that started again would lose rows.
fn finish_the_snapshot(host: &impl Host, saved: &NamedBytes) {
    let store = restore(saved, &[contents::rest_of_the_snapshot()], &[(2, 3)]);
    let source = Engine::open(store, config().add_partitions(true)).unwrap();
    Link::of([2], &source, host).converge();
}

fn commit_the_prepares(engine: &Engine) {
    for id in [1, 3] {
        engine.set_role(id, Role::Active).unwrap();
        let alone = Topology::new(["a"]).unwrap();
        engine.set_topology(id, alone).unwrap();
        until(|| engine.partition(id).unwrap().info().open_prepares == 0);
    }
}
